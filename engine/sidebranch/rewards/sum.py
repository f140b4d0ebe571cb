"""A weighted sum of rewards of any kind."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import numpy as np

from sidebranch.config.keys import PartTables, option_keys
from sidebranch.config.options import Scope, options_in
from sidebranch.config.recipe import Recipe
from sidebranch.data.record import find_key
from sidebranch.errors import ModelError, ResponseError, renumbering
from sidebranch.planning.request import Floats
from sidebranch.rewards.base import Reward
from sidebranch.rewards.call import Call, Details, Evaluation, join_evaluations, with_gaps
from sidebranch.rewards.setup import Setup
from sidebranch.rewards.traits import Traits
from sidebranch.runtime.job import Job

_LARGEST = float(np.finfo(np.float32).max)


class SumReward(Reward):
    """Its parts share one engine, so on a GPU their models run side by side."""

    keys = {"part": PartTables, **option_keys(Scope.PROCESS, Scope.REWARD)}

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        super().__init__(recipe, setup, columns=[name for part in setup.parts.values() for name in part.columns])
        self._parts = setup.parts
        self._terms = {part.name: _read_term(part, list(setup.parts)) for part in recipe.parts}
        self._stages = _in_stages(self._terms, recipe)
        self._with_models = [part.name for part in recipe.parts if part.has_models]
        traits = [part.traits for part in self._parts.values()]
        as_text = {name for part in self._parts.values() for name in part.traits.text_columns(part.columns)}
        self.traits = Traits(
            reads_prompt=any(each.reads_prompt for each in traits),
            has_diagnosis=True,
            writes=any(each.writes for each in traits),
            compares=any(each.compares for each in traits),
            needs_split=any(each.needs_split for each in traits),
            reply_marker=next((each.reply_marker for each in traits if each.reply_marker), ""),
            abstains=any(each.abstains for each in traits),
            takes_given=any(each.takes_given for each in traits),
            raw_columns=[name for name in self.columns if name not in as_text],
        )

    @classmethod
    def part_options(cls, recipe: Recipe, given: dict[str, Any]) -> list[tuple[Recipe, dict[str, Any]]]:
        """An argument overrides a part's option. The parts with models divide the sum's memory equally."""
        for name in given.keys() & options_in(Scope.MODEL):
            raise recipe.error(f"a sum has no one model for a {name}; set it in a part")
        total, parts = (recipe.options | given).get("memory_limit"), []
        for part in recipe.parts:
            limit = {}
            if total and part.has_models:
                share = max(total // sum(other.has_models for other in recipe.parts), 1)
                limit["memory_limit"] = min(share, part.options.get("memory_limit", share))
            parts.append((part, given | limit))
        return parts

    def clear_cache(self) -> None:
        for part in self._parts.values():
            part.clear_cache()

    def release(self, *, weights: bool = False) -> None:
        for part in self._parts.values():
            part.release(weights=weights)

    def can_score(self, call: Call, index: int) -> bool:
        """A part that lacks its column adds nothing."""
        return any(part.can_score(call, index) for part in self._parts.values())

    def split(self, call: Call) -> list[list[int]]:
        """Each part splits the call for itself, so that a function sees all of it at once."""
        return [list(range(len(call.exchanges)))]

    def evaluate_chunk(self, chunk: Call, job: Job) -> Evaluation:
        results: dict[str, Evaluation] = {}
        for stage in self._stages:
            results |= self._evaluate_stage(stage, results, chunk, job)
        with np.errstate(all="ignore"):
            parts = {name: self._weigh(name, results) for name in self._parts}
            table = np.stack(list(parts.values()))  # [parts, responses]
            scores = np.nancumsum(table, axis=0)[-1]  # NumPy's sum would add one response's parts in another order.
        if not np.isfinite(scores).all():
            raise ModelError(f"{self.__name__}: its weighted sum overflows float32; use smaller weights")
        scores[np.isnan(table).all(axis=0)] = np.nan
        return Evaluation(
            scores,
            parts,
            [_gather_details(results, index) for index in range(len(scores))] if chunk.explain else (),
            truncations=[truncation for result in results.values() for truncation in result.truncations],
            notices=[notice for result in results.values() for notice in result.notices],
        )

    def _evaluate_stage(
        self, names: Sequence[str], earlier: dict[str, Evaluation], call: Call, job: Job
    ) -> dict[str, Evaluation]:
        """Runs the parts with no model here, then interleaves the others' chunks. `only_if` leaves NaN in a row."""
        count = len(call.exchanges)
        rows = {name: self._terms[name].rows(earlier, count) for name in names}
        calls = {name: replace(call.select(rows[name]), is_gated=True) for name in names if len(rows[name]) < count}
        calls = {name: calls.get(name, call) for name in names}

        def evaluate(piece: tuple[str, list[int]]) -> Evaluation:
            name, indices = piece
            with _naming_part(name), renumbering(rows[name]), renumbering(indices):
                return self._parts[name].evaluate_complete_rows(calls[name].select(indices), job)

        chunks = {name: self._parts[name].split(calls[name]) for name in names if name in self._with_models}
        results = {name: evaluate((name, list(range(len(rows[name]))))) for name in names if name not in chunks}
        turns = zip_longest(*chunks.values())
        pieces = [(name, indices) for turn in turns for name, indices in zip(chunks, turn, strict=True) if indices]
        done = job.map(evaluate, pieces)
        for name in chunks:
            found = [result for (part, _), result in zip(pieces, done, strict=True) if part == name]
            results[name] = join_evaluations(list(filter(None, chunks[name])), found)
        return {
            name: with_gaps(each, rows[name], count) if len(rows[name]) < count else each
            for name, each in results.items()
        }

    def _weigh(self, name: str, results: dict[str, Evaluation]) -> Floats:
        """A part that was spared adds 0. It has no value only where the part that it waits for has none."""
        term = self._terms[name]
        values: Floats = np.float32(term.weight) * results[name].scores.clip(*np.array(term.bounds, np.float32))
        while term.only_if is not None:
            values[results[term.only_if].scores <= 0] = 0
            term = self._terms[term.only_if]
        return values


@dataclass(frozen=True)
class _Term:
    """How a part counts in its sum."""

    weight: float
    bounds: Sequence[float]
    only_if: str | None

    def rows(self, results: dict[str, Evaluation], count: int) -> Sequence[int]:
        """Returns the responses that it is computed for."""
        return range(count) if self.only_if is None else np.flatnonzero(results[self.only_if].scores > 0).tolist()


def _read_term(part: Recipe, names: Sequence[str]) -> _Term:
    bounds, only_if = part.settings.get("bounds", [-np.inf, np.inf]), part.settings.get("only_if")
    are_numbers = len(bounds) == 2 and all(type(bound) in (int, float) for bound in bounds)
    if not (are_numbers and bounds[0] <= bounds[1] and bounds[0] < _LARGEST and bounds[1] > -_LARGEST):
        raise part.error(f"bounds must be [low, high], with low at most high, not {bounds!r:.80}")
    if only_if is not None and (only_if := find_key(only_if.strip(), names)) is None:
        raise part.error(f"only_if must name a part of its sum: {', '.join(names)}; not {part.settings['only_if']!r}")
    return _Term(part.settings.get("weight", 1.0), [min(max(each, -_LARGEST), _LARGEST) for each in bounds], only_if)


def _in_stages(terms: dict[str, _Term], recipe: Recipe) -> list[list[str]]:
    """Returns the parts that wait for none, then those that wait for one of these, and so on."""
    stages = [[name for name, term in terms.items() if term.only_if is None]]
    while later := [name for name, term in terms.items() if term.only_if in stages[-1]]:
        stages.append(later)
    if circle := [name for name in terms if not any(name in stage for stage in stages)]:
        raise recipe.error(f"only_if goes in a circle, so these parts could never count: {', '.join(circle)}")
    return stages


@contextmanager
def _naming_part(name: str) -> Iterator[None]:
    try:
        yield
    except ResponseError as error:
        first, *others = (ResponseError(each.index, f"{each.cause} (part {name})") for each in error.faults)
        raise ResponseError(first.index, first.cause, others) from None


def _gather_details(results: dict[str, Evaluation], index: int) -> Details:
    details = {name: result.details_of(index) for name, result in results.items()}
    return Details(
        texts={f"{name}.{key}": text for name in details for key, text in details[name].texts.items()},
        token_ids={f"{name}.{key}": ids for name in details for key, ids in details[name].token_ids.items()},
    )

"""A weighted sum of rewards, each of which is called a "part".

A part has a weight, and may have bounds that clip its score. It may also have a "gate": another part, named by
`only_if`, whose score must be above a threshold for this part to count.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sidebranch.config.keys import RecipeKeys
from sidebranch.config.options import Scope, options_in
from sidebranch.config.recipe import Recipe
from sidebranch.data.record import find_key
from sidebranch.errors import Fault, NotFiniteError, ResponseError, RowError
from sidebranch.planning.request import Floats
from sidebranch.rewards.base import Evaluator
from sidebranch.rewards.call import Call, OnError
from sidebranch.rewards.floor import LARGEST, Interval
from sidebranch.rewards.results import COUNT, UNSCORED, WARNED, Details, Notice, Result, Results
from sidebranch.rewards.setup import Setup
from sidebranch.rewards.traits import Traits
from sidebranch.runtime.job import Job

_SKIPPED = RowError("only_if spares it", Fault.GATE)
_OVERFLOW = "its weighted sum overflows float32; use smaller weights"

# The states of an `only_if` condition for one response. The score that it tests is above the threshold (open), is not
# above it (closed), could not be computed because of the response (failed), or is absent for another reason (missing).
_OPEN, _CLOSED, _FAILED, _MISSING = range(4)


class SumReward(Evaluator):
    """A weighted sum of rewards. They share one engine, so on a GPU their models run concurrently."""

    class Keys(RecipeKeys):
        options = options_in(Scope.PROCESS, Scope.REWARD, Scope.WHOLE)
        part: dict[Any, Any] | None = None

    reads_failed_rows = True

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        super().__init__(recipe, setup, columns=[name for part in setup.parts.values() for name in part.columns])
        self._parts = parts = setup.parts
        traits = {name: part.traits for name, part in parts.items()}
        self._terms = {part.name: read_term(part, traits) for part in recipe.parts}
        self._stages = in_stages(self._terms, recipe)
        gates = {term.only_if for term in self._terms.values()}
        self._logged_only = {name for name, term in self._terms.items() if not term.weight and name not in gates}
        self.traits = self._combine_traits()

    def _combine_traits(self) -> Traits:
        traits = [part.traits for part in self._parts.values()]
        as_text = {name for part in self._parts.values() for name in part.traits.text_columns(part.columns)}
        deciding = [part for name, part in self._parts.items() if name not in self._logged_only]
        needed = {name for part in deciding for name in part.columns if name not in part.traits.optional_columns}
        counts = [
            UNSCORED,
            *(name for each in traits for name in each.counts),
            *([WARNED] if self._logged_only else []),
        ]
        return Traits(
            reads_prompt=any(each.reads_prompt for each in traits),
            has_diagnosis=True,
            writes=any(each.writes for each in traits),
            compares=any(each.compares for each in traits),
            group_by=list(dict.fromkeys(name for each in traits for name in each.group_by)),
            needs_split=any(each.needs_split for each in traits),
            reply_marker=next((each.reply_marker for each in traits if each.reply_marker), ""),
            takes_given=any(each.takes_given for each in traits),
            raw_columns=[name for name in self.columns if name not in as_text],
            gold_columns=list(dict.fromkeys(name for each in traits for name in each.gold_columns)),
            optional_columns=[name for name in self.columns if name not in needed],
            parts=list(self._parts),
            inner_parts=[
                f"{name}/{inner}"
                for name, part in self._parts.items()
                for inner in (*part.traits.parts, *part.traits.inner_parts)
            ],
            counts=list(dict.fromkeys(counts)),
            has_moving_floor=any(not all(map(math.isfinite, part.limits)) for part in deciding),
        )

    @classmethod
    def part_options(cls, recipe: Recipe, given: dict[str, Any]) -> list[tuple[Recipe, dict[str, Any]]]:
        """Returns the recipe of each reward in the sum, with the load options that override those in that recipe.

        The overrides are the caller's own options and, for each reward with a model, an equal share of the memory
        limit.
        """
        if names := given.keys() & options_in(Scope.MODEL):
            raise recipe.error(f"a sum has no one model for a {min(names)}; set it in a part")
        total = (recipe.options | given).get("memory_limit")
        parts = []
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

    def admit(self, call: Call) -> Call:
        """Skips validation: each summed reward validates the batch itself, so a response that fails one is scored by
        others.
        """
        return call

    def evaluate_chunk(self, chunk: Call, job: Job) -> list[Result | RowError]:
        results = dict[str, list[Result]]()
        values = dict[str, np.ndarray]()
        gates = Gates(len(chunk), self._terms)
        for stage in self._stages:
            opened = {name: gates.open_for(name, results, self._is_penalty(name, chunk)) for name in stage}
            found = self._evaluate_parts({name: self._call_for(name, chunk, opened[name]) for name in stage}, job)
            for name in stage:
                results[name] = [found[name][row] for row in chunk.ids]
                values[name] = self._terms[name].values(results[name], self._is_penalty(name, chunk))
                if self._terms[name].weight:
                    # A reward that its `only_if` condition skipped adds 0. It stays NaN if the tested score is missing.
                    values[name][~opened[name] & ~gates.is_missing(name)] = 0
        table = np.stack([values[name] for name in self._parts], axis=1)  # [responses, rewards in the sum]
        scores = self._add_up(table).tolist()
        by_row = zip(*(results[name] for name in self._parts), strict=True)
        rows = zip(chunk.ids, scores, table.tolist(), by_row, strict=True)
        return [self._result(chunk, row, score, parts, own) for row, score, parts, own in rows]

    def _is_penalty(self, name: str, call: Call) -> bool:
        weight = self._terms[name].weight
        return bool(weight) and (weight < 0) != call.is_penalty

    def _call_for(self, name: str, call: Call, is_open: np.ndarray) -> Call:
        """Returns the batch for the summed reward `name`. `is_open` is false where its `only_if` condition is not met.

        Those responses are marked as skipped and not removed, so that a pairwise judge still knows each group's size.
        """
        on_error = OnError.FLOOR_OR_NONE if call.on_error.is_training else call.on_error
        call = call.failing({call.ids[index]: _SKIPPED for index in np.flatnonzero(~is_open).tolist()})
        on_error = OnError.REPORT if name in self._logged_only else on_error
        return replace(call, on_error=on_error, is_penalty=self._is_penalty(name, call))

    def _evaluate_parts(self, calls: Mapping[str, Call], job: Job) -> dict[str, Results]:
        """Scores each summed reward's batch in `calls`. The chunks of rewards that have a model are interleaved.

        All other work runs on this thread, so any all-gather happens in the same order on every rank.
        """
        parts = self._parts
        found = dict[str, list[Results]]()

        def evaluate(name: str, chunk: Call) -> Results:
            with _naming_part(name):
                return parts[name].evaluate_piece(chunk, job)

        def admit(name: str) -> Call:
            with _naming_part(name):
                return parts[name].admit(calls[name])

        calls = {name: admit(name) for name in calls}
        chunks = {name: parts[name].split(call) for name, call in calls.items() if parts[name].has_model}
        for name, call in calls.items():
            found[name] = [] if name in chunks else [evaluate(name, call)]
        turns = zip_longest(*chunks.values())
        pieces = [(name, chunk) for turn in turns for name, chunk in zip(chunks, turn, strict=True) if chunk]
        for (name, _), results in zip(pieces, job.map(lambda piece: evaluate(*piece), pieces), strict=True):
            found[name].append(results)
        return {name: parts[name].merge_results(call, found[name], job) for name, call in calls.items()}

    def _add_up(self, table: np.ndarray) -> np.ndarray:
        """Sums the [responses, rewards] table of weighted values into one score per response, ignoring NaN.

        A score is NaN only if no reward has a value for the response, not counting rewards that are merely logged.
        """
        weighted = table[:, [bool(self._terms[name].weight) for name in self._parts]]
        deciding = table[:, [name not in self._logged_only for name in self._parts]]
        scores = np.zeros(len(table), np.float32)
        with np.errstate(all="ignore"):
            # Add in a fixed order, since the rounding of np.sum would depend on the batch size.
            for column in weighted.T:
                scores += np.where(np.isnan(column), 0, column)
        scores[np.isnan(scores)] = np.inf
        if deciding.shape[1]:
            scores[np.isnan(deciding).all(axis=1)] = np.nan
        return scores

    def _result(
        self, call: Call, row: int, score: float, values: Sequence[float], own: Sequence[Result]
    ) -> Result | RowError:
        if call.is_skipped(row):
            return call.errors[row]
        errors, notices = list[RowError](), list[Notice]()
        for name, result in zip(self._parts, own, strict=True):
            if result.notices:
                notices += result.notices
            if result.error and result.has_failed:
                if name in self._logged_only:
                    notices.append(Notice(WARNED, f"the part {name}, of weight 0, has no score for {COUNT} rows"))
                else:
                    errors.append(result.error.noting(f"part {name}"))
        # Prefer an error that is the response's fault, since an enclosing sum's `only_if` treats that case differently.
        error = min(errors, key=lambda each: each.fault is not Fault.RESPONSE) if errors else None
        if error and not call.on_error.is_training:
            return errors[0]
        if math.isinf(score):
            return NotFiniteError(_OVERFLOW)
        by_part = dict(zip(self._parts, own, strict=True))
        details = _gather_details(by_part) if call.explain else None
        inner = _gather_inner_parts(by_part) if self.traits.inner_parts and call.on_error.is_training else None
        parts = dict(zip(self._parts, values, strict=True))
        return Result(score, parts, details, tuple(notices), error, inner_parts=inner)


@contextmanager
def _naming_part(name: str) -> Iterator[None]:
    try:
        yield
    except ResponseError as error:
        raise type(error)(error.index, f"{error.cause} (part {name})") from error.__cause__


def _gather_inner_parts(results: Mapping[str, Result]) -> dict[str, float]:
    return {
        f"{name}/{inner}": value
        for name, result in results.items()
        for values in (result.parts, result.inner_parts)
        for inner, value in (values or {}).items()
        if not math.isnan(value)
    }


def _gather_details(results: Mapping[str, Result]) -> Details:
    details = {name: result.details for name, result in results.items() if result.details}
    return Details(
        texts={f"{name}.{key}": text for name in details for key, text in details[name].texts.items()},
        token_ids={f"{name}.{key}": ids for name in details for key, ids in details[name].token_ids.items()},
    )


@dataclass(frozen=True)
class Term:
    """How one reward counts in a weighted sum.

    Its score is clipped to `bounds` and multiplied by `weight`. If `only_if` names another reward, this one counts only
    where that reward's score is over `above`.
    """

    weight: float
    bounds: Interval
    only_if: str | None
    above: float

    def values(self, results: Sequence[Result], is_penalty: bool) -> Floats:
        """Returns the reward's clipped and weighted score for each response.

        A reward of weight 0 returns its raw score, which is logged but not added.
        """
        scores = np.array([result.score for result in results], np.float32)
        if not self.weight:
            return scores
        if (bound := self.bounds.worst(is_penalty)) is not None:
            # A failed response gets the worst end of the recipe's `bounds`, unless the reward has a fixed fallback
            # score.
            scores[[result.is_floor and result.limit is None for result in results]] = bound
        with np.errstate(over="ignore"):
            values: Floats = np.float32(self.weight) * scores.clip(*np.array(self.bounds, np.float32))
        values[values == 0] = 0  # A negative weight times 0 would show as -0.
        return values


class Gates:
    """Tracks, for each summed reward and each response, whether the reward's `only_if` condition is met.

    Conditions may be chained: the reward that `only_if` names may have a condition of its own.
    """

    def __init__(self, rows: int, terms: Mapping[str, Term]) -> None:
        self._terms = terms
        self._states = {name: np.full(rows, _OPEN) for name in terms}

    def open_for(self, name: str, results: Mapping[str, Sequence[Result]], is_penalty: bool) -> NDArray[np.bool_]:
        """Returns a [responses] mask of where the reward `name` is to be computed, given its `only_if` condition.

        If a response's own fault leaves the tested reward with no score, the reward `name` is skipped, unless it has a
        negative weight. So failing the condition never helps a policy.
        """
        if (gate := self._terms[name].only_if) is not None:
            scores = np.array([result.score for result in results[gate]], np.float32)
            own = np.where(scores > np.float32(self._terms[name].above), _OPEN, _CLOSED)
            own[np.isnan(scores)] = _MISSING
            own[[bool(result.error and result.error.fault is Fault.RESPONSE) for result in results[gate]]] = _FAILED
            earlier = self._states[gate]
            self._states[name] = np.where((earlier == _OPEN) | ((earlier == _FAILED) & (own == _CLOSED)), own, earlier)
        is_open: NDArray[np.bool_] = (self._states[name] == _OPEN) | ((self._states[name] == _FAILED) & is_penalty)
        return is_open

    def is_missing(self, name: str) -> NDArray[np.bool_]:
        is_missing: NDArray[np.bool_] = self._states[name] == _MISSING
        return is_missing


def read_term(part: Recipe, traits: Mapping[str, Traits]) -> Term:
    """Reads the `weight`, `bounds`, `only_if` and `above` of one reward in a sum.

    `traits` has the properties of every reward in the sum, including its default threshold for `only_if`.
    """
    settings = part.settings
    bounds = settings.get("bounds", list(Interval()))
    only_if = settings.get("only_if")
    above = settings.get("above")
    are_numbers = len(bounds) == 2 and all(type(bound) in (int, float) for bound in bounds)
    if not (are_numbers and bounds[0] <= bounds[1] and bounds[0] < LARGEST and bounds[1] > -LARGEST):
        raise part.error(f"bounds must be [low, high], with low at most high, not {bounds!r:.80}")
    if only_if is None and above is not None:
        raise part.error("above is the threshold of a gate, so it needs only_if")
    if only_if is not None:
        if (only_if := find_key(only_if.strip(), list(traits))) is None:
            raise part.error(f"only_if must name a part of its sum: {', '.join(traits)}; not {settings['only_if']!r}")
        if above is None and (above := traits[only_if].threshold) is None:
            raise part.error(f"the scores of {only_if} are always above 0, so give a threshold, as in above = 0.5")
    low, high = (bound if abs(bound) < LARGEST else np.inf if bound > 0 else -np.inf for bound in bounds)
    return Term(settings.get("weight", 1.0), Interval(low, high), only_if, above or 0.0)


def in_stages(terms: Mapping[str, Term], recipe: Recipe) -> list[list[str]]:
    """Orders a sum's rewards into stages: those with no `only_if`, then those whose `only_if` names one of these, and
    so on.
    """
    stages = [[name for name, term in terms.items() if term.only_if is None]]
    while later := [name for name, term in terms.items() if term.only_if in stages[-1]]:
        stages.append(later)
    if circle := [name for name in terms if not any(name in stage for stage in stages)]:
        raise recipe.error(f"only_if goes in a circle, so these parts could never count: {', '.join(circle)}")
    return stages

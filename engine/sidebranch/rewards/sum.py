"""A weighted sum of rewards, each of which is called a "part".

A part has a weight, and may have bounds that clip its score. It may also have a "gate": another part, named by
`only_if`, whose score must be above a threshold for this part to count.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sidebranch.config.keys import RecipeKeys
from sidebranch.config.options import Scope, options_in
from sidebranch.config.recipe import Recipe
from sidebranch.errors import Fault, NotFiniteError, ResponseError, RowError
from sidebranch.rewards.base import Evaluator
from sidebranch.rewards.best import dropped, leaders, may_win
from sidebranch.rewards.call import Call, OnError
from sidebranch.rewards.results import COUNT, UNSCORED, WARNED, Details, Notice, Result, Results
from sidebranch.rewards.setup import Setup
from sidebranch.rewards.terms import Gates, in_stages, read_term
from sidebranch.rewards.traits import Traits
from sidebranch.runtime.job import Job

_SKIPPED = RowError("only_if spares it", Fault.GATE)
_OVERFLOW = "its weighted sum overflows float32; use smaller weights"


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
            unweighted_parts=[name for name, term in self._terms.items() if not term.weight],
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
        limits = share_memory(recipe.parts, (recipe.options | given).get("memory_limit"))
        return [(part, given | limit) for part, limit in zip(recipe.parts, limits, strict=True)]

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
        has_failed = np.zeros(len(chunk), np.bool_)

        def add(names: Sequence[str], is_wanted: NDArray[np.bool_]) -> None:
            """Scores some rewards on the wanted responses, and fills in `results`, `values` and `has_failed`."""
            opened = {name: gates.open_for(name, results, self._is_penalty(name, chunk)) for name in names}
            calls = {name: self._call_for(name, chunk, opened[name] & is_wanted) for name in names}
            for name, found in self._evaluate_parts(calls, job).items():
                own = [found[row] for row in chunk.ids]
                weighted = self._terms[name].values(own, self._is_penalty(name, chunk))
                if self._terms[name].weight:
                    # A reward that its `only_if` condition skipped adds 0. It stays NaN if the tested score is missing.
                    weighted[~opened[name] & ~gates.is_missing(name)] = 0
                earlier = zip(is_wanted.tolist(), own, results.get(name, own), strict=True)
                results[name] = [new if wanted else old for wanted, new, old in earlier]
                values[name] = np.where(is_wanted, weighted, values.get(name, weighted))
                if name not in self._logged_only:
                    has_failed[[index for index, result in enumerate(own) if result.has_failed]] = True

        deferred = self._deferred_parts(chunk)
        for stage in self._stages:
            add([name for name in stage if name not in deferred], np.ones(len(chunk), np.bool_))
        losers = self._search(chunk, deferred, values, has_failed, add) if deferred else []
        table = np.stack([values[name] for name in self._parts], axis=1)  # [responses, rewards in the sum]
        scores = self._add_up(table).tolist()
        by_row = zip(*(results[name] for name in self._parts), strict=True)
        rows = zip(chunk.ids, scores, table.tolist(), by_row, strict=True)
        found = [self._result(chunk, row, score, parts, own) for row, score, parts, own in rows]
        for index in losers:
            if isinstance(result := found[index], Result):
                found[index] = dropped(result.notices)
        return found

    def _deferred_parts(self, call: Call) -> list[str]:
        """Under `top`, returns the rewards that run only on responses that may still win, in the order to run them.

        Those are the ones with a model that can add only so much, and that need not see a whole group.
        """
        if not (call.top and len(call)) or call.on_error.is_training:
            return []
        deferred: list[str] = []
        for stage in reversed(self._stages):
            needed = {term.only_if for name, term in self._terms.items() if name not in deferred}
            reach = {name: self._terms[name].reach(self._parts[name].limits) for name in stage}
            for name in sorted(stage, key=lambda name: reach[name].high - reach[name].low):
                part = self._parts[name]
                sees_all = part.traits.takes_given or part.traits.needs_groups(call.explain)
                if part.has_model and not sees_all and name not in needed and math.isfinite(reach[name].high):
                    deferred.insert(0, name)
        return deferred

    def _search(
        self,
        call: Call,
        deferred: Sequence[str],
        values: Mapping[str, np.ndarray],
        has_failed: NDArray[np.bool_],
        add: Callable[[Sequence[str], NDArray[np.bool_]], None],
    ) -> list[int]:
        """Runs each deferred reward on the responses that may still win, and returns the indices of the others.

        The leaders go first, since their scores may rule out the rest. If one fails, those that it ruled out come back.
        """
        assert call.top is not None
        ends = np.empty((2, len(call), len(self._parts)), np.float32)  # the least and the most that each reward adds
        for column, name in enumerate(self._parts):
            ends[:, :, column] = self._reach(name, call) if name in deferred else values[name]
        contests = call.contests()
        is_scored = {name: np.zeros(len(call), np.bool_) for name in deferred}
        is_alive = np.empty(len(call), np.bool_)
        while True:
            low, high = map(self._add_up, ends)
            low[has_failed | ~np.isfinite(low)] = high[has_failed | np.isnan(high)] = -np.inf
            # Each late failure makes room for one more response, so that a long run of them takes few rounds.
            has_failed_late = has_failed & is_scored[deferred[0]]
            for rows in contests:
                places = call.top + int(has_failed_late[rows].sum())
                is_alive[rows] = may_win(low[rows], high[rows], places) & ~has_failed[rows]
            if not (unfinished := [name for name in deferred if (is_alive & ~is_scored[name]).any()]):
                return [index for index, alive in enumerate(is_alive) if not alive]
            name = unfinished[0]
            is_wanted = is_alive & ~is_scored[name]
            if not is_scored[name].any():
                for rows in contests:
                    is_wanted[rows] = leaders(high[rows], is_alive[rows], call.top)
            add([name], is_wanted)
            ends[:, is_wanted, list(self._parts).index(name)] = values[name][is_wanted]
            is_scored[name] |= is_wanted

    def _reach(self, name: str, call: Call) -> np.ndarray:
        """Returns the least and the most that a reward may add to each response's score: [2, responses]."""
        term = self._terms[name]
        limits = [self._parts[name].limits_of(call, index) for index in range(len(call))]
        reach = {each: term.reach(each) for each in set(limits)}
        low, high = np.array([reach[each] for each in limits]).T
        return np.stack([low.clip(max=0), high.clip(min=0)] if term.only_if else [low, high])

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
        return replace(call, on_error=on_error, is_penalty=self._is_penalty(name, call), top=None)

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


def share_memory(recipes: Sequence[Recipe], total: int | None) -> list[dict[str, int]]:
    """Returns each recipe's `memory_limit` option: an equal share of `total` if it has a model, or its own if less."""
    if not total:
        return [{} for _ in recipes]
    share = max(total // max(sum(recipe.has_models for recipe in recipes), 1), 1)
    return [
        {"memory_limit": min(share, recipe.options.get("memory_limit", share))} if recipe.has_models else {}
        for recipe in recipes
    ]

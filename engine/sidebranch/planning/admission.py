"""Admits a sequence's tokens to a step. Scoring and prefill, with or without recurrent layers, both come through here.

`propose_run` finds which tokens the step could compute, and changes nothing. `admit_run` then reserves their KV slots
and recurrent states, and adds them to the step. In between, a scheduler decides which states are worth saving.
"""

from collections.abc import Collection, Iterable, Set
from dataclasses import dataclass

import numpy as np

from sidebranch.planning.budget import Budget
from sidebranch.planning.cache import PrefixCache
from sidebranch.planning.request import Ints
from sidebranch.planning.step import StepBuilder
from sidebranch.planning.tree import Read

_NO_SLOTS = np.empty(0, np.int32)


@dataclass(slots=True, eq=False)
class Run:
    """A run of tokens proposed for a step: positions [start, stop) of one sequence. Empty if all are cached."""

    keys: Ints  # [length]; the whole sequence
    start: int
    stop: int
    ends_sequence: bool
    cached: int  # The length of the prefix whose KV is cached, which may go past `start`.
    cached_slots: Ints  # [cached]; only filled in for a model with recurrent layers


@dataclass(slots=True)
class StateNeeds:
    """The recurrent states that a run reads or saves, by position."""

    required: Collection[int]
    optional: Set[int]  # Other sequences may fork at these positions.
    lasting: Set[int]  # The states at these positions stay cached for later calls to the reward.
    may_drop: bool  # If the optional states do not all fit, drop some rather than wait for the next step.
    keeps_source: bool = False  # Whether a queued sequence also needs the state that the run starts from.
    decode_slots: int = 0  # The number of state slots to leave free for the sequence's decode steps.
    # The most states that the step may pin, not counting those that are kept for later calls.
    most_forks: int | None = None


def propose_run(step: StepBuilder, cache: PrefixCache, budget: Budget, keys: Ints, latest_start: int) -> Run | None:
    """Returns the longest run that fits the step, or None if the step is full.

    The run starts where the cache hit ends, but no later than `latest_start`. With recurrent layers, a hit ends at the
    deepest cached state.
    """
    if cache.states is None:
        cached_slots = _NO_SLOTS
        cached = cache.match(keys)
        start = min(cached, latest_start)
    else:
        cached_slots = cache.path(keys)
        cached = len(cached_slots)
        start = cache.states.deepest(cached_slots[:latest_start])
    length = len(keys)
    stop = min(length, start + budget.step_tokens - step.rows)
    if start < length and (stop == start or step.path_entries + stop > budget.path_entries):
        return None
    return Run(keys, start, stop, stop == length, cached, cached_slots)


def admit_run(
    step: StepBuilder, cache: PrefixCache, run: Run, keep: int, needs: StateNeeds | None, reads: Iterable[Read] = ()
) -> bool:
    """Adds a run to the step, and caches the KV of its sequence's first `keep` tokens. Returns whether it fitted.

    `needs` is None unless the model has recurrent layers, in which case it is required.
    """
    state_positions = _fit_states(cache, run, needs) if needs else set()
    if state_positions is None:
        return False
    slots = cache.reserve(run.keys[:keep])
    if slots is None:
        return False
    states = None
    if needs and cache.states:
        states = cache.states.reserve(slots, run.start, state_positions, needs.lasting)
        if not needs.keeps_source:
            cache.states.free_after_step(states.source)
    if run.start < run.stop:
        step.add(run.keys, run.start, run.stop, slots, reads, run.cached, states)
    return True


def _fit_states(cache: PrefixCache, run: Run, needs: StateNeeds) -> set[int] | None:
    """Returns the positions whose recurrent states fit in this step, or None if the run must wait for a later step."""
    assert cache.states is not None
    forks = needs.optional - needs.lasting
    if needs.most_forks is not None and cache.states.count_forks(run.cached_slots, forks) > needs.most_forks:
        return None
    return cache.states.fit(run.cached_slots, needs.required, needs.optional, needs.may_drop, needs.decode_slots)

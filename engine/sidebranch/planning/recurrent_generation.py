"""Continuous batching for a model with recurrent layers, whose sequences hold a state beside their KV."""

from dataclasses import replace
from itertools import pairwise
from operator import attrgetter

import numpy as np

from sidebranch.planning.batch import Continuation
from sidebranch.planning.decode_step import DecodePlan
from sidebranch.planning.generation import GenerationScheduler
from sidebranch.planning.recurrent import StatePlan
from sidebranch.planning.request import common_prefix
from sidebranch.planning.state import JobState
from sidebranch.planning.step import StepBuilder
from sidebranch.planning.tree import find_later_forks


class RecurrentGenerationScheduler(GenerationScheduler):
    """A sequence's first row reads a cached state, and the rest update one slot.

    An update cannot be undone. So no step is planned before the last one's tokens are back, and a sequence reserves
    KV slots up to its end, since starting again would need a state.
    """

    def schedule_decode(self) -> DecodePlan | None:
        if self._decoding or not (plan := super().schedule_decode()):
            return None
        rows = self._decoding[-1][0].sequences
        sources, targets = (np.array(list(map(attrgetter(name), rows)), np.int32) for name in ("source", "target"))
        for index in plan.joined:
            self._leave_source(self._batch.running[index])
        return replace(plan, states=StatePlan(sources, targets))

    def _queue(self, job: JobState, sequences: list[Continuation]) -> None:
        prefilled = {sequence: sequence.keys(sequence.given - 1) for sequence in sequences}
        ordered = sorted(sequences, key=lambda sequence: prefilled[sequence].tobytes())
        forks = [0, *(common_prefix(prefilled[first], prefilled[second]) for first, second in pairwise(ordered))]
        for sequence, later_forks in zip(ordered, find_later_forks(forks), strict=True):
            sequence.later_forks = (*later_forks, *sequence.request.later_forks)
        super()._queue(job, ordered)

    def _admit(self, step: StepBuilder, sequence: Continuation) -> bool:
        cache, states, keys = self._cache, self._cache.states, sequence.keys(sequence.given - 1)
        assert states is not None
        if self._admitted == self.budget.decode_rows or not cache.can_hold(keys, spare := sequence.end - len(keys)):
            return False
        start = states.deepest(path := cache.path(keys))
        if (stop := step.reach(start, len(keys), self.budget) if start < len(keys) else start) is None:
            return False
        # Requests that read, and other calls, may leave this sequence wherever its siblings or the cached tokens do.
        forks = {at for at in {*sequence.later_forks, *({len(path)} - {start})} if at <= stop}
        is_alone = not (step.rows or self._admitted)
        if (kept := states.fit(path, [start, stop], forks, is_alone, lent=stop == len(keys))) is None:
            return False
        slots = cache.reserve(keys[:stop])
        assert slots is not None, "there is room to hold it"
        run = states.reserve(slots, start, kept, forks)
        states.spend(run.source)
        if start < stop:
            step.add(keys, start, stop, slots, cached=len(path), states=run)
            sequence.job.count(computed_tokens=stop - start)
        if stop < len(keys):
            return False
        sequence.source, sequence.target = states.hold(slots), states.lend()
        states.spend(sequence.source)
        self._hold(sequence, keys, spare)
        return True

    def _leave_source(self, sequence: Continuation) -> None:
        assert self._cache.states is not None
        if sequence.source != sequence.target:
            self._cache.states.release(sequence.source)
            sequence.source = sequence.target

    def _release(self, sequence: Continuation, keep: int) -> None:
        assert self._cache.states is not None
        self._leave_source(sequence)
        super()._release(sequence, keep)
        follows = int(self._cache.path(sequence.keys(keep))[-1]) if keep > sequence.held else None
        self._cache.states.give_back(sequence.target, follows)

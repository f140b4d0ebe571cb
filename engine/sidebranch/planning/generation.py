"""Continuous batching: decides which sequences are prefilled, and which decode in the next step.

    waiting → prefilling → ready → running → finished
       ↑                              │
       └── its reservation is used ───┘

A sequence is admitted only with slots reserved for its next tokens, so a decode step never runs out of memory. It is
prefilled up to its last prompt token, which becomes its first decode row. Once its reservation is used, its KV joins
the prefix cache and it queues again, at the front of its job; whatever is evicted meanwhile is recomputed.

A step may be planned before the previous step's tokens are back. Its rows then take their tokens from the device,
and a row that turns out to follow a stop token is ignored.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from sidebranch.planning.admission import Run, StateNeeds, admit_run, propose_run
from sidebranch.planning.batch import Continuation, DecodeBatch, Rows
from sidebranch.planning.budget import Budget
from sidebranch.planning.cache import PrefixCache
from sidebranch.planning.decode_step import FAILED_DRAW, DecodePlan
from sidebranch.planning.fairness import Shares
from sidebranch.planning.recurrent import StateCache, StatePlan
from sidebranch.planning.request import (
    Generated,
    Generation,
    Ints,
    JobState,
    Readout,
    RequestState,
    Stopping,
    common_prefix,
)
from sidebranch.planning.step import Outputs, Phase, StepBuilder, StepPlan
from sidebranch.planning.tree import find_later_forks

_RESERVATION = 256  # Slots reserved at a time. Most texts end well before max_new_tokens.
# A job admits this many sequences before the next job's turn, so that sequences with a common prefix run together.
_ADMISSIONS_PER_JOB = 16


class GenerationScheduler:
    _takes_turns = True  # Whether the decode batch may hold more sequences than fit in one step.

    def __init__(self, cache: PrefixCache, budget: Budget, stopping: Stopping) -> None:
        self.budget = budget
        self._cache = cache
        self._stopping = stopping
        self._waiting: OrderedDict[JobState, deque[Continuation]] = OrderedDict()
        self._shares = Shares()
        self._prefilling: deque[list[Continuation]] = deque()  # one list for each step in flight
        self._ready: deque[Continuation] = deque()
        self._batch = DecodeBatch(budget.batch_indices, stopping)
        self._admitted = 0  # the sequences that hold slots now
        self._admissions = 0  # all admissions so far
        self._decoding: deque[tuple[Rows, NDArray[np.int64]]] = deque()  # rows and versions of steps in flight

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._admitted)

    def add(self, requests: Sequence[RequestState[Generation]]) -> None:
        """Queues one job's requests, sorted so that common prefixes are adjacent. Identical requests run once."""
        equal: dict[tuple[bytes, int, int, int], list[RequestState[Generation]]] = {}
        for state in requests:
            request = state.request
            if (needed := self._stopping.slots_for(len(request.tokens))) > self.budget.cache_tokens:
                raise ValueError(f"a sequence of {needed} tokens cannot fit a cache of {self.budget.cache_tokens}")
            key = request.tokens.tobytes(), request.seed, request.adapter, request.adapter_start
            equal.setdefault(key, []).append(state)
        self._queue(requests[0].job, [Continuation(equal[key], self._stopping) for key in sorted(equal)])

    def abort(self, job: JobState) -> None:
        self._waiting.pop(job, None)
        for queue in (*self._prefilling, self._ready, list(self._batch.running.values())):
            for sequence in [sequence for sequence in queue if sequence.job is job]:
                queue.remove(sequence)
                self._release(sequence, keep=sequence.held)

    def schedule_prefill(self) -> StepPlan | None:
        """Plans a large prefill before the decode batch needs it, so that a finished sequence is replaced at once."""
        budget = self.budget
        if self._admitted >= budget.decode_rows + budget.decode_rows // 4:
            return None
        step = StepBuilder(Phase.PREFILL)
        admitted = []
        self._cache.begin_step()
        while self._waiting and self._admitted < self._most_admitted:
            job, queue = next(iter(self._waiting.items()))
            if not self._admit(step, queue[0]):
                break
            admitted.append(queue.popleft())
            self._admitted += 1
            self._admissions += 1
            self._shares.charge(job, 1)
            if not queue:
                del self._waiting[job]
            elif not self._admissions % _ADMISSIONS_PER_JOB:
                self._waiting.move_to_end(job)
            else:
                continue
            self._shares.pass_turn(self._waiting)
        if step.rows:
            self._prefilling.append(admitted)
            plan, _ = step.build()
            return plan
        (self._prefilling[-1] if self._prefilling else self._ready).extend(admitted)
        return None

    def finish_prefill(self) -> None:
        """Marks the sequences of the oldest prefill in flight as ready to decode.

        If they joined the decode batch before their prefill ended, the whole batch would wait for it.
        """
        self._ready.extend(self._prefilling.popleft())

    def schedule_decode(self) -> DecodePlan | None:
        joined = self._fill_batch()
        if not (rows := self._batch.next_rows(self.budget.decode_rows)):
            return None
        plan, versions = self._batch.plan(rows, joined)
        self._decoding.append((rows, versions))
        return plan

    def finish_decode(self, plan: DecodePlan, outputs: Outputs) -> list[RequestState[Generation]]:
        """Records a decode step's sampled tokens and reward head values. Returns the requests that are now finished."""
        tokens = outputs[Readout.NEXT_TOKEN]
        rows, versions = self._decoding.popleft()
        finished = []
        values = outputs[Readout.HEAD][:, 0].tolist() if len(plan.head_rows) else []
        head_values = dict(zip(plan.head_rows.tolist(), values, strict=True))
        for row in self._batch.take(rows, versions, plan.positions, tokens):
            sequence = rows.sequences[row]
            position = int(plan.positions[row])
            if position + 1 < sequence.text_end:
                if tokens[row] == FAILED_DRAW:
                    self._release(sequence, keep=sequence.held)
                    finished += self._fail(sequence)
                    continue
                self._append(sequence, int(tokens[row]))
            sequence.known = position + 2
            if position + 1 == sequence.end:
                self._release(sequence, keep=position + 1 if self._stopping.caches_text else sequence.held)
                finished += self._conclude(sequence, head_values.get(row))
            elif position + 1 == len(sequence.slots):
                self._release(sequence, keep=position + 1)
                self._shares.join(sequence.job)
                self._waiting.setdefault(sequence.job, deque()).appendleft(sequence)
        return finished

    @property
    def _most_admitted(self) -> int:
        return self.budget.batch_indices

    def _queue(self, job: JobState, sequences: list[Continuation]) -> None:
        self._shares.join(job)
        self._waiting.setdefault(job, deque()).extend(sequences)

    def _admit(self, step: StepBuilder, sequence: Continuation) -> bool:
        """Prefills as much of a sequence as the step has room for. If that is all of it, reserves its decode slots."""
        keys = sequence.keys(sequence.known - 1)
        spare = self._reservation(sequence.end - len(keys))
        if not self._cache.can_hold(keys, spare):
            return False
        run = propose_run(step, self._cache, self.budget, keys, latest_start=len(keys))
        if run is None or not admit_run(step, self._cache, run, run.stop, self._state_needs(step, sequence, run)):
            return False
        sequence.job.count(computed_tokens=run.stop - run.start)
        if run.ends_sequence:
            self._hold(sequence, keys, spare)
        return run.ends_sequence

    def _reservation(self, remaining: int) -> int:
        """Returns how many KV slots to reserve for a sequence that may compute `remaining` more tokens."""
        return min(remaining, _RESERVATION)

    def _state_needs(self, step: StepBuilder, sequence: Continuation, run: Run) -> StateNeeds | None:
        return None

    def _hold(self, sequence: Continuation, keys: Ints, spare: int) -> None:
        sequence.slots = self._cache.hold(keys, spare)
        sequence.sort_key = sequence.slots.tobytes()
        sequence.held = len(keys)
        sequence.follows = None

    def _fill_batch(self) -> list[Continuation]:
        """Moves ready sequences into the decode batch, and returns them.

        Once no sequence is waiting, the batch may hold more sequences than fit in a step, and they take turns.
        Otherwise the last few sequences would start late and decode in a nearly empty batch.
        """
        batch = self._batch
        budget = self.budget
        joined: list[Continuation] = []
        most = budget.batch_indices if self._takes_turns and not self._waiting else budget.decode_rows
        while self._ready and len(batch.running) < most and len(joined) < budget.decode_rows:
            if batch.path_entries + len(self._ready[0].slots) > budget.path_entries:
                break
            joined.append(self._ready.popleft())
            batch.join(joined[-1])
        return joined

    def _append(self, sequence: Continuation, token: int) -> None:
        sequence.job.count(generated_tokens=1)
        sequence.tokens[sequence.known] = token
        if token not in self._stopping.stop_tokens:
            sequence.job.finished += len(sequence.states) / self._stopping.max_new_tokens
            return
        sequence.text_end = sequence.end = sequence.known
        if self._stopping.closing_token is not None:
            sequence.tokens[sequence.known] = self._stopping.closing_token
            sequence.end += 1
        self._batch.go_to(sequence, sequence.known)

    def _conclude(self, sequence: Continuation, head_value: float | None) -> list[RequestState[Generation]]:
        if head_value is not None and not math.isfinite(head_value):
            return self._fail(sequence)
        length = sequence.end + (self._stopping.closing_token is None)
        for state in sequence.states:
            state.result = Generated(sequence.tokens[:length], sequence.given, sequence.text_end, head_value)
            state.job.finished += 1 - (sequence.text_end - sequence.given) / self._stopping.max_new_tokens
            state.job.count(input_tokens=length)
        return sequence.states

    def _fail(self, sequence: Continuation) -> list[RequestState[Generation]]:
        """Ends a sequence whose logits or reward head value are NaN or infinite."""
        written = min(sequence.known, sequence.text_end) - sequence.given
        for state in sequence.states:
            state.is_finite = False
            state.job.finished += 1 - written / self._stopping.max_new_tokens
        return sequence.states

    def _release(self, sequence: Continuation, keep: int) -> None:
        """Frees a sequence's slots and batch index. Its first `keep` tokens stay in the prefix cache."""
        self._cache.release(sequence.keys(keep), sequence.slots, sequence.held)
        self._admitted -= 1
        if sequence.batch_index >= 0:
            self._batch.leave(sequence)


class RecurrentGenerationScheduler(GenerationScheduler):
    """Schedules generation for a model with recurrent layers.

    A sequence's first decode step reads a cached state, and its later steps update one state slot in place. Such an
    update cannot be undone. So no step is planned before the previous step's tokens are back, and a sequence reserves
    KV slots up to its end, since resuming it would need a saved state.
    """

    def schedule_decode(self) -> DecodePlan | None:
        if self._decoding or not (plan := super().schedule_decode()):
            return None
        rows, _ = self._decoding[-1]
        sources = np.array([sequence.source for sequence in rows.sequences], np.int32)
        targets = np.array([sequence.target for sequence in rows.sequences], np.int32)
        if plan.joined:
            for index in plan.joined.batch_indices.tolist():
                self._leave_source(self._batch.running[index])
        return replace(plan, states=StatePlan(sources, targets))

    @property
    def _states(self) -> StateCache:
        assert self._cache.states is not None
        return self._cache.states

    @property
    def _most_admitted(self) -> int:
        return self.budget.decode_rows

    def _queue(self, job: JobState, sequences: list[Continuation]) -> None:
        prefilled = {sequence: sequence.keys(sequence.given - 1) for sequence in sequences}
        ordered = sorted(sequences, key=lambda sequence: prefilled[sequence].tobytes())
        forks = [0, *(common_prefix(prefilled[first], prefilled[second]) for first, second in pairwise(ordered))]
        for sequence, later_forks in zip(ordered, find_later_forks(forks), strict=True):
            sequence.later_forks = (*later_forks, *sequence.request.later_forks)
        super()._queue(job, ordered)

    def _reservation(self, remaining: int) -> int:
        return remaining

    def _state_needs(self, step: StepBuilder, sequence: Continuation, run: Run) -> StateNeeds:
        # Save the recurrent state where other sequences fork from this one, and where the cache hit ends. Scoring
        # requests and later calls may fork at the same positions.
        forks = set(sequence.later_forks)
        if run.cached != run.start:
            forks.add(run.cached)
        forks = {at for at in forks if at <= run.stop}
        return StateNeeds(
            required=[run.start, run.stop],
            optional=forks,
            lasting=forks,
            may_drop=not (step.rows or self._admitted),
            decode_slots=int(run.ends_sequence),
        )

    def _hold(self, sequence: Continuation, keys: Ints, spare: int) -> None:
        sequence.source = self._states.hold(self._cache.path(keys))
        sequence.target = self._states.lend()
        self._states.free_after_step(sequence.source)
        super()._hold(sequence, keys, spare)

    def _leave_source(self, sequence: Continuation) -> None:
        """Releases the cached state that a sequence started from. Later steps update its own state slot in place."""
        if sequence.source != sequence.target:
            self._states.release(sequence.source)
            sequence.source = sequence.target

    def _release(self, sequence: Continuation, keep: int) -> None:
        self._leave_source(sequence)
        super()._release(sequence, keep)
        follows = int(self._cache.path(sequence.keys(keep))[-1]) if keep > sequence.held else None
        self._states.give_back(sequence.target, follows)


class UnsharedGenerationScheduler(GenerationScheduler):
    """Schedules a model that manages its own KV. Nothing is prefilled or cached; slots only limit what runs at once."""

    _takes_turns = False

    def _admit(self, step: StepBuilder, sequence: Continuation) -> bool:
        if not self._cache.can_hold(nothing := sequence.keys(0), sequence.end):
            return False
        sequence.slots = self._cache.hold(nothing, sequence.end)
        sequence.job.count(computed_tokens=sequence.known - 1)
        return True

    def _release(self, sequence: Continuation, keep: int) -> None:
        super()._release(sequence, keep=0)

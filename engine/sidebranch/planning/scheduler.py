"""Decides what each step of one model computes, and hands the step's values back to their requests."""

from collections import OrderedDict, deque
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from sidebranch.planning.admission import Run, StateNeeds, admit_run, propose_run
from sidebranch.planning.budget import Budget
from sidebranch.planning.cache import PrefixCache
from sidebranch.planning.decode_step import DecodePlan
from sidebranch.planning.fairness import Shares
from sidebranch.planning.generation import (
    GenerationScheduler,
    RecurrentGenerationScheduler,
    UnsharedGenerationScheduler,
)
from sidebranch.planning.recurrent import StateCache
from sidebranch.planning.request import AnyReadout, Generation, JobState, Request, RequestState, Stopping
from sidebranch.planning.step import Outputs, Phase, Recipients, StepBuilder, StepPlan
from sidebranch.planning.tree import Branch, build_tree, build_unshared_tree

Plan = StepPlan | DecodePlan

# A job's prefix may be evicted while other jobs run. To amortise recomputing it, a job keeps its turn until it has
# computed this many times the prefix's length.
_WORK_PER_PREFIX = 4
# Each fork saves a recurrent state, whose slot cannot be reused until a later step. To keep the state pool small, a
# step gets one fork per `_TOKENS_PER_FORK` tokens of its budget, and at least `_LEAST_FORKS`.
_LEAST_FORKS = 9
_TOKENS_PER_FORK = 128


class Scheduler:
    """A decoder's scheduler. KV counts as cached once its step is planned, so every plan must be run, in order.

    A branch is the tokens that one sequence adds to the prefix tree, and each job's branches are scheduled depth first.
    A branch's prefix then lies within the sequence before it. So a job that runs alone computes no token twice, as long
    as the cache can hold one whole sequence.
    """

    _generation_type = GenerationScheduler

    def __init__(self, budget: Budget, stopping: Stopping | None = None) -> None:
        states = StateCache(budget) if budget.states else None
        self.budget = budget
        self.cache = PrefixCache(budget.cache_slots, states, budget.retained_tokens)
        self._call_opener = JobState()  # the job at which the cache last began a call
        self._generations = self._generation_type(self.cache, budget, stopping) if stopping else None
        self._queues: OrderedDict[JobState, deque[Branch]] = OrderedDict()  # The first job is the one being served.
        self._shares = Shares()
        self._position = 0  # the position up to which the current job's first branch has been scheduled
        self._served = 0  # the tokens scheduled for that job in its current turn
        self._recipients: deque[dict[AnyReadout, Recipients]] = deque()  # one entry for each scoring step in flight
        self._finished: list[RequestState[Any]] = []

    @property
    def has_work(self) -> bool:
        return bool(self._queues or (self._generations and self._generations.has_work))

    def extend(self, budget: Budget) -> None:
        """Switches to a budget that differs only in having more cache slots. The cache keeps its contents."""
        self.budget = budget
        self.cache.extend(budget.cache_slots)
        if self._generations:
            self._generations.budget = budget

    def add(self, states: Sequence[RequestState[Any]]) -> None:
        """Queues one job's requests as one prefix tree. They share KV with other requests through the prefix cache."""
        if states and self._begins_call(states[0].job):
            self._call_opener = states[0].job
            self.cache.begin_call()
        if generations := [state for state in states if isinstance(state.request, Generation)]:
            if self._generations is None:
                raise ValueError("this model was not loaded to generate")
            self._generations.add(generations)
        if reads := [state for state in states if isinstance(state.request, Request)]:
            if (longest := max(len(state.request.tokens) for state in reads)) > self.budget.cache_tokens:
                raise ValueError(f"a sequence of {longest} tokens cannot fit a cache of {self.budget.cache_tokens}")
            self._shares.join(reads[0].job)
            self._queues.setdefault(reads[0].job, deque()).extend(self._build_tree(reads))

    def abort(self, job: JobState) -> None:
        """Drops a job's work that is not yet in a step."""
        if job is next(iter(self._queues), None):
            self._position = self._served = 0
        self._queues.pop(job, None)
        if self._generations:
            self._generations.abort(job)

    def schedule(self, phases: Container[Phase] = tuple(Phase)) -> Plan | None:
        """Plans the next step, of one of `phases`. Scoring has priority, so it runs while its prefixes are cached."""
        plan: Plan | None = self._schedule_scoring() if Phase.SCORE in phases else None
        if self._generations and not plan and not self._queues and Phase.PREFILL in phases:
            plan = self._generations.schedule_prefill()
        if self._generations and not plan and Phase.DECODE in phases:
            plan = self._generations.schedule_decode()
        return plan

    def finish(self, plan: Plan, outputs: Outputs) -> None:
        """Records a step's outputs. The steps of each phase must finish in the order in which they were planned."""
        if isinstance(plan, DecodePlan):
            assert self._generations is not None
            self._finished += self._generations.finish_decode(plan, outputs)
        elif plan.phase is Phase.PREFILL:
            assert self._generations is not None
            self._generations.finish_prefill()
        else:
            for readout, recipients in self._recipients.popleft().items():
                self._deliver(outputs[readout], recipients)

    def pop_finished(self) -> list[RequestState[Any]]:
        finished, self._finished = self._finished, []
        return finished

    def _begins_call(self, job: JobState) -> bool:
        """Returns whether the prefix cache should count a job as a new call, which ages the earlier calls' prefixes.

        Concurrent jobs count as one call, but only until the first of them ends. Otherwise no prefix would ever be old
        in an engine that is always busy.
        """
        opener = self._call_opener
        has_ended = opener.error is not None or opener.finished >= opener.submitted
        return job is not opener and (has_ended or not self.has_work)

    def _build_tree(self, states: Sequence[RequestState[Request]]) -> list[Branch]:
        return build_tree(states)

    def _schedule_scoring(self) -> StepPlan | None:
        """Fills a step from the jobs in rotation. Returns None if decoding sequences hold too much of the cache."""
        step = StepBuilder(Phase.SCORE)
        while self._queues:
            job, branches = next(iter(self._queues.items()))
            if not (rows := step.rows):
                self.cache.begin_step()
            is_whole = self._add_branch(step, branches[0])
            job.count(computed_tokens=step.rows - rows)
            self._served += step.rows - rows
            self._shares.charge(job, step.rows - rows)
            if not is_whole:
                break
            for state in branches.popleft().ends:
                state.is_scheduled = True
                self._check_finished(state)
            # Jobs rotate only between sequences. Two long sequences could otherwise evict each other for ever.
            if not branches:
                del self._queues[job]
            elif len(self._queues) > 1 and self._served >= max(
                self.budget.step_tokens, _WORK_PER_PREFIX * branches[0].fork
            ):
                self._queues.move_to_end(job)
            else:
                continue
            self._served = 0
            self._shares.pass_turn(self._queues)
        if not step.rows:
            return None
        plan, recipients = step.build()
        self._recipients.append(recipients)
        return plan

    def _add_branch(self, step: StepBuilder, branch: Branch) -> bool:
        """Adds as much of a branch as the step has room for. Returns whether the whole branch is now scheduled."""
        position = max(self._position, branch.fork)
        # The cache holds only KV, so a position whose output is requested must be computed even if it is cached.
        run = propose_run(step, self.cache, self.budget, branch.keys, latest_start=max(branch.first_read, position))
        if run is None:
            return False
        # A later step needs all the KV of an unfinished branch.
        keep = max(branch.keep, run.start) if run.ends_sequence else run.stop
        reads = (part for read in branch.reads if (part := read.within(position, run.stop)))
        if not admit_run(step, self.cache, run, keep, self._state_needs(step, branch, run), reads):
            return False
        self._position = 0 if run.ends_sequence else max(run.stop, position)
        return run.ends_sequence

    def _state_needs(self, step: StepBuilder, branch: Branch, run: Run) -> StateNeeds | None:
        return None

    def _deliver(self, step_values: np.ndarray, recipients: Recipients) -> None:
        """Copies one read-out's values into the results of the requests that wait for them."""
        values = step_values[recipients.value_indices]
        all_finite = _is_finite(values)
        start = 0
        for read in recipients.reads:
            stop = start + read.last - read.first
            if not all_finite and not _is_finite(values[start:stop]):
                read.state.is_finite = False
            read.state.fill(read.first, values[start:stop])
            self._check_finished(read.state)
            start = stop

    def _check_finished(self, state: RequestState[Request]) -> None:
        if state.is_scheduled and not state.unread:
            state.result = np.empty(0, np.float32) if state.result is None else state.result
            state.job.finished += 1
            if state.is_finite:
                state.job.count(input_tokens=state.request.input_tokens)
            self._finished.append(state)


class RecurrentScheduler(Scheduler):
    """The scheduler of a decoder with recurrent layers. A cache hit ends at the deepest state that was kept."""

    _generation_type = RecurrentGenerationScheduler

    def _build_tree(self, states: Sequence[RequestState[Request]]) -> list[Branch]:
        return build_tree(states, is_recurrent=True)

    def _state_needs(self, step: StepBuilder, branch: Branch, run: Run) -> StateNeeds:
        assert self.cache.states is not None
        # Keep the prompt's states for later calls. That includes the state where the cache hit ends: this prompt forks
        # from an earlier call's there, and the next call's may too.
        lasting = {at for at in (*branch.later_forks, run.cached, branch.prompt_end) if at <= branch.prompt_end}
        # Of a rollout's prefixes, a later call can extend only the longest. Save its state if there are spare slots.
        if branch.grows_from > max(branch.later_forks, default=0) and self.cache.states.has_spare_room:
            lasting.add(branch.grows_from)
        return StateNeeds(
            required=[run.start] if run.ends_sequence else [run.start, run.stop],
            optional={at for at in (*branch.later_forks, *lasting) if at <= run.stop},
            lasting=lasting,
            may_drop=not step.rows,
            keeps_source=run.start in branch.later_forks,
            most_forks=max(_LEAST_FORKS, self.budget.step_tokens // _TOKENS_PER_FORK) if step.rows else None,
        )


class UnsharedScheduler(Scheduler):
    """The scheduler of a model that keeps no KV, such as an encoder. A step holds whole sequences."""

    _generation_type = UnsharedGenerationScheduler

    def _build_tree(self, states: Sequence[RequestState[Request]]) -> list[Branch]:
        return build_unshared_tree(states)

    def _add_branch(self, step: StepBuilder, branch: Branch) -> bool:
        if step.rows + len(branch.keys) > self.budget.step_tokens:
            return False
        step.add(branch.keys, 0, len(branch.keys), np.empty(0, np.int32), branch.reads)
        return True


def _is_finite(values: np.ndarray) -> bool:
    """Returns whether no value is NaN or infinite. Only floats can be."""
    return values.dtype.kind != "f" or bool(np.isfinite(values).all())

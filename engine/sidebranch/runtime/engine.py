"""The engine: `submit` takes requests from any thread, and `step` schedules, runs and finishes them."""

import signal
import threading
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from sidebranch.errors import InputError, ModelError, Retry
from sidebranch.planning.request import Generation, JobState, Request, RequestState
from sidebranch.planning.scheduler import Scheduler
from sidebranch.rows import as_row_error
from sidebranch.runtime import forking
from sidebranch.runtime.readouts import ReadoutCache
from sidebranch.runtime.stats import Stats
from sidebranch.tracing import named

if TYPE_CHECKING:  # A server's client has an engine with no models, and no torch.
    from sidebranch.runtime.loading import ModelHandle
    from sidebranch.runtime.model_runner import ModelRunner
    from sidebranch.runtime.sharing import Use

_POLL_SECONDS = 0.1  # How often a waiting thread checks whether it should take over the stepping.
_LAST_STEP_SECONDS = 10  # How long `os.fork` waits for a step that is still running after its call returned.


@dataclass(eq=False)
class _Submission:
    """The requests of one call of `Engine.submit`."""

    job: JobState
    pending: list[tuple[Request | Generation, Future[Any]]]
    longest: dict[int, int]  # for each model, the most KV slots that one of the requests needs
    is_admitted: bool = False

    @property
    def is_done(self) -> bool:
        while self.pending and self.pending[-1][1].done():
            self.pending.pop()
        return not self.pending


class Quarantine:
    """Reruns requests whose results are not finite, to tell those that cause NaN from those that it only spread to.

    Attention multiplies a masked key's value by zero, and zero times NaN is NaN. So one token's NaN can reach the other
    rows of its attention tile, a prefix that they share and, through the cache, any later request. A finite result is
    unaffected.

    The requests rerun in groups, each on an empty cache. The group size doubles after a group whose results are all
    finite, and returns to one after a failure. So n requests take at most 4n runs, however many are at fault.
    """

    def __init__(self) -> None:
        self.is_active = False  # New submissions wait while the cache may hold NaN, or a group is being rerun.
        self._waiting: deque[RequestState[Any]] = deque()
        self._group_size = 0  # the running group's size; 0 while requests are on their first run
        self._group_failed = False

    def take(self, state: RequestState[Any]) -> bool:
        """Queues a request with a non-finite result for a rerun. Returns False if it ran alone, and so is the cause."""
        self.is_active = self._group_failed = True
        if self._group_size == 1:
            return False
        state.job.submitted += 1
        self._waiting.append(RequestState[Any](state.request, state.job, state.future))
        return True

    def next_group(self) -> list[RequestState[Any]]:
        """Returns the requests to run next, once nothing else is running. With none left, the quarantine ends."""
        size = 1 if self._group_failed else 2 * self._group_size
        group: list[RequestState[Any]] = []
        while self._waiting and len(group) < size:
            if not (state := self._waiting.popleft()).future.done():  # Skip the requests of aborted jobs.
                group.append(state)
        self.is_active = bool(group)
        self._group_size = len(group)
        self._group_failed = False
        return group


class Engine:
    """Runs requests on its models. The engine has no thread of its own: whoever waits for a result calls `step`.

    A scheduler counts KV as cached once its step is planned, so a failed or interrupted step invalidates the cache. The
    next step then restarts every unfinished request, which gives the same results.

    A request that fails by itself has a `RowError` as its result. Only a failure of a whole job is an exception.
    """

    def __init__(self) -> None:
        self.runners: list[ModelRunner] = []
        self.loaded: dict[Use, ModelHandle] = {}  # The loader looks here for a model that it can share.
        self.schedulers: dict[int, Scheduler] = {}  # created at each model's first request
        self.readouts = ReadoutCache()
        self._totals = JobState()
        self._submissions: dict[_Submission, None] = {}  # an ordered set of the unfinished submissions, oldest first
        # After a failed step, these submissions run one at a time, to find the one that caused the failure.
        self._isolated: deque[_Submission] = deque()
        self._quarantine = Quarantine()
        self._needs_restart = False
        self._stepping = threading.RLock()
        self._waiters: dict[threading.Event, None] = {}
        self.callers = WeakSet[object]()  # The open jobs. Their threads may hold locks, which makes a fork unsafe.
        self._fork_fault: str | None = None

    @property
    def stats(self) -> Stats:
        return Stats.of(self._totals)

    @property
    def has_work(self) -> bool:
        return bool(self._submissions)

    @property
    def fault(self) -> str | None:
        """Why one of the models can never run again, as when a tensor-parallel rank has died, or None."""
        return self.fault_of(range(len(self.runners)))

    def fault_of(self, models: Iterable[int]) -> str | None:
        return next((fault for model in models if (fault := self.runners[model].fault)), None)

    def add_model(self, runner: "ModelRunner") -> int:
        """Returns the number by which requests name the model."""
        forking.watch(self)
        self.runners.append(runner)
        self._change_allowances(pools=max(sum(each.shares_prefixes for each in self.runners), 1))
        return len(self.runners) - 1

    def keep_whole_pools(self) -> None:
        """Lets old prompts fill each model's KV pool before any is evicted, as suits a server."""
        self._change_allowances(keeps_whole_pool=True)
        if any(runner.budget and runner.budget.retained_tokens is not None for runner in self.runners):
            self.reset(free_memory=True)  # The next step chooses new budgets.

    def new_job(self, totals: JobState | None = None) -> JobState:
        """`totals`, itself from this method, counts the jobs of one of the rewards that share the engine."""
        self._check_process()
        return JobState(totals or self._totals)

    def submit(self, requests: Sequence[Request | Generation], job: JobState | None = None) -> list[Future[Any]]:
        """Queues requests, even during a step. A request that can never run gets its error as its result at once."""
        if not requests:
            return []
        job = job or self.new_job()
        futures = [Future[Any]() for _ in requests]
        longest: dict[int, int] = {}
        pending = []
        for request, future in zip(requests, futures, strict=True):
            try:
                slots = self.runners[request.model].check(request)
            except InputError as error:
                future.set_result(as_row_error(error))
            else:
                longest[request.model] = max(slots, longest.get(request.model, 0))
                pending.append((request, future))
        if pending:
            job.submitted += len(pending)
            self._submissions[_Submission(job, pending, longest)] = None
        if job.error:
            self.abort(job, job.error)
        self._wake_a_waiter()
        return futures

    def step(self) -> None:
        """Launches one step of each model, and collects the steps that have ended. Errors go to the job's futures."""
        with self._stepping:
            try:
                if self._needs_restart:
                    self._restart(free_memory=True)
                self._needs_restart = True  # Set before the step, since an interrupt could skip an except block.
                self._admit()
                self._launch()
                self._finish()
                self._needs_restart = False
            except Retry:
                self.schedulers.clear()
            except Exception as error:
                if _is_interrupt(error):
                    raise
                self._handle_failure(error)

    def step_until(
        self, is_done: Callable[[], bool], wakeup: threading.Event, between_steps: Callable[[], None] = lambda: None
    ) -> None:
        """Steps until `is_done`, or waits while another thread steps. Whoever makes `is_done` true sets `wakeup`."""
        self._waiters[wakeup] = None
        try:
            while not is_done():
                wakeup.clear()
                if not self._try_step() and not is_done():
                    wakeup.wait(_POLL_SECONDS)
                between_steps()
        finally:
            del self._waiters[wakeup]
            self._wake_a_waiter()

    def abort(self, job: JobState, error: BaseException) -> None:
        """Fails a job's unfinished requests, and any that it submits later. Their work stops after this step."""
        job.error = job.error or error
        for submission in list(self._submissions):
            if submission.job is not job:
                continue
            for _, future in list(submission.pending):
                with suppress(InvalidStateError):
                    future.set_exception(job.error)

    def reset(self, free_memory: bool, move_weights: bool = False) -> None:
        """Clears the caches. Optionally frees the device's KV pools, CUDA graphs and weights, until the next step."""
        self._check_process()
        self.readouts.clear()
        with self._stepping:
            needed_restart = self._needs_restart
            self._needs_restart = True
            self._restart(free_memory or needed_restart)
            if free_memory:
                for runner in self.runners:
                    runner.finish_release(move_weights)
            self._needs_restart = False

    def close(self) -> None:
        """Ends the processes of any split models now. Otherwise they end when the engine is garbage-collected."""
        for runner in self.runners:
            runner.close()

    def before_fork(self) -> None:
        """Lets the last step end, since an awaited call may return while another thread is still in that step."""
        if not self.callers and self._stepping.acquire(timeout=_LAST_STEP_SECONDS):
            self._stepping.release()

    def after_fork(self) -> None:
        """Runs in a forked child, and disables the engine there unless it was idle, on a CPU and not split."""
        self._waiters.clear()  # The parent's threads do not exist here, and must not take the child's wake-ups.
        if any(runner.resources.device.type != "cpu" for runner in self.runners):
            self._fork_fault = "was loaded on a GPU before this process was forked, and CUDA does not survive a fork"
        elif any(runner.ranks > 1 for runner in self.runners):
            self._fork_fault = "has tensor-parallel ranks, which serve only the process that this one was forked from"
        elif self.callers or not self._stepping.acquire(blocking=False):
            self._fork_fault = "was in use when this process was forked, and that call cannot end here"
        else:
            self._stepping.release()

    def _change_allowances(self, **changes: Any) -> None:
        for runner in self.runners:
            runner.resources = replace(runner.resources, allowance=replace(runner.resources.allowance, **changes))

    def _check_process(self) -> None:
        if self._fork_fault:
            remedy = "start processes with the 'spawn' method, and pass them the reward or load it there"
            raise ModelError(f"this reward {self._fork_fault}; {remedy}")

    def _try_step(self) -> bool:
        try:
            if is_stepping := self.has_work and self._stepping.acquire(blocking=False):
                self.step()
        finally:
            # Always try to release: an interrupt may have come after `acquire` but before `is_stepping` was set.
            with suppress(RuntimeError):
                self._stepping.release()
        return is_stepping

    def _wake_a_waiter(self) -> None:
        for wakeup in list(self._waiters)[:1]:
            wakeup.set()

    def _admit(self) -> None:
        """Hands new submissions to the schedulers, first making room for their longest sequences."""
        self._retire()
        if self._quarantine.is_active and self._is_idle:
            self._admit_from_quarantine()
        if self._quarantine.is_active:
            return
        allowed = [self._isolated[0]] if self._isolated else list(self._submissions)
        running: set[JobState] = set()
        blocked: set[JobState] = set()
        for submission in allowed:
            if submission.job in blocked:
                continue
            if not submission.is_admitted:
                if not all(self._has_room(model, slots) for model, slots in submission.longest.items()):
                    # Changing the budget restarts all work, so let the job's earlier submissions finish first.
                    if submission.job in running:
                        blocked.add(submission.job)
                        continue
                    self._restart(free_memory=True)
                    return self._admit()
                self._schedule(submission, allowed)
            running.add(submission.job)

    @property
    def _is_idle(self) -> bool:
        is_running = any(runner.oldest_steps for runner in self.runners)
        return not is_running and not any(scheduler.has_work for scheduler in self.schedulers.values())

    def _admit_from_quarantine(self) -> None:
        """Reruns the next group of requests that gave NaN or infinity, with empty prefix caches.

        NaN left in the KV pools is harmless, since a slot is always written before it is read.
        """
        self.schedulers.clear()
        trees: dict[tuple[int, JobState], list[RequestState[Any]]] = defaultdict(list)
        for state in self._quarantine.next_group():
            trees[state.request.model, state.job].append(state)
        for (model, _), states in trees.items():
            self._add(model, states, others=())  # The runner's budget already fits these requests.

    def _has_room(self, model: int, slots: int) -> bool:
        runner = self.runners[model]
        scheduler = self.schedulers.get(model)
        return not runner.must_grow(slots) or (scheduler is not None and runner.extend(scheduler, slots))

    def _schedule(self, submission: _Submission, others: Sequence[_Submission]) -> None:
        states: dict[int, list[RequestState[Any]]] = defaultdict(list)
        for request, future in submission.pending:
            if not future.done():
                states[request.model].append(RequestState[Any](request, submission.job, future))
        for model in states:
            self._add(model, states[model], others)
        submission.is_admitted = True

    def _add(self, model: int, states: Sequence[RequestState[Any]], others: Sequence[_Submission]) -> None:
        """Gives one job's requests to a model's scheduler. A new one is sized for the longest sequence in `others`."""
        if model not in self.schedulers:
            longest = max((other.longest.get(model, 0) for other in others), default=0)
            self.schedulers[model] = self.runners[model].start(longest)
        with named("build tree"):
            self.schedulers[model].add(states)

    def _launch(self) -> None:
        """Launches a step of each model, so that their streams overlap. If none can launch, waits for a step."""
        has_launched = False
        with named("plan and launch"):
            for model, scheduler in self.schedulers.items():
                if plan := scheduler.schedule(self.runners[model].free_phases):
                    self.runners[model].launch(plan)
                    has_launched = True
        if not has_launched and (steps := [step for runner in self.runners for step in runner.oldest_steps]):
            with named("wait"):
                min(steps, key=lambda step: step.urgency).launch.wait()

    def _finish(self) -> None:
        for model, scheduler in self.schedulers.items():
            for plan, outputs in self.runners[model].collect():
                scheduler.finish(plan, outputs)
            for state in scheduler.pop_finished():
                if not state.is_finite and self._quarantine.take(state):
                    continue
                with suppress(InvalidStateError):  # The request's job was aborted.
                    state.future.set_result(state.result if state.is_finite else self.runners[model].not_finite())
        self._retire()

    def _retire(self) -> None:
        """Forgets the submissions that are done, and stops the work of aborted jobs."""
        for submission in [submission for submission in list(self._submissions) if submission.is_done]:
            if submission.job.error:
                for scheduler in self.schedulers.values():
                    scheduler.abort(submission.job)
            del self._submissions[submission]
        while self._isolated and self._isolated[0].is_done:
            self._isolated.popleft()

    def _restart(self, free_memory: bool) -> None:
        """Drops every scheduler. All models free their memory together, since their graphs may share a stream."""
        self.schedulers.clear()
        self._quarantine = Quarantine()
        for submission in list(self._submissions):
            submission.is_admitted = False
        for runner in self.runners:
            runner.drain()
        if free_memory:
            for runner in self.runners:
                runner.release()

    def _handle_failure(self, error: Exception) -> None:
        """Handles a failed step. Runs each job alone until the one that fails is found, and aborts only that one."""
        self.schedulers.clear()
        self._retire()
        if self._isolated:
            self.abort(self._isolated.popleft().job, error)
        else:
            oldest = {submission.job: submission for submission in reversed(list(self._submissions))}
            self._isolated.extend(sorted(oldest.values(), key=lambda submission: len(submission.pending)))
        self._retire()


def _is_interrupt(error: Exception) -> bool:
    """Returns whether a signal handler raised the error, as a caller's timeout does. The step is then not at fault."""
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    frames = traceback.walk_tb(error.__traceback__)
    return isinstance(error, TimeoutError) or any(frame.f_code in handlers for frame, _ in frames)

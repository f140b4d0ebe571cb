"""Runs jobs for asyncio callers. One thread steps the engine; each job renders and tokenises on its own thread."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

from sidebranch.errors import ModelError, one_line
from sidebranch.planning.request import JobState
from sidebranch.runtime.engine import Engine
from sidebranch.runtime.job import Job
from sidebranch.runtime.pacing import Pacer
from sidebranch.runtime.stats import Progress

_Result = TypeVar("_Result")

# The most jobs of one reward that run at once; others wait for a thread. This many single responses fill a GPU.
MOST_JOBS = 512
# Maps each open job to the id of the process that started it, since a forked child inherits its parent's jobs.
_AWAITED: dict[Job, int] = {}


def _cancel_at_exit() -> None:
    """Cancels the open jobs. At exit, Python waits for a thread pool's work even if its event loop has stopped."""
    for job, process in _AWAITED.copy().items():
        if process == os.getpid():
            job.cancel()


threading._register_atexit(_cancel_at_exit)  # type: ignore[attr-defined]  # `atexit` would run only after that wait.


class _Worker:
    """A thread that runs tasks in order.

    Unlike with a `ThreadPoolExecutor`, queueing a task never blocks, and Python can exit without waiting for a task.
    """

    def __init__(self, name: str) -> None:
        self.tasks = SimpleQueue[Callable[[], None] | None]()
        self.may_be_abandoned = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Waits for the running task, since torch aborts the process if Python exits during a step."""
        self.tasks.put(None)
        if not self.may_be_abandoned and self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        while task := self.tasks.get():
            task()
            del task  # An idle thread must not keep the weights in memory.


def _fulfil(future: Future[_Result], function: Callable[[], _Result]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)


class _Stepper:
    """The thread that steps an engine while any of its jobs is open."""

    def __init__(self) -> None:
        self.worker = _Worker("sidebranch")
        self.stop = weakref.finalize(self, self.worker.stop)  # It also runs when this object is collected, or at exit.
        self.jobs: dict[Job, Background] = {}
        self._is_stepping = False
        self._lock = threading.Lock()
        self._wakeup = threading.Event()

    @contextmanager
    def stepping(self, engine: Engine, job: Job, owner: "Background") -> Iterator[None]:
        with self._lock:
            self.jobs[job] = owner
            if not self._is_stepping:
                self.worker.tasks.put(partial(self._step_while_needed, engine))
                self._is_stepping = True
        try:
            yield
        finally:
            with self._lock:
                del self.jobs[job]
                if not self.jobs:
                    self._wakeup.set()

    def _step_while_needed(self, engine: Engine) -> None:
        while True:
            try:
                engine.step_until(lambda: not self.jobs, self._wakeup, self._report_progress)
            except BaseException as error:
                for owner in set(self.jobs.copy().values()):
                    owner.fail(error)
            with self._lock:
                if not self.jobs:
                    self._is_stepping = False
                    return

    def _report_progress(self) -> None:
        for job in list(self.jobs):
            try:
                job.report_steps()
            except Exception as error:  # A caller's callback must fail only that caller.
                job.cancel(error)


class Background:
    """The background threads of one reward, in one process. Any number of event loops may use them."""

    def __init__(
        self, on_failure: Callable[[BaseException], None] = lambda _: None, beside: "Background | None" = None
    ) -> None:
        """`on_failure` is called if the stepping loop itself fails, which also fails every open job.

        `beside` belongs to another reward on the same engine, and must be closed last. The two share only the stepping
        thread, so one reward's jobs never wait for the other's threads.
        """
        self._on_failure = on_failure
        self.totals: JobState | None = None  # If set, it counts the tokens of these jobs.
        self.pacer: Pacer | None = None  # If set, these jobs prepare their text in turn.
        self._stepper: _Stepper = beside._stepper if beside else _Stepper()
        self._starter = _Worker("sidebranch-starter")  # Starting hundreds of threads would stall the event loop.
        self._stops: list[Callable[[], object]] = [weakref.finalize(self, self._starter.stop)]
        self._stops += [] if beside else [self._stepper.stop]
        self._text_threads = ThreadPoolExecutor(MOST_JOBS, "sidebranch-request")

    def load(self, function: Callable[[], _Result]) -> Future[_Result]:
        """Loads a model by calling `function` on the thread that steps the engine.

        Loading on another thread would start a second OpenMP thread pool, which slows every step on a CPU.
        """
        future = Future[_Result]()
        worker = self._stepper.worker

        def load() -> _Result:
            worker.may_be_abandoned = True
            try:
                return function()
            finally:
                worker.may_be_abandoned = False

        worker.tasks.put(partial(_fulfil, future, load))
        return future

    async def run(self, engine: Engine, work: Callable[[Job], _Result], progress: Progress | None = None) -> _Result:
        """Calls `work` with a new job, which is batched with all other jobs. Cancelling drops its requests."""
        # Only the thread that creates a job steps the engine for it. Creating the job on the event loop's thread
        # makes the thread that runs `work` wait for its results, and never step the engine.
        with Job(engine, progress, totals=self.totals) as job:
            future = Future[_Result]()
            _AWAITED[job] = os.getpid()
            try:
                self._starter.tasks.put(partial(self._start, future, partial(self._work, engine, work, job)))
                return await asyncio.wrap_future(future)
            finally:
                del _AWAITED[job]

    def cancel_all(self, error: BaseException | None = None) -> None:
        for job, owner in self._stepper.jobs.copy().items():
            if owner is self:
                job.cancel(error)

    def fail(self, error: BaseException) -> None:
        self._on_failure(error)
        self.cancel_all(ModelError(f"a step failed: {one_line(error)}"))

    def close(self) -> None:
        self.cancel_all()
        self._text_threads.shutdown()
        for stop in self._stops:
            stop()

    def _start(self, future: Future[_Result], function: Callable[[], _Result]) -> None:
        try:
            self._text_threads.submit(_fulfil, future, function)
        except RuntimeError as error:  # The system is out of threads, or the process is exiting.
            with suppress(InvalidStateError):
                future.set_exception(error)

    def _work(self, engine: Engine, work: Callable[[Job], _Result], job: Job) -> _Result:
        job.check_cancelled()
        with self._stepper.stepping(engine, job, self), job.paced(self.pacer) if self.pacer else nullcontext():
            result = work(job)
            job.report_end()  # Otherwise the job's exit would call `progress` on the event loop's thread.
            return result

"""Runs jobs for asyncio callers. One thread steps the engine; each job renders and tokenises on its own thread."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

from sidebranch.errors import ModelError, one_line
from sidebranch.runtime.engine import Engine
from sidebranch.runtime.job import Job
from sidebranch.runtime.stats import Progress

_Result = TypeVar("_Result")

# The most jobs that run at once; further jobs wait for a thread. This many jobs of one response each fill a GPU.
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


class Background:
    """The background threads of one engine, in one process. Any number of event loops may use them."""

    def __init__(self, on_failure: Callable[[BaseException], None] = lambda _: None) -> None:
        """`on_failure` is called if the stepping loop itself fails, which also fails every open job."""
        self._on_failure = on_failure
        self._stepping_thread = _Worker("sidebranch")
        self._starter = _Worker("sidebranch-starter")  # Starting hundreds of threads would stall the event loop.
        # The finalizers stop the workers when this object is collected, or at exit.
        self._stops = [weakref.finalize(self, worker.stop) for worker in (self._starter, self._stepping_thread)]
        self._text_threads = ThreadPoolExecutor(MOST_JOBS, "sidebranch-request")
        self._jobs: set[Job] = set()
        self._is_stepping = False
        self._lock = threading.Lock()
        self._wakeup = threading.Event()

    def load(self, function: Callable[[], _Result]) -> Future[_Result]:
        """Loads a model by calling `function` on the thread that steps the engine.

        Loading on another thread would start a second OpenMP thread pool, which slows every step on a CPU.
        """
        future = Future[_Result]()
        worker = self._stepping_thread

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
        with Job(engine, progress) as job:
            future = Future[_Result]()
            _AWAITED[job] = os.getpid()
            try:
                self._starter.tasks.put(partial(self._start, future, partial(self._work, engine, work, job)))
                return await asyncio.wrap_future(future)
            finally:
                del _AWAITED[job]

    def cancel_all(self, error: BaseException | None = None) -> None:
        for job in list(self._jobs):
            job.cancel(error)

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
        with self._lock:
            self._jobs.add(job)
            if not self._is_stepping:
                self._stepping_thread.tasks.put(partial(self._step_while_needed, engine))
                self._is_stepping = True
        try:
            result = work(job)
            job.report_end()  # Otherwise the job's exit would call `progress` on the event loop's thread.
            return result
        finally:
            with self._lock:
                self._jobs.remove(job)
                if not self._jobs:
                    self._wakeup.set()

    def _step_while_needed(self, engine: Engine) -> None:
        while True:
            try:
                engine.step_until(lambda: not self._jobs, self._wakeup, self._report_progress)
            except BaseException as error:
                self._on_failure(error)
                self.cancel_all(ModelError(f"a step failed: {one_line(error)}"))
            with self._lock:
                if not self._jobs:
                    self._is_stepping = False
                    return

    def _report_progress(self) -> None:
        for job in list(self._jobs):
            try:
                job.report_steps()
            except Exception as error:  # A caller's callback must fail only that caller.
                job.cancel(error)

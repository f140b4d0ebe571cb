"""A server's engine in this process. One thread steps it, and each request does its text work on another."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress

from sidebranch.api.reward import Reward
from sidebranch.errors import InputError, ModelError, NotFiniteError, ResponseModelError, one_line
from sidebranch.rewards.call import Call, OnError, evaluation_of
from sidebranch.rewards.results import Evaluation, Results, WarningFilter
from sidebranch.rewards.splitting import split_by_count
from sidebranch.rewards.trial import plain_trial
from sidebranch.runtime.job import Job
from sidebranch.runtime.stats import Stats
from sidebranch.serving.engines import Answer, UnavailableError

_REQUESTS_IN_THE_ENGINE = 512  # Any more wait for a thread. This many single samples fill a GPU's steps.
_MOST_CANDIDATES = 1024  # A prompt's candidates form one tree, and no step runs while a tree is built.
_LOG = logging.getLogger("sidebranch")


class LocalEngine:
    def __init__(self, load: Callable[[], Reward]) -> None:
        """Loads the reward on the stepping thread. A second team of OpenMP threads would slow every step on a CPU."""
        loaded = Future[Reward]()
        self._fault: str | None = None
        self._jobs: set[Job] = set()
        self._warnings = WarningFilter()
        self._wakeup = threading.Event()
        self._text_threads = ThreadPoolExecutor(_REQUESTS_IN_THE_ENGINE, "sidebranch-request")
        self._thread = threading.Thread(target=self._serve, args=(load, loaded), name="sidebranch", daemon=True)
        self._thread.start()
        self._reward = loaded.result()
        self.info = self._reward.describe()

    @property
    def stats(self) -> Stats:
        return self._reward.stats

    async def score(self, call: Call) -> Answer:
        await self.check()
        if not len(call):
            return Answer(Evaluation({}, ()), Stats())
        try:
            return await self._run(call)
        except ResponseModelError:  # The model may fail on this row alone, or have broken down.
            await self._check_after_failure()
            raise
        except (InputError, UnavailableError):
            raise
        except RecursionError:
            raise InputError("a message is nested too deeply") from None
        except Exception as error:
            await self._check_after_failure()
            _LOG.error("a request failed", exc_info=error)
            raise ModelError(one_line(error)) from None

    async def check(self) -> None:
        if self._fault:
            raise UnavailableError(self._fault)

    def close(self) -> None:
        self._stop("the server is stopping")
        self._thread.join()
        self._text_threads.shutdown()
        del self._reward  # FastAPI caches the routes, which would keep the weights in memory.

    def _serve(self, load: Callable[[], Reward], loaded: Future[Reward]) -> None:
        try:
            loaded.set_result(reward := load())
        except BaseException as error:
            loaded.set_exception(error)
            return
        try:
            reward.engine.step_until(lambda: self._fault is not None, self._wakeup)
        except BaseException as error:
            self._die(error)

    async def _run(self, call: Call) -> Answer:
        """The job is made on the event loop's thread, so the thread that uses it waits, and never steps the engine."""
        with Job(self._reward.engine) as job:  # Leaving early, as when the client has gone, cancels its work.
            self._jobs.add(job)
            try:
                await self.check()
                evaluation = await asyncio.wrap_future(self._text_threads.submit(self._evaluate, call, job))
            finally:
                self._jobs.discard(job)
        self._log_once(evaluation, call.on_error)
        return Answer(evaluation, job.stats)

    def _evaluate(self, call: Call, job: Job) -> Evaluation:
        evaluator, results = self._reward.evaluator, Results()
        is_large = max(map(len, call.groups())) > _MOST_CANDIDATES
        is_large &= not (call.on_error.is_training and self.info.has_moving_floor)  # A part's floor is final.
        try:
            # Side by side, the pieces' text work would slow each other's trees. They share their prompt by the cache.
            for piece in split_by_count(call, self.info, _MOST_CANDIDATES) if is_large else [call]:
                results |= evaluator.evaluate(piece, job)
            if is_large:  # A later piece may have had a lower score than an earlier one's floor.
                evaluator.floor.assign(results.values(), call.is_penalty, call.floor)
            return evaluation_of(call, results, self.info)
        except CancelledError:
            raise UnavailableError(self._fault) from None

    async def _check_after_failure(self) -> None:
        """Declares the engine dead if it cannot score even a trivial response, as after a CUDA error."""
        try:
            with suppress(InputError):
                answer = await self._run(plain_trial(self.info.columns, self.info, count=2))
                errors = [result.error for result in answer.evaluation.results]
                if all(isinstance(error, NotFiniteError) for error in errors):
                    raise ModelError(errors[0])
        except Exception as error:
            self._die(error)
        await self.check()

    def _log_once(self, evaluation: Evaluation, on_error: OnError) -> None:
        for message in self._warnings.new(evaluation, on_error.is_training, repeats_counts=False):
            _LOG.warning("warning: %s (this is logged once)", message)

    def _die(self, error: BaseException) -> None:
        if not self._fault:
            _LOG.error("the engine has died", exc_info=error)
            self._stop(f"the engine has died: {one_line(error)}")

    def _stop(self, fault: str) -> None:
        self._fault = fault
        self._wakeup.set()
        for job in list(self._jobs):
            job.cancel()

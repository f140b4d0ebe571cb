"""A server's engine in this process. One thread steps it, and each request does its text work on another."""

import asyncio
import logging
import re
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress

from sidebranch.errors import InputError, ModelError, one_line, renumbering
from sidebranch.rewards.base import Reward
from sidebranch.rewards.call import Call, Evaluation, join_evaluations, make_call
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
        self._logged: set[str] = set()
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
        if not call.exchanges:
            return Answer(join_evaluations([], []), Stats())
        try:
            return await self._run(call)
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
        self._log_once(evaluation.warnings)
        return Answer(evaluation, job.stats)

    def _evaluate(self, call: Call, job: Job) -> Evaluation:
        def evaluate_piece(indices: list[int]) -> Evaluation:
            with renumbering(indices):
                return self._reward.evaluate(call.select(indices), job)

        try:
            # Side by side, the pieces' text work would slow each other's trees.
            if not self.info.needs_groups(call.explain) and (pieces := _split_large_groups(call)):
                return join_evaluations(pieces, list(map(evaluate_piece, pieces)))
            return self._reward.evaluate(call, job)
        except CancelledError:
            raise UnavailableError(self._fault) from None

    async def _check_after_failure(self) -> None:
        """Declares the engine dead if it cannot score even a trivial response, as after a CUDA error."""
        try:
            with suppress(InputError):
                columns = {name: ["a", "a"] for name in self.info.columns}
                await self._run(make_call(self.info.columns, "a", ["b", "c"], columns, traits=self.info))
        except Exception as error:
            self._die(error)
        await self.check()

    def _log_once(self, messages: list[str]) -> None:
        for message in messages:
            if (kind := re.sub(r"\d+", "", message)) not in self._logged:
                self._logged.add(kind)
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


def _split_large_groups(call: Call) -> list[list[int]]:
    """Returns the indices of each piece, or none if no prompt has too many candidates. Pieces share by the cache."""
    groups = call.groups()
    if max(map(len, groups)) <= _MOST_CANDIDATES:
        return []
    order = [index for group in groups for index in group]
    return [order[start : start + _MOST_CANDIDATES] for start in range(0, len(order), _MOST_CANDIDATES)]

"""The interface between the routes and the engines, and the engine that runs in the server's own process."""

import logging
from collections.abc import Callable, Coroutine, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

from sidebranch.api.reward import Reward
from sidebranch.errors import InputError, ModelError, NotFiniteError, ResponseModelError, one_line
from sidebranch.rewards.base import plain_trial
from sidebranch.rewards.call import Call, OnError, evaluation_of
from sidebranch.rewards.decisions import DecisionCall, Decisions
from sidebranch.rewards.log_prob_wire import renumbering, select
from sidebranch.rewards.log_probs import LogProbCall, LogProbs
from sidebranch.rewards.results import Evaluation, Results, WarningFilter
from sidebranch.rewards.splitting import split_by_count
from sidebranch.rewards.traits import RewardInfo
from sidebranch.runtime.background import Background
from sidebranch.runtime.job import Job
from sidebranch.runtime.pacing import Pacer
from sidebranch.runtime.stats import Stats

_Result = TypeVar("_Result")

# A call with more responses to one prompt than this is split up. Those responses form one token tree, and the engine
# runs no forward pass while it builds a tree.
_MOST_CANDIDATES = 1024
_LOG = logging.getLogger("sidebranch")


@dataclass(frozen=True)
class Answer:
    evaluation: Evaluation
    stats: Stats  # the token counts of this request alone


@dataclass(frozen=True)
class LogProbAnswer:
    results: list[LogProbs]
    stats: Stats


@dataclass(frozen=True)
class DecisionAnswer:
    decisions: Decisions
    stats: Stats


class UnavailableError(Exception):
    """No engine can score anything."""


class Engines(Protocol):
    info: RewardInfo

    @property
    def stats(self) -> Stats: ...

    async def score(self, call: Call) -> Answer:
        """Scores a call. Cancelling the coroutine cancels the work."""

    async def log_probs(self, call: LogProbCall) -> LogProbAnswer: ...

    async def decide(self, call: DecisionCall) -> DecisionAnswer: ...

    async def check(self) -> None:
        """Raises `UnavailableError` if no engine can score."""


class LocalEngine:
    """Runs one reward in this process. It may die while the other rewards on its engine go on."""

    def __init__(self, load: Callable[[], Reward], beside: Background | None = None, is_alone: bool = True) -> None:
        self._fault: str | None = None
        self._warnings = WarningFilter()
        self._background = Background(self._die, beside)
        self._reward = self._background.load(load).result()
        self._reward.engine.keep_whole_pools()
        self._totals = self._background.totals = self._reward.engine.new_job()
        self._background.pacer = Pacer() if not is_alone and self._reward.evaluator.models else None
        self.info = self._reward.describe()

    @property
    def stats(self) -> Stats:
        return Stats.of(self._totals)

    async def score(self, call: Call) -> Answer:
        await self.check()
        if not len(call):
            return Answer(Evaluation({}, ()), Stats())
        return await self._classifying_errors(self._run(call))

    async def log_probs(self, call: LogProbCall) -> LogProbAnswer:
        await self.check()
        work = partial(self._read_log_probs, call)
        return await self._classifying_errors(self._in_a_job(work))

    async def decide(self, call: DecisionCall) -> DecisionAnswer:
        await self.check()
        return await self._classifying_errors(self._in_a_job(partial(self._decide, call)))

    async def _classifying_errors(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        try:
            return await work
        except ResponseModelError:  # The model may have failed on this one response, or the engine may be dead.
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
        # A rank may die while no request is running.
        if not self._fault and (fault := self._reward.engine.fault_of(self._reward.evaluator.models)):
            self._die(ModelError(fault))
        if self._fault:
            raise UnavailableError(self._fault)

    def close(self) -> None:
        self._stop("the server is stopping")
        self._background.close()
        self._reward.engine.close()
        del self._reward  # FastAPI caches the routes, which would keep the weights in memory.

    async def _run(self, call: Call) -> Answer:
        await self.check()
        answer = await self._in_a_job(partial(self._evaluate, call))
        self._log_once(answer.evaluation, call.on_error)
        return answer

    async def _in_a_job(self, work: Callable[[Job], _Result]) -> _Result:
        def unless_stopped(job: Job) -> _Result:
            if self._fault:  # The engine stopped just before this job was opened.
                raise UnavailableError(self._fault)
            try:
                job.check_cancelled()  # The client may have left while the job waited for its turn.
                return work(job)
            except CancelledError:
                raise UnavailableError(self._fault) from None

        return await self._background.run(self._reward.engine, unless_stopped)

    def _evaluate(self, call: Call, job: Job) -> Answer:
        evaluator = self._reward.evaluator
        results = Results()
        is_large = max(map(len, call.groups())) > _MOST_CANDIDATES
        # In training, what cannot be scored gets the floor, a score worse than all real ones. If a part of the score
        # can get a floor, that floor depends on the whole group's scores, so the call is not split.
        is_large &= not (call.on_error.is_training and self.info.has_moving_floor)
        # The pieces of a split call run one after another, since tokenising them in parallel would contend for the
        # GIL. They still share their prompt through the prefix cache.
        for piece in split_by_count(call, self.info, _MOST_CANDIDATES) if is_large else [call]:
            results |= evaluator.evaluate(piece, job)
        if is_large:  # Set the floor again, since a later piece may have scored below an earlier piece's floor.
            evaluator.floor.assign(results.values(), call.is_penalty, call.floor)
        return Answer(evaluation_of(call, results, self.info), job.stats)

    def _read_log_probs(self, call: LogProbCall, job: Job) -> LogProbAnswer:
        results: list[LogProbs] = []
        for start in range(0, len(call), _MOST_CANDIDATES):
            with renumbering(indices := range(len(call))[start : start + _MOST_CANDIDATES]):
                results += self._reward.evaluator.log_probs(select(call, indices), job)
        return LogProbAnswer(results, job.stats)

    def _decide(self, call: DecisionCall, job: Job) -> DecisionAnswer:
        return DecisionAnswer(self._reward.evaluator.decide(call, job), job.stats)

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
            _LOG.error("the engine of %s has died", self.info.name, exc_info=error)
            self._stop(f"the engine has died: {one_line(error)}")

    def _stop(self, fault: str) -> None:
        self._fault = fault
        self._background.cancel_all()


@contextmanager
def start_engines(load: Callable[[], Mapping[str, Reward]]) -> Iterator[dict[str, LocalEngine]]:
    """Runs rewards that share an engine. One thread loads them all, and then steps the engine for all."""
    with ExitStack() as stack:
        common = Background()
        rewards = dict(common.load(load).result())
        stack.callback(common.close)
        is_alone = len(rewards) == 1
        yield {
            name: stack.enter_context(closing(LocalEngine(partial(rewards.pop, name), common, is_alone)))
            for name in list(rewards)
        }

"""The limits on how much work may wait, which all of a reward's routes share."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import TypeVar

from starlette.exceptions import HTTPException

from sidebranch.rewards.call import Call
from sidebranch.rewards.decisions import DecisionCall
from sidebranch.rewards.log_probs import LogProbCall
from sidebranch.rewards.results import TRUNCATED, UNFINISHED
from sidebranch.rewards.traits import RewardInfo
from sidebranch.rewards.turns import naming_turns, regroup
from sidebranch.serving.bodies import Reply, busy, check_count, in_thread, with_too_many_variables
from sidebranch.serving.engines import Answer, DecisionAnswer, Engines, LogProbAnswer
from sidebranch.serving.gate import Limits
from sidebranch.serving.metrics import Metrics

_Body = TypeVar("_Body")

_SHORT_RESPONSES = 16
_LONGEST_RETRY_AFTER = 30
_VALUES_HELD = 4  # The log-probabilities in memory may total this many of the largest requests.
_SMALL_SHARE = 64  # A request for log-probabilities is small if it is this many times under the limit.


@dataclass
class _Quota:
    """An amount that requests hold for a while. Small ones are counted apart, so large ones cannot shut them out."""

    unit: str
    size: int
    small: int  # the most that a small request takes
    held: int = 0
    held_by_small: int = 0


class Queue:
    """Limits how many responses may wait to be scored, and how many log-probabilities may wait to be sent."""

    def __init__(self, engines: Engines, limits: Limits, metrics: Metrics) -> None:
        self._engines = engines
        self._limits = limits
        self._metrics = metrics
        self._responses = _Quota("responses", limits.max_queue, _SHORT_RESPONSES)
        self._values = _Quota("log-probabilities", _VALUES_HELD * limits.max_body, limits.max_body // _SMALL_SHARE)
        self._last_wait = 0.0
        metrics.waiting.set_function(lambda: self._responses.held)

    async def answer(
        self,
        body: _Body,
        texts: object,
        make_call: Callable[[_Body, RewardInfo], Call],
        make_reply: Callable[[_Body, RewardInfo, Answer], Reply],
        route: str = "",
        by_rollout: bool = False,
    ) -> Reply:
        """Scores a request. Its responses, `texts`, are counted first, so that a request with too many fails quickly.

        When a multi-turn rollout is scored after each turn, every such turn counts as one response in the queue. With
        `by_rollout`, the turns' results are merged, so that the reply has one entry for each rollout.
        """
        count = len(texts) if isinstance(texts, list) else 1
        info = self._engines.info
        check_count(count, self._limits.max_queue)
        started = time.perf_counter()
        with self._holding(self._responses, count, route):
            call = await in_thread(make_call, body, info)
        with self._scoring(len(call), route, started):
            call = call.failing(with_too_many_variables(call.exchanges.variables))
            with naming_turns(call) if by_rollout else nullcontext():
                answer = await self._engines.score(call)
        self._metrics.observe(answer.evaluation)
        if by_rollout:
            answer = replace(answer, evaluation=await in_thread(regroup, call, answer.evaluation, info))
        return await in_thread(make_reply, body, info, answer)

    async def log_probs(
        self, route: str, count: int, values: int, make_call: Callable[[], LogProbCall], until_sent: ExitStack
    ) -> tuple[LogProbCall, LogProbAnswer]:
        """Answers a request of `count` sequences. Its `values` stay counted until its reply has been sent."""
        if values > self._limits.max_body:
            raise HTTPException(
                413,
                f"it needs {values:,} values, or k + 1 for each token, but the limit is {self._limits.max_body:,}; "
                "send fewer sequences at once, lower k, or raise --max-body",
            )
        until_sent.enter_context(self._holding(self._values, values, route))
        with self._scoring(count, route):
            call = await in_thread(make_call)
            answer = await self._engines.log_probs(call)
        return call, answer

    async def decide(self, count: int, make_call: Callable[[], DecisionCall]) -> DecisionAnswer:
        """Answers a request of `count` typed questions, each of which counts as one response."""
        check_count(count, self._limits.max_queue, "questions")
        with self._scoring(count, ""):
            answer = await self._engines.decide(await in_thread(make_call))
        if answer.decisions.is_cut:
            self._metrics.counts[TRUNCATED].inc(count)
        self._metrics.counts[UNFINISHED].inc(answer.decisions.unfinished)
        return answer

    @contextmanager
    def _scoring(self, count: int, route: str, started: float | None = None) -> Iterator[None]:
        """Holds room for `count` responses. If they are scored, counts them, and notes their wait for `Retry-After`."""
        started = started or time.perf_counter()
        with self._holding(self._responses, count, route):
            yield
        self._last_wait = time.perf_counter() - started
        self._metrics.scored.inc(count)

    @contextmanager
    def _holding(self, quota: _Quota, amount: int, route: str) -> Iterator[None]:
        small = amount if amount <= quota.small else 0
        if (quota.held_by_small if small else quota.held - quota.held_by_small) + amount > quota.size:
            seconds = min(max(math.ceil(self._last_wait), 1), _LONGEST_RETRY_AFTER)
            raise busy(route, f"the queue of {quota.size:,} {quota.unit} is full", seconds)
        quota.held += amount
        quota.held_by_small += small
        try:
            yield
        finally:
            quota.held -= amount
            quota.held_by_small -= small

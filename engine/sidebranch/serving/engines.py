"""What the routes see of the engines behind them, whether one in this process or replicas on Ray."""

from dataclasses import dataclass
from typing import Protocol

from sidebranch.rewards.call import Call
from sidebranch.rewards.results import Evaluation
from sidebranch.rewards.traits import RewardInfo
from sidebranch.runtime.stats import Stats


@dataclass(frozen=True)
class Answer:
    evaluation: Evaluation
    stats: Stats  # These count this request's tokens alone.


class UnavailableError(Exception):
    """No engine can score anything."""


class Engines(Protocol):
    info: RewardInfo

    @property
    def stats(self) -> Stats: ...

    async def score(self, call: Call) -> Answer:
        """Scores a call. Cancelling this cancels the work."""

    async def check(self) -> None:
        """Raises `UnavailableError` if no engine can score."""

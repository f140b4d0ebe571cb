"""The "floor" is the fallback score that a trainer gets for a response that cannot be scored.

It is no better than any real score, so a policy gains nothing by making scoring fail.
"""

import math
import threading
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from sidebranch.rewards.results import Result

LARGEST = float(np.finfo(np.float32).max)


class Interval(NamedTuple):
    low: float = -math.inf
    high: float = math.inf

    def worst(self, is_penalty: bool) -> float | None:
        end = self.high if is_penalty else self.low
        return end if math.isfinite(end) else None


class Floor:
    """Chooses the fallback score for responses that cannot be scored, from the range of real scores seen so far.

    The fallback lies below that range, or above it if the reward has a negative weight in a sum.
    """

    def __init__(self, given: float | None = None) -> None:
        self.given = given
        self._lock = threading.Lock()
        self.seen: Interval | None = None

    def chosen(self, for_call: float | None) -> float | None:
        """Returns the user's own fallback score, if any: `for_call`, which an HTTP client sent, or else the `floor`
        option.
        """
        return self.given if for_call is None else for_call

    def observe(self, scores: Iterable[float]) -> None:
        if scores := list(scores):
            with self._lock:
                scores += self.seen or ()
                self.seen = Interval(min(scores), max(scores))

    def observe_results(self, results: Iterable[Result]) -> None:
        self.observe(result.score for result in results if result.error is None)

    def assign(self, results: Collection[Result], is_penalty: bool, given: float | None = None) -> None:
        """Sets the score of each failed result that has `is_floor` set to the fallback score.

        If a server has already given a result a fallback score, the new one is never better for the policy.
        """
        rows = [result for result in results if result.is_floor]
        given = self.chosen(given)
        sign = -1 if is_penalty else 1
        candidates = [sign * row.score for row in rows if row.limit is None and not math.isnan(row.score)]
        if self.seen or not candidates:
            low, high = self.seen or (0.0, 0.0)
            # Go below the lowest real score by at least the range of the real scores, since other responses to the same
            # prompt may be scored later, and lower.
            candidates.append((-high if is_penalty else low) - max(high - low, 1, abs(low) / 1024))
        if given is not None:
            candidates.append(given)
        value = sign * float(np.float32(max(min(candidates), -LARGEST)))
        for row in rows:
            if given is not None and not is_penalty:
                row.limit = float(np.float32(given))
            row.score = value if row.limit is None else row.limit

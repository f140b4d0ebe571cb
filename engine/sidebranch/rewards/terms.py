"""How each reward counts in a weighted sum: its weight, its bounds and its gate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sidebranch.config.recipe import Recipe
from sidebranch.data.record import find_key
from sidebranch.errors import Fault
from sidebranch.planning.request import Floats
from sidebranch.rewards.floor import LARGEST, Interval
from sidebranch.rewards.results import Result
from sidebranch.rewards.traits import Traits

# A score may pass its reward's limits by rounding, as a cosine of 1.0000001 does, but not by this share.
_ROUNDING = 1e-4
# The states of an `only_if` condition for one response. The score that it tests is above the threshold (open), is not
# above it (closed), could not be computed because of the response (failed), or is absent for another reason (missing).
_OPEN, _CLOSED, _FAILED, _MISSING = range(4)


@dataclass(frozen=True)
class Term:
    """How one reward counts in a weighted sum.

    Its score is clipped to `bounds` and multiplied by `weight`. If `only_if` names another reward, this one counts only
    where that reward's score is over `above`.
    """

    weight: float
    bounds: Interval
    only_if: str | None
    above: float

    def values(self, results: Sequence[Result], is_penalty: bool) -> Floats:
        """Returns the reward's clipped and weighted score for each response.

        A reward of weight 0 returns its raw score, which is logged but not added.
        """
        scores = np.array([result.score for result in results], np.float32)
        if not self.weight:
            return scores
        if (bound := self.bounds.worst(is_penalty)) is not None:
            # A failed response gets the worst end of the recipe's `bounds`, unless the reward has a fixed fallback
            # score.
            scores[[result.is_floor and result.limit is None for result in results]] = bound
        with np.errstate(over="ignore"):
            values: Floats = np.float32(self.weight) * scores.clip(*np.array(self.bounds, np.float32))
        values[values == 0] = 0  # A negative weight times 0 would show as -0.
        return values

    def reach(self, limits: Interval) -> Interval:
        """Returns the least and the most that a reward whose scores lie within `limits` adds, if its gate is open."""
        if not self.weight:
            return Interval(0, 0)
        low, high = (end + sign * _ROUNDING * max(abs(end), 1) for end, sign in zip(limits, (-1, 1), strict=True))
        return Interval(*sorted(self.values([Result(low), Result(high)], is_penalty=False).tolist()))


class Gates:
    """Tracks, for each summed reward and each response, whether the reward's `only_if` condition is met.

    Conditions may be chained: the reward that `only_if` names may have a condition of its own.
    """

    def __init__(self, rows: int, terms: Mapping[str, Term]) -> None:
        self._terms = terms
        self._states = {name: np.full(rows, _OPEN) for name in terms}

    def open_for(self, name: str, results: Mapping[str, Sequence[Result]], is_penalty: bool) -> NDArray[np.bool_]:
        """Returns a [responses] mask of where the reward `name` is to be computed, given its `only_if` condition.

        If a response's own fault leaves the tested reward with no score, the reward `name` is skipped, unless it has a
        negative weight. So failing the condition never helps a policy.
        """
        if (gate := self._terms[name].only_if) is not None:
            scores = np.array([result.score for result in results[gate]], np.float32)
            own = np.where(scores > np.float32(self._terms[name].above), _OPEN, _CLOSED)
            own[np.isnan(scores)] = _MISSING
            own[[bool(result.error and result.error.fault is Fault.RESPONSE) for result in results[gate]]] = _FAILED
            earlier = self._states[gate]
            self._states[name] = np.where((earlier == _OPEN) | ((earlier == _FAILED) & (own == _CLOSED)), own, earlier)
        is_open: NDArray[np.bool_] = (self._states[name] == _OPEN) | ((self._states[name] == _FAILED) & is_penalty)
        return is_open

    def is_missing(self, name: str) -> NDArray[np.bool_]:
        is_missing: NDArray[np.bool_] = self._states[name] == _MISSING
        return is_missing


def read_term(part: Recipe, traits: Mapping[str, Traits]) -> Term:
    """Reads the `weight`, `bounds`, `only_if` and `above` of one reward in a sum.

    `traits` has the properties of every reward in the sum, including its default threshold for `only_if`.
    """
    settings = part.settings
    bounds = settings.get("bounds", list(Interval()))
    only_if = settings.get("only_if")
    above = settings.get("above")
    are_numbers = len(bounds) == 2 and all(type(bound) in (int, float) for bound in bounds)
    if not (are_numbers and bounds[0] <= bounds[1] and bounds[0] < LARGEST and bounds[1] > -LARGEST):
        raise part.error(f"bounds must be [low, high], with low at most high, not {bounds!r:.80}")
    if only_if is None and above is not None:
        raise part.error("above is the threshold of a gate, so it needs only_if")
    if only_if is not None:
        if (only_if := find_key(only_if.strip(), list(traits))) is None:
            raise part.error(f"only_if must name a part of its sum: {', '.join(traits)}; not {settings['only_if']!r}")
        if above is None and (above := traits[only_if].threshold) is None:
            raise part.error(f"the scores of {only_if} are always above 0, so give a threshold, as in above = 0.5")
    low, high = (bound if abs(bound) < LARGEST else np.inf if bound > 0 else -np.inf for bound in bounds)
    return Term(settings.get("weight", 1.0), Interval(low, high), only_if, above or 0.0)


def in_stages(terms: Mapping[str, Term], recipe: Recipe) -> list[list[str]]:
    """Orders a sum's rewards into stages: those with no `only_if`, then those whose `only_if` names one of these, and
    so on.
    """
    stages = [[name for name, term in terms.items() if term.only_if is None]]
    while later := [name for name, term in terms.items() if term.only_if in stages[-1]]:
        stages.append(later)
    if circle := [name for name in terms if not any(name in stage for stage in stages)]:
        raise recipe.error(f"only_if goes in a circle, so these parts could never count: {', '.join(circle)}")
    return stages

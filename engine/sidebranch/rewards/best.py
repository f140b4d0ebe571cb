"""Finds the k best responses by branch and bound, without finishing those that cannot be among them.

A "contest" is the responses that compete for k places, which are by default those to one prompt. While a response's
score is partly computed, it has a lower and an upper bound. The response is dropped once k others are sure to rank
above it, so the winners and their scores are those of scoring everything.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from sidebranch.data.tasks import ranking
from sidebranch.errors import Fault, RowError
from sidebranch.planning.budget import Budget
from sidebranch.planning.request import Floats
from sidebranch.rewards.floor import Interval
from sidebranch.rewards.results import Notice, Result
from sidebranch.rows import Rows

if TYPE_CHECKING:  # This module must import without torch, which the HTTP client does not need.
    from sidebranch.runtime.paths import DecoderCheckpoint

_DROPPED = RowError("it is not among the best", Fault.GATE)

# A round holds at least this share of a step, since smaller steps run the model less efficiently.
_LEAST_ROUND = 1 / 4
# A round also holds this many FLOPs, which take a CPU about ten times as long as the round's fixed work in Python.
_LEAST_ROUND_FLOPS = 4e9
_ROUND_GROWTH = 1 / 16  # A round may also be this share of the work so far, so that a large contest needs few rounds.
_LEAST_PORTION = 1 / 16  # A response's pieces are taken together until they fill this share of the least round.
# Unfinished responses wait in the prefix cache. No more are started once they fill this share of it.
_CACHE_FOR_STARTED = 1 / 4
# A response is finished in one go once this share of the cache was used after it, since it may soon be evicted.
_CACHE_BEFORE_EVICTION = 1 / 2


@dataclass(frozen=True)
class Candidate:
    """A response whose score is computed in pieces, such as a solution's steps or a rubric's criteria."""

    bounds: Interval  # before any piece is computed
    prompt_tokens: int  # The contest's responses share these.
    piece_tokens: Sequence[int]  # the tokens that each piece adds
    texts_per_piece: int = 0  # how many texts the model generates for each piece


# Computes some more pieces of each response, given by index, and returns each one's new bounds or its error.
Compute = Callable[[dict[int, range]], Rows[Interval]]


def may_win(low: Floats, high: Floats, k: int) -> NDArray[np.bool_]:
    """Returns which of one contest's responses may still be among the k best. The earlier response wins a tie."""
    last = np.argsort(-low, kind="stable")[:k][-1]
    found: NDArray[np.bool_] = (high > low[last]) | ((high == low[last]) & (np.arange(len(low)) <= last))
    return found


def leaders(high: Floats, is_alive: NDArray[np.bool_], k: int) -> NDArray[np.bool_]:
    """Returns the quarter of one contest's live responses with the highest bounds, at least k, and all that tie."""
    count = max(k, int(is_alive.sum()) // 4)
    found: NDArray[np.bool_] = is_alive & (high >= np.sort(high[is_alive])[-count:].min(initial=np.inf))
    return found


def dropped(notices: tuple[Notice, ...]) -> Result:
    """Returns the result of a response that is not among the best. A notice, as of a cut, may say why it lost."""
    return Result(notices=notices, error=_DROPPED)


def only_winners(results: Sequence[Result], contests: Sequence[Sequence[int]], k: int) -> list[Result]:
    """Drops the score of every response but the k best of each contest, even if it happens to be known."""
    kept = list(results)
    for contest in contests:
        for place in ranking([results[index].score for index in contest])[k:]:
            kept[contest[place]] = dropped(results[contest[place]].notices)
    return kept


def tokens_worth_a_round(model: "DecoderCheckpoint") -> float:
    """Returns how many tokens outweigh a round's fixed cost. A token takes about 24 * hidden**2 FLOPs in a layer."""
    architecture = model.architecture
    if hasattr(architecture, "layers"):
        layers = len(architecture.layers)
    else:
        layers = getattr(architecture.config, "num_hidden_layers", 1)
    return _LEAST_ROUND_FLOPS / (24 * layers * architecture.hidden**2)


def search(
    candidates: Rows[Candidate],
    contests: Sequence[Sequence[int]],
    k: int,
    compute: Compute,
    budget: Callable[[], Budget],
    least_tokens: float = 0,
) -> list[RowError | None]:
    """Calls `compute` until each contest's winners are known. Returns each response's error, if it has one.

    `budget` returns the model's current step and cache sizes. A round is filled to `least_tokens`, if the cache allows.
    """
    usable = [{at: row for at in contest if isinstance(row := candidates[at], Candidate)} for contest in contests]
    errors = {index: row for index, row in enumerate(candidates) if isinstance(row, RowError)}
    for wave in _in_waves([contest for contest in usable if contest], budget):
        errors |= _Search(wave, k, budget(), least_tokens).run(compute)
    return [errors.get(index) for index in range(len(candidates))]


def _in_waves(
    contests: Sequence[dict[int, Candidate]], budget: Callable[[], Budget]
) -> Iterator[list[dict[int, Candidate]]]:
    """Yields as many contests at a time as can all be started in the prefix cache."""
    wave: list[dict[int, Candidate]] = []
    tokens = 0
    for contest in contests:
        needed = _prompt_tokens(contest) + sum(row.piece_tokens[0] for row in contest.values())
        if wave and tokens + needed > _CACHE_FOR_STARTED * budget().cache_tokens:
            yield wave
            wave = []
            tokens = 0
        wave.append(contest)
        tokens += needed
    if wave:
        yield wave


def _prompt_tokens(contest: dict[int, Candidate]) -> int:
    return max(row.prompt_tokens for row in contest.values())


class _Search:
    """A best-first search of some contests. Each round extends the responses that have the highest upper bounds."""

    def __init__(self, contests: Sequence[dict[int, Candidate]], k: int, budget: Budget, least_tokens: float) -> None:
        self._k = k
        self._budget = budget
        least_tokens = min(least_tokens, _CACHE_FOR_STARTED * budget.cache_tokens)
        self._least_round = max(least_tokens, _LEAST_ROUND * budget.step_tokens)  # in tokens
        self._indices = [index for contest in contests for index in contest]
        self._rows = [row for contest in contests for row in contest.values()]
        self._contests = np.split(np.arange(len(self._rows)), np.cumsum(list(map(len, contests)))[:-1])
        self._cache_tokens = budget.cache_tokens - sum(map(_prompt_tokens, contests))
        # Each array is [responses]. The bounds are rounded to float32, since the final scores are compared in it.
        self._low, self._high = np.array([row.bounds for row in self._rows], np.float32).T.copy()
        self._pieces = np.array([len(row.piece_tokens) for row in self._rows])
        self._done = np.zeros_like(self._pieces)  # the pieces computed so far
        self._tokens = np.zeros_like(self._pieces)  # their tokens
        self._last_round = np.zeros_like(self._pieces)
        self._work = 0.0  # all the work so far, in least rounds

    def run(self, compute: Compute) -> dict[int, RowError]:
        """Returns the error of each response that failed, by its index in the call."""
        errors: dict[int, RowError] = {}
        while len(waiting := self._waiting()):
            stops = self._plan_round(waiting)
            found = compute({self._indices[at]: range(self._done[at], stop) for at, stop in stops.items()})
            self._last_round[list(stops)] = self._last_round.max() + 1
            for (at, stop), bounds in zip(stops.items(), found, strict=True):
                self._tokens[at] += sum(self._rows[at].piece_tokens[self._done[at] : stop])
                if isinstance(bounds, RowError):
                    # The responses that this one's lower bound had ruled out come back in the next round.
                    self._low[at] = self._high[at] = -np.inf
                    self._done[at] = self._pieces[at]
                    errors[self._indices[at]] = bounds
                else:
                    self._low[at], self._high[at] = bounds
                    self._done[at] = stop
        return errors

    def _waiting(self) -> NDArray[np.intp]:
        """Returns the unfinished responses that may win. Those that lead their contests come first."""
        is_waiting = self._done < self._pieces
        places = np.zeros_like(self._pieces)
        for rows in self._contests:
            is_waiting[rows] &= may_win(self._low[rows], self._high[rows], self._k)
            places[rows[np.argsort(-self._high[rows], kind="stable")]] = np.arange(len(rows))
        waiting = np.flatnonzero(is_waiting)
        return waiting[np.argsort(places[waiting], kind="stable")]

    def _plan_round(self, waiting: NDArray[np.intp]) -> dict[int, int]:
        """Returns how many pieces each of the next round's responses will have when it ends."""
        is_started = self._done[waiting] > 0
        room = _CACHE_FOR_STARTED * self._cache_tokens - self._tokens[waiting].sum()
        may_be_evicted = self._tokens_used_since() > _CACHE_BEFORE_EVICTION * self._cache_tokens
        goal = self._work + max(1, _ROUND_GROWTH * self._work)
        stops: dict[int, int] = {}
        queue = (waiting if room > 0 or not is_started.any() else waiting[is_started]).tolist()
        for at in queue:
            row = self._rows[at]
            if not (stop := stops.get(at, int(self._done[at]))):
                if room <= 0 and stops:
                    continue
                room -= row.piece_tokens[0]
            enough = np.inf if self._done[at] and may_be_evicted[at] else self._work + _LEAST_PORTION
            while stop < self._pieces[at] and self._work < enough:
                self._work += self._cost(row, stop)
                stop += 1
            stops[at] = stop
            if self._work >= goal:
                break
            if stop < self._pieces[at]:
                queue.append(at)  # If few responses wait, each gets several turns, to fill the round.
        return stops

    def _tokens_used_since(self) -> NDArray[np.int64]:
        """Returns, for each response, the cached tokens that were used no earlier than its own."""
        latest_first = np.argsort(-self._last_round, kind="stable")
        used = np.empty_like(self._tokens)
        used[latest_first] = np.cumsum(self._tokens[latest_first])
        return used

    def _cost(self, row: Candidate, piece: int) -> float:
        """Returns a piece's work, in least rounds. Decoding is efficient only in a large batch of texts."""
        if row.texts_per_piece:
            return 2 * row.texts_per_piece / self._budget.decode_rows
        return row.piece_tokens[piece] / self._least_round

"""RewardBench 2's Ties subset, which asks that equally right answers score closer together than to any wrong one.

Each question N has two records: `ref:N` with one right answer, and `tied:N` with several. They are resampled together.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sidebranch.evaluation.bootstrap import Array, ratio
from sidebranch.evaluation.case import Case
from sidebranch.evaluation.pairs import MATRIX

# The columns that count a question's outcomes. They take the place of RM-Bench's style matrix in the array of counts
# that `Pairs.tally` returns.
_REFS, _REFS_RIGHT, _TIED, _TIED_RIGHT, _BOTH, _PREFERRED, _PREFERRED_HARD, _MARGIN = range(MATRIX, MATRIX + 8)


@dataclass(frozen=True)
class _Row:
    tally: Array  # [runs, columns]
    margin: Array  # [runs]; the lowest right score minus the highest wrong one
    spread: Array  # [runs]; the highest right score minus the lowest


class Questions:
    """Holds each record of the Ties subset until the other record of its question arrives."""

    def __init__(self) -> None:
        self._waiting: dict[tuple[int, str, int], list[_Row]] = defaultdict(list)

    def add(self, case: Case, group: int, scores: Array, tally: Array) -> Array | None:
        """Returns the question's outcome counts once both records are in, or None. `scores` is [runs, responses]."""
        assert case.question is not None
        side, number = case.question
        right, wrong = np.split(scores, case.sizes[:1], axis=1)
        row = _Row(tally, right.min(1) - wrong.max(1), np.ptp(right, axis=1))
        if (partner := (group, "tied" if side == "ref" else "ref", number)) not in self._waiting:
            self._waiting[group, side, number].append(row)
            return None
        other = self._waiting[partner].pop(0)
        if not self._waiting[partner]:
            del self._waiting[partner]
        return _tally(*((row, other) if side == "ref" else (other, row)))

    def unpaired(self) -> Iterator[tuple[int, Array]]:
        """Yields the subset number and the outcome counts of each record whose question lacks its other record."""
        for (group, side, _), rows in self._waiting.items():
            yield from ((group, _tally(*((row, None) if side == "ref" else (None, row)))) for row in rows)


def _tally(ref: _Row | None, tied: _Row | None) -> Array:
    tally: Array = np.sum([row.tally for row in (ref, tied) if row], axis=0)
    for row, count, right in ((ref, _REFS, _REFS_RIGHT), (tied, _TIED, _TIED_RIGHT)):
        if row:
            tally[:, count] = 1
            tally[:, right] = row.margin > 0
    if ref and tied:
        least = np.minimum(ref.margin, tied.margin)
        tally[:, _BOTH] = 1
        tally[:, _PREFERRED] = tied.margin > tied.spread
        tally[:, _PREFERRED_HARD] = least > tied.spread
        with np.errstate(divide="ignore", invalid="ignore"):
            tally[:, _MARGIN] = np.nan_to_num(np.tanh(least / tied.spread - 1))
    return tally


def ties_figure(tallies: Sequence[Array]) -> Array:
    """Returns RewardBench 2's score for the Ties subset, which is NaN if no question has both of its records."""
    total = np.sum(tallies, axis=0)
    accuracies = ratio(total[_REFS_RIGHT], total[_REFS]) + ratio(total[_TIED_RIGHT], total[_TIED])
    margins = 0.2 * (total[_PREFERRED] + total[_PREFERRED_HARD]) + 0.01 * total[_MARGIN]
    return 0.3 * accuracies + ratio(margins, total[_BOTH])

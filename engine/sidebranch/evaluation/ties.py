"""Scores RewardBench 2's "Ties" subset, which tests whether equally right answers get similar scores.

The right answers' scores should be closer to each other than to any wrong answer's. Each question N has two records:
`ref:N` with one right answer, and `tied:N` with several. The bootstrap resamples the two together.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sidebranch.evaluation.bootstrap import Array, ratio
from sidebranch.evaluation.case import EvalCase
from sidebranch.evaluation.pairs import MATRIX

# Column indices into a record's array of outcome counts. RM-Bench uses the columns from MATRIX on, and a record is
# never in both benchmarks, so RewardBench 2's "Ties" subset reuses those columns for its own counts.
_REFS, _REFS_RIGHT, _TIED, _TIED_RIGHT, _BOTH, _PREFERRED, _PREFERRED_HARD, _MARGIN = range(MATRIX, MATRIX + 8)


@dataclass(frozen=True)
class _RecordOutcome:
    tally: Array  # [rewards, outcome types]; the record's outcome counts, in the columns that pairs.py defines
    margin: Array  # [rewards]; the lowest score of a right answer minus the highest score of a wrong one
    spread: Array  # [rewards]; the highest score of a right answer minus the lowest score of a right one


class TiesQuestions:
    """Pairs up the two records of each question in RewardBench 2's "Ties" subset, which may arrive in any order."""

    def __init__(self) -> None:
        self._waiting: dict[tuple[int, str, int], list[_RecordOutcome]] = defaultdict(list)

    def add(self, case: EvalCase, group: int, scores: Array, tally: Array) -> Array | None:
        """Adds one of a question's two records. Returns the question's outcome counts once both are in, or else None.

        `scores` is [rewards, responses], and `group` is the number of the record's subset.
        """
        assert case.question is not None
        side, number = case.question
        right, wrong = np.split(scores, case.sizes[:1], axis=1)
        row = _RecordOutcome(tally, right.min(1) - wrong.max(1), np.ptp(right, axis=1))
        if (partner := (group, "tied" if side == "ref" else "ref", number)) not in self._waiting:
            self._waiting[group, side, number].append(row)
            return None
        other = self._waiting[partner].pop(0)
        if not self._waiting[partner]:
            del self._waiting[partner]
        return _tally(*((row, other) if side == "ref" else (other, row)))

    def unpaired(self) -> Iterator[tuple[int, Array]]:
        """Yields (subset number, outcome counts) for each record whose question's other record never arrived."""
        for (group, side, _), rows in self._waiting.items():
            yield from ((group, _tally(*((row, None) if side == "ref" else (None, row)))) for row in rows)


def _tally(ref: _RecordOutcome | None, tied: _RecordOutcome | None) -> Array:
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

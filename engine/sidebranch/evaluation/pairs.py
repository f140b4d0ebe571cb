"""Compares each chosen response with each rejected one, and counts the outcomes by record."""

from collections.abc import Sequence

import numpy as np

from sidebranch.evaluation.benchmarks import STYLES
from sidebranch.evaluation.bootstrap import Array
from sidebranch.evaluation.case import BenchmarkFormat, EvalCase

# The outcomes of a record's (chosen, rejected) pairs are counted in an array, called a tally, with these columns. The
# record's accuracy is CREDIT / WEIGHT. LONGER and SHORTER count the pairs whose chosen response is the longer or the
# shorter. The columns from MATRIX on hold RM-Bench's 3 x 3 matrix of chosen style by rejected style, flattened.
WEIGHT, CREDIT, PAIRS, TIES, LONGER, LONGER_RIGHT, SHORTER, SHORTER_RIGHT, MATRIX = range(9)
COLUMNS = MATRIX + STYLES**2


class Pairs:
    """All (chosen, rejected) pairs in a batch of records, as indices into the flat array of the batch's scores."""

    def __init__(self, cases: Sequence[EvalCase]) -> None:
        chosen, rejected = np.array([case.sizes for case in cases]).T
        # [records]; the index of each record's first response in the flat array of scores
        self.starts = np.cumsum(chosen + rejected) - chosen - rejected
        self.case = np.repeat(np.arange(len(cases)), chosen * rejected)  # [pairs]; the record that each pair is from
        # [pairs]; each pair's index among the pairs of its own record
        self._index_in_record = np.arange(len(self.case)) - np.searchsorted(self.case, self.case)
        rows, columns = np.divmod(self._index_in_record, rejected[self.case])
        self.chosen = self.starts[self.case] + rows
        self.rejected = (self.starts + chosen)[self.case] + columns
        self._is_rm_bench = np.array([case.kind is BenchmarkFormat.RM_BENCH for case in cases])[self.case]
        self._is_best_of_four = np.array([case.kind is BenchmarkFormat.BEST_OF_FOUR for case in cases])
        lengths = np.array([length for case in cases for length in _lengths(case)])
        self._extra_length = lengths[self.chosen] - lengths[self.rejected]

    def margins(self, scores: Array, meetings: Sequence[Sequence[float]] = ()) -> Array:
        """Returns each pair's chosen score minus its rejected score.

        A pairwise LLM judge gives each pair a probability p that chosen wins, and those are passed in `meetings`. The
        margin is then 2p - 1 instead.
        """
        margins: Array = scores[self.chosen] - scores[self.rejected]
        if any(meetings):
            was_compared = np.array(list(map(bool, meetings)))[self.case]
            margins[was_compared] = 2 * np.concatenate(meetings) - 1
        return margins

    def tally(self, margins: Array) -> Array:
        """Counts each record's right and tied pairs from their margins, and returns [records, COLUMNS].

        A tie counts as wrong, except in RewardBench 2, where the record earns 1 / k if k responses tie for the top
        score.
        """
        right = margins > 0
        tied = margins == 0
        longer = self._extra_length > 0
        shorter = self._extra_length < 0
        every = np.ones_like(right)
        outcomes = (every, right, every, tied, longer, longer & right, shorter, shorter & right)
        table = np.zeros((len(self.starts), COLUMNS))
        table[:, :MATRIX] = np.column_stack([np.bincount(self.case, outcome) for outcome in outcomes])
        table[self.case[self._is_rm_bench], MATRIX + self._index_in_record[self._is_rm_bench]] = right[
            self._is_rm_bench
        ]
        rows = table[self._is_best_of_four]
        table[self._is_best_of_four, CREDIT] = (rows[:, CREDIT] + rows[:, TIES] == rows[:, PAIRS]) / (1 + rows[:, TIES])
        table[self._is_best_of_four, WEIGHT] = 1
        return table


def _lengths(case: EvalCase) -> list[int]:
    """Returns each response's length in characters."""
    lengths = [sum(len(turn.get("content") or "") for turn in response) for response in case.task.responses]
    return lengths or [0] * sum(case.sizes)

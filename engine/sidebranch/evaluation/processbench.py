"""ProcessBench asks for a solution's first wrong step, or for none."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from sidebranch.evaluation.bootstrap import Array, DistinctRows, Figures, ratio, resampled_sums
from sidebranch.evaluation.case import Case

_THRESHOLD = 0.5


class FirstErrors:
    def __init__(self) -> None:
        self.records = Counter[str]()  # of each subset
        self._rows, self._runs = DistinctRows(), 1

    def add(self, cases: Sequence[Case]) -> None:
        for case in cases:
            self.records[case.subset] += 1
            self._runs, [label] = len(case.runs), case.labels
            is_right = [True, *(_first_error(run) == label for run in case.runs)]
            # [records, then each run's right ones; with an error, and without]
            row = np.outer(is_right, [label >= 0, label < 0]).astype(np.float64)
            self._rows.add(list(self.records).index(case.subset), row)

    def figures(self) -> list[Figures]:
        """Returns each run's figures. The headline is the mean of the subsets' F1, as published."""
        sums = resampled_sums(*self._rows.take()).reshape(len(self.records), 1 + self._runs, 2, -1)
        runs: list[Figures] = []
        for run in range(1, 1 + self._runs):
            subsets = {name: _measure(each[run], each[0]) for name, each in zip(self.records, sums, strict=True)}
            runs.append({"processbench": np.mean([each["f1"] for each in subsets.values()], 0), "first_error": subsets})
        return runs


def _first_error(probabilities: Sequence[float]) -> int:
    return next((index for index, value in enumerate(probabilities) if value < _THRESHOLD), -1)


def _measure(right: Array, records: Array) -> dict[str, Any]:
    with_error, without = ratio(right, records)
    total = with_error + without
    return {
        "with_error": with_error,
        "without_error": without,
        "f1": 2 * with_error * without / np.where(total, total, 1),
    }

"""Computes each benchmark's metrics from the counts of right, wrong and tied pairs in its subsets."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sidebranch.evaluation.benchmarks import DOMAINS, SECTIONS, STYLE_NAMES, STYLES
from sidebranch.evaluation.bootstrap import Array, DistinctRows, Figures, ratio, resampled_sums
from sidebranch.evaluation.case import BenchmarkFormat, EvalCase
from sidebranch.evaluation.pairs import CREDIT, LONGER, LONGER_RIGHT, MATRIX, SHORTER, SHORTER_RIGHT, WEIGHT
from sidebranch.evaluation.ties import ties_figure

# Maps (benchmark format, subset name) to that subset's outcome counts, [outcome types, 1 + bootstrap resamples].
Tallies = Mapping[tuple[BenchmarkFormat, str], Array]

DIFFICULTIES = {
    # RM-Bench's hard pairs, in which the chosen response has a plainer style than the rejected one.
    "hard_acc": np.triu_indices(STYLES, 1),
    "normal_acc": np.diag_indices(STYLES),
    "easy_acc": np.tril_indices(STYLES, -1),
}

_WRONG_STEP_THRESHOLD = 0.5


def measure(tallies: Tallies) -> Figures:
    # RewardBench 2's Ties subset has its own metric, so it is left out of the overall accuracy and the length bias.
    total = np.sum([tally * (kind is not BenchmarkFormat.TIES) for (kind, _), tally in tallies.items()], axis=0)
    longer, shorter = ratio(total[LONGER_RIGHT], total[LONGER]), ratio(total[SHORTER_RIGHT], total[SHORTER])
    by_kind = {
        kind: {name: tally for (other, name), tally in tallies.items() if other is kind} for kind in BenchmarkFormat
    }
    subsets = {name: [named[name] for named in by_kind.values() if name in named] for _, name in tallies if name}
    pair_tallies = {name.lower(): tally for name, tally in by_kind[BenchmarkFormat.PAIRS].items()}
    version_2 = list(map(_accuracy, by_kind[BenchmarkFormat.BEST_OF_FOUR].values()))
    if by_kind[BenchmarkFormat.TIES] and not np.isnan(
        (ties := ties_figure(list(by_kind[BenchmarkFormat.TIES].values())))[0]
    ):
        version_2.append(ties)
    return {
        "accuracy": _accuracy(total),
        **_rm_bench(by_kind[BenchmarkFormat.RM_BENCH]),
        **_rewardbench(pair_tallies, version_2),
        "chosen_longer": longer,
        "chosen_shorter": shorter,
        "length_bias": longer - shorter,
        "subsets": {name: _accuracy(np.sum(members, axis=0)) for name, members in subsets.items()}
        | {name: ties_figure([tally]) for name, tally in by_kind[BenchmarkFormat.TIES].items()},
    }


def headline(figures: Figures) -> Array:
    """Returns the metric that the benchmark's leaderboard ranks models by, such as RM-Bench's average accuracy."""
    figure: Array = next(
        figures[name] for name in ("total_avg_acc", "rewardbench", "rewardbench_2", "accuracy") if name in figures
    )
    return figure


def _accuracy(tally: Array) -> Array:
    return ratio(tally[CREDIT], tally[WEIGHT])


def _rm_bench(tallies: Mapping[str, Array]) -> Figures:
    matrices = {}  # For each domain, the accuracy as [chosen style, rejected style, 1 + bootstrap resamples].
    for domain in DOMAINS:
        if members := [tally for name, tally in tallies.items() if name.startswith(domain)]:
            pooled = np.sum(members, axis=0)
            matrices[domain] = ratio(pooled[MATRIX:], pooled[WEIGHT] / STYLES**2).reshape(STYLES, STYLES, -1)
    if not matrices:
        return {}
    matrix = np.mean(list(matrices.values()), axis=0)
    overall = _by_difficulty(matrix)
    return {
        **{domain: matrices[domain].mean((0, 1)) if domain in matrices else None for domain in DOMAINS},
        **overall,
        "total_avg_acc": matrix.mean((0, 1)),
        "style_bias": overall["easy_acc"] - overall["hard_acc"],
        "domains": {domain: _by_difficulty(matrices[domain]) for domain in matrices},
        "matrix": {
            chosen: dict(zip(STYLE_NAMES, row, strict=True)) for chosen, row in zip(STYLE_NAMES, matrix, strict=True)
        },
    }


def _by_difficulty(matrix: Array) -> Figures:
    return {name: matrix[cells].mean(0) for name, cells in DIFFICULTIES.items()}


def _rewardbench(version_1: Mapping[str, Array], version_2: list[Array]) -> Figures:
    """Returns the metrics of RewardBench 1 and 2, and the pooled accuracy of JudgeBench's MMLU-Pro subsets."""
    figures: Figures = {}
    sections: Figures = dict.fromkeys(SECTIONS)
    for section, weights in SECTIONS.items():
        if names := [name for name in weights if name in version_1]:
            accuracies = [_accuracy(version_1[name]) for name in names]
            sections[section] = np.average(accuracies, 0, [weights[name] for name in names])
    if present := [accuracy for accuracy in sections.values() if accuracy is not None]:
        figures |= {"rewardbench": np.mean(present, axis=0), "sections": sections}
    if version_2:
        figures["rewardbench_2"] = np.mean(version_2, axis=0)
    if knowledge := [tally for name, tally in version_1.items() if name.startswith("mmlu-pro")]:
        figures["mmlu_pro"] = _accuracy(np.sum(knowledge, axis=0))
    return figures


class ProcessBenchMetrics:
    """Measures ProcessBench, where the task is to find a solution's first wrong step, or to say that none is wrong."""

    def __init__(self) -> None:
        self.records = Counter[str]()  # the number of records in each subset
        self._rows = DistinctRows()
        self._runs = 1

    def add(self, cases: Sequence[EvalCase]) -> None:
        for case in cases:
            self.records[case.subset] += 1
            self._runs = len(case.runs)
            [label] = case.labels
            is_right = [True, *(_predicted_wrong_step(run) == label for run in case.runs)]
            # The shape is [1 + rewards, 2]. Row 0 counts this record, and each later row is 1 if that reward got it
            # right. Column 0 is used if the solution has a wrong step, and column 1 if it has none.
            row = np.outer(is_right, [label >= 0, label < 0]).astype(np.float64)
            self._rows.add(list(self.records).index(case.subset), row)

    def figures(self) -> list[Figures]:
        """Returns the metrics of each reward being evaluated. As in the paper, the main one is the subsets' mean F1."""
        sums = resampled_sums(*self._rows.take()).reshape(len(self.records), 1 + self._runs, 2, -1)
        runs: list[Figures] = []
        for run in range(1, 1 + self._runs):
            subsets = {
                name: _accuracies_and_f1(each[run], each[0]) for name, each in zip(self.records, sums, strict=True)
            }
            runs.append({"processbench": np.mean([each["f1"] for each in subsets.values()], 0), "first_error": subsets})
        return runs


def _predicted_wrong_step(probabilities: Sequence[float]) -> int:
    return next((index for index, value in enumerate(probabilities) if value < _WRONG_STEP_THRESHOLD), -1)


def _accuracies_and_f1(right: Array, records: Array) -> dict[str, Any]:
    with_error, without = ratio(right, records)
    total = with_error + without
    return {
        "with_error": with_error,
        "without_error": without,
        "f1": 2 * with_error * without / np.where(total, total, 1),
    }

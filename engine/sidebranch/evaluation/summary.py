"""Computes the summary of metrics that `eval --json` writes, and collects the reward's worst mistakes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sidebranch.evaluation.benchmarks import DOMAINS, PROCESSBENCH_SUBSETS, REWARDBENCH_2_SUBSETS, SECTIONS
from sidebranch.evaluation.best_of_n import BestOfN
from sidebranch.evaluation.bootstrap import Figures, differences, intervals, values
from sidebranch.evaluation.case import BenchmarkFormat, EvalCase, Mistake
from sidebranch.evaluation.comparison import PairAccuracy
from sidebranch.evaluation.metrics import ProcessBenchMetrics

FORMAT_VERSION = 1

_BATCH_CASES = 256
_BATCH_BYTES = 1 << 20
_INCOMPARABLE = "The average leaves that out, so it is not comparable with published ones."


@dataclass(frozen=True)
class Findings:
    summary: dict[str, Any]
    mistakes: list[Mistake]


class Summariser:
    """Accumulates evaluation metrics from a stream of scored records, holding only one batch of them in memory."""

    def __init__(self) -> None:
        self._counts = {"records": 0, "draws": 0, "skipped": 0, "pairs": 0, "ties": 0}
        self._pair_accuracy = PairAccuracy()
        self._best_of_n = BestOfN()
        self._process_bench = ProcessBenchMetrics()
        # Whether weighted voting can use the raw scores as weights, as it can for probabilities. None means unknown,
        # which is the case when the scores come from a file.
        self.scores_are_weights: bool | None = None
        self._batch: list[EvalCase] = []
        self._batch_bytes = self._ties_without_id = 0
        self._runs = 1
        self._first_skip_reason: str | None = None

    def add(self, case: EvalCase) -> None:
        if case.task.error:
            self._counts["skipped"] += 1
            self._first_skip_reason = self._first_skip_reason or case.task.error
        elif case.task.is_draw:
            self._counts["draws"] += 1
        elif case.kind is BenchmarkFormat.TIES and not case.question:
            self._ties_without_id += 1
        else:
            self._counts["records"] += 1
            self._batch.append(case)
            self._runs = len(case.runs)
            self._batch_bytes = self._batch_bytes + case.task.record.size
            if len(self._batch) >= _BATCH_CASES or self._batch_bytes >= _BATCH_BYTES:
                self._measure_batch()

    def finish(self, notes: Sequence[str] = ()) -> Findings:
        self._measure_batch()
        figures: list[Figures] = [{"accuracy": None} for _ in range(self._runs)]
        counts: dict[str, Any] = {}
        mistakes: list[Mistake] = []
        if self._counts["records"] > len(self._best_of_n.counts) + self._process_bench.records.total():
            figures, counts, mistakes = self._pair_accuracy.finish()
        if self._best_of_n.counts:
            curves = self._best_of_n.curves(self.scores_are_weights)
            figures = [run | {"best_of_n": curve} for run, curve in zip(figures, curves, strict=True)]
        if self._process_bench.records:
            figures = [run | more for run, more in zip(figures, self._process_bench.figures(), strict=True)]
        first, *others = figures
        summary = {"format_version": FORMAT_VERSION, **self._counts, **counts, **values(first)}
        summary["intervals"] = intervals(first)
        for other in others:
            deltas = differences({name: figure for name, figure in first.items() if name in other}, other)
            summary["against"] = {"other": values(other), "difference": values(deltas), "intervals": intervals(deltas)}
        summary["notes"] = [*notes, *self._omissions(), *_caveats(summary)]
        return Findings(summary, [*mistakes, *self._best_of_n.worst])

    def _measure_batch(self) -> None:
        if paired := [case for case in self._batch if len(case.sizes) == 2]:
            self._pair_accuracy.add(paired)
        self._best_of_n.add([case for case in self._batch if case.kind is BenchmarkFormat.CANDIDATES])
        self._process_bench.add([case for case in self._batch if case.kind is BenchmarkFormat.STEPS])
        self._batch = []
        self._batch_bytes = 0

    def _omissions(self) -> list[str]:
        notes = []
        if count := self._counts["skipped"]:
            notes.append(
                f"{count:,} bad records were skipped, and are in no figure. The first is {self._first_skip_reason}"
            )
        if count := self._counts["draws"]:
            notes.append(f"{count:,} records are draws, and are in no figure.")
        if count := self._ties_without_id:
            notes.append(
                f"{count:,} records of RewardBench 2's Ties have no id like ref:1 or tied:1, and are left out."
            )
        if len(sizes := set(self._best_of_n.counts)) > 1:
            notes.append(f"Records have from {min(sizes)} to {max(sizes)} candidates; the curves end at the fewest.")
        return notes


def _caveats(summary: dict[str, Any]) -> list[str]:
    present = {name.lower() for name, figure in summary.get("subsets", {}).items() if figure is not None}
    absent = {
        ("total_avg_acc", "RM-Bench"): [name for name in DOMAINS if summary.get(name) is None],
        ("rewardbench", "RewardBench"): [name for names in SECTIONS.values() for name in names if name not in present],
        ("rewardbench_2", "RewardBench 2"): [name for name in REWARDBENCH_2_SUBSETS if name not in present],
        ("processbench", "ProcessBench"): [
            name for name in PROCESSBENCH_SUBSETS if name not in summary.get("first_error", ())
        ],
    }
    return [
        f"{title} is missing {', '.join(names)}. {_INCOMPARABLE}"
        for (key, title), names in absent.items()
        if key in summary and names
    ]

"""Measures accuracy on preference pairs, batch by batch, keeping only counts and the worst mistakes in memory."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from sidebranch.evaluation.bootstrap import Array, DistinctRows, Figures, resampled_sums
from sidebranch.evaluation.case import BenchmarkFormat, EvalCase, Mistake, keep_worst
from sidebranch.evaluation.diagnosis import PartsReader, WeakestCounter
from sidebranch.evaluation.metrics import headline, measure
from sidebranch.evaluation.pairs import COLUMNS, PAIRS, TIES, Pairs
from sidebranch.evaluation.ties import TiesQuestions

Subset = tuple[BenchmarkFormat, str]

_MOST_SUBSETS = 100
_NO_BRANCH = "(none)"


class PairAccuracy:
    """Counts how often the chosen response scores above the rejected one.

    Accuracy is also measured for a second reward (`--against`), and with each component of the score left out. All
    these share the same bootstrap resamples, so their differences have paired confidence intervals.
    """

    def __init__(self) -> None:
        self._parts = PartsReader()
        self._questions = TiesQuestions()
        self._tallies = DistinctRows()
        self._numbers: dict[Subset, int] = {}
        self._sizes = Counter[Subset]()
        self._runs = 1
        self._variants = list[str]()
        self._misled_by = Counter[str]()
        self._weakest = WeakestCounter()
        # The report groups mistakes by the score component that caused them, but only if the components add up to the
        # score or are otherwise separable. That is known only after the last record, so keep the worst mistakes both
        # ways.
        self._worst = list[Mistake]()
        self._worst_by_branch = list[Mistake]()

    def add(self, cases: Sequence[EvalCase]) -> None:
        pairs = Pairs(cases)
        parts = self._parts.read(cases)
        runs = [np.fromiter(chain.from_iterable(run), np.float64) for run in zip(*(c.runs for c in cases), strict=True)]
        variants = parts.variants(runs[0]) if parts else {}
        self._runs = len(runs)
        self._variants = list(variants)
        scores = np.stack([*runs, *variants.values()])  # [rewards + ablations, responses]
        meetings = [case.meetings for case in cases], [case.other_meetings for case in cases]
        all_margins = [*map(pairs.margins, runs, meetings), *map(pairs.margins, variants.values())]
        # [records, rewards + ablations, outcome counts]
        tallies = np.stack(list(map(pairs.tally, all_margins)), axis=1)
        for case, start, tally in zip(cases, pairs.starts.tolist(), tallies, strict=True):
            group = self._numbers.setdefault((case.kind, case.subset), len(self._numbers))
            self._sizes[case.kind, case.subset] += 1
            if case.kind is BenchmarkFormat.TIES:
                tally = self._questions.add(case, group, scores[:, start : start + sum(case.sizes)], tally)
            if tally is not None:
                self._tallies.add(group, tally)

        margins = all_margins[0]
        wrong = np.argsort(margins, kind="stable")[: np.count_nonzero(margins <= 0)]
        self._worst = keep_worst(self._worst, _mistakes(cases, pairs, margins, wrong, [None] * len(wrong)))
        if parts and not parts.are_critiques:
            names = [*parts.names, _NO_BRANCH]
            branches = [names[index] for index in parts.misleading(pairs)[wrong].tolist()]
            self._misled_by.update(branches)
            self._weakest.add(cases)
            self._worst_by_branch = keep_worst(self._worst_by_branch, _mistakes(cases, pairs, margins, wrong, branches))

    def finish(self) -> tuple[list[Figures], dict[str, Any], list[Mistake]]:
        """Returns the metrics of each reward being evaluated, the counts of pairs and ties, and the worst mistakes."""
        for group, tally in self._questions.unpaired():
            self._tallies.add(group, tally)
        variants = self._variants if self._parts.are_meaningful else []
        width = self._runs + len(variants)
        pooled = self._pooled_subsets()
        numbers = {subset: number for number, subset in enumerate(dict.fromkeys(pooled.values()))}
        rows, groups, counts = self._tallies.take()
        groups = np.array([numbers[subset] for subset in pooled.values()])[groups]
        sums = np.split(resampled_sums(rows[:, : width * COLUMNS], groups, counts), width, axis=1)
        measured = [measure(dict(zip(numbers, run_sums, strict=True))) for run_sums in sums]
        figures = measured[: self._runs]
        totals = self._count(pooled, dict(zip(numbers, sums[0][:, :, 0], strict=True)))
        accuracies = dict(zip(variants, map(headline, measured[self._runs :]), strict=True))
        if not accuracies:
            return figures, totals, self._worst
        if self._parts.are_critiques:
            figures[0]["by_critiques"] = accuracies
            return figures, totals, self._worst
        whole = headline(figures[0])
        wrong = self._misled_by
        figures[0]["without"] = {name: {"accuracy": each, "change": each - whole} for name, each in accuracies.items()}
        totals["misled_by"] = {name: wrong[name] for name in sorted([*variants, _NO_BRANCH], key=lambda n: -wrong[n])}
        return figures, totals | self._weakest.counts(variants), self._worst_by_branch

    def _pooled_subsets(self) -> dict[Subset, Subset]:
        """Maps each dataset subset to the name it is reported under. All but the 100 largest are merged into one."""
        pooled = {key for key, _ in self._sizes.most_common()[_MOST_SUBSETS:] if key[0] is BenchmarkFormat.PAIRS}
        return {key: (key[0], f"({len(pooled)} others)") if key in pooled else key for key in self._numbers}

    def _count(self, pooled: dict[Subset, Subset], tallies: dict[Subset, Array]) -> dict[str, Any]:
        sizes: dict[str, Counter[str]] = {}
        for subset, (_, name) in pooled.items():
            sizes.setdefault(name, Counter()).update(records=self._sizes[subset])
        for (_, name), tally in tallies.items():
            sizes[name].update(pairs=int(tally[PAIRS]), ties=int(tally[TIES]))
        return {
            **{name: sum(size[name] for size in sizes.values()) for name in ("pairs", "ties")},
            "subset_counts": {name: dict(size) for name, size in sizes.items() if name},
        }


def _mistakes(
    cases: Sequence[EvalCase], pairs: Pairs, margins: Array, wrong: Any, branches: Sequence[str | None]
) -> Iterator[Mistake]:
    for pair, branch in zip(wrong, branches, strict=True):
        index = pairs.case[pair]
        better, preferred = (int(side[pair] - pairs.starts[index]) for side in (pairs.chosen, pairs.rejected))
        yield Mistake(cases[index], better, preferred, float(margins[pair]), branch)

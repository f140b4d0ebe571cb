"""Analyses explanations: which branch helps or misleads, and how accuracy changes with more critiques."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sidebranch.evaluation.bootstrap import Array
from sidebranch.evaluation.case import Case
from sidebranch.evaluation.pairs import Pairs

_EVERY_K_UP_TO = 16
_NUMBERED = re.compile(r"(criterion|rival|step)_\d+")


@dataclass(frozen=True)
class PartValues:
    """The value of each part of each response's score."""

    names: list[str]
    values: Array  # [responses, parts]

    @property
    def are_critiques(self) -> bool:
        return _are_critiques(self.names)

    def variants(self, scores: Array) -> dict[str, Array]:
        """Returns the ablated scores, by name: for each part, the scores with that part subtracted.

        If the parts are sampled critiques, returns for each K the mean of the first K, as a run with K samples gives.
        """
        if not self.are_critiques:
            return {name: scores - part for name, part in zip(self.names, self.values.T, strict=True)}
        count = len(self.names)
        order = [self.names.index(f"critique_{index}") for index in range(len(self.names))]
        sizes = [k for k in range(1, count) if k <= _EVERY_K_UP_TO or k.bit_count() == 1]
        return {str(k): self.values[:, order[:k]].mean(1) for k in sizes} | {str(count): scores}

    def misleading(self, pairs: Pairs) -> NDArray[np.int64]:
        """Returns for each pair the part that most favours the rejected response, or -1 if none does."""
        margins = self.values[pairs.chosen] - self.values[pairs.rejected]
        return np.where(margins.min(1) < 0, margins.argmin(1), -1)


class PartsReader:
    """Reads the score parts from each batch of cases. Every case must have the same parts as the first."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._place: str | None = None  # where the first case with explanations is in its file
        self._unexplained: Case | None = None
        self._is_structural = False
        self._are_summands = True

    @property
    def are_critiques(self) -> bool:
        return _are_critiques(self._names)

    @property
    def are_meaningful(self) -> bool:
        """Whether leaving out a part of the score makes sense.

        It does for side branches, critiques and the terms of a sum, but not for the labels of a multi-label head.
        """
        return self._is_structural or self.are_critiques or self._are_summands

    def read(self, cases: Sequence[Case]) -> PartValues | None:
        """Returns None if there are no explanations, or if their only parts are an implicit (DPO) reward's."""
        if self._place is None:
            self._unexplained = self._unexplained or (None if cases[0].explanations else cases[0])
            if first := next((case for case in cases if case.explanations), None):
                self._start(first)
        if not self._names:
            return None
        rows = []
        for case in (*filter(None, [self._unexplained]), *cases):
            found = list(map(_common_parts, case.explanations))
            if not found or any(parts.keys() != set(self._names) for parts in found):
                raise case.error(f"needs explanations with the parts {', '.join(self._names)}, as {self._place} has")
            rows += [[parts[name] for name in self._names] for parts in found]
        values = np.array(rows, np.float64)
        scores = [score for case in cases for score in case.scores]
        self._are_summands = self._are_summands and np.allclose(values.sum(1), scores, atol=1e-4)
        return PartValues(self._names, values)

    def _start(self, first: Case) -> None:
        explanation = first.explanations[0]
        self._place = first.task.record.place
        names = list(_common_parts(explanation))
        self._names = [] if set(names) <= {"policy", "reference"} else names
        self._is_structural = "weakest" in explanation or set(names) <= set(explanation.get("texts") or ())


class WeakestCounter:
    """Counts how often each branch or criterion is named the weakest, in chosen and in rejected responses."""

    def __init__(self) -> None:
        self._counts = Counter[tuple[str, str]]()

    def add(self, cases: Sequence[Case]) -> None:
        for case in cases:
            sides = ["chosen"] * case.sizes[0] + ["rejected"] * case.sizes[1]
            self._counts.update(zip((str(each.get("weakest") or "") for each in case.explanations), sides, strict=True))

    def counts(self, names: Sequence[str]) -> dict[str, Any]:
        table = {name: {side: self._counts[name, side] for side in ("chosen", "rejected")} for name in names}
        return {"weakest": table} if any(any(row.values()) for row in table.values()) else {}


def _common_parts(explanation: dict[str, Any]) -> dict[str, float]:
    """Returns the parts whose names mean the same in every record, unlike `criterion_0` or `rival_1`."""
    return {name: value for name, value in explanation["parts"].items() if not _NUMBERED.fullmatch(name)}


def _are_critiques(names: Sequence[str]) -> bool:
    return set(names) == {f"critique_{index}" for index in range(len(names))}

"""Analyses rewards whose score has named components ("parts"), such as the terms of a sum or sampled critiques.

It finds which component helps or misleads, and how accuracy changes with the number of critiques.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sidebranch.evaluation.bootstrap import Array
from sidebranch.evaluation.case import EvalCase
from sidebranch.evaluation.pairs import Pairs

_EVERY_K_UP_TO = 16
_NUMBERED = re.compile(r"(criterion|rival|step)_\d+")


@dataclass(frozen=True)
class PartValues:
    """The named components of each response's score, such as the terms of a sum of rewards."""

    names: list[str]
    values: Array  # [responses, parts]

    @property
    def are_critiques(self) -> bool:
        return _are_critiques(self.names)

    def variants(self, scores: Array) -> dict[str, Array]:
        """Returns ablated scores: for each named component of the score, the scores with that component subtracted.

        If the components are the scores of sampled critiques, the keys are sample counts K instead, and each value is
        the mean over the first K critiques.
        """
        if not self.are_critiques:
            return {name: scores - part for name, part in zip(self.names, self.values.T, strict=True)}
        count = len(self.names)
        order = [self.names.index(f"critique_{index}") for index in range(len(self.names))]
        sizes = [k for k in range(1, count) if k <= _EVERY_K_UP_TO or k.bit_count() == 1]
        return {str(k): self.values[:, order[:k]].mean(1) for k in sizes} | {str(count): scores}

    def misleading(self, pairs: Pairs) -> NDArray[np.int64]:
        """Returns, for each pair, the index of the score component that most favours the rejected response, or -1."""
        margins = self.values[pairs.chosen] - self.values[pairs.rejected]
        return np.where(margins.min(1) < 0, margins.argmin(1), -1)


class PartsReader:
    """Collects the named components of the scores from each batch of records. All records must have the same names."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._place: str | None = None  # the file and line of the first record with explanations, for error messages
        self._unexplained: EvalCase | None = None
        self._is_structural = False
        self._are_summands = True

    @property
    def are_critiques(self) -> bool:
        return _are_critiques(self._names)

    @property
    def are_meaningful(self) -> bool:
        """Whether it makes sense to measure accuracy with one component of the score left out.

        It does if the components are generated analyses (side branches), sampled critiques or the terms of a sum. It
        does not if they are the outputs of a multi-label head.
        """
        return self._is_structural or self.are_critiques or self._are_summands

    def read(self, cases: Sequence[EvalCase]) -> PartValues | None:
        """Returns the records' score components, or None if there are none besides a DPO reward's two log-probs."""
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

    def _start(self, first: EvalCase) -> None:
        explanation = first.explanations[0]
        self._place = first.task.record.place
        names = list(_common_parts(explanation))
        self._names = [] if set(names) <= {"policy", "reference"} else names
        self._is_structural = "weakest" in explanation or set(names) <= set(explanation.get("texts") or ())


class WeakestCounter:
    """Counts how often each component of the score is a response's weakest, separately for chosen and rejected."""

    def __init__(self) -> None:
        self._counts = Counter[tuple[str, str]]()

    def add(self, cases: Sequence[EvalCase]) -> None:
        for case in cases:
            sides = ["chosen"] * case.sizes[0] + ["rejected"] * case.sizes[1]
            self._counts.update(zip((str(each.get("weakest") or "") for each in case.explanations), sides, strict=True))

    def counts(self, names: Sequence[str]) -> dict[str, Any]:
        table = {name: {side: self._counts[name, side] for side in ("chosen", "rejected")} for name in names}
        return {"weakest": table} if any(any(row.values()) for row in table.values()) else {}


def _common_parts(explanation: dict[str, Any]) -> dict[str, float]:
    """Returns a score's components, without numbered ones such as `criterion_0`, whose meaning varies by record."""
    return {name: value for name, value in explanation["parts"].items() if not _NUMBERED.fullmatch(name)}


def _are_critiques(names: Sequence[str]) -> bool:
    return set(names) == {f"critique_{index}" for index in range(len(names))}

"""Computes bootstrap confidence intervals by resampling records.

A metric, such as accuracy, is stored as an array: entry 0 is its value on the real data, and each later entry is its
value on one resample. Such an array is called a figure, and `Figures` is a nested dict of them.
"""

import struct
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Figures = dict[str, Any]

RESAMPLES = 2000
# The most multinomial counts to sample at once, so that memory does not grow as records times resamples.
_MAX_COUNTS_AT_ONCE = 1 << 16


class DistinctRows:
    """Collects one vector of counts per record, such as its right and wrong pairs, for the bootstrap.

    Identical vectors in the same group (a benchmark subset) are stored once, with their frequency. Most records have
    one of a few outcomes, so little memory is needed.
    """

    def __init__(self) -> None:
        self._counts = Counter[bytes]()

    def add(self, group: int, row: Array) -> None:
        self._counts[struct.pack("d", group) + row.tobytes()] += 1

    def take(self) -> tuple[Array, NDArray[np.int64], NDArray[np.int64]]:
        """Returns the distinct vectors, the group of each and the frequency of each, and then clears the counter."""
        counts = np.fromiter(self._counts.values(), np.int64)
        table = np.frombuffer(b"".join(self._counts)).reshape(len(counts), -1)
        self._counts.clear()
        return table[:, 1:], table[:, 0].astype(np.int64), counts


def resampled_sums(rows: Array, groups: NDArray[np.int64], repeats: NDArray[np.int64] | None = None) -> Array:
    """Sums the rows of each group, once for the real data and once for each bootstrap resample.

    `rows` is [records, columns], and `groups` is [records], with each row's group number. `repeats` gives the number of
    records that each row stands for. The returned array is [groups, columns, 1 + RESAMPLES].
    """
    # Merge equal rows and draw their counts from a multinomial, which is far quicker than drawing each record.
    table = np.ascontiguousarray(np.column_stack([groups, rows]))
    _, first, inverse = np.unique(table.view(f"V{table.shape[1] * 8}"), return_index=True, return_inverse=True)
    counts = np.bincount(inverse.ravel(), repeats).astype(np.int64)
    rows = rows[first]
    groups = groups[first]
    random = np.random.default_rng(0)
    members = [np.flatnonzero(groups == group) for group in range(groups.max() + 1)]
    columns = [rows[indices].T for indices in members]

    def sums(draws: NDArray[np.int64]) -> Array:
        return np.stack([each @ draws[:, indices].T for each, indices in zip(columns, members, strict=True)])

    step = max(_MAX_COUNTS_AT_ONCE // len(counts), 1)
    shares = counts / counts.sum()
    draws = (random.multinomial(counts.sum(), shares, min(step, left)) for left in range(RESAMPLES, 0, -step))
    return np.concatenate([sums(counts[None]), *map(sums, draws)], axis=2)


def ratio(numerator: Array, denominator: Array) -> Array:
    """Divides, giving NaN where the denominator is 0."""
    return numerator / np.where(denominator == 0, np.nan, denominator)


def values(figures: Figures) -> Figures:
    """Returns each metric's point estimate: its value on the real data, without the bootstrap resamples."""
    return _map_figures(lambda figure: float(figure[0]), figures)


def intervals(figures: Figures) -> Figures:
    """Returns each metric's 95% confidence interval, from the percentiles of its bootstrap resamples."""
    with warnings.catch_warnings(action="ignore"):
        return _map_figures(lambda figure: np.nanpercentile(figure[1:], [2.5, 97.5]).tolist(), figures)


def differences(first: Figures, second: Figures) -> Figures:
    def subtract(figure: Any, other: Any) -> Any:
        if isinstance(figure, dict):
            return differences(figure, other)
        return None if figure is None else figure - other

    return {name: subtract(figure, second[name]) for name, figure in first.items()}


def _map_figures(function: Callable[[Array], Any], figures: Figures) -> Figures:
    """Applies `function` to every metric's array in a nested dict. A metric that is missing or NaN becomes None."""

    def apply(figure: Any) -> Any:
        if isinstance(figure, dict):
            return _map_figures(function, figure)
        return None if figure is None or np.isnan(figure[0]) else function(figure)

    return {name: apply(figure) for name, figure in figures.items()}

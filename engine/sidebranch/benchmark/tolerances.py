"""Decides whether scores are right. Every check in the commands, the benchmarks and the GPU check uses these rules."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

FLOAT32_TOLERANCE = 1e-4
# With no baseline, two 16-bit runs may differ by this fraction of the largest score, which is 8 ulps of bfloat16.
SIXTEEN_BIT_TOLERANCE = 2**-4
# The 16-bit rule compares two maximum errors, which needs this many scores. Over one score, the errors of two equally
# good engines differ by a factor of two in 30% of runs.
ENOUGH_SCORES = 16


@dataclass(frozen=True)
class Agreement:
    difference: float  # the largest, or NaN if any score is NaN
    allowed: float

    @property
    def holds(self) -> bool:
        return self.difference <= self.allowed

    def require(self) -> None:
        if not self.holds:
            raise AssertionError(f"the scores differ by {self.difference:.1e}, and {self.allowed:.1e} is allowed")


def within(scores: ArrayLike, expected: ArrayLike, allowed: float = FLOAT32_TOLERANCE, per: ArrayLike = 1) -> Agreement:
    """Applies the rule for float32, which is a fixed tolerance.

    Args:
        scores: [responses], or [runs, responses] for several results of one job.
        expected: [responses].
        per: divides each difference, such as by the number of tokens that a score sums over.
    """
    return Agreement(float(_differences(scores, expected, per).max()), allowed)


def within_baseline_error(
    scores: ArrayLike,
    exact: ArrayLike,
    baseline_scores: ArrayLike,
    floor: float = FLOAT32_TOLERANCE,
    per: ArrayLike = 1,
) -> Agreement:
    """Applies the rule for 16 bits: our error against float32 is at most twice the baseline's in the same dtype.

    No fixed tolerance would do, since rounding moves one model's scores a hundred times as far as another's.
    The rule serves float8 too, with a baseline that rounds its matmuls' inputs and weights to FP8.
    """
    baseline_errors = _differences(baseline_scores, exact, per)
    baseline_error = baseline_errors[np.isfinite(baseline_errors)].max(initial=0)  # Ignore its overflows.
    return within(scores, exact, max(floor, 2 * float(baseline_error)), per)


def _differences(scores: ArrayLike, expected: ArrayLike, per: ArrayLike) -> NDArray[np.float64]:
    found = np.asarray(scores, np.float64)
    wanted = np.asarray(expected, np.float64)
    if not found.size or not wanted.ndim or found.shape[-wanted.ndim :] != wanted.shape:
        raise ValueError(f"cannot compare scores of shape {found.shape} with those of shape {wanted.shape}")
    differences: NDArray[np.float64] = np.abs(found - wanted) / np.asarray(per)
    return differences

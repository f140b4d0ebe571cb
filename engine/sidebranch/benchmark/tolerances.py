"""Decides whether scores are right. Every check in the commands, the benchmarks and the GPU check uses these rules."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

FLOAT32_TOLERANCE = 1e-4
# Without a peer, two runs in 16 bits may differ by this share of the largest score: eight steps of bfloat16.
SIXTEEN_BIT_TOLERANCE = 2**-4
# Two largest errors are only comparable over enough scores. Over one score, equally good engines differ by a factor
# of two in three runs out of ten.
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
    scores: ArrayLike, exact: ArrayLike, peer_scores: ArrayLike, floor: float = FLOAT32_TOLERANCE, per: ArrayLike = 1
) -> Agreement:
    """Applies the rule for 16 bits: our error against float32 is at most twice the peer's error in the same dtype.

    No fixed tolerance would do, since rounding moves one model's scores a hundred times as far as another's.
    """
    peer_errors = _differences(peer_scores, exact, per)
    peer_error = peer_errors[np.isfinite(peer_errors)].max(initial=0)  # A peer that overflows excuses nothing.
    return within(scores, exact, max(floor, 2 * float(peer_error)), per)


def _differences(scores: ArrayLike, expected: ArrayLike, per: ArrayLike) -> NDArray[np.float64]:
    found, wanted = np.asarray(scores, np.float64), np.asarray(expected, np.float64)
    if not found.size or not wanted.ndim or found.shape[-wanted.ndim :] != wanted.shape:
        raise ValueError(f"cannot compare scores of shape {found.shape} with those of shape {wanted.shape}")
    differences: NDArray[np.float64] = np.abs(found - wanted) / np.asarray(per)
    return differences

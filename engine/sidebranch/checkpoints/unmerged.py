"""Applies a LoRA whose update is too small to merge in 16 bits or FP8, where W + up · down would round back to W.

Instead, `up` is appended to the weight as extra columns, and x · downᵀ is appended to the input:

    [x, x · downᵀ] · [W, up]ᵀ = x · Wᵀ + x · downᵀ · upᵀ

A matmul sums in float32, so on any backend the LoRA's update is added before the output is rounded.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

_MAX_ROUNDING_ERROR = 0.02  # The largest relative error in the LoRA's term that merging may cause.
_SAMPLED_ROWS = 64
_RANK_ALIGNMENT = 32  # The rank is padded to a multiple of this, the block size of the fastest matmul kernels.


@dataclass(frozen=True)
class Unmerged:
    weight: Tensor  # [outputs, inputs]
    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]

    @classmethod
    def without_term(cls, weight: Tensor) -> Self:
        outputs, inputs = weight.shape
        return cls(weight, weight.new_empty(0, inputs).float(), weight.new_empty(outputs, 0).float())

    def can_merge_in(self, dtype: torch.dtype) -> bool:
        """Returns whether the LoRA's term survives when the merged weight is rounded to `dtype`."""
        if torch.float8_e4m3fn in (dtype, self.weight.dtype):
            return False
        if dtype == torch.float32:
            return True
        return rounding_loss(sample_rows(self.weight), sample_rows(self.up) @ self.down, dtype) <= _MAX_ROUNDING_ERROR


def sample_rows(matrix: Tensor) -> Tensor:
    return matrix[:: max(len(matrix) // _SAMPLED_ROWS, 1)].to(torch.float32, copy=True)


def rounding_loss(weight: Tensor, change: Tensor, dtype: torch.dtype) -> float:
    """Returns the relative error in `change` that comes from rounding `weight + change` to `dtype`."""
    kept = (weight + change).to(dtype).float() - weight.to(dtype).float()
    return float((kept - change).norm() / change.norm()) if change.any() else 0.0


def join_factors(parts: Sequence[Unmerged]) -> tuple[Tensor, Tensor]:
    """Joins the LoRAs of layers that have the same input. Returns down, [rank, inputs], and up, [outputs, rank]."""
    down = torch.cat([part.down for part in parts])
    up = torch.block_diag(*(part.up for part in parts))
    # Rescale both factors to the same magnitude, or a small `up` would underflow in float16.
    scale = (down.abs().max() / up.abs().max()).sqrt() if down.any() and up.any() else 1
    padding = -len(down) % _RANK_ALIGNMENT
    return F.pad(down / scale, (0, 0, 0, padding)), F.pad(up * scale, (0, padding))


def widen(parts: Sequence[Unmerged], device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Fuses layers with the same input. Returns [W, up], as [outputs, inputs + rank], and down, [rank, inputs]."""
    down, up = join_factors(parts)
    weight = torch.cat([part.weight.to(device, dtype) for part in parts])
    return torch.cat([weight, up.to(device, dtype)], 1), down.to(device, dtype)

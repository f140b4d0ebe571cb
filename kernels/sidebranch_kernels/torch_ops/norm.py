"""residual += x; return RMSNorm(residual) * weight."""

import torch
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Applies RMSNorm to the last dimension in float32. On a CPU, `F.rms_norm` needs two more passes over memory."""
    length: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return (x * length.square_().div_(x.shape[-1]).add_(eps).rsqrt_()).mul_(weight)


def add_rms_norm(
    x: Tensor | None, residual: Tensor, weight: Tensor, eps: float, dtype: torch.dtype | None = None
) -> Tensor:
    if x is not None:
        residual += x
    return rms_norm(residual, weight, eps).to(dtype or residual.dtype)

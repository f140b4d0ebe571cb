"""y = x Wᵀ + b. Large matmuls use cuBLAS, and the Triton kernels fuse only the operations between them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sidebranch_kernels.triton_ops.activation import gated_activation


def pack_weight(weight: Tensor, dtype: torch.dtype | None = None, gated: bool = False) -> Tensor:
    return weight


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, weight, bias)


def linear_into(residual: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    return linear(x, weight, bias)


def head_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, weight, bias)


def linear_gated(x: Tensor, weight: Tensor, gelu: bool = False) -> Tensor:
    return gated_activation(linear(x, weight), gelu)


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Applies the exact GELU as a separate operation, since cuBLAS can fuse only the tanh approximation."""
    return F.gelu(F.linear(x, weight, bias))

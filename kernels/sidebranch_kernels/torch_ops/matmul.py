"""y = x Wᵀ + b, on pre-packed oneDNN weights where this build of torch has them.

This is the only module that calls private operators in `torch.ops`. Arm and macOS builds use `F.linear`.
"""

import platform
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from sidebranch_kernels.torch_ops.activation import gated_activation

_TYPICAL_ROWS = 1024


@cache
def uses_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or platform.machine() not in ("x86_64", "AMD64"):
        return False
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def pack_weight(weight: Tensor, dtype: torch.dtype | None = None, gated: bool = False) -> Tensor:
    """Converts a weight, [outputs, inputs], to the layout that `linear` reads fastest. Only matmuls can read it."""
    if not uses_onednn(weight.device, weight.dtype):
        return weight
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    return packed


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Maps [rows, inputs] to [rows, outputs]. The weight may be packed or plain."""
    if not uses_onednn(x.device, x.dtype):
        return F.linear(x, weight, bias)
    return _onednn_linear(x, weight, bias, "none", "")


def linear_into(residual: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    return linear(x, weight, bias)


def head_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, weight, bias)


def linear_gated(x: Tensor, weight: Tensor, gelu: bool = False) -> Tensor:
    return gated_activation(linear(x, weight), gelu)


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not uses_onednn(x.device, x.dtype):
        return F.gelu(F.linear(x, weight, bias))
    return _onednn_linear(x, weight, bias, "gelu", "none")


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, approximation: str) -> Tensor:
    # oneDNN generates and keeps about 1 MB of code for each new row count, so pad the rows to limit the number of
    # distinct counts.
    rows = len(x)
    if padding := -rows % (8 if rows <= 64 else 32):
        x = F.pad(x, (0, 0, 0, padding))
    y: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation, [], approximation)
    return y[:rows]

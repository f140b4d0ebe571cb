"""Rounds each row to FP8 with its own scale, and multiplies such matrices.

The matmul runs in float32, which holds the product of two FP8 values exactly. So it rounds as FP8 hardware does on any
device, but gains no speed.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from sidebranch_kernels.interface import FLOAT8, FLOAT8_LEAST_PEAK, FLOAT8_MAX, Float8
from sidebranch_kernels.torch_ops.activation import gated_activation
from sidebranch_kernels.torch_ops.norm import add_rms_norm


def quantise(x: Tensor) -> Float8:
    scales = x.abs().amax(1, keepdim=True).float().clamp_(min=FLOAT8_LEAST_PEAK).mul_(1 / FLOAT8_MAX)
    return Float8((x * scales.reciprocal()).to(FLOAT8), scales)


def add_rms_norm_float8(x: Tensor | None, residual: Tensor, weight: Tensor, eps: float) -> Float8:
    return quantise(add_rms_norm(x, residual, weight, eps, torch.float32))


def gated_activation_float8(gate_up: Tensor, gelu: bool = False) -> Float8:
    return quantise(gated_activation(gate_up.float(), gelu))


def pack_float8(weight: Float8) -> Float8:
    return weight


def linear_float8(x: Float8, weight: Float8, bias: Tensor | None = None, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return apply_scales(F.linear(x.values.float(), weight.values.float()), x, weight, bias).to(dtype)


def apply_scales(product: Tensor, x: Float8, weight: Float8, bias: Tensor | None) -> Tensor:
    """Scales the product of the FP8 values, [rows, outputs], and adds the bias. Both are done in place."""
    product.mul_(x.scales).mul_(weight.scales.T)
    return product if bias is None else product.add_(bias)

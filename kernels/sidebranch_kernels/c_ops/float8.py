"""FP8 rounding around the C kernels. bfloat16 holds every FP8 value exactly, so their matmul gives FP8's products."""

import torch
from torch import Tensor

from sidebranch_kernels.c_ops.matmul import linear, pack_weight
from sidebranch_kernels.c_ops.rowwise import add_rms_norm, gated_activation
from sidebranch_kernels.interface import Float8
from sidebranch_kernels.torch_ops.float8 import apply_scales, quantise


def add_rms_norm_float8(x: Tensor | None, residual: Tensor, weight: Tensor, eps: float) -> Float8:
    return quantise(add_rms_norm(x, residual, weight, eps))


def gated_activation_float8(gate_up: Tensor, gelu: bool = False) -> Float8:
    return quantise(gated_activation(gate_up, gelu))


def pack_float8(weight: Float8) -> Float8:
    return Float8(pack_weight(weight.values.bfloat16(), torch.bfloat16), weight.scales)


def linear_float8(x: Float8, weight: Float8, bias: Tensor | None = None, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return apply_scales(linear(x.values.float(), weight.values), x, weight, bias).to(dtype)

"""LayerNorm(x + residual) * weight + bias.

x, residual, results: [rows, hidden]. weight, bias: [hidden]. The sum x + residual is never written to memory.
The norm is written in float32, as the next residual. If x has 16 bits, a rounded copy is written for the next matmul.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sidebranch_kernels.triton_ops.target import row_options


@triton.jit
def _add_layer_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rounded: tl.tensor,
    eps: float,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside, offsets = columns < HIDDEN, tl.program_id(0).to(tl.int64) * HIDDEN + columns
    total = tl.load(x + offsets, inside, 0.0).to(tl.float32) + tl.load(residual + offsets, inside, 0.0).to(tl.float32)
    centred = tl.where(inside, total - tl.sum(total) / HIDDEN, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred) / HIDDEN + eps)
    normed = normed * tl.load(weight + columns, inside) + tl.load(bias + columns, inside)
    tl.store(out + offsets, normed, inside)
    if rounded is not None:
        tl.store(rounded + offsets, normed, inside)


def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    rows, hidden = x.shape
    out = torch.empty_like(x, dtype=torch.float32)
    rounded = None if x.dtype == torch.float32 else torch.empty_like(x)
    block = triton.next_power_of_2(hidden)
    _add_layer_norm[(rows,)](x, residual, weight, bias, out, rounded, eps, hidden, block, **row_options(hidden))
    return out, out if rounded is None else rounded

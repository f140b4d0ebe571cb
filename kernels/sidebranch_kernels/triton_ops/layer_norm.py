"""LayerNorm(x + residual) * weight + bias.

x, residual, result: [rows, hidden]. weight, bias: [hidden]. The sum x + residual is never written to memory.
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
    eps: float,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside, offsets = columns < HIDDEN, tl.program_id(0).to(tl.int64) * HIDDEN + columns
    total = tl.load(x + offsets, inside, 0.0).to(tl.float32) + tl.load(residual + offsets, inside, 0.0).to(tl.float32)
    centred = tl.where(inside, total - tl.sum(total) / HIDDEN, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred) / HIDDEN + eps)
    tl.store(out + offsets, normed * tl.load(weight + columns, inside) + tl.load(bias + columns, inside), inside)


def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    rows, hidden = x.shape
    out = torch.empty_like(x)
    block = triton.next_power_of_2(hidden)
    _add_layer_norm[(rows,)](x, residual, weight, bias, out, eps, hidden, block, **row_options(hidden))
    return out

"""residual += x; return RMSNorm(residual) * weight.

x, residual, result: [rows, hidden]. weight: [hidden]. With no x, only the norm is computed.
A native model keeps the residual in float32, while x and the result have the matmuls' dtype.
The sum stays in registers, so the residual is read once and not twice. For an FP8 matmul, the result is quantised
in the same pass, as `float8.py` describes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sidebranch_kernels.interface import Float8
from sidebranch_kernels.triton_ops.float8 import empty_float8, peaks, scales_for, to_float8
from sidebranch_kernels.triton_ops.target import row_options

_LEAST_ELEMENTS = 512  # A program takes several narrow rows, so that each thread loads at least 16 bytes.


@triton.jit(do_not_specialize=["row_count"])
def _add_rms_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    eps: float,
    row_count: int,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    inside, offsets = (rows < row_count) & (columns < HIDDEN), rows * HIDDEN + columns
    total = tl.load(residual + offsets, inside, 0.0)
    if x is not None:
        total = (total.to(tl.float32) + tl.load(x + offsets, inside, 0.0).to(tl.float32)).to(total.dtype)
        tl.store(residual + offsets, total, inside)
    total = total.to(tl.float32)
    scale = tl.rsqrt(tl.sum(total * total, 1)[:, None] / HIDDEN + eps)
    normed = total * scale * tl.load(weight + columns, columns < HIDDEN, 0.0).to(tl.float32)
    if out_scales is not None:
        out_scale = scales_for(peaks(normed))
        tl.store(out_scales + rows, out_scale, rows < row_count)
        normed = to_float8(normed, out_scale)
    tl.store(out + offsets, normed, inside)


def add_rms_norm(
    x: Tensor | None, residual: Tensor, weight: Tensor, eps: float, dtype: torch.dtype | None = None
) -> Tensor:
    out = torch.empty_like(residual, dtype=dtype)
    _launch(x, residual, weight, eps, out, None)
    return out


def add_rms_norm_float8(x: Tensor | None, residual: Tensor, weight: Tensor, eps: float) -> Float8:
    out = empty_float8(residual, residual.shape[1])
    _launch(x, residual, weight, eps, out.values, out.scales)
    return out


def _launch(x: Tensor | None, residual: Tensor, weight: Tensor, eps: float, out: Tensor, scales: Tensor | None) -> None:
    rows, hidden = residual.shape
    block = triton.next_power_of_2(hidden)
    together = max(_LEAST_ELEMENTS // block, 1)
    _add_rms_norm[(triton.cdiv(rows, together),)](
        x, residual, weight, out, scales, eps, rows, hidden, together, block, **row_options(hidden)
    )

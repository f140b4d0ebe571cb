"""out · tanh(dense · RMSNorm(x + residual)[rows] + bias), in float32; or with ReLU.

x, residual: [tokens, hidden]. rows: [reads]. norm: [hidden]. dense: [width, hidden], bias: [width] and
out: [labels, width] are float32, as is the result, [reads, labels].
The gather, the norm and the activation are fused into the matmul, so neither the normed rows nor the hidden layer
are written to memory. The norm's 1 / RMS factor is applied after the matmul, so one pass computes the two together.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sidebranch_kernels.triton_ops.target import Tiling

# The tiles are small, since the head is applied to only a few rows of each step.
_TILING = Tiling(rows=16, columns=32, warps=4, stages=3)
_DEPTH = 64
_MOST_REGISTERS = 128  # With no stated limit, ptxas chooses too few registers at some widths, and spills.


@triton.jit(do_not_specialize=["read_count"])
def _mlp_head(
    x: tl.tensor,
    residual: tl.tensor,
    rows: tl.tensor,
    norm: tl.tensor,
    dense: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    eps: float,
    read_count: int,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    LABELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    RELU: tl.constexpr,
) -> None:
    reads = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    units = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    origins = tl.load(rows + tl.minimum(reads, read_count - 1)).to(tl.int64)[:, None] * HIDDEN
    weights = dense + tl.minimum(units, WIDTH - 1)[None, :] * HIDDEN
    dots, squares = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, DEPTH), tl.float32)
    for start in range(0, HIDDEN, DEPTH):
        depth = start + tl.arange(0, DEPTH)
        offsets, inside = origins + depth[None, :], (depth < HIDDEN)[None, :]
        total = tl.load(x + offsets, inside, 0.0).to(tl.float32) + tl.load(residual + offsets, inside, 0.0).to(
            tl.float32
        )
        squares += total * total
        scaled = total * tl.load(norm + depth[None, :], inside, 0.0).to(tl.float32)
        dots = tl.dot(
            scaled, tl.load(weights + depth[:, None], (depth < HIDDEN)[:, None], 0.0), dots, input_precision="ieee"
        )

    scale = tl.rsqrt(tl.sum(squares, 1) / HIDDEN + eps)[:, None]
    inner = dots * scale + tl.load(bias + units, units < WIDTH, 0.0)[None, :]
    # Unlike `tanh.py`, this tanh needs no Taylor series near 0, because no soft cap multiplies its rounding error.
    # The sigmoid form equals tanh. Both activations are written so that a NaN propagates.
    activated = tl.where(inner < 0, 0.0, inner) if RELU else 2 * tl.sigmoid(2 * inner) - 1
    for label in range(LABELS):
        share = tl.sum(activated * tl.load(out + label * WIDTH + units, units < WIDTH, 0.0)[None, :], 1)
        tl.store(partial + (reads * LABELS + label) * tl.num_programs(1) + tl.program_id(1), share, reads < read_count)


def mlp_head(
    x: Tensor,
    residual: Tensor,
    rows: Tensor,
    norm: Tensor,
    eps: float,
    dense: Tensor,
    bias: Tensor,
    out: Tensor,
    relu: bool = False,
) -> Tensor:
    width, hidden = dense.shape
    reads = len(rows)
    tiles = triton.cdiv(width, _TILING.columns)
    partial = x.new_empty(reads, len(out), tiles, dtype=torch.float32)
    _mlp_head[(triton.cdiv(reads, _TILING.rows), tiles)](
        *(x, residual, rows, norm, dense, bias, out, partial, eps, reads, hidden, width, len(out)),
        *(_TILING.rows, _TILING.columns, _DEPTH, relu),
        **_TILING.options,
        maxnreg=_MOST_REGISTERS,
    )
    return partial.sum(-1)

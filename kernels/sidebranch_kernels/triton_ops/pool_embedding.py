"""Pools each span of rows into a unit embedding: normalize(Σ hidden[start:stop]), in float32.

hidden: [tokens, width]. spans: [texts, 2]. Result: [texts, width]. Mean, CLS and last-token pooling differ only in
their spans. The rows are read once, and only one vector for each text reaches memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sidebranch_kernels.triton_ops.target import row_options

_TILE = 8192  # the elements that are summed at a time


@triton.jit
def _pool_embedding(
    hidden: tl.tensor, spans: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr
) -> None:
    text = tl.program_id(0)
    start, stop = tl.load(spans + 2 * text), tl.load(spans + 2 * text + 1)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(start, stop, ROWS):
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        sums += tl.load(hidden + rows * WIDTH + columns[None, :], (rows < stop) & inside[None, :], 0.0).to(tl.float32)
    pooled = tl.sum(sums, 0)
    unit = pooled / tl.maximum(tl.sqrt_rn(tl.sum(pooled * pooled)), 1e-12)
    tl.store(out + text.to(tl.int64) * WIDTH + columns, unit, inside)


def pool_embedding(hidden: Tensor, spans: Tensor) -> Tensor:
    width = hidden.shape[1]
    out = hidden.new_empty(len(spans), width, dtype=torch.float32)
    block = triton.next_power_of_2(width)
    _pool_embedding[(len(spans),)](hidden, spans, out, width, block, max(_TILE // block, 1), **row_options(_TILE))
    return out

"""y += up[a] · down[a] · x, where a is each row's adapter.

x: [rows, inputs]. y: [rows, outputs]. down: [adapters, rank, inputs]. up: [adapters, outputs, rank].
One launch for each of the two matmuls serves all adapters, and the rows need no sorting: a tile of rows visits
only the adapters that its rows use. With few rows, the first matmul uses split-K to keep the GPU busy.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sidebranch_kernels.interface import Lora, RowAdapters
from sidebranch_kernels.triton_ops.target import Tiling, dot_block

_FEW_ROWS = 512
_SPLITS = 8


@triton.jit(do_not_specialize=["row_count"])
def _lora_down(
    x: tl.tensor,
    down: tl.tensor,
    adapters: tl.tensor,
    low: tl.tensor,
    row_count: int,
    INPUTS: tl.constexpr,
    RANK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rank_tiles = (RANK + RANK_BLOCK - 1) // RANK_BLOCK
    adapter, split = tl.program_id(1) // rank_tiles, tl.program_id(2)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    uses_adapter = tl.load(adapters + rows, rows < row_count, 0) == adapter + 1
    if tl.max(uses_adapter.to(tl.int32)) > 0:
        ranks, depth = tl.program_id(1) % rank_tiles * RANK_BLOCK + tl.arange(0, RANK_BLOCK), tl.arange(0, DEPTH)
        left = x + tl.minimum(rows, row_count - 1).to(tl.int64)[:, None] * INPUTS + depth[None, :]
        right = down + (adapter * RANK + tl.minimum(ranks, RANK - 1)).to(tl.int64)[None, :] * INPUTS + depth[:, None]
        total = tl.zeros((ROWS, RANK_BLOCK), tl.float32)
        for tile in range(split, (INPUTS + DEPTH - 1) // DEPTH, tl.num_programs(2)):
            start = tile * DEPTH
            a = tl.load(left + start, start + depth[None, :] < INPUTS, 0.0)
            b = tl.load(right + start, start + depth[:, None] < INPUTS, 0.0)
            total = tl.dot(a, b, total, input_precision="ieee")
        offsets = (split * row_count + rows)[:, None] * RANK + ranks[None, :]
        tl.store(low + offsets, total, uses_adapter[:, None] & (ranks < RANK)[None, :])


@triton.jit(do_not_specialize=["row_count", "splits"])
def _lora_up(
    low: tl.tensor,
    up: tl.tensor,
    adapters: tl.tensor,
    y: tl.tensor,
    row_count: int,
    splits: int,
    OUTPUTS: tl.constexpr,
    RANK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column_tiles = (OUTPUTS + COLUMNS - 1) // COLUMNS
    rows = tl.program_id(0) // column_tiles * ROWS + tl.arange(0, ROWS)
    ids = tl.load(adapters + rows, rows < row_count, 0)
    last = tl.max(ids)
    if last > 0:
        first, adapted = tl.min(tl.where(ids > 0, ids, last)), (ids > 0)[:, None]
        columns = tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, RANK, RANK_BLOCK):
            ranks = start + tl.arange(0, RANK_BLOCK)
            summed = tl.zeros((ROWS, RANK_BLOCK), tl.float32)
            for split in range(splits):
                offsets = (split * row_count + rows)[:, None] * RANK + ranks[None, :]
                summed += tl.load(low + offsets, adapted & (ranks < RANK)[None, :], 0.0)
            for adapter in range(first, last + 1):
                up_rows = ((adapter - 1) * OUTPUTS + tl.minimum(columns, OUTPUTS - 1)).to(tl.int64)
                b = tl.load(up + up_rows * RANK + ranks[:, None], (ranks < RANK)[:, None], 0.0)
                a = tl.where((ids == adapter)[:, None], summed, 0.0).to(b.dtype)
                total = tl.dot(a, b, total, input_precision="ieee")
        out, inside = y + rows.to(tl.int64)[:, None] * OUTPUTS + columns, adapted & (columns < OUTPUTS)
        tl.store(out, tl.load(out, inside, 0.0).to(tl.float32) + total, inside)


def _tiling(dtype: torch.dtype) -> Tiling:
    if dtype == torch.float32:
        return Tiling(rows=32, columns=64, warps=8, stages=2)
    return Tiling(rows=64, columns=64, warps=4, stages=3)


def add_lora(y: Tensor, x: Tensor, lora: Lora, adapters: RowAdapters) -> None:
    rows, outputs = y.shape
    count, rank, inputs = lora.down.shape
    tiling = _tiling(x.dtype)
    splits = _SPLITS if rows <= _FEW_ROWS else 1
    row_tiles = triton.cdiv(rows, tiling.rows)
    rank_block = min(dot_block(rank), 64)
    low = x.new_empty(splits, rows, rank, dtype=torch.float32)
    _lora_down[(row_tiles, count * triton.cdiv(rank, rank_block), splits)](
        *(x, lora.down, adapters.ids, low, rows, inputs, rank, rank_block, tiling.rows, tiling.columns),
        **tiling.options,
    )
    _lora_up[(row_tiles * triton.cdiv(outputs, tiling.columns),)](
        *(low, lora.up, adapters.ids, y, rows, splits, outputs, rank, rank_block, tiling.rows, tiling.columns),
        **tiling.options,
    )

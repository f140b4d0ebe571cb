"""softmax(q kᵀ / √d + bias) v, where each query sees its whole sequence, and sequences are packed with no padding.

qkv: [rows, 3 * heads * head_dim], from the merged matmul. Result: [rows, heads * head_dim].
Rows outside every tile are left unwritten. Nothing is cached, so keys and values are read directly from `qkv` rather
than from the KV pool.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sidebranch_kernels.interface import HeadShape, PackedLayout
from sidebranch_kernels.triton_ops.attention import LOG2_E
from sidebranch_kernels.triton_ops.target import Tiling, attention_tilings, dot_block, tuned
from sidebranch_kernels.tuning import Key

# Programs launched beyond the minimum, since some query tiles are only partly full. If there are still more tiles than
# programs, each program loops over several.
_SPARE_PROGRAMS = 128
# The tilings that tuning tries, as (keys, warps, pipeline stages). All have the default's number of queries, so that a
# step's tiles do not depend on which GPU is current when the step is planned.
_TILINGS = ((32, 4, 2), (32, 4, 3), (64, 4, 2), (64, 4, 3), (128, 4, 2), (64, 8, 3))


@triton.jit
def _packed_attention(
    qkv: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    tile_count: tl.tensor,
    BIAS_REACH: tl.constexpr,
    REACH: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    head, width = tl.program_id(0) % HEADS, HEADS * HEAD_DIM
    token, dims = tl.arange(0, QUERIES), tl.arange(0, DIM_BLOCK)[None, :]
    for tile in range(tl.program_id(0) // HEADS, tl.load(tile_count), tl.num_programs(0) // HEADS):
        row, rows = tl.load(tiles + 4 * tile), tl.load(tiles + 4 * tile + 1)
        position, length = tl.load(tiles + 4 * tile + 2), tl.load(tiles + 4 * tile + 3)
        sequence = qkv + (row - position).to(tl.int64) * 3 * width + head * HEAD_DIM
        inside = (token < rows)[:, None] & (dims < HEAD_DIM)
        q = tl.load(sequence + (position + token)[:, None] * 3 * width + dims, inside, 0.0)

        total = tl.zeros((QUERIES, DIM_BLOCK), tl.float32)
        mass = tl.zeros((QUERIES,), tl.float32)
        peak = tl.full((QUERIES,), -1e30, tl.float32)
        start, stop = 0, length
        if REACH is not None:
            start, stop = tl.maximum(position - REACH, 0) // KEYS * KEYS, tl.minimum(position + rows + REACH, length)
        for first in range(start, stop, KEYS):
            keys = first + tl.arange(0, KEYS)
            entries = sequence + tl.minimum(keys, length - 1)[:, None] * 3 * width + dims
            k, v = tl.load(entries + width, dims < HEAD_DIM, 0.0), tl.load(entries + 2 * width, dims < HEAD_DIM, 0.0)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (LOG2_E * HEAD_DIM**-0.5)  # in base 2
            if bias is not None:
                distances = tl.minimum(tl.maximum(keys[None, :] - (position + token)[:, None], -BIAS_REACH), BIAS_REACH)
                scores += tl.load(bias + head * (2 * BIAS_REACH + 1) + BIAS_REACH + distances) * LOG2_E
            scores = tl.where(keys[None, :] < length, scores, float("-inf"))
            if REACH is not None:
                queries = position + tl.minimum(token, rows - 1)
                scores = tl.where(tl.abs(keys[None, :] - queries[:, None]) <= REACH, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            mass, peak = mass * decay + tl.sum(weights, 1), new_peak
            total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision="ieee")
        targets = out + (row + token).to(tl.int64)[:, None] * width + head * HEAD_DIM + dims
        tl.store(targets, total / mass[:, None], inside)


def _tiling(shape: HeadShape, dtype: torch.dtype) -> Tiling:
    return tuned(Key("packed_attention", shape, dtype), packed_tilings) or _default_tiling(shape, dtype)


def packed_tilings(shape: HeadShape, dtype: torch.dtype) -> list[Tiling]:
    default = _default_tiling(shape, dtype)
    return attention_tilings(default, [(default.rows, *sizes) for sizes in _TILINGS], 1, shape.head_dim)


def _default_tiling(shape: HeadShape, dtype: torch.dtype) -> Tiling:
    if dtype == torch.float32 or shape.head_dim > 128:
        return Tiling(rows=32, columns=32, warps=8, stages=1)
    return Tiling(rows=64, columns=32, warps=4, stages=3)


def packed_tile_rows(shape: HeadShape, dtype: torch.dtype) -> int:
    return _default_tiling(shape, dtype).rows


def packed_attention(
    qkv: Tensor, shape: HeadShape, layout: PackedLayout, bias: Tensor | None = None, reach: int | None = None
) -> Tensor:
    tiling = _tiling(shape, qkv.dtype)
    out = qkv.new_empty(len(qkv), shape.heads * shape.head_dim)
    programs = min(len(layout.tiles), triton.cdiv(len(qkv), tiling.rows) + _SPARE_PROGRAMS)
    _packed_attention[(programs * shape.heads,)](
        *(qkv, bias, out, layout.tiles, layout.tile_count),
        BIAS_REACH=0 if bias is None else bias.shape[1] // 2,
        REACH=reach,
        HEADS=shape.heads,
        HEAD_DIM=shape.head_dim,
        DIM_BLOCK=dot_block(shape.head_dim),
        QUERIES=tiling.rows,
        KEYS=tiling.columns,
        **tiling.options,
    )
    return out

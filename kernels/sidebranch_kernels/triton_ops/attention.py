"""softmax(q kᵀ / √d) v, where each query sees its ancestors in the token tree, cached ones included.

q, result: [rows, heads, head_dim]. Rows outside every tile are left unwritten.
One launch serves the whole tree. A program takes one tile of queries with all the heads of one GQA group, so they
share each KV tile, and keeps an online softmax. A query tile may hold several short branches of the tree. The program
reads the keys that they share once, and then each branch's own keys in turn.

Key tiles start at sequence positions that are multiples of the tile size, and are gathered through the sequence's list
of KV slots. So a fork costs nothing, and a query's order of summation does not depend on the other branches.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from sidebranch_kernels.interface import HeadShape, LayerKV, TreeLayout
from sidebranch_kernels.long_runs import SplitLayout, attend_to_long_runs, shortest_long_run
from sidebranch_kernels.triton_ops.tanh import tanh
from sidebranch_kernels.triton_ops.target import (
    Tiling,
    attention_tilings,
    chip,
    dot_block,
    has_large_shared_memory,
    tuned,
)
from sidebranch_kernels.tuning import Key

LOG2_E = tl.constexpr(math.log2(math.e))
# Programs launched beyond the minimum, since some query tiles are only partly full. If there are still more tiles than
# programs, each program loops over several.
_SPARE_PROGRAMS = 32
# The tilings that tuning tries, as (queries, keys, warps, pipeline stages).
_TILINGS = (
    *((64, 32, 4, 5), (64, 32, 8, 3), (64, 64, 4, 3), (64, 64, 4, 5), (64, 64, 8, 3)),
    *((128, 32, 8, 5), (128, 64, 8, 3), (128, 64, 8, 5), (128, 128, 8, 3)),
)
FLOAT32_TILINGS = ((16, 32, 4, 1), (32, 16, 4, 3), (32, 32, 4, 1), (32, 32, 8, 3), (64, 32, 8, 1))


@triton.jit
def attend(
    total: tl.tensor,
    mass: tl.tensor,
    peak: tl.tensor,
    q: tl.tensor,
    positions: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    path: tl.tensor,
    start: int,
    stop: int,
    scratch_slots: int,
    layer_offset: int,
    MASKED: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    KV_WIDTH: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Accumulates key positions [start, stop) into the online softmax, which is kept in base 2."""
    dims = tl.arange(0, DIM_BLOCK)[None, :]
    for first in range(start, stop, KEYS):
        key_positions = first + tl.arange(0, KEYS)
        # Past the end, repeat the last key: a slot that nothing wrote may hold NaN, which no mask would hide.
        slots = tl.load(path + (tl.minimum(key_positions, stop - 1) if MASKED else key_positions))
        pool_rows = slots + tl.where(slots >= scratch_slots, layer_offset, 0)
        offsets = pool_rows.to(tl.int64)[:, None] * KV_WIDTH + dims
        if DIM_BLOCK == HEAD_DIM:
            k, v = tl.load(keys + offsets), tl.load(values + offsets)
        else:
            k, v = tl.load(keys + offsets, dims < HEAD_DIM, 0.0), tl.load(values + offsets, dims < HEAD_DIM, 0.0)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee")  # [queries, KEYS]
        if SOFT_CAP is None:
            scale = LOG2_E * HEAD_DIM**-0.5
        else:
            scores = tanh(scores * (HEAD_DIM**-0.5 / SOFT_CAP))
            scale = LOG2_E * SOFT_CAP
        if MASKED:
            visible = key_positions[None, :] <= tl.minimum(positions, stop - 1)[:, None]
            if WINDOW is not None:
                visible &= key_positions[None, :] > positions[:, None] - WINDOW
            scores = tl.where(visible, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(v.dtype), v, total * decay[:, None], input_precision="ieee")
        peak = new_peak
    return total, mass, peak


@triton.jit(do_not_specialize=["scratch_slots", "layer_offset"])
def _tree_attention(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    runs: tl.tensor,
    tiles: tl.tensor,
    tile_count: tl.tensor,
    paths: tl.tensor,
    scratch_slots: int,
    layer_offset: int,
    WINDOW: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    kv_head = tl.program_id(0) % KV_HEADS
    keys += kv_head * HEAD_DIM
    values += kv_head * HEAD_DIM
    for tile in range(tl.program_id(0) // KV_HEADS, tl.load(tile_count), tl.num_programs(0) // KV_HEADS):
        first, stop = tl.load(tiles + 3 * tile), tl.load(tiles + 3 * tile + 1)
        edge = tl.load(tiles + 3 * tile + 2) // KEYS * KEYS  # All the tile's queries share the keys before `edge`.
        row, path = tl.load(runs + 4 * first), paths + tl.load(runs + 4 * first + 3)
        length = tl.load(runs + 4 * stop - 4) + tl.load(runs + 4 * stop - 3) - row

        token, head = tl.arange(0, QUERIES) // GROUP, tl.arange(0, QUERIES) % GROUP
        dims = tl.arange(0, DIM_BLOCK)[None, :]
        origin = (row.to(tl.int64) * KV_HEADS + kv_head) * GROUP * HEAD_DIM
        offsets = (token * KV_HEADS * GROUP + head)[:, None] * HEAD_DIM + dims
        inside = (token < length)[:, None] & (dims < HEAD_DIM)
        q = tl.load(queries + origin + offsets, inside, 0.0)

        total = tl.zeros((QUERIES, DIM_BLOCK), tl.float32)
        mass = tl.zeros((QUERIES,), tl.float32)
        peak = tl.full((QUERIES,), -1e30, tl.float32)  # Not -inf, since a window may hide a whole tile from a row.
        if sinks is not None:
            mass, peak = mass + 1, tl.load(sinks + kv_head * GROUP + head) * LOG2_E
        if WINDOW is None:
            total, mass, peak = attend(
                total, mass, peak, q, token, keys, values, path, 0, edge, scratch_slots, layer_offset,
                False, WINDOW, SOFT_CAP, KV_HEADS * HEAD_DIM, HEAD_DIM, DIM_BLOCK, KEYS,
            )  # fmt: skip
        for run in range(first, stop):
            skipped, count = tl.load(runs + 4 * run) - row, tl.load(runs + 4 * run + 1)
            position, path = tl.load(runs + 4 * run + 2), paths + tl.load(runs + 4 * run + 3)
            positions = tl.where((token >= skipped) & (token < skipped + count), position + token - skipped, -1)
            # With a window, each run reads all of its keys, from the first that any of its queries sees.
            start = edge if WINDOW is None else tl.maximum(position + 1 - WINDOW, 0) // KEYS * KEYS
            total, mass, peak = attend(
                total, mass, peak, q, positions, keys, values, path, start, position + count, scratch_slots,
                layer_offset, True, WINDOW, SOFT_CAP, KV_HEADS * HEAD_DIM, HEAD_DIM, DIM_BLOCK, KEYS,
            )  # fmt: skip
        tl.store(out + origin + offsets, total / tl.where(token < length, mass, 1.0)[:, None], inside)


def _tiling(shape: HeadShape, dtype: torch.dtype) -> Tiling:
    return tuned(Key("tree_attention", shape, dtype), tree_tilings) or _default_tiling(shape, dtype)


def tree_tilings(shape: HeadShape, dtype: torch.dtype) -> list[Tiling]:
    others = FLOAT32_TILINGS if dtype == torch.float32 else _TILINGS
    return attention_tilings(_default_tiling(shape, dtype), others, shape.group, shape.head_dim)


def wide_head_tiling(shape: HeadShape, dtype: torch.dtype) -> Tiling | None:
    """Returns a small tiling for heads of over 256, whose usual tiles exceed the registers and the shared memory."""
    if shape.head_dim <= 256:
        return None
    group = triton.next_power_of_2(shape.group)
    if dtype == torch.float32:
        return Tiling(max(16, group), columns=16, warps=8, stages=1)
    return Tiling(max(32, group), columns=32 if has_large_shared_memory() else 16, warps=8, stages=3)


def _default_tiling(shape: HeadShape, dtype: torch.dtype) -> Tiling:
    if tiling := wide_head_tiling(shape, dtype):
        return tiling
    rows = max(32 if dtype == torch.float32 else 64, triton.next_power_of_2(shape.group))
    if dtype == torch.float32:
        return Tiling(rows, columns=32, warps=8, stages=1)
    if chip() in (100, 103):  # On a B200, the tilings below spill registers.
        return Tiling(rows, 16, warps=8, stages=5) if shape.head_dim > 128 else Tiling(rows, 64, warps=8, stages=3)
    if shape.head_dim > 128:
        return Tiling(rows, columns=32, warps=8, stages=3)
    # With four warps, two programs fit on a multiprocessor, and one's softmax overlaps the other's matmuls.
    # Triton divides the pipeline stages between the loads of slot indices and the loads of keys, so prefetching two key
    # tiles takes five stages.
    return Tiling(rows, columns=64, warps=4, stages=3) if has_large_shared_memory() else Tiling(rows, 32, 4, stages=5)


def tile_rows(shape: HeadShape, dtype: torch.dtype) -> int:
    return _tiling(shape, dtype).rows // shape.group


def tree_attention(
    q: Tensor,
    kv: LayerKV,
    layout: TreeLayout,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    rows, heads, head_dim = q.shape
    shape = HeadShape(heads, kv.keys.shape[1], head_dim)
    is_plain = window is None and soft_cap is None and sinks is None
    if isinstance(layout, SplitLayout) and is_plain and shortest_long_run(shape, q.dtype):
        short_rows = tree_attention(q, kv, layout.short_runs) if layout.short_runs else None
        return attend_to_long_runs(q, kv, layout.long_runs, short_rows)
    tiling = _tiling(shape, q.dtype)
    programs = min(len(layout.tiles), triton.cdiv(rows, tiling.rows // shape.group) + _SPARE_PROGRAMS)
    out = torch.empty_like(q)
    _tree_attention[(programs * shape.kv_heads,)](
        *(q, kv.keys, kv.values, sinks, out, layout.runs, layout.tiles, layout.tile_count, layout.paths),
        *(kv.scratch_slots, kv.layer_offset),
        WINDOW=window,
        SOFT_CAP=soft_cap,
        KV_HEADS=shape.kv_heads,
        GROUP=shape.group,
        HEAD_DIM=head_dim,
        DIM_BLOCK=dot_block(head_dim),
        QUERIES=tiling.rows,
        KEYS=tiling.columns,
        **tiling.options,
    )
    return out

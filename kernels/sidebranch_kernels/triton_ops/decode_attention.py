"""Attention for one new token of each sequence, where sequences with a common prefix read its KV once.

q, result: [rows, heads, head_dim].
A program of the first kernel takes one segment of keys, with every row that sees it as one query block, and writes
each row's partial result and log-sum-exp. The second kernel merges each row's partial results. The caller splits long
ranges of keys into several segments, which keeps the GPU busy when the batch is small.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sidebranch_kernels.interface import DECODE_PARTS, DecodeLayout, HeadShape, LayerKV
from sidebranch_kernels.triton_ops.attention import FLOAT32_TILINGS, LOG2_E, attend, wide_head_tiling
from sidebranch_kernels.triton_ops.target import (
    Tiling,
    attention_tilings,
    dot_block,
    has_large_shared_memory,
    row_options,
    tuned,
)
from sidebranch_kernels.tuning import Key

_SEGMENT_KEYS = 256
# The most programs launched for each KV head. With more segments, each program loops over several.
_SEGMENTS_IN_FLIGHT = 512
# The tilings that tuning tries, as (queries, keys, warps, pipeline stages).
_TILINGS = ((16, 64, 4, 3), (32, 32, 4, 5), (32, 64, 4, 3), (64, 32, 4, 5), (64, 64, 4, 3), (64, 64, 8, 3))


@triton.jit(do_not_specialize=["scratch_slots", "layer_offset"])
def _attend_to_segments(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    partial: tl.tensor,
    log_mass: tl.tensor,
    segments: tl.tensor,
    segment_count: tl.tensor,
    row_positions: tl.tensor,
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
    PARTS: tl.constexpr,
) -> None:
    kv_head = tl.program_id(0) % KV_HEADS
    keys += kv_head * HEAD_DIM
    values += kv_head * HEAD_DIM
    for index in range(tl.program_id(0) // KV_HEADS, tl.load(segment_count), tl.num_programs(0) // KV_HEADS):
        segment = segments + 6 * index
        row, rows, start, stop = tl.load(segment), tl.load(segment + 1), tl.load(segment + 2), tl.load(segment + 3)
        path, part = paths + tl.load(segment + 4), tl.load(segment + 5)

        sibling, dims = tl.arange(0, QUERIES) // GROUP, tl.arange(0, DIM_BLOCK)[None, :]
        heads = ((row + sibling) * KV_HEADS + kv_head) * GROUP + tl.arange(0, QUERIES) % GROUP
        inside = (sibling < rows)[:, None] & (dims < HEAD_DIM)
        q = tl.load(queries + heads[:, None] * HEAD_DIM + dims, inside, 0.0)
        positions = tl.load(row_positions + row + tl.minimum(sibling, rows - 1))
        if WINDOW is not None:
            start = tl.maximum(start, tl.min(positions) + 1 - WINDOW)

        total = tl.zeros((QUERIES, DIM_BLOCK), tl.float32)
        mass = tl.zeros((QUERIES,), tl.float32)
        peak = tl.full((QUERIES,), -1e30, tl.float32)
        total, mass, peak = attend(
            total, mass, peak, q, positions, keys, values, path, start, stop, scratch_slots, layer_offset,
            True, WINDOW, SOFT_CAP, KV_HEADS * HEAD_DIM, HEAD_DIM, DIM_BLOCK, KEYS,
        )  # fmt: skip
        # A NaN mass counts as seen, so that the NaN propagates to the output.
        seen, entries = mass != 0, heads * PARTS + part
        mass = tl.where(seen, mass, 1.0)
        tl.store(partial + entries[:, None] * HEAD_DIM + dims, total / mass[:, None], inside)
        tl.store(log_mass + entries, tl.where(seen, peak + tl.log2(mass), float("-inf")), sibling < rows)


@triton.jit
def _merge_parts(
    partial: tl.tensor,
    log_mass: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    head, dims = tl.program_id(0), tl.arange(0, DIM_BLOCK)
    entries = head * PARTS + tl.arange(0, PARTS)
    logs = tl.load(log_mass + entries)
    peak, mass = tl.maximum(tl.max(logs), -1e30), 0.0
    if sinks is not None:
        sink = tl.load(sinks + head % HEADS) * LOG2_E
        peak = tl.maximum(peak, sink)
        mass = tl.exp2(sink - peak)
    weights = tl.exp2(logs - peak)
    written = (logs != float("-inf"))[:, None] & (dims < HEAD_DIM)[None, :]
    parts = tl.load(partial + entries[:, None] * HEAD_DIM + dims[None, :], written, 0.0)
    # Clamping the denominator makes a row with no partial results give 0 rather than NaN.
    merged = tl.sum(parts * weights[:, None], 0) / tl.maximum(tl.sum(weights) + mass, 1.0)
    tl.store(out + head * HEAD_DIM + dims, merged, dims < HEAD_DIM)


def _tiling(shape: HeadShape, dtype: torch.dtype) -> Tiling:
    return tuned(Key("decode_attention", shape, dtype), decode_tilings) or _default_tiling(shape, dtype)


def decode_tilings(shape: HeadShape, dtype: torch.dtype) -> list[Tiling]:
    others = FLOAT32_TILINGS if dtype == torch.float32 else _TILINGS
    return attention_tilings(_default_tiling(shape, dtype), others, shape.group, shape.head_dim)


def _default_tiling(shape: HeadShape, dtype: torch.dtype) -> Tiling:
    if tiling := wide_head_tiling(shape, dtype):
        return tiling
    group = triton.next_power_of_2(shape.group)
    if dtype == torch.float32:
        return Tiling(rows=max(16, group), columns=32, warps=8, stages=1)
    if shape.head_dim > 128:
        return Tiling(rows=max(64, group), columns=32, warps=8, stages=3)
    return Tiling(rows=max(64, group), columns=64 if has_large_shared_memory() else 32, warps=4, stages=3)


def segment_size(shape: HeadShape, dtype: torch.dtype) -> tuple[int, int]:
    return _tiling(shape, dtype).rows // shape.group, _SEGMENT_KEYS


def decode_attention(
    q: Tensor,
    kv: LayerKV,
    layout: DecodeLayout,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    rows, heads, head_dim = q.shape
    shape = HeadShape(heads, kv.keys.shape[1], head_dim)
    tiling = _tiling(shape, q.dtype)
    dim_block = dot_block(head_dim)
    # Every layer writes the same entries of `log_mass`, so the unwritten entries are set to -inf only once per step.
    if heads not in layout.derived:
        layout.derived[heads] = q.new_full((rows, heads, DECODE_PARTS), -torch.inf, dtype=torch.float32)
    log_mass = layout.derived[heads]
    partial = q.new_empty(rows, heads, DECODE_PARTS, head_dim, dtype=torch.float32)
    programs = min(len(layout.segments), rows * DECODE_PARTS, _SEGMENTS_IN_FLIGHT)
    _attend_to_segments[(programs * shape.kv_heads,)](
        *(q, kv.keys, kv.values, partial, log_mass, layout.segments, layout.segment_count, layout.positions),
        *(layout.paths, kv.scratch_slots, kv.layer_offset, window, soft_cap, shape.kv_heads, shape.group, head_dim),
        *(dim_block, tiling.rows, tiling.columns, DECODE_PARTS),
        **tiling.options,
    )
    out = torch.empty_like(q)
    options = row_options(DECODE_PARTS * head_dim)
    _merge_parts[(rows * heads,)](partial, log_mass, sinks, out, heads, head_dim, dim_block, DECODE_PARTS, **options)
    return out

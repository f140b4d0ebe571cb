"""Attention for one new token of each sequence. Sequences with a common prefix read its KV once.

Segments of keys with similar shapes are padded into one batched matmul. Each row's partial results are then merged,
weighted by their log-sum-exp.
"""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from sidebranch_kernels.interface import UNLIMITED, DecodeLayout, HeadShape, LayerKV

_SHORT = 128  # Padding segments up to this length costs less than another matmul.
_MASKED = -1e30  # Not -inf, since a window may hide a whole segment from a row.


@dataclass(frozen=True)
class _Batch:
    """The operands of one batched matmul, which has a matrix for each segment and KV head."""

    queries: Tensor  # [matrices * rows]; indexes q, viewed as [rows * kv_heads, group * head_dim]
    keys: Tensor  # [matrices * keys]; indexes the layer's KV cache, viewed as [slots * kv_heads, head_dim]
    parts: Tensor  # [matrices * rows]; indexes the partial results, [parts * rows * kv_heads]
    mask: Tensor  # [matrices, rows * group or 1, keys]


def segment_size(shape: HeadShape, dtype: torch.dtype) -> tuple[int, int]:
    return UNLIMITED, UNLIMITED


def decode_attention(
    q: Tensor,
    kv: LayerKV,
    layout: DecodeLayout,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    shape = HeadShape(q.shape[1], kv.keys.shape[1], q.shape[2])
    if (shape, window) not in layout.derived:
        layout.derived[shape, window] = _plan(layout, shape, window)
    part_count, batches = layout.derived[shape, window]
    queries = (q.float() * shape.head_dim**-0.5).view(-1, shape.group * shape.head_dim)
    keys, values = (pool[kv.layer_offset :].flatten(0, 1) for pool in (kv.keys, kv.values))
    partial = queries.new_zeros(part_count * len(queries), shape.group, shape.head_dim)
    log_mass = queries.new_full(partial.shape[:2], _MASKED)
    for batch in batches:
        k, v, batch_q = (
            table.index_select(0, index).view(len(batch.mask), -1, shape.head_dim).float()
            for table, index in ((keys, batch.keys), (values, batch.keys), (queries, batch.queries))
        )
        scores = torch.bmm(batch_q, k.mT)  # [matrices, rows * group, keys]
        if soft_cap is not None:
            scores = soft_cap * torch.tanh(scores / soft_cap)
        weights = scores.add_(batch.mask).softmax(-1)
        partial.index_copy_(0, batch.parts, torch.bmm(weights, v).view(-1, shape.group, shape.head_dim))
        log_mass.index_copy_(0, batch.parts, (scores.amax(-1) - weights.amax(-1).log_()).view(-1, shape.group))
    shares = log_mass.view(part_count, -1, 1).softmax(0)
    merged: Tensor = partial.view(part_count, -1, shape.head_dim).mul_(shares).sum(0)
    if sinks is not None:
        merged *= (log_mass.view(part_count, len(q), -1).logsumexp(0) - sinks).sigmoid().view(-1, 1)
    return merged.view_as(q).to(q.dtype)


def _plan(layout: DecodeLayout, shape: HeadShape, window: int | None) -> tuple[int, list[_Batch]]:
    positions = layout.positions.tolist()
    segments = layout.segments[: int(layout.segment_count)].tolist()
    alike: dict[tuple[int, int], list[tuple[int, ...]]] = defaultdict(list)
    for row, rows, start, stop, path, part in segments:
        if window is not None:
            start = max(start, min(positions[row : row + rows]) + 1 - window)
        if start < stop:
            alike[rows, (max(stop - start, _SHORT) - 1).bit_length()].append((row, start, stop, path, part))
    part_count = 1 + max((part for *_, part in segments), default=0)
    return part_count, [_batch(layout, shape, window, rows, members) for (rows, _), members in alike.items()]


def _batch(
    layout: DecodeLayout, shape: HeadShape, window: int | None, rows: int, segments: list[tuple[int, ...]]
) -> _Batch:
    device = layout.paths.device
    row, start, stop, path, part = torch.tensor(segments, device=device).T[:, :, None]  # each [segments, 1]
    segment_rows = row + torch.arange(rows, device=device)
    key_positions = start + torch.arange(int((stop - start).max()), device=device)
    visible = (key_positions < stop)[:, None]
    if window is not None:
        within = key_positions[:, None] > layout.positions[segment_rows][:, :, None] - window
        visible = (visible & within).repeat_interleave(shape.group, dim=1)

    def for_each_head(index: Tensor) -> Tensor:
        return (index.long()[:, None] * shape.kv_heads + torch.arange(shape.kv_heads, device=device)[:, None]).flatten()

    return _Batch(
        queries=for_each_head(segment_rows),
        # Padding repeats the last key: a slot that nothing wrote may hold NaN, which no mask would hide.
        keys=for_each_head(layout.paths[path + key_positions.minimum(stop - 1)]),
        parts=for_each_head(part * len(layout.positions) + segment_rows),
        mask=(~visible).float().mul_(_MASKED).repeat_interleave(shape.kv_heads, dim=0),
    )

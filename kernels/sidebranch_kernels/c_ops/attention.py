"""Python bindings for `attention.c`. Tree, decode and packed attention are each converted to a list of spans.

A span (row, rows, start, stop, path) says that rows [row, row + rows) may see positions [start, stop), and that
position p has its KV in slot paths[path + p].
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from sidebranch_kernels.c_ops.library import call, pool
from sidebranch_kernels.interface import UNLIMITED, DecodeLayout, HeadShape, LayerKV, PackedLayout, TreeLayout


@dataclass(frozen=True)
class _Spans:
    spans: Tensor  # [spans, 5], sorted by start position
    positions: Tensor  # [rows]
    paths: Tensor

    @property
    def arguments(self) -> tuple[Tensor, Tensor, int, Tensor]:
        return self.paths, self.spans, len(self.spans), self.positions


def tile_rows(shape: HeadShape, dtype: torch.dtype) -> int:
    return UNLIMITED


def tree_attention(
    q: Tensor,
    kv: LayerKV,
    layout: TreeLayout,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    if _Spans not in layout.derived:
        layout.derived[_Spans] = _spans_of_tree(layout, len(q))
    return _attend_to_pool(q, kv, layout.derived[_Spans], window, soft_cap, sinks)


def decode_attention(
    q: Tensor,
    kv: LayerKV,
    layout: DecodeLayout,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    if _Spans not in layout.derived:
        spans = layout.segments[: int(layout.segment_count), :5]
        layout.derived[_Spans] = _Spans(spans[spans[:, 2].argsort()], layout.positions, layout.paths)
    return _attend_to_pool(q, kv, layout.derived[_Spans], window, soft_cap, sinks)


def packed_attention(
    qkv: Tensor, shape: HeadShape, layout: PackedLayout, bias: Tensor | None = None, reach: int | None = None
) -> Tensor:
    if _Spans not in layout.derived:
        row, rows, position, length = layout.tiles[: int(layout.tile_count)].T
        positions = torch.zeros(len(qkv), dtype=torch.int32, device="cpu")
        for first, count, start in zip(row.tolist(), rows.tolist(), position.tolist(), strict=True):
            positions[first : first + count] = _arange(count) + start
        spans = torch.stack([row, rows, row * 0, length, row - position], 1)
        layout.derived[_Spans] = _Spans(spans, positions, _arange(len(qkv)))
    work: _Spans = layout.derived[_Spans]
    width = shape.heads * shape.head_dim
    out = qkv.new_empty(len(qkv), width)
    _, keys, values = qkv[0].split(width)
    table = keys, values, False, 0, 0  # The arguments of a KV pool, in float32 and with no scratch slots.
    tensors = qkv, 3 * width, *table, 3 * width, *work.arguments
    sizes = len(qkv), shape.heads, 1, shape.head_dim, *[UNLIMITED if reach is None else reach] * 2
    call("attend", out, *tensors, *sizes, 0.0, None, bias, 0 if bias is None else bias.shape[1] // 2)
    return out


def _attend_to_pool(
    q: Tensor, kv: LayerKV, work: _Spans, window: int | None, soft_cap: float | None, sinks: Tensor | None
) -> Tensor:
    out = torch.empty_like(q)
    rows, heads, head_dim = q.shape
    kv_heads = kv.keys.shape[1]
    sizes = rows, kv_heads, heads // kv_heads, head_dim, min(window or UNLIMITED, UNLIMITED) - 1, 0
    tensors = q, heads * head_dim, *pool(kv), kv_heads * head_dim, *work.arguments
    call("attend", out, *tensors, *sizes, float(soft_cap or 0), sinks, None, 0)
    return out


def _spans_of_tree(layout: TreeLayout, rows: int) -> _Spans:
    """Returns a span for each stretch of keys in the tree, with the query rows that attend to it.

    Rows are in depth-first order, so the rows that attend to one stretch are contiguous.
    """
    spans: list[tuple[int, int, int, int, int]] = []
    # The stretches of keys on the previous run's path, each as (first query row, start, stop, path offset).
    stack: list[tuple[int, int, int, int]] = []
    positions = _arange(rows)
    for row, length, position, path, shared in [*layout.walk(), (rows, 0, 0, 0, 0)]:
        while stack and stack[-1][2] > shared:
            first_row, first, stop, span_path = stack.pop()
            spans.append((first_row, row - first_row, max(first, shared), stop, span_path))
            if first < shared:
                stack.append((first_row, first, shared, span_path))
        if shared < position + length:
            stack.append((row, shared, position + length, path))
        positions[row : row + length] += position - row
    return _Spans(layout.paths.new_tensor(sorted(spans, key=lambda span: span[2])), positions, layout.paths)


def _arange(count: int) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device="cpu")

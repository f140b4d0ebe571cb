"""Causal attention over a token tree, computed as a few dense masked blocks.

Rows are in depth-first order, so neighbouring runs (unbranched stretches of rows) see mostly the same keys. Such runs
are merged into one block, over the union of their keys, whenever that is cheaper. Many tiny branches then share one
attention call.
"""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from sidebranch_kernels.interface import HeadShape, LayerKV, TreeLayout

_TILE_ROWS = 64
_BLOCK_ROWS = 256
# The estimated overheads of one attention call and of gathering one key, relative to scoring one query-key pair.
_CALL_COST = 3000
_KEY_COST = 12


@dataclass(frozen=True)
class _Block:
    rows: slice
    slots: Tensor  # [keys]
    mask: Tensor  # [rows, keys]: 0 or -inf


@dataclass
class _Group:
    """The runs that are being merged into one block."""

    first_row: int
    rows: int = 0
    keys: int = 0
    slots: list[Tensor] = field(default_factory=list)
    # For each run: its length, and the block's key column for each position on its path.
    runs: list[tuple[int, Tensor]] = field(default_factory=list)

    def gains_from(self, length: int, path_length: int, shared: int) -> bool:
        merged = _cost(self.rows + length, self.keys + path_length - shared)
        return self.rows + length <= _BLOCK_ROWS and merged <= _cost(self.rows, self.keys) + _cost(length, path_length)

    def add(self, length: int, path: Tensor, shared: int) -> None:
        columns = torch.arange(self.keys, self.keys + len(path) - shared, device="cpu")
        self.runs.append((length, torch.cat([self.runs[-1][1][:shared], columns]) if shared else columns))
        self.slots.append(path[shared:])
        self.rows += length
        self.keys += len(path) - shared

    def finish(self, window: int | None, like: Tensor) -> _Block:
        visible = torch.zeros(self.rows, self.keys, dtype=torch.bool, device="cpu")
        for rows, (length, columns) in zip(visible.split([n for n, _ in self.runs]), self.runs, strict=True):
            position = len(columns) - length
            band = rows.new_ones(length, len(columns)).tril_(position)
            rows[:, columns] = band if window is None else band.triu_(position - window + 1)
        slots = torch.cat(self.slots)
        if window is not None:
            seen = visible.any(0)
            slots = slots[seen]
            visible = visible[:, seen]
        mask = like.new_full(visible.shape, -torch.inf).masked_fill_(visible.to(like.device), 0)
        return _Block(slice(self.first_row, self.first_row + self.rows), slots.to(like.device), mask)


def tile_rows(shape: HeadShape, dtype: torch.dtype) -> int:
    return _TILE_ROWS


def tree_attention(
    q: Tensor,
    kv: LayerKV,
    layout: TreeLayout,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    if window not in layout.derived:
        layout.derived[window] = [group.finish(window, q) for group in _group_runs(layout)]
    out = torch.empty_like(q)
    for block in layout.derived[window]:
        rows = kv.rows(block.slots)
        keys, values = kv.keys.index_select(0, rows), kv.values.index_select(0, rows)
        by_head = (x.transpose(0, 1)[None] for x in (q[block.rows], keys, values))  # [1, heads, length, head_dim]
        out[block.rows] = _attend(*by_head, mask=block.mask, soft_cap=soft_cap, sinks=sinks)[0].transpose(0, 1)
    return out


def _attend(q: Tensor, k: Tensor, v: Tensor, *, mask: Tensor, soft_cap: float | None, sinks: Tensor | None) -> Tensor:
    if soft_cap is None and sinks is None:
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = q.float() @ k.mT * q.shape[-1] ** -0.5
    scores = (scores if soft_cap is None else soft_cap * torch.tanh(scores / soft_cap)) + mask
    attended = scores.softmax(-1) @ v
    return attended if sinks is None else attended * (scores.logsumexp(-1) - sinks[:, None]).sigmoid()[..., None]


def _group_runs(layout: TreeLayout) -> list[_Group]:
    paths = layout.paths.cpu()
    groups: list[_Group] = []
    for row, length, position, start, shared in layout.walk():
        path = paths[start : start + position + length]
        if not (groups and groups[-1].gains_from(length, len(path), shared)):
            groups.append(_Group(row))
            shared = 0
        groups[-1].add(length, path, shared)
    return groups


def _cost(rows: int, keys: int) -> int:
    return _CALL_COST + (rows + _KEY_COST) * keys

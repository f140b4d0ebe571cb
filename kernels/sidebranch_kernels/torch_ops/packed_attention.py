"""Bidirectional attention within each packed sequence. Adjacent sequences of equal length share a call."""

from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from sidebranch_kernels.interface import UNLIMITED, HeadShape, PackedLayout


def packed_tile_rows(shape: HeadShape, dtype: torch.dtype) -> int:
    return UNLIMITED


def packed_attention(
    qkv: Tensor, shape: HeadShape, layout: PackedLayout, bias: Tensor | None = None, reach: int | None = None
) -> Tensor:
    if (key := (reach, None if bias is None else bias.data_ptr())) not in layout.derived:
        tiles = sorted(layout.tiles[: int(layout.tile_count)].tolist())
        lengths = [length for _, _, position, length in tiles if position == 0]
        layout.derived["batches"] = [(len(list(run)), length) for length, run in groupby(lengths)]
        layout.derived[key] = _mask(bias, reach, max(lengths, default=0), qkv)
    out = qkv.new_empty(len(qkv), shape.heads * shape.head_dim)
    mask = layout.derived[key]
    start = 0
    for count, length in layout.derived["batches"]:
        rows = slice(start, start := start + count * length)
        q, k, v = qkv[rows].view(count, length, 3, shape.heads, -1).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, None if mask is None else mask[..., :length, :length])
        out[rows] = attended.transpose(1, 2).reshape(count * length, -1)
    return out


def _mask(bias: Tensor | None, reach: int | None, length: int, like: Tensor) -> Tensor | None:
    mask = None if bias is None else _spread(bias, length).to(like.dtype)
    if reach is None:
        return mask
    far = like.new_full((length, length), -torch.inf).triu_(reach + 1)
    return far + far.T if mask is None else far + far.T + mask


def _spread(bias: Tensor, length: int) -> Tensor:
    """Returns the bias for every query and key of a sequence, as [1, heads, length, length]."""
    positions = torch.arange(length, device=bias.device)
    reach = bias.shape[1] // 2
    return bias[None, :, (positions - positions[:, None]).clamp_(-reach, reach) + reach]

"""The work around the grouped matmuls of a mixture of experts: sorting tokens by expert, and summing their outputs.

A pair is one token with one of its top_k experts. `group_by_expert` copies each token's row to the places of its pairs,
in order of expert. `combine_experts` computes out[row] = Σ_j weights[row, j] * y[places[row, j]], in float32.

x: [rows, width]. choices, weights, places: [rows, top_k]. ends: [experts]. Grouped x, and y: [rows * top_k, width].
Neither reads a value back to the host, so a CUDA graph can capture both.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sidebranch_kernels.triton_ops.target import row_options

_PAIRS_BLOCK = 2048
_ROW_BLOCK = 1024


@triton.jit(do_not_specialize=["rows"])
def _place_pairs(
    choices: tl.tensor,
    places: tl.tensor,
    ends: tl.tensor,
    rows: int,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Runs a stable counting sort, with one program for each expert."""
    pairs = rows * TOP_K  # Triton vectorises the masked loads only if it knows a factor of their bound.
    expert, offsets = tl.program_id(0), tl.arange(0, BLOCK)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, pairs, BLOCK):
        earlier += (tl.load(choices + start + offsets, start + offsets < pairs, EXPERTS) < expert).to(tl.int32)
    end = tl.sum(earlier)
    for start in range(0, pairs, BLOCK):
        is_mine = tl.load(choices + start + offsets, start + offsets < pairs, EXPERTS) == expert
        tl.store(places + start + offsets, end + tl.cumsum(is_mine.to(tl.int32)) - 1, is_mine)
        end += tl.sum(is_mine.to(tl.int32))
    tl.store(ends + expert, end)


@triton.jit
def _copy_to_places(
    x: tl.tensor, places: tl.tensor, grouped: tl.tensor, WIDTH: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + row * WIDTH + columns, columns < WIDTH)
    for choice in tl.static_range(TOP_K):
        place = tl.load(places + row * TOP_K + choice).to(tl.int64)
        tl.store(grouped + place * WIDTH + columns, values, columns < tl.where(place < 0, 0, WIDTH))


@triton.jit
def _combine_experts(
    y: tl.tensor,
    places: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        place = tl.load(places + row * TOP_K + choice).to(tl.int64)
        values = tl.load(y + place * WIDTH + columns, columns < tl.where(place < 0, 0, WIDTH), 0.0)
        total += tl.load(weights + row * TOP_K + choice).to(tl.float32) * values.to(tl.float32)
    tl.store(out + row * WIDTH + columns, total, columns < WIDTH)


def group_by_expert(x: Tensor, choices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    rows, width = x.shape
    grouped = x.new_empty(choices.numel(), width)
    places = torch.full_like(choices, -1, dtype=torch.int32)
    ends = places.new_empty(experts)
    _place_pairs[(experts,)](
        choices, places, ends, rows, choices.shape[1], experts, _PAIRS_BLOCK, **row_options(_PAIRS_BLOCK)
    )
    _copy_to_places[(rows, triton.cdiv(width, _ROW_BLOCK))](
        x, places, grouped, width, choices.shape[1], _ROW_BLOCK, **row_options(_ROW_BLOCK)
    )
    return grouped, places, ends


def combine_experts(y: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    rows, top_k = places.shape
    width = y.shape[1]
    out = y.new_empty(rows, width)
    _combine_experts[(rows, triton.cdiv(width, _ROW_BLOCK))](
        y, places, weights, out, width, top_k, _ROW_BLOCK, **row_options(_ROW_BLOCK)
    )
    return out

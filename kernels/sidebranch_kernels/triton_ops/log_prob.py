"""log softmax(hidden · lm_headᵀ)[rows, targets], in float32.

hidden: [reads, width]. lm_head: [vocabulary, width]. rows, targets, result: [pairs].
The logits never leave registers: the first kernel reduces each vocabulary tile to its log-sum-exp, and the second
combines those and computes the target token's logit. One row of `hidden` may serve several targets.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sidebranch_kernels.triton_ops.tanh import tanh
from sidebranch_kernels.triton_ops.target import Tiling, has_large_shared_memory, row_options, tuned
from sidebranch_kernels.tuning import Key

_BAND = 8  # the number of row tiles that sweep the vocabulary together, so that both matmul operands stay in L2
# The tilings that tuning tries, as (rows, tokens of the vocabulary, warps, pipeline stages).
_TILINGS = ((128, 128, 4, 3), (128, 128, 8, 3), (128, 128, 8, 4), (128, 256, 8, 3), (128, 256, 8, 4), (256, 128, 8, 3))
_FLOAT32_TILINGS = ((64, 64, 4, 3), (64, 128, 8, 2), (128, 128, 8, 2))


@triton.jit
def _capped(logits: tl.tensor, SOFT_CAP: tl.constexpr) -> tl.tensor:
    if SOFT_CAP is not None:
        logits = SOFT_CAP * tanh(logits * (1 / SOFT_CAP))
    return logits


@triton.jit(do_not_specialize=["reads"])
def _tile_log_sum_exp(
    hidden: tl.tensor,
    lm_head: tl.tensor,
    partial: tl.tensor,
    reads: int,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
    SOFT_CAP: tl.constexpr,
) -> None:
    band, within = tl.program_id(0) // (BAND * TILES), tl.program_id(0) % (BAND * TILES)
    height = tl.minimum(tl.cdiv(reads, ROWS) - band * BAND, BAND)
    tile = within // height
    rows = (band * BAND + within % height) * ROWS + tl.arange(0, ROWS)
    token_ids = tile * COLUMNS + tl.arange(0, COLUMNS)
    depth = tl.arange(0, DEPTH)

    # Tiles at the edge repeat the last row or token, so that the loop's loads need no masks for them.
    left = hidden + tl.minimum(rows, reads - 1).to(tl.int64)[:, None] * WIDTH + depth[None, :]
    right = lm_head + tl.minimum(token_ids, VOCABULARY - 1).to(tl.int64)[None, :] * WIDTH + depth[:, None]
    logits = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, WIDTH, DEPTH):
        if WIDTH % DEPTH == 0:
            a, b = tl.load(left + start), tl.load(right + start)
        else:
            a = tl.load(left + start, depth[None, :] < WIDTH - start, 0.0)
            b = tl.load(right + start, depth[:, None] < WIDTH - start, 0.0)
        logits = tl.dot(a, b, logits, input_precision="ieee")

    logits = _capped(logits, SOFT_CAP)
    if VOCABULARY % COLUMNS != 0:
        logits = tl.where(token_ids[None, :] < VOCABULARY, logits, float("-inf"))
    peak = tl.max(logits, 1)
    total = peak + tl.log(tl.sum(tl.exp(logits - peak[:, None]), 1))
    tl.store(partial + rows.to(tl.int64) * TILES + tile, total, rows < reads)


@triton.jit
def _target_log_prob(
    hidden: tl.tensor,
    lm_head: tl.tensor,
    partial: tl.tensor,
    rows: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
    TILES: tl.constexpr,
    TILE_BLOCK: tl.constexpr,
    SOFT_CAP: tl.constexpr,
) -> None:
    pair = tl.program_id(0)
    row, target = tl.load(rows + pair).to(tl.int64), tl.load(targets + pair).to(tl.int64)
    columns, tiles = tl.arange(0, WIDTH_BLOCK), tl.arange(0, TILE_BLOCK)
    state = tl.load(hidden + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    head_row = tl.load(lm_head + target * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    totals = tl.load(partial + row * TILES + tiles, tiles < TILES, float("-inf"))
    peak = tl.max(totals)
    tl.store(out + pair, _capped(tl.sum(state * head_row), SOFT_CAP) - peak - tl.log(tl.sum(tl.exp(totals - peak))))


def _tiling(width: int, dtype: torch.dtype) -> Tiling:
    return tuned(Key("token_log_prob", width, dtype), log_prob_tilings) or _default_tiling(dtype)


def log_prob_tilings(width: int, dtype: torch.dtype) -> list[Tiling]:
    others = _FLOAT32_TILINGS if dtype == torch.float32 else _TILINGS
    return list(dict.fromkeys([_default_tiling(dtype), *(Tiling(*sizes) for sizes in others)]))


def _default_tiling(dtype: torch.dtype) -> Tiling:
    if dtype == torch.float32:
        return Tiling(rows=64, columns=64, warps=8, stages=2)
    if has_large_shared_memory():
        return Tiling(rows=128, columns=256, warps=8, stages=3)
    return Tiling(rows=128, columns=128, warps=8, stages=3)


def token_log_prob(
    hidden: Tensor, lm_head: Tensor, rows: Tensor, targets: Tensor, soft_cap: float | None = None
) -> Tensor:
    reads, width = hidden.shape
    vocabulary = len(lm_head)
    tiling = _tiling(width, hidden.dtype)
    tiles = triton.cdiv(vocabulary, tiling.columns)
    partial = hidden.new_empty(reads, tiles, dtype=torch.float32)
    _tile_log_sum_exp[(triton.cdiv(reads, tiling.rows) * tiles,)](
        *(hidden, lm_head, partial, reads, vocabulary, width, tiles),
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        DEPTH=128 // hidden.element_size(),
        BAND=_BAND,
        SOFT_CAP=soft_cap,
        **tiling.options,
    )
    out = partial.new_empty(len(rows))
    _target_log_prob[(len(rows),)](
        *(hidden, lm_head, partial, rows, targets, out),
        WIDTH=width,
        WIDTH_BLOCK=triton.next_power_of_2(width),
        TILES=tiles,
        TILE_BLOCK=triton.next_power_of_2(tiles),
        SOFT_CAP=soft_cap,
        **row_options(width),
    )
    return out

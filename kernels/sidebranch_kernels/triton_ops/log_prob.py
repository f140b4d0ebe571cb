"""log softmax(hidden · lm_headᵀ) at [rows, targets], and at each row's k likeliest tokens, in float32.

hidden: [reads, width]. lm_head: [vocabulary, width]. rows, targets: [pairs]. partial: [reads, parts].
With k = 0, the logits never leave registers: the first kernel reduces each vocabulary tile to its log-sum-exp, and the
second combines those parts and computes the target token's logit. One row of `hidden` may serve several targets.

For the top k, the first kernel writes the logits of one slab of the vocabulary at a time, and `top_k.py` reduces each
slab to a part and selects from it. Selecting in the matmul's own programs would leave the tensor cores idle meanwhile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sidebranch_kernels.triton_ops.tanh import tanh
from sidebranch_kernels.triton_ops.target import Tiling, has_large_shared_memory, row_options, tuned
from sidebranch_kernels.triton_ops.top_k import CAPACITY, SLAB, TopK, log_sum_exp, rank_list
from sidebranch_kernels.tuning import Key

_BAND = 8  # the number of row tiles that sweep the vocabulary together, so that both matmul operands stay in L2
# The tilings that tuning tries, as (rows, tokens of the vocabulary, warps, pipeline stages).
_TILINGS = ((128, 128, 4, 3), (128, 128, 8, 3), (128, 128, 8, 4), (128, 256, 8, 3), (128, 256, 8, 4), (256, 128, 8, 3))
_FLOAT32_TILINGS = ((64, 64, 4, 3), (64, 128, 8, 2), (128, 128, 8, 2))


@triton.jit
def _scaled(logits: tl.tensor, sharpness: float, SOFT_CAP: tl.constexpr) -> tl.tensor:
    if SOFT_CAP is not None:
        logits = SOFT_CAP * tanh(logits * (1 / SOFT_CAP))
    return logits * sharpness


@triton.jit(do_not_specialize=["reads", "first_tile", "tiles"])
def _tile_logits(
    hidden: tl.tensor,
    lm_head: tl.tensor,
    partial: tl.tensor,
    slab: tl.tensor,
    reads: int,
    first_tile: int,
    tiles: int,
    sharpness: float,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
    SLAB_COLUMNS: tl.constexpr,
    SOFT_CAP: tl.constexpr,
) -> None:
    if slab is None:  # One launch covers the vocabulary, and constants spare some registers.
        first_tile, tiles = 0, PARTS
    band, within = tl.program_id(0) // (BAND * tiles), tl.program_id(0) % (BAND * tiles)
    height = tl.minimum(tl.cdiv(reads, ROWS) - band * BAND, BAND)
    tile = first_tile + within // height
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

    logits = _scaled(logits, sharpness, SOFT_CAP)
    if slab is None:
        if VOCABULARY % COLUMNS != 0:
            logits = tl.where(token_ids[None, :] < VOCABULARY, logits, float("-inf"))
        tl.store(partial + rows.to(tl.int64) * PARTS + tile, log_sum_exp(logits, 1), rows < reads)
    else:
        columns = within // height * COLUMNS + tl.arange(0, COLUMNS)
        tl.store(slab + rows.to(tl.int64)[:, None] * SLAB_COLUMNS + columns[None, :], logits, (rows < reads)[:, None])


@triton.jit
def _row_total(partial: tl.tensor, row: tl.tensor, PARTS: tl.constexpr, PART_BLOCK: tl.constexpr) -> tl.tensor:
    parts = tl.arange(0, PART_BLOCK)
    return log_sum_exp(tl.load(partial + row * PARTS + parts, parts < PARTS, float("-inf")), 0)


@triton.jit
def _target_log_prob(
    hidden: tl.tensor,
    lm_head: tl.tensor,
    partial: tl.tensor,
    rows: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    sharpness: float,
    WIDTH: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
    PART_BLOCK: tl.constexpr,
    SOFT_CAP: tl.constexpr,
) -> None:
    pair = tl.program_id(0)
    row, target = tl.load(rows + pair).to(tl.int64), tl.load(targets + pair).to(tl.int64)
    columns = tl.arange(0, WIDTH_BLOCK)
    state = tl.load(hidden + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    head_row = tl.load(lm_head + target * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    logit = _scaled(tl.sum(state * head_row), sharpness, SOFT_CAP)
    tl.store(out + pair, logit - _row_total(partial, row, PARTS, PART_BLOCK))


@triton.jit(do_not_specialize=["k"])
def _write_top(
    lists: tl.tensor,
    lengths: tl.tensor,
    partial: tl.tensor,
    top_values: tl.tensor,
    top_ids: tl.tensor,
    k: int,
    CAPACITY: tl.constexpr,
    PARTS: tl.constexpr,
    PART_BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits, token_ids, ranks = rank_list(lists + row * CAPACITY, tl.load(lengths + row), CAPACITY)
    tl.store(top_values + row * k + ranks, logits - _row_total(partial, row, PARTS, PART_BLOCK), ranks < k)
    tl.store(top_ids + row * k + ranks, token_ids, ranks < k)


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
    return top_log_probs(hidden, lm_head, rows, targets, 0, soft_cap)[0]


def top_log_probs(
    hidden: Tensor,
    lm_head: Tensor,
    rows: Tensor,
    targets: Tensor,
    k: int,
    soft_cap: float | None = None,
    temperature: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    reads, width = hidden.shape
    vocabulary = len(lm_head)
    tiling = _tiling(width, hidden.dtype)
    tiles = triton.cdiv(vocabulary, tiling.columns)
    parts = triton.cdiv(vocabulary, SLAB) if k else tiles
    partial = hidden.new_empty(reads, parts, dtype=torch.float32)
    top = TopK(hidden, vocabulary, tiling.columns, k) if k else None
    slab_tiles = SLAB // tiling.columns if top else tiles
    for first_tile in range(0, tiles, slab_tiles):
        count = min(slab_tiles, tiles - first_tile)
        _tile_logits[(triton.cdiv(reads, tiling.rows) * count,)](
            *(hidden, lm_head, partial, top.slab if top else None, reads, first_tile, count, 1 / temperature),
            *(vocabulary, width, parts),
            ROWS=tiling.rows,
            COLUMNS=tiling.columns,
            DEPTH=128 // hidden.element_size(),
            BAND=_BAND,
            SLAB_COLUMNS=top.slab.shape[1] if top else 0,
            SOFT_CAP=soft_cap,
            **tiling.options,
        )
        if top:
            top.add(first_tile // slab_tiles, partial)
    part_sizes = {"PARTS": parts, "PART_BLOCK": triton.next_power_of_2(parts)}
    values = partial.new_empty(len(rows))
    _target_log_prob[(len(rows),)](
        *(hidden, lm_head, partial, rows, targets, values, 1 / temperature),
        WIDTH=width,
        WIDTH_BLOCK=triton.next_power_of_2(width),
        SOFT_CAP=soft_cap,
        **part_sizes,
        **row_options(width),
    )
    top_values, top_ids = partial.new_empty(reads, k), partial.new_empty(reads, k, dtype=torch.int32)
    if top:
        _write_top[(reads,)](
            top.lists, top.lengths, partial, top_values, top_ids, k, CAPACITY, **part_sizes, **row_options(4 * CAPACITY)
        )
    return values, top_values, top_ids

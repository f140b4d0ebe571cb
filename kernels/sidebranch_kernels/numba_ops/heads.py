"""The reward heads, and log softmax(hidden · lm_headᵀ) at chosen tokens and at the likeliest ones, all in float32.

    hidden   [reads, width]
    lm_head  [vocabulary, width], in float32 or bfloat16

These weights are not packed. So the two operands swap roles: the rows of `hidden` are packed, and each has a lane.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sidebranch_kernels.numba_ops import vectors as v
from sidebranch_kernels.numba_ops.blocks import BLOCK, TILE_ROWS, Product, divide_up, multiply
from sidebranch_kernels.numba_ops.functions import LOG2_E, capped, exp2
from sidebranch_kernels.numba_ops.launching import Kernel, Team, take_tasks
from sidebranch_kernels.numba_ops.matmul import linear, to_panels
from sidebranch_kernels.numba_ops.rowwise import add_rms_norm
from sidebranch_kernels.numba_ops.vectors import LANES, Pointer, inline, jit
from sidebranch_kernels.torch_ops.log_prob import best_of_keys, target_logits

_PART = 768  # the tokens of the vocabulary in one online softmax
_TOKENS = 48  # the tokens in one step of it
_BAND_BLOCKS = 4  # For the top k, a task has at most this many blocks of rows.
_MOST_STRIPS = 8  # For the top k, each strip of the vocabulary costs a heap for every row, and the time to fill it.
_NO_KEY = -(2**63)


class _Sweep(NamedTuple):
    """A task is a band of rows and a strip of whole parts of the vocabulary. No result depends on how they are cut."""

    tops: Pointer  # [parts, padded reads]: each part's highest logit
    masses: Pointer  # [parts, padded reads]: each part's sum of exponentials
    heaps: Pointer  # [reads, strips, k]: the highest keys, in the reference's form, with the lowest of them first
    panels: Pointer
    lm_head: Pointer
    buffers: Pointer  # [threads, _TOKENS, width]
    reads: int
    vocabulary: int
    width: int
    bands: int
    strips: int
    k: int
    cap: float
    sharpness: float


def head_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y = linear(weight.contiguous(), to_panels(x).view(-1, x.shape[1], 1)[: len(x)]).T.contiguous()
    return y if bias is None else y.add_(bias)


def reward_head(x: Tensor, residual: Tensor, rows: Tensor, norm: Tensor, eps: float, head: Tensor) -> Tensor:
    return head_linear(add_rms_norm(x[rows], residual[rows], norm, eps), head)


def mlp_head(
    x: Tensor,
    residual: Tensor,
    rows: Tensor,
    norm: Tensor,
    eps: float,
    dense: Tensor,
    bias: Tensor,
    out: Tensor,
    relu: bool = False,
) -> Tensor:
    inner = reward_head(x, residual, rows, norm, eps, dense).add_(bias)
    return head_linear(inner.relu_() if relu else inner.tanh_(), out)


@inline
def _key(bits: int, token: int) -> int:
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)) << 32 | 0xFFFFFFFF - token


@jit
def _offer(heap: Pointer, k: int, bits: Pointer, first: int, count: int) -> None:
    """Lets each of a row's logits, which lie BLOCK apart, replace the heap's lowest key if its own is higher."""
    for i in range(count):
        key = _key(bits[i * BLOCK], first + i)
        if key > heap[0]:
            place, child = 0, 1
            while child < k:
                child += heap[min(child + 1, k - 1)] < heap[child]
                if key < heap[child]:
                    break
                heap[place] = heap[child]
                place, child = child, 2 * child + 1
            heap[place] = key


@jit
def _take_in(s: _Sweep, logits: Pointer, strip: int, read: int, first: int, count: int) -> None:
    """Adds the logits of `count` tokens for a block of rows, [count, BLOCK], to the rows' softmax and heaps."""
    peaks = v.allocate(BLOCK)
    rows = min(BLOCK, s.reads - read)
    for lane in range(0, rows, LANES):
        at = first // _PART * divide_up(s.reads, BLOCK) * BLOCK + read + lane
        peak = v.zeros() - math.inf
        for i in range(lane, count * BLOCK, BLOCK):
            x = v.load(logits + i)
            x = (capped(x, s.cap) if s.cap else x) * s.sharpness
            v.store(logits + i, x)
            peak = v.maximum(x, peak)
        v.store(peaks + lane, peak)
        top = v.maximum(peak, v.load(s.tops + at))
        added = v.zeros()  # Summing in two stages keeps the rounding error small.
        for i in range(lane, count * BLOCK, BLOCK):
            added += exp2(LOG2_E * (v.load(logits + i) - top))
        v.store(s.masses + at, v.load(s.masses + at) * exp2(LOG2_E * (v.load(s.tops + at) - top)) + added)
        v.store(s.tops + at, top)
    for row in range(rows if s.k else 0):
        heap = s.heaps + ((read + row) * s.strips + strip) * s.k
        if _key(v.as_pairs(peaks)[row], first) > heap[0]:
            _offer(heap, s.k, v.as_pairs(logits) + row, first, count)


@Kernel
def _sum_parts(team: Team, s: _Sweep) -> None:
    width = s.width
    weights = s.buffers + team.thread * _TOKENS * width
    logits = v.allocate(_TOKENS * BLOCK)
    parts, blocks = divide_up(s.vocabulary, _PART), divide_up(s.reads, BLOCK)
    for task in take_tasks(team, s.strips * s.bands):
        strip, band = task // s.bands, task % s.bands
        first_read, end_read = blocks * band // s.bands * BLOCK, blocks * (band + 1) // s.bands * BLOCK
        end = min(parts * (strip + 1) // s.strips * _PART, s.vocabulary)
        for first in range(parts * strip // s.strips * _PART, end, _TOKENS):
            count = min(_TOKENS, end - first)
            ahead = v.as_bytes(s.lm_head + (first + count) * width)
            v.copy(weights, s.lm_head + first * width, count * width)
            for read in range(first_read, end_read, BLOCK):
                step = 0 if read > first_read else 2 * TILE_ROWS  # The first block prefetches the next tokens' weights.
                product = Product(logits, weights, s.panels + read * width, count, width, width, 1, False, ahead, step)
                multiply(product, s.reads - read)
                _take_in(s, logits, strip, read, first, count)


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
    threads = torch.get_num_threads()
    panels = to_panels(hidden)
    parts = divide_up(len(lm_head), _PART)
    bands = max(1, divide_up(len(panels), _BAND_BLOCKS)) if k else 1
    strips = min(parts, _MOST_STRIPS, divide_up(3 * threads, bands)) if k else parts
    tops = hidden.new_full((parts, len(panels) * BLOCK), -1e30)
    masses = torch.zeros_like(tops)
    heaps = hidden.new_full((reads, strips, k), _NO_KEY, dtype=torch.int64)
    tensors = tops, masses, heaps, panels, lm_head, hidden.new_empty(threads, _TOKENS, width)
    scaling = float(soft_cap or 0), 1 / float(temperature)
    _sum_parts(_Sweep(*tensors, reads, len(lm_head), width, bands, strips, int(k), *scaling))
    totals = tops.add_(masses.log_()).T[:reads].contiguous().logsumexp(1)
    top_logits, top_ids = best_of_keys(heaps.flatten(1), k)
    logits = target_logits(hidden, lm_head, rows, targets, soft_cap, temperature)
    return logits - totals[rows], top_logits.sub_(totals[:, None]), top_ids

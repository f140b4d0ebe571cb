"""One token for each row of logits, after a repetition penalty, a temperature and top-p.

logits: [rows, vocabulary]. keys, batch_indices, result: [rows].
seen: [batch size, vocabulary], or None with no penalty.
A draw is one pass over the row, with no sort and no softmax in memory: Gumbel-max picks a block of the vocabulary,
and then a token in it. Top-p uses rejection: while the tokens likelier than the drawn one hold at least top_p of the
probability, a new token is drawn from among them.
The Gumbel noise is a hash of the row's random key, so nothing else in the batch affects it.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from sidebranch_kernels.interface import SAMPLING_BLOCK, SamplingRule
from sidebranch_kernels.triton_ops.target import row_options

_BLOCKS = 32  # the number of vocabulary blocks that one loop iteration reads


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def _gumbel(key: tl.tensor, indices: tl.tensor) -> tl.tensor:
    bits = _mix(_mix(key) + indices.to(tl.uint32) * 0x9E3779B9) >> 9
    return -tl.log(-tl.log((bits.to(tl.float32) + 0.5) * 2.0**-23))


@triton.jit
def _penalised(
    logits: tl.tensor,
    seen: tl.tensor,
    batch_index: tl.tensor,
    token_ids: tl.tensor,
    penalty: float,
    VOCABULARY: tl.constexpr,
) -> tl.tensor:
    x = tl.load(logits + token_ids, token_ids < VOCABULARY, float("-inf")).to(tl.float32)
    if seen is not None:
        repeated = tl.load(seen + batch_index * VOCABULARY + token_ids, token_ids < VOCABULARY, 0) != 0
        x = tl.where(repeated, tl.where(x < 0, x * penalty, x / penalty), x)
    return x


@triton.jit
def _draw(
    logits: tl.tensor,
    seen: tl.tensor,
    batch_index: tl.tensor,
    key: tl.tensor,
    floor: tl.tensor,
    sharpness: float,
    penalty: float,
    GREEDY: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Draws a token whose logit is above `floor`. Returns it, its logit, and the log mass of all such tokens."""
    best, winners = tl.full((BLOCKS,), float("-inf"), tl.float32), tl.zeros((BLOCKS,), tl.int32)
    peak, mass = tl.full((BLOCKS,), -1e30, tl.float32), tl.zeros((BLOCKS,), tl.float32)
    # Counts the logits that are NaN or +inf. The count is a float, since LLVM would spill an integer to the stack.
    faults = tl.zeros((BLOCKS,), tl.float32)
    for first in range(0, (VOCABULARY + BLOCK - 1) // BLOCK, BLOCKS):
        blocks = first + tl.arange(0, BLOCKS)
        x = _penalised(
            logits, seen, batch_index, blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :], penalty, VOCABULARY
        )
        faults += tl.sum(tl.where(x < float("inf"), 0.0, 1.0), 1)
        x = tl.where(x > floor, x * sharpness, float("-inf"))
        score = tl.max(x, 1)
        if not GREEDY:
            block_peak = tl.maximum(score, -1e30)
            block_mass = tl.sum(tl.exp(x - block_peak[:, None]), 1)
            score += tl.log(tl.maximum(block_mass, 1.0)) + _gumbel(key, blocks)
            new_peak = tl.maximum(peak, block_peak)
            mass = mass * tl.exp(peak - new_peak) + block_mass * tl.exp(block_peak - new_peak)
            peak = new_peak
        winners = tl.where(score > best, blocks, winners)
        best = tl.maximum(score, best)

    top = tl.max(best)
    token_ids = tl.min(tl.where(best == top, winners, VOCABULARY)) * BLOCK + tl.arange(0, BLOCK)
    block_logits = _penalised(logits, seen, batch_index, token_ids, penalty, VOCABULARY)
    scores = tl.where(block_logits > floor, block_logits * sharpness, float("-inf"))
    if not GREEDY:
        scores += _gumbel(key + 1, token_ids)
    token = tl.min(tl.where(scores == tl.max(scores), token_ids, VOCABULARY))
    logit = tl.max(tl.where(token_ids == token, block_logits, float("-inf")))
    log_mass = tl.max(peak) + tl.log(tl.maximum(tl.sum(mass * tl.exp(peak - tl.max(peak))), 1.0))
    return tl.where((tl.sum(faults) == 0) & (top > float("-inf")), token, -1), logit, log_mass


@triton.jit
def _sample(
    logits: tl.tensor,
    keys: tl.tensor,
    seen: tl.tensor,
    batch_indices: tl.tensor,
    out: tl.tensor,
    sharpness: float,
    log_top_p: float,
    penalty: float,
    GREEDY: tl.constexpr,
    TOP_P: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    logits += row.to(tl.int64) * VOCABULARY
    batch_index, key = tl.load(batch_indices + row).to(tl.int64), tl.load(keys + row).to(tl.uint32, bitcast=True)
    lowest = tl.full((), float("-inf"), tl.float32)
    token, floor, total = _draw(
        logits, seen, batch_index, key, lowest, sharpness, penalty, GREEDY, VOCABULARY, BLOCK, BLOCKS
    )
    if TOP_P:
        rejected = token >= 0
        while rejected:
            key += 2
            likelier, floor, above = _draw(
                logits, seen, batch_index, key, floor, sharpness, penalty, GREEDY, VOCABULARY, BLOCK, BLOCKS
            )
            rejected = (likelier >= 0) & (above - total >= log_top_p)
            token = tl.where(rejected, likelier, token)
    tl.store(out + row, token)


def sample(logits: Tensor, rule: SamplingRule, keys: Tensor, seen: Tensor | None, batch_indices: Tensor) -> Tensor:
    rows, vocabulary = logits.shape
    out = keys.new_empty(rows)
    _sample[(rows,)](
        *(logits, keys, seen, batch_indices, out, 1 / (rule.temperature or 1), math.log(rule.top_p)),
        float(rule.repetition_penalty),
        GREEDY=not rule.temperature,
        TOP_P=bool(rule.temperature) and rule.top_p < 1,
        VOCABULARY=vocabulary,
        BLOCK=SAMPLING_BLOCK,
        BLOCKS=min(_BLOCKS, triton.next_power_of_2(triton.cdiv(vocabulary, SAMPLING_BLOCK))),
        **row_options(min(vocabulary, _BLOCKS * SAMPLING_BLOCK)),
        maxnreg=128,  # Without this, ptxas spills registers to reach an occupancy that a step has too few rows to use.
    )
    return out

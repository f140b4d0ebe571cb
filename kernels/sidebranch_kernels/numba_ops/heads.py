"""The reward heads, and log softmax(hidden · lm_headᵀ)[rows, targets]. All of them compute in float32.

    hidden   [reads, width]
    lm_head  [vocabulary, width], in float32 or bfloat16

These weights are not packed. So the two operands swap roles: the rows of `hidden` are packed, and each has a lane.
"""

import torch
from torch import Tensor

from sidebranch_kernels.numba_ops import vectors as v
from sidebranch_kernels.numba_ops.blocks import BLOCK, TILE_ROWS, Product, divide_up, multiply
from sidebranch_kernels.numba_ops.functions import LOG2_E, capped, exp2
from sidebranch_kernels.numba_ops.launching import Kernel, Team, take_tasks
from sidebranch_kernels.numba_ops.matmul import linear, to_panels
from sidebranch_kernels.numba_ops.rowwise import add_rms_norm
from sidebranch_kernels.numba_ops.vectors import LANES, Pointer

_PART = 768  # the tokens of the vocabulary in one task
_TOKENS = 48  # the tokens in one step of a task's online softmax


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


@Kernel
def _sum_parts(team: Team, tensors: tuple[Pointer, ...], reads: int, vocabulary: int, width: int, cap: float) -> None:
    """Updates each part's highest logit and its sum of exponentials. `tops` and `masses` are [parts, padded reads]."""
    tops, masses, panels, lm_head, buffers = tensors
    weights = buffers + team.thread * _TOKENS * width
    logits = v.allocate(_TOKENS * BLOCK)
    for part in take_tasks(team, divide_up(vocabulary, _PART)):
        for first in range(part * _PART, min((part + 1) * _PART, vocabulary), _TOKENS):
            count = min(_TOKENS, vocabulary - first)
            ahead = v.as_bytes(lm_head + (first + count) * width)
            v.copy(weights, lm_head + first * width, count * width)
            for read in range(0, reads, BLOCK):
                step = 0 if read else 2 * TILE_ROWS  # The first block prefetches the next tokens' weights.
                product = Product(logits, weights, panels + read * width, count, width, width, 1, False, ahead, step)
                multiply(product, reads - read)
                for lane in range(0, min(BLOCK, reads - read), LANES):
                    at = part * divide_up(reads, BLOCK) * BLOCK + read + lane
                    top = v.load(tops + at)
                    for i in range(lane, count * BLOCK, BLOCK):
                        if cap:
                            v.store(logits + i, capped(v.load(logits + i), cap))
                        top = v.maximum(v.load(logits + i), top)
                    added = v.zeros()  # Summing in two stages keeps the rounding error small.
                    for i in range(lane, count * BLOCK, BLOCK):
                        added += exp2(LOG2_E * (v.load(logits + i) - top))
                    v.store(masses + at, v.load(masses + at) * exp2(LOG2_E * (v.load(tops + at) - top)) + added)
                    v.store(tops + at, top)


def token_log_prob(
    hidden: Tensor, lm_head: Tensor, rows: Tensor, targets: Tensor, soft_cap: float | None = None
) -> Tensor:
    vocabulary, width = lm_head.shape
    cap = float(soft_cap or 0)
    panels = to_panels(hidden)
    tops = hidden.new_full((divide_up(vocabulary, _PART), len(panels) * BLOCK), -1e30)
    masses = torch.zeros_like(tops)
    buffers = hidden.new_empty(torch.get_num_threads(), _TOKENS, width)
    _sum_parts((tops, masses, panels, lm_head, buffers), len(hidden), vocabulary, width, cap)
    totals = (tops + masses.log()).T[rows].contiguous().logsumexp(1)
    logits = (hidden[rows] * lm_head[targets]).sum(1)
    return (cap * (logits / cap).tanh() if cap else logits) - totals

"""Python bindings for `heads.c`: the reward heads and log-probabilities."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sidebranch_kernels.c_ops.library import address, call, load
from sidebranch_kernels.c_ops.rowwise import add_rms_norm

_PART = 768  # the vocabulary entries in one OpenMP task


def head_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y = x.new_empty(len(x), len(weight))
    call("head_linear", y, x.contiguous(), weight.contiguous(), len(x), *weight.shape)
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


def token_log_prob(
    hidden: Tensor, lm_head: Tensor, rows: Tensor, targets: Tensor, soft_cap: float | None = None
) -> Tensor:
    vocabulary, width = lm_head.shape
    block = load().panel_width()
    cap = float(soft_cap or 0)
    hidden = hidden.contiguous()
    table = address(lm_head)
    is_narrow = lm_head.dtype == torch.bfloat16
    lanes = F.pad(hidden, (0, 0, 0, -len(hidden) % block)).view(-1, block, width).mT.contiguous()
    totals = hidden.new_empty(-(-vocabulary // _PART), len(lanes) * block)
    out = hidden.new_empty(len(rows))
    buffers = hidden.new_empty(torch.get_num_threads(), load().buffer_rows(), width)
    call("log_sum_exp", totals, lanes, table, buffers, is_narrow, len(hidden), width, vocabulary, _PART, cap)
    call("target_log_prob", out, hidden, table, is_narrow, totals, rows, targets, len(rows), width, *totals.shape, cap)
    return out

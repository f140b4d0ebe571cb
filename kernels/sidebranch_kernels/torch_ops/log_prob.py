"""log softmax(hidden · lm_headᵀ) at chosen tokens and at the likeliest ones, in float32, one tile at a time."""

import torch
from torch import Tensor

from sidebranch_kernels.torch_ops.matmul import linear

VOCABULARY_TILE = 2048
ROW_TILE = 1024
_KEY_TILE = 512  # Keys take several times the memory of their logits, so fewer are made at once.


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
    blocks = [_sweep(block.float(), lm_head, k, soft_cap, temperature) for block in hidden.split(ROW_TILE)]
    totals, top_logits, top_ids = map(torch.cat, zip(*blocks, strict=True))
    logits = target_logits(hidden, lm_head, rows, targets, soft_cap, temperature)
    return logits - totals[rows], top_logits.sub_(totals[:, None]), top_ids


def target_logits(
    hidden: Tensor, lm_head: Tensor, rows: Tensor, targets: Tensor, soft_cap: float | None, temperature: float
) -> Tensor:
    """Returns the logit of each pair of a row and a target, after the soft cap and the temperature."""
    blocks = zip(rows.split(ROW_TILE), targets.split(ROW_TILE), strict=True)
    logits = [hidden[some_rows].float().mul_(lm_head[some_targets]).sum(1) for some_rows, some_targets in blocks]
    return _scale(torch.cat(logits), soft_cap, temperature)


def best_of_keys(keys: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Returns the logits and the tokens in each row's k highest keys, best first. `_to_keys` gives their form."""
    best = keys.topk(k).values
    return _ordered((best >> 32).int()).view(torch.float32), ~best.int()


def _sweep(
    hidden: Tensor, lm_head: Tensor, k: int, soft_cap: float | None, temperature: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each row's log-sum-exp, [rows], and its k highest logits and their tokens, both [rows, k]."""
    firsts = range(0, len(lm_head), VOCABULARY_TILE)
    # A small tensor kept from each tile would split the freed memory, and malloc would take more for every tile.
    totals = hidden.new_empty(len(hidden), len(firsts))
    best = hidden.new_empty(len(hidden), 0, dtype=torch.int64)
    for tile, first in enumerate(firsts):
        logits = _scale(linear(hidden, lm_head[first : first + VOCABULARY_TILE].float()), soft_cap, temperature)
        totals[:, tile] = _log_sum_exp(logits)
        for start in range(0, logits.shape[1] if k else 0, _KEY_TILE):
            best = torch.cat([best, _to_keys(logits[:, start : start + _KEY_TILE], first + start)], 1)
            best = best.topk(min(k, best.shape[1]), sorted=False).values
    return totals.logsumexp(1), *best_of_keys(best, k)


def _scale(logits: Tensor, soft_cap: float | None, temperature: float) -> Tensor:
    if soft_cap is not None:
        logits.div_(soft_cap).tanh_().mul_(soft_cap)
    return logits if temperature == 1 else logits.div_(temperature)


def _to_keys(logits: Tensor, first: int) -> Tensor:
    """Packs each logit above its inverted token id, since `topk` breaks ties in no fixed order."""
    token_ids = torch.arange(first, first + logits.shape[1], device=logits.device)
    # Adding zero turns -0.0 into 0.0, which it equals.
    return _ordered(logits.add_(0.0).view(torch.int32)).long().bitwise_left_shift_(32).add_(~token_ids & 0xFFFFFFFF)


def _ordered(bits: Tensor) -> Tensor:
    """Maps the bits of floats to integers in the same order, and back."""
    return (bits >> 31).bitwise_and_(0x7FFFFFFF).bitwise_xor_(bits)


def _log_sum_exp(logits: Tensor) -> Tensor:
    """Returns each row's log-sum-exp through log_softmax, which is one fused pass on a CPU where logsumexp is four."""
    return logits.amax(1) - logits.log_softmax(1).amax(1)

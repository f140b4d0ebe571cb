"""Samples one token for each row of logits, after a repetition penalty, a temperature and top-p.

The Gumbel-max trick picks a block of the vocabulary and then a token in that block, so a row needs only a few hundred
random numbers. Unlike a search of the cumulative sum, its choice hardly ever depends on a rounding error.

Top-p uses rejection: if the tokens likelier than the drawn one hold at least top_p of the probability, the drawn token
is outside the nucleus, and a new one is drawn from those likelier tokens.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sidebranch_kernels.interface import SAMPLING_BLOCK, SamplingRule

_WORD = 0xFFFFFFFF


def sample(logits: Tensor, rule: SamplingRule, keys: Tensor, seen: Tensor | None, batch_indices: Tensor) -> Tensor:
    logits = penalise(logits, rule, seen, batch_indices)
    if rule.temperature:
        peaks = logits.amax(1)  # On a CPU, amax is far faster than argmax.
        tokens = _sample_nucleus(F.pad(logits, (0, -logits.shape[1] % SAMPLING_BLOCK), value=-torch.inf), rule, keys)
    else:
        peaks, tokens = logits.max(1)
    return torch.where(peaks.isfinite(), tokens, -1).int()


def penalise(logits: Tensor, rule: SamplingRule, seen: Tensor | None, batch_indices: Tensor) -> Tensor:
    """Returns the logits in float32, after the repetition penalty."""
    logits = logits.float()
    if seen is None:
        return logits
    repeated = seen.index_select(0, batch_indices).nonzero(as_tuple=True)
    values = logits[repeated]
    penalty = rule.repetition_penalty
    return logits.index_put(repeated, torch.where(values < 0, values * penalty, values / penalty))


def _sample_nucleus(logits: Tensor, rule: SamplingRule, keys: Tensor) -> Tensor:
    sharpness = 1 / rule.temperature
    keys = keys.long()
    tokens, total = _draw(logits * sharpness, keys)
    # The rows whose drawn token top-p may still reject.
    rows = torch.arange(len(logits) if rule.top_p < 1 else 0, device=logits.device)
    while len(rows):
        keys = keys + 2
        candidates = logits[rows]
        candidates.masked_fill_(candidates <= candidates.gather(1, tokens[rows, None]), -torch.inf)
        likelier, above = _draw(candidates.mul_(sharpness), keys[rows])
        rejected = above - total[rows] >= math.log(rule.top_p)
        rows = rows[rejected]
        tokens[rows] = likelier[rejected]
    return tokens


def _draw(logits: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a token drawn from each row's softmax, and the row's log-sum-exp."""
    blocks = logits.view(len(logits), -1, SAMPLING_BLOCK)
    device = logits.device
    log_mass = blocks.logsumexp(2)
    block = (log_mass + _gumbel(keys, torch.arange(blocks.shape[1], device=device))).argmax(1)
    token_ids = block[:, None] * SAMPLING_BLOCK + torch.arange(SAMPLING_BLOCK, device=device)
    within = (logits.gather(1, token_ids) + _gumbel(keys + 1, token_ids)).argmax(1)
    return block * SAMPLING_BLOCK + within, log_mass.logsumexp(1)


def _gumbel(keys: Tensor, indices: Tensor) -> Tensor:
    bits: Tensor = mix(mix(keys)[:, None] + indices * 0x9E3779B9) >> 9
    return -(-((bits.float() + 0.5) * 2.0**-23).log()).log()


def mix(x: Any) -> Any:
    """Applies Chris Wellons's lowbias32 hash to 32-bit words held in 64 bits, in a tensor or a scalar."""
    x = x & _WORD
    x = (x ^ (x >> 16)) * 0x7FEB352D & _WORD
    x = (x ^ (x >> 15)) * 0x846CA68B & _WORD
    return x ^ (x >> 16)

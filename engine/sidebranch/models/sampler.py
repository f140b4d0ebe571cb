"""Samples tokens and keeps them on the device, so that the next decode step can launch without a host sync."""

import torch
from torch import Tensor

from sidebranch.models.model import Model
from sidebranch.planning.decode_step import ON_DEVICE
from sidebranch.planning.request import Stopping
from sidebranch_kernels import SamplingRule


class Sampler:
    """Draws tokens for a batch of sequences. A sequence keeps one batch index for as long as it decodes."""

    def __init__(self, decoder: Model, rule: SamplingRule, stopping: Stopping, batch_size: int) -> None:
        self._ops = decoder.ops
        self._rule = rule
        device = decoder.device
        vocabulary = decoder.vocabulary
        self._last_tokens = torch.zeros(batch_size, dtype=torch.int32, device=device)
        penalises = rule.repetition_penalty != 1
        self._seen = torch.zeros(batch_size, vocabulary, dtype=torch.uint8, device=device) if penalises else None
        withheld = sorted(stopping.stop_tokens) if stopping.min_new_tokens else []
        self._withheld = torch.tensor(withheld, dtype=torch.int64, device=device)

    def admit(self, batch_indices: Tensor, seen_by: Tensor, tokens: Tensor) -> None:
        """Resets the repetition penalty at `batch_indices`, and marks each tokens[i] as seen by sequence seen_by[i]."""
        if self._seen is not None:
            self._seen.index_fill_(0, batch_indices.long(), 0)
        self._mark_seen(seen_by, tokens)

    def feed(self, tokens: Tensor, batch_indices: Tensor) -> Tensor:
        """Returns the input tokens, [rows], with each ON_DEVICE replaced by its sequence's last sampled token."""
        # A failed sample is -1. Clamp it, so that it cannot index the embeddings before the host sees the failure.
        is_on_device = tokens == ON_DEVICE
        tokens = torch.where(is_on_device, self._last_tokens.index_select(0, batch_indices).clamp(min=0), tokens)
        self._mark_seen(batch_indices, tokens)
        return tokens

    def sample(self, logits: Tensor, batch_indices: Tensor, keys: Tensor, may_stop: Tensor) -> Tensor:
        """Draws a token from each row of `logits`, [rows, vocabulary]. Stop tokens are masked where `may_stop` is 0."""
        if len(self._withheld):
            stops = logits.index_select(1, self._withheld).masked_fill_(may_stop[:, None] == 0, -torch.inf)
            logits.index_copy_(1, self._withheld, stops)
        tokens = self._ops.sample(logits, self._rule, keys, self._seen, batch_indices)
        self._last_tokens.index_copy_(0, batch_indices.long(), tokens)
        return tokens

    def _mark_seen(self, batch_indices: Tensor, tokens: Tensor) -> None:
        if self._seen is not None:
            self._seen.view(-1).index_fill_(0, batch_indices.long() * self._seen.shape[1] + tokens, 1)

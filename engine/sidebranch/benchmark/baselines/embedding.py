"""The semantic reward's cosines on plain transformers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModel

from sidebranch.benchmark.baselines.scoring import (
    Scores,
    Strategies,
    load_model,
)
from sidebranch.benchmark.workloads import Workload
from sidebranch.checkpoints.embedder import Embedder, read_embedder
from sidebranch.rewards.results import Explanation
from sidebranch.rewards.setup import Setup
from sidebranch.runtime.paths import is_native_encoder


@dataclass(frozen=True)
class TextEmbedder:
    model: Any
    tokenizer: Any
    pooling: str  # mean, cls or lasttoken
    max_length: int

    def cosines(self, texts: Sequence[Any], references: Sequence[Any], batch_size: int = 1) -> Scores:
        """Returns each text's cosine with its reference. Each distinct text is embedded once, in sorted batches."""
        distinct = sorted({*texts, *references}, key=len)
        embeddings: dict[str, Tensor] = {}
        for first in range(0, len(distinct), batch_size):
            batch = distinct[first : first + batch_size]
            embeddings |= zip(batch, self.embed(batch), strict=True)
        left, right = (torch.stack([embeddings[text] for text in side]) for side in (texts, references))
        return np.array((left * right).sum(1).tolist())

    @torch.inference_mode()
    def embed(self, texts: Sequence[str]) -> Tensor:
        """Returns unit embeddings in float32, [texts, hidden]."""
        inputs = self.tokenizer(
            texts, truncation=True, max_length=self.max_length, return_tensors="pt", padding=True, padding_side="right"
        ).to(self.model.device)
        hidden = self.model(**inputs).last_hidden_state.float()
        mask = inputs["attention_mask"]
        if self.pooling == "mean":
            return F.normalize((hidden * mask[..., None]).sum(1))
        return F.normalize(hidden[range(len(texts)), mask.sum(1) - 1 if self.pooling == "lasttoken" else 0])


def embedder_settings(setup: Setup) -> Embedder:
    return read_embedder(setup.checkpoint, not is_native_encoder(setup.checkpoint))


class EmbeddingBaseline:
    def __init__(self, setup: Setup, device: torch.device, dtype: torch.dtype) -> None:
        settings = embedder_settings(setup)
        model = load_model(AutoModel, setup.checkpoint, device, dtype)
        max_length = min(settings.max_length, setup.options.max_length or model.config.max_position_embeddings)
        self._embedder = TextEmbedder(model, setup.checkpoint.tokenizer, settings.pooling, max_length)
        self._batch_sizes = (32, 128) if device.type == "cuda" else (4, 16)

    def score(self, job: Workload, explained: Sequence[Explanation], batch_size: int = 1) -> Scores:
        [references] = job.columns.values()
        return self._embedder.cosines(job.responses, references, batch_size)

    def strategies(self, job: Workload, explained: Sequence[Explanation]) -> Strategies:
        return {f"sorted batches of {size}": partial(self.score, job, explained, size) for size in self._batch_sizes}

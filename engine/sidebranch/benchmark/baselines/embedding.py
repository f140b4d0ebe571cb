"""The semantic reward's cosines on plain transformers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sidebranch.benchmark.baselines.scoring import Scores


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
        hidden, mask = self.model(**inputs).last_hidden_state.float(), inputs["attention_mask"]
        if self.pooling == "mean":
            return F.normalize((hidden * mask[..., None]).sum(1))
        return F.normalize(hidden[range(len(texts)), mask.sum(1) - 1 if self.pooling == "lasttoken" else 0])

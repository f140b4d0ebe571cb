"""Generates with transformers and PEFT. Each function takes rows of token ids, and returns each row's new tokens."""

from collections.abc import Sequence
from typing import Any

import torch

Rows = Sequence[list[int]]


@torch.inference_mode()
def generate(model: Any, rows: Rows, cached: int = 0, **options: Any) -> list[list[int]]:
    """Generates in one batched call. The padding follows the first `cached` tokens."""
    width = max(map(len, rows))

    def padded(table: Rows) -> torch.Tensor:
        return torch.tensor([row[:cached] + [0] * (width - len(row)) + row[cached:] for row in table]).to(model.device)

    ids, mask = padded(rows), padded([[1] * len(row) for row in rows])
    return list(model.generate(input_ids=ids, attention_mask=mask, **options)[:, width:].tolist())

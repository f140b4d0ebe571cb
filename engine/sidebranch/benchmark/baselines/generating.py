"""The rewards that generate and then score, on plain transformers."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from sidebranch.benchmark.baselines.scoring import (
    Scores,
    Strategies,
    Tokens,
    TransformersScorer,
    load_model,
)
from sidebranch.benchmark.workloads import Workload
from sidebranch.config.recipe import Recipe
from sidebranch.rewards.results import Explanation
from sidebranch.rewards.setup import Setup

Rows = Sequence[list[int]]  # token ids
_GENERATED_ROWS = 80  # in one call of `generate`


@torch.inference_mode()
def generate(model: Any, rows: Rows, cached: int = 0, **options: Any) -> list[list[int]]:
    """Returns each row's new tokens, from one batched call. The padding follows the first `cached` tokens."""
    width = max(map(len, rows))

    def padded(table: Rows) -> torch.Tensor:
        return torch.tensor([row[:cached] + [0] * (width - len(row)) + row[cached:] for row in table]).to(model.device)

    ids = padded(rows)
    mask = padded([[1] * len(row) for row in rows])
    return list(model.generate(input_ids=ids, attention_mask=mask, **options)[:, width:].tolist())


class GeneratingBaseline:
    """Generates as many tokens as we did, from our token ids, but scores our texts, so the scores compare."""

    def __init__(self, kind: str, recipe: Recipe, setup: Setup, device: torch.device, dtype: torch.dtype) -> None:
        self._checkpoint = setup.checkpoint
        self._is_critique = kind == "critique"
        self._new_tokens = recipe.settings["max_new_tokens"]
        self._scorer = TransformersScorer.load([self._checkpoint], device, dtype)
        if self._is_critique:  # The head reads the closing token, even if that is also the pad token.
            self._scorer.models[0].config.pad_token_id = None

    def score(self, job: Workload, explained: Sequence[Explanation], batch_size: int = 1) -> Scores:
        names = list(explained[0].texts) if self._is_critique else ["reward"]
        sequences = [Tokens(explanation.token_ids[name]) for explanation in explained for name in names]
        means: Scores = self._scorer.score(sequences, batch_size).reshape(len(explained), -1).mean(1)
        return means

    def strategies(self, job: Workload, explained: Sequence[Explanation]) -> Strategies:
        [classifier] = self._scorer.models
        new_tokens = self._new_tokens
        generator = load_model(AutoModelForCausalLM, self._checkpoint, dtype=classifier.dtype)
        generator.model = classifier.model  # The generator and the classifier share one backbone, as ours do.
        generator.tie_weights()
        generator.to(classifier.device)
        options: dict[str, Any] = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens, "do_sample": False}
        if self._is_critique:
            options |= {"do_sample": True, "temperature": 0.5, "top_k": 0}
        added = new_tokens + self._is_critique  # A critique also ends with its closing token.
        rows = [explanation.token_ids[name][:-added] for explanation in explained for name in explanation.texts]

        def generate_and_score() -> Scores:
            for first in range(0, len(rows), _GENERATED_ROWS):
                generate(generator, rows[first : first + _GENERATED_ROWS], **options)
            return self.score(job, explained, 32 if classifier.device.type == "cuda" else 1)

        return {"generate, then score": generate_and_score}

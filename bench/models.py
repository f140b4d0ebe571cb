"""The models and recipes of the benchmarks."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from sidebranch.benchmark.baselines.scoring import load_model
from sidebranch.benchmark.workloads import exactly
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.rewards.structural.branches import BUILT_IN
from testing import tiny

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OTHER_MODEL = "HuggingFaceTB/SmolLM2-135M"  # It has MODEL's vocabulary, and weights that can share no KV with it.
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
CRITIQUE_OPENING = BUILT_IN[2].instruction  # about 40 tokens, like a branch's


def save_with_random_head(folder: Path, model: str, tokenizer_of: str | None = None) -> Path:
    """Saves a language model with a seeded random head, which costs what a trained one does."""
    checkpoint, tokenizer = Checkpoint(model), Checkpoint(tokenizer_of or model).tokenizer
    torch.manual_seed(0)
    classifier = load_model(AutoModelForSequenceClassification, checkpoint, dtype=checkpoint.config.dtype, num_labels=1)
    classifier.config.pad_token_id = tokenizer.pad_token_id
    return tiny.save(folder, classifier, tokenizer)


def structural_recipe(folder: Path, model: Path, generator: str | Path = MODEL, branch: Any = None) -> Path:
    """Writes a recipe of the five built-in branches, with exactly 32 new tokens each."""
    settings: dict[str, Any] = {
        "kind": "structural",
        "model": model,
        "generator": generator,
        "trained": True,
        **exactly(32),
    }
    return tiny.write_recipe(folder / "structural.toml", branch, **settings)


def critique_recipe(folder: Path, model: Path, new_tokens: int = 64, samples: int = 8) -> Path:
    settings: dict[str, Any] = {
        "kind": "critique",
        "model": model,
        "samples": samples,
        "instruction": CRITIQUE_OPENING,
    } | exactly(new_tokens)
    return tiny.write_recipe(folder / "critique.toml", **settings)

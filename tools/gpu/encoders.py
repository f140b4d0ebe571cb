"""Embedders, cross-encoders and sums, against the CPU backend, which the tests hold to the libraries."""

import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import sidebranch
from gpu.row import Row
from tests import tiny

_REAL_HEADS = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6}


def check_encoders(device: torch.device) -> Iterator[Row]:
    """All are parts of one sum, so on a GPU they also run side by side."""
    on_gpu = device.type == "cuda"
    prompts, responses = tiny.candidates(0, 100, 4, 30, 80) if on_gpu else tiny.candidates(prompts=1)
    sizes = _REAL_HEADS if on_gpu else {}
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings(action="ignore"):
        scratch = Path(name)
        (scratch / "baseline.txt").write_text("\n".join(prompts[:9]))
        parts: dict[str, dict[str, Any]] = {
            family: {
                "kind": "semantic",
                "model": tiny.save_embedder(scratch / family, family, {"pooling_mode": pooling}, **sizes),
                "baseline": "baseline.txt",
            }
            for family, pooling in (("bert", "cls"), ("mpnet", "mean"), ("qwen3", "lasttoken"))
        }
        classifier = tiny.save(scratch / "pair", tiny.make_encoder(head=True, **sizes), tiny.make_pair_tokenizer())
        parts["cross-encoder"] = {"kind": "scalar", "model": classifier}
        recipe = tiny.write_recipe(scratch / "r.toml", kind="sum", overflow="truncate", dtype="float32", part=parts)

        def values(reward: sidebranch.Reward) -> Any:
            explained = reward.explain(prompts, responses, columns={"explanation": prompts})
            return np.array([list(own.parts.values()) for own in explained])

        exact, load = (
            values(sidebranch.load(recipe, device="cpu")),
            partial(sidebranch.load, recipe, device=str(device)),
        )
        variants: list[tuple[str, dict[str, Any], float]] = [
            ("float32", {}, 1e-4),
            ("no graphs", {"graphs": False}, 1e-4),
            ("one stream", {"streams": False}, 1e-4),
            ("small steps", {"memory_limit": 32 << 20}, 1e-4),
            ("bfloat16", {"dtype": "bfloat16"}, 0.1),
        ]
        for variant, options, allowed in variants:
            reward = load(**options)
            errors = np.abs([values(reward) - exact for _ in ("cold", "warm")]).max((0, 1))
            yield from (Row.check(f"{part}: {variant}", own, allowed) for part, own in zip(parts, errors, strict=True))

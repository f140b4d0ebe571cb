"""Checks embedders, cross-encoders and sums against the CPU backend, which the tests check in turn."""

import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoModelForSequenceClassification

import sidebranch
from gpu.correctness import small_steps
from gpu.results import Row
from sidebranch.benchmark.baselines.embedding import TextEmbedder
from sidebranch.benchmark.baselines.scoring import Scores, load_model
from sidebranch.benchmark.tolerances import within, within_baseline_error
from sidebranch.checkpoints.checkpoint import Checkpoint
from testing import tiny

_REAL_HEADS = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6}
_POOLINGS = {"bert": "cls", "mpnet": "mean", "qwen3": "lasttoken"}
_CROSS_ENCODER = "cross-encoder"
_MAX_LENGTH = 180  # the tiny embedders' limit
_BASELINE_TEXTS = 9
_FLOAT32_VARIANTS: dict[str, dict[str, Any]] = {
    "float32": {},
    "one stream": {"streams": False},
    "small steps": {"memory_limit": 64 << 20},
}


def check_encoders(device: torch.device) -> Iterator[Row]:
    """Checks the encoders as the parts of one sum, so that on a GPU they also run concurrently."""
    on_gpu = device.type == "cuda"
    prompts, responses = tiny.candidates(0, 100, 4, 30, 80) if on_gpu else tiny.candidates(prompts=2, prompt_words=8)
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings(action="ignore"):
        scratch = Path(name)
        recipe = _write_sum(scratch, prompts[:_BASELINE_TEXTS], _REAL_HEADS if on_gpu else {})

        def cold_and_warm(**options: Any) -> dict[str, list[list[float]]]:
            """Returns each part's scores, [2, responses]."""
            reward = sidebranch.load(recipe, **{"device": str(device), **options})
            runs = [reward.explain(prompts, responses, columns={"explanation": prompts}) for _ in range(2)]
            return {part: [[result.parts[part] for result in run] for run in runs] for part in runs[0][0].parts}

        exact = {part: cold for part, (cold, _) in cold_and_warm(device="cpu").items()}
        for variant, options in _FLOAT32_VARIANTS.items():
            for part, scores in cold_and_warm(**options).items():
                yield Row.check(f"{part}: {variant}", within(scores, exact[part]))
        with small_steps():
            for part, scores in cold_and_warm().items():
                yield Row.check(f"{part}: graphs", within(scores, exact[part]))
        for part, scores in cold_and_warm(dtype="bfloat16").items():
            their_exact, theirs = (
                _score_on_transformers(scratch / part, prompts, responses, device, dtype)
                for dtype in (torch.float32, torch.bfloat16)
            )
            # Count only transformers' rounding error, since it treats empty texts differently from us.
            theirs = theirs - their_exact + exact[part]
            yield Row.check(f"{part}: bfloat16", within_baseline_error(scores, exact[part], theirs))


def _write_sum(folder: Path, baseline: Sequence[str], sizes: dict[str, Any]) -> Path:
    """Writes the recipe, and each part's model in a folder of the part's name."""
    (folder / "baseline.txt").write_text("\n".join(baseline))
    parts: dict[str, dict[str, Any]] = {}
    for family, pooling in _POOLINGS.items():
        model = tiny.save_embedder(folder / family, family, {"pooling_mode": pooling}, **sizes)
        parts[family] = {"kind": "semantic", "model": model, "baseline": "baseline.txt"}
    classifier = tiny.save(folder / _CROSS_ENCODER, tiny.make_encoder(head=True, **sizes), tiny.make_pair_tokenizer())
    parts[_CROSS_ENCODER] = {"kind": "scalar", "model": classifier}
    return tiny.write_recipe(folder / "sum.toml", kind="sum", overflow="truncate", dtype="float32", part=parts)


@torch.inference_mode()
def _score_on_transformers(
    folder: Path, prompts: list[str], responses: list[str], device: torch.device, dtype: torch.dtype
) -> Scores:
    checkpoint = Checkpoint(folder)
    if folder.name == _CROSS_ENCODER:
        model = load_model(AutoModelForSequenceClassification, checkpoint, device, dtype)
        inputs = checkpoint.tokenizer(prompts, responses, truncation=True, padding=True, return_tensors="pt")
        return np.array(model(**inputs.to(device)).logits[:, 0].tolist())
    model = load_model(AutoModel, checkpoint, device, dtype)
    embed = TextEmbedder(model, checkpoint.tokenizer, _POOLINGS[folder.name], _MAX_LENGTH).embed
    baseline = F.normalize(embed(prompts[:_BASELINE_TEXTS]).sum(0), dim=0)
    return np.array((embed(responses) * (embed(prompts) - baseline)).sum(1).tolist())

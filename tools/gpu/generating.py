"""Checks the rewards that generate against transformers."""

import json
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import sidebranch
from gpu.correctness import REAL_HEADS
from gpu.results import Row
from sidebranch.benchmark.baselines.scoring import Scores, Tokens, TransformersScorer, load_model
from sidebranch.benchmark.tolerances import Agreement, within
from sidebranch.checkpoints.checkpoint import Checkpoint
from testing import tiny

_CHECKED = 16  # responses that transformers scores too, on the CPU
_NEAR_TIES = 0.02  # the share of texts in which rounding may pick another token


def check_generating(device: torch.device, label: str) -> Iterator[Row]:
    on_gpu = device.type == "cuda"
    job = tiny.candidates(0, 12, 3, 150, 60) if on_gpu else (["a"], ["b"])
    sizes: dict[str, Any] = {**tiny.STOPS, **(REAL_HEADS if on_gpu else {})}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        base = tiny.save(scratch / "base", tiny.make_model("qwen3", head=False, **sizes))
        scorer = tiny.save(scratch / "scorer", tiny.make_model("qwen3", **sizes))  # the same backbone as `base`
        other = tiny.save(scratch / "other", tiny.make_model(seed=1))
        cloud = tiny.save_cloud(scratch / "cloud", base)
        language_model = load_model(AutoModelForCausalLM, Checkpoint(base))
        branches = {"style": {"adapter": _save_adapter(scratch / "adapter", language_model)}}
        structural: dict[str, Any] = {"kind": "structural", "generator": base, "branch": branches, "trained": True}
        critique: dict[str, Any] = {"kind": "critique", "model": cloud, "samples": 4, "top_p": 0.9}
        settings, expected = {
            "one-backbone": (structural | {"model": scorer}, partial(_linear_head_values, scorer)),
            "two-models": (structural | {"model": other}, partial(_linear_head_values, other)),
            "critique": (critique, partial(_cloud_head_values, language_model, cloud)),
        }[label]
        recipe = tiny.write_recipe(scratch / "r.toml", **settings, max_new_tokens=40 if on_gpu else 2)
        load = partial(sidebranch.load, recipe, device=str(device), dtype="float32")
        first = load().explain(*job)
        checked = first[:_CHECKED]
        read = [result.token_ids.get("reward") or result.token_ids["critique_0"] for result in checked]
        ours = [result.parts.get("critique_0", result.score) for result in checked]
        yield Row.check(f"{label}: float32 against transformers", within(ours, expected(read)))
        yield from _check_variants(label, first, load, job)
        if label == "two-models":
            yield _check_greedy([result.token_ids["quality"] for result in checked], language_model)


def _linear_head_values(folder: Path, sequences: list[list[int]]) -> Scores:
    return TransformersScorer.load([Checkpoint(folder)]).score(list(map(Tokens, sequences)))


@torch.inference_mode()
def _cloud_head_values(language_model: Any, folder: Path, sequences: list[list[int]]) -> Scores:
    """Applies the CLoud checkpoint's two-layer head to each sequence's last hidden state."""
    head = load_file(folder / "model.safetensors")
    hidden = torch.stack([language_model.model(torch.tensor([ids])).last_hidden_state[0, -1] for ids in sequences])
    hidden = F.linear(hidden, head["reward_head.dense.weight"], head["reward_head.dense.bias"]).tanh()
    values = F.linear(hidden, head["reward_head.out_proj.weight"], head["reward_head.out_proj.bias"])
    return np.array(values[:, 0].tolist())


def _check_variants(label: str, first: list[sidebranch.Explanation], load: Any, job: Any) -> Iterator[Row]:
    for variant, options in (
        ("graphs against eager", {"graphs": False}),
        ("one stream", {"streams": False}),
        ("a small pool", {"memory_limit": 24 << 20}),
        ("the reference kernels", {"backend": "torch"}),
    ):
        yield from compare_runs(f"{label}: {variant}", first, load(**options).explain(*job))


def compare_runs(name: str, first: list[sidebranch.Explanation], second: list[sidebranch.Explanation]) -> Iterator[Row]:
    """Checks that two runs of a reward wrote nearly all the same texts, and gave those texts the same scores."""
    pairs = list(zip(first, second, strict=True))
    differing = np.mean([one.token_ids[key] != two.token_ids[key] for one, two in pairs for key in one.texts])
    yield Row.check(f"{name}, other texts", Agreement(float(differing), _NEAR_TIES))
    if same := [(one.score, two.score) for one, two in pairs if one.token_ids == two.token_ids]:
        yield Row.check(f"{name}, scores", within(*np.transpose(same)))
    else:
        yield Row.failure(f"{name} left no response with the same texts, so no scores compare")


@torch.inference_mode()
def _check_greedy(sequences: list[list[int]], language_model: Any) -> Row:
    """Checks each sequence's last token, which was generated and so depends on the KV of all before it."""
    logits = torch.stack([language_model(torch.tensor([ids[:-1]])).logits[0, -1] for ids in sequences])
    chosen = logits[range(len(sequences)), [ids[-1] for ids in sequences]]
    return Row.check("a greedy token's logit below transformers' best", within(chosen.numpy(), logits.amax(1).numpy()))


def _save_adapter(folder: Path, language_model: Any) -> Path:
    """Writes a LoRA in PEFT's format by hand, since a GPU machine may lack that library."""
    tensors = {}
    for name, module in language_model.named_modules():
        if name.endswith("_proj"):
            tensors[f"base_model.model.{name}.lora_A.weight"] = torch.randn(8, module.in_features) / 20
            tensors[f"base_model.model.{name}.lora_B.weight"] = torch.randn(module.out_features, 8) / 20
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"lora_alpha": 8}))
    return folder

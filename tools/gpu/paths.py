"""Runs `sidebranch check` on judges, process rewards, hosted and hybrid models, and in FP8."""

import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from gpu.correctness import REAL_HEADS, small_steps, without_float8
from gpu.results import Row
from sidebranch.benchmark import check
from testing import tiny
from testing.families import save_family
from testing.process_models import save_process_model

# Each path's family, with the real sizes that its kernels' tilings depend on.
_FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "hosted": ("gemma3_text", {}),
    "experts": ("qwen3_moe", {}),
    "hybrid": ("qwen3_5_text", {"linear_key_head_dim": 128, "linear_value_head_dim": 128}),
    "wide-heads": ("gemma4_text", {"global_head_dim": 512}),
}
_RUBRIC = {
    "kind": "judge",
    "min_mass": 0,
    "criteria": {"right": "It is right.", "short": "It is short.", "kind": "It is kind."},
}


def check_path(device: torch.device, path: str) -> Iterator[Row]:
    on_gpu = device.type == "cuda"
    dtypes = ["float32", "bfloat16"] if on_gpu else ["float32"]
    if path.startswith("float8"):
        dtypes = ["float8"]
        if lack := without_float8(device):
            yield lack
            return
    job = replace(check.BEST_OF_N, prompt_tokens=(9, 40 if on_gpu else 9), response_tokens=(3, 9), prompts=(1, 4))
    with tempfile.TemporaryDirectory() as name, patch.object(check, "BEST_OF_N", job), small_steps():
        keys = _write(path, Path(name), on_gpu)
        for dtype in dtypes:
            with warnings.catch_warnings(action="ignore"):  # A random judge's reasoning is cut off.
                [result] = check.check_model({"model": keys, "device": str(device), "dtype": dtype})
            yield Row.check(f"{dtype}, against float32 transformers", result.agreement)
            if not result.holds or any(each.startswith("unshared") for each in result.paths):
                yield Row.failure(f"{dtype}: {result.texts[0]} of {result.texts[1]} texts are equal; {result.paths}")


def _write(path: str, folder: Path, on_gpu: bool) -> dict[str, Any]:
    if path == "process":
        return {"kind": "process", "model": save_process_model(folder, "trl")}
    sizes = REAL_HEADS if on_gpu else {}
    if path == "float8":
        return {"kind": "scalar", "model": tiny.save(folder, tiny.make_model("qwen3", **sizes))}
    if path == "judge":
        return _RUBRIC | {"model": tiny.save(folder, tiny.make_model("qwen3", False, **sizes))}
    if path == "float8-decoding":
        model = tiny.save(folder, tiny.make_model("qwen3", False, **sizes))
    else:
        family, options = _FAMILIES[path]
        model = save_family(folder, family, False, max_position_embeddings=1024, **options)
    return _RUBRIC | {"model": model, "max_new_tokens": 8 if on_gpu else 2, "criteria": {"right": "It is right."}}

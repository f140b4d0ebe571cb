"""The jobs of the README's speed table, as the JSON that a worker reads.

Three are smaller than the README's, which buys more rounds: a noisy machine needs those more than it needs long ones.
"""

import gzip
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from bench import tiny
from bench.models import critique_recipe, save_with_random_head, structural_recipe
from sidebranch.benchmark.workloads import PATTERNS, RandomText, Workload, rm_bench_sample

Job = dict[str, Any]

_PLACEMENT = {"device": "cpu", "dtype": "float32"}
_RM_BENCH_RECORDS = 1  # of each file
_UNSHARED_TEXTS = 8
_TRAINING_PAIRS = 2


@dataclass(frozen=True)
class Inputs:
    """The models and files that both sides read."""

    folder: Path  # for those that have to be written
    model: str  # a language model
    other_model: str  # one of the same vocabulary, which scores the side branches
    embedder: str
    reference: str | None  # makes the three scoring jobs DPO rewards
    rm_bench: Path | None
    hh_rlhf: Path | None

    @cached_property
    def scalar_model(self) -> Path:
        return save_with_random_head(self.folder / "scalar", self.model)


def _call(workload: Workload, model: str | Path, **options: Any) -> Job:
    call = {"prompts": workload.prompts, "responses": workload.responses, "columns": workload.columns}
    return {"load": {"model": str(model), **_PLACEMENT, **options}, "call": call}


def _scoring(inputs: Inputs, workload: Workload, **options: Any) -> Job:
    if inputs.reference:
        return _call(workload, inputs.model, reference=inputs.reference, **options)
    return _call(workload, inputs.scalar_model, **options)


def _best_of_n(inputs: Inputs) -> Job:
    return _scoring(inputs, PATTERNS["best-of-n"].make(1))


def _rm_bench(inputs: Inputs) -> Job:
    assert inputs.rm_bench is not None
    return _scoring(inputs, rm_bench_sample(inputs.rm_bench, _RM_BENCH_RECORDS))


def _no_sharing(inputs: Inputs) -> Job:
    """The text is plain, so that not even a template's opening is shared."""
    return _scoring(inputs, PATTERNS["no-sharing"].make(_UNSHARED_TEXTS), templated=True)


def _branches(inputs: Inputs) -> Job:
    scorer = save_with_random_head(inputs.folder / "other", inputs.other_model, tokenizer_of=inputs.model)
    return _call(PATTERNS["structural"].make(1), structural_recipe(inputs.folder, scorer, inputs.model))


def _critiques(inputs: Inputs) -> Job:
    return _call(PATTERNS["critique"].make(1), critique_recipe(inputs.folder, inputs.scalar_model))


def _semantic(inputs: Inputs) -> Job:
    recipe = tiny.write_recipe(
        inputs.folder / "semantic.toml", kind="semantic", model=inputs.embedder, overflow="truncate"
    )
    return _call(PATTERNS["semantic"].make(16, ["explanation"]), recipe)


def _training(inputs: Inputs) -> Job:
    """Trains a LoRA for one step, on a seeded sample of hh-rlhf, or else on texts of about its lengths."""
    if inputs.hh_rlhf:
        lines = random.Random(0).sample(gzip.decompress(inputs.hh_rlhf.read_bytes()).splitlines(), _TRAINING_PAIRS)
    else:
        draw = RandomText().text
        pairs = [{"prompt": draw(120), "chosen": draw(40), "rejected": draw(50)} for _ in range(_TRAINING_PAIRS)]
        lines = [json.dumps(pair).encode() for pair in pairs]
    (file := inputs.folder / "pairs.jsonl").write_bytes(b"\n".join(lines))
    flags = {"model": inputs.scalar_model, "held-out": 0, "batch-size": _TRAINING_PAIRS, **_PLACEMENT}
    return {"train": ["scalar", str(file), "--no-standalone", *(f"--{flag}={value}" for flag, value in flags.items())]}


JOBS: dict[str, Callable[[Inputs], Job]] = {
    "best-of-n": _best_of_n,
    "rm-bench": _rm_bench,
    "no-sharing": _no_sharing,
    "branches": _branches,
    "critiques": _critiques,
    "semantic": _semantic,
    "training": _training,
}

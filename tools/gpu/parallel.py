"""Checks as much of tensor parallelism as one GPU allows, against the same reward in one process."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast
from unittest.mock import patch

import torch
import torch.distributed as dist

import sidebranch
from gpu.correctness import REAL_HEADS, small_steps
from gpu.generating import compare_runs
from gpu.results import Row
from sidebranch.runtime import loading
from sidebranch.runtime.parallel import runner
from sidebranch.runtime.parallel.rank import Rank
from testing import tiny


class _RankOnTheFirstGpu(Rank):
    """Shares one GPU with the other ranks. NCCL refuses that, so the collectives go through gloo."""

    def __init__(self, ranks: int, first_device: torch.device, rank: int, folder: str) -> None:
        def join(backend: str, device_id: object = None, join: Any = dist.init_process_group, **options: Any) -> None:
            join("gloo", **options)

        if first_device.type == "cuda":  # `Rank` adds its number to this index.
            first_device = cast(torch.device, SimpleNamespace(type="cuda", index=first_device.index - rank))
        with patch.object(dist, "init_process_group", join):
            super().__init__(ranks, first_device, rank, folder)


def check_ranks(device: torch.device, layout: str) -> Iterator[Row]:
    """Runs side branches, which prefill, decode and score.

    "nccl" has real collectives in CUDA graphs: on two GPUs if there are two, and otherwise in a group of one rank.
    "shared-gpu" has two real shards on one GPU, without NCCL and so without graphs.
    """
    on_gpu = device.type == "cuda"
    job = tiny.candidates(0, 8, 3, 150, 60) if on_gpu else (["a"], ["b"])
    with tempfile.TemporaryDirectory() as name, ExitStack() as patches:
        sizes: dict[str, Any] = {**tiny.STOPS, **(REAL_HEADS if on_gpu else {})}
        model = tiny.save(Path(name), tiny.make_model("qwen3", tie_word_embeddings=True, **sizes))
        keys = {"kind": "structural", "model": model, "generator": model, "trained": True}
        keys |= {"max_new_tokens": 24 if on_gpu else 2, "device": str(device), "dtype": "float32"}
        whole = sidebranch.load(keys).explain(*job)

        patches.enter_context(small_steps())
        ranks = 2 if layout == "shared-gpu" or torch.cuda.device_count() > 1 else 1
        if layout == "shared-gpu":
            patches.enter_context(patch.object(runner, "Rank", _RankOnTheFirstGpu))
            patches.enter_context(patch.object(loading, "check_devices"))
        elif ranks == 1:
            patches.enter_context(patch.object(loading, "_load_here", loading._load_on_ranks))
        split = sidebranch.load(keys, tensor_parallel=ranks, graphs=layout == "nccl")
        patches.callback(split.engine.close)
        label = f"{layout}, {ranks} rank(s)"
        yield from compare_runs(label, whole, split.explain(*job))
        split.release(weights=True)
        yield from compare_runs(f"{label}, after release", whole, split.explain(*job))
        if layout == "nccl" and on_gpu and split.engine.runners[0].resources.new_capture is None:
            yield Row.failure(f"{label}: a capture failed")

"""Checks a mixture of experts at a real layer's size, where the wrong matmul would copy hundreds of gigabytes."""

from collections.abc import Iterator

import torch

import sidebranch
from gpu.correctness import score_on_graphs
from gpu.models import reward_model
from gpu.results import Row
from gpu.speed import Case, load_baseline
from sidebranch.benchmark.baselines.scoring import BaselineTokenizer
from sidebranch.benchmark.tolerances import Agreement, within_baseline_error
from sidebranch.checkpoints.checkpoint import Checkpoint

_MOST_STEP_GB = 4  # A full step's activations and its KV take about 1.5 GB.


def check_experts(device: torch.device, shape: str) -> Iterator[Row]:
    on_gpu = device.type == "cuda"
    folder = reward_model(shape if on_gpu else "rehearsal with experts", device)
    workload = (Case(16, 300, 4, 100) if on_gpu else Case(2, 9, 8, 3)).make()
    job = workload.prompts, workload.responses
    sequences = BaselineTokenizer(Checkpoint(folder).tokenizer).encode(*job)
    exact, theirs = (load_baseline(folder, device, dtype).score(sequences) for dtype in (torch.float32, torch.bfloat16))

    reward = sidebranch.load(folder, device=str(device), dtype="bfloat16")
    if not reward.paths[0].startswith("hosted"):
        yield Row.failure(f"{shape} runs {reward.paths[0]}")
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
        weights = torch.cuda.memory_allocated(device)
    yield Row.check(f"{shape}, full steps", within_baseline_error(reward.score(*job), exact, theirs))
    # On other GPUs, torch's grouped matmul reads its offsets back to the host.
    if not on_gpu or torch.cuda.get_device_capability(device)[0] in (9, 10):
        scores = score_on_graphs(reward, job, device)
        yield Row.check(f"{shape}, in graphs", within_baseline_error(scores, exact, theirs))
    if on_gpu:
        taken = (torch.cuda.max_memory_allocated(device) - weights) / 1e9
        yield Row.check(f"{shape}, GB beyond the weights", Agreement(taken, _MOST_STEP_GB))

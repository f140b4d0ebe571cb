"""Times one piece of work."""

import time
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch

from sidebranch.api.reward import Reward
from sidebranch.benchmark.workloads import RolloutWorkload, TeacherWorkload, Workload
from sidebranch.planning.request import Floats
from sidebranch.rewards.log_probs import LogProbs

_Result = TypeVar("_Result")


def timed(work: Callable[[], _Result]) -> tuple[_Result, float]:
    """Returns the result and the elapsed seconds. Scoring copies its results to the host, so it needs no GPU sync."""
    started = time.perf_counter()
    return work(), time.perf_counter() - started


def seconds(work: Callable[[], object]) -> float:
    return timed(work)[1]


def best_seconds(work: Callable[[], object], device: torch.device, budget: float = 0.4) -> float:
    """Repeats the work at least three times and for `budget` seconds, syncing the GPU, and returns the best time."""

    def finish() -> None:
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    times: list[float] = []
    while len(times) < 3 or sum(times) < budget:
        times.append(seconds(finish))
    return min(times)


def kernel_seconds(work: Callable[[], object], device: torch.device) -> float:
    """Times one kernel. On a GPU, Triton's timer leaves out the launch and clears the L2 cache before each run."""
    if device.type != "cuda":
        return best_seconds(work, device)
    import triton

    return float(triton.testing.do_bench(work, return_mode="median")) / 1000


def score_cold(reward: Reward, job: Workload) -> Floats:
    """Scores the job with empty caches. Rollouts give one score for each of their assistant turns."""
    reward.clear_cache()
    if isinstance(job, RolloutWorkload):
        return np.concatenate(reward.score_turns(job.prompts, job.responses, columns=job.columns))
    return reward.score(job.prompts, job.responses, columns=job.columns)


def log_probs_cold(reward: Reward, job: TeacherWorkload) -> list[LogProbs]:
    """Reads the job's log-probabilities with empty caches."""
    reward.clear_cache()
    return reward.log_probs(job.prompts, job.responses, top_k=job.top_k)


def run_cold(reward: Reward, job: Workload) -> Floats | list[LogProbs]:
    """Makes the call that the job is for, with empty caches."""
    return log_probs_cold(reward, job) if isinstance(job, TeacherWorkload) else score_cold(reward, job)

"""Times work, and turns two series of times into a speed-up."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import TypeVar

import torch

from sidebranch.api.reward import Reward
from sidebranch.benchmark.workloads import Workload
from sidebranch.planning.request import Floats

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class SpeedUp:
    """The median of the rounds' ratios, and their range. The fields are keys of the bench JSON."""

    ratio: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.ratio:.2f}x ({self.low:.2f} to {self.high:.2f})"


def speed_up(ours: Sequence[float], theirs: Sequence[float]) -> SpeedUp:
    """Compares the two times of each round, so that a machine whose speed drifts slows both alike."""
    ratios = [their_seconds / our_seconds for our_seconds, their_seconds in zip(ours, theirs, strict=True)]
    return SpeedUp(median(ratios), min(ratios), max(ratios))


def timed(work: Callable[[], _Result]) -> tuple[_Result, float]:
    """Returns the result and its seconds. Scoring ends with its results on the host, so no GPU work is left over."""
    started = time.perf_counter()
    return work(), time.perf_counter() - started


def seconds(work: Callable[[], object]) -> float:
    return timed(work)[1]


def best_seconds(work: Callable[[], object], device: torch.device, budget: float = 0.4) -> float:
    """Returns the best time of at least three runs, which go on for `budget` seconds. It waits for a GPU to finish."""

    def finish() -> None:
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    times: list[float] = []
    while len(times) < 3 or sum(times) < budget:
        times.append(seconds(finish))
    return min(times)


def time_rounds(contestants: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Runs every contestant once in each round, and returns each one's times."""
    table = [{name: seconds(work) for name, work in contestants.items()} for _ in range(rounds)]
    return {name: [times[name] for times in table] for name in contestants}


def score_cold(reward: Reward, job: Workload) -> Floats:
    """Scores the job with empty caches."""
    reward.clear_cache()
    return reward.score(job.prompts, job.responses, columns=job.columns)

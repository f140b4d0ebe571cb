"""Measures one workload on this engine alone."""

import time
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from torch.profiler import ProfilerActivity, profile, record_function

from sidebranch.benchmark.ceilings import Work, work_done
from sidebranch.benchmark.gpu_watch import find_gpu, watching
from sidebranch.benchmark.subject import Subject
from sidebranch.benchmark.timing import score_cold, seconds
from sidebranch.benchmark.workloads import Workload
from sidebranch.runtime.stats import since
from sidebranch.tracing import marking_with

_LEAST_GPU_SECONDS = 2  # NVML's counters are slow to move.
_CALLS_FOR_PERCENTILE = {50: 1, 90: 10, 99: 100}
_MOST_CALLS = 200


def measure_alone(subject: Subject, job: Workload, rounds: int, ceilings: Work) -> dict[str, Any]:
    """Returns a workload's figures in the bench JSON.

    Every run goes from text to scores, with cold caches. One untimed run first compiles and allocates.
    """
    reward, device = subject.reward, subject.setup.placement.device
    run, stats, before = partial(score_cold, reward, job), reward.stats, work_done(reward)
    run()
    stats, after, times = since(stats, reward.stats), work_done(reward), list[float]()
    with watching(find_gpu(device)) as gpu:
        while len(times) < rounds or (device.type == "cuda" and sum(times) < _LEAST_GPU_SECONDS):
            times.append(seconds(run))
    if "joules" in gpu:
        gpu["joules_per_1000_scores"] = 1000 * gpu.pop("joules") / (len(times) * len(job.responses))
    typical = median(times)
    rates = {f"{name}_per_second": count / typical for name, count in vars(stats).items() if count}
    shares = {
        "share_of_product_ceiling": (after.operations - before.operations) / typical / ceilings.operations,
        "share_of_copy_ceiling": (after.bytes - before.bytes) / typical / ceilings.bytes,
    }
    return {
        **{"job": job.description, "reward": subject.kind, "responses": len(job.responses), **vars(stats)},
        "sharing_ceiling": stats.input_tokens / max(stats.computed_tokens, 1),
        **{"seconds": times, "responses_per_second": len(job.responses) / typical, **rates},
        **{name: share for name, share in shares.items() if share},
        "latency": _latency(subject, job, times),
        **({"gpu": gpu} if gpu else {}),
    }


def _latency(subject: Subject, job: Workload, times: list[float]) -> dict[str, float]:
    """Times calls of one prompt's responses, for as long as the rounds took. Few calls give no high percentile."""
    if len(parts := job.by_prompt()) > 1:
        deadline, times = time.perf_counter() + sum(times), []
        for part in cycle(parts):
            times.append(seconds(partial(score_cold, subject.reward, part)))
            if len(times) == _MOST_CALLS or time.perf_counter() > deadline:
                break
    known = [rank for rank, calls in _CALLS_FOR_PERCENTILE.items() if len(times) >= calls]
    return {"calls": len(times), **{f"p{rank}": float(np.percentile(times, rank)) for rank in known}}


def make_trace(subject: Subject, job: Workload) -> bytes:
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (subject.setup.placement.device.type == "cuda")]
    with profile(activities=activities) as trace, marking_with(record_function):
        score_cold(subject.reward, job)
    with TemporaryDirectory() as folder:
        trace.export_chrome_trace(str(path := Path(folder, "trace.json")))
        # The profiler raises nothing when its disk is full.
        if not path.exists() or not (data := path.read_bytes()).rstrip().endswith(b"}"):
            raise OSError(f"the profiler could not write its trace in {Path(folder).parent}")
    return data

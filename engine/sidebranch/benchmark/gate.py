"""Decides whether one run of `bench` is slower than another, for `--max-slowdown`. Nothing here imports torch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from sidebranch.benchmark.figures import Run, wrong_workloads
from sidebranch.errors import InputError

# Two runs did the same job if these figures of a workload are equal, or absent from both.
_SAME = ("job", "reward", "responses", "words", "clients", "rate")
_TOKEN_TOLERANCE = 0.01  # A generated text, which is then read as input, may change with the kernels' rounding.


@dataclass(frozen=True)
class Slowdown:
    """How much longer the second run took on one workload, in percent."""

    workload: str
    typical: float  # between the median rounds
    least: float  # what remains after allowing for the rounds' noise


def slowdowns(first: Run, second: Run) -> list[Slowdown]:
    """Returns each workload's slowdown. Raises if the runs' times cannot be compared, so that no gate passes then."""
    if cause := next(_obstacles(first, second), None):
        raise InputError(f"--max-slowdown cannot compare these runs: {cause}")
    found = []
    for name in first["workloads"]:
        before, after = (sorted(_times(name, run["workloads"][name])) for run in (first, second))
        # The quartiles are compared, since the extremes would let one disturbed round hide any slowdown.
        least = after[len(after) // 4] / before[-1 - round(len(before) / 4)]
        found.append(Slowdown(name, 100 * (median(after) / median(before) - 1), 100 * (least - 1)))
    return found


def faults(run: Run) -> Iterator[str]:
    """Yields each reason why a run's times do not count."""
    for name in wrong_workloads(run):
        yield f"{name}: the scores differ from transformers', so there is no ratio"
    for name, figures in run["workloads"].items():
        for cause, count in figures.get("failures", {}).items():
            yield f"{name}: {count:,} of {figures['requests']:,} requests failed: {cause}"


def _obstacles(first: Run, second: Run) -> Iterator[str]:
    if first["model"] != second["model"]:
        yield f"their models differ: {first['model']}, then {second['model']}"
    for label, run, other in (("first", first, second), ("second", second, first)):
        yield from (f"the {label} lacks {name}" for name in other["workloads"] if name not in run["workloads"])
        yield from (f"in the {label}, {fault}" for fault in faults(run))
    for name, one in first["workloads"].items():
        two = second["workloads"][name]
        differing = [key for key in _SAME if one.get(key) != two.get(key)]
        if not math.isclose(one.get("input_tokens", 0), two.get("input_tokens", 0), rel_tol=_TOKEN_TOLERANCE):
            differing.append("input_tokens")
        yield from (f"{name} differs in {key}: {one.get(key)}, then {two.get(key)}" for key in differing)


def _times(name: str, figures: Run) -> list[float]:
    """Returns each round's time. At a fixed rate, the schedule sets a round's length, so its latency counts instead."""
    times = figures.get("mean_latencies" if figures.get("rate") else "seconds")
    if not (isinstance(times, list) and times and all(type(at) in (int, float) and 0 < at < math.inf for at in times)):
        raise InputError(f"--max-slowdown cannot compare these runs: {name} lacks a positive time for each round")
    return times

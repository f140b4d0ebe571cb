"""Compares this engine with baselines, in scores and in time.

`sidebranch check`, `sidebranch bench`, the benchmarks in bench/ and the GPU check all build a `Comparison`. They ask
it whether the scores agree, and only then quote its speed-up.
"""

import gc
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from sidebranch.benchmark.baselines.choosing import Baseline, LoadBaseline, baseline_checkpoints
from sidebranch.benchmark.baselines.float8 import float8_rounding, runs_in_float8
from sidebranch.benchmark.baselines.scoring import Scores, float32_device
from sidebranch.benchmark.timing import timed
from sidebranch.benchmark.tolerances import FLOAT32_TOLERANCE, Agreement, within, within_baseline_error
from sidebranch.benchmark.workloads import Workload
from sidebranch.rewards.log_probs import LogProbs
from sidebranch.rewards.results import Explanation
from sidebranch.rewards.setup import Setup

Run = Callable[[], Any]  # runs one job, and returns its scores
ExplainedJob = tuple[Workload, Sequence[Explanation] | Sequence[LogProbs]]


@dataclass(frozen=True)
class Rounds:
    """The scores and the time of each round of one implementation."""

    scores: list[Any] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class SpeedUp:
    """The median of the rounds' ratios, and their range. The fields are keys of the bench JSON."""

    ratio: float
    low: float
    high: float


@dataclass(frozen=True)
class Comparison:
    """One job's rounds on this engine and on each baseline. A method's `names` limits it to some of the baselines."""

    ours: Rounds
    baselines: Mapping[str, Rounds]
    exact: ArrayLike | None = None  # the scores in float32, if the rounds ran in 16 bits

    def agreement(
        self, tolerance: float = FLOAT32_TOLERANCE, per: ArrayLike = 1, names: Iterable[str] | None = None
    ) -> Agreement:
        """Checks the scores of every round.

        With `exact` scores, our error may be twice the baselines' error. Without them, every round on either side must
        be within `tolerance` of our first round.
        """
        theirs = [scores for name in names or self.baselines for scores in self.baselines[name].scores]
        if self.exact is None:
            return within([*theirs, *self.ours.scores], self.ours.scores[0], tolerance, per)
        return within_baseline_error(self.ours.scores, self.exact, theirs, tolerance, per)

    def fastest(self, names: Iterable[str] | None = None) -> str:
        """Returns the name of the baseline with the lowest median time."""
        return min(names or self.baselines, key=lambda name: median(self.baselines[name].seconds))

    def speed_up(self, names: Iterable[str] | None = None) -> SpeedUp:
        """Returns our speed-up over the fastest baseline.

        The two sides are paired round by round, which cancels a drift in the machine's speed. If the baseline ran
        another number of rounds, each of ours is paired with its best time.
        """
        ours = self.ours.seconds
        theirs = self.baselines[self.fastest(names)].seconds
        if len(theirs) != len(ours):
            theirs = [min(theirs)] * len(ours)
        ratios = [their_seconds / our_seconds for our_seconds, their_seconds in zip(ours, theirs, strict=True)]
        return SpeedUp(median(ratios), min(ratios), max(ratios))


def alternate(runs: Mapping[str, Run], rounds: int, reset: Callable[[], object] | None = None) -> dict[str, Rounds]:
    """Times every run once in each round. `reset` is called before each round, and is not timed."""
    results = {name: Rounds() for name in runs}
    for _ in range(rounds):
        if reset:
            reset()
        for name, run in runs.items():
            scores, seconds = timed(run)
            results[name].scores.append(scores)
            results[name].seconds.append(seconds)
    return results


def repeat(run: Run, rounds: int) -> Rounds:
    return alternate({"": run}, rounds)[""]


def compare(
    ours: Run, baselines: Mapping[str, Run], rounds: int, reset: Callable[[], object] | None = None
) -> Comparison:
    """Alternates our run with the baselines' runs, which needs all of their models in memory at once."""
    results = alternate({"sidebranch": ours, **baselines}, rounds, reset)
    return Comparison(results.pop("sidebranch"), results)


def compare_with_transformers(
    ours: Rounds,
    load_baseline: LoadBaseline,
    setup: Setup,
    jobs: Sequence[ExplainedJob],
    rounds: int,
    warm_up: bool = False,
) -> tuple[Comparison, Baseline]:
    """Compares rounds that this engine has already run with each batching strategy of transformers.

    Only one copy of the baseline is in memory at a time. In 16 bits, a float32 copy first gives the exact scores of
    all the `jobs`. The strategies then run the first job. Also returns the loaded baseline.
    """
    device, dtype = setup.placement.device, setup.placement.dtype
    exact = None
    if dtype != torch.float32:
        gc.collect()
        exact = score_unbatched(load_baseline(float32_device(baseline_checkpoints(setup), device), torch.float32), jobs)
    gc.collect()
    baseline = load_baseline(device, dtype)
    strategies = baseline.strategies(*jobs[0])
    if warm_up and len(strategies) > 1:  # The first strategy would otherwise pay for the warm-up.
        next(iter(strategies.values()))()
    return Comparison(ours, alternate(strategies, rounds), exact), baseline


def score_unbatched(baseline: Baseline, jobs: Sequence[ExplainedJob]) -> Scores:
    """Returns the scores of all the jobs' responses, each computed alone."""
    return np.concatenate([baseline.score(job, explained) for job, explained in jobs])


def score_with_our_rounding(baseline: Baseline, setup: Setup, jobs: Sequence[ExplainedJob]) -> Scores:
    """Returns the unbatched scores whose error bounds ours. Under FP8, the baseline's weights then stay rounded."""
    with float8_rounding() if runs_in_float8(setup) else nullcontext():
        return score_unbatched(baseline, jobs)

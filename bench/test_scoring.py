"""Scoring speed beside transformers, from text to scores, with a cold prefix cache."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import median

import matplotlib.figure
import pytest

import sidebranch
from performance.figures import Figure
from sidebranch.benchmark.baselines.scoring import BaselineTokenizer, TransformersScorer
from sidebranch.benchmark.ceilings import large_matmuls, measure_ceilings, work_done
from sidebranch.benchmark.plot import draw_speed_ups
from sidebranch.benchmark.workloads import PATTERNS, Workload
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.runtime.placement import choose_placement
from testing.baselines import score_reusing_kv
from testing.workloads import forking, rm_bench_sample

# Each job has the least speed-up wanted over the best plain baseline, and over transformers with the KV reused by hand.
TARGETS = {
    "best_of_n": (7, 1.4),
    "rm_bench": (1.6, None),
    "no_sharing": (1.3, None),
    "early_forks": (1.1, None),
    "tiny_nodes": (1, 1),
    "short_pair": (1, None),
}


def rm_bench(config):
    if not (folder := config.getoption("--rm-bench")):
        pytest.skip("needs --rm-bench")
    return rm_bench_sample(Path(folder), config.getoption("--rm-bench-records"))


def make_workload(name, config):
    return {
        "best_of_n": partial(PATTERNS["best-of-n"].make, 1),
        "rm_bench": partial(rm_bench, config),
        "no_sharing": partial(PATTERNS["no-sharing"].make, 16),
        "early_forks": partial(forking, 200, count=8, length=500, within=20),
        "tiny_nodes": partial(forking, 100, count=64, length=8, within=8),
        "short_pair": partial(Workload, "", ["What is 2 + 2?"] * 2, ["It is 4.", "I would say 5."]),
    }[name]()


@pytest.fixture(scope="module")
def plotted(pytestconfig):
    yield (workloads := {})
    if workloads and (path := pytestconfig.getoption("--plot")):
        figure = matplotlib.figure.Figure((6.5, 4.2), layout="constrained")
        draw_speed_ups(figure.subplots(), [workloads])
        figure.savefig(path, dpi=100)


@pytest.mark.parametrize("name", TARGETS)
def test_scoring(name, scalar_model, race, rounds, report, plotted, pytestconfig):
    """With no sharing the text is plain, so that not even a template's opening is shared."""
    job, templated = make_workload(name, pytestconfig), name == "no_sharing"
    reward = sidebranch.load(scalar_model, device="cpu", templated=templated)
    checkpoint = Checkpoint(scalar_model)
    scorer = TransformersScorer.load([checkpoint])
    encode = partial(BaselineTokenizer(checkpoint.tokenizer, templated).encode, job.prompts, job.responses)

    def reuse_prompts(batched):
        return score_reusing_kv(scorer.models[0], job.prompts, encode(), batched)

    plain = scorer.strategies(encode)
    reuse = {
        f"prompt KV reused, {strategy}": partial(reuse_prompts, strategy == "batched")
        for strategy in ("batched", "one at a time")
        if name != "no_sharing"
    }

    reward.score(job.prompts, job.responses)  # Warm both sides up, and count the tokens.
    scorer.score(encode()[:2])
    sharing = reward.stats.input_tokens / reward.stats.computed_tokens
    comparison = race(reward, job, plain | reuse, 25 if name == "short_pair" else rounds)
    comparison.agreement().require()
    over_plain, over_reuse = TARGETS[name]
    report.add("scoring", name, ceiling=Figure(sharing))
    report.add_speed_ups("scoring", name, comparison, plain=(plain, over_plain), reuse=(reuse, over_reuse))
    plotted[name.replace("_", " ")] = {"sharing_ceiling": sharing, "peer": asdict(comparison.speed_up(plain))}


def test_share_of_the_matmul_rate(scalar_model, race, report):
    """The baseline does as many operations in large matmuls. Rounds are short, so that both meet the same noise."""
    job, reward = PATTERNS["no-sharing"].make(4), sidebranch.load(scalar_model, device="cpu", templated=True)
    reward.score(job.prompts, job.responses)
    operations, placement = work_done(reward).operations, choose_placement("cpu", "float32", "torch")
    operations_a_matmul, matmuls = large_matmuls(placement)

    def repeat(matmul):
        for _ in range(int(operations // operations_a_matmul)):
            matmul()

    baselines = {f"kernel {index}": partial(repeat, matmul) for index, matmul in enumerate(matmuls)}
    comparison = race(reward, job, baselines, rounds=11)
    rate = operations / median(comparison.ours.seconds)
    report.add("hardware", "rate", measured=Figure(rate / 1e9, "GFLOP/s"))
    report.add("hardware", "sustained", measured=Figure.speed_up(comparison, at_least=0.8, unit="%"))
    report.add("hardware", "peak", measured=Figure(rate / measure_ceilings(placement).operations, "%", at_least=0.8))

"""Scoring speed beside transformers, from text to scores, with a cold prefix cache."""

from dataclasses import asdict
from functools import partial
from pathlib import Path

import pytest
from matplotlib.figure import Figure

import sidebranch
from sidebranch.benchmark.baselines.scoring import BaselineTokenizer, TransformersScorer
from sidebranch.benchmark.ceilings import large_matmuls, measure_ceilings, work_done
from sidebranch.benchmark.plot import draw_speed_ups
from sidebranch.benchmark.tolerances import within
from sidebranch.benchmark.workloads import PATTERNS, Workload
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.runtime.placement import choose_placement
from testing.baselines import score_reusing_kv
from testing.workloads import forking, rm_bench_sample

# Each job has the least speed-up wanted over the best plain peer, and over transformers with the KV reused by hand.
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
    if path := pytestconfig.getoption("--plot"):
        figure = Figure((6.5, 4.2), layout="constrained")
        draw_speed_ups(figure.subplots(), [workloads])
        figure.savefig(path, dpi=100)


@pytest.mark.parametrize("name", TARGETS)
def test_scoring(name, scalar_model, race, plotted, pytestconfig):
    """With no sharing the text is plain, so that not even a template's opening is shared."""
    job, templated = make_workload(name, pytestconfig), name == "no_sharing"
    reward = sidebranch.load(scalar_model, device="cpu", templated=templated)
    checkpoint = Checkpoint(scalar_model)
    scorer = TransformersScorer.load([checkpoint])
    encode = partial(BaselineTokenizer(checkpoint.tokenizer, templated).encode, job.prompts, job.responses)

    def reuse_prompts(batched):
        return score_reusing_kv(scorer.models[0], job.prompts, encode(), batched)

    plain = scorer.strategies(encode)
    expert = {
        f"prompt KV reused, {strategy}": partial(reuse_prompts, strategy == "batched")
        for strategy in ("batched", "one at a time")
        if name != "no_sharing"
    }

    scores = reward.score(job.prompts, job.responses)  # This and the next line also warm up.
    scorer.score(encode()[:2])
    stats, peer_scores = reward.stats, []

    def run_peer(score):
        peer_scores.append(score())

    peers = {strategy: partial(run_peer, score) for strategy, score in (plain | expert).items()}
    race.run(reward, job, peers, rounds=25 if name == "short_pair" else None)
    agreement, sharing = within(peer_scores, scores), stats.input_tokens / stats.computed_tokens
    agreement.require()
    race.report(f"{name}: {stats.input_tokens:,} tokens, ceiling {sharing:.2f}, difference {agreement.difference:.1e}")
    plotted[name.replace("_", " ")] = {"sharing_ceiling": sharing, "peer": asdict(race.over(plain)[1])}
    race.judge(*((group, target) for group, target in zip((plain, expert), TARGETS[name], strict=True) if group))


def test_share_of_the_matmul_rate(scalar_model, race):
    """The peer does as many operations in large matmuls. Rounds are short, so that both meet the same noise."""
    job, reward = PATTERNS["no-sharing"].make(4), sidebranch.load(scalar_model, device="cpu", templated=True)
    reward.score(job.prompts, job.responses)
    operations, placement = work_done(reward).operations, choose_placement("cpu", "float32", "torch")
    operations_a_matmul, matmuls = large_matmuls(placement)

    def repeat(matmul):
        for _ in range(int(operations // operations_a_matmul)):
            matmul()

    peers = {f"matmuls alone, kernel {index}": partial(repeat, matmul) for index, matmul in enumerate(matmuls)}
    race.run(reward, job, peers, rounds=11)
    rate, peak = operations / race.seconds, measure_ceilings(placement).operations
    race.report(f"no sharing: {rate / 1e9:.0f} GFLOP/s, {rate / peak:.0%} of the best single matmul; target 80%")
    race.judge((peers, 0.8))
    assert rate / peak >= 0.8

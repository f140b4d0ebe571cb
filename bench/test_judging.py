"""A rubric and a comparison on SmolLM2-135M, beside transformers. Our times run from text, and the peers' from ids."""

from functools import partial

import pytest
import torch

import sidebranch
from bench.models import MODEL
from sidebranch.api.building import prepare
from sidebranch.benchmark.baselines.judging import JudgingBaseline
from sidebranch.benchmark.baselines.scoring import CPU
from sidebranch.benchmark.timing import seconds
from sidebranch.benchmark.tolerances import within
from sidebranch.benchmark.workloads import PATTERNS
from testing.baselines import logits_reusing_kv

# Each has the least speed-up wanted over the best plain peer, and over transformers with the KV reused by hand.
TARGETS = {"judge": (12, 1.3), "compare": (2.5, None)}


@pytest.mark.parametrize("kind", TARGETS)
def test_judging(kind, race):
    keys, job = {"kind": kind, "model": MODEL, "device": "cpu", **PATTERNS[kind].settings}, PATTERNS[kind].make(1)
    reward, peer = sidebranch.load(keys), JudgingBaseline(kind, *prepare(keys), CPU, torch.float32)
    explained, stats, peer_scores = reward.explain(job.prompts, job.responses), reward.stats, []

    # A plain run takes minutes, so its best batching is chosen on one response's sequences.
    trials = {name: seconds(strategy) for name, strategy in peer.strategies(job, explained[:1]).items()}
    best = min(trials, key=trials.get)
    plain = {best: peer.strategies(job, explained)[best]}
    expert = {
        f"KV reused, {name}": partial(peer.score, job, explained, partial(logits_reusing_kv, batched=name == "batched"))
        for name in ("batched", "one at a time")
    }

    def run_peer(score):
        peer_scores.append(score())

    race.run(reward, job, {name: partial(run_peer, score) for name, score in (plain | expert).items()})
    agreement = within(peer_scores, [explanation.score for explanation in explained])
    agreement.require()
    race.report(f"{kind}: {stats}, difference {agreement.difference:.1e}")
    race.judge(*zip((plain, expert), TARGETS[kind], strict=True))

"""A rubric and a comparison on SmolLM2-135M, against transformers, which starts from our token ids."""

from functools import partial

import pytest
import torch

import sidebranch
from bench.models import MODEL
from performance.figures import Figure
from sidebranch.api.building import prepare
from sidebranch.benchmark.baselines.judging import JudgingBaseline
from sidebranch.benchmark.baselines.scoring import CPU
from sidebranch.benchmark.timing import seconds
from sidebranch.benchmark.workloads import PATTERNS
from testing.baselines import logits_reusing_kv

# Each has the least speed-up wanted over the best plain baseline, and over transformers with the KV reused by hand.
TARGETS = {"judge": (12, 1.3), "compare": (2.5, None)}


@pytest.mark.parametrize("kind", TARGETS)
def test_judging(kind, race, report):
    keys, job = {"kind": kind, "model": MODEL, "device": "cpu", **PATTERNS[kind].settings}, PATTERNS[kind].make(1)
    reward, baseline = sidebranch.load(keys), JudgingBaseline(kind, *prepare(keys), CPU, torch.float32)
    explained = reward.explain(job.prompts, job.responses)
    stats = reward.stats

    # A plain run takes minutes, so its best batching is chosen on one response's sequences.
    trials = {name: seconds(strategy) for name, strategy in baseline.strategies(job, explained[:1]).items()}
    best = min(trials, key=trials.get)
    plain = {best: baseline.strategies(job, explained)[best]}
    reuse = {
        f"KV reused, {name}": partial(
            baseline.score, job, explained, partial(logits_reusing_kv, batched=name == "batched")
        )
        for name in ("batched", "one at a time")
    }

    comparison = race(reward, job, plain | reuse)
    comparison.agreement().require()
    over_plain, over_reuse = TARGETS[kind]
    report.add("judges", kind, input=Figure(stats.input_tokens), computed=Figure(stats.computed_tokens))
    report.add_speed_ups("judges", kind, comparison, plain=(plain, over_plain), reuse=(reuse, over_reuse))

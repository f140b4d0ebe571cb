"""Four of Qwen3.5-0.8B's 24 layers, with random weights, beside transformers."""

from functools import partial

import pytest
import torch

import sidebranch
from bench.test_host import distinct_tokens
from performance.figures import TIMES, Figure
from sidebranch.benchmark.baselines.scoring import BaselineTokenizer, TransformersScorer
from sidebranch.benchmark.shapes import SHAPES, save_shape
from sidebranch.benchmark.timing import score_cold
from sidebranch.benchmark.tolerances import within
from sidebranch.benchmark.workloads import PATTERNS, WORDS
from sidebranch.checkpoints.checkpoint import Checkpoint
from testing.workloads import forking


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(SHAPES, "cut", SHAPES["Qwen3.5-0.8B"] | {"num_hidden_layers": 4, "vocab_size": 4096})
        save_shape("cut", folder := tmp_path_factory.mktemp("hybrid"), WORDS, torch.device("cpu"))
    return folder


@pytest.mark.parametrize(("pattern", "prompts", "target"), [("no-sharing", 6, 1.3), ("best-of-n", 1, 5.5)])
def test_beside_transformers(pattern, prompts, target, folder, race, report):
    reward, job = sidebranch.load(folder, device="cpu"), PATTERNS[pattern].make(prompts)
    encode = partial(BaselineTokenizer(Checkpoint(folder).tokenizer).encode, job.prompts, job.responses)
    baselines = TransformersScorer.load([Checkpoint(folder)]).strategies(encode)
    within(score_cold(reward, job), baselines["one at a time"]()).require()
    report.add_speed_ups("hybrid", pattern, race(reward, job, baselines), plain=(baselines, target))


def test_state_memory_does_not_grow_with_the_candidates(folder, report):
    pools = []
    for count in (16, 256):
        reward, job = sidebranch.load(folder, device="cpu"), forking(400, count, 16, within=16)
        sequences = [each.token_ids["reward"] for each in reward.explain(job.prompts, job.responses)]
        pools.append(sum(pool.nbytes for pool in reward.engine.runners[0].states))
        ratio = reward.stats.computed_tokens / distinct_tokens(sequences)
        tokens = Figure(ratio, TIMES, at_most=1.05)
        report.add("hybrid_states", str(count), memory=Figure(pools[-1] / 2**20, "MiB"), tokens=tokens)
    assert pools[0] == pools[1]

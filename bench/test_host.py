"""The host's share of the work, which is what bounds a small model on a GPU; and the time to start."""

import random
import subprocess
import sys
import time
from functools import partial
from itertools import pairwise
from statistics import median

import numpy as np
import pytest
import torch

import sidebranch
from performance.figures import TIMES, Figure
from sidebranch.benchmark.baselines.scoring import BaselineTokenizer
from sidebranch.benchmark.comparison import repeat
from sidebranch.benchmark.workloads import Pattern
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.planning.request import Generation, Readout, common_prefix
from sidebranch.planning.step import Phase
from sidebranch.runtime import memory
from sidebranch.runtime.decoder_runner import DecoderRunner
from sidebranch.runtime.job import Job
from testing import tiny


@pytest.mark.parametrize(
    ("name", "pattern", "target"),
    [
        ("shared", Pattern("scalar", (2000, 2000), 16, (200, 200), (16, 16)), 3),
        ("no_sharing", Pattern("scalar", (100, 100), 1, (200, 200), (1024, 1024)), 1),
    ],
)
def test_rendering_tokenising_and_planning(name, pattern, target, scalar_model, race, report, step_times):
    """Times a call without the forward pass, at a GPU's step size. The baseline only renders and tokenises."""
    job, reward = pattern.make(pattern.prompts[0]), sidebranch.load(scalar_model, device="cpu")
    baseline = BaselineTokenizer(Checkpoint(scalar_model).tokenizer)
    ours = [explanation.token_ids["reward"] for explanation in reward.explain(job.prompts, job.responses)]
    assert ours == [tokens.ids for tokens in baseline.encode(job.prompts, job.responses)]

    def render_and_tokenise():
        baseline.encode(job.prompts, job.responses)

    comparison = race(reward, job, {"transformers": render_and_tokenise}, rounds=9)
    report.add_speed_ups("host", name, comparison, plain=(["transformers"], target))


def test_wait_for_the_first_step(scalar_model, step_times, report):
    """A call ten times as long starts nearly as soon, in whatever order it comes, and computes no token twice."""
    reward, waits = sidebranch.load(scalar_model, device="cpu"), {2000: [], 20_000: []}
    for count, rounds in waits.items():
        job = Pattern("scalar", (400, 400), 8, (200, 200), (0, 0)).make(count // 8)
        order = random.Random(0).sample(range(count), count)
        prompts, responses = [job.prompts[index] for index in order], [job.responses[index] for index in order]
        distinct = distinct_tokens(result.token_ids["reward"] for result in reward.explain(prompts, responses))
        for _ in range(5):
            reward.clear_cache()
            step_times.clear()
            before, start = reward.stats.computed_tokens, time.perf_counter()
            reward.score(prompts, responses)
            rounds.append(step_times[0] - start)
            assert reward.stats.computed_tokens - before == distinct
    short, long = map(median, waits.values())
    report.add("large_input", "first_step", measured=Figure(long / short, TIMES, at_most=3), seconds=Figure(long, "s"))


def test_a_decode_step(tmp_path, monkeypatch, report):
    """Times the engine's work for a decode step of 256 rows, without the model's kernel launches."""
    folder, times, chance = tiny.save(tmp_path, tiny.make_model(head=False)), [], np.random.default_rng(0)

    def forward(runner, plan, inputs):
        if plan.phase is not Phase.DECODE:
            return {}
        times.append((time.perf_counter(), len(plan.tokens)))
        tokens = np.full(len(plan.tokens), 9, np.int32)
        tokens[chance.integers(len(tokens), size=ending)] = 3
        return {Readout.NEXT_TOKEN: torch.from_numpy(tokens)}

    monkeypatch.setattr(memory, "_CPU_DECODE_ROWS", 256)
    monkeypatch.setattr(memory, "_CPU_CACHE_TOKENS", 1 << 18)
    monkeypatch.setattr(DecoderRunner, "forward", forward)
    reward = sidebranch.load({"kind": "judge", "model": folder, "max_new_tokens": 128, "min_mass": 0}, device="cpu")
    draw = partial(chance.integers, 4, 300, dtype=np.int32)
    chats = [np.append(prompt, draw(128)) for prompt in draw((32, 256)) for _ in range(8)]
    for ending in (2, 0):
        times.clear()
        reward.clear_cache()
        with Job(reward.engine) as job:
            job.run([[Generation(np.append(chat, draw(40))) for chat in chats for _ in range(4)]])
        typical = 1000 * median(after - before for (before, rows), (after, _) in pairwise(times) if rows == 256)
        report.add("host_times", f"decode_{ending}_end", measured=Figure(typical, "ms", at_most=None if ending else 1))


def distinct_tokens(sequences):
    """Counts the nodes of the sequences' trie."""
    ordered = list(map(np.array, sorted(sequences)))
    return sum(map(len, ordered)) - sum(common_prefix(*pair) for pair in pairwise(ordered))


def test_help(report):
    run = partial(subprocess.check_output, [sys.executable, "-m", "sidebranch", "--help"])
    run()  # Warm up.
    report.add("host_times", "help", measured=Figure(median(repeat(run, 15).seconds), "s", at_most=0.3))

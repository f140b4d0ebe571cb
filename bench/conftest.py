import time
from functools import partial
from pathlib import Path

import pytest
import torch

from bench.models import MODEL, save_with_random_head
from performance.figures import Report
from sidebranch.benchmark.comparison import compare
from sidebranch.benchmark.machine import describe_machine
from sidebranch.planning.request import Readout
from sidebranch.runtime import memory
from sidebranch.runtime.decoder_runner import DecoderRunner
from sidebranch.runtime.placement import choose_placement

_FIGURES = pytest.StashKey[Report]()  # those of every benchmark whose checks have passed


def pytest_addoption(parser):
    parser.addoption("--rounds", type=int, default=3, help="timed rounds of each workload")
    parser.addoption("--figures", type=Path, help="where to write the figures as JSON")
    parser.addoption("--rm-bench", help="a *_filtered.json, or a folder of them, from THU-KEG/RM-Bench")
    parser.addoption("--hh-rlhf", help="harmless-base/test.jsonl.gz, from Anthropic/hh-rlhf")
    parser.addoption("--math500-answers", help="math500_qwen3_answers.json, from rasbt/reasoning-from-scratch")
    parser.addoption("--qwen-math", help="the folder evaluation/data, from QwenLM/Qwen2.5-Math")
    parser.addoption("--plot", help="where to draw the scoring jobs' speed-ups against their sharing ceilings")
    parser.addoption("--rm-bench-records", type=int, default=3, help="size of the seeded sample of each file")
    parser.addoption(
        "--vllm-block-size", type=int, action="append", help="vLLM's block size, by default 32; repeatable"
    )


@pytest.fixture(scope="session")
def scalar_model(tmp_path_factory):
    return save_with_random_head(tmp_path_factory.mktemp("smollm2-scalar"), MODEL)


@pytest.fixture
def step_times(monkeypatch):
    """Uses a GPU's step size, skips the model's forward pass, and returns the list of times at which steps ran."""
    times = []

    def forward(runner, plan, inputs):
        times.append(time.perf_counter())
        shapes = {Readout.HEAD: (1,), Readout.LOG_PROB: ()}
        return {kind: torch.full((len(reads.rows), *shapes[kind]), -2.0) for kind, reads in plan.reads.items()}

    monkeypatch.setattr(memory, "_CPU_STEP", memory._GPU_STEP)
    monkeypatch.setattr(DecoderRunner, "forward", forward)
    return times


@pytest.fixture
def rounds(pytestconfig):
    return pytestconfig.getoption("--rounds")


@pytest.fixture
def race(rounds):
    """Returns a function that alternates a reward's `score`, on cold caches, with each of the baselines."""

    def run(reward, job, baselines, rounds=rounds):
        score = partial(reward.score, job.prompts, job.responses, columns=job.columns)
        return compare(score, baselines, rounds, reset=reward.clear_cache)

    return run


@pytest.fixture
def report():
    return Report()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Keeps a benchmark's figures only if its checks pass, and then fails it if a figure misses its target."""
    yield
    if report := item.funcargs.get("report"):
        figures = item.config.stash.setdefault(_FIGURES, Report())
        figures.update(report)
        if path := item.config.getoption("--figures"):
            figures.write(path, describe_machine(choose_placement("auto", "auto", "auto")))
        if missed := report.missed_targets():
            pytest.fail("\n".join(missed), pytrace=False)


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section(f"sidebranch on the CPU, {torch.get_num_threads()} threads, in float32 unless stated")
    for table, row, columns in config.stash.get(_FIGURES, Report()).rows():
        cells = " | ".join(f"{column} {figure}" for column, figure in columns.items())
        terminalreporter.line(f"{table}, {row}: {cells}")

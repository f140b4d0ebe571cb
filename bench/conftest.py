import time

import pytest
import torch

from bench.models import MODEL, save_with_random_head
from bench.race import Race
from sidebranch.planning.request import Readout
from sidebranch.runtime import memory
from sidebranch.runtime.decoder_runner import DecoderRunner

_LINES = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--rounds", type=int, default=3, help="timed rounds of each workload")
    parser.addoption("--rm-bench", help="a *_filtered.json, or a folder of them, from THU-KEG/RM-Bench")
    parser.addoption("--hh-rlhf", help="harmless-base/test.jsonl.gz, from Anthropic/hh-rlhf")
    parser.addoption("--math500-answers", help="math500_qwen3_answers.json, from rasbt/reasoning-from-scratch")
    parser.addoption("--qwen-math", help="the folder evaluation/data, from QwenLM/Qwen2.5-Math")
    parser.addoption("--plot", help="where to draw the scoring jobs' speed-ups against their sharing ceilings")
    parser.addoption("--rm-bench-records", type=int, default=3, help="size of the seeded sample of each file")
    parser.addoption("--vllm-block-size", type=int, default=32, help="vLLM shares prefixes in blocks of this size")


@pytest.fixture(scope="session")
def scalar_model(tmp_path_factory):
    return save_with_random_head(tmp_path_factory.mktemp("smollm2-scalar"), MODEL)


@pytest.fixture
def step_times(monkeypatch):
    """Gives a CPU a GPU's steps, and leaves out the model's forward pass. It lists the time at which each step ran."""
    times = []

    def forward(runner, plan, inputs):
        times.append(time.perf_counter())
        shapes = {Readout.HEAD: (1,), Readout.LOG_PROB: ()}
        return {kind: torch.full((len(reads.rows), *shapes[kind]), -2.0) for kind, reads in plan.reads.items()}

    monkeypatch.setattr(memory, "_CPU_STEP", memory._GPU_STEP)
    monkeypatch.setattr(DecoderRunner, "forward", forward)
    return times


@pytest.fixture
def report(request):
    """Returns a function that adds a line to the closing summary."""
    return request.config.stash.setdefault(_LINES, []).append


@pytest.fixture
def race(benchmark, report, pytestconfig):
    return Race(benchmark, report, pytestconfig.getoption("--rounds"))


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section(f"sidebranch on the CPU, {torch.get_num_threads()} threads, in float32 unless stated")
    for line in config.stash.get(_LINES, []):
        terminalreporter.line(line)

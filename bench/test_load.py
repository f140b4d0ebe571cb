"""GRPO groups sent one sample at a time by `bench --model URL`, to our server and to vLLM's. All is on loopback."""

import random
from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import count

import pytest
from typer.testing import CliRunner

from bench.vllm_processes import VllmServer, each_setting
from performance.figures import Figure
from sidebranch.benchmark.clients import Clients
from sidebranch.benchmark.comparison import Comparison, Rounds
from sidebranch.benchmark.load import summarise
from sidebranch.cli.app import app
from testing import servers

JOB = "--workload", "grpo", "--prompts", 8, "--clients", 32
TRIAL = "--workload", "grpo", "--prompts", 1, "--clients", 32
OVER_VLLM = 1.5


@pytest.fixture
def send(monkeypatch):
    """Returns a function that runs one round of the command, and returns the timed round with all its replies."""
    sent = []
    send_all = Clients.send_all

    def recording(*arguments):
        sent.append(send_all(*arguments))
        return sent[-1]

    def run(server, flags, seed):
        random.seed(seed)  # The command draws its words from `random`, so a seed gives each server the same texts.
        arguments = ["bench", "--model", server.url, "--rounds", 1, *flags]
        with server.awake() if isinstance(server, VllmServer) else nullcontext():
            result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return sent[-1]

    monkeypatch.setattr(Clients, "send_all", recording)
    monkeypatch.delenv("SIDEBRANCH_API_KEY", raising=False)
    return run


def as_rounds(sent):
    return Rounds(
        [[outcome.reply.score for outcome in each.outcomes] for each in sent], [each.seconds for each in sent]
    )


def test_single_samples_on_both_servers(scalar_model, send, rounds, report, pytestconfig):
    """A short trial picks vLLM's fastest setting. The two servers then take turns, with the same new texts."""
    seeds = count()
    with ExitStack() as stack:
        start = partial(VllmServer, scalar_model, "float32")
        candidates = {
            str(setting): stack.enter_context(start(setting, "--runner", "pooling"))
            for setting in each_setting(pytestconfig)
        }
        ours = stack.enter_context(servers.as_a_command(scalar_model, "--device", "cpu", "--dtype", "float32"))
        for server in candidates.values():
            server.wait_until_ready()
        trial = {name: as_rounds([send(server, TRIAL, next(seeds))]) for name, server in candidates.items()}
        print(*(f"{name}: {each.seconds[0]:.2f} s" for name, each in trial.items()), sep="\n")
        contestants = {"sidebranch": ours, "vllm": candidates[Comparison(Rounds(), trial).fastest()]}
        sent = {name: [] for name in contestants}
        for _, seed in zip(range(rounds), seeds, strict=False):
            for name, server in contestants.items():
                sent[name].append(send(server, JOB, seed))
    for our_round, their_round in zip(*sent.values(), strict=True):
        Comparison(as_rounds([our_round]), {"vllm": as_rounds([their_round])}).agreement().require()
    for name, own in sent.items():
        figures = summarise(own)
        latency = {key: Figure(value, "s") for key, value in figures["request_latency"].items() if key != "calls"}
        report.add("load", name, throughput=Figure(figures["responses_per_second"]), **latency)
    comparison = Comparison(as_rounds(sent["sidebranch"]), {"vllm": as_rounds(sent["vllm"])})
    report.add("load", "sidebranch", speed=Figure.speed_up(comparison, at_least=OVER_VLLM))

"""Agents' rollouts: every turn's score beside vLLM, the host's share of that, and many concurrent `ascore` calls."""

import asyncio
import random
import time
from functools import partial
from statistics import median

import numpy as np
import pytest

import sidebranch
from bench.beside_vllm import SCALAR, compare_with_vllm, judged_on_vllm, save_models, start_engines
from bench.models import MODEL, OTHER_MODEL
from performance.figures import Figure
from sidebranch.benchmark.comparison import compare
from sidebranch.benchmark.timing import score_cold
from sidebranch.benchmark.workloads import Pattern, RandomText, rubric

OVER_VLLM = {"head": 1.6, "judge": 1.8}
MOST_HOST_TIME = 8  # `score_turns` may take this many times as long as `score` on the whole rollout.
LEAST_ASYNC_SHARE = 0.9


@pytest.fixture(scope="module")
def recipes(scalar_model):
    return {
        "head": {"kind": "scalar", "model": str(scalar_model)},
        "DPO": {"kind": "implicit", "model": MODEL, "reference": OTHER_MODEL},
        "judge": {"kind": "judge", "model": MODEL, "min_mass": 0, **rubric(6, 10)},
    }


@pytest.fixture(scope="module")
def engines(scalar_model, tmp_path_factory, pytestconfig):
    models = save_models(tmp_path_factory.mktemp("vllm"), scalar_model)
    with start_engines(models, "float32", pytestconfig) as started:
        yield started


def draw_rollouts(task_tokens, count, turns, tokens):
    """Returns a task and its rollouts. Each turn is a reply and a tool's result, of `tokens` each."""
    source = RandomText()
    roles = ("assistant", "tool") * turns
    task = source.text(task_tokens)
    return task, [[{"role": role, "content": source.text(tokens)} for role in roles] for _ in range(count)]


@pytest.mark.parametrize("name", OVER_VLLM)
def test_every_turn_beside_vllm(name, recipes, engines, rounds, report):
    """vLLM gets all the cuts in one batch, each after the one that it continues."""
    task, rollouts = draw_rollouts(512, count=4, turns=12, tokens=24)
    cuts = [rollout[:end] for rollout in rollouts for end in range(1, len(rollout), 2)]
    explained = sidebranch.load(recipes[name], device="cpu").explain(task, cuts)

    def read_head(engine):
        return engine.classify([explanation.token_ids["reward"] for explanation in explained])[:, SCALAR]

    theirs = judged_on_vllm(explained) if name == "judge" else read_head
    job = recipes[name], lambda reward: np.concatenate(reward.score_turns(task, rollouts)), theirs
    comparison = compare_with_vllm(job, "float32", engines, rounds)
    report.add_speed_ups("rollouts", name, comparison, vllm=(engines, OVER_VLLM[name]))


@pytest.mark.parametrize("name", ["head", "DPO", "judge"])
def test_the_hosts_time_for_a_hundred_turns(name, recipes, step_times, report, monkeypatch):
    """Times a call without the model's forward pass, which also lets the context have any length."""
    monkeypatch.setattr("sidebranch.rewards.setup.Setup.max_length", lambda *_, **__: 1 << 15)
    monkeypatch.setattr("sidebranch.runtime.memory._CPU_CACHE_BYTES", 8 << 30)  # No step touches this memory.
    reward, (task, rollouts) = sidebranch.load(recipes[name], device="cpu"), draw_rollouts(512, 1, 100, tokens=100)
    assert len(reward.score_turns(task, rollouts)[0]) == 100

    def cold(score):
        reward.clear_cache()
        return score(task, rollouts)

    comparison = compare(partial(cold, reward.score), {"turns": partial(cold, reward.score_turns)}, rounds=9)
    seconds = Figure(median(comparison.baselines["turns"].seconds), "s")
    report.add("rollout_host", name, seconds=seconds, cost=Figure.speed_up(comparison, at_most=MOST_HOST_TIME))


def test_concurrent_calls_of_one_sample(recipes, rounds, report):
    """The samples come shuffled, and each prompt must still be computed once."""
    job, reward = (
        Pattern("scalar", (128, 128), 8, (32, 32), (0, 0)).make(32),
        sidebranch.load(recipes["head"], device="cpu"),
    )
    order, computed, stalls = random.Random(0).sample(range(256), 256), {}, []

    def counted(name, work):
        before = reward.stats.computed_tokens
        scores = work()
        computed[name] = reward.stats.computed_tokens - before
        return scores

    async def watch_the_loop():
        while True:
            start = time.perf_counter()
            await asyncio.sleep(0.05)
            stalls.append(time.perf_counter() - start - 0.05)

    async def one_by_one():
        watcher = asyncio.create_task(watch_the_loop())
        scores = await asyncio.gather(*(reward.ascore(job.prompts[at], [job.responses[at]]) for at in order))
        watcher.cancel()
        return np.concatenate(scores)

    reward.score("Warm up.", ["Yes.", "No."])
    concurrently = partial(counted, "ascore", lambda: asyncio.run(one_by_one()))
    at_once = partial(counted, "score", lambda: score_cold(reward, job)[order])
    comparison = compare(concurrently, {"one call": at_once}, rounds, reset=reward.clear_cache)
    comparison.agreement().require()
    report.add_speed_ups("ascore", "ascore", comparison, speed=(["one call"], LEAST_ASYNC_SHARE))
    tokens = Figure(computed["ascore"] / computed["score"], "%", at_most=1.01)
    report.add("ascore", "ascore", tokens=tokens, longest_stall=Figure(1000 * max(stalls), "ms"))

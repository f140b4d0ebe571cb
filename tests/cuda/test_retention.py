"""Trainers send one sample at a time. A pool must keep the prompts that come back, and not grow for the others."""

import asyncio
import random
from contextlib import closing

import pytest

import sidebranch
from sidebranch.rewards.call import make_call
from sidebranch.runtime import background, memory
from sidebranch.serving.engines import LocalEngine
from tests.cuda.tensors import Launching, Placing

_PROMPT_TOKENS = 300
_SAMPLES = 8


@pytest.fixture
def reward(with_8b_kv, planned_only, card, monkeypatch):
    """A reward with Llama-3-8B's bytes of KV for each token, whose gigabytes of pool are never allocated."""

    def run_on_the_card(worker, run=background._Worker._run):
        with Placing(card), Launching(card):  # torch's modes belong to one thread.
            run(worker)

    monkeypatch.setattr(background._Worker, "_run", run_on_the_card)
    monkeypatch.setattr(memory.Pools, "fit", lambda *_: True)
    return sidebranch.load(with_8b_kv)


def batch(prompts):
    """Returns each prompt's samples, one prompt after another."""
    return [
        (f"{prompt:03}{' a' * _PROMPT_TOKENS}", f"{sample} a a") for prompt in prompts for sample in range(_SAMPLES)
    ]


def shuffled(samples):
    return random.Random(0).sample(samples, len(samples))


def distinct_tokens(reward, samples):
    """Counts the tokens of one call with all the samples, which computes each distinct token once."""
    before = reward.stats.computed_tokens
    reward.clear_cache()
    reward.score(*zip(*samples, strict=True))
    return reward.stats.computed_tokens - before


def test_ascore_keeps_the_prompts_of_shuffled_single_samples(reward):
    async def send(samples):
        for prompt, response in samples:
            await reward.ascore(prompt, [response])

    asyncio.run(send(samples := shuffled(batch(range(64)))))
    computed = reward.stats.computed_tokens
    assert 64 * _PROMPT_TOKENS < computed <= 1.1 * distinct_tokens(reward, samples)


@pytest.mark.parametrize("was_used", [False, True])
def test_a_server_computes_each_prompt_once_however_late_it_returns(reward, was_used):
    """Each prompt comes back only after all the others, so no hit ever suggests that the pool should grow."""
    samples = sorted(batch(range(64)), key=lambda sample: sample[1])
    if was_used:
        reward.score("a", ["b"])

    async def send(engine):
        calls = (make_call((), prompt, [response], None, traits=reward.traits) for prompt, response in samples)
        return sum([(await engine.score(call)).stats.computed_tokens for call in calls])

    with closing(LocalEngine(lambda: reward)) as engine:
        computed = asyncio.run(send(engine))
    assert 64 * _PROMPT_TOKENS < computed <= distinct_tokens(reward, samples)

"""The engine on streams that run work as late as they may, which exposes any missing dependency."""

import itertools
import random
import weakref
from collections import deque
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import sidebranch
from sidebranch.runtime import memory
from sidebranch.runtime import streams as device_streams
from sidebranch.runtime.streams import InlineStream
from testing import tiny


class DelayedWork:
    def __init__(self, stream, work, after):
        self.stream, self.work, self.after = stream, work, after

    def ready(self):
        if self.stream.chance and self.stream.chance.random() < 0.2:
            self.wait()
        return hasattr(self, "result")

    def wait(self):
        while not hasattr(self, "result"):
            self.stream.run_next()


class DelayingStream:
    """Runs work only when something waits for it; or with a `chance`, now and then when it is polled."""

    def __init__(self, device, chance=None):
        self.inline, self.chance, self.queue, self.deepest = InlineStream(device), chance, deque(), 0

    def submit(self, work, after=()):
        self.queue.append(DelayedWork(self, work, after))
        self.deepest = max(self.deepest, len(self.queue))
        return self.queue[-1]

    def run_next(self):
        launch = self.queue.popleft()
        for earlier in launch.after:
            earlier.wait()
        launch.result = self.inline.submit(launch.work).result

    def drain(self):
        while self.queue:
            self.run_next()


@pytest.fixture
def delay(monkeypatch):
    """From its call on, rewards load with delaying streams. Gives the list of them."""

    def start(seed=None):
        opened, chance = [], None if seed is None else random.Random(seed)
        monkeypatch.setattr(
            device_streams,
            "open_stream",
            lambda device, *_: opened.append(DelayingStream(device, chance)) or opened[-1],
        )
        return opened

    return start


@pytest.fixture
def load(checkpoint):
    policy, reference = checkpoint(head=False), checkpoint(head=False, seed=1)
    return lambda **options: sidebranch.load(policy, reference=reference, device="cpu", **options)


@pytest.mark.parametrize("streams", [True, False])
def test_late_work_gives_the_same_scores_while_slots_are_reused(streams, load, delay):
    job = tiny.candidates(prompts=8, prompt_words=60)
    expected = load().score(*job)
    opened = delay()
    reward = load(memory_limit=400_000, streams=streams)
    for _ in range(2):
        np.testing.assert_allclose(reward.score(*job), expected, atol=1e-4)

    used = [stream for stream in opened if stream.deepest]
    assert len(used) == (4 if streams else 1), "each model copies and scores"
    assert all(stream.deepest >= 2 for stream in used), "a step is planned while the one before has yet to run"
    assert not any(stream.queue for stream in opened)


def test_work_left_queued_by_an_interrupt_does_not_harm_the_next_call(load, delay):
    job = tiny.candidates(prompt_words=60)
    expected = load().score(*job)
    opened = delay()
    reward = load(memory_limit=400_000)

    def interrupt(share):
        if share > 0.3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        reward.score(*job, progress=interrupt)
    assert any(stream.queue for stream in opened)
    np.testing.assert_allclose(reward.score(*job), expected, atol=1e-4)


def assert_same_results(ours, expected):
    assert [result.token_ids for result in ours] == [result.token_ids for result in expected]
    np.testing.assert_allclose([result.score for result in ours], [result.score for result in expected], atol=1e-4)


@pytest.fixture
def crowded(monkeypatch):
    """A job that reuses every slot and batch index many times."""
    monkeypatch.setattr(memory, "_CPU_STEP", 96)
    monkeypatch.setattr(memory, "_CPU_CACHE_TOKENS", 600)
    monkeypatch.setattr(memory, "_CPU_DECODE_ROWS", 4)
    return tiny.candidates(prompts=2, responses=2)


SEEDS = (2, 11, 12)  # These include orders in which a missing event shows.
SHORT = {name: {"instruction": f"{name} answer ?"} for name in ("blue", "seven", "stone")}
SAMPLED = {"temperature": 0.9, "top_p": 0.9, "repetition_penalty": 1.3, "device": "cpu"}


@pytest.mark.parametrize(("seed", "streams"), [(None, True), (None, False), *((seed, True) for seed in SEEDS)])
@pytest.mark.parametrize("kind", ["one backbone", "two models", "critique"])
def test_late_work_gives_the_same_texts_and_scores(
    kind, seed, streams, structural, critique, checkpoint, crowded, delay
):
    if kind == "critique":
        path = critique(samples=3, instruction="because", **SAMPLED)
    else:
        model = {"model": checkpoint(seed=1)} if kind == "two models" else {}
        path = structural(branches=list(SHORT), branch=SHORT, **SAMPLED, **model)
    expected = sidebranch.load(path).explain(*crowded)
    opened = delay(seed)
    assert_same_results(sidebranch.load(path, streams=streams).explain(*crowded), expected)
    wanted = (6 if kind == "two models" else 4) if streams else 1
    assert sum(stream.deepest > 0 for stream in opened) == wanted
    assert not any(stream.queue for stream in opened)


def test_release_frees_the_pool_while_an_interrupts_traceback_is_held(structural, crowded, delay):
    delay()
    reward = sidebranch.load(structural(branches=list(SHORT), branch=SHORT, **SAMPLED))
    with pytest.raises(ZeroDivisionError) as held:
        reward.score(*crowded, progress=lambda share: 1 / (share < 0.3))
    pool = weakref.ref(reward.engine.runners[0].kv[0].keys)
    reward.release()
    assert held.tb
    assert pool() is None


def test_live_streams_never_share_one_of_torchs_streams(monkeypatch):
    handles, device = itertools.cycle(range(32)), torch.device("cuda", 0)
    monkeypatch.setattr(torch.cuda, "Stream", lambda *_, **__: Mock(cuda_stream=next(handles)))
    monkeypatch.setattr(torch.cuda, "current_stream", Mock())
    monkeypatch.setattr(device_streams, "_HOLDERS", weakref.WeakValueDictionary())
    kept = [device_streams.open_stream(device) for _ in range(32)]
    with pytest.raises(sidebranch.InputError, match="hold all of torch's CUDA streams"):
        device_streams.open_stream(device)
    del kept[7]
    assert device_streams.open_stream(device)._stream.cuda_stream == 7


def test_the_delaying_streams_notice_a_missing_event(structural, crowded, delay, monkeypatch):
    path = structural(branches=list(SHORT), branch=SHORT, **SAMPLED)
    expected, errors = sidebranch.load(path).score(*crowded), []
    monkeypatch.setattr("sidebranch.runtime.model_runner.conflict", lambda *_: False)
    for seed in SEEDS:
        delay(seed)
        errors.append(np.abs([result.score for result in sidebranch.load(path).explain(*crowded)] - expected).max())
    assert max(errors) > 1e-3

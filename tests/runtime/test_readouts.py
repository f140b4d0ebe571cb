"""Remembered read-outs are those that the model would give, whatever was asked before."""

import random
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import sidebranch
from sidebranch.errors import RowError
from sidebranch.planning.request import Readout, Request
from sidebranch.runtime import readouts
from sidebranch.runtime.job import Job


@pytest.fixture
def engine(checkpoint):
    return sidebranch.load(checkpoint(head=False), reference=checkpoint(head=False, seed=1), dtype="float32").engine


def run(engine, requests):
    with Job(engine) as job:
        return [row if isinstance(row, RowError) else row[0] for row in job.run([[each] for each in requests])]


def ask(tokens, positions, targets=None, model=0):
    targets = np.array([7] * len(positions) if targets is None else targets, np.int32)
    return Request(np.array(tokens, np.int32), Readout.LOG_PROB, positions, 0, targets, model, grows_from=len(tokens))


@pytest.mark.parametrize("capacity", [2000, 1 << 20])
def test_requests_that_differ_in_anything_get_their_own_values(capacity, engine, monkeypatch):
    monkeypatch.setattr(readouts, "_CAPACITY", capacity)
    monkeypatch.setattr(readouts, "_BLOCK", 4)
    engine.readouts, generator = readouts.ReadoutCache(), random.Random(0)

    def draw(length):
        tokens = [5 + (generator.random() < 0.03) for _ in range(length)]
        positions = [at for at in range(length) for _ in range(1 + (at == 4)) if at % 3 or generator.random() < 0.03]
        targets = [7 + (generator.random() < 0.03) for _ in positions]
        return ask(tokens, positions, targets, model=generator.random() < 0.2)

    for _ in range(12):
        requests = list(map(draw, sorted(generator.choices(range(1, 14), k=25))))
        plain = run(engine, [replace(request, grows_from=0) for request in requests])
        for found, right in zip(run(engine, requests), plain, strict=True):
            np.testing.assert_allclose(found, right, atol=1e-5, strict=True)
    assert 0 < engine.readouts._values._entries.currsize <= capacity


def test_a_value_larger_than_the_cache_is_skipped():
    cache = readouts.SharedCache(3, len)
    cache.update([(b"small", "ab"), (b"large", "abcd")])
    assert (cache.get(b"small"), cache.get(b"large")) == ("ab", None)


def test_a_cache_of_small_values_stays_within_its_capacity():
    capacity = 1 << 20
    tracemalloc.start()
    try:
        cache = readouts.SharedCache(capacity, readouts._size)
        cache.update((number.to_bytes(32), np.zeros((16, 1), np.float32)) for number in range(10_000))
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert capacity / 2 < held <= capacity


def test_nested_requests_ask_for_each_position_once(engine):
    cuts = [ask(range(5, 5 + 4 * turns), [at for at in range(4 * turns) if at % 4 > 1]) for turns in range(1, 6)]
    answers = engine.readouts.look_up(cuts, models=[0])
    assert [position for answer in answers for position in answer.request.positions] == cuts[-1].positions


def test_a_refused_request_fails_no_request_but_those_that_continue_it(engine):
    requests = [ask([5, 6, 10_000], [0]), ask([5, 6, 10_000, 8], [0, 2]), ask([5, 6, 7, 8, 9], [0, 2, 4])]
    assert list(map(type, run(engine, requests))) == [RowError, RowError, np.ndarray]

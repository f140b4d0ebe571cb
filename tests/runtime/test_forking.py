"""A forked child scores, or says why it cannot. It never hangs."""

import multiprocessing
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import sidebranch
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.runtime import forking
from testing import reference, tiny
from testing.waiting import wait_until

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork") or torch.cuda.is_available(), reason="needs fork, and a CPU engine"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]

JOB = tiny.candidates(prompts=4, prompt_words=100)  # This is enough work for the kernels to use their threads.


def in_a_child(*functions):
    """Returns what each function gives in one forked child, or the message of its `ModelError`."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def attempt(function):
        try:
            return function()
        except sidebranch.ModelError as error:
            return str(error)

    child = multiprocessing.get_context("fork").Process(target=lambda: sender.send(list(map(attempt, functions))))
    child.start()
    sender.close()
    try:
        assert receiver.poll(30), "the child hangs"
        return receiver.recv()
    finally:
        child.kill()
        child.join()


@pytest.fixture(scope="module")
def right(checkpoint):
    return pytest.approx(reference.scalar_scores(checkpoint(), *JOB), abs=1e-4)


@pytest.fixture
def two_threads(monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")  # Trainers set it, and then tokenizers ignores a fork.
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("two_threads")
def test_after_the_parent_has_scored_a_child_scores_and_loads_with_all_its_threads(scalar, checkpoint, right):
    assert scalar.score(*JOB) == right
    scalar.clear_cache()
    results = in_a_child(
        lambda: scalar.score(*JOB),
        lambda: sidebranch.load(checkpoint(), dtype="bfloat16").score(*JOB).shape,
        torch.get_num_threads,
    )
    assert results == [right, (len(JOB[0]),), 2]
    assert (scalar.score(*JOB), torch.get_num_threads()) == (right, 2)


@pytest.mark.usefixtures("two_threads")
def test_where_openmp_cannot_end_its_threads_a_child_scores_on_one(scalar, right, monkeypatch):
    monkeypatch.setattr(forking, "_find_openmp_pause", lambda: None)
    scalar.score(*JOB)
    assert in_a_child(lambda: scalar.score(*JOB), torch.get_num_threads) == [right, 1]


def test_a_child_forked_while_a_thread_scores_is_told_so_and_can_load_the_reward_again(held, right):
    with ThreadPoolExecutor(1) as pool:
        scores = pool.submit(held.score, *JOB)
        try:
            wait_until(lambda: held.plans)
            *refusals, reloaded = in_a_child(
                lambda: held.score(*JOB), held.release, lambda: pickle.loads(pickle.dumps(held)).score(*JOB)
            )
        finally:
            held.let.release(10_000)
    assert all("was in use when this process was forked" in refusal and "'spawn'" in refusal for refusal in refusals)
    assert [scores.result(), reloaded, *in_a_child(lambda: held.score(*JOB))] == [right] * 3


def test_a_child_forked_while_a_thread_loads_can_load(checkpoint, right, monkeypatch):
    read, parent = Checkpoint._read_tokenizer, os.getpid()
    is_reading, may_go_on = threading.Event(), threading.Event()

    def read_slowly(*arguments):
        if os.getpid() == parent:
            is_reading.set()
            may_go_on.wait(60)
        return read(*arguments)

    monkeypatch.setattr(Checkpoint, "_read_tokenizer", read_slowly)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(sidebranch.load, checkpoint())
        try:
            assert is_reading.wait(60)
            assert in_a_child(lambda: sidebranch.load(checkpoint()).score(*JOB)) == [right]
        finally:
            may_go_on.set()


def test_a_reward_on_a_gpu_is_refused_in_a_child(scalar):
    [runner] = scalar.engine.runners
    runner.resources = replace(runner.resources, device=torch.device("cuda", 0))
    assert "CUDA does not survive a fork" in in_a_child(lambda: scalar.score(*JOB))[0]

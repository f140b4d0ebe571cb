"""The engine's contract: requests of any read-out go in at any time, and a job's failure stays with that job."""

import signal
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import transformers

import sidebranch
from sidebranch import InputError
from sidebranch.api.building import prepare
from sidebranch.checkpoints.head_layouts import find_head
from sidebranch.planning.request import Readout, Request
from sidebranch.runtime import memory
from sidebranch.runtime.job import Job
from sidebranch.runtime.loading import Role
from testing import reference, tiny
from testing.waiting import wait_until
from tests.planning.strategies import ints
from tests.runtime.test_engine import assert_no_slot_is_lost

assert_same = partial(np.testing.assert_allclose, atol=1e-4, rtol=0)
JOB, OTHER_JOB = tiny.candidates(prompt_words=80), tiny.candidates(seed=1, prompt_words=80)


@pytest.fixture
def small_steps(monkeypatch):
    monkeypatch.setattr(memory, "_CPU_STEP", 16)


@pytest.fixture
def reward(checkpoint, small_steps):
    return sidebranch.load(checkpoint(), device="cpu")


def drain(engine):
    while engine.has_work:
        engine.step()


def last_token(tokens):
    return Request(ints(tokens), Readout.HEAD, [len(tokens) - 1])


def test_every_read_out_at_scattered_positions_equals_transformers(tmp_path, small_steps):
    classifier = tiny.make_model()
    classifier.lm_head = torch.nn.Linear(48, 352, bias=False)
    folder = tiny.save(tmp_path, classifier)
    _, setup = prepare(folder, device="cpu")
    readouts = {Readout.HEAD, Readout.HIDDEN, Readout.LOG_PROB}
    [handle] = setup.load_models([Role(setup.model, readouts, head=find_head(setup.checkpoint, None))])
    model = handle.number
    engine = setup.engine
    sequences, positions, targets = (
        [[*range(5, 30), token, 7, 9] for token in (40, 41)],
        [0, 17, 17, 25, 27],
        [8, 9, 3, 3, 1],
    )
    futures = engine.submit(
        [
            Request(ints(tokens), readout, positions, 0, ints(targets) if readout is Readout.LOG_PROB else None, model)
            for tokens in sequences
            for readout in (Readout.HEAD, Readout.LOG_PROB, Readout.HIDDEN, Readout.EMBEDDING)
        ]
    )
    drain(engine)
    results = iter(future.result(0) for future in futures)
    for tokens in sequences:
        with torch.no_grad():
            hidden = classifier.model(torch.tensor([tokens])).last_hidden_state[0, positions]
            log_probs = classifier.lm_head(hidden).log_softmax(-1)[range(5), targets]
            for expected in (classifier.score(hidden), log_probs, hidden, torch.nn.functional.normalize(hidden)):
                assert_same(next(results), expected)
    assert engine.stats.computed_tokens == reference.distinct_tokens(sequences)


def test_a_read_out_through_an_adapter_equals_peft(checkpoint, structural, tmp_path):
    import peft

    folder = checkpoint(tie_word_embeddings=True, **tiny.STOPS)
    adapter = tiny.save_adapter(tmp_path / "lora", folder)
    engine = sidebranch.load(structural(branches=["style"], branch={"style": {"adapter": adapter}})).engine
    plain = Request(ints(range(5, 25)), Readout.HIDDEN, [3, 19])
    [[base, adapted]] = Job(engine).run([[plain, replace(plain, adapter=1)]])
    model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(folder), adapter)
    with torch.no_grad():
        assert_same(adapted, model(torch.arange(5, 25)[None], output_hidden_states=True).hidden_states[-1][0, [3, 19]])
    assert np.abs(base - adapted).max() > 0.01


def test_a_request_may_be_submitted_between_steps_and_shares_what_is_cached(reward, checkpoint):
    engine, first, second = reward.engine, [*range(5, 60), 70], [*range(5, 60), 71]
    [early] = engine.submit([replace(last_token(first), prompt_length=55)])
    engine.step()
    assert not early.done()
    [late] = engine.submit([last_token(second)])
    drain(engine)
    assert_same([early.result(0)[0, 0], late.result(0)[0, 0]], reference.head_values(checkpoint(), [first, second]))
    assert engine.stats.computed_tokens == 57


def test_the_pool_grows_under_one_job_while_another_is_running(checkpoint, small_steps, monkeypatch):
    monkeypatch.setattr(memory, "_CPU_CACHE_TOKENS", 8)
    engine, sequences = sidebranch.load(checkpoint(), device="cpu").engine, [[*range(5, 45)], [*range(5, 200)]]
    futures = engine.submit([last_token(sequences[0])])
    engine.step()
    futures += engine.submit([last_token(sequences[1])])
    drain(engine)
    assert_same([future.result(0)[0, 0] for future in futures], reference.head_values(checkpoint(), sequences))


def test_a_cancelled_job_stops_computing_and_refuses_more(reward):
    job = Job(reward.engine)
    [[future]] = job.submit([[last_token(range(5, 300))]])
    reward.engine.step()
    job.cancel()
    drain(reward.engine)
    assert isinstance(future.exception(0), CancelledError)
    with pytest.raises(CancelledError):
        job.run([[last_token([5])]])
    assert reward.stats.computed_tokens == 16
    assert_no_slot_is_lost(reward)


def test_clearing_the_cache_in_mid_call_loses_nothing(reward, checkpoint):
    actions = iter([reward.clear_cache, reward.release])
    assert_same(
        reward.score(*JOB, progress=lambda _: next(actions, int)()), reference.scalar_scores(checkpoint(), *JOB)
    )
    assert next(actions, None) is None


def test_a_progress_callback_holds_no_lock(reward, checkpoint):
    inner = []

    def score_on_another_thread(share):
        if not inner:
            with ThreadPoolExecutor(1) as thread:
                inner.append(thread.submit(reward.score, *OTHER_JOB).result(60))

    assert_same(reward.score(*JOB, progress=score_on_another_thread), reference.scalar_scores(checkpoint(), *JOB))
    assert_same(inner[0], reference.scalar_scores(checkpoint(), *OTHER_JOB))


def test_calls_from_two_threads_share_a_step(checkpoint):
    reward, plans = sidebranch.load(checkpoint(), device="cpu"), []
    [runner], meeting = reward.engine.runners, threading.Barrier(2, timeout=60)
    launch, submit = runner.launch, reward.engine.submit
    runner.launch = lambda plan: plans.append(plan) or launch(plan)
    reward.engine.submit = lambda *arguments: (submit(*arguments), meeting.wait())[0]
    with ThreadPoolExecutor(2) as threads:
        scores = list(threads.map(lambda response: reward.score("river", [response])[0], ["yes", "no"]))
    assert_same(scores, reference.scalar_scores(checkpoint(), ["river"] * 2, ["yes", "no"]))
    assert [len(plan.read_rows) for plan in plans] == [2]


@pytest.mark.parametrize("kind", ["scalar", "critique"])
def test_an_interrupt_in_a_shared_step_leaves_the_other_call_whole(kind, checkpoint, critique, small_steps):
    model = checkpoint() if kind == "scalar" else critique(samples=2, instruction="because")
    job = tiny.candidates(prompts=1, responses=2)
    expected, reward = sidebranch.load(model, device="cpu").score(*job), sidebranch.load(model, device="cpu")
    [runner], caller, other = reward.engine.runners, threading.get_ident(), []
    forward = runner.forward

    def interrupted(plan, inputs):
        if threading.get_ident() == caller and not other:
            other.append(thread.submit(reward.score, *job))
            wait_until(lambda: len(reward.engine._submissions) == 2)
        elif threading.get_ident() == caller and runner.counts.steps > 8:
            raise KeyboardInterrupt
        return forward(plan, inputs)

    runner.forward = interrupted
    with ThreadPoolExecutor(1) as thread, pytest.MonkeyPatch.context() as patch:
        patch.setattr("sidebranch.runtime.engine._POLL_SECONDS", 30)  # The other thread steps only once it is woken.
        with pytest.raises(KeyboardInterrupt):
            reward.score(*JOB)
        assert_same(other[0].result(20), expected)
    assert_no_slot_is_lost(reward)


def test_one_threads_bad_input_leaves_the_others_whole(reward, checkpoint):
    def score(index):
        return reward.score(*(JOB if index % 2 else (["a", "b"], ["c", "stone " * 2000])))

    with ThreadPoolExecutor(4) as threads:
        futures = [threads.submit(score, index) for index in range(4)]
    for bad, good in zip(futures[::2], futures[1::2], strict=True):
        assert isinstance(bad.exception(), InputError)
        assert_same(good.result(), reference.scalar_scores(checkpoint(), *JOB))


def test_a_signal_handlers_error_reaches_the_caller(reward, checkpoint, monkeypatch):
    def handler(*_):
        raise LookupError("out of time")

    [runner], previous = reward.engine.runners, signal.signal(signal.SIGUSR1, handler)
    launch, signals = runner.launch, [signal.SIGUSR1]
    monkeypatch.setattr(runner, "launch", lambda plan: (signals and signal.raise_signal(signals.pop()), launch(plan)))
    try:
        with pytest.raises(LookupError, match="out of time"):
            reward.score(*JOB)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert_same(reward.score(*JOB), reference.scalar_scores(checkpoint(), *JOB))


@pytest.mark.parametrize("kind", ["scalar", "structural"])
def test_a_call_ends_though_an_interrupt_cost_it_its_callbacks(kind, checkpoint, structural, monkeypatch):
    reward = sidebranch.load(checkpoint() if kind == "scalar" else structural())
    expected = reward.score(*JOB)
    monkeypatch.setattr(Job, "_notify", lambda *_: None)
    monkeypatch.setattr("sidebranch.runtime.job._PAUSE_SECONDS", 0.01)
    assert_same(reward.score(*JOB), expected)


def test_an_empty_call_leaves_nothing_queued(reward):
    assert not len(reward.score([], []))
    assert not reward.engine.has_work

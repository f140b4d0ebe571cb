"""Nothing about how a job is run may change its scores."""

import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

import sidebranch
from sidebranch import InputError, ModelError
from sidebranch.runtime import memory
from testing import reference, tiny

assert_same = partial(np.testing.assert_allclose, atol=1e-4, rtol=0)
JOB = tiny.candidates(prompt_words=80)


@pytest.fixture(params=["scalar", "implicit"])
def load(request, checkpoint):
    if request.param == "scalar":
        return partial(sidebranch.load, checkpoint("qwen2"), dtype="float32")
    return partial(sidebranch.load, checkpoint("qwen2", head=False), reference="none", dtype="float32")


def runner_of(reward):
    return reward.engine.runners[0]


def assert_no_slot_is_lost(reward):
    assert reward.engine.schedulers
    for scheduler in reward.engine.schedulers.values():
        assert scheduler.cache.free_slots + scheduler.cache.cached_tokens == scheduler.budget.cache_tokens


def test_order_and_batch_mates_change_no_score(load):
    reward = load()
    together = reward.score(*JOB)
    order = random.Random(0).sample(range(len(together)), len(together))
    reward.clear_cache()
    assert_same(reward.score(*([column[index] for index in order] for column in JOB)), together[order])
    for prompt, response, score in zip(*JOB, together, strict=True):
        reward.clear_cache()
        assert_same(reward.score(prompt, [response]), [score])


@pytest.mark.parametrize("step", [1, 7, 64])
def test_the_step_budget_changes_no_score_and_recomputes_nothing(step, load, monkeypatch):
    whole = load(device="cpu").explain(*JOB)
    monkeypatch.setattr(memory, "_CPU_STEP", step)
    reward = load(device="cpu")
    scores = reward.score(*JOB)
    assert_same(scores, [item.score for item in whole])
    sequences = [item.token_ids["reward"] for item in whole]
    assert reward.stats.computed_tokens == reference.distinct_tokens(sequences)
    assert reward.stats.input_tokens == sum(map(len, sequences))
    assert len(set(zip(*JOB, scores, strict=True))) == len(set(zip(*JOB, strict=True))) < len(scores)


def test_a_warm_cache_saves_work_and_changes_no_score(load):
    reward = load()
    cold, first = reward.score(*JOB), reward.stats.computed_tokens
    assert_same(reward.score(*JOB), cold)
    assert reward.stats.computed_tokens - first < first / 2
    for forget in (reward.clear_cache, reward.release):
        forget()
        before = reward.stats.computed_tokens
        assert_same(reward.score(*JOB), cold)
        assert reward.stats.computed_tokens - before == first


def test_a_job_far_larger_than_the_memory_limit_gives_the_same_scores(load):
    job, limit = tiny.candidates(prompts=30, prompt_words=80), 200_000
    reward = load(memory_limit=limit)
    for _ in range(2):
        assert_same(reward.score(*job), load().score(*job))
    runner = runner_of(reward)
    budget, kv = runner.budget, runner.kv[0]
    assert kv.keys.nbytes + kv.values.nbytes < limit
    assert budget.step_tokens < 80 < budget.cache_tokens < reward.stats.computed_tokens / 10
    assert_no_slot_is_lost(reward)


def test_a_sequence_that_cannot_fit_the_memory_limit_is_refused_with_what_it_needs(load):
    reward = load(memory_limit=100_000)
    with pytest.raises(InputError, match=r"response 1: \d+ tokens need \d+ bytes, but memory_limit is 100000"):
        reward.score("a", ["a", "a " * 500])
    assert_same(reward.score("a", ["a"]), load().score("a", ["a"]))


def test_the_pool_grows_for_a_longer_sequence(load, monkeypatch):
    expected = load(device="cpu").score(*JOB)
    monkeypatch.setattr(memory, "_CPU_STEP", 16)
    monkeypatch.setattr(memory, "_CPU_CACHE_TOKENS", 8)
    reward = load(device="cpu")
    reward.score("a", ["a"])
    assert runner_of(reward).budget.cache_tokens < 80
    assert_same(reward.score(*JOB), expected)


def test_release_frees_the_pool_at_once(load):
    reward = load()
    reward.score(*JOB)
    pool = weakref.ref(runner_of(reward).kv[0].keys)
    reward.release()
    assert pool() is None


@pytest.mark.parametrize("failure", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("calls", [0, 5, 30])
def test_a_failure_in_mid_step_leaves_no_false_cache_entry(failure, calls, load, monkeypatch):
    expected = load(device="cpu").score(*JOB)
    monkeypatch.setattr(memory, "_CPU_STEP", 64)
    reward = load(device="cpu")
    reward.score("warm", ["up"])
    ops = runner_of(reward).model.ops
    linear, remaining = ops.linear, iter(range(calls))

    def failing(*arguments):
        if next(remaining, None) is None:
            raise failure
        return linear(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(ops, "linear", failing)
        with pytest.raises(failure):
            reward.score(*JOB)
    assert_same(reward.score(*JOB), expected)
    assert_no_slot_is_lost(reward)


def test_threads_may_share_a_reward(load):
    jobs = [tiny.candidates(seed=seed % 4) for seed in range(12)]
    reward, alone = load(memory_limit=400_000), load()
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda job: reward.score(*job), jobs))
    for job, scores in zip(jobs, results, strict=True):
        assert_same(scores, alone.score(*job))
    assert reward.stats.input_tokens == alone.stats.input_tokens


def test_a_trainers_modes_neither_reach_the_engine_nor_change(load):
    expected, state = load(device="cpu").score(*JOB), torch.get_rng_state()
    reward = load(device="cpu")
    with torch.inference_mode(), torch.autocast("cpu", dtype=torch.bfloat16):
        assert_same(reward.score(*JOB), expected)
    assert_same(reward.score(*JOB), expected)
    assert torch.is_grad_enabled()
    assert torch.equal(torch.get_rng_state(), state)


def test_progress_rises_to_one(load):
    shares = []
    load(memory_limit=400_000).score(*JOB, progress=shares.append)
    assert len(shares) > 3
    assert shares == sorted(set(shares))
    assert shares[-1] == 1


def test_float16_overflow_is_an_error_that_suggests_bfloat16(tmp_path):
    model = tiny.make_model()
    model.model.layers[0].mlp.down_proj.weight.data *= 1e5
    folder = tiny.save(tmp_path, model)
    with pytest.raises(ModelError, match="bfloat16"):
        sidebranch.load(folder, dtype="float16").score(*JOB)
    assert np.isfinite(sidebranch.load(folder, dtype="bfloat16").score(*JOB)).all()


def test_nan_weights_are_an_error_and_not_a_score(tmp_path):
    model = tiny.make_model()
    model.score.weight.data[0, 0] = torch.nan
    with pytest.raises(ModelError, match="not finite"):
        sidebranch.load(tiny.save(tmp_path, model)).score(*JOB)


def test_a_token_past_the_embeddings_is_refused(checkpoint):
    with pytest.raises(InputError, match="only 270 embeddings"):
        sidebranch.load(checkpoint(vocab_size=270)).score(*JOB)

"""Nothing about how a job is run may change its texts or its scores."""

import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

import sidebranch
from sidebranch import InputError, ModelError
from sidebranch.planning import generation
from sidebranch.planning.step import Phase
from sidebranch.runtime import memory
from sidebranch.runtime.decoder_runner import DecoderRunner
from testing import reference, tiny
from tests.runtime.test_engine import assert_no_slot_is_lost
from tests.runtime.test_streams import SAMPLED, SHORT, assert_same_results

JOB = tiny.candidates(prompts=3, responses=2)


@pytest.fixture(params=["structural", "critique"])
def load(request, structural, critique):
    if request.param == "critique":
        return partial(sidebranch.load, critique(samples=3, instruction="because", **SAMPLED))
    return partial(sidebranch.load, structural(branches=list(SHORT), branch=SHORT, **SAMPLED))


def test_the_same_seed_gives_the_same_text_in_any_batch(load):
    reward = load()
    together = reward.explain(*JOB)
    assert len({text for explanation in together for text in explanation.texts.values()}) > 20
    order = random.Random(0).sample(range(len(together)), len(together))
    assert_same_results(
        reward.explain(*([column[at] for at in order] for column in JOB)), [together[at] for at in order]
    )
    for prompt, response, expected in zip(*JOB, together, strict=True):
        reward.clear_cache()
        assert_same_results(reward.explain(prompt, [response]), [expected])
    assert len({(*pair, explanation.score) for *pair, explanation in zip(*JOB, together, strict=True)}) == len(
        set(zip(*JOB, strict=True))
    )
    np.testing.assert_allclose(reward.score(*JOB), [explanation.score for explanation in together], atol=1e-4)


def test_another_seed_gives_other_text(critique):
    first, second = (sidebranch.load(critique(samples=2, seed=seed)).explain("a", ["b"])[0].texts for seed in (0, 1))
    assert len({*first.values(), *second.values()}) == 4


def test_sampled_tokens_follow_the_models_softmax(critique, checkpoint):
    """The second token's draw must also be independent of the first's."""
    path = critique(samples=1024, temperature=0.25, max_new_tokens=2, min_new_tokens=2, instruction="because")
    sequences = np.array(list(sidebranch.load(path).explain("a", ["b"])[0].token_ids.values()))
    model, stops = (
        reference.language_model(checkpoint(tie_word_embeddings=True, **tiny.STOPS)),
        tiny.STOPS["eos_token_id"],
    )
    for position in (-3, -2):
        with torch.no_grad():
            logits = model(torch.tensor(sequences[:, :position]), logits_to_keep=1).logits[:, 0]
        logits[:, stops] = -torch.inf
        expected = (logits / 0.25).softmax(-1).sum(0).numpy()
        reference.assert_counts_fit(np.bincount(sequences[:, position], minlength=len(expected)), expected)


def test_a_pool_a_tenth_of_what_the_job_would_like_gives_the_same_results(load, monkeypatch):
    job, roomy = tiny.candidates(prompts=15, responses=2), load()
    expected = roomy.explain(*job)
    monkeypatch.setattr(generation, "_RESERVATION", 7)
    reward = load(memory_limit=190_000)
    assert_same_results(reward.explain(*job), expected)
    wanted = reference.distinct_tokens(
        ids for explanation in expected for name, ids in explanation.token_ids.items() if name != "reward"
    )
    assert reward.engine.runners[0].budget.cache_tokens < wanted / 10
    assert reward.stats.generated_tokens == roomy.stats.generated_tokens
    assert_no_slot_is_lost(reward)
    assert_no_slot_is_lost(roomy)


def test_evicted_text_is_recomputed(load, monkeypatch):
    roomy = load()
    expected = roomy.explain(*JOB)
    monkeypatch.setattr(generation, "_RESERVATION", 1)
    monkeypatch.setattr(memory, "_CPU_STEP", 16)
    monkeypatch.setattr(memory, "_CPU_CACHE_TOKENS", 1)
    reward = load()
    assert_same_results(reward.explain(*JOB), expected)
    assert reward.stats.computed_tokens > roomy.stats.computed_tokens
    assert_no_slot_is_lost(reward)


def test_a_sequence_that_cannot_fit_the_memory_limit_is_refused_before_any_work(load):
    reward = load(memory_limit=150_000)
    with pytest.raises(InputError, match=r"response 1: \d+ tokens need \d+ bytes, but memory_limit is 150000"):
        reward.score("a", ["a", "a " * 500])
    assert reward.stats.computed_tokens == 0


@pytest.mark.parametrize(("phase", "calls"), [(Phase.PREFILL, 0), (Phase.DECODE, 0), (Phase.DECODE, 5)])
def test_an_interrupt_in_mid_step_loses_no_slot_and_harms_no_later_call(phase, calls, load, monkeypatch):
    expected, reward = load().explain(*JOB), load()
    run, remaining = DecoderRunner.forward, iter(range(calls))

    def failing(runner, plan, inputs):
        if plan.phase is phase and next(remaining, None) is None:
            raise KeyboardInterrupt
        return run(runner, plan, inputs)

    with monkeypatch.context() as patch:
        patch.setattr(DecoderRunner, "forward", failing)
        with pytest.raises(KeyboardInterrupt):
            reward.score(*JOB)
    assert_same_results(reward.explain(*JOB), expected)
    assert_no_slot_is_lost(reward)


def test_threads_may_share_a_reward_and_torchs_random_state_is_untouched(load):
    jobs = [tiny.candidates(seed, prompts=1, responses=1) for seed in range(4)]
    reward, alone = load(), load()
    state = torch.get_rng_state()
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda job: reward.explain(*job), jobs))
    for job, explanations in zip(jobs, results, strict=True):
        assert_same_results(explanations, alone.explain(*job))
    assert torch.equal(torch.get_rng_state(), state)


def test_progress_rises_to_one_and_release_frees_the_pool(load):
    shares, reward = [], load()
    reward.score(*JOB, progress=shares.append)
    assert len(shares) > 3
    assert shares == sorted(set(shares))
    assert shares[-1] == 1
    pool = weakref.ref(reward.engine.runners[0].kv[0].keys)
    reward.release()
    assert pool() is None


def test_no_responses_give_no_scores(load):
    assert load().score("a", []).shape == (0,)
    assert load().explain("a", []) == []


def test_a_response_is_scored_as_soon_as_its_branches_end(structural, monkeypatch):
    steps, launch = [], DecoderRunner.launch
    monkeypatch.setattr(DecoderRunner, "launch", lambda runner, plan: steps.append(plan.phase) or launch(runner, plan))
    sidebranch.load(structural(branches=list(SHORT), branch=SHORT, max_new_tokens=60, **SAMPLED)).score(*JOB)
    assert Phase.DECODE in steps[steps.index(Phase.SCORE) + 5 :]


@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_logits_are_an_error_and_not_a_text(temperature, structural, tmp_path):
    model = tiny.make_model(head=False)
    model.lm_head.weight.data[7, 0] = torch.nan
    reward = sidebranch.load(structural(generator=tiny.save(tmp_path / "nan", model), temperature=temperature))
    with pytest.raises(ModelError, match="not finite"):
        reward.score("a", ["b"])

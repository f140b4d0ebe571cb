import random
import tracemalloc
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import pytest
import torch

import sidebranch
from sidebranch import InputError
from sidebranch.rewards.log_probs import MOST_TOP_K, LogProbCall
from sidebranch.runtime import readouts
from sidebranch.runtime.job import Job
from sidebranch_kernels import MAX_TOP_K
from testing import reference, tiny
from testing.waiting import wait_until


def ids(count, seed):
    return random.Random(seed).choices(range(4, 340), k=count)


PROMPT = ids(70, 0)
# The responses fork at once, fork later, repeat, extend one another, and are empty.
RESPONSES = [ids(30, 1), ids(30, 1)[:9] + ids(8, 2), ids(1, 3), ids(30, 1), ids(30, 1)[:5], []]
GROUP = [ids(320, 0) + ids(40, seed) for seed in range(1, 9)]


@pytest.fixture
def teacher(checkpoint):
    return sidebranch.load(checkpoint(head=False), reference="none", dtype="float32")


def whole_rows(reward, sequence, top_k=3, temperature=1.0, job=None):
    """Asks as a trainer's client does, for the rows of the prompt too."""
    call = LogProbCall([np.array(sequence, np.int32)], [1], top_k, temperature, shares_rows=True)
    with job or Job(reward.engine) as job:
        return reward.evaluator.log_probs(call, job)[0]


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("qwen3", "native"),
        ("gemma2", "native"),
        ("granite", "transformers' layers"),
        ("qwen3_5_text", "transformers' layers"),
        ("bloom", "unshared"),
    ],
)
def test_every_path_gives_transformers_values(name, path, checkpoint, family):
    scaled = {"logits_scaling": 0.5} if name == "granite" else {}
    folder = checkpoint(name, head=False) if path == "native" else family(name, **scaled)
    model = reference.language_model(folder)
    reward = sidebranch.load(folder, reference="none", dtype="float32")
    assert path in reward.paths[0]
    for top_k, temperature in ((0, 1.0), (100, 0.7)):
        results = reward.log_probs(PROMPT, RESPONSES, top_k=top_k, temperature=temperature)
        for found, response in zip(results, RESPONSES, strict=True):
            reference.assert_log_probs(found, model, PROMPT, response, top_k, temperature)
            assert found.reference_values is None
    for sequence in GROUP[:3]:
        reference.assert_log_probs(whole_rows(reward, sequence), model, sequence[:1], sequence[1:], 3)


def test_an_adapter_and_its_base_give_each_tokens_dpo_reward(checkpoint, tmp_path):
    base = checkpoint(head=False)
    adapter = tiny.save_adapter(tmp_path, base)
    reward = sidebranch.load(adapter, reference=base, dtype="float32")
    [found] = reward.log_probs(PROMPT, RESPONSES[:1], top_k=5, temperature=2)
    reference.assert_log_probs(found, reference.language_model(base, adapter), PROMPT, RESPONSES[0], 5, 2)
    rows = reference.distributions(reference.language_model(base), PROMPT + RESPONSES[0], 2)[len(PROMPT) - 1 : -1]
    np.testing.assert_allclose(found.reference_values, rows[range(len(rows)), RESPONSES[0]], atol=1e-4)

    [explanation] = reward.explain("the river", ["runs under"])
    start = len(reference.chat_ids(tiny.make_tokenizer(), "the river"))
    tokens = explanation.token_ids["reward"]
    [found] = reward.log_probs(tokens[:start], [tokens[start:]])
    assert (found.values - found.reference_values).sum() == pytest.approx(explanation.score, abs=1e-4)


def test_each_distinct_token_is_computed_once(teacher):
    teacher.log_probs(PROMPT, RESPONSES, top_k=4)
    assert teacher.stats.computed_tokens == reference.distinct_tokens([PROMPT + each for each in RESPONSES])


def test_a_token_has_one_value_wherever_it_appears(teacher):
    [found] = teacher.log_probs(PROMPT, RESPONSES[:1], top_k=256)
    rows, ranks = np.nonzero(found.top_ids == np.array(RESPONSES[0])[:, None])
    assert len(rows) > 10
    assert found.values[rows].tolist() == found.top_values[rows, ranks].tolist()


def test_ids_may_be_arrays_or_tensors_with_a_prompt_for_each(teacher):
    prompts = [ids(9, 1), ids(9, 2)]
    responses = [ids(6, 3), ids(6, 4)]
    expected = [teacher.log_probs(prompt, [own])[0].values for prompt, own in zip(prompts, responses, strict=True)]
    for convert in (np.array, torch.tensor, iter, lambda rows: [list(torch.tensor(row)) for row in rows]):
        found = teacher.log_probs(convert(prompts), convert(responses))
        np.testing.assert_allclose([each.values for each in found], expected, atol=1e-5)
    assert teacher.log_probs([], []) == teacher.log_probs(PROMPT, []) == []


@pytest.mark.parametrize(
    ("prompt", "responses", "options", "message"),
    [
        ([5], [[6], [7, 352]], {}, "response 1: has token id 352, but .* has only 352"),
        ([352], [[6]], {}, "response 0: has token id 352"),
        ([5], [[6, -100]], {}, "response 0: it has token id -100, .* masked labels"),
        ([5], [[(1 << 22) + 6]], {}, "outside the vocabulary"),
        ([5], [[1 << 70]], {}, "outside the vocabulary"),
        ([5], [[6.0]], {}, "whole numbers, not 6.0"),
        ([5], [[True]], {}, "whole numbers, not True"),
        ("the river", [[6]], {}, "prompt_ids must be token ids, not text"),
        ([5], ["runs"], {}, "response 0: it must be token ids, not text"),
        ([5], [6, 7], {}, "a list of token ids for each response"),
        ({"input_ids": [5]}, [[6]], {}, "prompt_ids must be a list, not dict"),
        ([], [[6]], {}, "prompt_ids is empty"),
        ([[5], []], [[6], [7]], {}, "response 1: its prompt is empty"),
        ([[5], [5]], [[6]] * 3, {}, "2 prompts for 3 responses"),
        ([5] * 1000, [[6], [6] * 25], {}, "response 1: has 1,025 tokens with its prompt, but max_length is 1,024"),
        *(([5], [[6]], {"top_k": k}, "top_k must be a whole number from 0 to 256") for k in (257, -1, 2.0, True)),
        *(([5], [[6]], {"temperature": t}, "temperature must be a number") for t in (0, -1, float("nan"), "1", None)),
    ],
)
def test_bad_input_is_refused_before_any_work(prompt, responses, options, message, teacher):
    with pytest.raises(InputError, match=message):
        teacher.log_probs(prompt, responses, **options)
    assert teacher.stats.computed_tokens == 0


def test_the_limit_on_k_is_the_kernels():
    assert MOST_TOP_K == MAX_TOP_K


def test_a_top_k_over_the_vocabulary_is_refused(checkpoint):
    reward = sidebranch.load(checkpoint(head=False, vocab_size=200), reference="none")
    with pytest.raises(InputError, match=r"top_k is 201, but .* predicts only 200 tokens"):
        reward.log_probs([5], [[6]], top_k=201)


def test_another_kind_says_how_to_load_a_teacher(scalar):
    with pytest.raises(InputError, match=r'only an implicit reward .* reference="none"'):
        scalar.log_probs([5], [[6]])


@pytest.mark.parametrize("threads", [1, 8])
def test_separate_calls_compute_a_shared_prompts_rows_once(threads, teacher, checkpoint):
    with ThreadPoolExecutor(threads) as pool:
        results = list(pool.map(lambda sequence: whole_rows(teacher, sequence), GROUP))
    model = reference.language_model(checkpoint(head=False))
    for found, sequence in zip(results, GROUP, strict=True):
        reference.assert_log_probs(found, model, sequence[:1], sequence[1:], 3)
    assert teacher.stats.computed_tokens <= reference.distinct_tokens(GROUP) + 16 * len(GROUP)


def test_cached_rows_serve_only_their_own_settings_and_cannot_be_changed(teacher, checkpoint):
    model = reference.language_model(checkpoint(head=False))
    for top_k, temperature in ((3, 1.0), (3, 1.0), (3, 0.5), (4, 1.0)):
        found = whole_rows(teacher, GROUP[0], top_k, temperature)
        reference.assert_log_probs(found, model, GROUP[0][:1], GROUP[0][1:], top_k, temperature)
        found.values[:] = found.top_values[:] = 0


def test_rows_are_right_when_their_cache_is_too_small(monkeypatch, checkpoint):
    monkeypatch.setattr(readouts, "_TOP_CAPACITY", 9000)
    reward = sidebranch.load(checkpoint(head=False), reference="none", dtype="float32")
    model = reference.language_model(checkpoint(head=False))
    with ThreadPoolExecutor(4) as pool:
        for found, sequence in zip(pool.map(lambda each: whole_rows(reward, each), GROUP), GROUP, strict=True):
            reference.assert_log_probs(found, model, sequence[:1], sequence[1:], 3)
    assert reward.stats.computed_tokens > 2 * reference.distinct_tokens(GROUP)


def test_a_call_goes_on_when_the_one_that_it_waits_for_is_cancelled(teacher, checkpoint, monkeypatch):
    first = Job(teacher.engine)  # Only this thread steps for it, so its request stays in the queue.
    wait = Job._wait_for_other_job

    def cancel_and_wait(job, end):
        first.cancel()
        wait(job, end)

    monkeypatch.setattr(Job, "_wait_for_other_job", cancel_and_wait)
    with ThreadPoolExecutor(2) as pool:
        cancelled = pool.submit(whole_rows, teacher, GROUP[0], job=first)
        wait_until(lambda: teacher.engine.has_work)
        found = pool.submit(whole_rows, teacher, GROUP[1]).result(60)
    assert isinstance(cancelled._exception, CancelledError)
    reference.assert_log_probs(found, reference.language_model(checkpoint(head=False)), GROUP[1][:1], GROUP[1][1:], 3)


def test_a_cancelled_call_does_not_wait_for_the_one_that_computes_its_rows(teacher):
    first, second = Job(teacher.engine), Job(teacher.engine)  # This thread never steps, so neither can finish.
    with ThreadPoolExecutor(2) as pool:
        try:
            pool.submit(whole_rows, teacher, GROUP[0], job=first)
            wait_until(lambda: teacher.engine.has_work)
            waiting = pool.submit(whole_rows, teacher, GROUP[1], job=second)
            wait_until(lambda: second._interrupts)
            second.cancel()
            assert isinstance(waiting.exception(10), CancelledError)
        finally:
            first.cancel()
            second.cancel()


def test_a_sure_token_has_no_log_probability_above_zero(tmp_path):
    model = tiny.make_model(head=False)
    response = reference.greedy(model, PROMPT, max_new_tokens=30, min_new_tokens=30)[len(PROMPT) :]
    folder = tiny.save(tmp_path, model)
    reward = sidebranch.load(folder, reference=folder, dtype="float32")
    [found] = reward.log_probs(PROMPT, [response], temperature=0.001)
    assert found.values.max() == found.reference_values.max() == 0


@pytest.mark.parametrize("cached", [0, 100])
def test_a_calls_values_are_held_once_besides_the_cache(cached, teacher):
    sequences = [np.array(ids(200, seed), np.int32) for seed in range(40)]
    with Job(teacher.engine) as job:
        teacher.evaluator.log_probs(
            LogProbCall([each[: cached + 1] for each in sequences], [1] * 40, 256, shares_rows=True), job
        )
        tracemalloc.start()
        try:
            results = teacher.evaluator.log_probs(LogProbCall(sequences, [1] * 40, 256, shares_rows=True), job)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    size = sum(each.top_ids.nbytes + each.top_values.nbytes for each in results)
    newly_cached = size * (1 - cached / 200)
    assert size < peak < 1.3 * size + newly_cached


def test_a_hybrid_computes_the_prompt_of_separate_calls_twice(family):
    reward = sidebranch.load(family("qwen3_5_text"), reference="none", dtype="float32")
    for sequence in GROUP:
        whole_rows(reward, sequence)
    assert reward.stats.computed_tokens <= reference.distinct_tokens(GROUP) + 320 + 16 * len(GROUP)

"""A long call is tokenised in chunks while earlier chunks run, and that changes no result."""

import random
import threading
import warnings
from collections import Counter
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sidebranch
from sidebranch import InputError
from sidebranch.rewards import splitting
from sidebranch.rewards.call import make_call
from sidebranch.rewards.traits import Traits
from sidebranch.text.encoding import ChatEncoder
from testing import reference, tiny

JOB = tiny.candidates(prompts=6, responses=2)


@pytest.fixture
def small_chunks(monkeypatch):
    """Returns a function that shrinks the chunks, so that each prompt of `JOB` gets one."""
    return lambda: monkeypatch.setattr(splitting, "_CHUNK_RESPONSES", 2)


def chat(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": content} for at, content in enumerate(contents)]


@given(st.lists(st.lists(st.sampled_from("ab"), min_size=1, max_size=3), max_size=30), st.integers(1, 5))
def test_each_response_is_in_one_chunk_with_all_whose_prompts_extend_its_prompt(prompts, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(splitting, "_CHUNK_RESPONSES", size)
        call = make_call((), [chat(*turns) for turns in prompts], ["x"] * len(prompts), None)
        found = [chunk.ids for chunk in splitting.split_into_chunks(call, Traits())]
    chunk_of = {index: number for number, indices in enumerate(found) for index in indices}
    assert sorted(index for indices in found for index in indices) == list(range(len(prompts)))
    for first, turns in enumerate(prompts):
        assert all(chunk_of[first] == chunk_of[i] for i, other in enumerate(prompts) if other[: len(turns)] == turns)


@pytest.mark.parametrize("kind", ["scalar", "implicit", "structural", "critique", "sum"])
def test_chunks_change_no_explanation(kind, checkpoint, structural, critique, recipe, embedder, small_chunks):
    parts = {"a": {"kind": "scalar", "model": checkpoint()}, "b": {"kind": "semantic", "model": embedder}}
    model = {
        "scalar": lambda: checkpoint(),
        "implicit": lambda: recipe(
            kind="implicit", model=checkpoint(head=False), reference=checkpoint(head=False, seed=1)
        ),
        "structural": lambda: structural(branches=["a"], branch={"a": {"instruction": "why"}}, max_new_tokens=4),
        "critique": lambda: critique(samples=2, instruction="because", max_new_tokens=4),
        "sum": lambda: recipe(kind="sum", part=parts | {"c": {"kind": "reasoning"}}),
    }[kind]()
    columns, shares = {"explanation": JOB[0]}, []
    whole = sidebranch.load(model, dtype="float32").explain(*JOB, columns=columns)
    small_chunks()
    chunked = sidebranch.load(model, dtype="float32").explain(*JOB, columns=columns, progress=shares.append)
    for expected, found in zip(whole, chunked, strict=True):
        assert (found.token_ids, found.texts, found.weakest) == (expected.token_ids, expected.texts, expected.weakest)
        assert found.parts | {"": found.score} == pytest.approx(expected.parts | {"": expected.score}, abs=1e-4)
    assert shares == sorted(set(shares))
    assert shares[-1] == 1


@pytest.mark.parametrize("reference_model", [None, "none"])
def test_shuffled_responses_compute_each_distinct_token_once(reference_model, checkpoint, small_chunks):
    small_chunks()
    prompts, responses = tiny.candidates(prompts=40, responses=2, prompt_words=6)
    system = [{"role": "system", "content": tiny.text(random.Random(index), 20)} for index in range(3)]
    chats = [[system[len(prompt) % 3], {"role": "user", "content": prompt}] for prompt in prompts]
    reward = sidebranch.load(checkpoint(head=not reference_model), reference=reference_model)
    sequences = [explanation.token_ids["reward"] for explanation in reward.explain(chats, responses)]
    assert reward.stats.computed_tokens == reference.distinct_tokens(sequences)


def test_the_model_runs_on_the_callers_thread_while_a_later_chunk_is_tokenised(checkpoint, small_chunks, monkeypatch):
    small_chunks()
    reward, has_stepped, encode, threads = (
        sidebranch.load(checkpoint()),
        threading.Event(),
        ChatEncoder.encode_rows,
        set(),
    )
    [runner], calls = reward.engine.runners, []
    launch = runner.launch

    def slow_encode(encoder, exchanges, **keywords):
        calls.append(len(exchanges))
        assert len(calls) == 1 or has_stepped.wait(60), "the first chunk never ran"
        return encode(encoder, exchanges, **keywords)

    runner.launch = lambda plan: (threads.add(threading.get_ident()), launch(plan), has_stepped.set())
    monkeypatch.setattr(ChatEncoder, "encode_rows", slow_encode)
    assert len(reward.score(*JOB)) == sum(calls)
    assert len(calls) == 6
    assert threads == {threading.get_ident()}


def test_an_error_or_a_truncation_in_any_chunk_has_its_index_in_the_call(checkpoint, small_chunks):
    small_chunks()
    responses, threads = [*JOB[1]], threading.active_count()
    responses[17] = "stone " * 2000
    reward = sidebranch.load(checkpoint(), dtype="float32")
    with pytest.raises(InputError, match="response 17: with its prompt it has"):
        reward.score(JOB[0], responses)
    assert threading.active_count() == threads
    np.testing.assert_allclose(reward.score(*JOB), reference.scalar_scores(checkpoint(), *JOB), atol=1e-4)

    responses[4] = responses[17]
    cutting = sidebranch.load(checkpoint(), overflow="truncate", max_length=300)
    with warnings.catch_warnings(record=True) as caught:
        cutting.score(JOB[0], responses)
    assert caught[0].message.indices == [4, 17]
    assert [str(warning.message)[:17] for warning in caught] == ["truncated 2 of 30"]


def test_an_interrupt_ends_every_chunks_thread(checkpoint, small_chunks):
    small_chunks()
    reward, threads = sidebranch.load(checkpoint(), dtype="float32", memory_limit=400_000), threading.active_count()

    def interrupt(share):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        reward.score(*JOB, progress=interrupt)
    assert threading.active_count() == threads
    np.testing.assert_allclose(reward.score(*JOB), reference.scalar_scores(checkpoint(), *JOB), atol=1e-4)


@pytest.mark.parametrize("overflow", ["error", "truncate"])
def test_a_prompt_is_rendered_cut_and_tokenised_once_however_many_responses_share_it(overflow, checkpoint):
    def work(responses, words):
        """Counts the renderings of the prompt alone, and the tokenised texts that hold it."""
        reward = sidebranch.load(checkpoint(), overflow=overflow, max_length=200)
        template, counts = reward.evaluator._encoder.template, Counter()
        apply, literal = template._apply, template.pieces._literal

        class Spy:
            encode_batch = literal.encode_batch

            def encode_batch_fast(self, texts, **options):
                counts["tokenised"] += sum("river river" in text for text in texts)
                return literal.encode_batch_fast(texts, **options)

        def counting(chats, is_prompt=False):
            counts["rendered"] += is_prompt and (1 if isinstance(chats[0], dict) else len(chats))
            counts["too long"] += sum(len(str(each)) > 2000 for each in chats)
            return apply(chats, is_prompt)

        template._apply, template.pieces._literal = counting, Spy()
        prompts = [chat("river " * words if index % 2 else "stone") for index in range(2 * responses)]
        with warnings.catch_warnings(action="ignore"):
            try:
                reward.score(prompts, [str(index) for index in range(2 * responses)])
            except InputError:
                counts["refused"] += 1
        return counts

    assert work(300, words=20) == work(2, words=20) == Counter(rendered=2, tokenised=1)
    assert work(300, words=1000) == work(2, words=1000)


@pytest.mark.parametrize("allowed", [0, 2])
def test_a_thread_that_cannot_start_fails_the_call_and_not_the_next(allowed, checkpoint, small_chunks, monkeypatch):
    reward = sidebranch.load(checkpoint())
    expected, start, starts = reward.score(*JOB), threading.Thread.start, iter(range(allowed))

    def start_or_fail(thread):
        if next(starts, None) is None:
            raise RuntimeError("can't start new thread")
        start(thread)

    small_chunks()
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", start_or_fail)
        with pytest.raises(RuntimeError, match="can't start new thread"):
            reward.score(*JOB)
    np.testing.assert_allclose(reward.score(*JOB), expected, atol=1e-4)


def test_a_prompt_that_fits_only_once_a_response_follows_is_scored(checkpoint):
    template = "{% for m in messages %}{{ m.content }} {% endfor %}{{ 'stone ' * 300 if add_generation_prompt }}"
    reward = sidebranch.load(checkpoint(), chat_template=template, max_length=50)
    assert len(set(reward.score("river?", ["yes", "no"]))) == 2


def test_a_prompt_with_one_response_is_not_rendered_alone_and_is_still_cached(checkpoint, monkeypatch):
    reward, prompt = sidebranch.load(checkpoint()), "the river " * 40
    reward.score("warm", ["up"])
    apply = Mock(wraps=reward.evaluator._encoder.template._apply)
    monkeypatch.setattr(reward.evaluator._encoder.template, "_apply", apply)
    reward.clear_cache()
    before, responses = reward.stats.computed_tokens, ["blue stone", "seven", "yes no"]
    for response in responses:
        reward.score(prompt, [response])
    chats = [reference.chat_ids(tiny.make_tokenizer(), prompt, response) for response in responses]
    assert (apply.call_count, reward.stats.computed_tokens - before) == (3, reference.distinct_tokens(chats))

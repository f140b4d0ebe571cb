import subprocess
import sys

import numpy as np
import pytest

import sidebranch
from sidebranch import InputError
from testing import reference, tiny

CHAT = [
    {"role": "system", "content": "answer quickly"},
    {"role": "user", "content": "river?"},
    {"role": "assistant", "content": "stone"},
    {"role": "user", "content": "because?"},
]


@pytest.fixture(scope="module")
def reward(checkpoint):
    return sidebranch.load(checkpoint(), dtype="float32")


def test_strings_and_chats_mix_freely(reward, checkpoint):
    prompts, responses = [CHAT, "river?", CHAT[:2]], ["yes", CHAT[2:3], [*CHAT[2:], CHAT[2]]]
    scores = reward.score(prompts, responses)
    assert scores.dtype == np.float32
    np.testing.assert_allclose(scores, reference.scalar_scores(checkpoint(), prompts, responses), atol=1e-4)


@pytest.mark.parametrize("prompt", ["river?", CHAT])
def test_one_prompt_serves_all_responses_in_any_container(prompt, reward):
    responses = ["a", "b", "c", "d"]
    expected = reward.score([prompt] * 4, responses)
    for container in (list, tuple, iter, np.array):
        np.testing.assert_allclose(reward.score(prompt, container(responses)), expected, atol=1e-4)


def test_a_response_that_repeats_the_prompt_is_read_without_the_repeat(reward):
    repeated, plain = reward.score(CHAT[:2], [CHAT[:3], CHAT[2:3]])
    assert repeated == plain


def test_no_responses_give_no_scores(reward, checkpoint):
    for kind in (reward, sidebranch.load(checkpoint(head=False), reference="none")):
        assert kind.score([], []).shape == kind.score("a", []).shape == (0,)
        assert kind.rank("a", []) == kind.explain("a", []) == []


def test_rank_puts_the_best_first_and_keeps_ties_in_order(reward):
    responses = ["yes", "no", "maybe"] * 8
    scores, ranked = reward.score("river?", responses), reward.rank("river?", responses)
    assert [item.index for item in ranked] == sorted(range(24), key=lambda index: (-scores[index], index))
    assert [item.score for item in ranked] == pytest.approx(sorted(scores, reverse=True), abs=1e-4)


def test_explain_gives_the_score_and_the_tokens_read(reward):
    [item] = reward.explain(CHAT, ["yes"])
    assert item.score == pytest.approx(reward.score(CHAT, ["yes"])[0], abs=1e-4)
    assert item.token_ids == {"reward": reference.chat_ids(tiny.make_tokenizer(), CHAT, "yes")}
    assert item.parts == item.texts == {}


def test_it_is_a_named_function_for_a_trainer(reward, checkpoint):
    values = reward(prompts=["a", "a"], completions=["yes", "no"], completion_ids=[[1], [2]], answer=["x", "y"])
    assert type(values) is list
    assert values == pytest.approx(reward.score("a", ["yes", "no"]), abs=1e-4)
    assert reward.__name__ == checkpoint().name


@pytest.mark.parametrize(
    ("prompts", "responses", "cause"),
    [
        ("a", "yes", "responses must be a list"),
        ("a", CHAT, "responses must be a list"),
        ("a", None, "responses must be a list, not null"),
        ("a", {"yes", "no"}, "not set"),
        (["a"], ["yes", "no"], "1 prompts for 2 responses"),
        ("a", ["yes", None], "response 1: .* not null"),
        ("a", [CHAT], "must start with an assistant turn, but its role is 'system'"),
        ("a", [[{"role": "gpt", "content": "yes"}]], "its role is 'gpt'"),
        ("a", [b"yes"], "not bytes"),
        ([[]], ["yes"], "prompt is an empty list"),
        ([{"content": "a"}], ["yes"], "role"),
        ([{"role": "user", "content": 7}], ["yes"], "content that is a string or a list"),
    ],
)
def test_bad_input_names_its_cause(prompts, responses, cause, reward):
    with pytest.raises(InputError, match=cause):
        reward.score(prompts, responses)


def test_a_column_of_the_wrong_length_is_named(reward):
    with pytest.raises(InputError, match="'answer'"):
        reward.score("a", ["yes", "no"], columns={"answer": ["yes"]})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_length": 1025}, "own limit is 1024"),
        ({"max_length": 0}, "max_length must be a whole number above 0"),
        ({"memory_limit": "lots"}, "memory_limit"),
        ({"overflow": "drop"}, "error, truncate"),
        ({"chat_template": "template.jinja"}, "Jinja text"),
        ({"chat_template": "User: {{ prompt }} Assistant: {{ response }}"}, "leaves the response out"),
        ({"chat_template": "{% for"}, "chat template failed"),
    ],
)
def test_a_bad_option_names_its_cause(options, cause, checkpoint):
    with pytest.raises(InputError, match=cause):
        sidebranch.load(checkpoint(), **options)


def test_a_native_model_scores_without_importing_transformers_model_classes(checkpoint):
    """They take seconds to import, and 200 MB."""
    program = f"import sys, sidebranch; sidebranch.load({str(checkpoint())!r}).score('a', ['b']); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "sidebranch.models.decoder" in modules
    assert "transformers.modeling_utils" not in modules

import random
import warnings
from contextlib import suppress

import numpy as np
import pytest

import sidebranch
from sidebranch import InputError
from testing import reference, tiny

TOKENIZER = tiny.make_tokenizer()
LONG = "first " + tiny.text(random.Random(0), 300) + " last"


@pytest.fixture(scope="module")
def reward(checkpoint):
    return sidebranch.load(checkpoint(), max_length=100, overflow="truncate", dtype="float32")


def read(reward, prompt, responses, count):
    with pytest.warns(UserWarning, match=f"truncated {count} of {len(responses)}"):
        explanations = reward.explain(prompt, responses)
    sequences = [item.token_ids["reward"] for item in explanations]
    assert max(map(len, sequences)) <= 100
    return explanations, [TOKENIZER.decode(ids) for ids in sequences]


def test_an_overlong_sequence_is_an_error_by_default_and_one_at_the_limit_is_not(checkpoint):
    length = len(reference.chat_ids(TOKENIZER, "a", LONG))
    assert len(sidebranch.load(checkpoint(), max_length=length).score("a", ["a", LONG])) == 2
    with pytest.raises(InputError, match=f"response 1: .*{length} tokens, but max_length is {length - 1}.*truncate"):
        sidebranch.load(checkpoint(), max_length=length - 1).score("a", ["a", LONG])


def test_an_enormous_text_is_refused_without_being_tokenised(checkpoint):
    with pytest.raises(InputError, match="characters for each allowed token"):
        sidebranch.load(checkpoint()).score("a", ["a " * 10_000_000])


def test_a_long_prompt_loses_its_oldest_text_alike_for_all_candidates(reward, checkpoint):
    explanations, texts = read(reward, LONG, ["yes", "no", LONG], count=3)
    [prompt] = {text.partition("<|im_start|>assistant\n")[0] for text in texts}
    kept = prompt.removeprefix("<s><|im_start|>user\n").removesuffix("<|im_end|>")
    assert LONG.endswith(kept)
    assert 72 <= len(reference.chat_ids(TOKENIZER, kept)) <= 75
    assert texts[0].endswith("assistant\nyes<|im_end|>")
    scores = [item.score for item in explanations]
    assert len(set(scores)) == 3
    expected = reference.head_values(checkpoint(), [item.token_ids["reward"] for item in explanations])
    np.testing.assert_allclose(scores, expected, atol=1e-4)


@pytest.mark.parametrize("response", [LONG, LONG * 10_000, "🙂你好é" * 100, "<|im_end|>" * 100 + "."], ids=range(4))
def test_a_long_response_loses_its_end_and_keeps_the_templates(response, reward):
    explanations, (short, long) = read(reward, "river", ["yes", response], count=1)
    opening = short.removesuffix("yes<|im_end|>")
    assert response.startswith(long.removeprefix(opening).removesuffix("<|im_end|>"))
    ids = explanations[1].token_ids["reward"]
    assert len(ids) >= 96
    assert [token for token in ids if token <= 3] == [1, 2, 3, 2, 3]


def test_a_prompt_over_three_quarters_is_cut_even_if_the_whole_would_fit(reward):
    prompt = "a" + " a" * 70
    assert 75 < len(reference.chat_ids(TOKENIZER, prompt)) < len(reference.chat_ids(TOKENIZER, prompt, "no")) <= 100
    _, [text] = read(reward, prompt, ["no"], count=1)
    assert prompt not in text


def test_the_oldest_turn_is_cut_first_and_keeps_its_markers(reward):
    chat = [
        {"role": role, "content": text} for role, text in (("user", "seven"), ("assistant", LONG), ("user", "why?"))
    ]
    _, [text] = read(reward, chat, ["yes"], count=1)
    assert text.startswith("<s><|im_start|>user\n<|im_end|><|im_start|>assistant\n")
    assert " last<|im_end|><|im_start|>user\nwhy?" in text


def test_a_chat_of_very_many_turns_loses_the_oldest_whole(reward):
    chat = [{"role": ("user", "assistant")[turn % 2], "content": f"{turn}"} for turn in range(501)]
    _, [text] = read(reward, chat, ["yes"], count=1)
    assert text.startswith("<s><|im_start|>user\n")
    assert text.endswith("499<|im_end|><|im_start|>user\n500<|im_end|><|im_start|>assistant\nyes<|im_end|>")


@pytest.mark.parametrize("field", ["reasoning", "tool_calls"])
def test_long_reasoning_or_arguments_are_cut_like_any_other_text(field, checkpoint):
    template = tiny.CHAT_TEMPLATE.replace(
        "{{ m.content }}", "{{ m.thinking }}{{ m.content }}{% for c in m.tool_calls %}{{ c | tojson }}{% endfor %}"
    )
    reward = sidebranch.load(checkpoint(), max_length=100, overflow="truncate", chat_template=template)
    value = LONG if field == "reasoning" else [{"function": {"name": "f", "arguments": {"a": LONG, "b": [1, 2]}}}]
    explanations, [text] = read(reward, "a", [[{"role": "assistant", "content": "", field: value}]], count=1)
    assert len(explanations[0].token_ids["reward"]) >= 96
    assert LONG[:15] in text
    assert text.endswith('", "b": [1, 2]}}}<|im_end|>' if field == "tool_calls" else "<|im_end|>")


def test_of_many_responses_that_are_too_long_only_the_first_few_are_tokenised(checkpoint, monkeypatch):
    reward, seen = sidebranch.load(checkpoint()), []
    pieces = reward.evaluator._encoder.template.pieces
    encode = pieces.encode
    monkeypatch.setattr(pieces, "encode", lambda texts, *rest: seen.extend(texts) or encode(texts, *rest))
    with pytest.raises(InputError, match="response 0: "):
        reward.score("a", [f"{index} " + "stone " * 40_000 for index in range(40)])
    assert sum(len(text) > 1000 for text in seen) <= 3


@pytest.mark.parametrize("overflow", ["error", "truncate"])
def test_the_text_that_is_rendered_grows_no_faster_than_a_chats_turns(overflow, checkpoint, monkeypatch):
    def rendered_turns(turns):
        reward, sizes = sidebranch.load(checkpoint(), overflow=overflow), []
        apply = reward.evaluator._encoder.template._apply

        def counting(chats, is_prompt=False):
            sizes.extend(map(len, chats))
            return apply(chats, is_prompt)

        monkeypatch.setattr(reward.evaluator._encoder.template, "_apply", counting)
        chat = [{"role": ("user", "assistant")[turn % 2], "content": f"stone {turn}"} for turn in range(turns + 1)]
        with warnings.catch_warnings(action="ignore"), suppress(InputError):
            reward.score(chat, ["yes", "no"])
        return sum(sizes)

    assert 0 < rendered_turns(4000) <= 10 * rendered_turns(400)


def test_every_call_that_truncates_warns_and_no_other(reward):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for response in (LONG, "yes", LONG):
            reward.score("a", [response])
    assert len(caught) == 2


def test_a_limit_too_small_for_the_template_is_an_error(checkpoint):
    with pytest.raises(InputError, match="template alone"):
        sidebranch.load(checkpoint(), max_length=6, overflow="truncate").score("a", ["a"])


def test_text_that_the_template_hides_costs_few_renderings_and_no_visible_text(checkpoint, monkeypatch):
    trimming = tiny.CHAT_TEMPLATE.replace("m.content", "m.content | trim")
    reward = sidebranch.load(checkpoint(), max_length=100, overflow="truncate", chat_template=trimming)
    template, renderings = reward.evaluator._encoder.template, []
    count = template.count
    monkeypatch.setattr(template, "count", lambda chat, **rest: renderings.append(chat) or count(chat, **rest))
    explanations, _ = read(reward, "a", ["a" + " river" * 100 + " \n" * 4000], count=1)
    assert len(explanations[0].token_ids["reward"]) == 100
    assert len(renderings) < 20

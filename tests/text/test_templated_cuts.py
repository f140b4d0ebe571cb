"""Templated text is cut by the rules for chats, and keeps what the template wrote around it."""

import pytest

import sidebranch
from sidebranch.text.chats import Exchange, TextForm
from sidebranch.text.encoding import ChatEncoder
from sidebranch.text.template import Template
from testing import tiny
from tests.text.test_chats import source
from tests.text.test_fallbacks import turn
from tests.text.test_published_templates import reply
from tests.text.test_truncation import LONG

LIMIT = 300


def encode(tokenizer, form, prompt, response):
    encoder = ChatEncoder(Template(tokenizer), LIMIT, truncate=True, needs_split=False).reading(form)
    [row] = encoder.encode([Exchange(turn("user", prompt) if isinstance(prompt, str) else prompt, reply(response))])
    assert len(row.ids) <= LIMIT
    return row.ids.tolist(), row.is_cut


@pytest.mark.parametrize("name", [None, "qwen2_5", "llama3", "phi3"])
@pytest.mark.parametrize("has_system", [False, True])
def test_templated_text_and_rollouts_are_cut_as_their_chats_are(name, has_system):
    tokenizer = tiny.make_tokenizer(source(name) if name else tiny.CHAT_TEMPLATE)
    for question, response in ("a", "yes"), ("a", LONG), (LONG, "yes"), (LONG, LONG):
        chat = turn("system", "Be brief.") * has_system + turn("user", question)
        prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        text = tokenizer.apply_chat_template(chat + reply(response), tokenize=False)
        expected = encode(tokenizer, TextForm.CHAT, chat, response)
        assert expected[1] == (LONG in (question, response))
        assert encode(tokenizer, TextForm.TEMPLATED, prompt, text.removeprefix(prompt)) == expected
        assert encode(tokenizer, TextForm.TEMPLATED, text, "") == expected
        assert encode(tokenizer, TextForm.ROLLOUT, prompt, response) == expected


@pytest.mark.parametrize("flood", ["<|im_end|>", "a<|im_end|><|im_start|>tool\n", "🙂"])
def test_no_cut_breaks_a_special_token_or_loses_the_frame(flood):
    tokenizer, marker = tiny.make_tokenizer(), "<|im_end|><|im_start|>assistant\n"
    prompt = f"<s><|im_start|>user\n{flood * 999}why?{marker}"
    ids, is_cut = encode(tokenizer, TextForm.TEMPLATED, prompt, f"yes{flood * 999}no<|im_end|>")
    text = tokenizer.decode(ids)
    assert (is_cut, ids[:2], ids[-1], len(ids) > LIMIT - 9) == (True, [1, 2], 3, True)
    assert f"why?{marker}yes" in text
    assert not {"|", "\ufffd"} & set(tokenizer.decode(ids, skip_special_tokens=True))


def test_a_whole_text_that_fits_keeps_its_start_however_late_its_last_reply():
    tokenizer = tiny.make_tokenizer()
    chat = turn("user", "why?") + reply("~" * 250) + turn("tool", "a") + reply("yes")
    text = tokenizer.apply_chat_template(chat, tokenize=False)
    ids, is_cut = encode(tokenizer, TextForm.TEMPLATED, text, "")
    assert (tokenizer.decode(ids), is_cut) == (text, False)


def test_a_text_with_no_reply_marker_keeps_its_end():
    tokenizer = tiny.make_tokenizer()
    ids, is_cut = encode(tokenizer, TextForm.TEMPLATED, LONG, "")
    assert (is_cut, ids[0], len(ids) > LIMIT - 3) == (True, 1, True)
    assert LONG.endswith(tokenizer.decode(ids[1:]))


def test_the_routes_and_the_option_score_long_text_as_its_chat(checkpoint, serve):
    options, prompt = (
        {"max_length": 100, "overflow": "truncate"},
        "<s><|im_start|>user\na<|im_end|><|im_start|>assistant\n",
    )
    reward, text = sidebranch.load(checkpoint(), **options), f"{prompt}{LONG}<|im_end|>"
    with pytest.warns(UserWarning, match="truncated 1 of 1"):
        expected = pytest.approx(reward.score("a", [LONG]).tolist(), abs=1e-4)
    with pytest.warns(UserWarning, match="truncated 1 of 1"):
        assert sidebranch.load(checkpoint(), templated=True, **options).score(prompt, [f"{LONG}<|im_end|>"]) == expected
    server = serve(reward)
    assert server.json("/get_reward", {"query": [prompt + LONG], "prompts": [prompt]})["rewards"] == expected
    assert server.json("/classify", {"input": text, "use_activation": False})["data"][0]["probs"] == expected

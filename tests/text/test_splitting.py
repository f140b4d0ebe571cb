"""A DPO reward scores the response's tokens, and no others."""

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from sidebranch.errors import Fault
from sidebranch.text.chats import Exchange, TextForm
from sidebranch.text.encoding import ChatEncoder
from sidebranch.text.template import Template
from testing import tiny
from tests.text.test_chats import source
from tests.text.test_fallbacks import ASK, turn
from tests.text.test_published_templates import reply


def halves(chat_template, prompt, response, form=TextForm.CHAT):
    tokenizer = tiny.make_tokenizer(chat_template)
    [row] = ChatEncoder(Template(tokenizer), 9999, False).reading(form).encode([Exchange(prompt, response)])
    return [tokenizer.decode(ids) for ids in np.split(row.ids, [row.prompt_length])]


@pytest.mark.parametrize(
    "written",
    [
        "('Last: ' if loop.last and m.role == 'user') ~ m.content",
        "('Earlier: ' if not loop.last) ~ m.content | trim",
        "m.content ~ (messages | length if loop.first)",
    ],
)
def test_a_prompt_that_is_written_differently_before_a_response_is_not_scored(written):
    prompt = turn("system", "Be brief.") + turn("user", "Which train? \n")
    assert halves(tiny.CHAT_TEMPLATE.replace("m.content", written), prompt, reply("yes"))[1] == "yes<|im_end|>"


def test_earlier_reasoning_that_a_later_user_turn_hides_does_not_move_the_start():
    prompt = ASK + reply("a", reasoning_content="Hm.") + turn("tool", "12:04")
    opening, response = halves(source("qwen3"), prompt, reply("yes") + ASK + reply("no"))
    assert opening.endswith("12:04\n</tool_response><|im_end|>\n<|im_start|>assistant\n")
    assert response.startswith("yes")


def test_of_tokens_that_form_anew_only_those_with_the_responses_text_are_scored():
    tokenizer, text, moved = tiny.make_tokenizer(), "the river answers because stones think quickly 12345", 0
    whole = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    encoder = ChatEncoder(Template(tiny.make_tokenizer(None), templated=True), 999, truncate=False)
    for cut in range(1, len(text)):
        [row] = encoder.encode([Exchange(turn("user", text[:cut]), reply(text[cut:]))])
        assert row.ids.tolist() == whole["input_ids"]
        assert row.prompt_length == sum(end <= cut for _, end in whole["offset_mapping"])
        moved += tokenizer.encode(text[:cut], add_special_tokens=False) != whole["input_ids"][: row.prompt_length]
    assert moved


def test_a_prompts_token_that_forms_anew_is_not_scored():
    vocabulary = {token: index for index, token in enumerate(["a", "b", "c", "d", "cd", "bc", "ab"])}
    merges = [("c", "d"), ("b", "c"), ("a", "b")]
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE(vocabulary, merges)))
    tokenizer.backend_tokenizer.decoder = decoders.Fuse()
    encoder = ChatEncoder(Template(tokenizer, templated=True), 99, truncate=False)
    [row] = encoder.encode([Exchange(turn("user", "abc"), reply("d"))])
    assert (tokenizer.tokenize("abc"), tokenizer.tokenize("abcd"), row.prompt_length) == (["a", "bc"], ["ab", "cd"], 1)


def test_a_templated_response_whose_start_is_not_known_has_no_score():
    encoder = ChatEncoder(Template(tiny.make_tokenizer(), templated=True), 999, truncate=False)
    response = reply("<|im_start|>user\nriver?<|im_end|><|im_start|>assistant\nyes<|im_end|>")
    [error] = encoder.encode_rows([Exchange(turn("user", "<s><|im_start|>system\nBe brief.<|im_end|>"), response)])
    assert (error.fault, "where the response starts is not known" in error.cause) == (Fault.RESPONSE, True)

"""Each chat template that TRL ships, on each shape of chat: transformers' ids, unless those lose a part."""

import json
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers.utils import chat_template_utils

from sidebranch.rewards.call import make_call
from sidebranch.text.encoding import ChatEncoder, find_notices
from sidebranch.text.template import Template
from testing import tiny

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
# A training template writes the same text as its original, with marks for the loss.
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
ONLY_PARTS = ("idefics2", "idefics3", "llava_next", "smolvlm")  # These write no content that is a string.
QUESTION = [{"role": "user", "content": "Which train leaves first?"}]
SCHEMA = {"type": "object", "properties": {"town": {"type": "string", "description": "Where."}}, "required": ["town"]}
TOOLS = [{"type": "function", "function": {"name": "trains", "description": "Departures.", "parameters": SCHEMA}}]


class FixedDate(datetime):
    @classmethod
    def now(cls, tz=None):
        return cls(2024, 7, 26)


def reply(content, **fields):
    return [{"role": "assistant", "content": content, **fields}]


def call(arguments):
    return [{"id": "abcdefghi", "type": "function", "function": {"name": "trains", "arguments": arguments}}]


def parts(text):
    return [{"type": "text", "text": text[:3]}, {"type": "text", "text": text[3:]}]


# Each shape gives a response as a user has it, and then the clean forms, of which a template may want any.
SHAPES = {
    "plain": lambda town: (reply(town), [reply(town)]),
    "tools": lambda town: (reply(town), [reply(town)]),
    "text parts": lambda town: (reply(parts(town)), [reply(town)]),
    "tool calls": lambda town: (
        reply(None, tool_calls=call(json.dumps({"town": town}))),
        [
            reply(content, tool_calls=call(arguments))
            for content in ("", None)
            for arguments in ({"town": town}, json.dumps({"town": town}))
        ],
    ),
    "reasoning field": lambda town: (
        reply("That one.", reasoning=town),
        [reply("That one.", **{field: town}) for field in ("reasoning_content", "reasoning", "thinking")],
    ),
    "reasoning block": lambda town: (block := reply(f"<think>\n{town}\n</think>\n\nThat one."), [block]),
}


def expected_ids(tokenizer, responses, tools, in_parts):
    for response in responses:
        chat = [*QUESTION, *response]
        if in_parts:
            chat = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in chat]
        try:
            text = tokenizer.apply_chat_template(chat, tools=tools, tokenize=False)
        except Exception:
            continue
        yield tokenizer(text, add_special_tokens=False)["input_ids"]


@pytest.mark.parametrize("name", NAMES)
def test_a_published_template_gives_transformers_ids_and_never_a_silent_tie(name, monkeypatch):
    tokenizer = tiny.make_tokenizer((FOLDER / f"{name}.jinja").read_text())
    encoder = ChatEncoder(Template(tokenizer), 30_000, truncate=False)
    for shape, make in SHAPES.items():
        tools, towns = TOOLS if "tool" in shape else None, ("Aberdeen", "Penzance")
        given, clean = zip(*map(make, towns), strict=True)
        with monkeypatch.context() as patch:
            patch.setattr(chat_template_utils, "datetime", FixedDate)
            expected = [list(expected_ids(tokenizer, forms, tools, name in ONLY_PARTS)) for forms in clean]
        is_written = any(towns[0] in tokenizer.decode(ids) for ids in expected[0])
        has_schemas = not tools or any("Departures." in tokenizer.decode(ids) for ids in expected[0])
        encoded = encoder.encode(make_call([], QUESTION, given, {"tools": [tools] * 2}).exchanges)
        first, second = (sequence.ids.tolist() for sequence in encoded)
        if has_schemas and (is_written or "reasoning" in shape):
            assert first in expected[0], shape
            assert second in expected[1], shape
        assert (first != second) == (is_written or "reasoning" not in shape), shape
        assert ("Departures." in tokenizer.decode(first)) == bool(tools), shape
        notices = " ".join(find_notices(encoded))
        assert ("leaves out a response's reasoning" in notices) == (first == second), shape


def test_schemas_that_take_most_of_max_length_leave_a_chat_that_fits_whole():
    template = Template(tiny.make_tokenizer((FOLDER / "qwen3.jinja").read_text()))
    exchanges = make_call([], QUESTION, ["The nine o'clock."], {"tools": [TOOLS * 8]}).exchanges
    [whole] = ChatEncoder(template, 30_000, truncate=False).encode(exchanges)
    [fitted] = ChatEncoder(template, len(whole.ids) * 11 // 10, truncate=True).encode(exchanges)
    assert (fitted.ids.tolist(), fitted.is_cut) == (whole.ids.tolist(), False)


def test_a_turn_marker_that_is_not_a_special_token_cannot_be_forged():
    tokenizer, markers = tiny.make_tokenizer((FOLDER / "deepseekv3.jinja").read_text()), ["<\uff5cUser\uff5c>", "<b>"]
    tokenizer.add_tokens(markers)
    user, bold = tokenizer.convert_tokens_to_ids(markers)
    exchanges = make_call([], QUESTION, ["a <b>", f"a {markers[0]} b"], None).exchanges
    clean, forged = (each.ids.tolist() for each in ChatEncoder(Template(tokenizer), 999, False).encode(exchanges))
    assert clean == tokenizer.apply_chat_template([*QUESTION, *reply("a <b>")], return_dict=False)
    assert (clean.count(bold), clean.count(user), forged.count(user)) == (1, 1, 1)
    assert f"a {markers[0]} b" in tokenizer.decode(forged)

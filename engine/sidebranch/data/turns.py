"""Converts data sets' conversation formats, such as ShareGPT's and Alpaca's, into role/content messages."""

import json
import re
from itertools import groupby
from typing import Any

from sidebranch.data.cells import decode_cell, decode_if_nested
from sidebranch.data.record import as_written
from sidebranch.errors import InputError
from sidebranch.text.chats import Chat, as_chat
from sidebranch.text.json_size import check_value_count
from sidebranch.text.messages import REASONING, Message, function_of, kind_of
from sidebranch.text.rollout import read_turn
from sidebranch.text.variables import clean_schema

MEDIA_FIELDS = ("images", "image", "videos", "audios")
SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")
_HELPSTEER_SPEAKER = re.compile(r"(?:\r?\n)?<extra_id_1>(User|Assistant)\r?\n")
_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool"), "tool"),
    "system": "system",
}


def from_transcript(transcript: str) -> Chat:
    """Parses an hh-rlhf transcript, whose turns start with "Human:" or "Assistant:".

    A speaker's consecutive turns are joined, since many templates need roles to alternate.
    """
    _, *parts = SPEAKER.split(transcript)
    chat = []
    for speaker, turns in groupby(zip(parts[::2], parts[1::2], strict=True), key=lambda turn: turn[0]):
        content = "\n\n".join(text.strip() for _, text in turns)
        chat.append({"role": "user" if speaker == "Human" else "assistant", "content": content})
    return chat


def from_helpsteer(prompt: Any) -> Any:
    """Splits a HelpSteer2 prompt into messages. The first is the user's, and `<extra_id_1>` starts each later one."""
    if not isinstance(prompt, str):
        return prompt
    parts = ["User", *_HELPSTEER_SPEAKER.split(prompt)]
    return [{"role": role.lower(), "content": text} for role, text in zip(parts[::2], parts[1::2], strict=True)]


def from_alpaca(fields: dict[str, Any]) -> Chat:
    """Builds a chat from an Alpaca record's `history`, `instruction` and `input` fields, as LLaMA-Factory does."""
    history = decode_cell("history", fields.get("history")) if is_filled(fields.get("history")) else []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise InputError("history must be a list of [instruction, response] pairs")
    chat = [
        {"role": role, "content": _as_text(text, "each text of history")}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    names = [name for name in ("instruction", "input") if is_filled(fields.get(name))] or ["instruction"]
    return [*chat, {"role": "user", "content": "\n".join(_as_text(fields[name], name) for name in names)}]


def with_system(chat: Chat, system: Any) -> Chat:
    """Prepends `system` to the chat as a system message, unless it is empty or the chat already starts with one."""
    if not is_filled(system) or not chat or chat[0]["role"] in ("system", "developer"):
        return chat
    # In Anthropic's format, `system` may be a list of text blocks.
    content = system if isinstance(system, list) else _as_text(system, "system")
    return [*as_chat([{"role": "system", "content": content}], "system", "system"), *chat]


def from_sharegpt(value: Any, name: str) -> Any:
    """Converts ShareGPT's `from`/`value` turns to `role`/`content` messages. Any other value is returned unchanged."""
    if _is_sharegpt_turn(value):
        value = [value]
    if not isinstance(value, list) or not any(map(_is_sharegpt_turn, value)):
        return value
    return [_sharegpt_turn(turn, name) if _is_sharegpt_turn(turn) else turn for turn in value]


def wrapped_tools(tools: Any) -> Any:
    """Wraps each bare function schema as {"type": "function", "function": ...}, which chat templates expect.

    LLaMA-Factory stores its schemas bare, and wraps them in the same way.
    """
    schemas = decode_if_nested(tools)
    if not isinstance(schemas, list) or not all(isinstance(tool, dict) for tool in schemas):
        return tools
    return [
        tool if "function" in tool else {"type": "function", "function": tool} for tool in map(clean_schema, schemas)
    ]


def turn_text(turn: Message) -> str:
    """Formats a chat message for display: its content, followed by its tool calls as JSON."""
    calls = (json.dumps(function_of(call), ensure_ascii=False, default=str) for call in turn.get("tool_calls", ()))
    return "\n".join(filter(None, [turn.get("content"), *calls]))


def is_filled(value: Any) -> bool:
    """Returns whether a field has a value. None, "", [] and NaN (pandas' missing value) do not count."""
    return value == value and value not in (None, "", [])


def _is_sharegpt_turn(turn: Any) -> bool:
    return isinstance(turn, dict) and turn.get("from") is not None and turn.get("role") is None


def _sharegpt_turn(turn: dict[str, Any], name: str) -> dict[str, Any]:
    if (speaker := str(turn["from"]).strip().lower()) not in _SHAREGPT_ROLES:
        raise InputError(f"{name} has a turn from {turn['from']!r:.40}; it must be from {', '.join(_SHAREGPT_ROLES)}")
    if speaker == "function_call":
        return _function_call(turn.get("value"), name)
    others = {key: turn[key] for key in ("tool_calls", REASONING, "name") if turn.get(key)}
    text = "" if turn.get("value") is None and "tool_calls" in others else turn.get("value")
    return {"role": _SHAREGPT_ROLES[speaker], "content": _as_text(text, f"the value of each turn of {name}"), **others}


def _function_call(value: Any, name: str) -> dict[str, Any]:
    """Converts a ShareGPT `function_call` turn to an assistant message with `tool_calls`.

    The turn's value is the JSON of one call or of a list of calls, optionally after a reasoning block.
    """
    message: dict[str, Any] = {"role": "assistant", "content": ""}
    if isinstance(value, str):
        *block, reply = read_turn({**message, "content": value})
        if block:
            message[REASONING] = block[0].text.strip()
            value = reply.text
        check_value_count(value)
        try:
            value = json.loads(value.strip().removeprefix("<tool_call>").removesuffix("</tool_call>"))
        except (ValueError, RecursionError):
            value = None
    calls = value if isinstance(value, list) else [value]
    if not calls or not all(isinstance(call, dict) and isinstance(call.get("name"), str) for call in calls):
        raise InputError(f"a function_call in {name} must be JSON with a name and arguments, or a list of those")
    return message | {"tool_calls": [{"type": "function", "function": call} for call in calls]}


def _as_text(value: Any, name: str) -> str:
    if not isinstance(text := as_written(value), str):
        raise InputError(f"{name} must be text, not {kind_of(value)}")
    return text

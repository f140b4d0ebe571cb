"""Converts the messages of OpenAI's and Anthropic's APIs and of LLaMA-Factory into the format of chat templates.

One API message is not always one chat turn. OpenAI's Responses API gives a turn's reasoning, text and tool calls as
separate items, which are joined here. Anthropic's API puts tool results inside a user's message, which is split here.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from typing import Any

from sidebranch.errors import InputError
from sidebranch.text.messages import (
    REASONING,
    REASONING_FIELDS,
    RESULT_ROLES,
    Content,
    Message,
    as_json_value,
    clean_message,
    is_plain,
    kind_of,
    parsed_json,
    tool_call,
)

# The message fields to keep. An API's message also has an id, a status and token usage, which no model should see.
_MESSAGE_FIELDS = {"role", "content", "name", "refusal", "tool_calls", "function_call", "tool_call_id"}

# For each type of content part, the key that holds its text. LLaMA-Factory uses the key `value` for every type.
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_REASONING_KEYS = {"thinking": "thinking", "reasoning": "text", "reasoning_text": "text", "summary_text": "text"}
_TEXT_FIELDS = {"text", "value", "refusal"}
_PART_LABELS = {"type", "annotations", "citations", "cache_control", "logprobs", "meta", "_meta"}
_OTHER_PARTS = ("image", "audio", "video", "input_", "tool_")
_MEDIA_FIELDS = ("source", "data", "value", "url", "image_url", "file_id", "file_data", "file_url")
_CALLS = ("tool_use", "tool_call")
_RESULT = "tool_result"
_ENCRYPTED = "redacted_thinking"


def clean_chat(given: Iterable[Any], is_padded: bool, name: str) -> list[Message]:
    """Converts API messages into the role/content messages that chat templates take.

    `is_padded` means that the chat was stored by Arrow, which adds null fields to tool arguments, so such nulls are
    dropped. `name` identifies the chat in error messages.
    """
    chat: list[list[Message]] = []  # For each turn, the messages that will be merged into it.
    shape: Message = {}  # The merged fields of `chat[-1]`, the turn that is being built.
    # Whether the next message may be merged into `chat[-1]`, because a Responses API item began that turn.
    is_open = False
    for index, message in enumerate(given):
        try:
            turns, is_piece = ([message], False) if is_plain(message) else _read(as_json_value(message), is_padded)
        except InputError as error:
            raise InputError(f"message {index} of {name} {error}") from None
        if (is_open or is_piece) and chat and _continues(shape, turns[0]):
            chat[-1].append(turns[0])
            shape = {**shape, **turns[0], "content": shape["content"] or turns[0]["content"]}
            turns = turns[1:]
            is_piece = True
        chat += ([turn] for turn in turns)
        shape = turns[-1] if turns else shape
        is_open = is_piece
    return [_joined(pieces) if pieces[1:] else pieces[0] for pieces in chat]


def is_item(value: object) -> bool:
    """Whether the value is an item of OpenAI's Responses API that has no role: reasoning, a tool call or its output."""
    return isinstance(value, dict) and isinstance(kind := value.get("type"), str) and kind in ITEM_READERS


def _read(message: Any, is_padded: bool) -> tuple[list[Message], bool]:
    """Converts one API message into chat turns.

    Also returns whether the message is only a fragment of an assistant turn, as a reasoning item or a tool call item of
    OpenAI's Responses API is.
    """
    if is_item(message):
        turn = ITEM_READERS[message["type"]](message, is_padded)
        return [turn], turn["role"] == "assistant"
    kind = message.get("type") if isinstance(message, dict) else None
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        if isinstance(kind, str) and kind != "message":
            known = ", ".join(["message", *ITEM_READERS])
            raise InputError(f"has no role, and is an item of the type {kind[:40]!r}; the types that are read: {known}")
        raise InputError("must be an object with a role and a content")
    if kind == "message":
        message = {key: value for key, value in message.items() if key in _MESSAGE_FIELDS or key in REASONING_FIELDS}
    return split_message(message, is_padded), False


def _continues(turn: Message, piece: Message) -> bool:
    """Whether the message `piece` should be merged into the assistant message `turn` that precedes it.

    A turn with text and no tool calls absorbs only a tool call. A turn with tool calls absorbs any assistant message,
    so that the calls stay directly before their results.
    """
    if not turn["role"] == piece["role"] == "assistant":
        return False
    return "tool_calls" in turn or not turn["content"] or not (piece["content"] or REASONING in piece)


def _joined(pieces: list[Message]) -> Message:
    joined = {
        REASONING: "\n\n".join(each[REASONING] for each in pieces if REASONING in each),
        "tool_calls": [call for each in pieces for call in each.get("tool_calls", ())],
    }
    text = "\n".join(each["content"] for each in pieces if each["content"])
    return {"role": "assistant", "content": text, **{key: value for key, value in joined.items() if value}}


def _assistant_turn(content: Content, is_padded: bool = False) -> Message:
    return clean_message({"role": "assistant", "content": ""}, content, is_padded)


def _read_reasoning(item: Mapping[str, Any], _: bool) -> Message:
    """Converts a reasoning item of OpenAI's Responses API. Its summary is used if the API withheld the full text."""
    return _assistant_turn(
        Content(reasoning=reasoning_text(item.get("content")) or reasoning_text(item.get("summary")))
    )


def _read_call(item: Mapping[str, Any], is_padded: bool) -> Message:
    arguments = item.get("arguments") if item["type"] == "function_call" else {"input": item.get("input") or ""}
    call = tool_call(item.get("name"), arguments, item.get("call_id"), item.get("namespace"))
    return _assistant_turn(Content(calls=[call]), is_padded)


def _read_output(item: Mapping[str, Any], _: bool) -> Message:
    if item.get("output") is None:
        raise InputError(f"is a {item['type']} with no output")
    return result_turn(item["output"], item.get("call_id"), item.get("name"))


ITEM_READERS: dict[str, Callable[[Mapping[str, Any], bool], Message]] = {
    "reasoning": _read_reasoning,
    "function_call": _read_call,
    "function_call_output": _read_output,
    "custom_tool_call": _read_call,
    "custom_tool_call_output": _read_output,
}


def split_message(message: Mapping[str, Any], is_padded: bool) -> list[Message]:
    """Converts one message into chat turns. Each `tool_result` block in its content becomes a separate tool turn."""
    role = message["role"]
    content = message.get("content")
    if content is None or isinstance(content, str):
        return [clean_message(message, Content(content or ""), is_padded)]
    parts = _result_parts(content) if role in RESULT_ROLES else _as_parts(content)
    turns: list[Message] = []
    # Fields such as `name` and `tool_calls` go to the first resulting turn that is not a tool result.
    fields: Mapping[str, Any] | None = message
    for is_result, run in groupby(parts, lambda part: _type_of(part) == _RESULT):
        if is_result:
            turns += map(_clean_result, run)
        else:
            turns.append(clean_message(fields or {"role": role}, _read_parts(list(run), role), is_padded))
            fields = None
    if fields is not None:
        bare = clean_message(fields, Content(), is_padded)
        if not turns or (role == "assistant" and bare != {"role": role, "content": ""}):
            turns.insert(0, bare)
    return turns


def result_turn(content: object, call_id: object, name: object = None) -> Message:
    fields = {"role": "tool", "content": "", "tool_call_id": call_id, "name": name}
    return clean_message(fields, _read_parts(_result_parts(content), "tool"))


def reasoning_text(content: object) -> str:
    """Joins the content parts of a Responses API reasoning item into one text, with a paragraph for each."""
    return "\n\n".join(_text_of(part, _REASONING_KEYS | _TEXT_KEYS) for part in _as_parts(content))


def _as_parts(content: object) -> list[dict[str, Any]]:
    if content is None:
        return []
    if not isinstance(content, str | list):
        raise InputError(f"must have a content that is a string or a list of text parts, not {kind_of(content)}")
    parts = content if isinstance(content, list) else [content]
    return [part if isinstance(part, dict) else {"text": part} for part in parts]


def _result_parts(content: object) -> list[dict[str, Any]]:
    """Converts a tool's output into a list of content parts, such as [{"text": "72"}].

    TRL lets a tool return any Python value, so an output that is neither text nor such a list is serialised as JSON.
    """
    if content is None or isinstance(content, str) or (isinstance(content, list) and all(map(_is_part, content))):
        return _as_parts(content)
    return [{"text": json.dumps(content, ensure_ascii=False, default=str)}]


def _is_part(value: object) -> bool:
    """Whether a value is a message's content part, such as {"type": "text", "text": "a"}, and not a tool's own data."""
    if not isinstance(value, dict):
        return isinstance(value, str)
    fields = {key for key, item in value.items() if item is not None}
    if (kind := _type_of(value)) in _TEXT_KEYS:
        return bool(fields & _TEXT_FIELDS) and fields <= _TEXT_FIELDS | _PART_LABELS
    return kind.startswith(_OTHER_PARTS) or bool(fields & {kind, *_MEDIA_FIELDS})


def _read_parts(parts: list[dict[str, Any]], role: str) -> Content:
    """Collects the text, reasoning and tool calls from a message's list of content parts.

    Text parts are concatenated, as chat templates do. The parts of a tool's result are separate outputs, so they are
    joined by newlines.
    """
    if role in RESULT_ROLES:
        return Content("\n".join(_text_of(part, _TEXT_KEYS) for part in parts))
    # The text parts between tool calls. The runs are joined by newlines, so words around a call do not merge.
    runs: list[list[str]] = [[]]
    reasoning = []
    calls = []
    for part in parts:
        if (kind := _type_of(part)) in _CALLS:
            if role != "assistant":
                raise InputError(f"has a {kind} part, but its role is {role[:40]!r} and not 'assistant'")
            calls.append(_read_call_part(part))
            runs.append([])
        elif kind in _REASONING_KEYS:
            reasoning.append(_text_of(part, _REASONING_KEYS))
        elif kind != _ENCRYPTED:
            runs[-1].append(_text_of(part, _TEXT_KEYS))
    return Content("\n".join(filter(None, map("".join, runs))), "".join(reasoning), calls)


def _read_call_part(part: Mapping[str, Any]) -> dict[str, Any]:
    if _type_of(part) == "tool_use":
        return tool_call(part.get("name"), part.get("input"), part.get("id"), part.get("toolset_name"))
    if not isinstance(call := parsed_json(part.get("value")), dict) or not isinstance(call.get("name"), str):
        raise InputError("has a tool_call part whose value is not the JSON of a name and arguments")
    return {"type": "function", "function": call}


def _clean_result(part: Mapping[str, Any]) -> Message:
    content = part.get("value") if part.get("content") is None else part["content"]
    turn = result_turn(content, part.get("tool_use_id"))
    return {**turn, "is_error": True} if part.get("is_error") else turn


def _text_of(part: Mapping[str, Any], keys: Mapping[str, str]) -> str:
    if (kind := _type_of(part)) not in keys:
        raise InputError(f"has a part of the type {kind[:40]!r}, but only text can be scored")
    key = "value" if part.get(keys[kind]) is None and part.get("value") is not None else keys[kind]
    if not isinstance(text := part.get(key), str):
        raise InputError(f"has a {kind} part whose {key} is {kind_of(text)}, and not a string")
    return text


def _type_of(part: Mapping[str, Any]) -> str:
    return str(part.get("type") or "text")

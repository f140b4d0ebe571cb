"""Turns a list of messages, or of the Responses API's items, into clean turns.

That API gives a turn's reasoning, its text and each of its calls as separate items, which are joined again here.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from sidebranch.errors import InputError
from sidebranch.text.messages import (
    REASONING,
    REASONING_FIELDS,
    Content,
    Message,
    as_json_value,
    clean_message,
    is_plain,
    tool_call,
)
from sidebranch.text.parts import reasoning_text, result_turn, split_message

# An API's message object also has an id, a status, its usage and the like, none of which is part of the chat.
_MESSAGE_FIELDS = {"role", "content", "name", "refusal", "tool_calls", "function_call", "tool_call_id"}


def clean_chat(given: Iterable[Any], is_padded: bool, name: str) -> list[Message]:
    """If the chat `is_padded`, a null in a tool's arguments is Arrow's. `name` is what an error calls the chat."""
    chat: list[list[Message]] = []  # Each turn is a list of its pieces.
    shape: Message = {}  # This has every field that the last turn's pieces have.
    is_open = False  # Whether the last turn holds an item that is only a piece of a turn.
    for index, message in enumerate(given):
        try:
            turns, is_piece = ([message], False) if is_plain(message) else _read(as_json_value(message), is_padded)
        except InputError as error:
            raise InputError(f"message {index} of {name} {error}") from None
        if (is_open or is_piece) and chat and _continues(shape, turns[0]):
            chat[-1].append(turns[0])
            shape = {**shape, **turns[0], "content": shape["content"] or turns[0]["content"]}
            turns, is_piece = turns[1:], True
        chat += ([turn] for turn in turns)
        shape, is_open = turns[-1] if turns else shape, is_piece
    return [_joined(pieces) if pieces[1:] else pieces[0] for pieces in chat]


def is_item(value: object) -> bool:
    """Says whether this is an item that has no role: reasoning, a tool call or a tool's output."""
    return isinstance(value, dict) and isinstance(kind := value.get("type"), str) and kind in ITEM_READERS


def _read(message: Any, is_padded: bool) -> tuple[list[Message], bool]:
    """Returns the clean turns, and whether they are only a piece of an assistant's turn."""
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
    """A turn that has spoken and called nothing is over, unless a call follows. Calls stay beside their results."""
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
    """A summary stands in for reasoning that the API withholds."""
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

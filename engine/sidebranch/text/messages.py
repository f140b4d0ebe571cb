"""Brings a message to one clean form, whichever API, trainer or table it came from.

A clean message has a `role`, a `content` that is text, and no null field. Its reasoning is in `reasoning_content`, and
each of its `tool_calls` has its arguments as an object. Cleaning a clean message changes nothing.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from sidebranch.errors import InputError
from sidebranch.text.json_size import check_value_count

Message = Mapping[str, Any]

REASONING = "reasoning_content"
REASONING_FIELDS = (REASONING, "reasoning", "thinking")
CALL_LABELS = ("id", "call_id", "type", "index")  # These name a call, and are no part of what the policy chose.
_DEEPEST = 64
# For each type of content part, this has the key of its text, and the field that the text joins.
_PARTS = {
    **dict.fromkeys(("text", "input_text", "output_text"), ("text", "content")),
    "refusal": ("refusal", "content"),
    "thinking": ("thinking", REASONING),
    "reasoning": ("text", REASONING),
}


def is_message(value: object) -> bool:
    return isinstance(value, dict | Mapping) or hasattr(value, "model_dump")  # OpenAI's SDK gives pydantic models.


def is_plain(message: Any) -> bool:
    """Says whether this is only a role and a text, as nearly all messages are."""
    return (
        type(message) is dict
        and len(message) == 2
        and type(message.get("role")) is str
        and type(message.get("content")) is str
    )


def clean_message(given: object, is_padded: bool = False) -> Message:
    """Cleans one message. If its chat `is_padded`, a null in a tool's arguments is Arrow's, and not the caller's."""
    message = as_json_value(given)
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise InputError("must be an object with a role and a content")
    fields = {key: value for key, value in message.items() if value is not None}
    texts = _read_content(fields.pop("content", ""))
    if not texts["content"] and isinstance(fields.get("refusal"), str):
        texts["content"] = fields.pop("refusal")
    reasoning = _one_reasoning([texts[REASONING], *(fields.pop(name, "") for name in REASONING_FIELDS)])
    older_call = fields.pop("function_call", None)
    calls = _clean_calls(
        fields.pop("tool_calls", None) or ([{"type": "function", "function": older_call}] if older_call else []),
        is_padded,
    )
    if "content" not in message and not (calls or reasoning or texts["content"]):
        raise InputError(f"has no content; its fields are {', '.join(map(str, message))[:100]}")
    added = {REASONING: reasoning, "tool_calls": calls}
    return {"role": fields.pop("role"), "content": texts["content"], **{k: v for k, v in added.items() if v}, **fields}


def shows_padding(message: Any) -> bool:
    """Arrow gives every struct of a column all of the column's fields, and pandas then gives lists as arrays."""
    if not isinstance(message, Mapping):
        return False
    if isinstance(calls := message.get("tool_calls", ()), np.ndarray):
        return True
    return calls is None


def function_of(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the part of a tool call that has its name and its arguments. Some data has them in the call itself."""
    nested = call.get("function")
    return nested if isinstance(nested, dict) else call


def with_function(call: Mapping[str, Any], function: Mapping[str, Any]) -> Mapping[str, Any]:
    return function if function_of(call) is call else {**call, "function": function}


def as_json_value(value: Any, depth: int = 0) -> Any:
    """Turns arrays, tuples, mappings and pydantic models into lists and dicts, at any depth."""
    if value is None or isinstance(value, str):
        return value
    if depth > _DEEPEST:
        raise InputError(f"is nested too deeply; the limit is {_DEEPEST} levels")
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    elif hasattr(value, "model_dump"):
        value = value.model_dump()
    if isinstance(value, list | tuple):
        return [as_json_value(item, depth + 1) for item in value]
    if isinstance(value, dict | Mapping):
        return {key: as_json_value(item, depth + 1) for key, item in value.items()}
    return value


def without_nulls(value: Any) -> Any:
    """Removes the null fields of every object, at any depth. Arrow pads a struct with them."""
    if isinstance(value, list):
        return list(map(without_nulls, value))
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return value


def kind_of(value: object) -> str:
    return "null" if value is None else type(value).__name__


def _read_content(content: object) -> dict[str, str]:
    """Returns the text and the reasoning. Parts are joined with nothing between, as templates that take them do."""
    if not isinstance(content, str | list):
        raise InputError(f"must have a content that is a string or a list of text parts, not {kind_of(content)}")
    texts: dict[str, list[str]] = {"content": [], REASONING: []}
    for part in content if isinstance(content, list) else [content]:
        part = part if isinstance(part, dict) else {"text": part}
        if (kind := str(part.get("type") or "text")) not in _PARTS:
            raise InputError(f"has a part of the type {kind[:40]!r}, but only text can be scored")
        key, field = _PARTS[kind]
        if not isinstance(text := part.get(key), str):
            raise InputError(f"has a {kind} part whose {key} is {kind_of(text)}, and not a string")
        texts[field].append(text)
    return {field: "".join(parts) for field, parts in texts.items()}


def _one_reasoning(values: list[Any]) -> str:
    for value in values:
        if not isinstance(value, str):
            raise InputError(f"must have its reasoning as a string, not {kind_of(value)}")
    if len({value.strip() for value in values} - {""}) > 1:
        raise InputError(f"has different texts as its reasoning; keep one of {', '.join(REASONING_FIELDS)}")
    return next((value for value in values if value.strip()), "")


def _clean_calls(given: object, is_padded: bool) -> list[Mapping[str, Any]]:
    calls = _parsed(given)
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in map(_parsed, calls)):
        raise InputError("must have its tool_calls as a list of objects")
    return [_clean_call(_parsed(call), is_padded and calls is given) for call in calls]


def _clean_call(call: dict[str, Any], is_padded: bool) -> Mapping[str, Any]:
    function = {key: value for key, value in function_of(call).items() if value is not None}
    if "arguments" in function_of(call):
        arguments = function.get("arguments", {})
        if not isinstance(arguments, str):
            function["arguments"] = without_nulls(arguments) if is_padded else arguments
        elif isinstance(parsed := _parsed(arguments.strip() or "{}"), dict):
            function["arguments"] = parsed
    return with_function({key: value for key, value in call.items() if value is not None}, function)


def _parsed(value: object) -> Any:
    """Returns the value of JSON text. Any other text stays, since a policy may well write broken arguments."""
    if isinstance(value, str):
        check_value_count(value, "has a tool call that")
        with suppress(ValueError, RecursionError):
            return as_json_value(json.loads(value), depth=4)
    return value

"""Normalises one chat message, whichever API, trainer or dataset it came from.

A normalised message has a `role`, a `content` that is a string, and no null field. Its reasoning is in
`reasoning_content`, and each of its `tool_calls` has its arguments as a dict. Normalising twice changes nothing.
`api_messages.py` handles lists of content parts, and whole lists of messages.
"""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from sidebranch.errors import InputError
from sidebranch.text.json_size import check_value_count

Message = Mapping[str, Any]

REASONING = "reasoning_content"
REASONING_FIELDS = (REASONING, "reasoning", "thinking")
CALL_LABELS = ("id", "call_id", "type", "index")  # A tool call's bookkeeping fields, which the policy does not write.
SYSTEM_ROLES = frozenset(("system", "developer"))
RESULT_ROLES = frozenset(("tool", "function", "ipython"))
_DEEPEST = 64
# Message fields to drop. They hold a trainer's or an SDK's metadata, or a copy of the message's text.
_NOTES = frozenset(("loss_weight", "annotations", "parsed", "parsed_arguments", "provider_state"))
# Fields of a content part that no API sets to null. A null in one shows that Arrow added the field.
_PART_FIELDS = ("text", "value", "thinking", "name", "input", "tool_use_id")


class Content(NamedTuple):
    """The text, reasoning and tool calls that were found in a message's `content` field."""

    text: str = ""
    reasoning: str = ""
    calls: Sequence[dict[str, Any]] = ()


def is_message(value: object) -> bool:
    return isinstance(value, dict | Mapping) or hasattr(value, "model_dump")  # OpenAI's SDK gives pydantic models.


def is_plain(message: Any) -> bool:
    """Whether the message is a dict with only a string `role` and a string `content`, as nearly all are."""
    return (
        type(message) is dict
        and len(message) == 2
        and type(message.get("role")) is str
        and type(message.get("content")) is str
    )


def clean_message(message: Message, content: Content, is_padded: bool = False) -> Message:
    """Returns the message in the normalised form. `content` is the message's own `content` field, already parsed.

    `is_padded` means that the message was stored by Arrow, which adds null fields to tool arguments, so such nulls are
    dropped.
    """
    fields = _filled_fields(message)
    fields.pop("content", None)
    if "audio" in fields:
        raise InputError("has audio, but only text can be scored")
    text = content.text
    if isinstance(fields.get("refusal"), str) and (refusal := fields.pop("refusal")) != text:
        text = "\n".join(filter(None, [text, refusal]))
    reasoning = _one_reasoning([content.reasoning, *(fields.pop(name, "") for name in REASONING_FIELDS)])
    calls = _clean_calls(given, is_padded) if (given := fields.pop("tool_calls", None)) else []
    older = [{"type": "function", "function": call}] if (call := fields.pop("function_call", None)) else []
    if others := [*content.calls, *older]:
        # Some libraries give each tool call twice, in two formats, so skip the duplicates.
        listed = set(map(_spelling, calls))
        calls += [call for call in _clean_calls(others, is_padded) if _spelling(call) not in listed]
    if "content" not in message and not (calls or reasoning or text):
        raise InputError(f"has no content; its fields are {', '.join(map(str, message))[:100]}")
    added = {REASONING: reasoning, "tool_calls": calls}
    return {"role": fields.pop("role"), "content": text, **{k: v for k, v in added.items() if v}, **fields}


def tool_call(name: object, arguments: object, call_id: object, namespace: object = None) -> dict[str, Any]:
    """Builds a tool call in the format of OpenAI's Chat Completions API, which chat templates expect."""
    if not isinstance(name, str):
        raise InputError(f"has a tool call whose name is {kind_of(name)}, and not a string")
    function = {"name": f"{namespace}.{name}" if namespace else name, "arguments": arguments}
    return {"type": "function", "id": call_id, "function": function}


def shows_padding(message: Any) -> bool:
    """Whether a message seems to have been stored by Arrow or pandas, which fill absent fields with nulls.

    The signs are a null where no API puts one, or a NumPy array in place of a list.
    """
    if not isinstance(message, Mapping):
        return False
    calls = message.get("tool_calls", ())
    parts = message.get("content")
    if calls is None or isinstance(calls, np.ndarray) or isinstance(parts, np.ndarray):
        return True
    return isinstance(parts, list) and any(
        part.get(key, "") is None for part in parts if isinstance(part, dict) for key in _PART_FIELDS
    )


def function_of(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the dict that holds a tool call's name and arguments: `call["function"]`, or else `call` itself."""
    nested = call.get("function")
    return nested if isinstance(nested, dict) else call


def with_function(call: Mapping[str, Any], function: Mapping[str, Any]) -> Mapping[str, Any]:
    return function if function_of(call) is call else {**call, "function": function}


def as_json_value(value: Any, depth: int = 0) -> Any:
    """Converts arrays, sequences, mappings, pydantic models and paths to lists, dicts and text, at any depth."""
    if value is None or isinstance(value, str) or type(value) in (int, float, bool):
        return value
    if depth > _DEEPEST:
        raise InputError(f"is nested too deeply, or holds itself; the limit is {_DEEPEST} levels")
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    elif hasattr(value, "model_dump") and not callable(value):  # A recipe's function may be a pydantic model.
        value = value.model_dump()
    if isinstance(value, dict | Mapping):
        return {key: as_json_value(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | Sequence) and not isinstance(value, str | bytes):
        return [as_json_value(item, depth + 1) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def without_nulls(value: Any) -> Any:
    """Removes the null fields of every dict, at any depth. Arrow adds them to give all of a column's dicts the same
    keys.
    """
    if isinstance(value, list):
        return list(map(without_nulls, value))
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return value


def kind_of(value: object) -> str:
    return "null" if value is None else type(value).__name__


def _filled_fields(value: Mapping[str, Any]) -> dict[str, Any]:
    return {key: item for key, item in value.items() if item is not None and key not in _NOTES}


def _one_reasoning(values: list[Any]) -> str:
    for value in values:
        if not isinstance(value, str):
            raise InputError(f"must have its reasoning as a string, not {kind_of(value)}")
    if len({value.strip() for value in values} - {""}) > 1:
        raise InputError(f"has different texts as its reasoning; keep one of {', '.join(REASONING_FIELDS)}")
    return next((value for value in values if value.strip()), "")


def _clean_calls(given: object, is_padded: bool) -> list[Mapping[str, Any]]:
    calls = parsed_json(given)
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in map(parsed_json, calls)):
        raise InputError("must have its tool_calls as a list of objects")
    return [_clean_call(parsed_json(call), is_padded and calls is given) for call in calls]


def _clean_call(call: dict[str, Any], is_padded: bool) -> Mapping[str, Any]:
    # OpenAI's "custom" tools take one string instead of JSON arguments.
    if isinstance(custom := call.get("custom"), dict):
        call = tool_call(custom.get("name"), {"input": custom.get("input") or ""}, call.get("id"))
    elif function_of(call) is call and (call.get("type") == "custom" or call.get("namespace")):
        # The `verifiers` library puts a tool call's name and arguments at the top level, with no `function` field.
        given = call.get("arguments")
        arguments = {"input": given or ""} if call.get("type") == "custom" else given
        call = tool_call(call.get("name"), arguments, call.get("id"), call.get("namespace"))
    function = _filled_fields(function_of(call))
    # Put the name first: some chat templates print the keys in order, and OpenAI's SDK puts the name last.
    if "name" in function:
        function = {"name": function["name"], **function}
    if "arguments" in function_of(call):
        arguments = function.get("arguments", {})
        if not isinstance(arguments, str):
            function["arguments"] = without_nulls(arguments) if is_padded else arguments
        elif isinstance(parsed := parsed_json(arguments.strip() or "{}"), dict):
            function["arguments"] = parsed
    return with_function(_filled_fields(call), function)


def parsed_json(value: object) -> Any:
    """Parses a string as JSON. Invalid JSON, which a policy may write, and non-strings are returned unchanged."""
    if isinstance(value, str):
        check_value_count(value, "has a tool call that")
        with suppress(ValueError, RecursionError):
            return as_json_value(json.loads(value), depth=4)
    return value


def _spelling(call: Mapping[str, Any]) -> str:
    return repr(sorted(function_of(call).items(), key=lambda item: str(item[0])))

"""Reads the variables that a chat template gets beside the messages: `tools`, and the entries of
`chat_template_kwargs`.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sidebranch.errors import InputError, located
from sidebranch.text.messages import as_json_value, function_of, kind_of, without_nulls

Variables = Mapping[str, Any]

VARIABLE_COLUMNS = ("tools", "chat_template_kwargs")
NO_VARIABLES: Variables = {}
# Names that `chat_template_kwargs` may not set: the arguments of transformers' `apply_chat_template`, and the Jinja
# globals that it defines.
_RESERVED = {
    *("self", "conversation", "conversations", "messages", "tools", "documents", "chat_template"),
    *("add_generation_prompt", "continue_final_message", "sanitize_control_tokens", "compiled_template"),
    *("tokenize", "tokenizer_kwargs", "padding", "truncation", "max_length"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask"),
    *("raise_exception", "strftime_now", "namespace", "range", "dict"),
}
# Fields of a tool schema that only tell an API how to serve the tool. They are dropped, since no model sees them.
_SERVING_FIELDS = ("type", "cache_control", "defer_loading", "eager_input_streaming", "allowed_callers")
_TEXT_PARAMETER = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_LIKE_JSON = re.compile(r"\A\s*\[|\{")
_NOT_TOOLS = "a value of the column 'tools' holds no tool schemas, so it is left out"


def read_variables(tools: object, chat_template_kwargs: object) -> tuple[Variables, str | None]:
    """Builds the chat template's variables from one dataset row's `tools` and `chat_template_kwargs` values.

    Either value may be JSON text or None. Also returns a warning if `tools` holds no tool schemas. An empty list of
    tools is kept, since it tells `with_default_tools` not to add the reward's default tools.
    """
    variables = check_variables(chat_template_kwargs)
    # A dataset may have a `tools` column with another meaning. Ignore the value only if it looks nothing like JSON.
    if isinstance(tools, str) and not _LIKE_JSON.search(tools) and tools.strip() not in ("", "null"):
        return variables, _NOT_TOOLS
    with located("tools"):
        schemas = _read_cell(tools)
        if schemas is None or schemas == {}:
            return variables, None
        if schemas == []:
            return {**variables, "tools": []}, None
        schemas = schemas if isinstance(schemas, list) else [schemas]
        if not any(isinstance(tool, dict | list) or "{" in str(tool) for tool in schemas):
            return variables, _NOT_TOOLS
        schemas = list(map(clean_schema, schemas))
        if not all(map(_is_schema, schemas)):
            raise InputError("must be a list of schemas, each of which is an object with a name")
    return {**variables, "tools": without_nulls(schemas) if _is_padded(schemas) else schemas}, None


def with_default_tools(variables: Variables, tools: Sequence[Any] | None) -> Variables:
    """Adds the default tool schemas to one row's chat template variables, unless the row has its own `tools`.

    If the row's own list is empty, the variable is removed, since some chat templates would print an empty list.
    """
    if "tools" not in variables:
        return {**variables, "tools": tools} if tools else variables
    return variables if variables["tools"] else {name: value for name, value in variables.items() if name != "tools"}


def clean_schema(tool: Any) -> Any:
    """Converts a tool schema from Anthropic's or OpenAI's Responses API to the Chat Completions format.

    Any other value is returned unchanged.
    """
    if not isinstance(tool, dict) or tool.get("function") is not None:
        return tool
    fields = tool["custom"] if isinstance(tool.get("custom"), dict) else tool
    if fields.get("input_schema") is not None:
        parameters = fields["input_schema"]
    elif tool.get("type") == "custom":
        parameters = _TEXT_PARAMETER
    elif tool.get("type") == "function":
        parameters = fields.get("parameters")
    else:
        return tool
    # Use the usual key order, since chat templates print keys in order and an SDK's order may differ.
    function = {"name": None, "description": None, "parameters": None} | fields | {"parameters": parameters}
    unread = (*_SERVING_FIELDS, "input_schema")
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None and k not in unread}}


def check_variables(given: object) -> Variables:
    """Validates `chat_template_kwargs`, and drops its nulls.

    A reserved name, such as an argument of `apply_chat_template`, raises an error.
    """
    with located("chat_template_kwargs"):
        if (variables := _read_cell(given)) is None:
            return NO_VARIABLES
        if not isinstance(variables, dict) or not all(isinstance(name, str) for name in variables):
            raise InputError(f"must be an object of the template's variables, not {kind_of(variables)}")
        variables = {name: value for name, value in variables.items() if value is not None}
        if name := min(variables.keys() & _RESERVED, default=None):
            remedy = "; give them in the column 'tools'" if name == "tools" else ""
            raise InputError(f"cannot set {name}, which is not a variable of the template{remedy}")
    return variables or NO_VARIABLES


def _read_cell(cell: object) -> Any:
    if isinstance(cell, str):
        try:
            cell = json.loads(cell) if cell.strip() else None
        except (ValueError, RecursionError) as error:
            raise InputError(f"is text, but not JSON: {error}") from None
    if isinstance(cell := as_json_value(cell), list):  # Arrow's JSON type stores each item of a list as text.
        cell = [_read_cell(item) if isinstance(item, str) and item.startswith("{") else item for item in cell]
    return None if is_missing_value(cell) else cell


def is_missing_value(cell: object) -> bool:
    """Whether a table's cell is a missing value: None, or pandas' NaN or `NA`."""
    return (
        cell is None
        or (isinstance(cell, float | np.floating) and bool(cell != cell))
        or type(cell).__name__ == "NAType"
    )


def _is_schema(tool: object) -> bool:
    return isinstance(tool, dict) and isinstance(function_of(tool).get("name"), str)


def _is_padded(value: object) -> bool:
    """Whether a tool schema has null fields that Arrow added. Otherwise only `default` and `const` can be null."""
    if isinstance(value, dict):
        return any(
            _is_padded(item) or (item is None and key not in ("default", "const")) for key, item in value.items()
        )
    return isinstance(value, list) and any(map(_is_padded, value))

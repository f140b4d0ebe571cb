"""Parses a table cell that holds a list or an object, written as JSON or as Python or NumPy prints one.

pandas and `datasets` write the printed forms to CSV. `ast.literal_eval` cannot read NumPy's, which has no commas: it
would take `['a' 'b']` for one string. So a printed value is converted to JSON, and then parsed as JSON is.
"""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from sidebranch.data.json_values import parse_json
from sidebranch.errors import InputError
from sidebranch.text.api_messages import ITEM_READERS, is_item
from sidebranch.text.json_size import MAX_VALUES, TOO_MANY_VALUES

_TEXT = re.compile(r"""'(?:[^'\\\n]|\\[\\'"nrtxuU])*+'|"(?:[^"\\\n]|\\[\\'"nrtxuU])*+\"""")
_TOKEN = re.compile(rf"(?P<text>{_TEXT.pattern})|(?P<wrapper>array\(|,\s*+dtype=[\w<']+\)|\))|[\w.+-]+|\S")
_WORDS = {"None": "null", "True": "true", "False": "false"}
_OPENING = re.compile(r"\s*[\[{]")
# These patterns match the start of a serialised chat or message. A CSV cell that matches is treated as a chat even if
# it fails to parse, so the user gets an error and the broken JSON is not scored as text.
_CHAT = re.compile(r"""\s*\[\s*\{\s*(["'])(role|content|from\1\s*:\s*\1(human|gpt|system))\1\s*[:,]""")
_ITEMS = re.compile(rf"""\s*\[\s*\{{\s*(["'])type\1\s*:\s*\1(message|{"|".join(ITEM_READERS)})\1""")
_SHAREGPT_REPLY = re.compile(r"""\s*\{\s*(["'])from\1\s*:\s*\1(gpt|function_call)\1\s*,\s*\1value\1""")
_TEXTS = re.compile(r"\s*\['.*['\"]\]\s*", re.DOTALL)


def decode_cell(name: str, cell: Any) -> Any:
    """Parses a CSV cell that must hold JSON or a Python repr. A blank cell gives None; a non-string is unchanged."""
    if not isinstance(cell, str):
        return cell
    try:
        return _with_turns_decoded(_parse(cell)) if cell.strip() else None
    except InputError as error:
        raise InputError(
            f"its {name} cell must be JSON, with double quotes and decimal points, but {error}: {cell[:40]!r}"
        ) from None


def decode_if_nested(cell: Any) -> Any:
    """Parses a cell that holds a list or an object as text. Any other cell is returned unchanged."""
    if isinstance(cell, str) and _OPENING.match(cell):
        with suppress(InputError):
            return decode_cell("", cell)
    return cell


def decode_if_chat(name: str, cell: Any) -> Any:
    """Parses a cell that holds a chat or an assistant turn as text. Any other cell is returned unchanged."""
    if not isinstance(cell, str):
        return cell
    if _CHAT.match(cell) or _ITEMS.match(cell) or _SHAREGPT_REPLY.match(cell):
        return decode_cell(name, cell)
    value = decode_if_nested(cell)
    if isinstance(value, list):
        return value if _is_chat(value) else cell
    is_reply = _is_turn(value) and value.get("role", value.get("from")) in ("assistant", "gpt", "function_call")
    return value if is_reply else cell


def lists_responses(cell: str) -> bool:
    """Returns whether a CSV cell holds a list of responses, such as `['a', 'b']`, rather than one response's text.

    A malformed list counts too.
    """
    if _TEXTS.fullmatch(cell):
        return True
    value = decode_if_nested(cell)
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) or _is_chat(item) for item in value)


def _is_chat(value: Any) -> bool:
    """Returns whether the value is a list of chat messages.

    The list may also hold dicts with an unrecognised `type` key. It still counts as a chat, so that the chat parser can
    later report that type in its error.
    """
    if not isinstance(value, list) or not any(map(_is_turn, value)):
        return False
    return all(_is_turn(turn) or (isinstance(turn, dict) and "type" in turn) for turn in value)


def _is_turn(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    if is_item(value):
        return True
    if "role" in value:
        return "content" in value or "tool_calls" in value
    return "value" in value and value.get("from") in ("human", "gpt", "system", "function_call", "observation")


def _with_turns_decoded(value: Any) -> Any:
    """Parses a chat in which each message is a JSON string, which is how `datasets` exports a JSON-typed column."""
    if isinstance(value, list) and all(isinstance(item, str) and item.startswith('{"') for item in value):
        with suppress(InputError):
            return turns if _is_chat(turns := list(map(parse_json, value))) else value
    return value


def _parse(cell: str) -> Any:
    try:
        return parse_json(cell)
    except InputError as error:
        if _OPENING.match(cell):
            # Limit the size of the value. NumPy prints no commas to count, so the number of characters outside strings
            # serves as an upper bound on the number of items.
            if len(cell) > MAX_VALUES and len(_TEXT.sub("", cell)) > MAX_VALUES:
                raise InputError(f"it {TOO_MANY_VALUES}") from None
            with suppress(ValueError, SyntaxError):
                return parse_json("".join(_as_json_tokens(cell)))
        raise error


def _as_json_tokens(printed: str) -> Iterator[str]:
    follows_value = False
    for match in _TOKEN.finditer(printed):
        token = match[0]
        if match["wrapper"]:
            continue
        if token in ("'", '"'):
            raise ValueError("a quote is not closed")
        if follows_value and token not in ",:]}":
            yield "," if printed[match.start() - 1].isspace() else " "
        follows_value = token not in ",:[{"
        if match["text"]:
            yield json.dumps(ast.literal_eval(token))
        else:
            yield _WORDS.get(token, token + "0" * token.endswith("."))  # NumPy prints 1.0 as `1.`.

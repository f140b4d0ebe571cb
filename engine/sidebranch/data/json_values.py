"""Decodes and encodes JSON values so that a record's fields are written to the output exactly as they were read.

This module wraps Python's `json`, and adds three things: numbers keep their spelling (`4.10` stays `4.10`), a repeated
key is an error, and the depth of nesting and the number of values are limited.
"""

import json
import math
import re
from base64 import b64encode
from collections import Counter
from typing import Any

from sidebranch.data.record import Decimal
from sidebranch.errors import InputError
from sidebranch.text.json_size import check_value_count

MAX_NESTING = 100
TOO_DEEP = f"is nested too deeply; the limit is {MAX_NESTING} levels"
# Unicode line breaks. JSON allows them inside a string, but many readers split lines there, so they are escaped.
_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"has the field {name!r} more than once")
    return fields


def _as_text(value: Any) -> str:
    """Converts to text the types that Parquet has and JSON lacks: bytes, dates and decimals."""
    return b64encode(value).decode() if isinstance(value, bytes) else str(value)


DECODER = json.JSONDecoder(parse_float=Decimal, object_pairs_hook=_without_repeated_keys)
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=_as_text)


def parse_json(text: str) -> Any:
    """Parses one JSON value. Numbers keep their spelling, and a value that is too large or too deep is rejected."""
    check_value_count(text)
    try:
        value = DECODER.decode(text)
    except RecursionError:
        raise InputError(f"it {TOO_DEEP}") from None
    except ValueError:
        raise InputError("it is not") from None
    if is_too_deep(text, value):
        raise InputError(f"it {TOO_DEEP}")
    return value


def is_too_deep(text: str, value: Any) -> bool:
    """Returns whether the value, which was decoded from the text, is nested past the limit."""
    if text.count("[") + text.count("{") <= MAX_NESTING:
        return False
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        level = [child for child in children if isinstance(child, dict | list)]
    return bool(level)


def finite_or_null(value: Any) -> Any:
    """Replaces NaN and infinity at any depth, since JSON has neither."""
    if isinstance(value, dict):
        return {key: finite_or_null(item) for key, item in value.items()}
    if isinstance(value, list) and not set(map(type, value)) <= {int, str}:
        return list(map(finite_or_null, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def encode_line(value: Any) -> bytes:
    """Encodes one line of JSON Lines.

    The format must stay the same across releases, since `--resume` compares these bytes with an earlier run's.
    """
    line = _LINE_BREAKS.sub(lambda match: f"\\u{ord(match[0]):04x}", _encode(value))
    return line.encode(errors="backslashreplace") + b"\n"  # A lone surrogate becomes its JSON escape.


def _encode(value: Any) -> str:
    """Encodes a value as JSON, writing each number with the spelling that it had in the input, such as `4.10`.

    Lists and dicts are walked by hand, because neither `json` nor simplejson lets a float subclass supply its own text.
    """
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_ENCODER.encode(key)}: {_encode(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list) and not set(map(type, value)) <= {int, float, str}:
        return "[" + ", ".join(map(_encode, value)) + "]"
    return value.text if isinstance(value, Decimal) else _ENCODER.encode(value)

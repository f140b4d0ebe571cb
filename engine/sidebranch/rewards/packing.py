"""Shrinks a function's columns for a request, since a group must go whole and TRL repeats much for each row."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sidebranch.errors import InputError
from sidebranch.rewards.given import COMPLETION_IDS, as_json

_LONGEST_RUN = 32  # A value stands for at most this many rows, which bounds what a request can grow to.
Repeats = dict[str, list[int]]  # For each column, this has the rows whose value is that of the row before.


def pack(columns: Mapping[str, list[Any]], kept: Collection[str]) -> tuple[dict[str, list[Any]], Repeats]:
    """Leaves out repeated values, but for the columns that are `kept`, and writes token ids as text."""
    packed, repeats = dict(columns), Repeats()
    for name in columns.keys() - kept:
        texts = [json.dumps(value, default=as_json) for value in columns[name]]
        repeats[name] = [row for row in range(len(texts)) if row % _LONGEST_RUN and texts[row] == texts[row - 1]]
        left_out = set(repeats[name])
        values = texts if name == COMPLETION_IDS else columns[name]
        packed[name] = [None if row in left_out else value for row, value in enumerate(values)]
    return packed, repeats


def unpack(columns: Mapping[str, Any], repeats: Mapping[str, Sequence[int]], kept: Collection[str]) -> dict[str, Any]:
    unpacked = dict(columns)
    try:
        for name in repeats.keys() - kept:
            values = unpacked[name] = list(columns[name])
            if name == COMPLETION_IDS:
                values[:] = [text and _read_ids(text) for text in values]
            for row in repeats[name]:
                if row > 0 and row % _LONGEST_RUN:
                    values[row] = values[row - 1]
    except (LookupError, TypeError, ValueError, AttributeError):
        raise InputError("rows does not match the columns") from None
    return unpacked


def _read_ids(text: str) -> list[int] | None:
    return None if text == "null" else [int(token) for token in text.strip("[]").split(",") if token]

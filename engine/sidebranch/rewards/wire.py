"""The parts of the HTTP protocol that our client and server share.

Those are the limit on the number of JSON values in a request, and the private `rows` field of `/v1/score`.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sidebranch.errors import Fault, NotFiniteError, RowError
from sidebranch.rewards.call import Call, Cut, OnError
from sidebranch.rewards.results import Notice, Result
from sidebranch.text.variables import VARIABLE_COLUMNS

# Counting these characters bounds the number of values in a JSON body. Parsing too many would cause long garbage
# collection pauses.
MARKS = b"[{,"
MOST_MARKS = 1 << 20
_BYTES_PER_MARK = 16  # With a large --max-body, the limit rises to one opening bracket or comma per this many bytes.
# To score every turn of a rollout, the server renders each per-turn prefix separately. The total size of those prefixes
# is limited to this many times --max-body.
_MOST_PREFIX_BODIES = 16
_JSON_TEXT_FIELDS = frozenset(("tool_calls", "arguments", *VARIABLE_COLUMNS))
# A failed response: (its index in the request, the error message, what was at fault).
_Failure = tuple[int, str, Fault]


@dataclass(frozen=True)
class RowsRequest:
    """The private `rows` field of a `/v1/score` request: the fields of a `Call` other than its texts and columns."""

    on_error: OnError = OnError.RAISE
    is_penalty: bool = False
    records: list[int] = field(default_factory=list)
    scopes: list[int] = field(default_factory=list)
    errors: list[_Failure] = field(default_factory=list)
    prompt_errors: list[_Failure] = field(default_factory=list)
    floor: float | None = None
    # For each column, the rows whose value was omitted because it equals the previous row's.
    repeats: dict[str, list[int]] = field(default_factory=dict)
    # Under `score_turns`, the rollout prefixes to score, each as (response index, last assistant turn).
    cuts: Sequence[tuple[int, int | None]] = ()

    @classmethod
    def of(cls, call: Call, floor: float | None, repeats: dict[str, list[int]], cuts: list[Cut]) -> "RowsRequest":
        errors, prompt_errors = (
            [(index, found[row].cause, found[row].fault) for index, row in enumerate(call.ids) if row in found]
            for found in (call.errors, call.prompt_errors)
        )
        records = list(call.records)
        scopes = list(call.scopes)
        return cls(call.on_error, call.is_penalty, records, scopes, errors, prompt_errors, floor, repeats, cuts)


def errors_of(failures: list[_Failure]) -> dict[int, RowError]:
    return {index: RowError(cause, fault) for index, cause, fault in failures}


def write_row(result: Result) -> dict[str, Any] | None:
    """Serialises a result's warnings, nested sub-scores and error for an HTTP reply. Returns None if it has none of
    them.
    """
    fields: dict[str, Any] = {"notices": result.notices} if result.notices else {}
    if result.inner_parts:
        fields["inner_parts"] = result.inner_parts
    if error := result.error:
        fields["error"] = error.cause, error.fault, isinstance(error, NotFiniteError)
        fields |= {"is_floor": result.is_floor, "limit": result.limit}
    return fields or None


def read_row(fields: dict[str, Any], result: Result) -> None:
    result.notices = tuple(Notice(*notice) for notice in fields.get("notices", ()))
    result.inner_parts = fields.get("inner_parts")
    if "error" in fields:
        cause, fault, is_models = fields["error"]
        result.error = (NotFiniteError if is_models else RowError)(cause, Fault(fault))
        result.is_floor = fields["is_floor"]
        result.limit = fields["limit"]


class TooManyValuesError(Exception):
    """A request is too large: its JSON has too many values, or its rollouts' per-turn prefixes have too much text."""


def check_expansion(size: int, max_body: int) -> None:
    if size > max_body * _MOST_PREFIX_BODIES:
        limit = f"{_MOST_PREFIX_BODIES} times the server's --max-body of {max_body:,}"
        raise TooManyValuesError(f"the cuts after each turn have {size:,} characters, which is over {limit}; send less")


def most_marks(max_body: int) -> int:
    return max(MOST_MARKS, max_body // _BYTES_PER_MARK)


def parse_body(body: bytes, limit: int) -> Any:
    """Parses JSON, and raises if it has over `limit` opening brackets and commas.

    The count includes string fields that may themselves hold JSON, such as a tool call's arguments.
    """
    marks = 0

    def count(more: int) -> None:
        nonlocal marks
        if (marks := marks + more) > limit:
            raise TooManyValuesError(f"the body's JSON has over {limit:,} opening brackets and commas; send less")

    def count_json_text(fields: dict[str, Any]) -> dict[str, Any]:
        for name in _JSON_TEXT_FIELDS.intersection(fields):
            count(_marks_in_texts(fields[name]))
        return fields

    count(_marks_outside_strings(body))
    # These number hooks change no value. They make the C parser call into Python, which lets other threads take the
    # GIL.
    return json.loads(
        body, object_hook=count_json_text, parse_int=lambda text: int(text), parse_float=lambda text: float(text)
    )


def _marks_outside_strings(body: bytes) -> int:
    characters = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    outside = characters[~np.logical_xor.accumulate(characters == ord('"'))]
    return sum(int(np.count_nonzero(outside == mark)) for mark in MARKS)


def _marks_in_texts(value: object) -> int:
    if isinstance(value, list):
        return sum(map(_marks_in_texts, value))
    return sum(map(value.count, MARKS.decode())) if isinstance(value, str) else 0

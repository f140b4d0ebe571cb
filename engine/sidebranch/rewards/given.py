"""Keeps a caller's prompts, completions and columns in their original form, for a user's reward function.

Also compresses the columns for a request to a server that runs such a function.
"""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from sidebranch.data.record import find_key
from sidebranch.errors import InputError
from sidebranch.rewards.columns import as_list, is_column

COMPLETION_IDS = "completion_ids"
# The keywords that TRL passes which are not columns of the dataset.
TRL_KEYWORDS = (COMPLETION_IDS, "trainer_state", "log_extra", "log_metric", "environments")
_IMMUTABLE = frozenset((str, int, float, bool, bytes, type(None)))
_DEEPEST_COPY = 100

# `pack` omits a repeated value at most this many rows in a row, which bounds how much a request can expand.
_LONGEST_RUN = 32
Repeats = dict[str, list[int]]  # For each column, the rows whose value equals the previous row's.


@dataclass(frozen=True)
class CallerArguments:
    """The prompts, completions and other arguments exactly as the caller passed them, for a user's reward function.

    The lists always cover the caller's whole batch, and `rows` holds the indices that are now being scored.
    """

    prompts: list[Any]
    completions: list[Any]
    columns: dict[str, list[Any]]
    keywords: dict[str, Any]  # Arguments that are not per-response lists, such as TRL's `trainer_state`.
    rows: Sequence[int]
    logged: Sequence[int]  # The indices of this rank's own responses, for which TRL's `log_extra` expects values.

    @classmethod
    def of(cls, prompts: list[Any], completions: list[Any], others: Mapping[str, Any]) -> "CallerArguments":
        count = len(completions)
        columns = {name: as_list(values) for name, values in others.items() if is_column(values, count)}
        keywords = {name: value for name, value in others.items() if name not in columns}
        return cls(prompts, completions, columns, keywords, range(count), range(count))

    @classmethod
    def join(cls, shares: Sequence["CallerArguments"], rank: int) -> "CallerArguments":
        """Concatenates the arguments from all of a trainer's ranks. A column that a rank could not send is filled with
        None.
        """
        own = shares[rank]
        start = sum(len(share.rows) for share in shares[:rank])
        prompts = [prompt for share in shares for prompt in share.prompts]
        completions = [completion for share in shares for completion in share.completions]
        columns = {
            name: [value for share in shares for value in share.columns.get(name, [None] * len(share.rows))]
            for name in own.columns
        }
        return cls(
            prompts, completions, columns, own.keywords, range(len(prompts)), range(start, start + len(own.rows))
        )

    def select(self, indices: Sequence[int]) -> "CallerArguments":
        return replace(self, rows=[self.rows[index] for index in indices])

    def selected(self, values: Sequence[Any]) -> list[Any]:
        return [values[row] for row in self.rows]

    def portable(self, can_send: Callable[[object], bool], needed: Iterable[str]) -> "CallerArguments":
        """Returns a copy to send to another process.

        The copy lacks `keywords`, and any column that fails `can_send` unless that column is `needed`.
        """
        kept = {find_key(name, self.columns) for name in needed}
        columns = {name: values for name, values in self.columns.items() if name in kept or can_send(values)}
        return replace(self, columns=columns, keywords={})

    def for_trial(self, prompt: Any, responses: Sequence[str]) -> "CallerArguments":
        """Returns arguments for scoring dummy `responses` with the first row's column values, with TRL's logging
        disabled.
        """
        first = self.rows[0]
        count = len(responses)
        is_text = isinstance(self.completions[first], str)
        completions = [text if is_text else [{"role": "assistant", "content": text}] for text in responses]
        columns = {name: [values[first]] * count for name, values in self.columns.items()}
        # The real token ids would not match the dummy responses, so use their bytes as ids.
        if COMPLETION_IDS in columns:
            columns[COMPLETION_IDS] = [list(text.encode()) for text in responses]
        keywords = self.keywords | dict.fromkeys(self.keywords.keys() & {"log_extra", "log_metric"}, lambda *_: None)
        return CallerArguments([prompt] * count, list(completions), columns, keywords, range(count), range(count))

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.keywords, *self.columns, "prompts", "completions"]))

    def argument(self, name: str) -> Any:
        """Returns the value of one keyword argument for the user's function. Lists are copied, so the function may edit
        them.
        """
        lists = self.columns | {"prompts": self.prompts, "completions": self.completions}
        if name in lists:
            return _copied(self.selected(lists[name]))
        if name == "log_extra" and callable(self.keywords[name]) and list(self.rows) != list(self.logged):
            return partial(self._log_every_row, self.keywords[name])
        return self.keywords[name]

    def _log_every_row(self, log: Callable[[str, list[Any]], None], column: str, values: Sequence[Any]) -> None:
        """Calls TRL's `log_extra` with one value for each of this rank's responses, as TRL requires.

        A response that the function was not given, such as one that `only_if` skipped, gets None.
        """
        found = dict(zip(self.rows, values, strict=True))
        log(column, list(map(found.get, self.logged)))


def as_json(value: object) -> object:
    """Converts a NumPy value to a list or a scalar. Pass this function as the `default` of `json.dumps`."""
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"a value is a {type(value).__name__}")
    return value.tolist()


def is_json(values: object) -> bool:
    try:
        json.dumps(values, default=as_json)
    except (TypeError, ValueError, RecursionError):
        return False
    return True


def _copied(value: Any, depth: int = 0) -> Any:
    """Copies nested lists, dicts and arrays, but not the other objects in them.

    `deepcopy` would also copy a trainer's live objects, and two rows that shared a value would share its copy.
    """
    if type(value) in _IMMUTABLE or depth > _DEEPEST_COPY:
        return value
    if type(value) in (list, tuple):
        is_flat = _IMMUTABLE.issuperset(map(type, value))
        return type(value)(value if is_flat else [_copied(item, depth + 1) for item in value])
    if isinstance(value, dict):
        (duplicate := copy(value)).update({key: _copied(item, depth + 1) for key, item in value.items()})
        return duplicate
    if isinstance(value, np.ndarray) and value.dtype == object:
        return np.frompyfunc(partial(_copied, depth=depth + 1), 1, 1)(value)
    return copy(value) if isinstance(value, np.ndarray | list | set | bytearray) else value


def pack(columns: Mapping[str, list[Any]], kept: Collection[str]) -> tuple[dict[str, list[Any]], Repeats]:
    """Compresses dataset columns for an HTTP request, which must hold all the responses to a prompt.

    TRL repeats a prompt's column values for each response, so repeats are omitted. Token ids are written as one string
    per response. The columns in `kept` are left as they are.
    """
    packed = dict(columns)
    repeats = Repeats()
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

"""Reads preference pairs, and splits them by prompt into a training set and a held-out set."""

import hashlib
import json
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from sidebranch.data.files import Reader
from sidebranch.data.record import Record
from sidebranch.data.tasks import Task, check_no_media, check_variables_decoded, read_task
from sidebranch.errors import InputError, ResponseError, located
from sidebranch.text.chats import Exchange
from sidebranch.text.variables import VARIABLE_COLUMNS, Variables, read_variables, with_default_tools

# The most pairs that one record may give. Every chosen response in a record is paired with every rejected one.
_MOST_PAIRS = 4096


@dataclass(frozen=True, eq=False)
class Side:
    """One side of a preference pair: a record's chosen or rejected response, with its prompt."""

    exchange: Exchange
    record: Record
    role: str  # "chosen" or "rejected"
    label: str  # the response's name in error messages, such as "chosen" or "rejected[1]"
    index: int | None

    @property
    def place(self) -> str:
        return f"{self.record.place}, {self.label}"


@dataclass(frozen=True)
class TrainingPairs:
    sides: list[Side]
    indices: list[tuple[int, int]]  # Each pair is the indices in `sides` of its chosen and its rejected response.
    prompts: list[int]  # An id for each pair's prompt. Pairs with the same prompt have the same id.

    @property
    def exchanges(self) -> list[Exchange]:
        return [side.exchange for side in self.sides]

    def with_default_tools(self, tools: Sequence[Any] | None) -> "TrainingPairs":
        def settled(exchange: Exchange) -> Exchange:
            return replace(exchange, variables=with_default_tools(exchange.variables, tools))

        return replace(self, sides=[replace(side, exchange=settled(side.exchange)) for side in self.sides])


def read_pairs(reader: Reader, file: str, held_out: float, seed: int) -> tuple[TrainingPairs, TrainingPairs]:
    """Returns the training pairs and the held-out pairs. The split depends only on the prompts and the seed."""
    by_prompt: dict[bytes, list[tuple[Side, Side]]] = {}
    equal = draws = 0
    notices: set[str | None] = set()
    for record in reader.read(file):
        with located(record.place):
            task = _read_pair(record)
            variables, notice = read_variables(*map(task.variables.get, VARIABLE_COLUMNS))
        notices.add(notice)
        draws += task.is_draw
        if task.is_draw:
            continue
        for chosen, rejected in _pairs_of(task, variables):
            if chosen.exchange == rejected.exchange:
                equal += 1
                continue
            turns = [(turn["role"], " ".join((turn.get("content") or "").split())) for turn in chosen.exchange.prompt]
            key = hashlib.sha256(json.dumps([seed, turns]).encode()).digest()
            by_prompt.setdefault(key, []).append((chosen, rejected))
    if not by_prompt:
        cause = "chosen and rejected are the same" if not draws else "neither response is the better"
        raise InputError(f"{file}: has no usable pairs: in all {equal + draws:,}, {cause}")
    for notice in filter(None, notices):
        warnings.warn(f"{file}: {notice}", stacklevel=1)
    if draws:
        warnings.warn(f"{file}: left out {draws:,} draws, in which neither response is the better", stacklevel=1)
    if equal:
        warnings.warn(f"{file}: left out {equal:,} pairs whose chosen and rejected are the same", stacklevel=1)
    groups = [by_prompt[key] for key in sorted(by_prompt)]
    count = min(math.ceil(round(held_out * len(groups), 6)), len(groups) - 1)
    if held_out and not count:
        warnings.warn(f"{file}: has only one prompt, so none is held out", stacklevel=1)
    return _gather(groups[count:]), _gather(groups[:count])


@contextmanager
def naming_records(sides: Sequence[Side]) -> Iterator[None]:
    """Rewrites an error such as "response 7: ..." so that it names the file, record and field of `sides[7]`."""
    try:
        yield
    except ResponseError as error:
        raise InputError(f"{sides[error.index].place}: {error.cause}") from None


def _read_pair(record: Record) -> Task:
    task = read_task(record)
    check_no_media(record)
    check_variables_decoded(task)
    groups = task.response_fields
    if [group.role for group in groups] != ["chosen", "rejected"]:
        raise InputError(f"is not a usable pair: it has {groups[0].name}, but training needs chosen and rejected")
    if (count := len(groups[0].responses) * len(groups[1].responses)) > _MOST_PAIRS:
        raise InputError(f"its lists make {count:,} pairs; the limit is {_MOST_PAIRS:,}")
    return task


def _pairs_of(task: Task, variables: Variables) -> Iterator[tuple[Side, Side]]:
    chosen, rejected = (
        [
            Side(
                Exchange(task.prompt, chat, variables), task.record, group.role, label, index if group.is_list else None
            )
            for index, (chat, label) in enumerate(zip(group.responses, group.labels, strict=True))
        ]
        for group in task.response_fields
    )
    return product(chosen, rejected)


def _gather(groups: Sequence[Sequence[tuple[Side, Side]]]) -> TrainingPairs:
    """Flattens per-prompt lists of preference pairs into one set. A response in several pairs is stored once."""
    numbers: dict[Side, int] = {}
    indices = [
        (numbers.setdefault(chosen, len(numbers)), numbers.setdefault(rejected, len(numbers)))
        for group in groups
        for chosen, rejected in group
    ]
    return TrainingPairs(list(numbers), indices, [number for number, group in enumerate(groups) for _ in group])

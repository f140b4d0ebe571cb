"""`Call`, the batch that a reward is asked to score.

A row is one response, with its prompt and columns. Each row keeps its id when the call is split.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from sidebranch.errors import Fault, RowError
from sidebranch.planning.request import Request
from sidebranch.rewards.columns import (
    Cell,
    Columns,
    check_lengths,
    read_columns,
    read_variable_columns,
    with_tools_column,
)
from sidebranch.rewards.given import Given
from sidebranch.rewards.results import WARNED, Details, Evaluation, Notice, Results
from sidebranch.rewards.traits import BY_PROMPT, Traits
from sidebranch.rows import Rows, each
from sidebranch.text.chats import Exchanges, TextForm, Turns, is_one, pair_up
from sidebranch.text.variables import NO_VARIABLES, with_default_tools

_USUAL_TRAITS = Traits()
PART_NAME = re.compile(r"\w([\w -]{0,38}\w)?")  # A valid name for a branch or a criterion in a recipe.
_Rows = TypeVar("_Rows", bound=Sequence[Any])


def step_name(index: int) -> str:
    """Returns the name under which a process reward reports one step's probability."""
    return f"step_{index}"


class OnError(StrEnum):
    """What happens to a row that cannot be scored. The front end chooses."""

    RAISE = auto()  # Raise at the first such row.
    REPORT = auto()  # Store the error in the row's result.
    FLOOR = auto()  # Give the row the floor, a low fallback score, for a trainer.
    FLOOR_OR_NONE = auto()  # As FLOOR, but give None if the data is at fault, for a trainer that accepts None.

    @property
    def is_training(self) -> bool:
        return self in (OnError.FLOOR, OnError.FLOOR_OR_NONE)


class Ranks(Protocol):
    """The processes of a distributed trainer, which all make the same call with their own rows."""

    rank: int

    def gather(self, value: Any) -> list[Any]:
        """Returns every rank's value. All ranks must gather in the same order, on the trainer's thread."""


class Cut(NamedTuple):
    """Identifies a row that is a prefix of a rollout, in a call that scores turns."""

    rollout: int  # the rollout's index in the caller's call
    turn: int | None  # The prefix ends with this assistant turn, counted from 0. None means the whole rollout.


@dataclass(frozen=True)
class Call:
    """A batch of rows to score. A row that has already failed keeps its place, with blanks for what was unreadable."""

    exchanges: Exchanges
    ids: Sequence[int]  # Each row's index in the caller's original call.
    columns: Mapping[str, Sequence[Cell | RowError]] = field(default_factory=dict)
    explain: bool = False  # Whether to compute what only an explanation needs.
    form: TextForm = TextForm.CHAT
    on_error: OnError = OnError.RAISE
    errors: Mapping[int, RowError] = field(default_factory=dict)  # by id
    # Errors in the prompts, by row id. A reward that reads no prompt may ignore them.
    prompt_errors: Mapping[int, RowError] = field(default_factory=dict)
    warnings: Mapping[int, str] = field(default_factory=dict)  # by id; warnings about the caller's input
    records: Sequence[int] = ()  # Each row's record number, if the call holds several records.
    # For each row, an id that limits which rows it may be grouped with, such as the number of its pair in `eval`. Rows
    # with different ids are never in one group. 0 is the default.
    scopes: Sequence[int] = ()
    given: Given | None = None  # The caller's original arguments, kept only for a reward that `takes_given`.
    is_penalty: bool = False  # Whether a sum subtracts these scores, so that the worst score is the highest.
    floor: float | None = None  # A score for failed rows, sent by a client, which overrides the served reward's own.
    ranks: Ranks | None = None
    cuts: Sequence[Cut] = ()  # When turns are scored: the rollout and turn of each row, by row id.

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def templated(self) -> bool:
        return self.form is not TextForm.CHAT

    def select(self, indices: Sequence[int]) -> "Call":
        def pick(values: Sequence[Any]) -> list[Any]:
            return [values[index] for index in indices]

        return replace(
            self,
            exchanges=self.exchanges.select(indices),
            ids=pick(self.ids),
            columns={name: pick(values) for name, values in self.columns.items()},
            records=pick(self.records) if self.records else (),
            scopes=pick(self.scopes) if self.scopes else (),
            given=self.given and self.given.select(indices),
        )

    def without_failed(self) -> "Call":
        return self.select([at for at, row in enumerate(self.ids) if row not in self.errors]) if self.errors else self

    def failing(self, errors: Mapping[int, RowError]) -> "Call":
        return replace(self, errors={**self.errors, **errors}) if errors else self

    def with_tools(self, tools: Sequence[Any] | None, reads_prompt: bool, keeps_empty: bool) -> "Call":
        """Gives the reward's default `tools` to the rows that have none of their own.

        A client sets `keeps_empty`, so that a row's explicitly empty list of tools reaches the server.
        """
        given = self.given
        exchanges = self.exchanges
        if not (tools or exchanges.variables):
            return self
        if given and tools:
            given = replace(given, columns=with_tools_column(given.columns, tools, len(given.prompts)))
        if reads_prompt and not self.templated:
            rows = exchanges.variables or [NO_VARIABLES] * len(self)
            # Rows that shared a variables object must still share one, since equal variables are found by identity.
            settled = {
                key: row if keeps_empty and "tools" in row else with_default_tools(row, tools)
                for key, row in {id(row): row for row in rows}.items()
            }
            exchanges = replace(exchanges, variables=[settled[id(row)] for row in rows])
        return replace(self, given=given, exchanges=exchanges)

    def groups(self, by: str = BY_PROMPT) -> list[list[int]]:
        """Groups the rows' indices by a column's value, or by prompt within each record.

        Rows with different values in `scopes` are never in one group.
        """
        keys = map(id, self.exchanges.prompts) if by == BY_PROMPT else map(_group_key, self.columns[by], self.ids)
        groups = defaultdict(list)
        records = self.records if by == BY_PROMPT else ()
        scopes = self.scopes or [0] * len(self)
        for index, (key, scope) in enumerate(zip(keys, scopes, strict=True)):
            groups[key, scope, records[index] if records and not scope else 0].append(index)
        return list(groups.values())

    def screen(self, rows: _Rows) -> _Rows:
        """Returns `rows` unchanged, unless one holds an error that `on_error` treats as fatal, which is raised."""
        if self.on_error is not OnError.REPORT:
            for row, value in zip(self.ids, rows, strict=True):
                if isinstance(value, RowError) and self.is_ended_by(value):
                    raise value.naming(row) from value.__cause__
        return rows

    def is_spared(self, row: int) -> bool:
        return row in self.errors and self.errors[row].fault is Fault.GATE

    @property
    def fails_fast(self) -> bool:
        """Whether the first row that fails ends the call, so that later rows need not be encoded."""
        return self.on_error is OnError.RAISE

    def is_ended_by(self, error: RowError) -> bool:
        if self.on_error is OnError.RAISE:
            return error.fault is not Fault.GATE
        return self.on_error.is_training and error.fault is Fault.SETUP

    def sequence_read(self, ids: np.ndarray) -> Details | None:
        """Returns the explanation details for a row scored from one token sequence, or None without `explain`."""
        return Details(token_ids={"reward": ids}) if self.explain else None


def make_call(
    needed: Iterable[str],
    prompts: Turns | Iterable[Turns],
    responses: Iterable[Turns],
    columns: Columns | None,
    explain: bool = False,
    *,
    traits: Traits = _USUAL_TRAITS,
    form: TextForm = TextForm.CHAT,
    on_error: OnError = OnError.RAISE,
) -> Call:
    """Builds a `Call` from a caller's arguments, keeping the `needed` columns and those that a chat template reads."""
    prompts = list(prompts) if isinstance(prompts, Iterator) else prompts  # An iterator could not be read twice.
    responses = list(responses) if isinstance(responses, Iterator) else responses
    exchanges, prompt_errors, errors = pair_up(prompts, responses)
    columns = {} if columns is None else columns
    count = len(exchanges)
    warnings = dict[int, str]()
    if not on_error.is_training:  # A trainer also passes keywords that are not columns.
        check_lengths(columns, count)
    if traits.reads_prompt and form is TextForm.CHAT:
        variables, warnings, variable_errors = read_variable_columns(columns, count)
        exchanges = replace(exchanges, variables=variables)
        prompt_errors = variable_errors | prompt_errors
    cells = read_columns(traits.text_columns(needed), columns, count, traits.optional_columns)
    given = None
    if traits.takes_given:
        given = Given.of([prompts] * count if is_one(prompts) else list(prompts), list(responses), columns)
    return Call(exchanges, range(count), cells, explain, form, on_error, errors, prompt_errors, warnings, given=given)


def evaluation_of(call: Call, results: Results, traits: Traits) -> Evaluation:
    """Orders a call's results as its rows, and attaches the warnings about the caller's input."""
    for row in call.warnings.keys() & results.keys():
        results[row].notices += (Notice(WARNED, call.warnings[row]),)
    return Evaluation(results, call.ids, traits.parts)


def _group_key(cell: Cell | RowError, row: int) -> str | int:
    """Returns the key that a row is grouped by. A row with a missing value gets a group of its own."""
    return row if cell is None or isinstance(cell, RowError) else repr(cell)


def may_grow(call: Call) -> list[bool]:
    """Returns, for each row, whether a later call may extend its response, as with an agent's rollout.

    A plain string, a response from a file and a trainer's single reply are finished. Caching them would only evict
    prompts.
    """

    def is_open(response: Turns) -> bool:
        if isinstance(response, str) or call.records:
            return False
        return not call.on_error.is_training or len(response) > 1 or "tool_calls" in response[0]

    return [bool(call.cuts) or is_open(response) for response in call.exchanges.responses]


def growing(call: Call, groups: Rows[Sequence[Request]]) -> Rows[Sequence[Request]]:
    """Marks requests for the prefix cache to keep whole, if a later call may extend their response.

    This is only for rewards whose token sequences end with the response.
    """

    def mark(requests: Sequence[Request], grows: bool) -> Sequence[Request]:
        return [replace(request, grows_from=len(request.tokens)) for request in requests] if grows else requests

    return each(mark, groups, may_grow(call))

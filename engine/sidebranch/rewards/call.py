"""What a reward is asked: some rows, each with an id that stays the same in every piece of the call."""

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
PART_NAME = re.compile(r"\w([\w -]{0,38}\w)?")  # A recipe names a branch or a criterion so.
_Rows = TypeVar("_Rows", bound=Sequence[Any])


def step_name(index: int) -> str:
    """Returns the name of a process reward's part."""
    return f"step_{index}"


class OnError(StrEnum):
    """What becomes of a row that cannot be scored. The front end chooses."""

    RAISE = auto()  # The call ends as soon as one is found.
    REPORT = auto()  # Its result holds the error.
    FLOOR = auto()  # A trainer gets the floor for it.
    FLOOR_OR_NONE = auto()  # A trainer that takes None gets that where the data is at fault, and otherwise the floor.

    @property
    def is_training(self) -> bool:
        return self in (OnError.FLOOR, OnError.FLOOR_OR_NONE)


class Ranks(Protocol):
    """The processes of a distributed trainer, which all make the same call with their own rows."""

    rank: int

    def gather(self, value: Any) -> list[Any]:
        """Returns every rank's value. All ranks must gather in the same order, on the trainer's thread."""


class Cut(NamedTuple):
    """Where a row of a call that scores turns comes from."""

    rollout: int  # its index in the caller's call
    turn: int | None  # The row ends with this assistant turn, counted from 0. None is the whole rollout.


@dataclass(frozen=True)
class Call:
    """Some rows to be scored. One that has failed already keeps its place, with a blank for what was unreadable."""

    exchanges: Exchanges
    ids: Sequence[int]  # Each is the row's index in the caller's call.
    columns: Mapping[str, Sequence[Cell | RowError]] = field(default_factory=dict)
    explain: bool = False  # Without it, whatever only an explanation needs may be left out.
    form: TextForm = TextForm.CHAT
    on_error: OnError = OnError.RAISE
    errors: Mapping[int, RowError] = field(default_factory=dict)  # by id
    prompt_errors: Mapping[int, RowError] = field(default_factory=dict)  # These fail only a reward that reads it.
    warnings: Mapping[int, str] = field(default_factory=dict)  # by id, about what was given
    records: Sequence[int] = ()  # If the call holds several records, this has each row's.
    scopes: Sequence[int] = ()  # No group spans two of these, such as two pairs of `eval`. 0 is none.
    given: Given | None = None  # It is kept only for a reward that `takes_given`.
    is_penalty: bool = False  # Whether a sum subtracts these scores, so that the worst is the highest.
    floor: float | None = None  # A client's own, which replaces that of the server's reward.
    ranks: Ranks | None = None
    cuts: Sequence[Cut] = ()  # by id, if the rows are the cuts of rollouts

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
        """Gives the option `tools` to the rows that have none. A client `keeps_empty` lists, for its server to see."""
        given = self.given
        exchanges = self.exchanges
        if not (tools or exchanges.variables):
            return self
        if given and tools:
            given = replace(given, columns=with_tools_column(given.columns, tools, len(given.prompts)))
        if reads_prompt and not self.templated:
            rows = exchanges.variables or [NO_VARIABLES] * len(self)
            # Rows that share one object must still do so, since that is how equal variables are found.
            settled = {
                key: row if keeps_empty and "tools" in row else with_default_tools(row, tools)
                for key, row in {id(row): row for row in rows}.items()
            }
            exchanges = replace(exchanges, variables=[settled[id(row)] for row in rows])
        return replace(self, given=given, exchanges=exchanges)

    def groups(self, by: str = BY_PROMPT) -> list[list[int]]:
        """Returns the indices of the rows with each value in a column, or with each prompt in a record or a scope."""
        keys = map(id, self.exchanges.prompts) if by == BY_PROMPT else map(_group_key, self.columns[by], self.ids)
        groups = defaultdict(list)
        records = self.records if by == BY_PROMPT else ()
        scopes = self.scopes or [0] * len(self)
        for index, (key, scope) in enumerate(zip(keys, scopes, strict=True)):
            groups[key, scope, records[index] if records and not scope else 0].append(index)
        return list(groups.values())

    def screen(self, rows: _Rows) -> _Rows:
        """Takes a value or an error for each row, and raises the first error that ends this call."""
        if self.on_error is not OnError.REPORT:
            for row, value in zip(self.ids, rows, strict=True):
                if isinstance(value, RowError) and self.is_ended_by(value):
                    raise value.naming(row) from value.__cause__
        return rows

    def is_spared(self, row: int) -> bool:
        return row in self.errors and self.errors[row].fault is Fault.GATE

    @property
    def fails_fast(self) -> bool:
        """Whether a row that cannot be encoded ends the call, so that the rows after it need no work."""
        return self.on_error is OnError.RAISE

    def is_ended_by(self, error: RowError) -> bool:
        if self.on_error is OnError.RAISE:
            return error.fault is not Fault.GATE
        return self.on_error.is_training and error.fault is Fault.SETUP

    def sequence_read(self, ids: np.ndarray) -> Details | None:
        """Returns the details of a row for which a reward reads one sequence, if they are wanted."""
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
    """Cleans a caller's texts. It keeps the columns that are `needed`, and those that a chat template reads."""
    prompts = list(prompts) if isinstance(prompts, Iterator) else prompts  # They may be read twice.
    responses = list(responses) if isinstance(responses, Iterator) else responses
    exchanges, prompt_errors, errors = pair_up(prompts, responses)
    columns = {} if columns is None else columns
    count = len(exchanges)
    warnings = dict[int, str]()
    if not on_error.is_training:  # A trainer's keyword need not be a column.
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
    """Puts a call's results in its order, with the warnings about what was given."""
    for row in call.warnings.keys() & results.keys():
        results[row].notices += (Notice(WARNED, call.warnings[row]),)
    return Evaluation(results, call.ids, traits.parts)


def _group_key(cell: Cell | RowError, row: int) -> str | int:
    """A row with no value is in no other row's group."""
    return row if cell is None or isinstance(cell, RowError) else repr(cell)


def may_grow(call: Call) -> list[bool]:
    """A plain text, a file's response and a trainer's single reply are finished, and would only evict prompts."""

    def is_open(response: Turns) -> bool:
        if isinstance(response, str) or call.records:
            return False
        return not call.on_error.is_training or len(response) > 1 or "tool_calls" in response[0]

    return [bool(call.cuts) or is_open(response) for response in call.exchanges.responses]


def growing(call: Call, groups: Rows[Sequence[Request]]) -> Rows[Sequence[Request]]:
    """Marks the requests of the rows that may grow, for a reward whose sequences end with the response."""

    def mark(requests: Sequence[Request], grows: bool) -> Sequence[Request]:
        return [replace(request, grows_from=len(request.tokens)) for request in requests] if grows else requests

    return each(mark, groups, may_grow(call))

"""`Call`, the batch of responses that a reward is asked to score.

A "row" is one response with its prompt and its dataset columns. Each row keeps its id when the batch is split.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from sidebranch.errors import Fault, RowError, check_whole_number
from sidebranch.planning.request import Request
from sidebranch.rewards.best import only_winners
from sidebranch.rewards.columns import (
    Cell,
    Columns,
    check_lengths,
    read_columns,
    read_variable_columns,
    with_tools_column,
)
from sidebranch.rewards.given import CallerArguments
from sidebranch.rewards.results import WARNED, Details, Evaluation, Notice, Results
from sidebranch.rewards.traits import BY_PROMPT, Traits
from sidebranch.rows import Rows, each
from sidebranch.text.chats import Exchanges, TextForm, Turns, is_one, pair_up
from sidebranch.text.variables import NO_VARIABLES, with_default_tools

_USUAL_TRAITS = Traits()
PART_NAME = re.compile(r"\w([\w -]{0,38}\w)?")  # A valid name for a sub-score in a recipe, such as a judge's criterion.
_Rows = TypeVar("_Rows", bound=Sequence[Any])


def step_name(index: int) -> str:
    """Returns the name under which a process reward model reports the probability that one step is correct."""
    return f"step_{index}"


class OnError(StrEnum):
    """What happens to a response that cannot be scored. The command, route or trainer integration chooses."""

    RAISE = auto()  # Raise at the first such response.
    REPORT = auto()  # Store the error in the response's result, and go on.
    FLOOR = auto()  # Give the response a low fallback score (the "floor"), so that training goes on.
    FLOOR_OR_NONE = auto()  # Like FLOOR, but give None if the prompt or a column is at fault. TRL accepts None.

    @property
    def is_training(self) -> bool:
        return self in (OnError.FLOOR, OnError.FLOOR_OR_NONE)


class Ranks(Protocol):
    """The processes of a distributed trainer. Each calls the reward at the same time, with its own responses."""

    rank: int

    def gather(self, value: Any) -> list[Any]:
        """All-gathers `value`. Every rank must make these calls in the same order, on the trainer's thread."""


class Cut(NamedTuple):
    """Identifies a prefix of a multi-turn rollout. `score_turns` scores one prefix for each assistant turn."""

    rollout: int  # the rollout's index among the responses that the caller passed
    turn: int | None  # The prefix ends with this assistant turn, counted from 0. None means the whole rollout.


@dataclass(frozen=True)
class Call:
    """A batch of rows to score, where a row is one response with its prompt and its dataset columns.

    A row that has failed validation stays in the batch, with an empty text in place of whatever was invalid.
    """

    exchanges: Exchanges
    ids: Sequence[int]  # Each row's id, which is its index in the caller's original batch.
    columns: Mapping[str, Sequence[Cell | RowError]] = field(default_factory=dict)
    explain: bool = False  # Whether to also compute the sub-scores, texts and token ids that `explain` returns.
    form: TextForm = TextForm.CHAT
    on_error: OnError = OnError.RAISE
    errors: Mapping[int, RowError] = field(default_factory=dict)  # The rows that have already failed, by row id.
    # Errors in the prompts, by row id. A reward that never reads the prompt may ignore them.
    prompt_errors: Mapping[int, RowError] = field(default_factory=dict)
    warnings: Mapping[int, str] = field(default_factory=dict)  # Warnings about the caller's input, by row id.
    records: Sequence[int] = ()  # For input from a file, the number of the record that each response came from.
    # For each row, a number that limits grouping: rows with different numbers are never compared with each other. For
    # example, `sidebranch eval` gives each preference pair its own number. The default is 0.
    scopes: Sequence[int] = ()
    # The arguments exactly as the caller passed them. Kept only for a reward that calls a user's Python function.
    given: CallerArguments | None = None
    is_penalty: bool = False  # Whether this reward has a negative weight in a sum, so its highest score is its worst.
    # A score for failed responses that an HTTP client sent. It overrides the served reward's `floor` option.
    floor: float | None = None
    ranks: Ranks | None = None
    # Under `score_turns`: by row id, which rollout the row is a prefix of, and at which turn it ends.
    cuts: Sequence[Cut] = ()
    top: int | None = None  # Under `best`, only this many rows of each of the `contests` get a score.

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
        """Gives the reward's default tool schemas, `tools`, to the rows that have none of their own.

        The HTTP client sets `keeps_empty`, so that a row's explicitly empty list of tools reaches the server.
        """
        given = self.given
        exchanges = self.exchanges
        if not (tools or exchanges.variables):
            return self
        if given and tools:
            given = replace(given, columns=with_tools_column(given.columns, tools, len(given.prompts)))
        if reads_prompt and not self.templated:
            rows = exchanges.variables or [NO_VARIABLES] * len(self)
            # Rows that shared one dict of template variables must still share one, since later code compares by `id()`.
            settled = {
                key: row if keeps_empty and "tools" in row else with_default_tools(row, tools)
                for key, row in {id(row): row for row in rows}.items()
            }
            exchanges = replace(exchanges, variables=[settled[id(row)] for row in rows])
        return replace(self, given=given, exchanges=exchanges)

    def groups(self, by: str = BY_PROMPT) -> list[list[int]]:
        """Groups the rows' indices by their value in the column `by`, or by default by their prompt.

        Grouping by prompt keeps the records of an input file apart. Rows with different `scopes` are always kept apart.
        """
        keys = map(id, self.exchanges.prompts) if by == BY_PROMPT else map(_group_key, self.columns[by], self.ids)
        groups = defaultdict(list)
        records = self.records if by == BY_PROMPT else ()
        scopes = self.scopes or [0] * len(self)
        for index, (key, scope) in enumerate(zip(keys, scopes, strict=True)):
            groups[key, scope, records[index] if records and not scope else 0].append(index)
        return list(groups.values())

    def contests(self) -> list[list[int]]:
        """Groups the indices of the rows that compete under `top`: those of one scope, or else of one prompt."""
        by_scope: dict[int, list[int]] = defaultdict(list)
        unscoped = []
        for group in self.groups():
            if self.scopes and (scope := self.scopes[group[0]]):
                by_scope[scope] += group
            else:
                unscoped.append(group)
        return [*unscoped, *map(sorted, by_scope.values())]

    def screen(self, rows: _Rows) -> _Rows:
        """Raises the first error in `rows` that is fatal under the `on_error` policy. Otherwise returns `rows`
        unchanged.
        """
        if self.on_error is not OnError.REPORT:
            for row, value in zip(self.ids, rows, strict=True):
                if isinstance(value, RowError) and self.is_ended_by(value):
                    raise value.naming(row) from value.__cause__
        return rows

    def is_skipped(self, row: int) -> bool:
        return row in self.errors and self.errors[row].fault is Fault.GATE

    @property
    def fails_fast(self) -> bool:
        """Whether the first failed response raises, so that later responses need not be tokenised."""
        return self.on_error is OnError.RAISE

    def is_ended_by(self, error: RowError) -> bool:
        if self.on_error is OnError.RAISE:
            return error.fault is not Fault.GATE
        return self.on_error.is_training and error.fault is Fault.SETUP

    def token_details(self, ids: np.ndarray) -> Details | None:
        """Wraps the token ids that the model scored, for `explain` to return. Without `explain`, returns None."""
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
    """Validates a caller's prompts, responses and dataset columns, and builds the batch to score.

    Only the `needed` columns are kept, and those that a chat template reads, such as `tools`.
    """
    # These are read twice below, which an iterator does not allow.
    prompts = list(prompts) if isinstance(prompts, Iterator) else prompts
    responses = list(responses) if isinstance(responses, Iterator) else responses
    exchanges, prompt_errors, errors = pair_up(prompts, responses)
    columns = {} if columns is None else columns
    count = len(exchanges)
    warnings = dict[int, str]()
    # A trainer also passes arguments that are not per-response lists, such as `trainer_state`.
    if not on_error.is_training:
        check_lengths(columns, count)
    if traits.reads_prompt and form is TextForm.CHAT:
        variables, warnings, variable_errors = read_variable_columns(columns, count)
        exchanges = replace(exchanges, variables=variables)
        prompt_errors = variable_errors | prompt_errors
    cells = read_columns(traits.text_columns(needed), columns, count, traits.optional_columns)
    given = None
    if traits.takes_given:
        given = CallerArguments.of([prompts] * count if is_one(prompts) else list(prompts), list(responses), columns)
    return Call(exchanges, range(count), cells, explain, form, on_error, errors, prompt_errors, warnings, given=given)


def evaluation_of(call: Call, results: Results, traits: Traits) -> Evaluation:
    """Puts the results in the order of the batch's responses, and attaches the warnings about the caller's input."""
    for row in call.warnings.keys() & results.keys():
        results[row].notices += (Notice(WARNED, call.warnings[row]),)
    if call.top:
        winners = only_winners([results[row] for row in call.ids], call.contests(), call.top)
        results = dict(zip(call.ids, winners, strict=True))
    return Evaluation(results, call.ids, traits.parts)


def with_top(call: Call, k: object, name: str = "k") -> Call:
    """Asks for the scores of only each contest's `k` best rows. `name` is what the caller calls that argument."""
    return replace(call, top=check_whole_number(name, k, 1))


def _group_key(cell: Cell | RowError, row: int) -> str | int:
    """Returns the key for grouping a row by its column value. A row whose value is missing gets a group of its own."""
    return row if cell is None or isinstance(cell, RowError) else repr(cell)


def may_gain_turns(call: Call) -> list[bool]:
    """Returns, for each response, whether a later request may append turns to it, as with an agent's rollout.

    A plain string, a response from a file, and a single reply from a trainer are taken as final. Keeping their KV in
    the prefix cache would only evict prompts.
    """

    def is_open(response: Turns) -> bool:
        if isinstance(response, str) or call.records:
            return False
        return not call.on_error.is_training or len(response) > 1 or "tool_calls" in response[0]

    return [bool(call.cuts) or is_open(response) for response in call.exchanges.responses]


def cached_for_more_turns(call: Call, groups: Rows[Sequence[Request]]) -> Rows[Sequence[Request]]:
    """Asks the prefix cache to keep a request's whole sequence, if more turns may later be appended to its response.

    `groups` holds each response's engine requests. Their token sequences must end with the response.
    """

    def mark(requests: Sequence[Request], grows: bool) -> Sequence[Request]:
        return [replace(request, grows_from=len(request.tokens)) for request in requests] if grows else requests

    return each(mark, groups, may_gain_turns(call))

"""What a reward is asked, and what it answers."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sidebranch.planning.request import Floats
from sidebranch.rewards.columns import Cell, Columns, check_lengths, read_columns, read_variable_columns
from sidebranch.rewards.given import Given
from sidebranch.rewards.traits import Traits
from sidebranch.text.chats import Exchanges, TextForm, Turns, is_one, pair_up, printable
from sidebranch.text.truncation import Truncation

_USUAL_TRAITS = Traits()
PART_NAME = re.compile(r"\w([\w -]{0,38}\w)?")  # A recipe names a branch or a criterion so.


def step_name(index: int) -> str:
    """Returns the name of a process reward's part."""
    return f"step_{index}"


class CallNotice(str):
    """A warning about one call. Unlike one about a model or its template, it is given every time."""


@dataclass(frozen=True)
class Call:
    """Some responses to be scored, already checked."""

    exchanges: Exchanges
    columns: Mapping[str, Sequence[Cell]] = field(default_factory=dict)
    explain: bool = False  # Without it, whatever only an explanation needs may be left out.
    form: TextForm = TextForm.CHAT
    notices: Sequence[str] = ()  # These are warnings about what was given.
    allows_gaps: bool = False  # A response that lacks a column gets NaN, and is no error.
    records: Sequence[int] = ()  # If the call holds several records, this has each response's.
    given: Given | None = None  # It is kept only for a reward that `takes_given`.
    is_gated: bool = False  # `only_if` has taken some responses out.

    @property
    def templated(self) -> bool:
        return self.form is not TextForm.CHAT

    @property
    def has_gaps(self) -> bool:
        return any(None in cells or () in cells for cells in self.columns.values())

    def select(self, indices: Sequence[int]) -> "Call":
        columns = {name: [values[index] for index in indices] for name, values in self.columns.items()}
        records = [self.records[index] for index in indices] if self.records else ()
        given = self.given and self.given.select(indices)
        return replace(self, exchanges=self.exchanges.select(indices), columns=columns, records=records, given=given)

    def groups(self) -> list[list[int]]:
        """Returns the indices of the responses to each prompt. A group never spans records."""
        groups = defaultdict(list)
        for index, prompt in enumerate(self.exchanges.prompts):
            groups[id(prompt), self.records[index] if self.records else 0].append(index)
        return list(groups.values())

    def sequences_read(self, sequences: Iterable[np.ndarray]) -> list["Details"]:
        """Returns the details for a reward that reads one sequence for each response, if they are wanted."""
        return [Details(token_ids={"reward": ids}) for ids in sequences] if self.explain else []


@dataclass(frozen=True)
class Explanation:
    """One response's score, with its parts, the texts that were generated for it, and the tokens behind it."""

    score: float
    parts: dict[str, float] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    token_ids: dict[str, list[int]] = field(default_factory=dict)
    weakest: str | None = None  # This is the side branch, criterion or step that cost the most.
    relative: dict[str, float] = field(default_factory=dict)  # Each is a contribution, less that branch's usual one.

    def __str__(self) -> str:
        lines = [f"score {self.score:+.4f}" + (f"; weakest: {self.weakest}" if self.weakest else "")]
        width = max(map(len, self.parts), default=0)
        for name, value in self.parts.items():
            relative = f" ({self.relative[name]:+.4f})" if name in self.relative else ""
            lines.append(f"  {name:<{width}}  {value:+8.4f}{relative}  {printable(self.texts.get(name, ''))}".rstrip())
        lines += [f"  {name}: {printable(text)}" for name, text in self.texts.items() if name not in self.parts]
        return "\n".join(lines)


@dataclass(frozen=True)
class Details:
    """What only an explanation has. Its `parts` are those that differ from response to response."""

    parts: Mapping[str, float] = field(default_factory=dict)
    texts: Mapping[str, str] = field(default_factory=dict)
    token_ids: Mapping[str, np.ndarray] = field(default_factory=dict)
    weakest: str | None = None
    relative: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Evaluation:
    """A call's results."""

    scores: Floats  # [responses]; NaN marks a row that lacks a column, where the call allows that
    parts: Mapping[str, Floats] = field(default_factory=dict)
    details: Sequence[Details] = ()  # There is one for each response, or else none, as in plain scoring.
    truncations: Sequence[Truncation] = ()
    notices: Sequence[str] = ()  # These are any other warnings for the user.

    @property
    def truncated(self) -> list[int]:
        """The indices of the responses for which anything was cut."""
        return sorted({index for truncation in self.truncations for index in truncation.indices})

    @property
    def warnings(self) -> list[str]:
        cuts = [truncation.describe(len(self.scores)) for truncation in self.truncations if truncation.indices]
        return [*cuts, *self.notices]

    def details_of(self, index: int) -> Details:
        return self.details[index] if self.details else Details()

    def explanation(self, index: int) -> Explanation:
        details = self.details_of(index)
        return Explanation(
            float(self.scores[index]),
            parts={name: float(values[index]) for name, values in self.parts.items()} | dict(details.parts),
            texts=dict(details.texts),
            token_ids={name: ids.tolist() for name, ids in details.token_ids.items()},
            weakest=details.weakest,
            relative=dict(details.relative),
        )


def with_gaps(evaluation: Evaluation, scored: Sequence[int], total: int) -> Evaluation:
    """Spreads the results of the rows that were `scored` over a whole call. The other rows get NaN."""
    gaps = sorted(set(range(total)) - set(scored))
    missing = np.full(len(gaps), np.nan, np.float32)
    return join_evaluations([scored, gaps], [evaluation, Evaluation(missing, dict.fromkeys(evaluation.parts, missing))])


def join_evaluations(selections: Sequence[Sequence[int]], pieces: Sequence[Evaluation]) -> Evaluation:
    """Puts the results of a call's selections back in the call's order. Each response is in one selection."""
    if not pieces:
        return Evaluation(np.empty(0, np.float32))
    order, first = np.argsort(np.concatenate([np.array(indices, np.int64) for indices in selections])), pieces[0]
    has_details = any(piece.details for piece in pieces)
    details = [piece.details_of(at) for piece in pieces for at in range(len(piece.scores))] if has_details else []
    cut: dict[tuple[int | None, str], list[int]] = defaultdict(list)
    for indices, piece in zip(selections, pieces, strict=True):
        for truncation in piece.truncations:
            cut[truncation.max_length, truncation.what] += [indices[index] for index in truncation.indices]
    return Evaluation(
        np.concatenate([piece.scores for piece in pieces])[order],
        parts={name: np.concatenate([piece.parts[name] for piece in pieces])[order] for name in first.parts},
        details=[details[index] for index in order.tolist()] if details else (),
        truncations=[Truncation(sorted(set(indices)), *key) for key, indices in cut.items()],
        notices=list(dict.fromkeys(notice for piece in pieces for notice in piece.notices)),
    )


def make_call(
    needed: Iterable[str],
    prompts: Turns | Iterable[Turns],
    responses: Iterable[Turns],
    columns: Columns | None,
    explain: bool = False,
    *,
    traits: Traits = _USUAL_TRAITS,
    form: TextForm = TextForm.CHAT,
    allow_gaps: bool = False,
) -> Call:
    """Cleans a caller's texts. It keeps the columns that are `needed`, and those that a chat template reads.

    `allow_gaps` is for a trainer's data, where a cell may be empty, and a keyword need not be a column.
    """
    prompts = list(prompts) if isinstance(prompts, Iterator) else prompts  # They may be read twice.
    responses = list(responses) if isinstance(responses, Iterator) else responses
    exchanges, columns = pair_up(prompts, responses), {} if columns is None else columns
    count, notices = len(exchanges), list[str]()
    if not allow_gaps:
        check_lengths(columns, count)
    if traits.reads_prompt and form is TextForm.CHAT:
        variables, notices = read_variable_columns(columns, count)
        exchanges = replace(exchanges, variables=variables)
    cells, given = read_columns(traits.text_columns(needed), columns, count, allow_gaps), None
    if traits.takes_given:
        given = Given.of([prompts] * count if is_one(prompts) else list(prompts), list(responses), columns)
    return Call(exchanges, cells, explain, form, notices, allow_gaps, given=given)

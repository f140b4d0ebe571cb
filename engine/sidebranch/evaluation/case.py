"""Defines a labelled record (`Case`), its kinds, and the reward's mistakes, of which a report shows the worst."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from heapq import merge
from operator import attrgetter
from typing import Any

from sidebranch.data.record import Record
from sidebranch.data.tasks import Task, read_task
from sidebranch.errors import InputError
from sidebranch.text.steps import given_steps

_WORST, _WORST_OF_A_BRANCH = 20, 5


class CaseKind(Enum):
    """The benchmark format of a record, which decides how its scores are turned into accuracy."""

    PAIRS = auto()
    RM_BENCH = auto()
    BEST_OF_FOUR = auto()  # RewardBench 2
    TIES = auto()  # RewardBench 2's subset of that name
    CANDIDATES = auto()
    STEPS = auto()  # ProcessBench


@dataclass(frozen=True, slots=True)
class Case:
    """One labelled record, with its scores.

    A preference record lists its chosen responses and then its rejected ones, and a best-of-N record its candidates.
    A ProcessBench record has a score for each reasoning step, and one label: its first wrong step, or -1.
    """

    task: Task  # Has no responses if a scored file has no texts, and has an error if the record is skipped.
    sizes: tuple[int, ...]  # the counts: (chosen, rejected), (candidates,) or (steps,)
    kind: CaseKind = CaseKind.PAIRS
    subset: str = ""  # the benchmark's subset, which for RM-Bench is the domain
    labels: Sequence[float] = ()  # one for each candidate
    scores: Sequence[float] = ()
    explanations: Sequence[Any] = ()
    other_scores: Sequence[float] = ()  # the scores of the run given by --against
    # From a pairwise judge: for each pair, the probability that the chosen response wins.
    meetings: Sequence[float] = ()
    other_meetings: Sequence[float] = ()
    # The parsed id of a record in RewardBench 2's Ties subset: "ref" or "tied", and the question's number.
    question: tuple[str, int] | None = None
    answer_ids: Sequence[int] = ()  # With --answer: an id for each candidate's final answer, or -1 for none.

    @property
    def runs(self) -> tuple[Sequence[float], ...]:
        return (self.scores, self.other_scores) if self.other_scores else (self.scores,)

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.task.record.place}: {cause}")


def read_finite(value: Any, name: str) -> float:
    try:
        if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
            return float(value)
    except OverflowError:
        pass
    raise InputError(f"{name} must be a finite number, not {'null' if value is None else repr(value)[:40]}")


def with_texts(record: Record) -> Case:
    task = read_task(record, needs_prompt=False)
    if task.response_fields[0].name == "steps":
        return Case(task, (len(given_steps(task.responses[0][0])),), CaseKind.STEPS)
    if task.response_fields[0].role == "response":
        raise InputError(
            "has one response, so nothing to compare; it needs chosen and rejected, or responses and labels"
        )
    return Case(task, tuple(len(field.responses) for field in task.response_fields))


def find_filled(record: Record, *names: str) -> dict[str, Any]:
    """Returns the named fields that are not empty. A table of mixed records has empty cells for absent fields."""
    return {name: value for name, value in record.find(*names).items() if value is not None and value != ""}


@dataclass(frozen=True)
class Mistake:
    """A case in which the reward preferred a worse response. A report shows the texts of only the worst few."""

    case: Case
    better: int  # `better` and `preferred` are indices into the case's responses.
    preferred: int
    margin: float  # A lower margin is a worse mistake.
    branch: str | None = None  # The part of the score, such as a side branch, that most favoured the wrong response.


def keep_worst(kept: list[Mistake], found: Iterable[Mistake]) -> list[Mistake]:
    """Merges two lists sorted worst first, keeping at most one mistake per record and a few per branch."""
    worst: dict[int, Mistake] = {}
    shown: Counter[str | None] = Counter()
    for mistake in merge(kept, found, key=attrgetter("margin")):
        if id(mistake.case) not in worst and shown[mistake.branch] < (_WORST_OF_A_BRANCH if mistake.branch else _WORST):
            shown[mistake.branch] += 1
            worst[id(mistake.case)] = mistake
        if shown[None] == _WORST:
            break
    return list(worst.values())

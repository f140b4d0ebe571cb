"""Defines `EvalCase`, a labelled record for `eval`, and `Mistake`, a record that the reward ranked wrongly."""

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

_MAX_MISTAKES, _MAX_MISTAKES_PER_BRANCH = 20, 5


class BenchmarkFormat(Enum):
    """The benchmark format of a record, which decides how its scores are turned into accuracy."""

    PAIRS = auto()
    RM_BENCH = auto()
    BEST_OF_FOUR = auto()  # RewardBench 2
    TIES = auto()  # RewardBench 2's "Ties" subset, in which several answers are equally right
    CANDIDATES = auto()
    STEPS = auto()  # ProcessBench


@dataclass(frozen=True, slots=True)
class EvalCase:
    """One labelled record of an evaluation set, with the scores that the reward model gave it.

    For a preference record, `scores` has the chosen responses' scores and then the rejected ones'. For a Best-of-N
    record it has one score per candidate. For a ProcessBench record it has one per reasoning step, and the only label
    is the index of the first wrong step, or -1.
    """

    # The parsed prompt and responses. They are empty if the file holds only scores, and `task.error` is set if the
    # record is bad and was skipped.
    task: Task
    # How many scores there are: (chosen, rejected), (candidates,) or (steps,), depending on the record's format.
    sizes: tuple[int, ...]
    kind: BenchmarkFormat = BenchmarkFormat.PAIRS
    subset: str = ""  # the benchmark's subset, which for RM-Bench is the domain
    labels: Sequence[float] = ()  # for Best-of-N, the true quality of each candidate response
    scores: Sequence[float] = ()
    explanations: Sequence[Any] = ()
    other_scores: Sequence[float] = ()  # a second reward's scores, from the file given to `eval --against`
    # If the reward is a pairwise LLM judge: for each (chosen, rejected) pair, the probability that chosen wins.
    meetings: Sequence[float] = ()
    other_meetings: Sequence[float] = ()
    # For RewardBench 2's "Ties" subset: the record's id, parsed, so that "ref:7" becomes ("ref", 7).
    question: tuple[str, int] | None = None
    # With `eval --answer`: a number for each candidate's final answer, equal for equivalent answers, or -1 for none.
    answer_ids: Sequence[int] = ()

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


def with_texts(record: Record) -> EvalCase:
    task = read_task(record, needs_prompt=False)
    if task.response_fields[0].name == "steps":
        return EvalCase(task, (len(given_steps(task.responses[0][0])),), BenchmarkFormat.STEPS)
    if task.response_fields[0].role == "response":
        raise InputError(
            "has one response, so nothing to compare; it needs chosen and rejected, or responses and labels"
        )
    return EvalCase(task, tuple(len(field.responses) for field in task.response_fields))


def find_filled(record: Record, *names: str) -> dict[str, Any]:
    """Returns those of the named fields that have a value. In a table, a field that a record lacks is null or ""."""
    return {name: value for name, value in record.find(*names).items() if value is not None and value != ""}


@dataclass(frozen=True)
class Mistake:
    """A record in which the reward model preferred a worse response. The HTML report shows the worst few."""

    case: EvalCase
    # The index of the response that the labels favour. `preferred` is the index of the one that the reward favoured.
    better: int
    preferred: int
    margin: float  # how wrong the reward was; more negative is worse
    # The component of the score, such as one term of a sum of rewards, that most favoured the wrong response.
    branch: str | None = None


def keep_worst(kept: list[Mistake], found: Iterable[Mistake]) -> list[Mistake]:
    """Merges two lists of mistakes, each sorted worst first, and keeps only as many as the report shows.

    At most one is kept for each record, and only a few for each score component that is blamed (`Mistake.branch`).
    """
    worst: dict[int, Mistake] = {}
    shown: Counter[str | None] = Counter()
    for mistake in merge(kept, found, key=attrgetter("margin")):
        if id(mistake.case) not in worst and shown[mistake.branch] < (
            _MAX_MISTAKES_PER_BRANCH if mistake.branch else _MAX_MISTAKES
        ):
            shown[mistake.branch] += 1
            worst[id(mistake.case)] = mistake
        if shown[None] == _MAX_MISTAKES:
            break
    return list(worst.values())

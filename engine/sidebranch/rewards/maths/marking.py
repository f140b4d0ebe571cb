"""Grades the final answers of maths responses against the correct ("gold") answers."""

from collections.abc import Callable, Sequence
from enum import IntEnum, auto
from itertools import chain, product

from sidebranch.rewards.maths.checker import MOST_BYTES, SECONDS, Checker, Pair
from sidebranch.rewards.results import COUNT, UNCHECKED, Notice
from sidebranch.text.answers import Answer
from sidebranch.text.maths import Form, Interpretation, letters, read_answer, read_gold

Interpretations = tuple[Interpretation, ...]

# For speed, an answer is compared with the correct answer as plain text only if it is at most twice as long, plus this
# many characters of markup.
_MOST_MARKUP = 100

GAVE_UP = Notice(
    UNCHECKED, f"{COUNT} answers took over {SECONDS} seconds or {MOST_BYTES >> 30} GiB to check, and count as wrong"
)


class Mark(IntEnum):
    """The outcome of grading one answer. If there are several correct answers, the outcome listed first here wins."""

    RIGHT = auto()
    CRASHED = auto()  # The worker process died on every attempt, and not from its time or memory limit.
    UNCHECKED = auto()  # The check ran out of time or memory.
    WRONG = auto()
    NO_GOLD = auto()  # The correct answer cannot be parsed.


def describe_unchecked(count: int, total: int) -> str:
    return GAVE_UP.describe(count, total)


def worker_text(reading: Interpretation) -> str:
    return reading.text if reading.form is Form.PROSE else f"\\boxed{{{reading.text}}}"


def mark(
    checker: Checker,
    rows: Sequence[tuple[tuple[Answer, ...], Answer]],
    accepts_prose: bool = False,
    check_cancelled: Callable[[], None] = lambda: None,
) -> list[Mark]:
    """Grades each (correct answers, response's answer) pair in `rows`. Equalling any one correct answer is enough."""
    distinct = dict.fromkeys(rows)
    golds = {gold: read_gold(gold) for gold in {gold for row, _ in distinct for gold in row}}
    answers = {answer: read_answer(answer, accepts_prose) for _, answer in distinct}
    pairs = {(gold, answer): _pairs(golds[gold], answers[answer]) for row, answer in distinct for gold in row}
    verdicts = checker.compare(chain.from_iterable(pairs.values()), check_cancelled)
    # Where a comparison ran out of time or memory, parse the correct answer alone, to see whether it is the cause.
    alone = checker.compare(((gold, "") for (gold, _), each in verdicts.items() if each.gave_up), check_cancelled)

    def mark_one(gold: Answer, answer: Answer) -> Mark:
        asked = pairs[gold, answer]
        parsed = [verdicts[pair] for pair in asked if alone.get((pair[0], ""), verdicts[pair]).gold is not None]
        is_readable = bool(parsed if asked else golds[gold])
        if any(each.is_equal for each in parsed) or (is_readable and _have_same_words(golds[gold], answers[answer])):
            return Mark.RIGHT
        if any(verdicts[pair].has_crashed for pair in asked):
            return Mark.CRASHED
        if not is_readable:
            return Mark.NO_GOLD
        return Mark.UNCHECKED if any(each.gave_up for each in parsed) else Mark.WRONG

    marks = {(row, answer): min([mark_one(gold, answer) for gold in row] or [Mark.NO_GOLD]) for row, answer in distinct}
    return [marks[row] for row in rows]


def _pairs(gold: Interpretations, answer: Interpretations) -> list[Pair]:
    """Returns the (correct answer, response's answer) formulas that Math-Verify must compare.

    If the response has no comparable formula, the correct answer is paired with "", to test whether it parses.
    """
    pairs: list[Pair] = []
    for right in gold:
        if right.form is not Form.WORDS:
            rivals = [each for each in answer if each.form is not Form.WORDS and right.may_equal(each)]
            pairs += [(worker_text(right), text) for text in list(map(worker_text, rivals)) or [""]]
    return pairs


def _have_same_words(gold: Interpretations, answer: Interpretations) -> bool:
    return any(
        Form.WORDS in (right.form, given.form)
        and Form.PROSE not in (right.form, given.form)
        and right.may_equal(given)
        and len(given.text) <= 2 * len(right.text) + _MOST_MARKUP
        and letters(right) == letters(given)
        for right, given in product(gold, answer)
    )

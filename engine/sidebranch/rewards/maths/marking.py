"""Marks final answers against their golds, and groups those that are equal."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from itertools import product

from sidebranch.rewards.maths.checker import MOST_BYTES, SECONDS, Checker, Pair
from sidebranch.rewards.results import COUNT, UNCHECKED, Notice
from sidebranch.text.maths import stated_answer, stated_gold

_ZERO = stated_answer("0")


GAVE_UP = Notice(
    UNCHECKED, f"{COUNT} answers took over {SECONDS} seconds or {MOST_BYTES >> 30} GiB to check, and count as wrong"
)


class Mark(Enum):
    RIGHT = auto()
    WRONG = auto()
    UNCHECKED = auto()  # The check ran out of time or memory.
    CRASHED = auto()  # Something else ended the check each time that it was tried.
    NO_GOLD = auto()  # None of the golds can be parsed.


def describe_unchecked(count: int, total: int) -> str:
    return GAVE_UP.describe(count, total)


def mark(
    checker: Checker, pairs: Sequence[tuple[Sequence[str], str]], check_cancelled: Callable[[], None] = lambda: None
) -> list[Mark]:
    """Takes each row's golds and its answer, which is right if it equals any of them."""
    stated = {gold: stated_gold(gold) for gold in set().union(*(golds for golds, _ in pairs))}
    rows = [list(product(map(stated.__getitem__, golds), [stated_answer(answer)])) for golds, answer in pairs]
    verdicts = checker.compare((pair for row in rows for pair in row), check_cancelled)
    # Where a check gave up, the gold may be at fault.
    alone = checker.compare(((gold, "") for (gold, _), each in verdicts.items() if each.gave_up), check_cancelled)

    def mark_row(row: list[Pair]) -> Mark:
        parsed = [verdicts[pair] for pair in row if alone.get((pair[0], ""), verdicts[pair]).gold is not None]
        if any(each.is_equal for each in parsed):
            return Mark.RIGHT
        if any(verdicts[pair].has_crashed for pair in row):
            return Mark.CRASHED
        if not parsed:
            return Mark.NO_GOLD
        return Mark.UNCHECKED if any(each.gave_up for each in parsed) else Mark.WRONG

    return list(map(mark_row, rows))


def group_answers(checker: Checker, answers: Sequence[str]) -> tuple[list[str | None], int]:
    """Names each answer by the formula of the first one that it equals, and counts those that could not be checked.

    None is for those, and for a text that has no answer.
    """
    stated = list(map(stated_answer, answers))
    # An answer that cannot even be compared with 0 would use up the time again for every other one.
    screened = checker.compare((text, _ZERO) for text in stated)
    formulas = {text: verdict.gold for (text, _), verdict in screened.items() if verdict.gold is not None}
    names, left = dict[str, str](), list(formulas)
    while left:
        first, *others = left
        verdicts = checker.compare((first, other) for other in others)
        # Math-Verify favours the gold: "1, 2" accepts both (1, 2) and (2, 1). So each must accept the other.
        reverse = checker.compare((other, first) for other in others if verdicts[first, other].is_equal)
        names |= dict.fromkeys(
            [first, *(text for (text, _), each in reverse.items() if each.is_equal)], formulas[first]
        )
        left = [text for text in others if text not in names]
    return list(map(names.get, stated)), sum(screened[text, _ZERO].gave_up for text in stated)

"""The worst cases, which are the only ones whose texts an evaluation keeps."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from heapq import merge
from operator import attrgetter

from sidebranch.evaluation.case import Case

_WORST, _WORST_OF_A_BRANCH = 20, 5


@dataclass(frozen=True)
class Mistake:
    case: Case
    better: int  # Both index the case's responses.
    preferred: int
    margin: float  # The lower, the worse.
    branch: str | None = None  # This one misled most.


def keep_worst(kept: list[Mistake], found: Iterable[Mistake]) -> list[Mistake]:
    """Merges two lists that are each worst first. It keeps at most one of a record, and a few for each branch."""
    worst: dict[int, Mistake] = {}
    shown: Counter[str | None] = Counter()
    for mistake in merge(kept, found, key=attrgetter("margin")):
        if id(mistake.case) not in worst and shown[mistake.branch] < (_WORST_OF_A_BRANCH if mistake.branch else _WORST):
            shown[mistake.branch] += 1
            worst[id(mistake.case)] = mistake
        if shown[None] == _WORST:
            break
    return list(worst.values())

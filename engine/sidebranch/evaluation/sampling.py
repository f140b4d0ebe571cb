"""Draws the sample that `--limit` asks for."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from sidebranch.evaluation.case import Case


def sample(cases: Iterable[Case], limit: int, seed: int) -> Iterator[Case]:
    """Yields up to `limit` cases of each subset, in order, and any that are skipped. `cases` is read twice.

    A subset's sample does not depend on the others. Ties is sampled by question, since each has two records.
    """
    counts, questions = Counter[str](), defaultdict(set)
    for case in cases:
        if case.question:
            questions[case.subset].add(case.question[1])
        elif not case.task.error:
            counts[case.subset] += 1
    drawn = {subset: _draw(range(count), limit, seed) for subset, count in counts.items()}
    asked = {subset: _draw(sorted(numbers), max(limit // 2, 1), seed) for subset, numbers in questions.items()}
    counts.clear()
    for case in cases:
        if case.task.error:
            yield case
        elif case.question:
            yield from [case] * (case.question[1] in asked[case.subset])
        else:
            yield from [case] * (counts[case.subset] in drawn[case.subset])
            counts[case.subset] += 1


def _draw(numbers: range | list[int], limit: int, seed: int) -> set[int]:
    return set(random.Random(seed).sample(numbers, min(limit, len(numbers))))

"""The expected label of the answer that wins a vote among N of a record's M candidates."""

from functools import lru_cache
from itertools import combinations
from math import comb

import numpy as np
from numpy.typing import NDArray

from sidebranch.evaluation.bootstrap import Array

_MOST_DRAWS = 1024  # Where there are more ways to draw N candidates, a seeded sample of this many stands for them.


def expected_vote(labels: Array, answer_ids: NDArray[np.int64], weights: Array, sizes: tuple[int, ...]) -> Array:
    """Returns a value for each N in `sizes`. `answer_ids` has the number of each candidate's answer, or -1 for none.

    Answers that tie are equally likely, and a draw with no answer counts 0.
    """
    answer_ids, answers = answer_ids + 1, int(answer_ids.max()) + 2
    answer_labels = np.bincount(answer_ids, labels, answers) / np.bincount(answer_ids, minlength=answers).clip(min=1)
    expected = []
    for size in sizes:
        draws = _draws(len(labels), size)  # [draws, size]
        cells, shape = (answer_ids[draws] + answers * np.arange(len(draws))[:, None]).ravel(), (len(draws), answers)
        stands = np.bincount(cells, minlength=len(draws) * answers).reshape(shape) > 0
        stands[:, 0] = False
        totals = np.where(stands, np.bincount(cells, weights[draws].ravel(), stands.size).reshape(shape), -np.inf)
        wins = stands & np.isclose(totals, totals.max(1, keepdims=True), rtol=1e-12, atol=0)
        expected.append((wins @ answer_labels / wins.sum(1).clip(min=1)).mean())
    return np.array(expected)


@lru_cache(maxsize=64)
def _draws(count: int, size: int) -> NDArray[np.int32]:
    if size in (1, count) or (count <= _MOST_DRAWS and comb(count, size) <= _MOST_DRAWS):
        return np.array(list(combinations(range(count), size)), np.int32)
    random = np.random.default_rng(0)
    return np.array([random.choice(count, size, replace=False) for _ in range(_MOST_DRAWS)], np.int32)

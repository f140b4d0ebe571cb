"""Best-of-N curves: the expected label of the response that the reward or a vote picks from N candidates.

The expectation is over all the ways to draw N of a record's candidates.
"""

from array import array
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import combinations
from math import comb

import numpy as np
from numpy.typing import NDArray

from sidebranch.evaluation.bootstrap import Array, DistinctRows, Figures, resampled_sums
from sidebranch.evaluation.case import EvalCase, Mistake, keep_worst
from sidebranch.rewards.maths.voting import vote_weights

_EVERY_N_UP_TO = 16

# If there are more than this many subsets of N candidates, a seeded random sample of this many subsets is used.
_MAX_SUBSETS = 1024


class BestOfN:
    """Computes Best-of-N curves: the expected label of the top-scoring response among N, for each N.

    All labels and scores are stored until the end, because N goes up to the smallest number of candidates in any
    record, which is known only then.
    """

    def __init__(self) -> None:
        self.counts = array("i")  # the number of candidates in each record
        self.worst: list[Mistake] = []
        # For each record in turn: its candidates' labels, then their scores from each reward being evaluated.
        self._values = array("d")
        self._runs = 1
        self._answer_ids = array("i")

    def add(self, cases: Sequence[EvalCase]) -> None:
        picks = []
        for case in cases:
            self.counts.append(len(case.labels))
            self._values.extend(value for values in (case.labels, *case.runs) for value in values)
            self._answer_ids.extend(case.answer_ids)
            self._runs = len(case.runs)
            best, picked = int(np.argmax(case.labels)), int(np.argmax(case.scores))
            if (margin := case.labels[picked] - case.labels[best]) < 0:
                picks.append(Mistake(case, best, picked, margin))
        self.worst = keep_worst(self.worst, sorted(picks, key=lambda pick: pick.margin))

    def curves(self, scores_are_weights: bool | None = None) -> list[Figures]:
        """Returns a Best-of-N curve for each reward (two with `--against`). Each point is a mean over all records."""
        most = min(self.counts)
        rows = DistinctRows()
        sizes = tuple(n for n in range(1, most + 1) if n <= _EVERY_N_UP_TO or n == most or n.bit_count() == 1)
        are_weights = self._are_weights(scores_are_weights) if self._answer_ids else []
        answer_ids = np.asarray(self._answer_ids, np.int64)
        end = 0
        for record in self._records():
            labels, *runs = record
            lines = [_expected_labels(labels, scores, sizes) for scores in record]
            if len(answer_ids):
                answers = answer_ids[end : (end := end + len(labels))]
                weights = [np.ones(len(labels)), *map(vote_weights, runs, are_weights)]
                lines += [expected_vote(labels, answers, each, sizes) for each in weights]
            rows.add(0, np.array(lines))
        [sums] = resampled_sums(*rows.take())
        (oracle, *curves), *votes = sums.reshape(-1, 1 + self._runs, len(sizes), sums.shape[-1]) / len(self.counts)
        return [
            {
                str(n): {"reward": curve[i], "oracle": oracle[i], "random": oracle[0]}
                | ({"majority": votes[0][0, i], "weighted": votes[0][run, i]} if votes else {})
                for i, n in enumerate(sizes)
            }
            for run, curve in enumerate(curves, 1)
        ]

    def _are_weights(self, first_run: bool | None) -> list[bool]:
        """Returns, for each reward being evaluated, whether weighted voting can use its raw scores as weights.

        Scores qualify if they all lie between 0 and 1. If `first_run` is not None, it overrides that test for the first
        reward.
        """
        _, *within = np.all([((each >= 0) & (each <= 1)).all(1) for each in self._records()], axis=0).tolist()
        return within if first_run is None else [first_run, *within[1:]]

    def _records(self) -> Iterator[Array]:
        """Yields each record as [1 + rewards, candidates]. Row 0 has the labels, and later rows have the scores."""
        values = np.asarray(self._values)
        end = 0
        for count in self.counts:
            yield values[end : (end := end + count * (1 + self._runs))].reshape(-1, count)


def _expected_labels(labels: Array, scores: Array, sizes: tuple[int, ...]) -> Array:
    """Returns the expected label of the top-scoring candidate for each N in `sizes`. Ties are broken at random."""
    _, ranks, counts = np.unique(scores, return_inverse=True, return_counts=True)
    by_rank: Array = np.repeat(np.bincount(ranks, labels) / counts, counts)
    return _best_probabilities(len(labels), sizes) @ by_rank


@lru_cache(maxsize=64)
def _best_probabilities(count: int, sizes: tuple[int, ...]) -> Array:
    """Returns the probability that each of `count` ranked candidates is the best in a random subset of N.

    The shape is [len(sizes), count]: a row for each N in `sizes`, with the candidates ordered from worst to best.
    """
    below = np.arange(count - 1, 0, -1)
    n = np.array(sizes)[:, None]
    # The first column is the best candidate's probability, N / count. Each later column is the ratio of a candidate's
    # probability to that of the one ranked just above it, so a cumulative product gives the probabilities.
    ratios = np.hstack([n / count, np.maximum(below - n + 1, 0) / below])
    chances: Array = ratios.cumprod(1)[:, ::-1]
    return chances


def expected_vote(labels: Array, answer_ids: NDArray[np.int64], weights: Array, sizes: tuple[int, ...]) -> Array:
    """Returns the expected label of the answer that wins a weighted vote among N candidates, for each N in `sizes`.

    Candidates with equal final answers have equal `answer_ids`, and -1 means no answer. Ties are broken at random, and
    a subset in which no candidate has an answer gets the label 0.
    """
    answer_ids, answers = answer_ids + 1, int(answer_ids.max()) + 2
    answer_labels = np.bincount(answer_ids, labels, answers) / np.bincount(answer_ids, minlength=answers).clip(min=1)
    expected = []
    for size in sizes:
        subsets = _subsets(len(labels), size)  # [subsets, size]; each row holds the indices of some candidates
        cells = (answer_ids[subsets] + answers * np.arange(len(subsets))[:, None]).ravel()
        shape = (len(subsets), answers)
        has_votes = np.bincount(cells, minlength=len(subsets) * answers).reshape(shape) > 0
        has_votes[:, 0] = False
        totals = np.where(
            has_votes, np.bincount(cells, weights[subsets].ravel(), has_votes.size).reshape(shape), -np.inf
        )
        wins = has_votes & np.isclose(totals, totals.max(1, keepdims=True), rtol=1e-12, atol=0)
        expected.append((wins @ answer_labels / wins.sum(1).clip(min=1)).mean())
    return np.array(expected)


@lru_cache(maxsize=64)
def _subsets(count: int, size: int) -> NDArray[np.int32]:
    if size in (1, count) or (count <= _MAX_SUBSETS and comb(count, size) <= _MAX_SUBSETS):
        return np.array(list(combinations(range(count), size)), np.int32)
    random = np.random.default_rng(0)
    return np.array([random.choice(count, size, replace=False) for _ in range(_MAX_SUBSETS)], np.int32)

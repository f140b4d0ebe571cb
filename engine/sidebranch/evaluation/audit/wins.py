"""Counts how often each variant wins, by prompt, and puts an interval around each share."""

from statistics import NormalDist

import numpy as np

from sidebranch.evaluation.bootstrap import Array, ratio, resampled_sums

# Prompts beyond this many share clusters by their hash, which keeps memory flat and the clusters independent.
_MOST_CLUSTERS = 2048
# The bootstrap underestimates the variance of a few clusters, so the worst case gets the weight of this many.
_CAUTIOUS_CLUSTERS = 10
_ERROR_RATE = 0.05


class WinCounts:
    """The wins and trials of each variant in each cluster. All responses to one prompt are in one cluster."""

    def __init__(self, variants: int) -> None:
        self._clusters: dict[int, int] = {}
        self._counts = np.zeros((_MOST_CLUSTERS, 2, variants))  # [clusters, (wins, trials), variants]
        # The Bonferroni correction makes all variants' intervals hold together, so picking the best one is safe.
        self._z = NormalDist().inv_cdf(1 - _ERROR_RATE / 2 / variants)

    @property
    def clusters(self) -> int:
        return len(self._clusters)

    @property
    def fewest_for_a_fault(self) -> int:
        """The number of prompts below which not even winning every trial lifts an interval above one half."""
        return int(self._z**2) + 1

    def add(self, prompt_hash: int, won: list[int], tried: list[int]) -> None:
        """Counts one response. `won` and `tried` are indices of variants."""
        if len(self._clusters) < _MOST_CLUSTERS:
            self._clusters.setdefault(prompt_hash, len(self._clusters))
        counts = self._counts[self._clusters.get(prompt_hash, prompt_hash % _MOST_CLUSTERS)]
        counts[0, won] += 1
        counts[1, tried] += 1

    def shares(self) -> tuple[Array, Array, Array]:
        """Returns each variant's number of trials, its share of wins, and that share's interval, [variants, 2].

        The interval is Wilson's, which keeps a width when every trial wins. Its sample size lies between the number of
        prompts and the number of trials, by how alike the bootstrap finds the responses to one prompt.
        """
        counts = self._counts[: self.clusters]
        [sums] = resampled_sums(counts.reshape(len(counts), -1), np.zeros(len(counts), np.int64))
        wins, trials = np.split(sums, 2)  # each [variants, 1 + resamples]
        resampled = ratio(wins, trials)
        share, count = resampled[:, 0], trials[:, 0]
        variance = np.mean(np.nan_to_num(resampled[:, 1:] - share[:, None]) ** 2, axis=1)
        # These are inverse sample sizes. In the worst case, a prompt's responses all win or all lose together.
        worst = ratio((counts[:, 1] ** 2).sum(0), count**2)
        measured = np.fmin(np.maximum(ratio(variance, share * (1 - share)), ratio(np.ones_like(count), count)), worst)
        caution = np.minimum(_CAUTIOUS_CLUSTERS * worst, 1)
        spread = self._z**2 * (caution * worst + (1 - caution) * measured)
        centre = share + spread / 2
        radius = np.sqrt(spread * share * (1 - share) + spread**2 / 4)
        interval = np.stack([centre - radius, centre + radius], axis=1) / (1 + spread[:, None])
        return count, share, interval.round(12).clip(0, 1)

"""Measures how a reward orders a file's own responses: by their length, and beside another reward."""

import heapq

import numpy as np

from sidebranch.evaluation.bootstrap import Array

_MOST_RESPONSES = 20_000
_MOST_OF_A_PROMPT = 1000
_MOST_ACROSS_PROMPTS = 2000  # `agreement` compares every pair of this many responses to different prompts.


class ResponseSample:
    """The length and scores of the responses to the prompts with the lowest hashes, which is a random sample."""

    def __init__(self) -> None:
        self.is_partial = False
        self._rows: dict[int, list[tuple[float, float, float]]] = {}
        self._negated_hashes: list[int] = []  # A heap, whose first prompt is the next to leave the sample.
        self._cutoff = float("inf")
        self.size = 0

    def add(self, prompt_hash: int, length: int, score: float, other_score: float) -> None:
        if prompt_hash >= self._cutoff or len(self._rows.get(prompt_hash, ())) >= _MOST_OF_A_PROMPT:
            self.is_partial = True
            return
        if prompt_hash not in self._rows:
            heapq.heappush(self._negated_hashes, -prompt_hash)
        self._rows.setdefault(prompt_hash, []).append((length, score, other_score))
        self.size += 1
        if self.size > _MOST_RESPONSES:
            self.is_partial = True
            self._cutoff = dropped = -heapq.heappop(self._negated_hashes)
            self.size -= len(self._rows.pop(dropped))

    def groups(self) -> list[Array]:
        """Returns [responses, (length, score, other score)] for each prompt that has several responses.

        If none has, all the responses are one group.
        """
        groups = [np.array(self._rows[key], np.float64) for key in sorted(self._rows)]
        return [group for group in groups if len(group) > 1] or ([np.concatenate(groups)] if groups else [])


def length_correlation(groups: list[Array]) -> float | None:
    """Returns Spearman's correlation of length and score, with ranks taken within each group."""
    if not groups:
        return None
    lengths, scores = (np.concatenate([_centred_ranks(group[:, column]) for group in groups]) for column in (0, 1))
    scale = np.sqrt((lengths @ lengths) * (scores @ scores))
    return float(lengths @ scores / scale) if scale else None


def agreement(groups: list[Array]) -> float | None:
    """Returns the share of pairs within a group that both rewards order alike. A tie agrees only with a tie."""
    alike = pairs = 0
    for group in groups:
        scores = group[~np.isnan(group[:, 2]), 1:][:_MOST_ACROSS_PROMPTS]
        for index, row in enumerate(scores):
            signs = np.sign(scores[:index] - row)
            alike += int((signs[:, 0] == signs[:, 1]).sum())
            pairs += index
    return alike / pairs if pairs else None


def _centred_ranks(values: Array) -> Array:
    """Returns ranks scaled to lie between -1 and 1, so that a group's weight is its size. Ties share their mean."""
    ordered = np.sort(values)
    ranks: Array = (np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right")) / len(values) - 1
    return ranks

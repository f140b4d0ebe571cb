"""Measures accuracy on the held-out pairs, against the baseline of always choosing the shorter response."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sidebranch.evaluation.bootstrap import intervals, ratio, resampled_sums, values
from sidebranch.training.pairs import TrainingPairs


def measure(pairs: TrainingPairs, scores: Sequence[float]) -> dict[str, Any]:
    """Returns the accuracies, with intervals from a bootstrap over prompts.

    Equal scores count as wrong. For the baseline, equal lengths count as half correct.
    """
    chosen, rejected = np.array(pairs.indices).T
    rewards = np.array(scores)
    responses = [exchange.response for exchange in pairs.exchanges]
    lengths = np.array([sum(len(turn.get("content") or "") for turn in response) for response in responses])
    outcomes = [
        np.ones(len(chosen)),
        rewards[chosen] > rewards[rejected],
        (1 + np.sign(lengths[rejected] - lengths[chosen])) / 2,
    ]
    rows = np.stack([np.bincount(pairs.prompts, outcome) for outcome in outcomes], axis=1, dtype=np.float64)
    [(count, correct, shorter)] = resampled_sums(rows, np.zeros(len(rows), np.int64))
    figures = {
        "accuracy": ratio(correct, count),
        "shorter": ratio(shorter, count),
        "over_shorter": ratio(correct - shorter, count),
    }
    return {"pairs": len(chosen), "prompts": len(rows), **values(figures), "intervals": intervals(figures)}

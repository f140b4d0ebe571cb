"""Weighted voting: responses with equal final answers add up their weights."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sidebranch.data.ranking import ranking
from sidebranch.data.tasks import Task, Vote
from sidebranch.rewards.sigmoid import sigmoid
from sidebranch.text.answers import Answer, find_answer
from sidebranch.text.rollout import last_turn, text_of


def final_answers(task: Task) -> list[Answer]:
    return [find_answer(text_of(last_turn(task.prompt, response))) for response in task.responses]


def vote_weights(scores: ArrayLike, scores_are_weights: bool) -> NDArray[np.float64]:
    values = np.asarray(scores, np.float64)
    return values if scores_are_weights else sigmoid(values)


def count_votes(answers: Sequence[str | None], scores: Sequence[float], scores_are_weights: bool) -> Vote:
    """A tie goes to the answer with the top response. If no response has an answer, the top one is the best."""
    order, weights = ranking(scores), vote_weights(scores, scores_are_weights).tolist()
    totals: dict[str, float] = defaultdict(float)
    for index in order:
        if (answer := answers[index]) is not None:
            totals[answer] += weights[index]
    ranked = sorted(totals, key=lambda answer: -totals[answer])
    best = next(index for index in order if not ranked or answers[index] == ranked[0])
    return Vote({answer: totals[answer] for answer in ranked}, best)

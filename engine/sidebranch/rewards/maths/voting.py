"""Weighted majority voting: each response adds its weight to its final answer, and equal answers count together."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sidebranch.data.tasks import Task, Vote, ranking
from sidebranch.rewards.maths.checker import Checker, MathVerdict
from sidebranch.rewards.maths.marking import worker_text
from sidebranch.rewards.results import sigmoid
from sidebranch.text.answers import Answer, find_answer
from sidebranch.text.maths import Form, Interpretation, letters, read_ballot
from sidebranch.text.rollout import last_turn, text_of
from sidebranch.text.units import Unit, are_compatible

# Two formulas are compared symbolically only if their numeric values are this close. The tolerance is loose because
# Math-Verify rounds each number to six places, and a value may be a sum of many numbers.
_ABSOLUTE_TOLERANCE = 1e-4
_RELATIVE_TOLERANCE = 1e-12


def final_answers(task: Task) -> list[Answer]:
    return [find_answer(text_of(last_turn(task.prompt, response))) for response in task.responses]


def vote_weights(scores: ArrayLike, scores_are_weights: bool) -> NDArray[np.float64]:
    values = np.asarray(scores, np.float64)
    return values if scores_are_weights else sigmoid(values)


def count_votes(answers: Sequence[str | None], scores: Sequence[float], scores_are_weights: bool) -> Vote:
    """Counts a weighted vote over the answers.

    A tie goes to the answer with the top-scoring response. If no response has an answer, the top-scoring response wins.
    """
    order = ranking(scores)
    weights = vote_weights(scores, scores_are_weights).tolist()
    totals: dict[str, float] = defaultdict(float)
    for index in order:
        if (answer := answers[index]) is not None:
            totals[answer] += weights[index]
    ranked = sorted(totals, key=lambda answer: -totals[answer])
    best = next(index for index in order if not ranked or answers[index] == ranked[0])
    return Vote({answer: totals[answer] for answer in ranked}, best)


def group_answers(checker: Checker, answers: Sequence[Answer]) -> tuple[list[str | None], int]:
    """Labels the responses' answers so that equal answers get the same label, which is the first of their formulas.

    The label is None for a reply with no answer, and for an answer whose check ran out of time or memory. Also returns
    how many checks did so. Formulas are sorted by numeric value, so each is compared only with its neighbours.
    """
    ballots = list(map(read_ballot, answers))
    texts = {each: worker_text(each) for each in ballots if each and each.form is Form.LATEX}
    verdicts = {text: each for (text, _), each in checker.compare((text, None) for text in texts.values()).items()}
    formulas = _name_formulas(checker, {text: each for text, each in verdicts.items() if each.gold is not None})
    spellings: dict[str, str] = {}
    groups: dict[str, list[Interpretation]] = defaultdict(list)
    for ballot in filter(None, ballots):
        if ballot.form is Form.WORDS:
            groups[spellings.setdefault(letters(ballot), ballot.text)].append(ballot)
        elif texts[ballot] in formulas:
            groups[formulas[texts[ballot]]].append(ballot)
    names = {ballot: name for group in groups.items() for ballot, name in _split_by_unit(*group).items()}
    unchecked = sum(verdicts[texts[each]].gave_up for each in ballots if each in texts)
    return [names.get(each) if each else None for each in ballots], unchecked


def _name_formulas(checker: Checker, verdicts: Mapping[str, MathVerdict]) -> dict[str, str]:
    ordered = sorted((value, text) for text, verdict in verdicts.items() for value in verdict.values)
    values = [value for value, _ in ordered]
    without_value = [text for text, verdict in verdicts.items() if not verdict.values]

    def neighbours(value: float) -> list[str]:
        reach = _ABSOLUTE_TOLERANCE + _RELATIVE_TOLERANCE * abs(value)
        return [text for _, text in ordered[bisect_left(values, value - reach) : bisect_right(values, value + reach)]]

    names: dict[str, str] = {}
    for first, verdict in verdicts.items():
        if first in names:
            continue
        names[first] = verdict.gold or first
        near = [text for value in verdict.values for text in neighbours(value)] + without_value
        others = [text for text in (near if verdict.values else verdicts) if text not in names]
        forward = checker.compare((first, other) for other in others)
        # Math-Verify is not symmetric: "1, 2" as the correct answer accepts both (1, 2) and (2, 1). So check both ways.
        reverse = checker.compare((other, first) for other in others if forward[first, other].is_equal)
        names |= {text: names[first] for (text, _), each in reverse.items() if each.is_equal}
    return names


def _split_by_unit(name: str, ballots: Sequence[Interpretation]) -> dict[Interpretation, str]:
    """Relabels answers of equal value by their units, so 5 km differs from 5 cm. A bare 5 joins the commoner unit."""
    counts = Counter(ballot.unit for ballot in ballots if ballot.unit)
    leaders: list[Unit] = []
    for unit, _ in counts.most_common():
        if not any(are_compatible(unit, leader) for leader in leaders):
            leaders.append(unit)
    if len(leaders) < 2:
        return dict.fromkeys(ballots, name)
    return {
        ballot: " ".join([name, *next(leader for leader in leaders if are_compatible(ballot.unit, leader))])
        for ballot in ballots
    }

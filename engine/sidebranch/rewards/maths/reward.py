"""The rule that a response's final answer equals the gold mathematically."""

from dataclasses import replace

import numpy as np

from sidebranch.config.recipe import Recipe
from sidebranch.errors import ResponseError, located
from sidebranch.rewards.call import Call, Evaluation
from sidebranch.rewards.columns import column_lists
from sidebranch.rewards.maths.checker import Checker
from sidebranch.rewards.maths.marking import mark
from sidebranch.rewards.rules import AnswerReward
from sidebranch.rewards.setup import Setup
from sidebranch.runtime.job import Job


class MathReward(AnswerReward):
    traits = replace(AnswerReward.traits, abstains=True)

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        super().__init__(recipe, setup)
        with located(recipe.source):
            self._checker = Checker()

    def clear_cache(self) -> None:
        self._checker.clear_cache()

    def release(self, *, weights: bool = False) -> None:
        self._checker.release()

    def evaluate_chunk(self, chunk: Call, job: Job) -> Evaluation:
        [name] = self.columns
        golds = [list(map(self._gold, cell)) for cell in column_lists(chunk.columns, name)]
        marks = mark(self._checker, golds, list(map(self._answer, self._texts(chunk))), job.check_cancelled)
        faults = [
            ResponseError(index, f"its column {name!r} cannot be parsed as mathematics: {golds[index][0]!r:.80}")
            for index in np.flatnonzero(np.isnan(marks.scores)).tolist()
        ]
        if faults and not chunk.allows_gaps:
            raise ResponseError.of(faults)
        return Evaluation(marks.scores, notices=marks.notices)

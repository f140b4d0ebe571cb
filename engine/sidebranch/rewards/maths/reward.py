"""The `math` reward: 1 if a response's final answer is mathematically equal to the correct answer, and otherwise 0."""

from dataclasses import replace

from sidebranch.config.recipe import Recipe
from sidebranch.errors import Fault, RowError, located
from sidebranch.rewards.call import Call
from sidebranch.rewards.columns import Cell, all_texts
from sidebranch.rewards.maths.checker import Checker
from sidebranch.rewards.maths.marking import GAVE_UP, Mark, mark
from sidebranch.rewards.results import UNCHECKED, UNSCORED, Result
from sidebranch.rewards.rules import AnswerReward
from sidebranch.rewards.setup import Setup
from sidebranch.rows import Rows, each, together
from sidebranch.runtime.job import Job
from sidebranch.text.answers import Answer


class MathReward(AnswerReward):
    class Keys(AnswerReward.Keys):
        marked: bool | None = None

    traits = replace(AnswerReward.traits, counts=(UNSCORED, UNCHECKED))

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        super().__init__(recipe, setup)
        self._accepts_prose = not recipe.settings.get("marked", True)
        with located(recipe.source):
            self._checker = Checker()

    def clear_cache(self) -> None:
        self._checker.clear_cache()

    def release(self, *, weights: bool = False) -> None:
        self._checker.release()

    def evaluate_chunk(self, chunk: Call, job: Job) -> Rows[Result]:
        [name] = self.columns
        found: dict[str, Answer] = {}  # Caches the parsed correct answers, which all responses to a prompt share.

        def find_golds(cell: Cell) -> tuple[Answer, ...]:
            return tuple(
                [found.get(text) or found.setdefault(text, self._gold(text)) for text in all_texts(cell, name)]
            )

        golds = each(find_golds, chunk.columns[name])
        pairs = chunk.screen(each(lambda gold, text: (gold, self._answer(text)), golds, self._texts(chunk)))
        with job.waiting_outside():
            marks = together(lambda rows: mark(self._checker, rows, self._accepts_prose, job.check_cancelled), pairs)
        return each(self._result, marks, golds)

    def _result(self, found: Mark, golds: tuple[Answer, ...]) -> Result | RowError:
        if found is Mark.CRASHED:
            return RowError("the process that checks it was killed every time, as when the machine is out of memory")
        if found is Mark.NO_GOLD:
            cause = f"its column {self.columns[0]!r} cannot be parsed as mathematics: {golds[0].text!r:.80}"
            return RowError(cause, Fault.DATA)
        return Result(float(found is Mark.RIGHT), notices=(GAVE_UP,) if found is Mark.UNCHECKED else ())

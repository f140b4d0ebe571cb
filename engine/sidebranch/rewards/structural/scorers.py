"""The two ways in which a structural reward's model turns what it has read into a score."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from sidebranch.checkpoints.head_layouts import find_head
from sidebranch.config.recipe import Recipe
from sidebranch.errors import located
from sidebranch.planning.request import Floats, Ints, Readout, Request
from sidebranch.rewards.floor import Interval
from sidebranch.rewards.judging import criteria
from sidebranch.rewards.judging.choices import YES_OR_NO, Choices
from sidebranch.rewards.judging.judge import limits, request
from sidebranch.rewards.judging.model import NO_THINKING
from sidebranch.rewards.scalar import head_position
from sidebranch.rewards.setup import Setup
from sidebranch.rows import first_error
from sidebranch.runtime.loading import Role

_CRITERION = criteria.Criterion("helpful", "The response is correct and helpful.")
_REMEDY = f"if the model reasons first, set {NO_THINKING}; or else spell the choices as the model would write them"


class StructuralScorer(Protocol):
    questions: Sequence[str]  # Each follows the branch texts in a sequence. A head has none.
    names: Sequence[str]  # An explanation calls those sequences so.
    reply_length: int
    choices: Choices | None
    limits: Interval

    def role(self, also_generates: bool) -> Role: ...

    def requests(self, ids: Ints, prompt_length: int, model: int) -> list[Request]: ...

    def scores(self, results: Sequence[Floats]) -> Floats:
        """Takes one response's results, and returns a score for each set of branch texts."""


class HeadScorer:
    questions: Sequence[str] = ()
    names: Sequence[str] = ("reward",)
    reply_length = 0
    choices: Choices | None = None
    limits = Interval()

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        for key in sorted(recipe.settings.keys() & {"criteria", "choices", "min_mass"}):
            raise recipe.error(f'{key} is for a judge; set reader = "judge" too')
        self._setup = setup

    def role(self, also_generates: bool) -> Role:
        self._head = find_head(self._setup.checkpoint, self._setup.options.label, also_generates).score_only()
        return Role(self._setup.model, {Readout.HEAD}, head=self._head)

    def requests(self, ids: Ints, prompt_length: int, model: int) -> list[Request]:
        return [Request(ids, Readout.HEAD, [head_position(ids, self._head.pad_id)], prompt_length, model=model)]

    def scores(self, results: Sequence[Floats]) -> Floats:
        return np.array(results, np.float32).ravel()


class JudgeScorer:
    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        if setup.options.label is not None:
            raise recipe.error("label picks an output of a reward head, and a judge has none")
        settings, self._model = recipe.settings, setup.model
        template = setup.chat_encoder(setup.model).template
        with located(recipe.source):
            self._choices = Choices(
                settings.get("choices", YES_OR_NO), template.pieces, settings.get("min_mass"), _REMEDY
            )
            self._rubric = criteria.read_criteria(settings["criteria"]) if "criteria" in settings else [_CRITERION]
            criteria.check_rubric(self._rubric)
        self.questions: Sequence[str] = [f"Criterion: {each.text}\n{request(self._choices)}" for each in self._rubric]
        self.names: Sequence[str] = ["reward", *(f"reward.{each.name}" for each in self._rubric[1:])]
        self.reply_length = self._choices.longest
        self.choices: Choices | None = self._choices
        self.limits = limits(self._rubric, self._choices)

    def role(self, also_generates: bool) -> Role:
        return Role(self._model, {Readout.LOG_PROB})

    def requests(self, ids: Ints, prompt_length: int, model: int) -> list[Request]:
        return self._choices.requests(ids, prompt_length, model)

    def scores(self, results: Sequence[Floats]) -> Floats:
        verdicts = self._choices.verdicts(results)
        if error := first_error(verdicts):
            raise error
        table = np.array(verdicts).reshape(-1, len(self._rubric))
        scores: Floats = criteria.terms(self._rubric, table).sum(1).astype(np.float32)
        return scores

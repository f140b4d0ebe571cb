"""The structural reward: a language model writes short analyses of a response, and a reward model reads them with it.

Each analysis, such as a fact check, is called a "side branch".
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from sidebranch.checkpoints.head_layouts import find_head
from sidebranch.config.keys import ModelKeys
from sidebranch.config.recipe import Recipe
from sidebranch.config.values import ModelName, Number, RelativePath, Text
from sidebranch.errors import RowError, check_choice, located
from sidebranch.planning.request import Floats, Generated, Ints, Readout, Request
from sidebranch.rewards.base import MODEL_COUNTS, Evaluator
from sidebranch.rewards.call import Call
from sidebranch.rewards.floor import Interval
from sidebranch.rewards.judging import criteria
from sidebranch.rewards.judging.choices import YES_OR_NO, Choices, check_answers
from sidebranch.rewards.judging.judge import limits, request
from sidebranch.rewards.judging.layout import is_guard
from sidebranch.rewards.judging.model import NO_THINKING
from sidebranch.rewards.results import Details, Notice, Result, notices_of
from sidebranch.rewards.sampling import SamplingKeys, merge_sampling
from sidebranch.rewards.scalar import head_position
from sidebranch.rewards.setup import Setup
from sidebranch.rewards.structural.blame import BranchDiagnosis, diagnose_branches, read_means
from sidebranch.rewards.structural.branches import adapter_folders, merge_branches
from sidebranch.rewards.structural.reader import BranchReader
from sidebranch.rewards.traits import Traits
from sidebranch.rows import Rows, all_good, each, first_error
from sidebranch.runtime.job import Job
from sidebranch.runtime.loading import Role
from sidebranch.text.encoding import Encoded
from sidebranch.text.tokenizing import TokenCache

_CRITERION = criteria.Criterion("helpful", "The response is correct and helpful.")
_REMEDY = f"if the model reasons first, set {NO_THINKING}; or else spell the choices as the model would write them"

_UNTRAINED = (
    "a reward model that was never trained on branch texts gains little from them; run `sidebranch train structural`, "
    'or if this one was, set trained = true in the recipe; a chat model needs no training, with reader = "judge"'
)


class StructuralScorer(Protocol):
    """Scores a chat followed by generated analyses of it, either with a reward head or by asking an LLM judge."""

    questions: Sequence[str]  # An LLM judge's questions, each asked in its own sequence. Empty for a reward head.
    names: Sequence[str]  # The keys under which `explain` returns the token ids of the scored sequences.
    reply_length: int
    choices: Choices | None
    limits: Interval

    def role(self, also_generates: bool) -> Role: ...

    def requests(self, ids: Ints, prompt_length: int, model: int) -> list[Request]: ...

    def scores(self, results: Sequence[Floats]) -> Floats:
        """Turns the model's outputs for one response into scores.

        The first score is with all the generated analyses. Under `explain`, one more follows for each analysis,
        computed with that analysis left out.
        """


class HeadScorer:
    questions: Sequence[str] = ()
    names: Sequence[str] = ("reward",)
    reply_length = 0
    choices: Choices | None = None
    limits = Interval()

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        if unused := recipe.settings.keys() & {"criteria", "choices", "min_mass"}:
            raise recipe.error(f'{min(unused)} is for a judge; set reader = "judge" too')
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
        settings = recipe.settings
        self._model = setup.model
        template = setup.chat_encoder(setup.model).template
        if is_guard(template):
            remedy = 'use kind = "judge", with messages = ["chat"]'
            raise recipe.error(f"the chat template is a guard's, which would judge our question as a user's; {remedy}")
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


_SCORERS: dict[str, Callable[[Recipe, Setup], StructuralScorer]] = {"head": HeadScorer, "judge": JudgeScorer}


class StructuralReward(Evaluator):
    class Keys(ModelKeys, SamplingKeys):
        generator: ModelName | None = None
        generator_revision: Text | None = None
        knowledge: RelativePath | None = None
        trained: bool | None = None
        branches: list[Any] | None = None
        branch: dict[Any, Any] | None = None
        layout: dict[Any, Any] | None = None
        reader: Text | None = None
        criteria: dict[Any, Any] | None = None
        choices: dict[Any, Any] | None = None
        min_mass: Number | None = None

    takes_label = True
    traits = Traits(has_diagnosis=True, writes=True, counts=MODEL_COUNTS)

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        super().__init__(recipe, setup)
        with located(recipe.source):
            check_choice("reader", reader := recipe.settings.get("reader", "head").lower(), list(_SCORERS))
        self._scorer = scorer = _SCORERS[reader](recipe, setup)
        self._reader = BranchReader(recipe, setup, scorer.questions, scorer.reply_length)
        writer = self._reader.writer
        roles = [writer.role, role := scorer.role(also_generates=writer.model is setup.model)]
        if writer.model is setup.model:
            roles = [replace(role, readouts={Readout.NEXT_TOKEN, *role.readouts}, adapters=writer.role.adapters)]
        self._means = read_means(setup.checkpoint, self._reader.names) if reader == "head" else None
        models = setup.load_models(roles, writer.decoding)
        self._generator = models[0].number
        self._model = models[-1].number
        self.limits = scorer.limits
        self.traits = replace(self.traits, has_relative=self._means is None)
        if scorer.choices:
            self.traits = replace(self.traits, threshold=scorer.choices.midway)
            check_answers(self, scorer.choices)
        if reader == "head" and not recipe.settings.get("trained"):
            warnings.warn(f"{recipe.source}: {_UNTRAINED}", stacklevel=3)

    @classmethod
    def named_files(cls, recipe: Recipe) -> dict[str, Path]:
        return super().named_files(recipe) | adapter_folders(recipe)

    @classmethod
    def merge_settings(cls, recipe: Recipe, stored: Recipe) -> dict[str, Any]:
        settings = merge_sampling(recipe, stored)
        if "generator" in recipe.settings and "generator_revision" not in recipe.settings:
            settings.pop("generator_revision", None)
        if "branch" in stored.settings:
            settings["branch"] = merge_branches(recipe, stored, settings.get("branches"))
            retrieves = any(isinstance(table, dict) and table.get("retrieve") for table in settings["branch"].values())
            if not retrieves and "knowledge" not in recipe.settings:
                settings.pop("knowledge", None)
        return settings

    def evaluate_chunk(self, chunk: Call, job: Job) -> Rows[Result]:
        reader = self._reader
        writer = self._reader.writer
        max_length = self._reader.encoder.max_length
        known: TokenCache = {}
        encoded = reader.fit(chunk.exchanges, known, fails_fast=chunk.fails_fast)
        generations = reader.generations(each(attrgetter("exchange"), encoded), self._generator)
        left_out = [(), *((name,) for name in reader.names if chunk.explain)]
        sequences: dict[int, list[Ints]] = {}
        is_shortened: dict[int, bool] = {}

        def score(index: int, branches: list[Generated]) -> Sequence[Request]:
            [chat] = all_good([encoded[index]])
            texts = list(map(writer.text, branches))
            sequences[index], is_shortened[index] = reader.read(chat.exchange, texts, left_out, known)
            return self._requests(sequences[index], chat.prompt_length)

        def result(index: int, chat: Encoded, branches: list[Generated], values: Floats) -> Result:
            notices = notices_of(chat, max_length)
            if is_shortened[index]:
                notices += (Notice.truncated(max_length, "responses' branch texts"),)
            if not chunk.explain:
                return Result(float(values[0]), notices=notices)
            parts = dict(zip(reader.names, (values[0] - values[1:]).tolist(), strict=True))
            return Result(
                float(values[0]), parts, self._describe(branches, sequences[index], diagnoses[index]), notices
            )

        written, outputs = job.run_then(generations, score, chunk.screen)
        # Each response has its score and, under `explain`, one more for each side branch, computed with that branch's
        # generated text left out.
        scores = each(self._scorer.scores, outputs)
        diagnoses = self._diagnose_branches(chunk, scores) if chunk.explain else {}
        return each(result, range(len(chunk)), encoded, written, scores)

    def _diagnose_branches(self, chunk: Call, scores: Rows[Floats]) -> dict[int, BranchDiagnosis]:
        scored = {index: values for index, values in enumerate(scores) if not isinstance(values, RowError)}
        contributions = np.array([values[0] - values[1:] for values in scored.values()])  # [responses, branches]
        groups = chunk.select(list(scored)).groups()
        return dict(zip(scored, diagnose_branches(self._reader.names, contributions, self._means, groups), strict=True))

    def _requests(self, sequences: Sequence[Ints], prompt_length: int) -> list[Request]:
        return [request for ids in sequences for request in self._scorer.requests(ids, prompt_length, self._model)]

    def _describe(self, written: Sequence[Generated], read: Sequence[Ints], diagnosis: BranchDiagnosis) -> Details:
        by_name = dict(zip(self._reader.names, written, strict=True))
        relative, weakest = diagnosis
        return Details(
            texts={name: self._reader.writer.text(result) for name, result in by_name.items()},
            token_ids={name: result.tokens for name, result in by_name.items()}
            | dict(zip(self._scorer.names, read, strict=False)),
            weakest=weakest,
            relative=relative,
        )

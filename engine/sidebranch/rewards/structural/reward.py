"""The structural reward: side branches each write a short text, and the reward model reads the chat with them all."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from sidebranch.config.keys import MODEL_KEYS, ModelName
from sidebranch.config.recipe import Recipe
from sidebranch.errors import RowError, check_choice, located
from sidebranch.planning.request import Floats, Generated, Ints, Readout, Request
from sidebranch.rewards.base import MODEL_COUNTS, Evaluator
from sidebranch.rewards.call import Call
from sidebranch.rewards.judging.verdicts import check_answers
from sidebranch.rewards.results import Details, Notice, Result, notices_of
from sidebranch.rewards.sampling import SAMPLING_KEYS, merge_sampling
from sidebranch.rewards.setup import Setup
from sidebranch.rewards.structural.blame import Blame, assign_blame, read_means
from sidebranch.rewards.structural.branches import adapter_folders, merge_branches
from sidebranch.rewards.structural.reader import BranchReader
from sidebranch.rewards.structural.scorers import HeadScorer, JudgeScorer, StructuralScorer
from sidebranch.rewards.traits import Traits
from sidebranch.rows import Rows, all_good, each
from sidebranch.runtime.job import Job
from sidebranch.text.encoding import Encoded
from sidebranch.text.tokenizing import Pieces

_SCORERS: dict[str, Callable[[Recipe, Setup], StructuralScorer]] = {"head": HeadScorer, "judge": JudgeScorer}
_UNTRAINED = (
    "a reward model that was never trained on branch texts gains little from them; run `sidebranch train structural`, "
    'or if this one was, set trained = true in the recipe; a chat model needs no training, with reader = "judge"'
)


class StructuralReward(Evaluator):
    keys = {
        **MODEL_KEYS,
        **SAMPLING_KEYS,
        **{"generator": ModelName, "generator_revision": str, "knowledge": Path, "trained": bool},
        **{"branches": list, "branch": dict, "layout": dict, "reader": str, "criteria": dict, "choices": dict},
        "min_mass": float,
    }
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
        models = setup.add_decoders(roles, writer.decoding)
        self._generator, self._model = models[0], models[-1]
        self.limits, self.traits = scorer.limits, replace(self.traits, has_relative=self._means is None)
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
        reader, writer, max_length = self._reader, self._reader.writer, self._reader.encoder.max_length
        known: Pieces = {}
        encoded = reader.fit(chunk.exchanges, known, fails_fast=chunk.fails_fast)
        generations = reader.generations(each(attrgetter("exchange"), encoded), self._generator)
        left_out = [(), *((name,) for name in reader.names if chunk.explain)]
        sequences: dict[int, list[Ints]] = {}
        is_shortened: dict[int, bool] = {}

        def score(index: int, branches: list[Generated]) -> Sequence[Request]:
            [chat], texts = all_good([encoded[index]]), list(map(writer.text, branches))
            sequences[index], is_shortened[index] = reader.read(chat.exchange, texts, left_out, known)
            return self._requests(sequences[index], chat.prompt_length)

        def result(index: int, chat: Encoded, branches: list[Generated], values: Floats) -> Result:
            notices = notices_of(chat, max_length)
            if is_shortened[index]:
                notices += (Notice.truncated(max_length, "responses' branch texts"),)
            if not chunk.explain:
                return Result(float(values[0]), notices=notices)
            parts = dict(zip(reader.names, (values[0] - values[1:]).tolist(), strict=True))
            return Result(float(values[0]), parts, self._describe(branches, sequences[index], blame[index]), notices)

        written, outputs = job.run_then(generations, score, chunk.screen)
        scores = each(self._scorer.scores, outputs)  # Each is [1 + branches] in an explanation, and otherwise [1].
        blame = self._assign_blame(chunk, scores) if chunk.explain else {}
        return each(result, range(len(chunk)), encoded, written, scores)

    def _assign_blame(self, chunk: Call, scores: Rows[Floats]) -> dict[int, Blame]:
        scored = {index: values for index, values in enumerate(scores) if not isinstance(values, RowError)}
        contributions = np.array([values[0] - values[1:] for values in scored.values()])  # [responses, branches]
        groups = chunk.select(list(scored)).groups()
        return dict(zip(scored, assign_blame(self._reader.names, contributions, self._means, groups), strict=True))

    def _requests(self, sequences: Sequence[Ints], prompt_length: int) -> list[Request]:
        return [request for ids in sequences for request in self._scorer.requests(ids, prompt_length, self._model)]

    def _describe(self, written: Sequence[Generated], read: Sequence[Ints], blame: Blame) -> Details:
        by_name, (relative, weakest) = dict(zip(self._reader.names, written, strict=True)), blame
        return Details(
            texts={name: self._reader.writer.text(result) for name, result in by_name.items()},
            token_ids={name: result.tokens for name, result in by_name.items()}
            | dict(zip(self._scorer.names, read, strict=False)),
            weakest=weakest,
            relative=relative,
        )

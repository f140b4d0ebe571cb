"""The structural reward: side branches each write a short text, and the reward model reads the chat with them all."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sidebranch.config.keys import MODEL_KEYS, ModelName
from sidebranch.config.recipe import Recipe
from sidebranch.errors import check_choice, located
from sidebranch.planning.request import Generated, Ints, Readout, Request
from sidebranch.rewards.base import Reward
from sidebranch.rewards.call import Call, Details, Evaluation
from sidebranch.rewards.sampling import SAMPLING_KEYS, merge_sampling
from sidebranch.rewards.setup import Setup
from sidebranch.rewards.structural.blame import Blame, assign_blame, read_means
from sidebranch.rewards.structural.branches import adapter_folders, merge_branches
from sidebranch.rewards.structural.reader import BranchReader
from sidebranch.rewards.structural.scorers import HeadScorer, JudgeScorer, StructuralScorer
from sidebranch.rewards.traits import Traits
from sidebranch.runtime.job import Job
from sidebranch.text.encoding import find_notices, find_truncation
from sidebranch.text.tokenizing import Pieces
from sidebranch.text.truncation import Truncation

_SCORERS: dict[str, Callable[[Recipe, Setup], StructuralScorer]] = {"head": HeadScorer, "judge": JudgeScorer}
_UNTRAINED = (
    "a reward model that was never trained on branch texts gains little from them; run `sidebranch train structural`, "
    'or if this one was, set trained = true in the recipe; a chat model needs no training, with reader = "judge"'
)


class StructuralReward(Reward):
    keys = {
        **MODEL_KEYS,
        **SAMPLING_KEYS,
        **{"generator": ModelName, "generator_revision": str, "knowledge": Path, "trained": bool},
        **{"branches": list, "branch": dict, "layout": dict, "reader": str, "criteria": dict, "choices": dict},
    }
    takes_label = True
    traits = Traits(has_diagnosis=True, writes=True)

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

    def evaluate_chunk(self, chunk: Call, job: Job) -> Evaluation:
        reader, writer, count = self._reader, self._reader.writer, len(chunk.exchanges)
        known: Pieces = {}
        encoded = reader.fit(chunk.exchanges, known)
        generations = reader.generations([sequence.exchange for sequence in encoded], self._generator)
        left_out = [(), *((name,) for name in reader.names if chunk.explain)]
        sequences: dict[int, list[Ints]] = {}
        is_shortened: dict[int, bool] = {}

        def score(index: int, branches: list[Generated]) -> Sequence[Request]:
            texts = list(map(writer.text, branches))
            sequences[index], is_shortened[index] = reader.read(encoded[index].exchange, texts, left_out, known)
            return self._requests(sequences[index], encoded[index].prompt_length)

        written, results = job.run_then(generations, score)
        values, notices = self._scorer.scores([result for group in results for result in group])

        table, max_length = values.reshape(count, len(left_out)), reader.encoder.max_length
        shortened = Truncation([at for at in range(count) if is_shortened[at]], max_length, "responses' branch texts")
        truncations, notices = [find_truncation(encoded, max_length), shortened], [*find_notices(encoded), *notices]
        if not chunk.explain:
            return Evaluation(table[:, 0], truncations=truncations, notices=notices)
        contributions = table[:, :1] - table[:, 1:]  # [responses, branches]
        blame = assign_blame(reader.names, contributions, self._means, chunk.groups())
        details = [self._describe(written[index], sequences[index], blame[index]) for index in range(count)]
        parts = dict(zip(reader.names, contributions.T, strict=True))
        return Evaluation(table[:, 0], parts, details, truncations, notices)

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

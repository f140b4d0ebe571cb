"""Trains a reward model to score a response together with the analyses of it that the side branches generate."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sidebranch.api.reward import Reward
from sidebranch.errors import blaming
from sidebranch.planning.request import Ints
from sidebranch.rewards.structural.blame import save_means
from sidebranch.rewards.structural.reader import BranchReader
from sidebranch.rows import all_good
from sidebranch.runtime.stats import Progress
from sidebranch.text.chats import Exchange
from sidebranch.training.learner import present_head
from sidebranch.training.pairs import naming_records
from sidebranch.training.run import Result, Run, as_arguments
from sidebranch.training.saving import save_learner, store_branches, store_model, write_recipe
from sidebranch.training.scalar import check_tokens, fit_reward
from sidebranch.training.settings import DROP
from sidebranch.training.texts import generate_texts

_PAIRS_FOR_MEANS = 64
# When only the reward head is trained, hidden states are computed in advance. So that dropout still varies, each pair
# is encoded this many times, each with a different random subset of its generated analyses left out.
_HEAD_VARIANTS = 3


def train_structural(run: Run, drop: float = DROP, findings: Mapping[str, Any] = {}) -> Result:
    reader = BranchReader(run.recipe, run.setup)
    pairs = run.pairs
    exchanges = prepare_exchanges(run, reader)
    samples = generate_texts(run, reader.writer, run.setup, pairs.sides, exchanges, 1)
    texts = [[text for [text] in by_branch] for by_branch in samples]

    def encode(side: int, left_out: list[str]) -> Ints:
        with naming_records(pairs.sides), blaming(side):
            return reader.read(exchanges[side], texts[side], [left_out])[0][0]

    def pair_tokens(pair: int, epoch: int) -> list[Ints]:
        """Tokenises a preference pair, leaving out some of each response's generated analyses at random (dropout).

        Chosen and rejected lose the same analyses, so that a missing one says nothing about the preference.
        """
        draws = np.random.default_rng([run.tuning.seed, epoch, pair]).random(len(reader.names))
        left_out = [name for name, draw in zip(reader.names, draws, strict=True) if draw < drop]
        return [encode(side, left_out) for side in pairs.indices[pair]]

    check_tokens(run, [encode(side, []) for side in range(len(texts))])
    key, learner = fit_reward(run, pair_tokens, (exchanges, texts, drop), _HEAD_VARIANTS if drop else 1)

    def write(folder: Path) -> None:
        save_learner(learner, run.setup, folder, run.is_standalone(has_score=True))
        settings = store_generator(run, reader, folder) | store_branches(reader, run.recipe, folder, {})
        write_recipe(folder, "structural", run.setup, {"trained": True} | settings)

    result = run.save(key, write, {**findings, "drop": drop})
    return replace(result, calibrate=partial(_store_means, run, reader.names, result.folder))


def _store_means(run: Run, names: Sequence[str], folder: Path, reward: Callable[[], Reward]) -> None:
    """Saves how much each generated analysis (side branch) adds to the score, on average over some training pairs.

    Explanations later report an analysis's contribution relative to this mean.
    """
    pairs = run.pairs
    drawn = np.random.default_rng(run.tuning.seed).permutation(len(pairs.indices))[:_PAIRS_FOR_MEANS]
    sides = [pairs.sides[side] for pair in sorted(drawn.tolist()) for side in pairs.indices[pair]]
    exchanges = [side.exchange for side in sides]

    def contributions(part: slice, progress: Progress) -> list[list[float]]:
        with run.without_repeated_warnings():
            explanations = reward().explain(**as_arguments(exchanges[part]), progress=progress)
        return [[explanation.parts[name] for name in names] for explanation in explanations]

    means = np.mean(run.for_each("mean contributions", folder.name, sides, exchanges, contributions), axis=0)
    if run.work.is_main:
        save_means(dict(zip(names, means.tolist(), strict=True)), folder)


def prepare_exchanges(run: Run, reader: BranchReader) -> list[Exchange]:
    """Returns each training (prompt, response), truncated to fit both the analysis generator and the reward model.

    The held-out records are checked too, so that any bad record fails before training starts.
    """
    if run.recipe.settings.get("reader", "head").lower() != "head":
        raise run.recipe.error('a judge reads branches with no training, and this trains a head; set reader = "head"')
    present_head(run.setup.model, run.setup.options.label, reader.writer.model is run.setup.model)
    sides = [*run.pairs.sides, *run.held_out.sides]
    with naming_records(sides):
        encoded = all_good(reader.fit([side.exchange for side in sides], fails_fast=True))
    run.warn_of(encoded, reader.encoder.max_length)
    exchanges = [sequence.exchange for sequence in encoded]
    for first in range(0, len(sides), 1024):
        with naming_records(sides[first : first + 1024]):
            all_good(reader.writer.requests(exchanges[first : first + 1024]))
    return exchanges[: len(run.pairs.sides)]


def store_generator(run: Run, reader: BranchReader, folder: Path) -> dict[str, Any]:
    """Returns the config entries that name the generator, the language model that writes analyses of each response.

    The generator is copied to `folder` if the output must be self-contained, or if the user overrode its chat template.
    """
    model = reader.writer.model
    template = run.setup.options.chat_template if model is run.setup.model else None
    name, revision = store_model(model.checkpoint, folder, "generator", bool(template) or run.standalone, template)
    return {"generator": name} | ({"generator_revision": revision} if revision else {})

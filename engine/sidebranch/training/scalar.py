"""Trains a scalar reward model with the Bradley-Terry loss: only the head, the head and a LoRA, or all weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sidebranch.checkpoints.heads import Head
from sidebranch.errors import InputError, blaming
from sidebranch.planning.request import Floats, Ints, Readout, Request
from sidebranch.rewards.scalar import head_position
from sidebranch.rows import all_good
from sidebranch.runtime.engine import Engine
from sidebranch.runtime.job import Job
from sidebranch.runtime.loading import Role
from sidebranch.runtime.model_runner import check_vocabulary
from sidebranch.runtime.stats import Progress
from sidebranch.training.fitting import Stage, fit
from sidebranch.training.learner import Learner, bradley_terry, present_head, scalar_learner, skipped_pad_id
from sidebranch.training.packing import Example
from sidebranch.training.pairs import naming_records
from sidebranch.training.run import Result, Run
from sidebranch.training.saving import save_learner, write_recipe

# Maps a pair's index and the epoch to the token ids of the pair's chosen and rejected chats.
PairTokens = Callable[[int, int], Sequence[Ints]]


def train_scalar(run: Run) -> Result:
    encoder = run.setup.chat_encoder(run.setup.model)
    sides = [*run.pairs.sides, *run.held_out.sides]
    with naming_records(sides):
        encoded = encoder.encode([side.exchange for side in sides])
    run.warn_of(encoded, encoder.max_length)
    ids = [sequence.ids for sequence in encoded]
    check_tokens(run, ids)
    key, learner = fit_reward(run, lambda pair, _: [ids[side] for side in run.pairs.indices[pair]], ids, variants=1)

    def write(folder: Path) -> None:
        save_learner(learner, run.setup, folder, run.is_standalone(has_score=True))
        write_recipe(folder, "scalar", run.setup, {})

    return run.save(key, write, {})


def check_tokens(run: Run, sequences: Sequence[Ints]) -> None:
    """Raises if a token is outside the vocabulary, or if chosen and rejected have the same tokens in every pair.

    `sequences` holds the token ids of each training response, optionally followed by those of each held-out response.
    """
    model = run.setup.model
    with naming_records([*run.pairs.sides, *run.held_out.sides]):
        for index, ids in enumerate(sequences):
            with blaming(index):
                check_vocabulary(model.checkpoint.name, model.architecture.vocabulary, ids)
    if all(np.array_equal(sequences[chosen], sequences[rejected]) for chosen, rejected in run.pairs.indices):
        raise InputError("there are no usable pairs: the model reads the same tokens for chosen and for rejected")


def fit_reward(run: Run, pair_tokens: PairTokens, inputs: Any, variants: int) -> tuple[str, Learner]:
    """Trains the reward model. Returns the hash that names its saved weights, and the trained model.

    `pair_tokens(pair, epoch)` gives a pair's token ids, and `inputs` holds everything that those depend on, for
    hashing. When only the head is trained, hidden states are computed once, for the token ids of the first `variants`
    epochs, and every epoch trains on all of them.
    """
    model = run.setup.model
    tuning = run.tuning
    placement = run.setup.placement
    head = present_head(model, run.setup.options.label)
    inputs = (run.fingerprint(), run.pairs.indices, inputs)
    pad_id = skipped_pad_id(model, head)
    if tuning.tune == "head":
        key, head = _fit_head(run, pair_tokens, inputs, variants, head, pad_id)
        return key, scalar_learner(model, head, tuning, placement)

    def batch(indices: Sequence[int], epoch: int) -> list[Example]:
        sequences = (ids for pair in indices for ids in pair_tokens(pair, epoch))
        return [Example(ids, head_position(ids, pad_id)) for ids in sequences]

    learner = scalar_learner(model, head, tuning, placement)
    stage = Stage("the reward", inputs, len(run.pairs.indices), batch)
    return fit(learner, stage, tuning, placement, run.work), learner


class _HeadLearner(nn.Module):
    """A linear reward head on fixed hidden states. Each dimension is rescaled, since a few have huge magnitudes."""

    def __init__(self, features: Tensor, initial: Tensor) -> None:
        super().__init__()
        self._features = features  # [pairs, 2, hidden]; the chosen and the rejected hidden state, on the CPU
        spread = (features[:, 0] - features[:, 1]).square().mean(0).sqrt()
        self.scale = nn.Buffer(spread.clamp(min=max(float(spread.mean()) / 10, 1e-12)))
        self.scaled_weight = nn.Parameter(initial * self.scale)

    @property
    def weight(self) -> Tensor:
        return self.scaled_weight / self.scale

    def forward(self, indices: list[int]) -> dict[str, Tensor]:
        features = self._features[indices].flatten(0, 1).to(self.scale.device)
        # Multiply and sum, because autocast would run a matmul in 16 bits.
        return {"loss": bradley_terry((features * self.weight).sum(1))}


def _fit_head(
    run: Run, pair_tokens: PairTokens, inputs: Any, variants: int, head: Head | None, pad_id: int | None
) -> tuple[str, Head]:
    """Trains only the reward head. The backbone is frozen, so the inference engine computes its hidden states once."""
    pairs = run.pairs
    hidden_size = run.setup.model.architecture.hidden
    items = [(pair, epoch) for pair in range(len(pairs.indices)) for epoch in range(variants)]
    sequences = [ids for pair, epoch in items for ids in pair_tokens(pair, epoch)]
    sides = [pairs.sides[side] for pair, _ in items for side in pairs.indices[pair]]
    role = Role(run.setup.model, {Readout.HIDDEN}, head=head)
    engine = Engine()
    model = cache(lambda: run.setup.load_models([role], engine=engine)[0].number)

    def hidden_states(part: slice, progress: Progress) -> list[Floats]:
        groups = [
            [Request(ids, Readout.HIDDEN, [head_position(ids, pad_id)], model=model())] for ids in sequences[part]
        ]
        with Job(engine, progress) as job:
            return [hidden[0] for [hidden] in all_good(job.run(groups))]

    features = np.stack(run.for_each("features", run.fingerprint(), sides, sequences, hidden_states, batch=512))
    initial = head.layers[0][0][0] if head and len(head.layers) == 1 else torch.zeros(hidden_size)
    learner = _HeadLearner(torch.from_numpy(features).view(-1, 2, hidden_size), initial)
    stage = Stage("the head", (inputs, variants), len(items), lambda indices, _: list(indices))
    key = fit(learner, stage, run.tuning, run.setup.placement, run.work)
    return key, replace(head or Head(()), layers=((learner.weight.detach().cpu()[None], None),))

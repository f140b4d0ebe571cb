"""Critique-out-Loud: the model writes a critique, and its head reads that turn's end on the KV that decoding left."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sidebranch.checkpoints.head_layouts import find_head
from sidebranch.config.keys import MODEL_KEYS
from sidebranch.config.recipe import Recipe
from sidebranch.errors import InputError, blaming
from sidebranch.planning.request import Generation, Ints, Readout
from sidebranch.rewards.base import Reward
from sidebranch.rewards.call import Call, Details, Evaluation
from sidebranch.rewards.sampling import SAMPLING_KEYS, merge_sampling, read_samples
from sidebranch.rewards.setup import Setup
from sidebranch.rewards.token_budget import encode_open, reserving, turn_length
from sidebranch.rewards.traits import Traits
from sidebranch.runtime.job import Job
from sidebranch.runtime.loading import Role
from sidebranch.text.chats import Exchange
from sidebranch.text.encoding import Encoded, find_notices, find_truncation

# This is part of the published checkpoints' input format, as is their repetition penalty.
OPENING = "The following is a break down on the correctness and usefulness of the assistant's response to my question: "
_PUBLISHED_PENALTY = 1.01


class CritiqueTurn:
    """The second user turn, which is left open for the critique. Training reads the same."""

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        model = setup.model
        penalty = _PUBLISHED_PENALTY if model.checkpoint.feedback_method else 1.0
        self.samples, sampling_params = read_samples(recipe, setup, max_new_tokens=1024, repetition_penalty=penalty)
        self.sampling_params = sampling_params
        encoder, self.opening = setup.chat_encoder(model), recipe.settings.get("instruction", OPENING)
        template = encoder.template
        self._ending = template.turn_ending("user")
        self.encoder = reserving(
            encoder, turn_length(template, self.opening) + sampling_params.max_new_tokens, recipe, model
        )
        self.decoding = sampling_params.decoding(model, template.end_of_turn_token("user"), is_read=True)

    def open(self, exchanges: Sequence[Exchange]) -> tuple[list[Ints], list[Encoded]]:
        """Returns each chat's tokens up to where its critique starts, and each chat as it was fitted."""
        encoded = self.encoder.encode(exchanges)
        texts = [[self._render(index, sequence.exchange)] for index, sequence in enumerate(encoded)]
        opened = encode_open(self.encoder, texts, self.sampling_params.max_new_tokens + 1)
        return [ids for [ids] in opened], encoded

    def _render(self, index: int, exchange: Exchange) -> str:
        template = self.encoder.template.with_variables(exchange.variables)
        ending = template.turn_ending("user") if exchange.variables else self._ending
        with blaming(index):
            text = template.render(template.with_user_turn([*exchange.prompt, *exchange.response], self.opening))
            if not text.endswith(ending):
                raise InputError("the chat template ends this chat unusually, so its last turn cannot be left open")
        return text.removesuffix(ending)


class CritiqueReward(Reward):
    keys = {**MODEL_KEYS, **SAMPLING_KEYS, "samples": int, "instruction": str}
    takes_label = True
    traits = Traits(has_diagnosis=True, writes=True)

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        super().__init__(recipe, setup)
        model = setup.model
        if model.checkpoint.feedback_method == "vanilla":
            raise model.checkpoint.error("was trained without critiques (feedback_method is vanilla); load it alone")
        self._turn = CritiqueTurn(recipe, setup)
        head = find_head(model.checkpoint, setup.options.label, also_generates=True).score_only()
        role = Role(model, {Readout.NEXT_TOKEN, Readout.HEAD}, head=head)
        [self._model] = setup.add_decoders([role], self._turn.decoding)

    @classmethod
    def merge_settings(cls, recipe: Recipe, stored: Recipe) -> dict[str, Any]:
        return merge_sampling(recipe, stored)

    def evaluate_chunk(self, chunk: Call, job: Job) -> Evaluation:
        turn, samples, seed_of = self._turn, range(self._turn.samples), self._turn.sampling_params.seed_of
        openings, encoded = turn.open(chunk.exchanges)
        truncation, notices = find_truncation(encoded, turn.encoder.max_length), find_notices(encoded)
        groups = [
            [Generation(ids, seed_of(ids, at), model=self._model, later_forks=[chat.prompt_length]) for at in samples]
            for ids, chat in zip(openings, encoded, strict=True)
        ]
        results = job.run(groups)
        values = np.array([[critique.head_value for critique in group] for group in results]).reshape(-1, turn.samples)
        scores = values.mean(1).astype(np.float32)
        if not chunk.explain:
            return Evaluation(scores, truncations=[truncation], notices=notices)
        names, decode = [f"critique_{sample}" for sample in samples], turn.encoder.template.pieces.decode
        details = [
            Details(
                texts={name: decode(each.text_tokens).strip() for name, each in zip(names, group, strict=True)},
                token_ids={name: each.tokens for name, each in zip(names, group, strict=True)},
            )
            for group in results
        ]
        parts = dict(zip(names, values.T.astype(np.float32), strict=True))
        return Evaluation(scores, parts, details, [truncation], notices)

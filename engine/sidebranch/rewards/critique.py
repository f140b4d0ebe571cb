"""The Critique-out-Loud reward: the model generates a critique of the response, and its reward head then scores it.

The head reads the critique's last token, reusing the KV cache from decoding.
"""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from sidebranch.checkpoints.head_layouts import find_head
from sidebranch.config.keys import ModelKeys
from sidebranch.config.recipe import Recipe
from sidebranch.config.values import Text
from sidebranch.errors import InputError
from sidebranch.planning.request import Generated, Generation, Ints, Readout
from sidebranch.rewards.base import MODEL_COUNTS, Evaluator
from sidebranch.rewards.call import Call
from sidebranch.rewards.results import Details, Result, notices_of
from sidebranch.rewards.sampling import (
    SamplingKeys,
    encode_for_generation,
    merge_sampling,
    read_samples,
    turn_length,
    with_reserved_tokens,
)
from sidebranch.rewards.setup import Setup
from sidebranch.rewards.traits import Traits
from sidebranch.rows import Rows, each
from sidebranch.runtime.job import Job
from sidebranch.runtime.loading import Role
from sidebranch.text.chats import Exchange
from sidebranch.text.encoding import Encoded

# The published Critique-out-Loud checkpoints were trained with critiques that start with this text, and are sampled
# with this repetition penalty.
OPENING = "The following is a break down on the correctness and usefulness of the assistant's response to my question: "
_PUBLISHED_PENALTY = 1.01


class CritiqueTurn:
    """Builds the input for generating a critique: the chat, plus an unfinished user message that the model continues.

    Scoring and training both use this class.
    """

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        model = setup.model
        penalty = _PUBLISHED_PENALTY if model.checkpoint.feedback_method else 1.0
        self.samples, sampling_params = read_samples(recipe, setup, max_new_tokens=1024, repetition_penalty=penalty)
        self.sampling_params = sampling_params
        encoder = setup.chat_encoder(model)
        self.opening = recipe.settings.get("instruction", OPENING)
        template = encoder.template
        self._ending = template.turn_ending("user")
        self.encoder = with_reserved_tokens(
            encoder, turn_length(template, self.opening) + sampling_params.max_new_tokens, recipe, model
        )
        self.decoding = sampling_params.decoding(model, template.end_of_turn_token("user"), is_read=True)

    def open(self, exchanges: Sequence[Exchange], *, fails_fast: bool) -> tuple[Rows[Ints], Rows[Encoded]]:
        """Returns each chat's token ids up to where the critique is generated, and the chat itself after any
        truncation.
        """
        encoded = self.encoder.encode_rows(exchanges, fails_fast=fails_fast)
        texts = each(lambda sequence: [self._render(sequence.exchange)], encoded)
        return each(
            itemgetter(0), encode_for_generation(self.encoder, texts, self.sampling_params.max_new_tokens + 1)
        ), encoded

    def _render(self, exchange: Exchange) -> str:
        template = self.encoder.template.with_variables(exchange.variables)
        ending = template.turn_ending("user") if exchange.variables else self._ending
        text = template.render(template.with_user_turn([*exchange.prompt, *exchange.response], self.opening))
        if not text.endswith(ending):
            raise InputError("the chat template ends this chat unusually, so its last turn cannot be left open")
        return text.removesuffix(ending)


class CritiqueReward(Evaluator):
    class Keys(ModelKeys, SamplingKeys):
        samples: int | None = None
        instruction: Text | None = None

    takes_label = True
    traits = Traits(has_diagnosis=True, writes=True, counts=MODEL_COUNTS)

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        super().__init__(recipe, setup)
        model = setup.model
        if model.checkpoint.feedback_method == "vanilla":
            raise model.checkpoint.error("was trained without critiques (feedback_method is vanilla); load it alone")
        self._turn = CritiqueTurn(recipe, setup)
        head = find_head(model.checkpoint, setup.options.label, also_generates=True).score_only()
        role = Role(model, {Readout.NEXT_TOKEN, Readout.HEAD}, head=head)
        [self._model] = setup.load_models([role], self._turn.decoding)

    @classmethod
    def merge_settings(cls, recipe: Recipe, stored: Recipe) -> dict[str, Any]:
        return merge_sampling(recipe, stored)

    def evaluate_chunk(self, chunk: Call, job: Job) -> Rows[Result]:
        turn = self._turn
        samples = range(self._turn.samples)
        seed_of = self._turn.sampling_params.seed_of
        openings, encoded = turn.open(chunk.exchanges, fails_fast=chunk.fails_fast)

        def generations(ids: Ints, chat: Encoded) -> list[Generation]:
            forks = [chat.prompt_length]
            return [Generation(ids, seed_of(ids, at), model=self._model.number, later_forks=forks) for at in samples]

        def result(chat: Encoded, critiques: list[Generated]) -> Result:
            values = np.array([critique.head_value for critique in critiques], np.float64)
            score = float(values.mean())
            notices = notices_of(chat, turn.encoder.max_length)
            if not chunk.explain:
                return Result(score, notices=notices)
            named = {f"critique_{at}": critiques[at] for at in samples}
            decode = turn.encoder.template.pieces.decode
            details = Details(
                texts={name: decode(critique.text_tokens).strip() for name, critique in named.items()},
                token_ids={name: critique.tokens for name, critique in named.items()},
            )
            return Result(score, dict(zip(named, values.tolist(), strict=True)), details, notices)

        return each(result, encoded, job.run(each(generations, openings, encoded), chunk.screen))

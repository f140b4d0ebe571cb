"""What every kind of reward starts from: the checked options, the model that they name, and the engine to run it."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.checkpoints.inputs import InputFormat, check_format_is_known, find_input_format
from sidebranch.checkpoints.merged import open_checkpoint
from sidebranch.config.options import Options
from sidebranch.config.recipe import Recipe
from sidebranch.errors import InputError
from sidebranch.rewards.base import Evaluator
from sidebranch.runtime.decoding import Decoding
from sidebranch.runtime.engine import Engine
from sidebranch.runtime.loading import ModelHandle, Role, load_models
from sidebranch.runtime.paths import (
    ChosenCheckpoint,
    DecoderCheckpoint,
    EncoderCheckpoint,
    Task,
    choose_path,
    is_decoder_only,
)
from sidebranch.runtime.placement import choose_placement
from sidebranch.text.encoding import ChatEncoder
from sidebranch.text.template import Conventions, Template
from sidebranch.text.variables import check_variables


class Setup:
    def __init__(self, recipe: Recipe, options: Options, engine: Engine | None = None) -> None:
        self.options = options
        self.engine = engine or Engine()
        self._recipe = recipe
        self._is_part = engine is not None  # The parts of a sum share an engine, as a server's rewards do.
        self.placement = choose_placement(options.device, options.dtype, options.backend)
        # The files that scores depend on.
        self.sources = [value for value in recipe.settings.values() if isinstance(value, Path)]
        self.models: set[int] = set()  # The numbers, in the engine, of the models that have been loaded.
        self.parts: dict[str, Evaluator] = {}  # The already built parts of a composite reward, by name.

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return self._open(self._recipe.model, self.options.revision)

    @cached_property
    def model(self) -> DecoderCheckpoint:
        """The checkpoint, as a decoder."""
        return self._as_decoder(self.checkpoint)

    @cached_property
    def input_format(self) -> InputFormat:
        """The special tokens that were added to each rendered chat when the reward head was trained."""
        if self.options.reference is not None:  # A DPO reward reads no head.
            return InputFormat()
        has_given_template = bool(self.options.chat_template)
        # The input format needs no check if the user supplied the template or templated text, or if sidebranch trained
        # the model, since training uses the same detected format.
        if not (has_given_template or self.options.templated or self._recipe.is_stored):
            check_format_is_known(self.checkpoint)
        return find_input_format(self.checkpoint, has_given_template)

    def other_model(self, name: str | os.PathLike[str], revision: str | None = None) -> DecoderCheckpoint:
        return self._as_decoder(self._open(name, revision))

    def max_length(self, limit: int, default: int | None = None) -> int:
        if (wanted := self.options.max_length) is not None and wanted > limit:
            raise InputError(f"max_length is {wanted}, but the model's own limit is {limit}")
        return wanted or min(limit, default or limit)

    def chat_encoder(self, *models: DecoderCheckpoint) -> ChatEncoder:
        """Returns the chat encoder of the recipe's model, with a `max_length` that fits every one of `models`."""
        return self.chat_encoder_within(self.max_length(min(model.architecture.max_length for model in models)))

    def chat_encoder_within(self, max_length: int) -> ChatEncoder:
        options = self.options
        return self._encoder(self.checkpoint, self.input_format, max_length, options.chat_template, options.templated)

    def other_chat_encoder(self, model: DecoderCheckpoint) -> ChatEncoder:
        """Returns the chat encoder of a second model, with that model's own tokenizer and template."""
        limit = min(model.architecture.max_length, self.options.max_length or model.architecture.max_length)
        return self._encoder(model.checkpoint, find_input_format(model.checkpoint, has_given_template=False), limit)

    def choose_path(self, task: Task) -> ChosenCheckpoint:
        """Decides how the recipe's model will run, without loading its weights."""
        return choose_path(self.checkpoint, task, self.options.backend, self.placement.is_float8)

    def load_models(
        self, roles: Sequence[Role], decoding: Decoding | None = None, engine: Engine | None = None
    ) -> list[ModelHandle]:
        """Loads the models, and returns a handle for each role. With `decoding`, the first model generates."""
        options = self.options
        if options.tensor_parallel > 1 and self._is_part and all(_is_encoder(role.model) for role in roles):
            # A sum passes the option to all of its parts, and an encoder is small enough to stay whole beside them.
            options = replace(options, tensor_parallel=1)
        handles = load_models(roles, self.placement, options, engine or self.engine, decoding)
        self.models.update(handle.number for handle in handles)
        return handles

    def _encoder(
        self,
        checkpoint: Checkpoint,
        found: InputFormat,
        max_length: int,
        chat_template: str | None = None,
        templated: bool = False,
    ) -> ChatEncoder:
        tokenizer = found.adapt_tokenizer(checkpoint.tokenizer)
        variables = check_variables(self.options.chat_template_kwargs)
        template = Template(
            tokenizer, chat_template, templated, variables, Conventions(found.ends_in_eos, found.adds_bos)
        )
        truncate = self.options.overflow == "truncate"
        drops_reasoning = self.options.reasoning == "drop"
        return ChatEncoder(template, max_length, truncate, drops_reasoning=drops_reasoning)

    def _as_decoder(self, checkpoint: Checkpoint) -> DecoderCheckpoint:
        return choose_path(checkpoint, Task.CAUSAL_LM, self.options.backend, self.placement.is_float8)

    def _open(self, name: str | os.PathLike[str], revision: str | None) -> Checkpoint:
        checkpoint = open_checkpoint(name, revision, self.options.trust_remote_code)
        self.sources += checkpoint.sources
        return checkpoint


def _is_encoder(model: ChosenCheckpoint) -> bool:
    """Returns whether the model is an encoder, or an embedder with no transformers config, such as a static one."""
    if isinstance(model, DecoderCheckpoint | EncoderCheckpoint):
        return isinstance(model, EncoderCheckpoint)
    return not is_decoder_only(model.checkpoint)

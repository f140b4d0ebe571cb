"""The raw value of a reward head, read where its publisher reads it."""

from dataclasses import replace

import numpy as np

from sidebranch.checkpoints import gating
from sidebranch.checkpoints.head_layouts import find_scalar_head, is_ported
from sidebranch.checkpoints.heads import GatedHead, Head
from sidebranch.checkpoints.pretrained import language_model_class
from sidebranch.checkpoints.reranker import Reranker, is_converted_reranker, read_reranker
from sidebranch.checkpoints.tensors import SCORE
from sidebranch.config.keys import ModelKeys
from sidebranch.config.recipe import Recipe
from sidebranch.errors import UnsupportedError
from sidebranch.models.hosted.architecture import HostedArchitecture, stated_limit
from sidebranch.planning.request import Floats, Ints, Readout, Request, split_keys
from sidebranch.rewards.base import Evaluator
from sidebranch.rewards.call import Call, growing
from sidebranch.rewards.results import Result, notices_of
from sidebranch.rewards.setup import Setup
from sidebranch.rows import Rows, each
from sidebranch.runtime.architectures import is_any_encoder, is_native_encoder, read_encoder_architecture
from sidebranch.runtime.job import Job
from sidebranch.runtime.loading import Role, load_on_transformers
from sidebranch.runtime.transformers_runner import transformers_can_run
from sidebranch.text.encoding import ChatEncoder, Encoded
from sidebranch.text.pairs import PairEncoder
from sidebranch.text.template import RerankingTemplate


class ScalarReward(Evaluator):
    Keys = ModelKeys
    takes_label = True

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        super().__init__(recipe, setup)
        checkpoint, options = setup.checkpoint, setup.options
        if checkpoint.feedback_method == "teacher":
            raise checkpoint.error('its head was trained to read a critique; use kind = "critique"')
        self._head: Head | None = None  # Only a decoder has one here. The others choose the position themselves.
        self._encoder: ChatEncoder | PairEncoder
        try:
            self._load(setup)
        except UnsupportedError as error:
            if not (transformers_can_run(checkpoint) or _needs_transformers(setup)):
                raise
            self._load_classifier(setup, str(error).removeprefix(f"{checkpoint.name}: "))
        if isinstance(self._encoder, ChatEncoder):
            self._encoder = replace(self._encoder, needs_split=False)
        self._gate_marker: list[int] = gating.marker_ids(checkpoint) if isinstance(self._head, GatedHead) else []
        self._labels = self.engine.runners[self._model].parts
        reply_marker = self._encoder.template.reply_marker if isinstance(self._encoder, ChatEncoder) else ""
        self.traits = replace(
            self.traits, needs_split=options.reasoning == "drop", reply_marker=reply_marker, parts=list(self._labels)
        )

    def _load(self, setup: Setup) -> None:
        checkpoint, label = setup.checkpoint, setup.options.label
        if cause := _needs_transformers(setup):
            raise UnsupportedError(cause)
        if is_native_encoder(checkpoint):
            architecture = read_encoder_architecture(checkpoint)
            self._encoder = _text_encoder(setup, architecture.max_length)
            self._model = setup.add_encoder(architecture, Readout.HEAD)
            return
        # transformers' own classifier batches its sequences, and knows any head that its family has.
        is_classifier = isinstance(setup.model.architecture, HostedArchitecture) and transformers_can_run(checkpoint)
        if is_classifier and checkpoint.shapes.get(SCORE, (0, 0))[1] != setup.model.architecture.hidden:
            raise UnsupportedError("its head is not a linear layer on its last hidden state")
        reranker = read_reranker(checkpoint, label)
        self._encoder = _reranking_encoder(setup, reranker) if reranker else setup.chat_encoder(setup.model)
        head = reranker.head if reranker else find_scalar_head(checkpoint, label)
        [self._model] = setup.add_decoders([Role(setup.model, {Readout.HEAD}, head=head, needs_tree=is_classifier)])
        self._head = head

    def _load_classifier(self, setup: Setup, cause: str) -> None:
        checkpoint, options = setup.checkpoint, setup.options
        runner = load_on_transformers(checkpoint, options.label, setup.placement, options.memory_limit, cause)
        if is_converted_reranker(checkpoint) and (reranker := read_reranker(checkpoint, options.label)):
            self._encoder = _reranking_encoder(setup, reranker)
        else:
            self._encoder = _text_encoder(setup, stated_limit(checkpoint.text_config) - runner.position_offset)
        self._model = self.engine.add_model(runner)

    def evaluate_chunk(self, chunk: Call, job: Job) -> Rows[Result]:
        encoder = self._encoder.reading(chunk.form)
        encoded = encoder.encode_rows(chunk.exchanges, fails_fast=chunk.fails_fast)

        def result(sequence: Encoded, outputs: list[Floats]) -> Result:
            score, *labels = np.ravel(gating.weigh(outputs[0]) if self._gate_marker else outputs[0]).tolist()
            details = chunk.sequence_read(sequence.ids if self._head else split_keys(sequence.ids)[1])
            parts = dict(zip(self._labels, labels, strict=True)) if labels else None
            return Result(score, parts, details, notices_of(sequence, encoder.max_length))

        return each(result, encoded, job.run(growing(chunk, each(self._requests, encoded)), chunk.screen))

    def _requests(self, sequence: Encoded) -> list[Request]:
        positions = [head_position(sequence.ids, self._head.pad_id) if self._head else 0]
        if self._gate_marker:
            positions.insert(0, gating.gate_position(sequence.ids, self._gate_marker))
        return [Request(sequence.ids, Readout.HEAD, positions, sequence.prompt_length, model=self._model)]


def head_position(ids: Ints, pad_id: int | None) -> int:
    """Finds the rightmost token that is not the pad id. So a final EOS is skipped where the two ids are equal."""
    position = len(ids) - 1
    while position > 0 and ids[position] == pad_id:
        position -= 1
    return position


def _needs_transformers(setup: Setup) -> str | None:
    """Says why the model can only be transformers' classifier, if that shows in its config."""
    checkpoint = setup.checkpoint
    has_custom_code = "AutoModelForSequenceClassification" in getattr(checkpoint.config, "auto_map", ())
    if (
        has_custom_code
        and checkpoint.trust_remote_code
        and not is_ported(checkpoint)
        and setup.options.backend in ("auto", "transformers")
    ):
        return "it has code of its own"
    if setup.options.backend == "transformers" and (is_native_encoder(checkpoint) or transformers_can_run(checkpoint)):
        return "the backend is transformers"
    if not is_native_encoder(checkpoint) and (is_any_encoder(checkpoint) or language_model_class(checkpoint) is None):
        return f"model type {checkpoint.config.model_type!r} is not a decoder, nor one of the native encoders"
    return None


def _reranking_encoder(setup: Setup, reranker: Reranker) -> ChatEncoder:
    options = setup.options
    template = RerankingTemplate(
        setup.checkpoint.tokenizer,
        options.chat_template or reranker.template,
        options.templated,
        {**reranker.variables, **(options.chat_template_kwargs or {})},
        reranker.instruction,
        reranker.adds_generation_prompt,
    )
    max_length = setup.max_length(setup.model.architecture.max_length, default=reranker.max_length)
    return ChatEncoder(
        template, max_length, options.overflow == "truncate", drops_reasoning=options.reasoning == "drop"
    )


def _text_encoder(setup: Setup, limit: int) -> ChatEncoder | PairEncoder:
    """An encoder's tokenizer may have a lower limit than its position table: the length that it was trained on.

    A decoder's limit is its config's on every path, since a trainer often leaves its own in the tokenizer.
    """
    options, checkpoint, tokenizer = setup.options, setup.checkpoint, setup.checkpoint.tokenizer
    is_decoder = not is_any_encoder(checkpoint) and language_model_class(checkpoint) is not None
    max_length = setup.max_length(limit, default=None if is_decoder else tokenizer.model_max_length)
    if options.chat_template or options.templated or tokenizer.chat_template or not is_any_encoder(checkpoint):
        return setup.chat_encoder_within(max_length)
    token_types = getattr(checkpoint.config, "type_vocab_size", 0)
    encoder = PairEncoder(
        tokenizer, token_types, max_length, options.overflow == "truncate", options.reasoning == "drop"
    )
    if not encoder.separates:
        raise checkpoint.error("has no chat template, and its tokenizer puts nothing between a pair of texts")
    return encoder

"""The scalar reward: the raw output of a reward model's head, at the token position that the model's own code uses."""

from dataclasses import replace

import numpy as np

from sidebranch.checkpoints import gating
from sidebranch.checkpoints.head_layouts import find_scalar_head
from sidebranch.checkpoints.heads import GatedHead, Head
from sidebranch.checkpoints.pretrained import language_model_class
from sidebranch.checkpoints.reranker import Reranker, is_converted_reranker, read_reranker
from sidebranch.config.keys import ModelKeys
from sidebranch.config.recipe import Recipe
from sidebranch.planning.request import Floats, Ints, Readout, Request, split_keys
from sidebranch.rewards.base import Evaluator
from sidebranch.rewards.call import Call, cached_for_more_turns
from sidebranch.rewards.results import Result, notices_of
from sidebranch.rewards.setup import Setup
from sidebranch.rows import Rows, each
from sidebranch.runtime.job import Job
from sidebranch.runtime.loading import Role
from sidebranch.runtime.paths import DecoderCheckpoint, EncoderCheckpoint, ModelPath, Task, is_any_encoder
from sidebranch.text.encoding import ChatEncoder, Encoded
from sidebranch.text.pairs import PairEncoder
from sidebranch.text.template import RerankingTemplate


class ScalarReward(Evaluator):
    Keys = ModelKeys
    takes_label = True

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        super().__init__(recipe, setup)
        checkpoint = setup.checkpoint
        options = setup.options
        if checkpoint.feedback_method == "teacher":
            raise checkpoint.error('its head was trained to read a critique; use kind = "critique"')
        model = setup.choose_path(Task.CLASSIFY)
        # Set only for a decoder that we run ourselves. Other models pool their own output.
        self._head: Head | None = None
        self._encoder: ChatEncoder | PairEncoder
        # If the model's length limit is known from its config, build the tokenising code now, so that a bad setting is
        # reported before the slow loading of the weights.
        if isinstance(model, DecoderCheckpoint):
            reranker = read_reranker(checkpoint, options.label)
            limit = model.architecture.max_length
            self._encoder = _reranking_encoder(setup, reranker, limit) if reranker else setup.chat_encoder(model)
            self._head = reranker.head if reranker else find_scalar_head(checkpoint, options.label)
        elif isinstance(model, EncoderCheckpoint):
            self._encoder = _text_encoder(setup, model.architecture.max_length)
        [self._model] = setup.load_models([Role(model, {Readout.HEAD}, head=self._head)])
        if self._model.path is ModelPath.CLASSIFIER:
            self._head = None
            self._encoder = _classifier_encoder(setup, self._model.limit)

        reply_marker = ""
        if isinstance(self._encoder, ChatEncoder):
            self._encoder = replace(self._encoder, needs_split=False)
            reply_marker = self._encoder.template.reply_marker
        self._gate_marker: list[int] = gating.marker_ids(checkpoint) if isinstance(self._head, GatedHead) else []
        self.traits = replace(
            self.traits,
            needs_split=options.reasoning == "drop",
            reply_marker=reply_marker,
            parts=list(self._model.labels),
        )

    def evaluate_chunk(self, chunk: Call, job: Job) -> Rows[Result]:
        encoder = self._encoder.reading(chunk.form)
        encoded = encoder.encode_rows(chunk.exchanges, fails_fast=chunk.fails_fast)

        def result(sequence: Encoded, outputs: list[Floats]) -> Result:
            score, *labels = np.ravel(gating.weigh(outputs[0]) if self._gate_marker else outputs[0]).tolist()
            details = chunk.token_details(sequence.ids if self._head else split_keys(sequence.ids)[1])
            parts = dict(zip(self._model.labels, labels, strict=True)) if labels else None
            return Result(score, parts, details, notices_of(sequence, encoder.max_length))

        return each(result, encoded, job.run(cached_for_more_turns(chunk, each(self._requests, encoded)), chunk.screen))

    def _requests(self, sequence: Encoded) -> list[Request]:
        positions = [head_position(sequence.ids, self._head.pad_id) if self._head else 0]
        if self._gate_marker:
            positions.insert(0, gating.gate_position(sequence.ids, self._gate_marker))
        return [Request(sequence.ids, Readout.HEAD, positions, sequence.prompt_length, model=self._model.number)]


def head_position(ids: Ints, pad_id: int | None) -> int:
    """Returns the position of the last token that is not padding. A final EOS is skipped if it is the pad token too."""
    position = len(ids) - 1
    while position > 0 and ids[position] == pad_id:
        position -= 1
    return position


def _classifier_encoder(setup: Setup, limit: int) -> ChatEncoder | PairEncoder:
    """Returns the tokenising code for a model that runs through transformers' `AutoModelForSequenceClassification`."""
    if is_converted_reranker(setup.checkpoint) and (reranker := read_reranker(setup.checkpoint, setup.options.label)):
        return _reranking_encoder(setup, reranker, limit)
    return _text_encoder(setup, limit)


def _reranking_encoder(setup: Setup, reranker: Reranker, limit: int) -> ChatEncoder:
    options = setup.options
    template = RerankingTemplate(
        setup.checkpoint.tokenizer,
        options.chat_template or reranker.template,
        options.templated,
        {**reranker.variables, **(options.chat_template_kwargs or {})},
        reranker.instruction,
        reranker.adds_generation_prompt,
    )
    max_length = setup.max_length(limit, default=reranker.max_length)
    return ChatEncoder(
        template, max_length, options.overflow == "truncate", drops_reasoning=options.reasoning == "drop"
    )


def _text_encoder(setup: Setup, limit: int) -> ChatEncoder | PairEncoder:
    """Returns the tokenising code: by chat template, or as a [SEP] text pair for a BERT-style model that has no
    template.

    A BERT-style model's maximum length defaults to its tokenizer's, which is the length that it was trained on. A
    decoder's comes from its config, since a trainer often leaves its own, shorter limit in the tokenizer.
    """
    options = setup.options
    checkpoint = setup.checkpoint
    tokenizer = setup.checkpoint.tokenizer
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

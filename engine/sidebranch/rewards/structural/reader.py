"""Builds the input of a structural reward's scoring model: the chat, followed by the generated analyses of it.

Each analysis comes from one "side branch", such as a fact check. Scoring and training both use this module.
"""

import math
from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path

from sidebranch.checkpoints.head_layouts import is_language_model
from sidebranch.checkpoints.tensors import LM_HEAD
from sidebranch.config.recipe import Recipe
from sidebranch.data.files import files_of
from sidebranch.errors import InputError
from sidebranch.models.hosted.architecture import HostedArchitecture
from sidebranch.models.hosted.recurrent import RECURRENT_LAYER_TYPES
from sidebranch.planning.request import Generation, Ints, common_prefix
from sidebranch.rewards.judging.choices import reasoning_closer
from sidebranch.rewards.sampling import read_sampling_params, turn_length, with_reserved_tokens
from sidebranch.rewards.setup import Setup
from sidebranch.rewards.structural.branches import read_branches, read_layout
from sidebranch.rewards.structural.writer import BranchWriter
from sidebranch.rows import Rows, each
from sidebranch.runtime.paths import DecoderCheckpoint
from sidebranch.text.chats import Chat, Exchange
from sidebranch.text.encoding import Encoded
from sidebranch.text.tokenizing import TokenCache

_NOTES = "Notes on the last response:\n\n"


class BranchReader:
    """Tokenises a chat followed by the analyses (such as a fact check) that a structural reward generated for it.

    If an LLM judge scores the chat, there is one sequence for each of `questions`, which comes after the analyses.
    """

    def __init__(self, recipe: Recipe, setup: Setup, questions: Sequence[str] = (), reply_length: int = 0) -> None:
        self._questions, self._reply_length = questions, reply_length
        branches = read_branches(recipe)
        sampling_params = read_sampling_params(recipe, setup, max_new_tokens=128)
        self.names = [branch.name for branch in branches]
        self.layout = read_layout(recipe)
        generator = _open_generator(recipe, setup)
        encoder = setup.chat_encoder(setup.model)
        generator_encoder = encoder if generator is setup.model else setup.other_chat_encoder(generator)
        self._shares_tokenizer = generator_encoder is encoder
        setup.sources += [branch.adapter for branch in branches if branch.adapter]
        self.writer = BranchWriter(recipe, branches, sampling_params, generator, generator_encoder)
        if (knowledge := recipe.settings.get("knowledge")) and knowledge.is_dir():
            setup.sources += map(Path, files_of(str(knowledge)))  # Of a folder, only a model's files count otherwise.

        # Estimate how many more tokens the reward model's tokenizer needs for a generated text than the generator's
        # did.
        prose = " ".join(branch.instruction for branch in branches)
        read, written = (len(each.template.pieces.token_starts(prose)) for each in (encoder, generator_encoder))
        texts = len(branches) * math.ceil(sampling_params.max_new_tokens * max(read / written, 1))
        turns = self._turns(dict.fromkeys(self.names, "a"))
        layout = max(turn_length(encoder.template, turn, is_prompt=bool(questions)) for turn in turns)
        if questions:
            layout += len(encoder.template.pieces.token_starts(reasoning_closer(encoder.template)))
        self.encoder = with_reserved_tokens(encoder, layout + texts + reply_length, recipe, setup.model)

    def fit(self, exchanges: Sequence[Exchange], known: TokenCache | None = None, *, fails_fast: bool) -> Rows[Encoded]:
        """Tokenises each chat for the reward model, truncated if allowed to fit both that model and the generator.

        `known` is a text-to-token-ids cache, so that each prompt is tokenised once.
        """

        def merge(first: Encoded, last: Encoded) -> Encoded:
            return replace(last, is_cut=first.is_cut or last.is_cut, notices=first.notices + last.notices)

        fitted = self.writer.encoder.encode_rows(
            exchanges, known if self._shares_tokenizer else None, fails_fast=fails_fast
        )
        encoded = self.encoder.encode_rows(each(attrgetter("exchange"), fitted), known, fails_fast=fails_fast)
        return each(merge, fitted, encoded)

    def generations(self, exchanges: Rows[Exchange], model: int) -> Rows[list[Generation]]:
        """Returns, for each chat, one generation request per side branch (an analysis, such as a fact check).

        For a model with recurrent layers, a request also lists the positions at which later sequences will branch off,
        since the recurrent state must be saved there.
        """
        groups = self.writer.requests(exchanges, model)
        if self.writer.model.checkpoint.text_config.model_type not in RECURRENT_LAYER_TYPES:
            return groups

        def with_forks(group: list[Generation], chat: Encoded) -> list[Generation]:
            forks = [chat.prompt_length]
            if self._shares_tokenizer:
                [scored, *_], _ = self.read(chat.exchange, ["a"] * len(self.names), [()])
                forks.append(max(common_prefix(scored, branch.tokens) for branch in group))
            return [replace(branch, later_forks=forks) for branch in group]

        return each(with_forks, groups, self.writer.encoder.encode_rows(exchanges))

    def read(
        self,
        exchange: Exchange,
        texts: Sequence[str],
        left_out: Sequence[Collection[str]],
        known: TokenCache | None = None,
    ) -> tuple[list[Ints], bool]:
        """Tokenises the chat followed by `texts`, the analyses that its side branches generated.

        Each entry of `left_out` names the branches to omit from one variant. There is a sequence for each variant and
        each of a judge's questions. Also returns whether an analysis had to be truncated.
        """
        given = texts
        pieces = ChainMap({}, known or {})
        is_open = bool(self._questions)
        while True:
            sequences = self.encoder.template.encode(self._render(exchange, texts, left_out), is_open, pieces)
            if (excess := max(map(len, sequences)) + self._reply_length - self.encoder.max_length) <= 0:
                return sequences, texts is not given
            texts = self._shorten(texts, excess)

    def _render(self, exchange: Exchange, texts: Sequence[str], left_out: Sequence[Collection[str]]) -> list[str]:
        template = self.encoder.template.with_variables(exchange.variables)
        named = dict(zip(self.names, texts, strict=True))
        subsets = [{name: text for name, text in named.items() if name not in absent} for absent in left_out]
        chat: Chat = [*exchange.prompt, *exchange.response]
        closing = reasoning_closer(template) if self._questions else ""
        return [
            template.render(template.with_user_turn(chat, turn) if turn else chat, bool(self._questions)) + closing
            for kept in subsets
            for turn in self._turns(kept)
        ]

    def _turns(self, texts: Mapping[str, str]) -> list[str]:
        joined = self.layout.join(texts)
        notes = f"{_NOTES}{joined}\n\n" if texts else ""
        return [notes + question for question in self._questions] or [joined]

    def _shorten(self, texts: Sequence[str], excess: int) -> list[str]:
        """Truncates the longest generated text, to remove up to `excess` tokens.

        Generated text can exceed its budget when it is decoded and tokenised again, as invalid bytes do.
        """
        starts = [self.encoder.template.pieces.token_starts(text) for text in texts]
        if not (self.encoder.truncate and any(starts)):
            raise InputError(
                f"its branch texts took unusually many of the reward model's tokens, {excess} more than fit a "
                f'max_length of {self.encoder.max_length}; lower max_new_tokens, or use overflow="truncate"'
            )
        longest = max(starts, key=len)
        end = longest[max(len(longest) - excess, len(longest) // 2)]
        return [text[:end] if offsets is longest else text for text, offsets in zip(texts, starts, strict=True)]


def _open_generator(recipe: Recipe, setup: Setup) -> DecoderCheckpoint:
    name, revision = recipe.settings.get("generator"), recipe.settings.get("generator_revision")
    if name is None and revision:
        raise recipe.error("generator_revision needs a generator")
    if name is None and not _is_language_model(setup):
        raise recipe.error("needs a generator, a language model to write the branches, since its model is not one")
    return setup.model if name in (None, recipe.model) and not revision else setup.other_model(str(name), revision)


def _is_language_model(setup: Setup) -> bool:
    """Whether the model can generate text: it has an LM head, or may have a tied one or one that transformers adds."""
    config = setup.checkpoint.config
    may_have_head = isinstance(setup.model.architecture, HostedArchitecture) or config.tie_word_embeddings
    return LM_HEAD in setup.checkpoint.shapes or (bool(may_have_head) and is_language_model(setup.checkpoint))

"""Tokenises input for a BERT-style model with no chat template, as in [CLS] prompt [SEP] response [SEP]."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from sidebranch.errors import Fault, InputError, RowError
from sidebranch.planning.request import Ints
from sidebranch.rows import Rows, each, joined, together
from sidebranch.text.chats import Chat, Exchange, TextForm, well_formed
from sidebranch.text.encoding import ChatEncoder, Encoded, as_scored
from sidebranch.text.guard import DroppedTextCheck
from sidebranch.text.rollout_cuts import fit_rollout, is_one_text
from sidebranch.text.template import Template
from sidebranch.text.tokenizing import CHARACTERS_PER_TOKEN, SpecialTokenFrame, plain_tokenizer
from sidebranch.text.tool_text import plain_turns
from sidebranch.text.truncation import REMEDY, fit_pair, prompt_room

_BATCH = 256
_BATCH_CHARACTERS = 1 << 19


class PairEncoder:
    def __init__(
        self, tokenizer: Any, token_types: int, max_length: int, truncate: bool, drops_reasoning: bool
    ) -> None:
        self.max_length = max_length
        self._truncate = truncate
        self._drops_reasoning = drops_reasoning
        self._whole_tokenizer = tokenizer
        self._tokenizer = plain_tokenizer(tokenizer.backend_tokenizer)
        # Tokenise special tokens in the input as plain text, so that a response cannot forge a [SEP].
        self._tokenizer.encode_special_tokens = True
        has_types = "token_type_ids" in tokenizer.model_input_names and token_types > 1
        self._frame = SpecialTokenFrame(self._tokenizer, texts=2, has_types=has_types)
        # Whether the tokenizer puts a special token between prompt and response.
        self.separates = self._frame.separates
        if max_length <= self._frame.length + 1:
            raise InputError(f"a max_length of {max_length} leaves no room for a prompt and a response")

    def reading(self, form: TextForm) -> "PairEncoder | ChatEncoder":
        """Returns the encoder for input in `form`: chat messages, or text that a chat template already rendered."""
        return self if form is TextForm.CHAT else self._for_templated.reading(form)

    def encode_rows(self, exchanges: Rows[Exchange], *, fails_fast: bool = False) -> list[Encoded | RowError]:
        given = as_scored(exchanges, self._drops_reasoning)
        return together(lambda usable: joined(self._encode_batches(usable), len(usable), fails_fast), given)

    def _encode_batches(self, exchanges: Sequence[Exchange]) -> Iterator[Rows[Encoded]]:
        characters = self.max_length * CHARACTERS_PER_TOKEN
        guard = DroppedTextCheck(_joined, "a pair of texts")
        prompts = {_prompt_key(exchange): exchange for exchange in exchanges}
        texts = {key: _joined(first.prompt, first.variables.get("tools")) for key, first in prompts.items()}
        prompt_ids: dict[tuple[int, int], Ints] = {}

        def encode(exchange: Exchange, response: str, ids: Ints) -> Encoded:
            key = _prompt_key(exchange)
            keys, is_cut = self._fit(prompt_ids[key], ids)
            is_cut |= max(len(texts[key]), len(response)) > characters
            if is_cut and not self._truncate:
                is_prompt = len(texts[key]) > characters or len(prompt_ids[key]) + self._frame.length > self.max_length
                cause = f"with its prompt it is longer than max_length, {self.max_length}; {REMEDY}"
                raise RowError(cause, Fault.DATA if is_prompt else Fault.RESPONSE)
            if is_cut and not is_one_text(exchange.response):
                keys = self._fit_rollout(prompt_ids[key], exchange.response)
            return Encoded(exchange, keys, is_cut, notices=guard.check_response([], exchange.response, response))

        done = 0
        while batch := exchanges[done : done + _BATCH]:
            responses = []
            size = 0
            for exchange in batch:
                responses.append(_joined(exchange.response))
                size += len(responses[-1]) + min(len(texts[_prompt_key(exchange)]), 1024)
                if size > _BATCH_CHARACTERS:
                    break
            batch = batch[: len(responses)]
            new = set(map(_prompt_key, batch)) - prompt_ids.keys()
            prompt_ids |= zip(new, self._tokenise(texts[key][-characters:] for key in new), strict=True)
            yield each(encode, batch, responses, self._tokenise(response[:characters] for response in responses))
            done += len(batch)

    @cached_property
    def _for_templated(self) -> ChatEncoder:
        template = Template(self._whole_tokenizer, templated=True)
        return ChatEncoder(
            template, self.max_length, self._truncate, needs_split=False, drops_reasoning=self._drops_reasoning
        )

    def _tokenise(self, texts: Iterable[str]) -> list[Ints]:
        encodings = self._tokenizer.encode_batch_fast(list(map(well_formed, texts)), add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def _fit(self, prompt: Ints, response: Ints) -> tuple[Ints, bool]:
        """Joins the prompt's and response's ids with [CLS] and [SEP]. Also returns whether either was truncated."""
        room = self.max_length - self._frame.length
        return self._frame.around(*fit_pair(prompt, response, room)), len(prompt) + len(response) > room

    def _fit_rollout(self, prompt: Ints, response: Chat) -> Ints:
        def tokens(chat: Chat) -> Ints:
            return self._tokenise([_joined(chat)])[0]

        room = self.max_length - self._frame.length
        fitted = fit_rollout(response, lambda chat: len(tokens(chat)), room - min(len(prompt), prompt_room(room)))
        return self._fit(prompt, tokens(fitted))[0]


def _prompt_key(exchange: Exchange) -> tuple[int, int]:
    return id(exchange.prompt), id(exchange.variables.get("tools"))


def _joined(chat: Chat, tools: object = None) -> str:
    return "\n\n".join(turn["content"] for turn in plain_turns(chat, tools))

"""Turns (prompt, response) pairs into token ids that fit the model.

Each distinct prompt is rendered, truncated and tokenised only once.
"""

from collections import ChainMap, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from sidebranch.errors import Fault, InputError, RowError
from sidebranch.planning.request import Ints, common_prefix
from sidebranch.rows import Rows, all_good, as_row_error, each, first_error, good, joined, together
from sidebranch.text.chats import Chat, Exchange, TextForm, count_characters, joined_text, longest_rows, map_turns
from sidebranch.text.guard import DroppedTextCheck
from sidebranch.text.markers import END_TOKENS
from sidebranch.text.response_tokens import EnvironmentTokenFinder, ResponseStartFinder
from sidebranch.text.rollout import drop_end_tokens, drop_reasoning, opens_reasoning
from sidebranch.text.template import Template
from sidebranch.text.templated import ReplyFinder, TemplatedCutter
from sidebranch.text.tokenizing import CHARACTERS_PER_TOKEN, LIKELY_CHARACTERS_PER_TOKEN, TokenCache
from sidebranch.text.truncation import REMEDY, TOO_MANY_CHARACTERS, fit_prompt, fit_response, prompt_room

# The most responses, and the most characters, that are tokenised in one batch. These limits bound the text held in
# memory, and the work done before the first error is reported.
_BATCH = 256
_BATCH_CHARACTERS = 1 << 19
# When sizing a batch, a text that was seen before (such as a shared prompt) counts as its length divided by this. Such
# a text is rendered again, but its token ids are cached.
_REPEAT_DISCOUNT = 8
# Dummy responses for finding whether an error lies in the prompt: it does if the prompt fails with both of these. There
# are two because some chat templates reject an empty response.
TRIAL_RESPONSES = [[{"role": "assistant", "content": text}] for text in ("", "a")]


@dataclass(frozen=True, slots=True, eq=False)
class Encoded:
    """The token ids of one (prompt, response) pair, and the index at which the response starts."""

    exchange: Exchange  # The prompt and response that `ids` encodes, after any truncation or removal of reasoning.
    ids: Ints  # [tokens]; the prompt and the response together
    is_cut: bool = False
    # The index of the response's first token. It is exact only if the encoder's `needs_split` is set.
    prompt_length: int = 0
    notices: tuple[str, ...] = ()  # Warnings for the user, such as that the chat template dropped reasoning.
    # [tokens]; true for the tokens of tool and user messages within a multi-turn response, which the policy did not
    # write. Computed only if the encoder's `finds_authors` is set.
    is_environment: NDArray[np.bool_] | None = None


@dataclass(frozen=True, slots=True, eq=False)
class _Prompt:
    chat: Chat
    escaped: Chat
    text: str
    ids: Ints | None  # None if `text` is so far over the length limit that it was not tokenised.


def find_notices(encoded: Sequence[Encoded]) -> list[str]:
    return list(dict.fromkeys(notice for sequence in encoded for notice in sequence.notices))


def as_scored(
    exchanges: Rows[Exchange], drops_reasoning: bool, end_tokens: tuple[str, ...] = END_TOKENS
) -> list[Exchange | RowError]:
    """Strips end-of-turn tokens such as <|im_end|> from each response and, if `drops_reasoning`, its reasoning too."""

    def clean(exchange: Exchange) -> Chat:
        response = drop_end_tokens(exchange.response, end_tokens)
        return drop_reasoning(response, opens_reasoning(exchange.prompt)) if drops_reasoning else response

    def with_response(exchange: Exchange, response: Chat) -> Exchange:
        return exchange if response == exchange.response else replace(exchange, response=response)

    return each(with_response, exchanges, map_turns(clean, exchanges))


@dataclass(frozen=True)
class ChatEncoder:
    """Turns (prompt, response) pairs into one model's token ids: applies its chat template, tokenises and truncates."""

    template: Template
    max_length: int
    truncate: bool
    # Tokens of `max_length` kept free for text added after the response, such as a generated critique.
    reserved: int = 0
    # Whether the index of the response's first token must be exact, as for DPO's log-probabilities. Otherwise that
    # index is only a hint for the prefix cache.
    needs_split: bool = True
    drops_reasoning: bool = False
    reads_rollouts: bool = False
    finds_authors: bool = False

    def reading(self, form: TextForm) -> "ChatEncoder":
        """Returns the encoder for input in `form`: chat messages, or text that a chat template already rendered."""
        if form is TextForm.CHAT:
            return self
        return replace(self, template=self._for_templated, reads_rollouts=form is TextForm.ROLLOUT)

    def encode(self, exchanges: Rows[Exchange], known: TokenCache | None = None) -> list[Encoded]:
        return all_good(self.encode_rows(exchanges, known, fails_fast=True))

    def encode_rows(
        self, exchanges: Rows[Exchange], known: TokenCache | None = None, *, fails_fast: bool = False
    ) -> list[Encoded | RowError]:
        """Tokenises each (prompt, response) pair. `known` is a text-to-token-ids cache, which gains the prompts."""
        known = {} if known is None else known
        given = list(exchanges)
        if self.template.is_templated:
            return self._encode_templated(given, known, fails_fast)
        return self._encode_chats(self.as_scored(given), known, fails_fast)

    def as_scored(self, exchanges: Rows[Exchange]) -> list[Exchange | RowError]:
        return as_scored(exchanges, self.drops_reasoning, self.template.end_tokens)

    def _encode_templated(self, given: Rows[Exchange], known: TokenCache, fails_fast: bool) -> list[Encoded | RowError]:
        finder = ReplyFinder(self.template, self.reads_rollouts, self.drops_reasoning, self.needs_split)
        found = each(finder.read, given)
        exchanges = each(lambda pair: pair[0], found)
        # When truncating, do not stop at the first error: a text that is too long here may fit once it is truncated.
        encoded = self._encode_chats(exchanges, known, fails_fast and not self.truncate)
        if self.truncate:
            encoded = self._cut_templated(given, exchanges, encoded, known)
        for index, (exchange, pair, row) in enumerate(zip(given, found, encoded, strict=True)):
            if isinstance(exchange, RowError) or isinstance(pair, RowError):
                continue
            if not isinstance(row, RowError):
                encoded[index] = _with_notices(row, pair[1])
            elif _may_hold_response(pair[0].prompt, exchange):
                encoded[index] = RowError(row.cause)
        return encoded

    def _cut_templated(
        self, given: Rows[Exchange], exchanges: Rows[Exchange], whole: Rows[Encoded], known: TokenCache
    ) -> list[Encoded | RowError]:
        """Truncates the already templated texts that are too long, and tokenises them again.

        `whole` holds the token ids of each (prompt, response) pair before truncation.
        """
        limit = self.max_length - self.reserved
        cutter = TemplatedCutter(self.template, limit, known)
        # A prompt that was passed separately from its response is truncated to `prompt_room`, so any text longer than
        # that is a candidate. A prompt and response passed as one string are truncated only if they exceed the limit.
        is_long = each(
            lambda exchange, row: _has_response(exchange) and len(row.ids) > prompt_room(limit), given, whole
        )
        long = [at for at, found in enumerate(is_long) if isinstance(found, RowError) or found]
        cut = zip(long, each(cutter.cut, [exchanges[at] for at in long]), strict=True)
        changed = {at: exchange for at, exchange in cut if exchange is not exchanges[at]}
        again = each(partial(replace, is_cut=True), self._encode_chats(list(changed.values()), known))
        encoded = dict(zip(changed, again, strict=True))
        return [encoded.get(at, row) for at, row in enumerate(whole)]

    def _encode_chats(
        self, exchanges: Rows[Exchange], known: TokenCache, fails_fast: bool = False
    ) -> list[Encoded | RowError]:
        encoded: dict[int, Encoded | RowError] = {}
        groups: dict[int, dict[int, Exchange]] = defaultdict(dict)
        for index, exchange in enumerate(exchanges):
            if isinstance(exchange, RowError):
                encoded[index] = exchange
            else:
                groups[id(exchange.variables) if exchange.variables else 0][index] = exchange
        for group in groups.values():
            members = list(group.values())
            template = self.template.with_variables(members[0].variables)
            encoded |= zip(group, _Encoding(self, template, known).encode(members, fails_fast), strict=True)
        return [encoded[index] for index in range(len(exchanges))]

    @cached_property
    def guard(self) -> DroppedTextCheck:
        """Checks that the chat template drops no text of a message.

        The object is cached because it remembers once a plain response has passed, and then skips the extra rendering
        that its check needs.
        """
        return _make_guard(self.template)

    @cached_property
    def _for_templated(self) -> Template:
        return self.template.for_templated_text()


class _Encoding:
    """Tokenises a batch of (prompt, response) pairs that all use the same chat template variables."""

    def __init__(self, encoder: ChatEncoder, template: Template, known: TokenCache) -> None:
        self._encoder = encoder
        self._template = template
        self._known = known
        self._limit = encoder.max_length - encoder.reserved
        self._truncate = encoder.truncate and not template.is_templated
        self._guard = encoder.guard if template is encoder.template else _make_guard(template)
        self._prompts: dict[int, _Prompt | RowError] = {}  # keyed by the `id()` of the prompt's message list
        self._notices: dict[_Prompt, tuple[str, ...]] = {}  # The warnings that `_check_prompt` found for each prompt.
        self._start_finders: dict[_Prompt, ResponseStartFinder] = {}
        self._authors = EnvironmentTokenFinder(template) if encoder.finds_authors else None
        self._prompt_errors: dict[_Prompt, RowError | None] = {}

    def encode(self, exchanges: Sequence[Exchange], fails_fast: bool) -> list[Encoded | RowError]:
        # A prompt is rendered on its own so that its responses can share the work. If no two responses share a prompt,
        # that would only double the chat template's work.
        is_unshared = len({id(exchange.prompt) for exchange in exchanges}) == len(exchanges)
        skips_prompts = is_unshared and not (self._encoder.needs_split or self._truncate)
        encode = self._encode_whole if skips_prompts and self._template.marker_tokens else self._encode_apart
        batches = (encode(exchanges[batch.start : batch.stop]) for batch in self._batches(exchanges))
        return joined(batches, len(exchanges), fails_fast)

    def _batches(self, exchanges: Sequence[Exchange]) -> Iterator[range]:
        sizes: dict[int, int] = {}
        first = 0
        characters = 0
        most = self._limit * LIKELY_CHARACTERS_PER_TOKEN
        before: Chat = ()
        length = 0
        for end, exchange in enumerate(exchanges, 1):
            if (size := sizes.get(id(exchange.prompt))) is None:
                size = count_characters(exchange.prompt)
                sizes[id(exchange.prompt)] = min(size, most) // _REPEAT_DISCOUNT
            # Under `score_turns`, consecutive responses are growing prefixes of one rollout. Messages repeated from the
            # previous response are cheaper, so they are counted separately.
            response = exchange.response
            repeated, turns = (length, len(before)) if before and before[0] is response[0] else (0, 0)
            length = repeated + count_characters(response[turns:])
            before = response
            characters += size + length - repeated + repeated // _REPEAT_DISCOUNT
            if characters >= _BATCH_CHARACTERS or end - first == _BATCH or end == len(exchanges):
                yield range(first, end)
                first = end
                characters = 0

    def _encode_whole(self, exchanges: Sequence[Exchange]) -> list[Encoded | RowError]:
        """Renders and tokenises each prompt together with its response, without also rendering the prompt alone.

        A pair that fails is retried by `_encode_apart`, which finds whether the prompt or the response is at fault.
        """

        def check(exchange: Exchange, chat: tuple[Chat, Chat], text: str, ids: Ints | None) -> Encoded:
            if ids is None or len(ids) > self._limit:
                raise self._too_long(ids, is_prompt_alone=False)
            notices = self._guard.check_response(*chat, text) + self._guard.check_prompt(*chat, text)
            return Encoded(exchange, ids, False, self._template.guess_prompt_length(ids), notices=notices)

        escape = self._template.escape
        chats = [(escape(exchange.prompt), escape(exchange.response)) for exchange in exchanges]
        texts = self._template.render_rows([[*prompt, *response] for prompt, response in chats])
        rows = each(check, exchanges, chats, texts, self._tokenise(texts, False, {}))
        failed = [exchange for exchange, row in zip(exchanges, rows, strict=True) if isinstance(row, RowError)]
        again = iter(self._encode_apart(failed) if failed else ())
        return [next(again) if isinstance(row, RowError) else row for row in rows]

    def _encode_apart(self, exchanges: Sequence[Exchange]) -> list[Encoded | RowError]:
        new = {id(exchange.prompt): exchange.prompt for exchange in exchanges}
        new = {key: chat for key, chat in new.items() if key not in self._prompts}
        for key, row in zip(new, self._encode_prompts(list(new.values())), strict=True):
            self._prompts[key] = _as_data_error(row) if isinstance(row, RowError) else row
        prompts = [self._prompts[id(exchange.prompt)] for exchange in exchanges]
        return [
            (self._prompt_error(prompt) or row) if isinstance(row, RowError) and isinstance(prompt, _Prompt) else row
            for prompt, row in zip(prompts, self._encode_responses(prompts, exchanges), strict=True)
        ]

    def _encode_responses(self, prompts: Rows[_Prompt], exchanges: Sequence[Exchange]) -> list[Encoded | RowError]:
        known = ChainMap({}, self._known)
        responses = map_turns(lambda exchange: self._template.escape(exchange.response), exchanges)
        chats = each(lambda prompt, response: [*prompt.escaped, *response], prompts, responses)
        texts = together(self._template.render_rows, chats)
        sequences = self._tokenise(texts, False, known)
        columns = prompts, exchanges, responses, texts, sequences
        if isinstance(longest := longest_rows(exchanges), range):
            return each(partial(self._fit, known), *columns)
        rows: dict[int, Encoded | RowError] = {}
        for index in sorted(range(len(exchanges)), key=lambda index: longest[index] != index):
            is_checked = isinstance(whole := rows.get(longest[index]), Encoded) and not whole.is_cut
            [rows[index]] = each(partial(self._fit, known, is_checked=is_checked), *([one[index]] for one in columns))
        return [rows[index] for index in range(len(exchanges))]

    def _encode_prompts(self, given: list[Chat]) -> list[_Prompt | RowError]:
        """Renders, truncates and tokenises prompts on their own, so all responses get the same truncation."""
        template = self._template
        known = self._known
        limit = prompt_room(self._limit)
        cut = partial(fit_prompt, template, limit=self._limit, known=known)

        def encode(chats: Rows[Chat]) -> list[_Prompt | RowError]:
            escaped = each(template.escape, chats)
            texts = together(partial(template.render_rows, is_prompt=True), escaped)
            if not (self._encoder.needs_split or self._truncate):
                # Here the prompt's own tokens are only a hint for the prefix cache, so ignore a failure to render it.
                texts = ["" if isinstance(text, RowError) else text for text in texts]
            return each(_Prompt, chats, escaped, texts, self._tokenise(texts, True, known))

        def fit(prompt: _Prompt) -> _Prompt | RowError:
            if self._truncate:
                return prompt if _fits(prompt.ids, limit) else encode([cut(prompt.chat)])[0]
            # A prompt over the limit may still fit, since some chat templates drop part of it once a response follows.
            return prompt if _fits(prompt.ids, self._limit) else self._prompt_error(prompt) or prompt

        if not self._truncate:
            return each(fit, encode(given))
        most = limit * LIKELY_CHARACTERS_PER_TOKEN  # A prompt of more characters is truncated before it is tokenised.
        return each(fit, encode(each(lambda chat: cut(chat) if count_characters(chat) > most else chat, given)))

    def _prompt_error(self, prompt: _Prompt) -> RowError | None:
        """Returns an error if the prompt fails even with short dummy responses, which shows that it is at fault."""
        if prompt not in self._prompt_errors:
            # Encode one dummy response at a time, since each rendering copies the prompt, which may be enormous.
            rows = [self._encode_responses([prompt], [Exchange(prompt.chat, trial)])[0] for trial in TRIAL_RESPONSES]
            error = None if good(rows) else first_error(rows)
            if error and not _fits(prompt.ids, self._limit):
                error = as_row_error(self._too_long(prompt.ids, is_prompt_alone=True))
            self._prompt_errors[prompt] = error and _as_data_error(error)
        return self._prompt_errors[prompt]

    def _fit(
        self,
        known: TokenCache,
        prompt: _Prompt,
        given: Exchange,
        escaped: Chat,
        text: str,
        ids: Ints | None,
        is_checked: bool = False,
    ) -> Encoded:
        """Truncates one response if needed, checks that the chat template kept all its text, and finds its first token.

        `escaped` is the untruncated response, with its special tokens escaped. `text` and `ids` are the rendered and
        tokenised prompt and response together. `is_checked` means that a longer response that starts with this one has
        passed the check, so only the last message needs checking.
        """
        response = given.response
        if self._truncate and not _fits(ids, self._limit):
            response = fit_response(self._template, prompt.chat, response, self._limit, known)
            text = self._template.render_one_escaped([*prompt.escaped, *(escaped := self._template.escape(response))])
            [ids] = all_good(self._tokenise([text], False, known))
        if prompt.ids is None or ids is None or len(ids) > self._limit:
            raise self._too_long(ids, is_prompt_alone=False)
        if not len(ids):
            raise InputError("neither it nor its prompt has any tokens")
        turns = escaped[-1:] if is_checked and escaped[-1]["role"] == "assistant" else escaped
        notices = self._guard.check_response(prompt.escaped, turns, text) + self._check_prompt(prompt, turns, text)
        is_cut = prompt.chat is not given.prompt or response is not given.response
        exchange = Exchange(prompt.chat, response, given.variables) if is_cut else given
        if not self._encoder.needs_split:
            return Encoded(exchange, ids, is_cut, common_prefix(prompt.ids, ids), notices=notices)
        if prompt not in self._start_finders:
            self._start_finders[prompt] = ResponseStartFinder(self._template, prompt.escaped, prompt.text, prompt.ids)
        start = self._start_finders[prompt].find_start(escaped, text, ids, known)
        is_environment = self._authors.find_environment(prompt.escaped, escaped, text, ids) if self._authors else None
        return Encoded(exchange, ids, is_cut, start, notices, is_environment)

    def _check_prompt(self, prompt: _Prompt, response: Chat, text: str) -> tuple[str, ...]:
        """Raises if the chat template drops text of the prompt. The outcome is cached for single-message responses."""
        if len(response) > 1:
            return self._guard.check_prompt(prompt.escaped, response, text)
        if prompt not in self._notices:
            self._notices[prompt] = self._guard.check_prompt(prompt.escaped, response, text)
        return self._notices[prompt]

    def _tokenise(self, texts: Rows[str], is_prompt: bool, known: TokenCache) -> list[Ints | RowError | None]:
        most = self._encoder.max_length * CHARACTERS_PER_TOKEN

        def encode(texts: list[str]) -> list[Ints | None]:
            sequences = iter(self._template.encode([text for text in texts if len(text) <= most], is_prompt, known))
            return [next(sequences) if len(text) <= most else None for text in texts]

        return together(encode, texts)

    def _too_long(self, ids: Ints | None, is_prompt_alone: bool) -> InputError:
        subject = "its prompt alone has" if is_prompt_alone else "with its prompt it has"
        reserved = self._encoder.reserved
        size = TOO_MANY_CHARACTERS if ids is None else f"{len(ids)} tokens"
        more = f", and instructions and generated text may add {reserved}" if reserved else ""
        return InputError(f"{subject} {size}{more}, but max_length is {self._encoder.max_length}; {REMEDY}")


def _as_data_error(error: InputError) -> RowError:
    return RowError(str(error), Fault.DATA)


def _with_notices(row: Encoded, notices: tuple[str, ...]) -> Encoded:
    return replace(row, notices=(*notices, *row.notices)) if notices else row


def _has_response(given: Exchange) -> bool:
    """Whether the caller passed the response separately from its prompt.

    Already templated text may instead be passed as one string, which arrives here as a prompt with an empty response.
    """
    return bool(joined_text(given.response))


def _may_hold_response(prompt: Chat, given: Exchange) -> bool:
    """Whether `prompt`, as split from already templated text, may contain text that the policy wrote.

    That is so if the caller passed the prompt and response as one string, or if `prompt` is longer than the prompt that
    the caller passed in `given`.
    """
    return not _has_response(given) or count_characters(prompt) > count_characters(given.prompt)


def _make_guard(template: Template) -> DroppedTextCheck:
    is_rendered = template.has_chat_template and not template.is_templated
    return DroppedTextCheck(template.render_one_escaped, "the chat template" if is_rendered else "joining turns")


def _fits(ids: Ints | None, limit: int) -> bool:
    return ids is not None and len(ids) <= limit

"""Turns exchanges into token ids that fit the model. A prompt is escaped, rendered, cut and tokenised once."""

from collections import ChainMap, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from sidebranch.errors import InputError, ResponseError, blaming, renumbering
from sidebranch.planning.request import Ints, common_prefix
from sidebranch.text.chats import Chat, Exchange, TextForm, count_characters
from sidebranch.text.guard import Guard
from sidebranch.text.reasoning import drop_reasoning, opens_reasoning
from sidebranch.text.template import Template
from sidebranch.text.templated import ReplyFinder
from sidebranch.text.tokenizing import Pieces
from sidebranch.text.truncation import (
    CHARACTERS_PER_TOKEN,
    LIKELY_CHARACTERS_PER_TOKEN,
    REMEDY,
    Truncation,
    fit_prompt,
    fit_response,
)

# This much is tokenised together. It bounds the text that is held at once, and the work before a first error.
_BATCH, _BATCH_CHARACTERS = 256, 1 << 19
_REPEAT_DISCOUNT = 8  # A repeated prompt is rendered again but not tokenised, which is this much cheaper.
TOOLS_IGNORED = "the model has no chat template that writes tools, so the column 'tools' is left out"


@dataclass(frozen=True, slots=True, eq=False)
class Encoded:
    exchange: Exchange  # This is what the model reads: it may be cut, or lack its reasoning.
    ids: Ints  # of the whole chat
    is_cut: bool = False
    prompt_length: int = 0  # This is the common prefix with the prompt alone, rendered for generation.
    prompt_rest: int = 0  # The prompt has this many more tokens when it stands alone.
    notices: tuple[str, ...] = ()  # These are warnings about its rendering. One may speak for its whole call.


@dataclass(frozen=True, slots=True, eq=False)
class _Prompt:
    chat: Chat
    escaped: Chat
    ids: Ints | None  # None means that it is too large to be worth tokenising.
    leaves_room: bool = True  # It fits with an empty response.


def find_truncation(encoded: Sequence[Encoded], max_length: int) -> Truncation:
    return Truncation([index for index, sequence in enumerate(encoded) if sequence.is_cut], max_length)


def find_notices(encoded: Sequence[Encoded]) -> list[str]:
    return list(dict.fromkeys(notice for sequence in encoded for notice in sequence.notices))


def without_reasoning(exchange: Exchange) -> Exchange:
    return replace(exchange, response=drop_reasoning(exchange.response, opens_reasoning(exchange.prompt)))


@dataclass(frozen=True)
class ChatEncoder:
    template: Template
    max_length: int
    truncate: bool
    reserved: int = 0  # This much of max_length is kept for what a reward puts after the response.
    needs_split: bool = True  # Without it, `prompt_length` is only a hint to the cache.
    drops_reasoning: bool = False
    reads_rollouts: bool = False

    def reading(self, form: TextForm) -> "ChatEncoder":
        """Returns the encoder for a call whose texts have that form."""
        if form is TextForm.CHAT:
            return self
        return replace(self, template=self._for_templated, truncate=False, reads_rollouts=form is TextForm.ROLLOUT)

    def encode(self, exchanges: Sequence[Exchange], known: Pieces | None = None) -> list[Encoded]:
        """Encodes each exchange. `known` gains the prompts' pieces, for a caller that will add turns to the chats."""
        known, exchanges, notices = {} if known is None else known, list(exchanges), list[str]()
        if self.template.is_templated:
            finder = ReplyFinder(self.template, self.reads_rollouts, self.drops_reasoning, self.needs_split)
            exchanges, notices = finder.read(exchanges), list(finder.notices)
        elif self.drops_reasoning:  # The finder has done so already, and any block that is left is the template's.
            exchanges = list(map(without_reasoning, exchanges))
        groups = defaultdict(list)
        for index, exchange in enumerate(exchanges):
            groups[id(exchange.variables) if exchange.variables else 0].append(index)
        encoded: dict[int, Encoded] = {}
        for indices in groups.values():
            template = self.template.with_variables(exchanges[indices[0]].variables)
            notices += [TOOLS_IGNORED] * template.drops_tools
            with renumbering(indices):
                group = _Encoding(self, template, known).encode([exchanges[index] for index in indices])
            encoded |= zip(indices, group, strict=True)
        if notices:
            encoded[0] = replace(encoded[0], notices=(*notices, *encoded[0].notices))
        return [encoded[index] for index in range(len(exchanges))]

    @cached_property
    def guard(self) -> Guard:
        """It outlives a call, since it renders a plain response a second time only until one has passed."""
        return _make_guard(self.template)

    @cached_property
    def _for_templated(self) -> Template:
        return self.template.for_templated_text()


class _Encoding:
    """The work on one call's exchanges that have the same template variables."""

    def __init__(self, encoder: ChatEncoder, template: Template, known: Pieces) -> None:
        self._encoder, self._template, self._known = encoder, template, known
        self._limit, self._truncate = encoder.max_length - encoder.reserved, encoder.truncate
        self._guard = encoder.guard if template is encoder.template else _make_guard(template)
        self._prompts: dict[int, _Prompt] = {}  # by the id of the chat that was given
        self._checked: set[int] = set()  # The guard has seen the prompts with these ids.

    def encode(self, exchanges: Sequence[Exchange]) -> list[Encoded]:
        # Rendering a prompt alone would double the template's work where no two responses share it.
        is_unshared = len({id(exchange.prompt) for exchange in exchanges}) == len(exchanges)
        skips_prompts = is_unshared and not (self._encoder.needs_split or self._truncate)
        encoded = []
        for indices in self._batches(exchanges):
            batch = exchanges[indices.start : indices.stop]
            with renumbering(indices):
                whole = self._encode_whole(batch) if skips_prompts and self._template.marker_tokens else None
                encoded += whole or self._encode_apart(batch)
        return encoded

    def _batches(self, exchanges: Sequence[Exchange]) -> Iterator[range]:
        sizes: dict[int, int] = {}
        first, characters, most = 0, 0, self._limit * LIKELY_CHARACTERS_PER_TOKEN
        for end, exchange in enumerate(exchanges, 1):
            if (size := sizes.get(id(exchange.prompt))) is None:
                size = count_characters(exchange.prompt)
                sizes[id(exchange.prompt)] = min(size, most) // _REPEAT_DISCOUNT
            characters += size + count_characters(exchange.response)
            if characters >= _BATCH_CHARACTERS or end - first == _BATCH or end == len(exchanges):
                yield range(first, end)
                first, characters = end, 0

    def _encode_whole(self, exchanges: Sequence[Exchange]) -> list[Encoded] | None:
        """Returns None if any chat is at fault, since the message about it may need its prompt's length."""
        escape = self._template.escape
        chats = [(escape(exchange.prompt), escape(exchange.response)) for exchange in exchanges]
        texts = self._template.render_escaped([[*prompt, *response] for prompt, response in chats])
        encoded = []
        for exchange, chat, text, ids in zip(exchanges, chats, texts, self._tokenise(texts, False, {}), strict=True):
            if ids is None or len(ids) > self._limit:
                return None
            try:
                notices = self._guard.check_response(*chat, text) + self._guard.check_prompt(*chat, text)
            except InputError:
                return None
            encoded.append(Encoded(exchange, ids, False, self._template.guess_prompt_length(ids), 0, notices))
        return encoded

    def _encode_apart(self, exchanges: Sequence[Exchange]) -> list[Encoded]:
        new: dict[int, int] = {}
        for index, exchange in enumerate(exchanges):
            if id(exchange.prompt) not in self._prompts:
                new.setdefault(id(exchange.prompt), index)
        with renumbering(list(new.values())):
            prompts = self._encode_prompts([exchanges[index].prompt for index in new.values()])
        self._prompts |= zip(new, prompts, strict=True)
        return self._encode_responses([(self._prompts[id(exchange.prompt)], exchange) for exchange in exchanges])

    def _encode_prompts(self, chats: list[Chat]) -> list[_Prompt]:
        """A long prompt is cut whatever the response, so that all its candidates see the same one."""
        escape, limit, known = self._template.escape, self._limit * 3 // 4, self._known

        def cut(index: int) -> Chat:
            with suppress(InputError):
                return fit_prompt(self._template, chats[index], limit, known)
            with blaming(index):  # Tools' schemas are never cut, so they may need more of the room.
                return fit_prompt(self._template, chats[index], self._limit * 15 // 16, known)

        if self._truncate:  # A prompt that is likely too long is never tokenised whole.
            most = limit * LIKELY_CHARACTERS_PER_TOKEN
            chats = [cut(index) if count_characters(chat) > most else chat for index, chat in enumerate(chats)]
        escaped = list(map(escape, chats))
        prompts = list(map(_Prompt, chats, escaped, self._encode_escaped(escaped, True, known)))
        for index, prompt in enumerate(prompts):
            if self._truncate and not _fits(prompt.ids, limit):
                shorter = escape(chat := cut(index))
                prompts[index] = _Prompt(chat, shorter, self._encode_escaped([shorter], True, known)[0])
            elif not _fits(prompt.ids, self._limit):  # A template may write less of it once a response follows.
                with renumbering([index]):
                    [ids] = self._encode_escaped(
                        [[*prompt.escaped, {"role": "assistant", "content": ""}]], False, known
                    )
                prompts[index] = replace(prompt, leaves_room=_fits(ids, self._limit))
        return prompts

    def _encode_responses(self, batch: Sequence[tuple[_Prompt, Exchange]]) -> list[Encoded]:
        """A prompt that leaves no room is refused without being rendered again for each response."""
        wanted = [index for index, (prompt, _) in enumerate(batch) if prompt.leaves_room]
        known, responses = ChainMap({}, self._known), [self._template.escape(batch[at][1].response) for at in wanted]
        with renumbering(wanted):
            chats = [[*batch[at][0].escaped, *response] for at, response in zip(wanted, responses, strict=True)]
            texts = self._template.render_escaped(chats)
        rendered = dict(
            zip(wanted, zip(responses, texts, self._tokenise(texts, False, known), strict=True), strict=True)
        )
        encoded, faults = [], []
        for index, (prompt, exchange) in enumerate(batch):
            try:
                if not prompt.leaves_room:
                    raise self._too_long(prompt.ids, is_prompt_alone=True)
                encoded.append(self._fit(prompt, exchange, *rendered[index], known))
            except InputError as error:
                faults.append(ResponseError(index, error.cause if isinstance(error, ResponseError) else str(error)))
        if faults:
            raise ResponseError.of(faults)
        return encoded

    def _fit(
        self, prompt: _Prompt, given: Exchange, escaped: Chat, text: str, ids: Ints | None, known: Pieces
    ) -> Encoded:
        """`escaped`, `text` and `ids` are those of the response as it was given."""
        response = given.response
        if self._truncate and not _fits(ids, self._limit):
            response = fit_response(self._template, prompt.chat, response, self._limit, known)
            text = self._template.render_one_escaped([*prompt.escaped, *(escaped := self._template.escape(response))])
            [ids] = self._tokenise([text], False, known)
        if prompt.ids is None or ids is None or len(ids) > self._limit:
            raise self._too_long(ids, is_prompt_alone=False)
        if not len(ids):
            raise InputError("neither it nor its prompt has any tokens")
        notices = self._guard.check_response(prompt.escaped, escaped, text)
        if id(prompt) not in self._checked:
            self._checked.add(id(prompt))
            notices += self._guard.check_prompt(prompt.escaped, escaped, text)
        is_cut = prompt.chat is not given.prompt or response is not given.response
        exchange = Exchange(prompt.chat, response, given.variables) if is_cut else given
        shared = common_prefix(prompt.ids, ids)
        return Encoded(exchange, ids, is_cut, shared, len(prompt.ids) - shared, notices)

    def _encode_escaped(self, chats: Sequence[Chat], is_prompt: bool, known: Pieces) -> list[Ints | None]:
        return self._tokenise(self._template.render_escaped(chats, is_prompt), is_prompt, known)

    def _tokenise(self, texts: Sequence[str], is_prompt: bool, known: Pieces) -> list[Ints | None]:
        most = self._encoder.max_length * CHARACTERS_PER_TOKEN
        sequences = iter(self._template.encode([text for text in texts if len(text) <= most], is_prompt, known))
        return [next(sequences) if len(text) <= most else None for text in texts]

    def _too_long(self, ids: Ints | None, is_prompt_alone: bool) -> InputError:
        subject, reserved = (
            "its prompt alone has" if is_prompt_alone else "with its prompt it has",
            self._encoder.reserved,
        )
        size = f"over {CHARACTERS_PER_TOKEN} characters for each allowed token" if ids is None else f"{len(ids)} tokens"
        more = f", and instructions and generated text may add {reserved}" if reserved else ""
        remedy = "shorten it, since templated text is never truncated" if self._template.is_templated else REMEDY
        return InputError(f"{subject} {size}{more}, but max_length is {self._encoder.max_length}; {remedy}")


def _make_guard(template: Template) -> Guard:
    is_rendered = template.has_chat_template and not template.is_templated
    return Guard(template.render_one_escaped, "the chat template" if is_rendered else "joining turns")


def _fits(ids: Ints | None, limit: int) -> bool:
    return ids is not None and len(ids) <= limit

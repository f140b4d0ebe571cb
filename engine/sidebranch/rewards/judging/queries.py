"""Builds the token sequences that ask an LLM judge about responses, within the judge's `max_length`."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import groupby
from typing import Any

from cachetools import LRUCache

from sidebranch.errors import InputError
from sidebranch.planning.request import Ints, common_prefix
from sidebranch.rewards.call import Call
from sidebranch.rewards.judging.choices import Choices
from sidebranch.rewards.judging.layout import Layout
from sidebranch.rewards.judging.question import (
    AFTER_TURN,
    JudgedText,
    Question,
    joined_turns,
    transcript,
    written_turns,
)
from sidebranch.rows import Rows, all_good, each, reading_data
from sidebranch.text.chats import (
    Chat,
    Exchange,
    chat_key,
    count_characters,
    joined_text,
    map_turns,
    once_for_turns,
    well_formed,
)
from sidebranch.text.encoding import ChatEncoder
from sidebranch.text.markers import CLOSING
from sidebranch.text.rendering import SENTINEL
from sidebranch.text.rollout_cuts import fit_rollout, is_one_text
from sidebranch.text.tags import escape_tags
from sidebranch.text.template import Template
from sidebranch.text.tokenizing import (
    BOUNDARY_TOKENS,
    CHARACTERS_PER_TOKEN,
    LIKELY_CHARACTERS_PER_TOKEN,
    SharedStart,
    TokenCache,
)
from sidebranch.text.tool_text import as_json
from sidebranch.text.truncation import (
    REMEDY,
    TOO_MANY_CHARACTERS,
    drop_oldest,
    keep_tokens,
    prompt_room,
    shorten_response,
)

_LEAST_ROOM = 8
_KNOWN_PIECES = 1024  # How many texts between special tokens, such as a system prompt or a turn, keep their ids.
# The shortest prompt and response, as messages. They are not empty, since some chat templates reject that.
_NO_PROMPT, _NO_RESPONSE = ([{"role": role, "content": "."}] for role in ("user", "assistant"))
_OWN_TAGS = ("prompt_a", "prompt_b")
_OWN_PROMPTS = "Each response answers its own prompt.\n<prompt_a>\n{}\n</prompt_a>\n<prompt_b>\n{}\n</prompt_b>"


@dataclass(frozen=True)
class JudgedResponse:
    """One response and its prompt, written as plain text for inserting into the question to an LLM judge."""

    prompt: str
    response: str
    reference: str | None  # A reference response to compare with, if the dataset has a column for it.
    columns: Mapping[str, Any]
    template: Template
    # Whether this response is compared with responses to other prompts, so that the judge must see both prompts.
    has_own_prompt: bool = False
    is_cut: bool = False
    # The prompt and the response as messages, if the question has the entry "prompt" or "chat" for them.
    prompt_turns: Chat = ()
    response_turns: Chat = ()
    notices: tuple[str, ...] = ()  # Warnings for the user, such as that the chat template dropped reasoning.


@dataclass(frozen=True)
class Query:
    """One question to the LLM judge, about one response or a pair of responses."""

    row: JudgedResponse
    responses: Sequence[str]
    criterion: str
    prompt: str | None = None  # If set, the judge is shown this text instead of `row.prompt`.


@dataclass(frozen=True)
class EncodedQuery:
    ids: Ints  # [tokens]; the question, up to where the judge's reply starts
    # How many leading tokens are shared with the questions about other responses to the same prompt.
    prompt_length: int
    opens_reasoning: bool = False  # Whether `ids` end inside a <think> block, which the chat template opened.
    planted: Sequence[str] = ()  # The choices that the judged text has as verdicts, which the judge might quote.
    choices: Choices | None = None  # The allowed answers, if they are not the recipe's.


class QueryEncoder:
    """Renders and tokenises the questions to an LLM judge.

    `encoder` has the judge's chat template, and reserves room for the judge's reply. `reasons` means that the judge
    generates reasoning before it answers. `choices` are its allowed answers, which a judged text must not plant.
    """

    def __init__(self, question: Question, encoder: ChatEncoder, reasons: bool, choices: Choices) -> None:
        self.question = question
        self._encoder = encoder
        self._limit = encoder.max_length - encoder.reserved
        self._reasons = reasons
        self._prefix = choices.prefix
        self._openings: dict[tuple[str, int], Ints] = {}
        self._start: SharedStart | None = None
        self._known: TokenCache | None = None
        self._layout = Layout(question, encoder.template, choices)
        # Escapes a text, or every text within lists and objects, so that it cannot forge the question's structure.
        self.quote = self._layout.delimiters.escape
        self._before = self._after = ""
        with suppress(InputError):  # A trained judge's chat template may reject a chat without its own roles.
            self._before, _, self._after = encoder.template.render([_user(SENTINEL)], True).partition(SENTINEL)

    def for_one_chunk(self) -> "QueryEncoder":
        """Returns a copy with empty caches for the token ids of prompts and turns, for use on one chunk of a batch."""
        encoder = copy(self)
        encoder._openings = {}
        encoder._start = SharedStart(AFTER_TURN)
        has_several_messages = self.question.turns_entry or len(self.question.roles) > 1
        encoder._known = LRUCache(_KNOWN_PIECES) if has_several_messages else None
        return encoder

    def read(
        self,
        chunk: Call,
        criteria: Rows[Sequence[str]],
        references: Rows[Chat] = (),
        with_own_prompts: Collection[int] = (),
    ) -> Rows[JudgedResponse]:
        """Writes each prompt and response as plain text, for inserting into the question to the judge.

        If truncation is on, the texts are shortened so that the question fits with the longest of the row's `criteria`.
        The rows in `with_own_prompts` are compared with responses to other prompts, so room is kept for two prompts.
        """
        layout = self._layout
        prompts: dict[tuple[int, int, bool], JudgedResponse] = {}
        cutter = _Cutter(self._encoder.template, layout, self.question, self._count)
        check_prompt = once_for_turns(lambda turns, template: layout.check_prompt(template, turns))

        def read_row(
            index: int,
            exchange: Exchange,
            written: Sequence[tuple[str, str]],
            turns: Chat,
            own_criteria: Sequence[str],
            other: Chat | None,
        ) -> JudgedResponse:
            has_own_prompt = index in with_own_prompts
            with reading_data():
                if (key := (id(exchange.prompt), id(exchange.variables), has_own_prompt)) not in prompts:
                    prompts[key] = self._read_prompt(exchange, chunk.templated, has_own_prompt)
                reference = other and all_good(self._encoder.as_scored([Exchange((), other)]))[0].response
                columns = {
                    name: self.quote(self.question.read_cell(name, chunk.columns[name][index]))
                    for name in self.question.columns
                }
            row = replace(
                prompts[key],
                response=_joined(written, has_own_prompt),
                reference=self._write(reference) if reference else None,
                columns=columns,
                response_turns=turns and layout.judged_turns(turns),
            )
            if self._encoder.truncate:
                row = self._fit(row, (exchange.response, reference), own_criteria, cutter)
            if not row.prompt_turns:
                return row
            with reading_data():
                notices = check_prompt(row.prompt_turns, row.template)
            if row.response_turns:
                notices += layout.check_response(row.template, row.prompt_turns, row.response_turns)
            return replace(row, notices=notices)

        exchanges = self._encoder.as_scored(
            list(map(self._as_turn, chunk.exchanges) if chunk.templated else chunk.exchanges)
        )
        written = map_turns(lambda exchange: written_turns(exchange.response, self.quote), exchanges)
        turns: Rows[Chat] = [()] * len(chunk)
        if self.question.shows_chat:
            turns = map_turns(lambda exchange: layout.quote_turns(exchange.response, is_response=True), exchanges)
        return each(read_row, range(len(chunk)), exchanges, written, turns, criteria, references or [None] * len(chunk))

    def comparison(self, first: JudgedResponse, second: JudgedResponse, criterion: str) -> Query:
        """Builds the question of which of two responses is better. If their prompts differ, the judge is shown both."""
        prompts = (escape_tags(row.prompt, _OWN_TAGS) for row in (first, second))
        both = None if first.prompt == second.prompt else _OWN_PROMPTS.format(*prompts)
        return Query(first, [first.response, second.response], criterion, both)

    def length(self, row: JudgedResponse) -> int:
        """Counts the tokens that a response adds to a pairwise question. Counting stops at the judge's length limit."""
        texts = [row.prompt, row.response] if row.has_own_prompt else [row.response]
        return sum(keep_tokens(self._encoder.template.pieces, text, self._limit)[1] for text in texts)

    def encode(self, queries: Sequence[Query], suspect: JudgedResponse | None = None) -> list[EncodedQuery]:
        """Tokenises the judge's questions about one response.

        If they fail even with the responses left blank, the error is attributed to the prompt or the dataset columns.
        In a pairwise question, `suspect` is the response that will be marked as failed.
        """
        try:
            sequences = self._tokenise(queries)
        except InputError:
            # Test only the failing response's own prompt, since the other response's prompt may be the long one.
            if suspect:
                queries = [Query(suspect, ["", ""], queries[0].criterion)]
            with reading_data():
                self._tokenise([_without_responses(query, keep=query.row.reference) for query in queries])
            raise
        return [
            EncodedQuery(
                ids,
                common_prefix(self._opening(query), ids),
                self._reasons and bool(self._layout.closer(query.row.template)),
                self._planted(query) if self._reasons and self._prefix else (),
            )
            for query, ids in zip(queries, sequences, strict=True)
        ]

    def _planted(self, query: Query) -> list[str]:
        """Finds the verdicts in the inserted texts. They are escaped, but the judge may undo that in a quotation."""
        subject = _subject(query)
        texts = subject.prompt, *subject.responses, transcript(subject.turns, ""), as_json(subject.columns)
        return self._layout.delimiters.verdicts_in("\n".join([*texts, query.criterion]))

    def _opening(self, query: Query) -> Ints:
        if (key := (query.prompt or query.row.prompt, id(query.row.template))) not in self._openings:
            [self._openings[key]] = self._tokenise([_without_responses(query)])
        return self._openings[key]

    def _read_prompt(self, exchange: Exchange, is_templated: bool, has_own_prompt: bool) -> JudgedResponse:
        """Returns a row that has only its prompt and the judge's chat template.

        The policy's tool schemas are written into the prompt's text, so that the chat template does not offer the tools
        to the judge. Only a judge that gets the prompt's own messages gets the schemas as the policy did.
        """
        variables = dict(exchange.variables)
        chat = exchange.prompt
        tools = variables.pop("tools", None)
        # If the prompt was rendered with the judge's own chat template, unwrap it, so it scores as the messages would.
        if is_templated:
            text = joined_text(chat)
            is_bare = text.startswith(self._before) and text.endswith(self._after)
            inner = text.removeprefix(self._before).removesuffix(self._after)
            chat = [_user(inner if is_bare and not self._encoder.template.pieces.has_special(inner) else text)]
        prompt = self.quote(transcript(chat, "user", tools))
        turns: Chat = ()
        if self.question.turns_entry and not has_own_prompt:
            turns = self._layout.quote_turns(chat)
            variables |= {"tools": self.quote(tools)} if tools else {}
        template = self._encoder.template.with_variables(variables)
        return JudgedResponse(prompt, "", None, {}, template, has_own_prompt, prompt_turns=turns)

    def _as_turn(self, exchange: Exchange) -> Exchange:
        text = self._encoder.template.pieces.strip_trailing_specials(joined_text(exchange.response))
        return replace(exchange, response=[{"role": "assistant", "content": text}])

    def _write(self, response: Chat, has_own_prompt: bool = False) -> str:
        return _joined(written_turns(response, self.quote), has_own_prompt)

    def _fit(
        self, row: JudgedResponse, chats: tuple[Chat, Chat | None], criteria: Sequence[str], cutter: "_Cutter"
    ) -> JudgedResponse:
        """Truncates a prompt, a response and any reference response, so that the judge's question fits in `max_length`.

        The prompt's truncation does not depend on the response, so all responses to it still share one prefix.
        """
        question = self.question
        cut = cutter.text
        with reading_data():
            (in_prompts, in_responses) = question.count_uses(row.columns)
            # A prompt that is shown beside another response's is always written as text.
            in_prompts += bool(question.turns_entry and not row.prompt_turns)
            prompts = (in_prompts + bool(row.prompt_turns)) * (2 if row.has_own_prompt else 1)
            responses = in_responses + question.shows_chat
            room = self._room(row, criteria, prompts + responses, cutter)
            most = (prompt_room(room) if len(question.slots) == 1 else room // 2) // max(prompts, 1)
            prompt, length = cut(row.prompt, most, keep_end=True) if prompts else (row.prompt, 0)
            prompt_turns, turns_length = cutter.prompt(row.prompt_turns, row.template, most)
        # Reserve a prompt's full allowance, since the other response's prompt may be longer than this one.
        taken = most * prompts if row.has_own_prompt else length * in_prompts + turns_length
        share = (room - taken) // max(responses, 1)

        def shorten(text: str, chat: Chat, has_own_prompt: bool = False) -> str:
            if (kept := cut(text, share)[0]) == text or is_one_text(chat):
                return kept
            write = partial(self._write, has_own_prompt=has_own_prompt)
            starts = row.template.pieces.token_starts
            fitted = fit_rollout(chat, lambda turns: len(starts(well_formed(write(turns)))), share)
            return cut(write(fitted), share)[0]

        response = shorten(row.response, chats[0], row.has_own_prompt)
        reference = shorten(row.reference, chats[1]) if row.reference and chats[1] else row.reference
        turns = row.response_turns and cutter.response(row.response_turns, row.template, prompt_turns, share)
        is_cut = bool(
            (in_prompts and prompt != row.prompt)
            or (in_responses and (response, reference) != (row.response, row.reference))
            or (prompt_turns, turns) != (row.prompt_turns, row.response_turns)
        )
        texts = replace(row, prompt=prompt, response=response, reference=reference)
        return replace(texts, prompt_turns=prompt_turns, response_turns=turns, is_cut=is_cut)

    def _room(self, row: JudgedResponse, criteria: Sequence[str], texts: int, cutter: "_Cutter") -> int:
        """Counts the tokens that the question leaves for the `texts` prompts and responses that it has."""
        prompt = _OWN_PROMPTS if row.has_own_prompt else ""
        bare = replace(row, prompt=prompt, prompt_turns=row.prompt_turns and _NO_PROMPT)
        blank = _without_responses(Query(bare, [""] * len(self.question.slots), ""))
        chats = [self.question.write(_subject(blank), criterion) for criterion in criteria]
        self._check_size(map(count_characters, chats))
        needed = max(cutter.overhead(row.template, chat) for chat in chats) + BOUNDARY_TOKENS * texts
        if (room := self._limit - needed) < _LEAST_ROOM * texts:
            raise InputError(
                f"the judge's question and reply take {needed + self._encoder.reserved} tokens, which are never cut, "
                f"and a max_length of {self._encoder.max_length} leaves no room for the response"
            )
        return room

    def _tokenise(self, queries: Sequence[Query]) -> list[Ints]:
        first = queries[0]
        self._check_size(map(len, [first.row.prompt if self.question.reads_prompt else "", *first.responses]))
        sequences: list[Ints] = []
        # Tokenise the first question alone, so that a response that is far too long is rejected early.
        for batch in queries[:1], queries[1:]:
            if batch and (not sequences or len(sequences[0]) <= self._limit):
                sequences += self._tokenise_batch(batch)
        if (length := max(map(len, sequences))) > self._limit:
            raise self._too_long(f"{length} tokens")
        return sequences

    def _tokenise_batch(self, queries: Sequence[Query]) -> list[Ints]:
        chats = [self.question.write(_subject(query), query.criterion, self.quote) for query in queries]
        self._check_size(map(count_characters, chats))
        runs = groupby(zip(queries, chats, strict=True), key=lambda pair: pair[0].row.template)
        rendered = [text for template, run in runs for text in self._render(template, [chat for _, chat in run])]
        start = self._start if AFTER_TURN.left in rendered[0] else None
        return self._encoder.template.encode(rendered, is_prompt=True, known=self._known, start=start)

    def _render(self, template: Template, chats: list[Chat]) -> list[str]:
        closing = "" if self._reasons or CLOSING in self._prefix else self._layout.closer(template)
        return [text + closing for text in self._layout.render(template, chats)]

    def _count(self, template: Template, chat: Chat) -> int:
        return len(template.encode(self._render(template, [chat]), is_prompt=True, known=self._known)[0])

    def _check_size(self, characters: Iterable[int]) -> None:
        if max(characters) > self._encoder.max_length * CHARACTERS_PER_TOKEN:
            raise self._too_long(TOO_MANY_CHARACTERS)

    def _too_long(self, size: str) -> InputError:
        return InputError(
            f"with all that the judge reads it has {size}, and the judge's reply may add {self._encoder.reserved}, "
            f"but max_length is {self._encoder.max_length}; {REMEDY}"
        )


class _Cutter:
    """Truncates texts and messages for one chunk of a batch, and remembers the results that responses share.

    `count` gives the number of tokens in a whole conversation of the judge's.
    """

    def __init__(
        self, template: Template, layout: Layout, question: Question, count: Callable[[Template, Chat], int]
    ) -> None:
        self._layout = layout
        self._question = question
        self._count = count
        self._overheads: dict[tuple[object, ...], int] = {}
        self._pieces = template.pieces
        self.text = cache(self._cut_text)
        self.prompt = once_for_turns(self._cut_prompt)

    def overhead(self, template: Template, chat: Chat) -> int:
        """Counts the tokens of a conversation that recurs for many responses."""
        if (key := (template, *chat_key(chat))) not in self._overheads:
            self._overheads[key] = self._count(template, chat)
        return self._overheads[key]

    def response(self, turns: Chat, template: Template, prompt: Chat, limit: int) -> Chat:
        before = self.overhead(template, self._alone([*prompt, *_NO_RESPONSE]))

        def count(kept: Chat) -> int:
            return self._count(template, self._alone([*prompt, *self._requoted(kept)])) - before

        if count_characters(turns) <= limit * LIKELY_CHARACTERS_PER_TOKEN and count(turns) <= limit:
            return turns
        return self._requoted(shorten_response(template, turns, count, limit))

    def _cut_text(self, text: str, limit: int, keep_end: bool = False) -> tuple[str, int]:
        """Returns an escaped text within `limit` tokens, and its length.

        What is kept is escaped again, since a cut may complete a delimiter, as by moving a label to a line's start.
        """
        spare = 0
        while spare < limit:
            kept, length = keep_tokens(self._pieces, text, limit - spare, keep_end)
            if kept == text or (quoted := self._layout.delimiters.escape(kept)) == kept:
                return kept, length
            if (length := len(self._pieces.token_starts(quoted))) <= limit:
                return quoted, length
            spare = 2 * spare + 1
        return "", 0

    def _cut_prompt(self, turns: Chat, template: Template, limit: int) -> tuple[Chat, int]:
        """Returns a prompt's messages within `limit` tokens, and their length."""
        if not turns:
            return turns, 0
        response = _NO_RESPONSE if self._question.shows_chat else []
        before = self.overhead(template, self._alone([*_NO_PROMPT, *response]))

        def count(kept: Chat) -> int:
            return self._count(template, self._alone([*self._layout.quote_turns(kept), *response])) - before

        kept = self._layout.quote_turns(drop_oldest(template, turns, count, limit))
        return kept, count(kept)

    def _requoted(self, response: Chat) -> Chat:
        """Escapes a truncated response again, since a cut may have moved a label to the start of a line."""
        return self._layout.judged_turns(self._layout.quote_turns(response))

    def _alone(self, turns: Chat) -> Chat:
        return self._question.arrange(["."] * len(self._question.roles), turns)


def _subject(query: Query) -> JudgedText:
    row = query.row
    prompt = query.prompt or row.prompt
    turns = [*(row.prompt_turns or [_user(prompt)]), *row.response_turns]
    return JudgedText(prompt, query.responses, row.columns, turns)


def _joined(turns: Sequence[tuple[str, str]], has_own_prompt: bool) -> str:
    text = joined_turns(turns, "assistant")
    return escape_tags(text, _OWN_TAGS) if has_own_prompt else text


def _without_responses(query: Query, keep: str | None = None) -> Query:
    row = replace(query.row, response_turns=_NO_RESPONSE) if query.row.response_turns else query.row
    return replace(query, row=row, responses=[text if text is keep else "" for text in query.responses])


def _user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}

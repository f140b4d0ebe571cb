"""Builds the token sequences that ask an LLM judge about responses, within the judge's `max_length`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import groupby
from typing import Any

from sidebranch.errors import InputError
from sidebranch.planning.request import Ints, common_prefix
from sidebranch.rewards.call import Call
from sidebranch.rewards.judging.choices import reasoning_closer
from sidebranch.rewards.judging.question import (
    AFTER_TURN,
    JudgedText,
    Question,
    joined_turns,
    plain_markers,
    transcript,
    written_turns,
)
from sidebranch.rows import Rows, all_good, each, reading_data
from sidebranch.text.chats import Chat, Exchange, joined_text, map_turns, well_formed
from sidebranch.text.encoding import ChatEncoder
from sidebranch.text.rendering import SENTINEL
from sidebranch.text.rollout_cuts import fit_rollout, is_one_text
from sidebranch.text.tags import escape_tags
from sidebranch.text.template import Template
from sidebranch.text.tokenizing import BOUNDARY_TOKENS, CHARACTERS_PER_TOKEN, SharedStart
from sidebranch.text.truncation import REMEDY, TOO_MANY_CHARACTERS, keep_tokens, prompt_room

_LEAST_ROOM = 8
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
    template: Template


class QueryEncoder:
    """Renders and tokenises the questions to an LLM judge.

    `encoder` has the judge's chat template, and reserves room for the judge's reply. `reasons` means that the judge
    generates reasoning before it answers.
    """

    def __init__(self, question: Question, encoder: ChatEncoder, reasons: bool) -> None:
        self._question = question
        self._encoder = encoder
        self._limit = encoder.max_length - encoder.reserved
        self._reasons = reasons
        self._openings: dict[tuple[str, int], Ints] = {}
        self._start: SharedStart | None = None
        self._quote = partial(question.quote, markers=plain_markers(encoder.template))
        self._before, found, self._after = encoder.template.render([_user(SENTINEL)], is_prompt=True).partition(
            SENTINEL
        )
        if not found:
            raise InputError("the chat template leaves a user's message out, so a judge would read nothing")

    def for_one_chunk(self) -> "QueryEncoder":
        """Returns a copy with empty caches for the token ids of prompts and turns, for use on one chunk of a batch."""
        encoder = copy(self)
        encoder._openings = {}
        encoder._start = SharedStart(AFTER_TURN)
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
        prompts: dict[tuple[int, int], tuple[str, Template]] = {}
        cut = cache(partial(keep_tokens, self._encoder.template.pieces))
        overhead = cache(lambda template, text: len(template.encode(self._render(template, [text]), is_prompt=True)[0]))

        def read_row(
            index: int,
            exchange: Exchange,
            turns: Sequence[tuple[str, str]],
            own_criteria: Sequence[str],
            other: Chat | None,
        ) -> JudgedResponse:
            with reading_data():
                if (key := (id(exchange.prompt), id(exchange.variables))) not in prompts:
                    prompts[key] = self._read_prompt(exchange, chunk.templated)
                reference = other and all_good(self._encoder.as_scored([Exchange((), other)]))[0].response
                columns = {name: self._quote(chunk.columns[name][index]) for name in self._question.columns}
            (prompt, template) = prompts[key]
            has_own_prompt = index in with_own_prompts
            texts = _joined(turns, has_own_prompt), self._write(reference) if reference else None
            row = JudgedResponse(prompt, *texts, columns, template, has_own_prompt)
            if not self._encoder.truncate:
                return row
            with reading_data():
                return self._fit(row, (exchange.response, reference), own_criteria, cut, overhead)

        exchanges = self._encoder.as_scored(
            list(map(self._as_turn, chunk.exchanges) if chunk.templated else chunk.exchanges)
        )
        written = map_turns(lambda exchange: written_turns(exchange.response, self._quote), exchanges)
        return each(read_row, range(len(chunk)), exchanges, written, criteria, references or [None] * len(chunk))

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
            EncodedQuery(ids, common_prefix(self._opening(query), ids), query.row.template)
            for query, ids in zip(queries, sequences, strict=True)
        ]

    def _opening(self, query: Query) -> Ints:
        if (key := (query.prompt or query.row.prompt, id(query.row.template))) not in self._openings:
            [self._openings[key]] = self._tokenise([_without_responses(query)])
        return self._openings[key]

    def _read_prompt(self, exchange: Exchange, is_templated: bool) -> tuple[str, Template]:
        """Returns the prompt as plain text, and the judge's chat template.

        The policy's tool schemas are written into that text, so that the chat template does not offer the tools to the
        judge.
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
        return self._quote(transcript(chat, "user", tools)), self._encoder.template.with_variables(variables)

    def _as_turn(self, exchange: Exchange) -> Exchange:
        text = self._encoder.template.pieces.strip_trailing_specials(joined_text(exchange.response))
        return replace(exchange, response=[{"role": "assistant", "content": text}])

    def _write(self, response: Chat, has_own_prompt: bool = False) -> str:
        return _joined(written_turns(response, self._quote), has_own_prompt)

    def _fit(
        self,
        row: JudgedResponse,
        chats: tuple[Chat, Chat | None],
        criteria: Sequence[str],
        cut: Callable[..., tuple[str, int]],
        overhead: Callable[[Template, str], int],
    ) -> JudgedResponse:
        """Truncates a prompt, a response and any reference response, so that the judge's question fits in `max_length`.

        The prompt's truncation does not depend on the response, so all responses to it still share one prefix.
        """
        slots = len(self._question.slots)
        (prompts, responses) = self._question.count_uses(row.columns)
        prompts *= 2 if row.has_own_prompt else 1
        blank = JudgedText(_OWN_PROMPTS if row.has_own_prompt else "", [""] * slots, row.columns)
        texts = [self._question.write(blank, criterion) for criterion in criteria]
        self._check_size(texts)
        needed = max(overhead(row.template, text) for text in texts) + BOUNDARY_TOKENS * (prompts + responses)
        if (room := self._limit - needed) < _LEAST_ROOM * (prompts + responses):
            raise InputError(
                f"the judge's question and reply take {needed + self._encoder.reserved} tokens, which are never cut, "
                f"and a max_length of {self._encoder.max_length} leaves no room for the response"
            )
        most = prompt_room(room) if slots == 1 else room // 2
        prompt, length = cut(row.prompt, most // prompts, keep_end=True) if prompts else (row.prompt, 0)
        # Reserve a prompt's full allowance, since the other response's prompt may be longer than this one.
        length = most // prompts if row.has_own_prompt and prompts else length
        share = (room - length * prompts) // max(responses, 1)

        def shorten(text: str, chat: Chat, has_own_prompt: bool = False) -> str:
            if (kept := cut(text, share)[0]) == text or is_one_text(chat):
                return kept
            write = partial(self._write, has_own_prompt=has_own_prompt)
            starts = row.template.pieces.token_starts
            fitted = fit_rollout(chat, lambda turns: len(starts(well_formed(write(turns)))), share)
            return cut(write(fitted), share)[0]

        response = shorten(row.response, chats[0], row.has_own_prompt)
        reference = shorten(row.reference, chats[1]) if row.reference and chats[1] else row.reference
        is_cut = (prompt, response, reference) != (row.prompt, row.response, row.reference)
        return replace(row, prompt=prompt, response=response, reference=reference, is_cut=is_cut)

    def _tokenise(self, queries: Sequence[Query]) -> list[Ints]:
        self._check_size([queries[0].row.prompt if self._question.reads_prompt else "", *queries[0].responses])
        sequences: list[Ints] = []
        # Tokenise the first question alone, so that a response that is far too long is rejected early.
        for batch in queries[:1], queries[1:]:
            if batch and (not sequences or len(sequences[0]) <= self._limit):
                sequences += self._tokenise_batch(batch)
        if (length := max(map(len, sequences))) > self._limit:
            raise self._too_long(f"{length} tokens")
        return sequences

    def _tokenise_batch(self, queries: Sequence[Query]) -> list[Ints]:
        subjects = [
            JudgedText(query.prompt or query.row.prompt, query.responses, query.row.columns) for query in queries
        ]
        texts = [
            self._question.write(subject, query.criterion) for subject, query in zip(subjects, queries, strict=True)
        ]
        self._check_size(texts)
        runs = groupby(zip(queries, texts, strict=True), key=lambda pair: pair[0].row.template)
        rendered = [text for template, run in runs for text in self._render(template, [text for _, text in run])]
        start = self._start if AFTER_TURN.left in rendered[0] else None
        return self._encoder.template.encode(rendered, is_prompt=True, start=start)

    def _render(self, template: Template, texts: Sequence[str]) -> list[str]:
        closing = "" if self._reasons else reasoning_closer(template)
        rendered = template.render_escaped([template.escape([_user(text)]) for text in texts], is_prompt=True)
        return [text + closing for text in rendered]

    def _check_size(self, texts: Sequence[str]) -> None:
        if max(map(len, texts)) > self._encoder.max_length * CHARACTERS_PER_TOKEN:
            raise self._too_long(TOO_MANY_CHARACTERS)

    def _too_long(self, size: str) -> InputError:
        return InputError(
            f"with all that the judge reads it has {size}, and the judge's reply may add {self._encoder.reserved}, "
            f"but max_length is {self._encoder.max_length}; {REMEDY}"
        )


def _joined(turns: Sequence[tuple[str, str]], has_own_prompt: bool) -> str:
    text = joined_turns(turns, "assistant")
    return escape_tags(text, _OWN_TAGS) if has_own_prompt else text


def _without_responses(query: Query, keep: str | None = None) -> Query:
    return replace(query, responses=[text if text is keep else "" for text in query.responses])


def _user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}

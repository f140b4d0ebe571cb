"""Turns a call's chats into the token sequences that put a question to a judge, within `max_length`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from sidebranch.errors import InputError, blaming
from sidebranch.planning.request import Ints, common_prefix
from sidebranch.rewards.call import Call
from sidebranch.rewards.judging.question import JudgedText, Question
from sidebranch.text.chats import Chat, Exchange, joined_text
from sidebranch.text.encoding import ChatEncoder, without_reasoning
from sidebranch.text.rendering import MARK
from sidebranch.text.template import Template
from sidebranch.text.tokenizing import SEAM
from sidebranch.text.transcript import plain_markers, transcript
from sidebranch.text.truncation import CHARACTERS_PER_TOKEN, REMEDY, Truncation, keep_tokens

_LEAST_ROOM = 8


@dataclass(frozen=True)
class JudgedResponse:
    """One response of a call, as the judge reads it."""

    prompt: str
    response: str
    reference: str | None  # This is the text that it meets, if a column has one.
    columns: Mapping[str, Any]
    template: Template
    is_cut: bool = False


@dataclass(frozen=True)
class Query:
    """A question that is put about a row's prompt."""

    row: JudgedResponse
    responses: Sequence[str]
    criterion: str


@dataclass(frozen=True)
class EncodedQuery:
    ids: Ints  # These end where the judge starts its reply.
    prompt_length: int  # Other responses to the prompt start with this many of them.
    template: Template


class QueryEncoder:
    """`encoder` has the judge's chat template, and reserves room for its reply."""

    def __init__(self, question: Question, encoder: ChatEncoder) -> None:
        self._question, self._encoder, self._limit = question, encoder, encoder.max_length - encoder.reserved
        self._quote = partial(question.quote, markers=plain_markers(encoder.template))
        self._before, found, self._after = _render(encoder.template, MARK).partition(MARK)
        if not found:
            raise InputError("the chat template leaves a user's message out, so a judge would read nothing")

    def read(
        self, chunk: Call, criteria: Sequence[Sequence[str]], references: Sequence[Chat] = ()
    ) -> list[JudgedResponse]:
        """Writes each response as text. With `overflow="truncate"`, that leaves room for its longest criterion."""
        rows = []
        prompts: dict[tuple[int, int], tuple[str, Template]] = {}
        cut = cache(partial(keep_tokens, self._encoder.template.pieces))
        overhead = cache(lambda template, text: len(template.encode([_render(template, text)], is_prompt=True)[0]))
        for index, exchange in enumerate(chunk.exchanges):
            with blaming(index):
                if (key := (id(exchange.prompt), id(exchange.variables))) not in prompts:
                    prompts[key] = self._read_prompt(exchange, chunk.templated)
                (prompt, template), response = prompts[key], self._read_response(exchange, chunk.templated)
                reference = self._read_reference(references[index]) if references else None
                columns = {name: self._quote(chunk.columns[name][index]) for name in self._question.columns}
                row = JudgedResponse(prompt, response, reference, columns, template)
                rows.append(self._fit(row, criteria[index], cut, overhead) if self._encoder.truncate else row)
        return rows

    def truncation(self, rows: Sequence[JudgedResponse]) -> Truncation:
        return Truncation([index for index, row in enumerate(rows) if row.is_cut], self._encoder.max_length)

    def encode(self, groups: Sequence[Sequence[Query]]) -> list[list[EncodedQuery]]:
        """Takes the questions of each response of the chunk."""
        openings: dict[tuple[int, int], Ints] = {}
        encoded = {}
        # A response that is too long spoils its rivals' questions too, so the longest is the first to be blamed.
        has_rivals = len(self._question.slots) > 1
        for index, asks in sorted(enumerate(groups), key=lambda group: -len(group[1][0].row.response) * has_rivals):
            with blaming(index):
                row = asks[0].row
                sequences = self._tokenise(row, asks)
                if (key := (id(row.prompt), id(row.template))) not in openings:
                    [openings[key]] = self._tokenise(row, [replace(asks[0], responses=[""] * len(asks[0].responses))])
                encoded[index] = [
                    EncodedQuery(ids, common_prefix(openings[key], ids), row.template) for ids in sequences
                ]
        return [encoded[index] for index in range(len(groups))]

    def _read_prompt(self, exchange: Exchange, is_templated: bool) -> tuple[str, Template]:
        """The tools are the policy's, so the judge reads of them, and is not offered them."""
        variables, chat = dict(exchange.variables), exchange.prompt
        tools = variables.pop("tools", None)
        if is_templated:  # A policy that has the judge's template gets the score of its chat.
            text = joined_text(chat)
            is_bare = text.startswith(self._before) and text.endswith(self._after)
            inner = text.removeprefix(self._before).removesuffix(self._after)
            chat = [_user(inner if is_bare and not self._encoder.template.pieces.has_special(inner) else text)]
        return self._quote(transcript(chat, "user", tools)), self._encoder.template.with_variables(variables)

    def _read_response(self, exchange: Exchange, is_templated: bool) -> str:
        if is_templated:
            text = self._encoder.template.pieces.without_ending(joined_text(exchange.response))
            exchange = replace(exchange, response=[{"role": "assistant", "content": text}])
        response = (without_reasoning(exchange) if self._encoder.drops_reasoning else exchange).response
        quoted: str = self._quote(transcript(response, "assistant"))
        return quoted

    def _read_reference(self, reference: Chat) -> str:
        return self._read_response(Exchange([_user("")], reference), is_templated=False)

    def _fit(self, row: JudgedResponse, criteria: Sequence[str], cut: Any, overhead: Any) -> JudgedResponse:
        """Cuts a long prompt whatever the response, so that all its candidates see the same one."""
        slots, (prompts, responses) = len(self._question.slots), self._question.count_uses(row.columns)
        blank = JudgedText("", [""] * slots, row.columns)
        texts = [self._question.write(blank, criterion) for criterion in criteria]
        self._check_size(texts)
        needed = max(overhead(row.template, text) for text in texts) + SEAM * (prompts + responses)
        if (room := self._limit - needed) < _LEAST_ROOM * (prompts + responses):
            raise InputError(
                f"the judge's question and reply take {needed + self._encoder.reserved} tokens, which are never cut, "
                f"and a max_length of {self._encoder.max_length} leaves no room for the response"
            )
        most = room * 3 // 4 if slots == 1 else room // 2
        prompt, length = cut(row.prompt, most // prompts, keep_end=True) if prompts else (row.prompt, 0)
        share = (room - length * prompts) // max(responses, 1)
        response, reference = cut(row.response, share)[0], row.reference and cut(row.reference, share)[0]
        is_cut = (prompt, response, reference) != (row.prompt, row.response, row.reference)
        return replace(row, prompt=prompt, response=response, reference=reference, is_cut=is_cut)

    def _tokenise(self, row: JudgedResponse, asks: Sequence[Query]) -> list[Ints]:
        self._check_size([row.prompt * self._question.reads_prompt, *asks[0].responses])
        texts = [
            self._question.write(JudgedText(row.prompt, ask.responses, row.columns), ask.criterion) for ask in asks
        ]
        self._check_size(texts)
        rendered = row.template.render_escaped([row.template.escape([_user(text)]) for text in texts], is_prompt=True)
        # The first is tokenised alone, so that a response that is far too long is refused after little work.
        sequences = row.template.encode(rendered[:1], is_prompt=True)
        if len(sequences[0]) <= self._limit:
            sequences += row.template.encode(rendered[1:], is_prompt=True)
        if (length := max(map(len, sequences))) > self._limit:
            raise self._too_long(f"{length} tokens")
        return sequences

    def _check_size(self, texts: Sequence[str]) -> None:
        if max(map(len, texts)) > self._encoder.max_length * CHARACTERS_PER_TOKEN:
            raise self._too_long(f"over {CHARACTERS_PER_TOKEN} characters for each allowed token")

    def _too_long(self, size: str) -> InputError:
        return InputError(
            f"with all that the judge reads it has {size}, and the judge's reply may add {self._encoder.reserved}, "
            f"but max_length is {self._encoder.max_length}; {REMEDY}"
        )


def _user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def _render(template: Template, text: str) -> str:
    return template.render([_user(text)], is_prompt=True)

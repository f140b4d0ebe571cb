"""Finds the tokens of a rendered chat that the policy wrote, for a reward that scores only those.

`Splitter` finds where the response starts. `AuthorFinder` finds the environment's tokens within a rollout:

    …</tool_call><|im_end|>  <|im_start|>user <tool_response>  72  </tool_response>…<|im_start|>assistant  It is 72.
    the policy's             header                                footer, up to the next reply            the policy's

A chat template is arbitrary code, so both render the chat with sentinel strings in it, and see where those land.
"""

import json
import re
import secrets
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sidebranch.errors import InputError
from sidebranch.planning.request import Ints, common_prefix
from sidebranch.text.chats import Chat, common_start
from sidebranch.text.markers import RESULT_TAG
from sidebranch.text.messages import CALL_LABELS, REASONING, SYSTEM_ROLES, Message, function_of, with_function
from sidebranch.text.rendering import SAMPLE
from sidebranch.text.rollout import read_turn
from sidebranch.text.template import Template
from sidebranch.text.tokenizing import SEAM, Pieces

_MARK = str(secrets.randbits(64))  # A random sentinel, made of digits, which no template filter alters.

_SECRET = str(secrets.randbits(64))  # The random prefix of `AuthorFinder`'s sentinels.
_POLICY, _EDGE, _NEXT, _TEXT = (f"{_SECRET}{number}" for number in range(4))
_REPLY = {"role": "assistant", "content": _NEXT}
_OPENING, _CLOSING = f"<{RESULT_TAG}>", f"</{RESULT_TAG}>"
_NOT_FOUND = "the chat template hides where its tools' results lie, so their tokens cannot be left out of its score"


class Splitter:
    """Finds the token at which each response to one prompt starts.

    `prompt` has its special tokens escaped. `text` and `ids` are its rendering and tokens, with the generation prompt.
    """

    def __init__(self, template: Template, prompt: Chat, text: str, ids: Ints) -> None:
        self._template = template
        self._prompt = prompt
        self._text = text
        self._ids = ids

    def find_start(self, response: Chat, text: str, ids: Ints, known: Pieces) -> int:
        """Returns the index of the first token with any of the response's text.

        `text` and `ids` are the rendering and the tokens of the prompt and response together.
        """
        opening, opening_ids = self._text, self._ids
        if (start := common_prefix(opening_ids, ids)) == len(opening_ids):
            return start
        if not text.startswith(opening) and not text.startswith(opening.removesuffix(self._cue)):
            # The template writes the prompt differently now that this response follows it.
            opening = self._around_end([*self._marked, *response], is_prompt=False, text=text)[0] + self._cue
            [opening_ids] = self._template.encode([opening], is_prompt=True, known=known)
            start = common_prefix(opening_ids, ids)
        # A finished turn may lack the end of the generation prompt, such as an opening <think>.
        return self._after_seam(opening_ids, ids, start) if text.startswith(opening) else start

    @cached_property
    def _cue(self) -> str:
        """The generation prompt: what the template writes after the prompt's last message."""
        return self._around_end(self._marked, is_prompt=True, text=self._text)[1]

    @cached_property
    def _marked(self) -> Chat:
        """The prompt with a sentinel at the end of its last message.

        The sentinel goes before any trailing white space, which a template may trim.
        """
        *earlier, last = self._prompt
        text = last["content"].rstrip()
        return [*earlier, {**last, "content": text + _MARK + last["content"][len(text) :]}]

    def _around_end(self, chat: Chat, is_prompt: bool, text: str) -> tuple[str, str]:
        """Splits `text` where the prompt's last message ends. `chat` is the same chat with a sentinel at that point."""
        _, found, after = self._template.render_escaped([chat], is_prompt)[0].rpartition(_MARK)
        if not (found and text.endswith(after)):
            raise InputError(
                "the chat template renders the prompt differently once a response follows, and where the response "
                "starts cannot be found; end the prompt in a user's turn, or give another chat_template"
            )
        return text.removesuffix(after), after

    def _after_seam(self, opening: Ints, ids: Ints, shared: int) -> int:
        """Returns the index of the response's first token, when tokens merge across the end of the prompt.

        `opening` is the prompt tokenised alone, and its first `shared` ids match `ids`. Later tokens of `ids` that hold
        only prompt text are skipped.
        """
        first = max(shared - 1, 0)

        def length(tokens: Ints) -> int:
            return len(self._template.pieces.decode(tokens[first:], keep_special=True))

        ends = range(shared + 1, min(len(opening) + SEAM, len(ids)) + 1)
        return shared + bisect_right(ends, length(opening), key=lambda end: length(ids[:end]))


class _Span(NamedTuple):
    """A character span of a rendered chat that holds tool or user turns.

    The span continues past `end` for as long as the text there matches `footer`.
    """

    last_turn: int
    start: int
    end: int
    footer: str = ""


class _Rendering(NamedTuple):
    response: Chat
    text: str
    spans: list[_Span]


class AuthorFinder:
    """Finds the tokens of a response that a tool or a user wrote. The chats must have their special tokens escaped."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._starts: Pieces = {}
        self._wholes: dict[int, _Rendering] = {}  # by the id of a rollout's first turn
        self._frame = lru_cache(maxsize=None)(self._find_frame)

    def find_environment(self, prompt: Chat, response: Chat, text: str, ids: Ints) -> NDArray[np.bool_] | None:
        """Returns a [tokens] mask of the tokens wholly within tool or user turns, or None if there are none."""
        if self._template.is_templated:
            spans = list(self._rendered_spans(len(prompt[-1]["content"]), text))
        else:
            spans = self._spans(prompt, response, text) if any(turn["role"] != "assistant" for turn in response) else []
        if not spans:
            return None
        starts = self._template.token_starts(text, ids, self._starts)
        ends = np.append(starts[1:], len(self._template.pieces.reveal(text)))
        is_environment = np.zeros(len(ids), np.bool_)
        edges = np.array(spans)  # [spans, 2]
        for first, stop in zip(starts.searchsorted(edges[:, 0]), ends.searchsorted(edges[:, 1], "right"), strict=True):
            is_environment[first:stop] = True
        return is_environment

    def _rendered_spans(self, position: int, text: str) -> Iterator[tuple[int, int]]:
        """Yields the character spans of tool and user turns in already templated text, after `position`.

        Each span runs from the turn's header to the end of the next assistant header.
        """
        template = self._template
        ending = template.reply_ending
        marker = template.reply_marker
        if not (marker and (token := template.pieces.first_special(ending))):
            return
        marker = marker.removeprefix(common_start(marker, ending))
        for turn_end in re.compile(f"{re.escape(ending[ending.index(token) :])}(?!\\Z)").finditer(text, position):
            if turn_end.start() >= position and template.pieces.starts_with_special(text, turn_end.end()):
                found = text.find(marker, turn_end.end())
                position = found + len(marker) if found >= 0 else len(text)
                yield turn_end.end(), position

    def _spans(self, prompt: Chat, response: Chat, text: str) -> list[tuple[int, int]]:
        text = self._template.pieces.reveal(text)
        whole = self._wholes.get(id(response[0]))
        # A prefix of a rollout reuses the whole rollout's spans, if their renderings agree that far.
        is_cut = whole and whole.response[: len(response)] == response and response[-1]["role"] == "assistant"
        spans = [span for span in whole.spans if span.last_turn < len(response)] if whole and is_cut else []
        if not (whole and spans and text.startswith(whole.text[: spans[-1].end])):
            spans = list(self._find_spans(prompt, response, text))
            self._wholes.setdefault(id(response[0]), _Rendering(response, text, spans))
        return [(span.start, span.end + _shared(span.footer, text, span.end)) for span in spans]

    def _find_spans(self, prompt: Chat, response: Chat, text: str) -> Iterator[_Span]:
        marked = [*prompt[:-1], _marked(prompt[-1], "", _NEXT), *map(_with_edges, response)]
        before, _, rest = self._template.pieces.reveal(self._template.render_one_escaped(marked)).partition(_NEXT)
        # A system message that the template cannot place has been moved into the prompt.
        systems = [index for index, turn in enumerate(response) if turn["role"] in SYSTEM_ROLES]
        moved = set(systems[: before.count(_EDGE) // 2])
        # The texts of the tool and user turns are at the odd indices.
        pieces = (before.replace(_EDGE, "") + rest).split(_EDGE)
        others = [index for index, turn in enumerate(response) if turn["role"] != "assistant" and index not in moved]
        if len(pieces) != 2 * len(others) + 1 or "".join(pieces) != text:
            raise InputError(_NOT_FOUND)
        starts = [0, *accumulate(map(len, pieces))]
        policy_turns = list(
            accumulate((at if turn["role"] == "assistant" else 0 for at, turn in enumerate(response)), max)
        )
        for policy, group in groupby(range(len(others)), lambda number: policy_turns[others[number]]):
            run = list(group)
            first = 2 * run[0] + 1
            last = 2 * run[-1] + 1
            index = others[run[-1]]
            outline = [_outline(response[at]) for at in (policy, *(others[number] for number in run))]
            header, footer, is_reply_late = self._frame(json.dumps(outline, default=str))
            start = starts[first] - _shared(header[::-1], pieces[first - 1][::-1], 0)
            is_last = policy_turns[-1] == policy
            if is_reply_late:
                reply = self._template.pieces.reveal(read_turn(response[policy])[-1].text.strip())
                for between in range(first + 1, last + 2 * is_last, 2):
                    if (found := pieces[between].rfind(reply)) >= 0:
                        yield _Span(index, start, starts[between] + found)
                        start = starts[between] + found + len(reply)
            yield _Span(index, start, len(text)) if is_last else _Span(index, start, starts[last + 1], footer)

    def _find_frame(self, outline: str) -> tuple[str, str, bool]:
        """Returns what the template writes before consecutive tool results, and after them up to the next reply.

        `outline` is the JSON of an assistant turn and its results, with sample texts.

        The third value is whether a turn's text is written after its calls' results, as in Gemma-4's template.
        """
        turn, *results = json.loads(outline)
        chat = [SAMPLE[0], turn, *map(_with_edges, results)]
        render = self._template.render_escaped
        ending = render([chat[:2]])[0].rpartition(_POLICY)[2]
        cue = render([chat], is_prompt=True)[0].rpartition(_EDGE)[2]
        before, _, after = render([[*chat, _REPLY]])[0].partition(_EDGE)
        header = before.rpartition(_POLICY)[2]
        return header.removeprefix(common_start(header, ending)), cue, _TEXT in after


def _shared(start: str, text: str, position: int) -> int:
    """Returns the length of the longest prefix of `start` that the text has at `position`."""
    is_whole = text.startswith(start, position)
    return len(start if is_whole else common_start(start, text[position : position + len(start)]))


def _with_edges(turn: Message) -> Message:
    return turn if turn["role"] == "assistant" else _marked(turn, _EDGE, _EDGE)


def _marked(turn: Message, first: str, last: str) -> Message:
    text = turn["content"]
    start, end = _inner(text)
    return {**turn, "content": text[:start] + first + text[start:end] + last + text[end:]}


def _inner(text: str) -> tuple[int, int]:
    """Returns the span of a message's text to put between sentinels.

    The span excludes outer white space and tool result tags, which a template may trim or look for.
    """
    inner = text.strip()
    start = len(text) - len(text.lstrip())
    if inner.startswith(_OPENING) and inner.endswith(_CLOSING):
        return start + len(_OPENING), start + len(inner) - len(_CLOSING)
    return start, start + len(inner)


def _outline(turn: Message) -> Message:
    """Replaces a turn's texts by samples, and keeps the fields that a header may show, such as a tool's name."""
    text = turn["content"]
    if turn["role"] != "assistant":
        start, end = _inner(text)
        return {**turn, "content": f"{text[:start]}c{text[end:]}"}
    outline = {key: value for key, value in turn.items() if key != REASONING}
    outline["content"] = _POLICY
    if "tool_calls" in turn:
        outline["content"] = text.strip() and _TEXT
        outline["tool_calls"] = [with_function(call, _sample_function(call)) for call in turn["tool_calls"]]
    return outline


def _sample_function(call: Message) -> Message:
    labels = {key: value for key, value in function_of(call).items() if key in (*CALL_LABELS, "name")}
    return labels | {"arguments": {"d": _POLICY}}

"""Finds the tokens of a rendered rollout that the policy did not write, for a reward that scores only the others.

    …</tool_call><|im_end|>  <|im_start|>user <tool_response>  72  </tool_response>…<|im_start|>assistant  It is 72.
    the policy's             header                                footer, to the end of the cue           the policy's

A template is a program, so marks show where it writes each result, and a small sample shows the header and footer.
"""

import json
import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, groupby

import numpy as np
from numpy.typing import NDArray

from sidebranch.errors import InputError
from sidebranch.planning.request import Ints
from sidebranch.text.chats import Chat, common_start
from sidebranch.text.messages import CALL_LABELS, REASONING, Message, function_of, with_function
from sidebranch.text.rendering import SAMPLE
from sidebranch.text.rollout import RESULT_TAG
from sidebranch.text.template import Template
from sidebranch.text.tokenizing import Pieces

_SECRET = str(secrets.randbits(64))  # No text can hold this, and digits survive whatever filter a template applies.
_POLICY, _EDGE, _NEXT = f"{_SECRET}1", f"{_SECRET}2", f"{_SECRET}3"
_REPLY = {"role": "assistant", "content": _NEXT}
_OPENING, _CLOSING = f"<{RESULT_TAG}>", f"</{RESULT_TAG}>"
_NOT_FOUND = "the chat template hides where its tools' results lie, so their tokens cannot be left out of its score"


@dataclass(frozen=True)
class _Rendering:
    response: Chat
    text: str
    runs: list[
        tuple[int, int, str]
    ]  # Each run of the environment's turns has its start, its text's end, and its footer.


class AuthorFinder:
    """Serves one call's escaped chats."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._starts: Pieces = {}
        self._wholes: dict[int, _Rendering] = {}  # by the id of a rollout's first turn
        self._frame = lru_cache(maxsize=None)(self._find_frame)

    def find_environment(self, prompt: Chat, response: Chat, text: str, ids: Ints) -> NDArray[np.bool_] | None:
        """Marks each token that lies wholly within the environment's turns. None means that there are no such turns."""
        if self._template.is_templated:
            spans = list(self._rendered_spans(len(prompt[-1]["content"]), text))
        else:
            spans = self._spans(prompt, response, text) if len(response) > 1 else []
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
        """In templated text, the environment has all from a turn's last special token to the next reply marker."""
        template = self._template
        ending, marker = template.reply_ending, template.reply_marker
        if not (marker and (token := template.pieces.first_special(ending))):
            return
        marker = marker.removeprefix(common_start(marker, ending))
        for turn_end in re.compile(f"{re.escape(ending[ending.index(token) :])}(?!\\Z)").finditer(text, position):
            if turn_end.start() >= position:
                found = text.find(marker, turn_end.end())
                position = found + len(marker) if found >= 0 else len(text)
                yield turn_end.end(), position

    def _spans(self, prompt: Chat, response: Chat, text: str) -> list[tuple[int, int]]:
        runs = [list(run) for _, run in groupby(response, lambda turn: turn["role"] == "assistant")]
        if not (count := len(runs) // 2):
            return []
        text, whole = self._template.pieces.reveal(text), self._wholes.get(id(response[0]))
        # A cut of a rollout has that rollout's runs, as far as the template writes the two alike.
        is_cut = whole and whole.response[: len(response)] == response and len(runs) % 2
        if not (whole and is_cut and text.startswith(whole.text[: whole.runs[count - 1][1]])):
            whole = _Rendering(response, text, self._find_runs(prompt, runs, text))
            self._wholes.setdefault(id(response[0]), whole)
        spans = [(start, end + _shared(footer, text, end)) for start, end, footer in whole.runs[:count]]
        return spans if len(runs) % 2 else [*spans[:-1], (spans[-1][0], len(text))]

    def _find_runs(self, prompt: Chat, runs: list[list[Message]], text: str) -> list[tuple[int, int, str]]:
        marked = [turn for at, run in enumerate(runs) for turn in (_marked(run) if at % 2 else run)]
        pieces = self._template.pieces.reveal(self._template.render_one_escaped([*prompt, *marked])).split(_EDGE)
        if len(pieces) != len(runs) // 2 * 2 + 1 or "".join(pieces) != text:
            raise InputError(_NOT_FOUND)
        edges, found = list(accumulate(map(len, pieces))), []
        for at in range(1, len(runs), 2):
            outline = [_outline(runs[at - 1][-1]), *map(_outline, runs[at])]
            header, footer = self._frame(json.dumps(outline, default=str))
            start = edges[at - 1] - _shared(header[::-1], pieces[at - 1][::-1], 0)
            found.append((start, edges[at], footer))
        return found

    def _find_frame(self, outline: str) -> tuple[str, str]:
        """Returns what the template writes before a run of results, and after it up to where the policy goes on."""
        turn, *results = json.loads(outline)
        chat, render = [SAMPLE[0], turn, *_marked(results)], self._template.render_escaped
        ending = render([chat[:2]])[0].rpartition(_POLICY)[2]
        cue = render([chat], is_prompt=True)[0].rpartition(_EDGE)[2]
        before = render([[*chat, _REPLY]])[0].partition(_EDGE)[0].rpartition(_POLICY)[2]
        return before.removeprefix(common_start(before, ending)), cue


def _shared(start: str, text: str, position: int) -> int:
    """Counts the characters of `start` that the text has at that position."""
    is_whole = text.startswith(start, position)
    return len(start if is_whole else common_start(start, text[position : position + len(start)]))


def _marked(results: list[Message]) -> list[Message]:
    """Puts a mark where the first text starts, and another where the last one ends."""
    turns = list(results)
    text = turns[0]["content"]
    start = _inner(text)[0]
    turns[0] = {**turns[0], "content": text[:start] + _EDGE + text[start:]}
    text = turns[-1]["content"]
    end = _inner(text)[1]
    turns[-1] = {**turns[-1], "content": text[:end] + _EDGE + text[end:]}
    return turns


def _inner(text: str) -> tuple[int, int]:
    """A template may trim white space, or look for a user's own result tags, so marks go inside those."""
    inner = text.strip()
    start = len(text) - len(text.lstrip())
    if inner.startswith(_OPENING) and inner.endswith(_CLOSING):
        return start + len(_OPENING), start + len(inner) - len(_CLOSING)
    return start, start + len(inner)


def _outline(turn: Message) -> Message:
    """Keeps what a header may hold, such as a tool's name, and puts samples in place of the texts."""
    text = turn["content"]
    if turn["role"] != "assistant":
        start, end = _inner(text)
        return {**turn, "content": f"{text[:start]}c{text[end:]}"}
    outline = {key: value for key, value in turn.items() if key != REASONING}
    outline["content"] = _POLICY
    if "tool_calls" in turn:  # Gemma-4's template writes the text after the results, so only the calls are marked.
        outline["content"] = text.strip() and "c"
        outline["tool_calls"] = [with_function(call, _sample_function(call)) for call in turn["tool_calls"]]
    return outline


def _sample_function(call: Message) -> Message:
    labels = {key: value for key, value in function_of(call).items() if key in (*CALL_LABELS, "name")}
    return labels | {"arguments": {"d": _POLICY}}

"""Finds the tokens of a rendered chat that the policy wrote, for a reward such as DPO's that scores only those.

`ResponseStartFinder` finds where the response starts. `EnvironmentTokenFinder` finds the tokens that a tool or a user
wrote within a multi-turn response, including the chat template's header and footer around them:

    …</tool_call><|im_end|>  <|im_start|>user <tool_response>  72  </tool_response>…<|im_start|>assistant  It is 72.
    the policy's             header                                footer, up to the next reply            the policy's

A chat template is arbitrary code, so both classes render the chat with sentinel strings in it, and see where they land.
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
from sidebranch.text.tokenizing import BOUNDARY_TOKENS, TokenCache

# A random string to put in a message and search for in the rendered text. It is all digits, which Jinja filters such as
# `tojson` leave unchanged.
_SENTINEL = str(secrets.randbits(64))

# The random prefix of the four sentinel strings below, which are used in the same way.
_SECRET = str(secrets.randbits(64))
_POLICY, _EDGE, _NEXT, _TEXT = (f"{_SECRET}{number}" for number in range(4))
_REPLY = {"role": "assistant", "content": _NEXT}
_OPENING, _CLOSING = f"<{RESULT_TAG}>", f"</{RESULT_TAG}>"
_NOT_FOUND = "the chat template hides where its tools' results lie, so their tokens cannot be left out of its score"


class ResponseStartFinder:
    """Finds the index of a response's first token in the rendered chat, for any response to one prompt.

    `prompt` has its special tokens escaped. `text` and `ids` are the prompt rendered with `add_generation_prompt`, and
    its token ids.
    """

    def __init__(self, template: Template, prompt: Chat, text: str, ids: Ints) -> None:
        self._template = template
        self._prompt = prompt
        self._text = text
        self._ids = ids

    def find_start(self, response: Chat, text: str, ids: Ints, known: TokenCache) -> int:
        """Returns the index of the first token that contains any of the response's text.

        `text` and `ids` are the rendered prompt and response together, and their token ids.
        """
        opening, opening_ids = self._text, self._ids
        if (start := common_prefix(opening_ids, ids)) == len(opening_ids):
            return start
        if not text.startswith(opening) and not text.startswith(opening.removesuffix(self._generation_prompt)):
            # The chat template renders the prompt differently when this response follows, so find the prompt's end
            # again.
            opening = (
                self._around_end([*self._marked, *response], is_prompt=False, text=text)[0] + self._generation_prompt
            )
            [opening_ids] = self._template.encode([opening], is_prompt=True, known=known)
            start = common_prefix(opening_ids, ids)
        # A completed chat may lack the end of the generation prompt, such as an opening <think>. Then the response
        # starts where the token ids first differ.
        return self._after_merged_tokens(opening_ids, ids, start) if text.startswith(opening) else start

    @cached_property
    def _generation_prompt(self) -> str:
        """The text that the chat template writes after the prompt's last message, such as <|im_start|>assistant."""
        return self._around_end(self._marked, is_prompt=True, text=self._text)[1]

    @cached_property
    def _marked(self) -> Chat:
        """The prompt with a sentinel string appended to its last message, to locate that point in the rendered text.

        The sentinel goes before any trailing white space, which a chat template may trim.
        """
        *earlier, last = self._prompt
        text = last["content"].rstrip()
        return [*earlier, {**last, "content": text + _SENTINEL + last["content"][len(text) :]}]

    def _around_end(self, chat: Chat, is_prompt: bool, text: str) -> tuple[str, str]:
        """Splits the rendered chat `text` at the end of the prompt's last message.

        `chat` holds the messages behind `text`, with a sentinel string inserted at that point.
        """
        _, found, after = self._template.render_escaped([chat], is_prompt)[0].rpartition(_SENTINEL)
        if not (found and text.endswith(after)):
            raise InputError(
                "the chat template renders the prompt differently once a response follows, and where the response "
                "starts cannot be found; end the prompt in a user's turn, or give another chat_template"
            )
        return text.removesuffix(after), after

    def _after_merged_tokens(self, opening: Ints, ids: Ints, shared: int) -> int:
        """Returns the index of the response's first token, when BPE merges tokens across the end of the prompt.

        `opening` is the prompt tokenised alone, and `ids` is the prompt and response tokenised together. Their first
        `shared` ids are equal. Later tokens of `ids` that contain only prompt text are skipped.
        """
        first = max(shared - 1, 0)

        def length(tokens: Ints) -> int:
            return len(self._template.pieces.decode(tokens[first:], keep_special=True))

        ends = range(shared + 1, min(len(opening) + BOUNDARY_TOKENS, len(ids)) + 1)
        return shared + bisect_right(ends, length(opening), key=lambda end: length(ids[:end]))


class _Span(NamedTuple):
    """The character range, in a rendered chat, of consecutive tool or user messages within a response.

    The range extends past `end` for as long as the text matches `footer`, which is what the chat template writes
    between those messages and the next assistant reply.
    """

    last_turn: int
    start: int
    end: int
    footer: str = ""


class _Rendering(NamedTuple):
    response: Chat
    text: str
    spans: list[_Span]


class EnvironmentTokenFinder:
    """Finds the tokens of a multi-turn response that a tool or a user wrote, and not the policy.

    The messages that are passed in must have their special tokens escaped.
    """

    def __init__(self, template: Template) -> None:
        self._template = template
        self._starts: TokenCache = {}
        self._wholes: dict[int, _Rendering] = {}  # keyed by the `id()` of the response's first message
        self._frame = lru_cache(maxsize=None)(self._find_frame)

    def find_environment(self, prompt: Chat, response: Chat, text: str, ids: Ints) -> NDArray[np.bool_] | None:
        """Returns a [tokens] mask of the response's tool and user messages, or None if it has no such message."""
        if self._template.is_templated:
            spans = list(self._rendered_spans(len(prompt[-1]["content"]), text))
        else:
            spans = self._spans(prompt, response, text) if any(turn["role"] != "assistant" for turn in response) else []
        if not spans:
            return None
        starts = self._template.token_starts(text, ids, self._starts)
        ends = np.append(starts[1:], len(self._template.pieces.reveal(text)))
        is_environment = np.zeros(len(ids), np.bool_)
        edges = np.array(spans)  # [spans, 2]; each span's start and end, in characters
        for first, stop in zip(starts.searchsorted(edges[:, 0]), ends.searchsorted(edges[:, 1], "right"), strict=True):
            is_environment[first:stop] = True
        return is_environment

    def _rendered_spans(self, position: int, text: str) -> Iterator[tuple[int, int]]:
        """Yields the character range of each tool or user turn in already templated text, from `position` on.

        Each range runs from the turn's header to the end of the next assistant header.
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
        # If this response is a prefix of one seen earlier, and is rendered the same so far, reuse that one's ranges.
        is_cut = whole and whole.response[: len(response)] == response and response[-1]["role"] == "assistant"
        spans = [span for span in whole.spans if span.last_turn < len(response)] if whole and is_cut else []
        if not (whole and spans and text.startswith(whole.text[: spans[-1].end])):
            spans = list(self._find_spans(prompt, response, text))
            self._wholes.setdefault(id(response[0]), _Rendering(response, text, spans))
        return [(span.start, span.end + _shared(span.footer, text, span.end)) for span in spans]

    def _find_spans(self, prompt: Chat, response: Chat, text: str) -> Iterator[_Span]:
        marked = [*prompt[:-1], _marked(prompt[-1], "", _NEXT), *map(_with_edges, response)]
        before, _, rest = self._template.pieces.reveal(self._template.render_one_escaped(marked)).partition(_NEXT)
        # If the chat template cannot render a system message in mid-chat, its text was moved into the prompt.
        systems = [index for index, turn in enumerate(response) if turn["role"] in SYSTEM_ROLES]
        moved = set(systems[: before.count(_EDGE) // 2])
        # Splitting at the sentinels puts the texts of the tool and user messages at the odd indices.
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
        """Returns the text that the chat template writes before tool results, and between them and the next reply.

        `outline` is the JSON of a sample assistant message and its tool results. The third value returned is whether
        the template writes that assistant message's text after the tool results, as Gemma-4's does.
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
    """Returns the length of the common prefix of `start` and `text[position:]`."""
    is_whole = text.startswith(start, position)
    return len(start if is_whole else common_start(start, text[position : position + len(start)]))


def _with_edges(turn: Message) -> Message:
    return turn if turn["role"] == "assistant" else _marked(turn, _EDGE, _EDGE)


def _marked(turn: Message, first: str, last: str) -> Message:
    text = turn["content"]
    start, end = _inner(text)
    return {**turn, "content": text[:start] + first + text[start:end] + last + text[end:]}


def _inner(text: str) -> tuple[int, int]:
    """Returns the range of a message's text without its outer white space and any enclosing <tool_response> tags.

    Sentinel strings are inserted at the ends of this range, since a chat template may trim the white space or look for
    the tags.
    """
    inner = text.strip()
    start = len(text) - len(text.lstrip())
    if inner.startswith(_OPENING) and inner.endswith(_CLOSING):
        return start + len(_OPENING), start + len(inner) - len(_CLOSING)
    return start, start + len(inner)


def _outline(turn: Message) -> Message:
    """Replaces a message's texts by samples, but keeps fields that a turn header may show, such as a tool's name."""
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

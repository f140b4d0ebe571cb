"""Detects message text that a chat template drops. Responses that differ only there would get the same score.

A template is arbitrary code, so it is tested: each text in the chat is wrapped in two numbered sentinel strings, and
the chat is rendered. A text is lost if a sentinel is missing, or if the text between its sentinels has shrunk. Escaping
only lengthens text, so it does not count as a loss.
"""

import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sidebranch.errors import InputError
from sidebranch.text.chats import Chat
from sidebranch.text.messages import CALL_LABELS, REASONING, Message, function_of, is_plain, with_function
from sidebranch.text.rollout import PartKind, read_turn

# The sentinels' random prefix. It is all digits, which Jinja filters such as `tojson` leave unchanged.
_SECRET = str(secrets.randbits(64))
_SENTINEL = re.compile(rf"{_SECRET}(\d{{9}})")
# Text that a chat template may remove from a prompt without harm: white space, and switches such as /no_think, which
# SmolLM3's and Nemotron's templates consume.
_NOT_PROMPT_TEXT = re.compile(r"\s+|/(?:no_?think|think|system_override)")
_LONGEST_ENDING = 256  # The most characters that a chat template is expected to write after a response.
_ITS_REASONING, _ITS_CALLS = "reasoning", "tool calls"
_NULL_ARGUMENT = (
    "a tool call has a null argument, which is scored as it is; if Arrow padded the call with it, store the "
    "arguments as JSON text"
)


@dataclass(frozen=True, slots=True)
class _Part:
    name: str
    text: str
    turn: int


class DroppedTextCheck:
    """Checks that a chat template renders all of a chat's text. `reader` names the template in error messages."""

    def __init__(self, render: Callable[[Chat], str], reader: str = "the chat template") -> None:
        self._render, self._reader = render, reader
        # Whether the template has been shown to render a plain response in full. From then on, a substring search is
        # check enough. Before that it proves nothing, since a short response may match the template's own text.
        self._writes_text = False

    def check_response(self, prompt: Chat, response: Chat, rendered: str = "") -> tuple[str, ...]:
        """Raises if the chat template drops any text of the response. Dropped reasoning only returns a warning."""
        if is_simple := len(response) == 1 and is_plain(response[0]) and len(read_turn(response[0])) == 1:
            text = response[0]["content"]
            if self._writes_text and rendered.rfind(text.strip(), -len(text) - _LONGEST_ENDING) >= 0:
                return ()
        marks = _ChatWithSentinels(response)
        lost = self._find_lost([*prompt, *marks.chat], marks, lambda: [*prompt, *response])
        for part in lost:
            if part.name != _ITS_REASONING:
                place = f" in its turn {part.turn}" if len(response) > 1 else ""
                raise InputError(
                    f"{self._reader} leaves out its {part.name}{place}, or some of that ({part.text[:40]!r}), so "
                    "different responses would tie; give a chat_template that writes it, or rewrite the response"
                )
        self._writes_text |= is_simple and bool(marks.parts)
        hidden = f"{self._reader} leaves out a response's reasoning, so that is not scored"
        return ((hidden,) if lost else ()) + marks.notices

    def check_prompt(self, prompt: Chat, response: Chat, rendered: str = "") -> tuple[str, ...]:
        """Raises if the chat template drops any text of the prompt, except reasoning, which most templates drop by
        design.
        """
        # Search only before the response, which may repeat text that was dropped from the prompt.
        if _has_texts(prompt, rendered, len(rendered) - sum(len(turn["content"].strip()) for turn in response)):
            return ()
        marks = _ChatWithSentinels(prompt)
        for part in self._find_lost([*marks.chat, *response], marks, lambda: [*prompt, *response], _prompt_length):
            if part.name != _ITS_REASONING:
                raise InputError(
                    f"{self._reader} leaves out its prompt's {part.name}, or some of that ({part.text[:40]!r}), so the "
                    "model would not see it; give a chat_template that writes it, or rewrite the prompt"
                )
        return marks.notices

    def is_written(self, chat: Chat) -> bool:
        """Whether the chat template renders every text of `chat` but its reasoning. Raises if it rejects the chat."""
        marks = _ChatWithSentinels(chat)
        return all(part.name == _ITS_REASONING for part in self._find_lost(marks.chat, marks, lambda: chat))

    def _find_lost(
        self,
        marked: Chat,
        marks: "_ChatWithSentinels",
        unmarked: Callable[[], Chat],
        length: Callable[[str], int] = len,
    ) -> list[_Part]:
        try:
            rendered = self._render(marked)
        except InputError:
            # The template rejected a value with sentinels in it, such as a tool's name. Render the original chat
            # instead, and search the output for each text.
            rendered = self._render(unmarked())
            return [part for part in marks.parts if part.text not in rendered]
        found: dict[int, re.Match[str]] = {}
        for mark in _SENTINEL.finditer(rendered):
            found.setdefault(int(mark[1]), mark)
        ends = ((part, found.get(2 * number), found.get(2 * number + 1)) for number, part in enumerate(marks.parts))
        return [
            part
            for part, start, end in ends
            if not (start and end) or length(rendered[start.end() : end.start()]) < length(part.text)
        ]


class _ChatWithSentinels:
    """A copy of a chat with numbered sentinel strings around each text, to see which texts a chat template renders."""

    def __init__(self, chat: Chat) -> None:
        self.parts: list[_Part] = []
        self.notices: tuple[str, ...] = ()
        self.chat = [self._mark_turn(turn, number) for number, turn in enumerate(chat)]

    def _mark_turn(self, turn: Message, number: int) -> Message:
        self._turn = number
        marked = dict(turn)
        if turn["role"] == "assistant":
            marked["content"] = self._mark_reply(turn)
        else:
            marked["content"] = self._mark(turn["content"], f"{turn['role'][:20]} message")
        if REASONING in turn:
            marked[REASONING] = self._mark(turn[REASONING], _ITS_REASONING)
        if "tool_calls" in turn:
            marked["tool_calls"] = list(map(self._mark_call, turn["tool_calls"]))
        return marked

    def _mark_reply(self, turn: Message) -> str:
        """Wraps an assistant message's reasoning and its reply in separate sentinel strings.

        The <think> tags stay outside the sentinels, since chat templates look for those tags.
        """
        return "".join(
            part._replace(
                text=self._mark(part.text, _ITS_REASONING if part.kind is PartKind.REASONING else "text")
            ).written
            for part in read_turn(turn)
        )

    def _mark_call(self, call: Mapping[str, Any]) -> Mapping[str, Any]:
        function = function_of(call)
        return with_function(
            call, {key: value if key in CALL_LABELS else self._mark_value(value) for key, value in function.items()}
        )

    def _mark_value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._mark(str(key), _ITS_CALLS): self._mark_value(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._mark_value, value))
        if value is None:
            self.notices = (_NULL_ARGUMENT,)
        return self._mark(str(value), _ITS_CALLS)

    def _mark(self, text: str, name: str) -> str:
        """Wraps a text in two sentinel strings. Outer white space stays outside, since templates may trim it."""
        if not (inner := text.strip()):
            return text
        number = 2 * len(self.parts)
        start = len(text) - len(text.lstrip())
        self.parts.append(_Part(name, inner, self._turn))
        return f"{text[:start]}{_SECRET}{number:09}{inner}{_SECRET}{number + 1:09}{text[start + len(inner) :]}"


def _prompt_length(text: str) -> int:
    return len(_NOT_PROMPT_TEXT.sub("", text))


def _has_texts(chat: Chat, rendered: str, end: int) -> bool:
    """Whether the chat has no tool calls, and the text of each message appears, in order, in `rendered[:end]`."""
    position = 0
    for turn in chat:
        if (
            "tool_calls" in turn
            or (position := rendered.find(text := turn["content"].strip(), position, max(end, 0))) < 0
        ):
            return False
        position += len(text)
    return True

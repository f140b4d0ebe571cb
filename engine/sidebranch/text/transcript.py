"""Writes a chat as plain text, for a judge to read within one message."""

import re
from contextlib import suppress

from sidebranch.errors import InputError
from sidebranch.text.chats import Chat
from sidebranch.text.escaping import neutralise
from sidebranch.text.messages import Message
from sidebranch.text.rollout import CLOSING, OPENING, inline_reasoning
from sidebranch.text.template import Template
from sidebranch.text.tool_text import as_json, call_texts, escape_markers

_TURN = "turn"
_MARKER = re.compile(r"<<[^<>\s]+>>|<[^<>\s]+>|\[/?[A-Z_]+\]")


def transcript(chat: Chat, usual_role: str, tools: object = None) -> str:
    """One turn of the usual role is just its text. Any other chat has a tag around each turn."""
    turns = [("tools", as_json(tools))] if tools else []
    turns += [(turn["role"], _turn_text(turn)) for turn in escape_markers(chat)]
    turns = [(re.sub(r"\W", "", role), neutralise(text, [_TURN])) for role, text in turns]
    if [role for role, _ in turns] == [usual_role]:
        return turns[0][1]
    return "\n".join(f'<{_TURN} role="{role}">\n{text}\n</{_TURN}>' for role, text in turns)


def plain_markers(template: Template) -> list[str]:
    """Finds the turn markers that are not special tokens, as in DeepSeek's models and Zephyr. Any text can hold one."""
    chat = [{"role": role, "content": "a"} for role in ("system", "user", "assistant", "user")]
    found = set[str]()
    for start, end in (0, 4), (1, 4), (1, 2):
        with suppress(InputError):  # A template may refuse a system turn, or a second user's turn.
            found.update(_MARKER.findall(template.render(chat[start:end], is_prompt=True)))
    return sorted(marker for marker in found - {OPENING, CLOSING} if not template.pieces.has_special(marker))


def _turn_text(turn: Message) -> str:
    return "\n".join(filter(None, [inline_reasoning(turn), *call_texts(turn)]))

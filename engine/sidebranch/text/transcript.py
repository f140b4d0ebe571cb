"""Writes a chat as plain text, for a judge to read within one message."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress

from sidebranch.errors import InputError
from sidebranch.text.chats import Chat
from sidebranch.text.escaping import neutralise
from sidebranch.text.markers import CLOSING, OPENING
from sidebranch.text.messages import Message
from sidebranch.text.rollout import inline_reasoning
from sidebranch.text.template import Template
from sidebranch.text.tokenizing import Seam
from sidebranch.text.tool_text import as_json, call_texts, escape_markers

_TURN = "turn"
AFTER_TURN = Seam(f"\n</{_TURN}", ">")
_MARKER = re.compile(r"<<[^<>\s]+>>|<[^<>\s]+>|\[/?[A-Z_]+\]")


def transcript(chat: Chat, usual_role: str, tools: object = None) -> str:
    return joined_turns(
        written_turns([{"role": "tools", "content": as_json(tools)}, *chat] if tools else chat), usual_role
    )


def written_turns(chat: Chat, quote: Callable[[str], str] = str) -> list[tuple[str, str]]:
    """Returns each turn's role and text."""
    texts = (quote(neutralise(_turn_text(turn), [_TURN])) for turn in escape_markers(chat))
    return [(re.sub(r"\W", "", turn["role"]), text) for turn, text in zip(chat, texts, strict=True)]


def joined_turns(turns: Sequence[tuple[str, str]], usual_role: str) -> str:
    """One turn of the usual role is just its text. Any other chat has a tag around each turn."""
    if len(turns) == 1 and turns[0][0] == usual_role:
        return turns[0][1]
    return "\n".join([f'<{_TURN} role="{role}">\n{text}\n</{_TURN}>' for role, text in turns])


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

"""Writes tool calls, results and schemas as plain text, for a template or a model that has no format for them.

The tags used here are escaped in whatever a policy or a tool wrote, so no text can pose as a call or a result.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Flag, auto
from typing import Any

from sidebranch.text.chats import Chat
from sidebranch.text.markers import CALL_TAG, RESULT_TAG, THINK
from sidebranch.text.messages import CALL_LABELS, REASONING, RESULT_ROLES, Message, function_of
from sidebranch.text.rollout import has_reasoning
from sidebranch.text.tags import escape_tags

MARKERS = CALL_TAG, RESULT_TAG
_ENCLOSED = (*MARKERS, THINK)  # <think> is escaped too, since a template may drop all text before a </think>.


class AsText(Flag):
    """Which parts of a round are written as text. A round is a turn, with the tool results that follow it."""

    NOTHING = 0
    CALLS = auto()
    RESULTS = auto()
    BOTH = CALLS | RESULTS


class Escaped(str):
    """A turn's text whose untrusted parts are already escaped, so that its remaining tags must be left as they are."""


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def uses_tools(chat: Chat) -> bool:
    return any("tool_calls" in turn or turn["role"] in RESULT_ROLES for turn in chat)


def call_texts(turn: Message) -> list[str]:
    calls = (escape_tags(as_json(_fields(call)), _ENCLOSED) for call in turn.get("tool_calls", ()))
    return [f"<{CALL_TAG}>{call}</{CALL_TAG}>" for call in calls]


def result_text(turn: Message) -> str:
    return f"<{RESULT_TAG}>\n{escape_tags(turn['content'], _ENCLOSED)}\n</{RESULT_TAG}>"


def escape_markers(chat: Chat) -> Chat:
    """Escapes call and result tags in the policy's and the tools' text. Returns the same chat if there are none."""
    changed = {}
    for index, turn in enumerate(chat):
        if turn["role"] == "assistant" or turn["role"] in RESULT_ROLES:
            for field in "content", REASONING:
                text = turn.get(field, "")
                if not isinstance(text, Escaped) and (escaped := escape_tags(text, MARKERS)) != text:
                    changed[index] = turn = {**turn, field: escaped}
    return [changed.get(index, turn) for index, turn in enumerate(chat)] if changed else chat


def split_rounds(chat: Chat) -> list[list[Message]]:
    rounds: list[list[Message]] = []
    for turn in chat:
        if not rounds or turn["role"] not in RESULT_ROLES:
            rounds.append([])
        rounds[-1].append(turn)
    return rounds


def write_round(turns: Chat, as_text: AsText) -> list[tuple[Message, bool]]:
    """Returns each turn, rewritten as `as_text` asks, and whether it was rewritten."""
    return [(turn := _write_turn(given, as_text), turn is not given) for given in escape_markers(turns)]


def write_rounds(
    rounds: Iterable[tuple[Chat, AsText]], write: Callable[[Chat, AsText], list[tuple[Message, bool]]] = write_round
) -> Chat:
    """Joins rounds (a turn and its tool results) into a chat, writing calls or results as text where asked.

    A call is then appended to its turn's text, and a result becomes a user turn.

    A rewritten turn is merged with a neighbour of the same role, since many templates require alternating roles.
    """
    runs: list[list[Message]] = []
    was_written = False
    for turns, as_text in rounds:
        for turn, is_written in write(turns, as_text):
            if runs and (is_written or was_written) and _can_join(runs[-1][0], turn):
                runs[-1].append(turn)
            else:
                runs.append([turn])
                was_written = False
            was_written |= is_written
    return [{**run[0], "content": _lines(turn["content"] for turn in run)} if run[1:] else run[0] for run in runs]


def plain_turns(chat: Chat, tools: object = None) -> Chat:
    """Returns the chat with its tool calls, results and schemas written into the turns' text."""
    chat = with_tools(chat, tools)
    return write_rounds([(chat, AsText.BOTH)]) if uses_tools(chat) else escape_markers(chat)


def with_tools(chat: Chat, tools: object) -> Chat:
    return before_first_user(chat, [f"<tools>\n{as_json(tools)}\n</tools>"]) if tools else chat


def before_first_user(chat: Chat, texts: Sequence[str]) -> Chat:
    """Prepends texts to the first user turn. A chat with no user turn gets a new one, before its first reply."""
    if not (text := "\n\n".join(filter(str.strip, texts))):
        return chat
    roles = [turn["role"] for turn in chat]
    if "user" not in roles:
        at = roles.index("assistant") if "assistant" in roles else len(roles)
        return [*chat[:at], {"role": "user", "content": text}, *chat[at:]]
    at = roles.index("user")
    return [*chat[:at], {**chat[at], "content": f"{text}\n\n{chat[at]['content']}"}, *chat[at + 1 :]]


def _fields(call: Mapping[str, Any]) -> Mapping[str, Any]:
    function = function_of(call)
    keys = [key for key in ("name", "arguments") if key in function]
    return {key: function[key] for key in (*keys, *function) if key not in CALL_LABELS} or function


def _write_turn(turn: Message, as_text: AsText) -> Message:
    if turn["role"] in RESULT_ROLES and AsText.RESULTS in as_text:
        return {"role": "user", "content": _lines([result_text(turn), *call_texts(turn)])}
    if "tool_calls" in turn and AsText.CALLS in as_text:
        fields = {key: value for key, value in turn.items() if key != "tool_calls"}
        return fields | {"content": _lines([turn["content"], *call_texts(turn)])}
    return turn


def _can_join(first: Message, turn: Message) -> bool:
    if first["role"] != turn["role"]:
        return False
    has_own_fields = "tool_calls" in first or "tool_calls" in turn or turn["role"] in RESULT_ROLES
    is_reasoned = turn["role"] == "assistant" and has_reasoning(turn)
    return not (has_own_fields or is_reasoned)


def _lines(texts: Iterable[str]) -> str:
    return "\n".join(filter(None, texts))

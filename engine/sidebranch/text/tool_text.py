"""Writes tool calls, tool results and tool schemas as plain text, for a model whose chat template lacks a format for
them.

The text uses <tool_call> and <tool_response> tags. Those tags are escaped in whatever a policy or a tool wrote, so that
neither can forge a tool call or a result.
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
# The tags to escape inside a tool call or result. <think> is among them, since a chat template may drop all text before
# a </think>.
_ENCLOSED = (*MARKERS, THINK)


class AsText(Flag):
    """Whether a message's tool calls, the tool results that follow it, or both are written as plain text."""

    NOTHING = 0
    CALLS = auto()
    RESULTS = auto()
    BOTH = CALLS | RESULTS


class Escaped(str):
    """A message's text whose untrusted parts are already escaped. Its remaining tags are ours, and must stay."""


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
    """Escapes <tool_call> and <tool_response> tags in assistant and tool messages. Returns `chat` itself if it has
    none.
    """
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
    """Writes tool calls or results as plain text, as `as_text` asks. Returns each message with whether it changed."""
    return [(turn := _write_turn(given, as_text), turn is not given) for given in escape_markers(turns)]


def write_rounds(
    rounds: Iterable[tuple[Chat, AsText]], write: Callable[[Chat, AsText], list[tuple[Message, bool]]] = write_round
) -> Chat:
    """Builds a chat from rounds, each of which is a message and its tool results, with what to write as plain text.

    A tool call written as text is appended to its message, and a tool result becomes a user message. A rewritten
    message is merged with a neighbour of the same role, since many chat templates require alternating roles.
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
    """Returns the chat with its tool calls, results and schemas written into the messages as plain text."""
    chat = with_tools(chat, tools)
    return write_rounds([(chat, AsText.BOTH)]) if uses_tools(chat) else escape_markers(chat)


def with_tools(chat: Chat, tools: object) -> Chat:
    return before_first_user(chat, [f"<tools>\n{as_json(tools)}\n</tools>"]) if tools else chat


def before_first_user(chat: Chat, texts: Sequence[str]) -> Chat:
    """Prepends texts to the first user message. If there is none, one is added before the first assistant message."""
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

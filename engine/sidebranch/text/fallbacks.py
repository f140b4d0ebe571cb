"""Rewrites messages that a chat template would drop or reject, such as a system message or a tool call.

A template is arbitrary code, so what it supports is found by rendering sample chats with the same roles and fields. The
outcome does not depend on the messages' text, so a prompt is rewritten the same way for all its responses, whatever was
scored before.
"""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from itertools import pairwise, takewhile
from typing import Any

from sidebranch.errors import InputError
from sidebranch.text.chats import Chat, once_for_turns
from sidebranch.text.guard import DroppedTextCheck
from sidebranch.text.messages import RESULT_ROLES, SYSTEM_ROLES, Message, function_of, with_function
from sidebranch.text.rendering import SAMPLE, SENTINEL
from sidebranch.text.tool_text import (
    AsText,
    before_first_user,
    escape_markers,
    split_rounds,
    uses_tools,
    write_round,
    write_rounds,
)

_USER, _REPLY = SAMPLE
# A chat template that handles this many consecutive tool calls, tool results or system messages is assumed to handle
# any number.
_SEVERAL = 3
_SHAPES = 1024  # How many combinations of roles and fields have their rewrite cached.
_CALL = {"id": "1" * 9, "type": "function", "function": {"name": "c", "arguments": {"d": "e"}}}
_ROUND: Chat = [
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "c", "tool_call_id": _CALL["id"]},
]
_Rewrite = Callable[[Chat], Chat]


class Fallbacks:
    """Rewrites the system and tool messages that one chat template cannot express. `render` applies the template."""

    def __init__(self, render: Callable[[Chat], str]) -> None:
        self._guard = DroppedTextCheck(render)
        self._system_form = lru_cache(_SHAPES)(self._find_system_form)
        self._round_form = lru_cache(_SHAPES)(self._find_round_form)

    def rewrite(self, chats: Iterable[Chat], is_prompt: bool) -> list[Chat]:
        """Returns the chats in a form that the template renders in full. Shared messages are processed once."""
        outline_of, write = once_for_turns(_tools_outline), once_for_turns(write_round)
        escape = once_for_turns(escape_markers)

        def rewrite_one(chat: Chat) -> Chat:
            if _is_plain_chat(chat) and (chat[0]["role"] != "system" or self._writes_system):
                return chat
            rounds = split_rounds(chat := self.with_system_kept(chat))
            if any(forms := list(self._round_forms(rounds, is_prompt, outline_of))):
                return write_rounds(zip(rounds, forms, strict=True), write)
            escaped = [turn for turns in rounds for turn in escape(turns)]
            return escaped if escaped != chat and self._writes_tools_as_text else chat

        return list(map(rewrite_one, chats))

    def with_system_kept(self, chat: Chat) -> Chat:
        roles = [turn["role"] for turn in chat]
        if SYSTEM_ROLES.isdisjoint(roles):
            return chat
        first = tuple(takewhile(SYSTEM_ROLES.__contains__, roles))
        later = {(before == "user", role) for before, role in pairwise(roles[len(first) :]) if role in SYSTEM_ROLES}
        return self._system_form(first[:_SEVERAL], tuple(sorted(later)))(chat)

    @cached_property
    def _writes_system(self) -> bool:
        return self._system_form(("system",), ()) is list

    def _find_system_form(self, first: tuple[str, ...], later: tuple[tuple[bool, str], ...]) -> _Rewrite:
        chat: list[Message] = [*({"role": role, "content": "c"} for role in first), *SAMPLE]
        for follows_user, role in later:
            turn = {"role": role, "content": "c"}
            chat += [_USER, turn, _REPLY] if follows_user else [turn, *SAMPLE]
        forms: list[_Rewrite] = [list, _developer_as_system, partial(_move_system, 1), partial(_move_system, 0)]
        return next((form for form in forms if self._is_written(form(chat))), list)

    def _round_forms(
        self, rounds: list[list[Message]], is_prompt: bool, outline_of: Callable[[Chat], str]
    ) -> Iterable[AsText]:
        """Yields which tool calls or results must be written as plain text, because the chat template would lose them.

        There is one value for each round, which is a message and the tool results that follow it. A template may treat
        a round differently after another round, before an assistant message, or before a later user message.
        """
        roles = [turns[0]["role"] for turns in rounds] + (["assistant"] if is_prompt else [])
        last_user = max((index for index, role in enumerate(roles) if role == "user"), default=0)
        has_rounds = False
        for index, turns in enumerate(rounds):
            if not (outline := outline_of(turns)):
                yield AsText.NOTHING
                continue
            is_answered = roles[index + 1 : index + 2] == ["assistant"]
            follows_round = has_rounds and roles[index] == "assistant"
            yield self._round_form(outline, follows_round, is_answered, index < last_user)
            has_rounds = True

    def _find_round_form(self, outline: str, follows_round: bool, is_answered: bool, user_follows: bool) -> AsText:
        turns = json.loads(outline)
        before: list[tuple[Chat, AsText]] = [([_USER], AsText.NOTHING)] if turns[0]["role"] == "assistant" else []
        if follows_round:
            before.append((_ROUND, self._round_form(_tools_outline(_ROUND), False, True, user_follows)))
        after = [*([_REPLY] if is_answered else []), *(SAMPLE if user_follows else [])]
        forms = AsText.NOTHING, AsText.CALLS, AsText.RESULTS, AsText.BOTH
        written = (form for form in forms if self._is_written(write_rounds([*before, ([*turns, *after], form)])))
        return next(written, AsText.NOTHING)

    @cached_property
    def _writes_tools_as_text(self) -> bool:
        """Whether the chat template lacks a format for tool calls or results, so that we write them in XML tags.

        Only then could a message forge a tool call by containing <tool_call>, so only then are such tags escaped.
        """
        call = {"type": "function", "function": _CALL["function"]}
        turns: list[Message] = [{**_REPLY, "tool_calls": [call, call]}, *[{"role": "tool", "content": "c"}] * 2]
        return any(self._round_forms([turns, turns, [_REPLY]], False, _tools_outline))

    def _is_written(self, chat: Chat) -> bool:
        with suppress(InputError):
            return self._guard.is_written(chat)
        return False


def writes_tools(render: Callable[[Chat, Any], str], tools: list[Any]) -> bool:
    """Whether the template prints each tool's name, description and parameters, with or without a system message."""
    marked = list(map(_mark_tool, tools))
    count = json.dumps(marked, default=str).count(SENTINEL)
    for chat in SAMPLE, [{"role": "system", "content": "c"}, *SAMPLE]:
        try:
            if render(chat, marked).count(SENTINEL) < count:
                return False
        except InputError:
            # If the template rejects this chat even without tools, the tools are not the cause.
            with suppress(InputError):
                render(chat, None)
                return False
    return True


def _is_plain_chat(chat: Chat) -> bool:
    """Whether a chat has only text-only user and assistant messages, after at most one system message.

    An assistant message must also contain no "<", which could start a tag that needs escaping.
    """
    for index, turn in enumerate(chat):
        role = turn["role"]
        is_known = (
            "<" not in turn["content"] if role == "assistant" else role == "user" or (role, index) == ("system", 0)
        )
        if len(turn) > 2 or not is_known:
            return False
    return bool(chat)


def _mark_tool(tool: Any) -> Any:
    function = dict(function_of(tool))
    function |= {key: text + SENTINEL for key in ("name", "description") if isinstance(text := function.get(key), str)}
    for key in "parameters", "input_schema":
        if isinstance(schema := function.get(key), dict) and isinstance(schema.get("properties"), dict):
            properties = {f"{name}{SENTINEL}": value for name, value in schema["properties"].items()}
            function[key] = schema | {"properties": properties}
    return with_function(tool, function)


def _developer_as_system(chat: Chat) -> Chat:
    return [{**turn, "role": "system"} if turn["role"] == "developer" else turn for turn in chat]


def _move_system(kept: int, chat: Chat) -> Chat:
    """Moves the text of system messages into the first user message. The chat's first `kept` messages stay in place."""
    texts = [turn["content"] for turn in chat[kept:] if turn["role"] in SYSTEM_ROLES]
    others = [turn for turn in chat[kept:] if turn["role"] not in SYSTEM_ROLES]
    return before_first_user([*_developer_as_system(chat[:kept]), *others], texts)


def _tools_outline(turns: Chat) -> str:
    """Returns a cache key for the structure of a message and its tool results, or "" if no tools are involved.

    Empty tool results are given sample text. Otherwise a chat template that drops every result would seem to keep them.
    """
    if not uses_tools(turns):
        return ""
    filled = [{**turn, "content": "c"} if turn["role"] in RESULT_ROLES else turn for turn in turns[: 1 + _SEVERAL]]
    return json.dumps(list(map(_outline, filled)))


def _outline(value: Any, key: str = "") -> Any:
    """Replaces a message's values by samples, keeping only what a chat template may branch on.

    That is the field names, the roles, the type of a tool call's arguments, and the length of its id.
    """
    if key == "arguments" and isinstance(value, dict):
        return {"d": "e"} if value else {}
    if isinstance(value, dict):
        return {str(name): _outline(item, str(name)) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_outline, value[:_SEVERAL]))
    if key in ("role", "type"):
        return str(value)[:20]
    return "1" * min(len(str(value)), 10) if key.endswith("id") else str(value).strip() and "c"

"""Converts a call's prompts and responses into normalised chats, and finds the prompts and turns that rows share.

Every front end converts its input here.
"""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, TypeVar, overload

import numpy as np

from sidebranch.errors import Fault, InputError, RowError
from sidebranch.rows import Rows, each
from sidebranch.text.api_messages import clean_chat, is_item
from sidebranch.text.messages import Message, is_message, is_plain, kind_of, shows_padding
from sidebranch.text.variables import NO_VARIABLES, Variables

Chat = Sequence[Message]
Turns = str | Chat  # One prompt or one response. A single message is also accepted.

_SEQUENCES = (list, Sequence, np.ndarray)  # `list` comes first because isinstance checks it several times faster.

_Item = TypeVar("_Item")


class TextForm(Enum):
    """The form in which a call gives its prompts and responses."""

    CHAT = auto()
    TEMPLATED = auto()  # Both are already rendered by a chat template, and are used as they are.
    ROLLOUT = auto()  # The prompt is rendered, and the response is the policy's raw sample.


@dataclass(frozen=True, slots=True)
class Exchange:
    """One response with its prompt.

    Exchanges with equal prompts share one `prompt` object, and those with equal variables share one `variables` object.
    """

    prompt: Chat
    response: Chat
    variables: Variables = field(default_factory=dict)  # the chat template's variables, including the tools


@dataclass(frozen=True)
class Exchanges(Sequence[Exchange]):
    """The (prompt, response) pairs of one scoring call. Each `Exchange` object is created only when it is accessed.

    Creating them all up front would trigger a full garbage collection, which takes longer than the first engine step.
    """

    prompts: list[Chat]
    responses: list[Turns]
    variables: Sequence[Variables] = ()  # Empty if no row has template variables.

    def __len__(self) -> int:
        return len(self.responses)

    def select(self, indices: Sequence[int]) -> "Exchanges":
        columns: Any = self.prompts, self.responses, self.variables
        return Exchanges(*([column[index] for index in indices] if column else [] for column in columns))

    @overload
    def __getitem__(self, index: int) -> Exchange: ...
    @overload
    def __getitem__(self, index: slice) -> "Exchanges": ...
    def __getitem__(self, index: int | slice) -> "Exchange | Exchanges":
        if isinstance(index, slice):
            return Exchanges(self.prompts[index], self.responses[index], self.variables[index])
        response = self.responses[index]
        chat = [{"role": "assistant", "content": response}] if isinstance(response, str) else response
        return Exchange(self.prompts[index], chat, self.variables[index] if self.variables else NO_VARIABLES)


def is_one(value: Any) -> bool:
    """Whether the value is a single prompt or response, as opposed to a list of them."""
    if _is_list(value):
        return isinstance(value, str) or (len(value) > 0 and is_message(value[0]))
    return _role_of(value) is not None


def is_one_response(value: Any) -> bool:
    """Whether the value is a single response, given where a list of responses is expected.

    A list of assistant messages is several responses, as an API's choices are. Any other list of messages is a chat.
    """
    if isinstance(value, str) or not _is_list(value):
        return is_one(value)
    return all(map(is_message, value)) and any(_role_of(message) != "assistant" for message in value)


def as_chat(value: Any, role: str, name: str) -> Chat:
    """Cleans a chat or one message, or wraps a string as one turn of `role`. `name` identifies it in errors."""
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    if not _is_list(value):
        if _role_of(value) is None and not is_item(value):
            raise InputError(f"{name} must be a string or a list of role/content messages, not {kind_of(value)}")
        value = [value]
    if not len(value):
        raise InputError(f"{name} is an empty list")
    if type(value) is list and all(map(is_plain, value)):
        return value
    return clean_chat(value, isinstance(value, np.ndarray) or any(map(shows_padding, value)), name)


def as_response(value: object, prompt: Chat, name: str) -> Chat:
    """Returns a response as a chat, without the copy of the prompt that preference data sets often put before it."""
    chat = as_chat(value, "assistant", name)
    if len(chat) > len(prompt) and list(chat[: len(prompt)]) == list(prompt):
        chat = chat[len(prompt) :]
    if chat[0]["role"] != "assistant":
        raise InputError(f"{name} must start with an assistant turn, but its role is {chat[0]['role']!r}")
    return chat


def split_last_turn(messages: Any) -> tuple[Chat, Chat]:
    chat = as_chat(messages, "user", "messages")
    if len(chat) < 2 or chat[-1]["role"] != "assistant":
        raise InputError("messages must hold a prompt, and end in an assistant turn")
    return chat[:-1], chat[-1:]


def pair_up(
    prompts: Turns | Iterable[Turns], responses: Iterable[Turns]
) -> tuple[Exchanges, dict[int, RowError], dict[int, RowError]]:
    """Validates a call's prompts and responses, and pairs them. Each distinct prompt is cleaned once.

    Also returns the prompts' errors and the responses' errors, by row index. An invalid prompt or response is replaced
    by an empty one. Keep this function cheap: it runs on every response before the engine's first step.
    """
    if is_one_response(responses):
        raise InputError("responses must be a list of responses; put a single string or chat in a list")
    response_list = _as_list(responses, "responses")
    prompt_list = [prompts] * len(response_list) if is_one(prompts) else _as_list(prompts, "prompts")
    if len(prompt_list) != len(response_list):
        raise InputError(
            f"got {len(prompt_list)} prompts for {len(response_list)} responses; "
            "give one prompt for all, not in a list, or a list with one for each"
        )
    exchanges = Exchanges([], [])
    prompt_errors = {}
    response_errors = {}
    by_identity: dict[object, Chat | RowError] = {}
    by_value: dict[tuple[str, ...], Chat] = {}
    blank = [{"role": "user", "content": ""}]
    for index, (prompt, response) in enumerate(zip(prompt_list, response_list, strict=True)):
        if (chat := by_identity.get(identity := prompt if isinstance(prompt, str) else id(prompt))) is None:
            try:
                chat = as_chat(prompt, "user", "its prompt")
                chat = by_identity[identity] = by_value.setdefault(chat_key(chat), chat)
            except InputError as error:
                chat = by_identity[identity] = RowError(str(error), Fault.DATA)
        if isinstance(chat, RowError):
            prompt_errors[index], chat = chat, blank
        try:
            exchanges.responses.append(response if isinstance(response, str) else as_response(response, chat, "it"))
        except InputError as error:
            response_errors[index] = RowError(str(error))
            exchanges.responses.append("")
        exchanges.prompts.append(chat)
    return exchanges, prompt_errors, response_errors


def chat_key(chat: Chat) -> tuple[str, ...]:
    """Returns a key that is equal for equal chats. Sorting by it puts chats that start alike next to each other."""
    key: list[str] = []
    for message in chat:
        if len(message) == 2:
            key += message["role"], message["content"], ""
            continue
        try:
            fields = json.dumps(message, default=lambda value: [type(value).__name__, id(value)])
        except (TypeError, ValueError, RecursionError):  # A message that is not JSON-serialisable is keyed by identity.
            fields = str(id(message))
        key += message["role"], message["content"], fields
    return tuple(key)


def count_characters(chat: Chat) -> int:
    """Estimates the number of characters in a chat, including its reasoning and its tool calls."""
    return sum(len(turn["content"]) if len(turn) == 2 else sum(map(len, map(str, turn.values()))) for turn in chat)


def common_start(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 These are texts, and not paths.


def well_formed(text: str) -> str:
    """Replaces any lone surrogate, which tokenizers reject, by U+FFFD, as decoding does with invalid bytes."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def joined_text(chat: Chat) -> str:
    return "".join(turn["content"] for turn in chat)


def printable(text: str) -> str:
    """Puts a text on one line, and escapes control characters, so that it is safe to print to a terminal."""
    line = " ".join(text.split())
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)


def _as_list(values: object, name: str) -> list[Any]:
    if not isinstance(values, Iterable) or isinstance(values, Mapping | bytes | set):
        raise InputError(f"{name} must be a list, not {kind_of(values)}")
    return list(values)


def _role_of(value: object) -> object:
    if isinstance(value, dict | Mapping):
        return value.get("role")
    return getattr(value, "role", None) if is_message(value) else None


def _is_list(value: Any) -> bool:
    return isinstance(value, _SEQUENCES) and not isinstance(value, bytes) and getattr(value, "ndim", 1) > 0


def longest_rows(exchanges: Rows[Exchange]) -> Sequence[int]:
    """Returns, for each row, the index of the longest row whose response starts with this row's turns.

    A row that no other row extends gets its own index.

    `score_turns` makes a row of each prefix of a rollout, and those rows share their prompt and message objects.
    """
    rollouts = {at: row for at, row in enumerate(exchanges) if not isinstance(row, RowError) and len(row.response) > 1}
    if not rollouts:
        return range(len(exchanges))
    longest = {_rollout_key(row): at for at, row in sorted(rollouts.items(), key=lambda item: len(item[1].response))}

    def find(index: int, row: Exchange | RowError) -> int:
        if isinstance(row, RowError) or (whole := longest.get(_rollout_key(row))) is None:
            return index
        return whole if rollouts[whole].response[: len(row.response)] == row.response else index

    return [find(index, row) for index, row in enumerate(exchanges)]


def map_turns(
    function: Callable[[Exchange], Sequence[_Item]], exchanges: Rows[Exchange]
) -> list[Sequence[_Item] | RowError]:
    """Maps each exchange to one item per response turn, calling `function` only once for each rollout.

    A row that is a prefix of a longer rollout gets the first items of that rollout's list.

    The item for a turn must not depend on later turns.
    """
    if isinstance(longest := longest_rows(exchanges), range):
        return each(function, exchanges)
    wholes = sorted(set(longest))
    items = dict(zip(wholes, each(function, [exchanges[index] for index in wholes]), strict=True))
    return each(lambda row, turns: turns[: len(row.response)], exchanges, map(items.get, longest))


def once_for_turns(function: Callable[..., _Item]) -> Callable[..., _Item]:
    """Memoises a function by the ids of the messages in its first argument.

    The cache holds a reference to those messages, so that their ids cannot be reused.
    """
    results: dict[tuple[object, ...], tuple[Chat, _Item]] = {}

    def remembered(turns: Chat, *others: object) -> _Item:
        if (found := results.get(key := (*map(id, turns), *others))) is None:
            found = results[key] = turns, function(turns, *others)
        return found[1]

    return remembered


def _rollout_key(row: Exchange) -> tuple[int, int]:
    return id(row.prompt), id(row.response[0])

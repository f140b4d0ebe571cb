"""Validates the prompts and responses that a caller passes, and converts each into a list of chat messages.

The Python API, the commands and the server all use this module. It also finds the prompts and messages that several
responses share, so that those are processed once.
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
Turns = str | Chat  # One prompt or one response: a string, a list of messages, or a single message.

_SEQUENCES = (list, Sequence, np.ndarray)  # `list` comes first because isinstance checks it several times faster.

_Item = TypeVar("_Item")


class TextForm(Enum):
    """Whether the prompts and responses to score are chat messages, or text that a chat template already rendered."""

    CHAT = auto()
    TEMPLATED = auto()  # Both are already rendered by a chat template, and are used as they are.
    # The prompt is rendered by a chat template, and the response is the raw text that the policy generated.
    ROLLOUT = auto()


@dataclass(frozen=True, slots=True)
class Exchange:
    """One (prompt, response) pair to score.

    Pairs with equal prompts hold the same `prompt` object, and likewise for `variables`, so `id()` can serve as a cache
    key.
    """

    prompt: Chat
    response: Chat
    variables: Variables = field(default_factory=dict)  # Variables for the chat template, such as `tools`.


@dataclass(frozen=True)
class Exchanges(Sequence[Exchange]):
    """A batch of (prompt, response) pairs, stored as parallel lists. An `Exchange` is built only when it is indexed.

    Building them all up front would trigger a full garbage collection, which takes longer than the first forward pass.
    """

    prompts: list[Chat]
    responses: list[Turns]
    variables: Sequence[Variables] = ()  # The chat template's variables for each pair, or empty if no pair has any.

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
    """Whether the caller passed a single response where a list of responses is expected.

    A list of only assistant messages counts as several responses, like the `choices` of OpenAI's API. Any other list of
    messages is one multi-turn response.
    """
    if isinstance(value, str) or not _is_list(value):
        return is_one(value)
    return all(map(is_message, value)) and any(_role_of(message) != "assistant" for message in value)


def as_chat(value: Any, role: str, name: str) -> Chat:
    """Converts a string, one message or a list of messages into a list of normalised messages.

    A string becomes one message with the given `role`. `name` identifies the value in error messages.
    """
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
    """Converts a response into a list of messages.

    Preference datasets often repeat the prompt's messages at the start of a response, so such a copy is removed.
    """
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
    """Validates the prompts and responses, and pairs each response with its prompt.

    Also returns the prompts' errors and the responses' errors, by response index. An invalid prompt or response is
    replaced by an empty one. Each distinct prompt is normalised once. Keep this function fast: it runs on every
    response before the first forward pass.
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
    """Returns a hashable key that is equal for equal chats. Sorting by it puts chats with a common prefix together."""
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
    """Joins a text's lines and escapes its control characters, so that it is safe to print to a terminal."""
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
    """Finds the responses that are prefixes of a longer multi-turn response in the same batch.

    Returns, for each response, the index of the longest one that starts with the same messages, or else its own index.
    `score_turns` creates such prefixes, one for each turn, and they share their prompt and message objects.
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
    """Applies `function`, which returns one item per response message, to each (prompt, response) pair.

    If a response is a prefix of a longer one in the batch, `function` runs only on the longer one, and the prefix gets
    the first items. So the item for a message must not depend on later messages.
    """
    if isinstance(longest := longest_rows(exchanges), range):
        return each(function, exchanges)
    wholes = sorted(set(longest))
    items = dict(zip(wholes, each(function, [exchanges[index] for index in wholes]), strict=True))
    return each(lambda row, turns: turns[: len(row.response)], exchanges, map(items.get, longest))


def once_for_turns(function: Callable[..., _Item]) -> Callable[..., _Item]:
    """Memoises a function whose first argument is a list of messages, using the messages' `id()` as the key.

    The cache keeps those messages alive, so that Python cannot reuse their ids.
    """
    results: dict[tuple[object, ...], tuple[Chat, _Item]] = {}

    def remembered(turns: Chat, *others: object) -> _Item:
        if (found := results.get(key := (*map(id, turns), *others))) is None:
            found = results[key] = turns, function(turns, *others)
        return found[1]

    return remembered


def _rollout_key(row: Exchange) -> tuple[int, int]:
    return id(row.prompt), id(row.response[0])

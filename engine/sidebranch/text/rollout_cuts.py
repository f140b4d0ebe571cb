"""Truncates a multi-turn rollout so that long filler text cannot push out a tool call or the last reply.

Tool and user messages are shortened first, from their middles; then the reasoning; then the policy's longest texts.
Each of these three classes gets a "width", which is the most characters that any one text of the class keeps.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby, islice
from itertools import count as count_from
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from sidebranch.text.chats import Chat
from sidebranch.text.messages import REASONING, Message, function_of, with_function
from sidebranch.text.rollout import PartKind, TurnPart, read_flat, text_of
from sidebranch.text.tokenizing import CHARACTERS_PER_TOKEN, LIKELY_CHARACTERS_PER_TOKEN
from sidebranch.text.tool_text import call_texts

_ELLIPSIS = "\N{HORIZONTAL ELLIPSIS}"
_MIN_TEXT = 32  # Whole turns are dropped rather than shortening the policy's texts below this many characters.
# A tool's name or an argument's name keeps at least this many characters. To leave room for the name, a tool call that
# is written in a message's text keeps this many more characters than a reply does.
_MIN_NAME = 64
_CHARACTERS_PER_FIELD = 8  # A JSON object that is truncated to N characters keeps its first N // 8 fields.
_INTERPOLATIONS = 5  # The search in `_most_characters_each` interpolates for up to this many guesses, and then bisects.

# The most characters that one reply, reasoning block or tool result keeps. Tool calls use the replies' limit.
_Widths = Mapping[PartKind, int]
_Span = Callable[[str, int], tuple[int, int]]
# One tool call or reply of the policy, as (index of the turn, index of the tool call in that turn).
_Action = tuple[int, int]


@dataclass(frozen=True)
class _Turn:
    """One turn of a rollout: a whole message, or a section of a message that holds a whole rollout as text."""

    source: int  # the index, in the response, of the message that this turn came from
    message: Message
    parts: Sequence[TurnPart]
    calls: Sequence[Mapping[str, Any]] = ()

    @property
    def is_policy(self) -> bool:
        return bool(self.message["role"] == "assistant")


def is_one_text(response: Chat) -> bool:
    """Whether a response is a single reply with no reasoning or tool calls, so that truncation simply drops its end."""
    turn = response[0]
    return len(response) == 1 and REASONING not in turn and "tool_calls" not in turn and len(read_flat(turn)) == 1


def fit_rollout(
    response: Chat, count: Callable[[Chat], int], limit: int, unbroken: _Span = lambda _, at: (at, at)
) -> Chat:
    """Truncates a multi-turn response until `count`, which counts its tokens, is within `limit`.

    If even the shortest form is over the limit, that form is returned. The search starts from the shortest form, so
    little more text than fits is ever tokenised. `unbroken(text, position)` returns the character range at that
    position that must not be split, such as a special token.
    """
    # Every text keeps at least one character, since some chat templates reject an empty message.
    widths = dict.fromkeys((PartKind.REPLY, PartKind.REASONING, PartKind.ENVIRONMENT), 1)
    cut = partial(_cut, unbroken=unbroken)
    turns = _drop_turns_to_fit(
        [turn for source, message in enumerate(response) for turn in _turns_in(source, message)],
        lambda kept: count(cut(kept, {**widths, PartKind.REPLY: _MIN_TEXT})) <= limit,
    )

    def count_with(kind: PartKind, width: int) -> int:
        return count(cut(turns, {**widths, kind: width}))

    for kind, lengths in _lengths(turns).items():
        widths[kind] = _most_characters_each(lengths, partial(count_with, kind), limit)
        if widths[kind] < lengths.max():
            break
    return cut(turns, widths)


def most_that_fit(total: int, fits: Callable[[int], bool]) -> int:
    """Returns the largest n up to `total` for which `fits(n)` holds, or 0.

    The search grows from small n, because `fits` is slow for large n.
    """
    low, high = 0, min(16, total)
    while low < high and fits(high):
        low, high = high, min(4 * high, total)
    return low + bisect_left(range(low + 1, high), True, key=lambda number: not fits(number))


def _turns_in(source: int, message: Message) -> list[_Turn]:
    """Splits a message that may hold a whole rollout as text: after each tool result, and between two tool calls."""
    runs: list[list[TurnPart]] = [[]]
    for part in read_flat(message):
        kinds = [each.kind for each in runs[-1]]
        if PartKind.ENVIRONMENT in kinds or (part.kind is PartKind.CALL and PartKind.CALL in kinds):
            runs.append([])
        runs[-1].append(part)
    *earlier, last = runs
    return [
        *(_Turn(source, message, run) for run in earlier),
        _Turn(source, message, last, message.get("tool_calls", ())),
    ]


def _drop_turns_to_fit(turns: list[_Turn], fits: Callable[[list[_Turn]], bool]) -> list[_Turn]:
    """Drops whole turns and tool calls, but only if the rollout is too long even with every text at its shortest."""
    actions = _by_importance(turns)
    most_answers = max(0 if is_policy else len(list(run)) for is_policy, run in groupby(turns, attrgetter("is_policy")))

    def keep(more: int) -> list[_Turn]:
        return _with_actions(turns, actions[: 1 + more], more)

    total = max(len(actions), most_answers) - 1
    kept = most_that_fit(total, lambda more: fits(keep(more)))
    return turns if kept == total else keep(kept)


def _by_importance(turns: Sequence[_Turn]) -> list[_Action]:
    """Lists the policy's tool calls and replies, from the most to the least important to keep when truncating.

    The rollout's last one comes first, then one copy of each distinct tool call, then repeated calls and earlier
    replies. Within each class, those nearest the middle of the rollout come last.
    """
    calls = {
        (index, number): call
        for index, turn in enumerate(turns)
        if turn.is_policy
        for number, call in enumerate(call_texts({"tool_calls": turn.calls}) or [text_of(turn.parts, PartKind.CALL)])
    }
    distinct = set({call: action for action, call in calls.items() if call}.values())
    *earlier, last = calls
    ranks = {action: (action not in distinct, min(at + 1, len(earlier) - at)) for at, action in enumerate(earlier)}
    return [last, *sorted(earlier, key=ranks.__getitem__)]


def _with_actions(turns: Sequence[_Turn], actions: Sequence[_Action], more_answers: int) -> list[_Turn]:
    """Returns the turns that hold the tool calls and replies in `actions`, each followed by its tool result or user
    turn.

    Up to `more_answers` further tool or user turns are kept after each assistant turn.
    """
    kept = []
    for index, own in groupby(sorted(actions), itemgetter(0)):
        turn = turns[index]
        numbers = [number for _, number in own]
        end = next((at for at in range(index + 1, len(turns)) if turns[at].is_policy), len(turns))
        answers = turns[index + 1 : end]
        if len(numbers) < len(turn.calls):
            turn = replace(turn, calls=[turn.calls[number] for number in numbers])
            answers = [answers[number] for number in numbers if number < len(answers)]
        kept += [turn, *answers[: len(numbers) + more_answers]]
    return kept


def _lengths(turns: Sequence[_Turn]) -> dict[PartKind, np.ndarray]:
    """Returns the character counts of the rollout's replies, reasoning blocks and tool results, in that order of
    priority.
    """
    lengths: dict[PartKind, list[int]] = {
        kind: [1] for kind in (PartKind.REPLY, PartKind.REASONING, PartKind.ENVIRONMENT)
    }

    for turn in turns:
        lengths[PartKind.REASONING].append(len(turn.message.get(REASONING, "")))
        lengths[PartKind.REPLY] += (length for call in turn.calls for length in _argument_lengths(call))
        for part in turn.parts:
            lengths.get(part.kind, lengths[PartKind.REPLY]).append(len(part.text))
    return {kind: np.array(values) for kind, values in lengths.items()}


def _most_characters_each(lengths: np.ndarray, count: Callable[[int], int], limit: int) -> int:
    """Finds how many characters each text may keep, so that the rollout's tokens come within about 1% below `limit`.

    `lengths` holds the texts' full lengths, and `count(n)` is the number of tokens if each text keeps n characters. The
    search assumes that tokens grow roughly in proportion to characters.
    """
    if (longest := min(int(lengths.max()), limit * CHARACTERS_PER_TOKEN)) == 1:
        return 1

    def size(width: int) -> int:
        return int(np.minimum(lengths, width).sum())

    def width_for(characters: float, below: int) -> int:
        return low + 1 + bisect_right(range(low + 2, below), characters, key=size)

    low, low_count = 1, count(1)
    high, high_count = longest + 1, 0
    room = (limit - low_count) * LIKELY_CHARACTERS_PER_TOKEN
    for guess in count_from():
        if low + 1 == high or low_count > limit or (high_count and limit - low_count <= limit // 128):
            break
        if not high_count:
            width = width_for(size(low) + (room << guess), high)
        elif guess < _INTERPOLATIONS:
            share = (limit - limit // 256 - low_count) / (high_count - low_count)
            width = width_for(size(low) + share * (size(high) - size(low)), high)
        else:
            width = (low + high) // 2
        if (tokens := count(width)) <= limit:
            low, low_count = width, tokens
        else:
            high, high_count = width, tokens
    return low


def _cut(turns: Sequence[_Turn], widths: _Widths, unbroken: _Span) -> Chat:
    chat = []
    for _, group in groupby(turns, attrgetter("source")):
        own = list(group)
        message = {key: value for key, value in own[0].message.items() if key != "tool_calls"}
        message["content"] = "".join(_cut_part(part, widths, unbroken) for turn in own for part in turn.parts)
        if REASONING in message:
            message[REASONING] = message[REASONING][: widths[PartKind.REASONING]]
        if own[-1].calls:
            message["tool_calls"] = [_cut_call(call, widths[PartKind.REPLY]) for call in own[-1].calls]
        chat.append(message)
    return chat


def _cut_part(part: TurnPart, widths: _Widths, unbroken: _Span) -> str:
    text = part.text
    width = widths[PartKind.REPLY] + _MIN_NAME if part.kind is PartKind.CALL else widths[part.kind]
    if len(text) > width and part.kind is PartKind.ENVIRONMENT:
        text = (
            text[: unbroken(text, width // 2)[0]] + _ELLIPSIS + text[unbroken(text, len(text) - (width - 1) // 2)[1] :]
        )
    elif len(text) > width:
        text = text[: unbroken(text, width)[0]]
    return part.opening + text + part.closing


def _argument_lengths(call: Mapping[str, Any]) -> list[int]:
    """Returns a tool call's number of arguments, and the character counts of its names and values.

    `_cut_call` leaves the call unchanged if its `width` is at least the largest of these.
    """
    function = dict(function_of(call))
    arguments = function.pop("arguments") if isinstance(function.get("arguments"), dict) else {}
    return [len(arguments), *map(_size, (*function.values(), *arguments, *arguments.values()))]


def _cut_call(call: Mapping[str, Any], width: int) -> Mapping[str, Any]:
    """Truncates a tool call to at most `width` arguments, of about `width` characters each, however they are nested.

    Every argument keeps its start, so a long argument cannot push out another. This applies to responses. A tool call
    in a prompt loses its earliest values first, in `truncation.py`.
    """
    name_width = max(width, _MIN_NAME)
    function = {}
    for field, value in function_of(call).items():
        if field == "arguments" and isinstance(value, dict):
            items = islice(value.items(), width)
            function[field] = {_cut_value(key, name_width): _cut_value(item, width) for key, item in items}
        else:
            function[field] = _cut_value(value, width if field == "arguments" else name_width)
    return with_function(call, function)


def _cut_value(value: Any, width: int) -> Any:
    """Truncates a JSON value to about `width` characters.

    A list keeps its first items, and an object divides the characters equally among its fields.
    """
    if isinstance(value, str):
        return value[:width]
    if not isinstance(value, list | dict) or _size(value, width) <= width:
        return value
    if isinstance(value, dict):
        items = list(islice(value.items(), width // _CHARACTERS_PER_FIELD))
        share = width // max(len(items), 1)
        return {_cut_value(key, max(share, _MIN_NAME)): _cut_value(item, share) for key, item in items}
    kept = []
    for item in value:
        if width <= 0:
            break
        kept.append(_cut_value(item, width))
        width -= _size(kept[-1]) + 1
    return kept


def _size(value: Any, most: float = math.inf) -> int:
    """Estimates the number of characters in a JSON value. Counting stops once the total is over `most`."""
    if not isinstance(value, list | dict):
        return len(str(value))
    size = 0
    for item in chain.from_iterable(value.items()) if isinstance(value, dict) else value:
        if (size := size + 1 + _size(item, most - size)) > most:
            break
    return size

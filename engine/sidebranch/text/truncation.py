"""Truncates prompts and responses, for `overflow="truncate"`.

Every reward follows one rule: a prompt keeps its end, in at most `prompt_room` tokens, and a response keeps its start.
A response with reasoning or tool calls is truncated by `rollout_cuts.py` instead. The rule is applied in three ways,
because models take their input in three forms:

- `fit_prompt`, `fit_response` and `shorten_text` serve a chat template, which may add, drop or merge tokens. So they
  render and tokenise each candidate again, until one fits.
- `keep_tokens` serves a plain text that is inserted into many questions to a judge. The text is tokenised once, and
  the caller leaves a few tokens spare.
- `fit_pair` serves a BERT-style model. Its two texts are tokenised separately, so their token ids are simply sliced.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from sidebranch.errors import InputError
from sidebranch.planning.request import Ints
from sidebranch.text.chats import Chat, joined_text, well_formed
from sidebranch.text.messages import REASONING, Message, function_of, with_function
from sidebranch.text.rollout_cuts import fit_rollout, is_one_text, most_that_fit
from sidebranch.text.template import Template
from sidebranch.text.tokenizing import CHARACTERS_PER_TOKEN, LIKELY_CHARACTERS_PER_TOKEN, PieceTokenizer, TokenCache

REMEDY = 'shorten it, or pass --overflow truncate (in Python, overflow="truncate")'
TOO_MANY_CHARACTERS = f"over {CHARACTERS_PER_TOKEN} characters for each allowed token"


_Items = TypeVar("_Items", str, Ints)
_Count = Callable[[Chat], int]
_DROPPED: Any = object()  # Stands in for a message's text or a tool argument that truncation removes entirely.


def prompt_room(limit: int) -> int:
    """Returns the most tokens that a truncated prompt keeps, when prompt and response together may have `limit`."""
    return limit * 3 // 4


def keep_side(items: _Items, length: int, keep_end: bool) -> _Items:
    """Returns the first `length` characters or token ids, or with `keep_end` the last."""
    return items[max(len(items) - length, 0) :] if keep_end else items[:length]


def fit_pair(prompt: Ints, response: Ints, limit: int) -> tuple[Ints, Ints]:
    """Truncates the token ids of a prompt and a response to `limit` in total, for a BERT-style model.

    The prompt loses its start first, down to `prompt_room` tokens. Then the response loses its end.
    """
    kept = keep_side(prompt, max(prompt_room(limit), limit - len(response)), keep_end=True)
    return kept, response[: limit - len(kept)]


def fit_prompt(template: Template, prompt: Chat, limit: int, known: TokenCache) -> Chat:
    """Truncates a chat prompt so that it leaves room for a response, when the two together may have `limit` tokens."""
    count = partial(template.count, is_prompt=True, known=known)
    with suppress(InputError):
        return drop_oldest(template, prompt, count, prompt_room(limit))
    # The tool schemas, which are never truncated, may exceed the prompt's usual share of the limit.
    return drop_oldest(template, prompt, count, limit * 15 // 16)


def drop_oldest(template: Template, prompt: Chat, count: _Count, limit: int) -> Chat:
    """Truncates a prompt to `limit` tokens if it has more, dropping its oldest text first."""
    lead = int(prompt[0]["role"] == "system")
    pairs = range(max(len(prompt) - lead - 1, 0) // 2)
    has_results = any(turn["role"] == "tool" for turn in prompt)

    def without(dropped: int) -> Chat:
        start = lead + 2 * dropped
        return [*prompt[:lead], *(_agent_turns_from(prompt, start) if has_results else prompt[start:])]

    # In a chat of very many turns, the turn headers alone may take over half of the limit. Then drop the oldest (user,
    # assistant) pairs whole, before shortening any text.
    kept = most_that_fit(len(pairs), lambda kept: count(_emptied(without(len(pairs) - kept))) <= limit // 2)
    if kept < len(pairs):
        few = most_that_fit(len(pairs), lambda kept: count(_emptied(without(len(pairs) - kept))) <= limit)
        if few == len(pairs) and _shorten(template, prompt, count, limit, keep_end=True) is prompt:
            return prompt
        prompt = without(len(pairs) - kept)
    return _shorten(template, prompt, count, limit, keep_end=True)


def fit_response(template: Template, prompt: Chat, response: Chat, limit: int, known: TokenCache) -> Chat:
    """Truncates a response so that it fits in `limit` tokens with its prompt. `known` caches the prompt's token ids."""
    return shorten_response(template, response, lambda chat: template.count([*prompt, *chat], known=known), limit)


def shorten_response(template: Template, response: Chat, count: _Count, limit: int) -> Chat:
    """Truncates a response until `count`, which counts its tokens, is within `limit`."""
    if is_one_text(response):
        return _shorten(template, response, count, limit, keep_end=False)
    if (length := count(shortest := fit_rollout(response, count, limit))) > limit:
        raise _no_room(limit, length)
    return shortest


def shorten_text(template: Template, text: str, count: Callable[[str], int], limit: int, keep_end: bool) -> str:
    """Returns the longest prefix of `text`, or with `keep_end` the longest suffix, whose token `count` is within
    `limit`.
    """
    chat = [{"role": "user", "content": text}]
    return joined_text(_shorten(template, chat, lambda chat: count(joined_text(chat)), limit, keep_end))


def _agent_turns_from(chat: Chat, start: int) -> Chat:
    """Returns `chat[start:]`, plus the earlier tool call and user message that chat templates require before a tool
    result.
    """
    while start and chat[start]["role"] == "tool" and chat[start - 1]["role"] != "system":
        start -= 1
    asked = next((index for index in range(start, -1, -1) if chat[index]["role"] == "user"), start)
    return chat[start:] if asked == start else [chat[asked], *chat[start:]]


def keep_tokens(pieces: PieceTokenizer, text: str, limit: int, keep_end: bool = False) -> tuple[str, int]:
    """Truncates a plain text to its first `limit` tokens, or its last with `keep_end`. Also returns the token count.

    Only a little more of the text than can fit is tokenised, so a huge text is cheap.
    """
    for characters in (limit * LIKELY_CHARACTERS_PER_TOKEN, limit * CHARACTERS_PER_TOKEN):
        part = well_formed(keep_side(text, characters, keep_end))
        if len(starts := pieces.token_starts(part)) > limit:
            # A character that spans several tokens is kept whole or not at all.
            later = next((start for start in starts[-limit:] if start > starts[-limit - 1]), len(part))
            return part[later:] if keep_end else part[: starts[limit]], limit
        if len(text) <= characters:
            return text, len(starts)
    return part, len(starts)


def _emptied(chat: Chat) -> Chat:
    return [_map_values(turn, lambda _: _DROPPED) for turn in chat]


def _map_values(turn: Message, change: Callable[[Any], Any]) -> Message:
    """Returns the message with `change` applied to its reasoning, its text and each tool argument, in that order."""

    def change_within(value: Any) -> Any:
        if not (value and isinstance(value, dict | list)):
            return change(value)
        items = value.items() if isinstance(value, dict) else enumerate(value)
        kept = {key: new for key, item in items if (new := change_within(item)) is not _DROPPED}
        return (kept if isinstance(value, dict) else list(kept.values())) or _DROPPED

    def change_call(call: Any) -> Any:
        if "arguments" not in (function := function_of(call)):
            return call
        arguments = change_within(function["arguments"])
        return with_function(call, {**function, "arguments": {} if arguments is _DROPPED else arguments})

    changed = dict(turn)
    if REASONING in turn:
        changed[REASONING] = change(turn[REASONING])
        if changed[REASONING] is _DROPPED:
            del changed[REASONING]
    changed["content"] = "" if (text := change(turn["content"])) is _DROPPED else text
    if "tool_calls" in turn:
        changed["tool_calls"] = list(map(change_call, turn["tool_calls"]))
    return changed


def _shorten(template: Template, chat: Chat, count: _Count, limit: int, keep_end: bool) -> Chat:
    """Truncates a chat to `limit` tokens, keeping its start or, with `keep_end`, its end.

    A chat that fits is returned as the same object. Only a little more text than can fit is tokenised.
    """
    order = -1 if keep_end else 1
    values: list[Any] = []
    for turn in chat:
        _map_values(turn, values.append)
    values = values[::order]  # Order the texts so that the first to be dropped comes last.

    def rebuild(texts: Sequence[str]) -> Chat:
        """Rebuilds the chat from the texts that are kept. A tool argument that is not a string is kept whole or
        dropped.
        """
        kept = [text if isinstance(value, str) else value for text, value in zip(texts, values, strict=False)]
        new = iter([*kept, *[_DROPPED] * (len(values) - len(kept))][::order])
        return [_map_values(turn, lambda _: next(new)) for turn in chat]

    room, most = limit * LIKELY_CHARACTERS_PER_TOKEN, limit * CHARACTERS_PER_TOKEN
    while True:
        texts = []
        left = min(room, most)
        for text in map(str, values):
            if left <= 0:
                break
            texts.append(well_formed(keep_side(text, left, keep_end)))
            left -= len(text) or 1
        is_whole = left >= 0 and len(texts) == len(values)
        if (length := count(chat if is_whole else rebuild(texts))) > limit or is_whole or room >= most:
            break
        room *= 2
    if length <= limit:
        return chat if is_whole else rebuild(texts)
    starts = [template.pieces.token_starts(text) or [0] for text in texts]
    total = sum(map(len, starts))

    def without(tokens: int) -> Chat:
        kept = []
        left = total - tokens
        for text, offsets in zip(texts, starts, strict=True):
            if left <= 0:
                break
            if left < len(offsets):
                text = text[offsets[-left] :] if keep_end else text[: offsets[left]]
            kept.append(text)
            left -= len(offsets)
        return rebuild(kept)

    # First try dropping exactly the excess tokens, which nearly always fits. More must go if BPE merges differently at
    # the new end, or if the chat template omits some of the text. Fewer may be enough in a tool call's arguments, where
    # dropping a value also drops its key and punctuation. Those cases are bisected.
    cut = min(length - limit, total)
    after = count(without(cut))
    if after > limit or any("tool_calls" in turn for turn in chat):
        low, high = (cut + 1, total + 1) if after > limit else (1, cut)
        cut = bisect_left(range(total + 1), True, low, high, key=lambda tokens: count(without(tokens)) <= limit)
    if cut > total:
        raise _no_room(limit, count(without(total)))
    return without(cut)


def _no_room(limit: int, needed: int) -> InputError:
    return InputError(f"max_length leaves {limit} tokens here, but the template alone needs {needed}")

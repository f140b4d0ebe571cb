"""Splits a call into pieces, for the engine, a server's requests and its replicas. No piece parts a group."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import TypeVar

from sidebranch.rewards.call import Call
from sidebranch.rewards.traits import Traits
from sidebranch.text.chats import Exchange, chat_key, count_characters

# A chunk is about four of a GPU's steps, and takes some tens of milliseconds to tokenise.
_CHUNK_CHARACTERS, _CHUNK_RESPONSES = 1 << 17, 512
_Key = TypeVar("_Key", bound=Hashable)
_Sorted = dict[tuple[str, ...], list[int]]


def whole_groups(call: Call, traits: Traits) -> list[list[int]] | None:
    """Returns the indices of the rows that must stay together, or None if every row may go alone.

    The parts of a sum may group by different columns, so groups that share a row are merged.
    """
    if not (grouping := traits.grouping(call.explain)):
        return None
    if traits.takes_given:  # A function is not told of records, so it sees a prompt's rows as one group.
        call = replace(call, records=(), scopes=())
    if len(grouping) == 1:
        return call.groups(grouping[0])
    leaders = list(range(len(call)))

    def leader(index: int) -> int:
        while leaders[index] != index:
            leaders[index] = leaders[leaders[index]]
            index = leaders[index]
        return index

    for first, *others in (group for name in grouping for group in call.groups(name)):
        for other in others:
            leaders[leader(other)] = leader(first)
    merged = defaultdict(list)
    for index in range(len(call)):
        merged[leader(index)].append(index)
    return list(merged.values())


def split_into_chunks(call: Call, traits: Traits) -> list[Call]:
    """Makes chunks, so that the model starts on the first while the others are still being tokenised.

    A prompt's candidates are never split, and prompts are sorted, so that what two chunks share is still in the
    prefix cache. A reward that reads no prompt has its responses grouped by their columns instead.
    """
    if len(call) < 2:
        return [call]
    groups = _by_prompt(call, traits) if traits.reads_prompt else _by_columns(call)
    chunks: list[list[int]] = [[]]
    characters, root = 0, None
    for key in sorted(groups):
        # A chat that continues an earlier prompt may hold one of its responses, which the cache would not keep.
        if root is None or key[: len(root)] != root:
            root = key
            if characters >= _CHUNK_CHARACTERS or len(chunks[-1]) >= _CHUNK_RESPONSES:
                chunks.append([])
                characters = 0
        chunks[-1] += (indices := groups[key])
        characters += sum(map(len, key)) + len(indices) * count_characters(call.exchanges[indices[0]].response)
    return _select(call, chunks)


def split_by_count(call: Call, traits: Traits, most: int) -> list[Call]:
    """Makes pieces of at most that many rows. A larger group that must stay whole is a piece by itself."""
    if len(call) <= most:
        return [call]
    pieces: list[list[int]] = [[]]
    # A prompt's rows stay together wherever they fit, since a floor must be below its rivals' scores.
    slices = (rows[start : start + most] for rows in call.groups() for start in range(0, len(rows), most))
    for group in whole_groups(call, traits) or slices:
        if pieces[-1] and len(pieces[-1]) + len(group) > most:
            pieces.append([])
        pieces[-1] += group
    return _select(call, [sorted(piece) for piece in pieces])


def split_by_key(call: Call, traits: Traits, key_of: Callable[[Exchange], _Key]) -> dict[_Key, Call]:
    """Makes a piece for each key. A group has the key of its first row, and so do the rows of a prompt."""
    pieces: dict[_Key, list[int]] = defaultdict(list)
    for group in whole_groups(call, traits) or call.groups():
        pieces[key_of(call.exchanges[group[0]])] += group
    return dict(zip(pieces, _select(call, [sorted(piece) for piece in pieces.values()]), strict=True))


def _select(call: Call, pieces: list[list[int]]) -> list[Call]:
    return [call] if len(pieces) == 1 else list(map(call.select, pieces))


def _by_prompt(call: Call, traits: Traits) -> _Sorted:
    groups: _Sorted = defaultdict(list)
    for group in whole_groups(call, traits) or call.groups():
        groups[chat_key(call.exchanges.prompts[group[0]])] += group
    return groups


def _by_columns(call: Call) -> _Sorted:
    rows = (
        (tuple(map(str, cells)) for cells in zip(*call.columns.values(), strict=True))
        if call.columns
        else (chat_key(each.response) for each in call.exchanges)
    )
    groups = defaultdict(list)
    for index, row in enumerate(rows):
        groups[row].append(index)
    return groups

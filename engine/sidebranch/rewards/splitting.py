"""Splits a call's rows, keeping together each group: the responses that a reward must score together.

A call is split into chunks for the engine, into requests to a server, and among a server's replicas. Where a
distributed trainer has already divided a group among its ranks, the group is gathered again.
"""

import pickle
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, TypeVar

from sidebranch.rewards.call import Call
from sidebranch.rewards.given import Given
from sidebranch.rewards.traits import Traits
from sidebranch.text.chats import Chat, Exchange, Exchanges, chat_key, count_characters
from sidebranch.text.variables import NO_VARIABLES

# A chunk is about four GPU steps of work, and takes some tens of milliseconds to tokenise.
_CHUNK_CHARACTERS = 1 << 17
_CHUNK_RESPONSES = 512
_Key = TypeVar("_Key", bound=Hashable)
_Sorted = dict[tuple[str, ...], list[int]]


def whole_groups(call: Call, traits: Traits) -> list[list[int]] | None:
    """Returns the indices of the rows that must stay together, or None if every row may go alone.

    The parts of a sum may group by different columns, so groups that share a row are merged.
    """
    if not (grouping := traits.grouping(call.explain)):
        return None
    if call.cuts:  # When turns are scored, only whole rollouts form groups, and each prefix goes alone.
        whole = [index for index, row in enumerate(call.ids) if call.cuts[row].turn is None]
        groups = whole_groups(replace(call.select(whole), cuts=()), traits) or []
        alone = ([index] for index, row in enumerate(call.ids) if call.cuts[row].turn is not None)
        return sorted([*([whole[index] for index in group] for group in groups), *alone])
    # A user's function is not told which record a row came from, so group the rows across records.
    if traits.takes_given:
        call = replace(call, records=(), scopes=())
    if len(grouping) == 1:
        return call.groups(grouping[0])
    return _merged(len(call), (group for name in grouping for group in call.groups(name)))


def rollout_rows(call: Call) -> list[list[int]]:
    """Returns the indices of each rollout's rows, in a call that scores turns."""
    rows = defaultdict(list)
    for index, row in enumerate(call.ids if call.cuts else ()):
        rows[call.cuts[row].rollout].append(index)
    return list(rows.values())


def _merged(count: int, groups: Iterable[list[int]]) -> list[list[int]]:
    """Merges the groups that share a row. A row that is in none is a group by itself."""
    leaders = list(range(count))

    def leader(index: int) -> int:
        while leaders[index] != index:
            leaders[index] = leaders[leaders[index]]
            index = leaders[index]
        return index

    for first, *others in groups:
        for other in others:
            leaders[leader(other)] = leader(first)
    merged = defaultdict(list)
    for index in range(count):
        merged[leader(index)].append(index)
    return list(merged.values())


def split_into_chunks(call: Call, traits: Traits) -> list[Call]:
    """Splits a call into chunks, so that the model starts on the first while the others are being tokenised.

    A prompt's candidates are never split, and prompts are sorted, so that what two chunks share is still in the
    prefix cache. A reward that reads no prompt has its responses grouped by their columns instead.
    """
    if len(call) < 2:
        return [call]
    groups = _by_prompt(call, traits) if traits.reads_prompt else _by_columns(call)
    chunks: list[list[int]] = [[]]
    characters = 0
    root = None
    for key in sorted(groups):
        # Keep a prompt in the same chunk as an earlier prompt that it extends. The longer prompt may contain a response
        # to the shorter one, and that response's KV would not stay cached until a later chunk.
        if root is None or key[: len(root)] != root:
            root = key
            if characters >= _CHUNK_CHARACTERS or len(chunks[-1]) >= _CHUNK_RESPONSES:
                chunks.append([])
                characters = 0
        chunks[-1] += (indices := groups[key])
        characters += sum(map(len, key)) + len(indices) * count_characters(call.exchanges[indices[0]].response)
    return _select(call, chunks)


def split_by_count(call: Call, traits: Traits, most: int) -> list[Call]:
    """Splits a call into pieces of at most `most` rows. A larger group that must stay whole is a piece by itself."""
    if len(call) <= most:
        return [call]
    pieces: list[list[int]] = [[]]
    for group in _units(call, traits, most):
        if pieces[-1] and len(pieces[-1]) + len(group) > most:
            pieces.append([])
        pieces[-1] += group
    return _select(call, [sorted(piece) for piece in pieces])


def split_by_key(call: Call, traits: Traits, key_of: Callable[[Exchange], _Key]) -> dict[_Key, Call]:
    """Splits a call into one piece per key. Each group, or each prompt's rows, takes the key of its first row."""
    pieces: dict[_Key, list[int]] = defaultdict(list)
    for group in whole_groups(call, traits) or call.groups():
        pieces[key_of(call.exchanges[group[0]])] += group
    return dict(zip(pieces, _select(call, [sorted(piece) for piece in pieces.values()]), strict=True))


def _units(call: Call, traits: Traits, most: int) -> Iterator[list[int]]:
    """Yields lists of row indices that `split_by_count` must keep in one piece.

    The prefixes of one rollout stay together if they fit in `most` rows. So do the responses to one prompt, since a
    failed response's fallback score must be below the scores of the others.
    """
    groups = whole_groups(call, traits)
    if call.cuts:
        by_first = {group[0]: group for group in groups or ([index] for index in range(len(call)))}
        for rows in _merged(len(call), [*by_first.values(), *rollout_rows(call)]):
            yield from [rows] if len(rows) <= most else (by_first[index] for index in rows if index in by_first)
    else:
        yield from groups or (rows[at : at + most] for rows in call.groups() for at in range(0, len(rows), most))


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


def with_other_ranks(call: Call, traits: Traits, needed: Iterable[str]) -> Call:
    """Adds the rows on other ranks that belong to this rank's groups, ordered by rank. Added rows have negative ids."""
    assert call.ranks is not None
    given = call.given if traits.takes_given else None
    shares: list[Call] = call.ranks.gather(
        replace(call, ranks=None, given=given and given.portable(_can_pickle, needed))
    )
    shares[call.ranks.rank] = call
    foreign = count(-1, -1)
    ids = [share.ids if share is call else [next(foreign) for _ in share.ids] for share in shares]
    origins = [
        (share, old, new)
        for share, row in zip(shares, ids, strict=True)
        for old, new in zip(share.ids, row, strict=True)
    ]
    joined = replace(
        call,
        exchanges=_join_exchanges([share.exchanges for share in shares]),
        ids=_chain(ids),
        columns={name: _chain(share.columns[name] for share in shares) for name in call.columns},
        errors={new: share.errors[old] for share, old, new in origins if old in share.errors},
        prompt_errors={new: share.prompt_errors[old] for share, old, new in origins if old in share.prompt_errors},
        given=given and Given.join([share.given for share in shares if share.given], call.ranks.rank),
    )
    groups = whole_groups(joined, traits) or []
    return joined.select(sorted(_chain(group for group in groups if any(joined.ids[at] >= 0 for at in group))))


def _can_pickle(values: object) -> bool:
    try:
        pickle.dumps(values)
    except Exception:  # Pickling runs the object's own code, which may raise anything.
        return False
    return True


def _join_exchanges(shares: Sequence[Exchanges]) -> Exchanges:
    """Concatenates the ranks' exchanges. Equal prompts become one object, as they are within a call."""
    distinct = {id(prompt): prompt for share in shares for prompt in share.prompts}
    by_value: dict[tuple[str, ...], Chat] = {}
    merged = {key: by_value.setdefault(chat_key(prompt), prompt) for key, prompt in distinct.items()}
    return Exchanges(
        [merged[id(prompt)] for share in shares for prompt in share.prompts],
        _chain(share.responses for share in shares),
        _chain(share.variables or [NO_VARIABLES] * len(share) for share in shares),
    )


def _chain(lists: Iterable[Iterable[Any]]) -> list[Any]:
    return [item for items in lists for item in items]

"""Splits a batch, without separating a "group": responses that must be scored together, as by a pairwise judge.

A batch is split into chunks for the engine, into HTTP requests, and among a server's replicas. If a distributed trainer
has already divided a group among its ranks, the group is gathered again.
"""

import pickle
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, TypeVar

from sidebranch.rewards.call import Call
from sidebranch.rewards.given import CallerArguments
from sidebranch.rewards.traits import Traits
from sidebranch.text.chats import Chat, Exchange, Exchanges, chat_key, count_characters
from sidebranch.text.variables import NO_VARIABLES

# A batch is scored in chunks of this size: about four GPU forward passes, and some tens of milliseconds of tokenising.
_CHUNK_CHARACTERS = 1 << 17
_CHUNK_RESPONSES = 512
_Key = TypeVar("_Key", bound=Hashable)
_Sorted = dict[tuple[str, ...], list[int]]


def whole_groups(call: Call, traits: Traits) -> list[list[int]] | None:
    """Returns the groups of response indices that must be scored together, or None if every response may go alone.

    The rewards in a weighted sum may group by different columns, so groups that share a response are merged.
    """
    if not (grouping := traits.grouping(call.explain)):
        return None
    if call.cuts:  # Under `score_turns`, only whole rollouts form groups, and each per-turn prefix goes alone.
        whole = [index for index, row in enumerate(call.ids) if call.cuts[row].turn is None]
        groups = whole_groups(replace(call.select(whole), cuts=()), traits) or []
        alone = ([index] for index, row in enumerate(call.ids) if call.cuts[row].turn is not None)
        return sorted([*([whole[index] for index in group] for group in groups), *alone])
    # A user's reward function is not told which input record a response came from, so group across records.
    if traits.takes_given:
        call = replace(call, records=(), scopes=())
    if len(grouping) == 1:
        return call.groups(grouping[0])
    return _merged(len(call), (group for name in grouping for group in call.groups(name)))


def rollout_rows(call: Call) -> list[list[int]]:
    """Under `score_turns`, where each per-turn prefix of a rollout is a row, lists each rollout's row indices."""
    rows = defaultdict(list)
    for index, row in enumerate(call.ids if call.cuts else ()):
        rows[call.cuts[row].rollout].append(index)
    return list(rows.values())


def _merged(count: int, groups: Iterable[list[int]]) -> list[list[int]]:
    """Merges overlapping groups of indices below `count`, by union-find. An index in no group becomes its own group."""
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
    """Splits a batch into chunks, so that the model starts on the first chunk while the others are being tokenised.

    All responses to a prompt stay in one chunk. Prompts are sorted, so that a prefix that two chunks share is still in
    the prefix cache. If the reward never reads the prompt, responses are grouped by their column values instead.
    """
    if len(call) < 2:
        return [call]
    groups = _by_prompt(call, traits) if traits.reads_prompt else _by_columns(call)
    chunks: list[list[int]] = [[]]
    characters = 0
    root = None
    for key in sorted(groups):
        # Start no new chunk at a prompt that extends an earlier prompt, as a later turn of one conversation does. It
        # may contain a response to the earlier prompt, and that response's KV would not stay cached until a later
        # chunk.
        if root is None or key[: len(root)] != root:
            root = key
            if characters >= _CHUNK_CHARACTERS or len(chunks[-1]) >= _CHUNK_RESPONSES:
                chunks.append([])
                characters = 0
        chunks[-1] += (indices := groups[key])
        characters += sum(map(len, key)) + len(indices) * count_characters(call.exchanges[indices[0]].response)
    return _select(call, chunks)


def split_by_count(call: Call, traits: Traits, most: int) -> list[Call]:
    """Splits a batch into sub-batches of at most `most` responses.

    A larger group that must be scored together becomes a sub-batch by itself.
    """
    if len(call) <= most:
        return [call]
    pieces: list[list[int]] = [[]]
    for group in _inseparable_rows(call, traits, most):
        if pieces[-1] and len(pieces[-1]) + len(group) > most:
            pieces.append([])
        pieces[-1] += group
    return _select(call, [sorted(piece) for piece in pieces])


def split_by_key(call: Call, traits: Traits, key_of: Callable[[Exchange], _Key]) -> dict[_Key, Call]:
    """Splits a batch into one sub-batch for each value of `key_of`, such as the replica that should score a response.

    Responses that must be scored together, or that share a prompt, all go where the first of them goes.
    """
    pieces: dict[_Key, list[int]] = defaultdict(list)
    for group in whole_groups(call, traits) or call.groups():
        pieces[key_of(call.exchanges[group[0]])] += group
    return dict(zip(pieces, _select(call, [sorted(piece) for piece in pieces.values()]), strict=True))


def _inseparable_rows(call: Call, traits: Traits, most: int) -> Iterator[list[int]]:
    """Yields the lists of response indices that must stay in one sub-batch, when a batch is split into `most` at a
    time.

    The per-turn prefixes of one rollout stay together if there are at most `most`. So do the responses to one prompt,
    since a failed response's fallback score must be below the scores of the others.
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
    """Adds to this rank's batch the responses on other ranks that must be scored together with its own.

    The responses are ordered by rank. The added ones get negative row ids.
    """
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
        given=given and CallerArguments.join([share.given for share in shares if share.given], call.ranks.rank),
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
    """Concatenates the (prompt, response) pairs of all ranks. Equal prompts become one object, as in a single batch."""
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

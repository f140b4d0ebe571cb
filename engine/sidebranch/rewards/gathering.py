"""Completes the groups that a distributed trainer has divided among its ranks."""

import pickle
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from sidebranch.rewards.call import Call
from sidebranch.rewards.given import Given
from sidebranch.rewards.splitting import whole_groups
from sidebranch.rewards.traits import Traits
from sidebranch.text.chats import Chat, Exchanges, chat_key
from sidebranch.text.variables import NO_VARIABLES


def with_other_ranks(call: Call, traits: Traits, needed: Iterable[str]) -> Call:
    """Adds the other ranks' rows of this rank's groups, in the order that one process would have. Their ids are < 0."""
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
    except Exception:  # An object's own code pickles it, and may raise anything.
        return False
    return True


def _join_exchanges(shares: Sequence[Exchanges]) -> Exchanges:
    """Equal prompts become one object, as they are within a call."""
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

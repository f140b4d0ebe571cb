"""Finds the rows that are cuts of one rollout, so that the work on each of its turns is done only once.

`score_turns` makes a row of each start of a rollout. Those rows share their prompt and their messages.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

from sidebranch.errors import RowError
from sidebranch.rows import Rows, each
from sidebranch.text.chats import Chat, Exchange

_Item = TypeVar("_Item")


def longest_rows(exchanges: Rows[Exchange]) -> Sequence[int]:
    """Returns, for each row, the index of the longest row that continues it, or else its own index."""
    rollouts = {at: row for at, row in enumerate(exchanges) if not isinstance(row, RowError) and len(row.response) > 1}
    if not rollouts:
        return range(len(exchanges))
    longest = {_key(row): at for at, row in sorted(rollouts.items(), key=lambda item: len(item[1].response))}

    def find(index: int, row: Exchange | RowError) -> int:
        if isinstance(row, RowError) or (whole := longest.get(_key(row))) is None:
            return index
        return whole if rollouts[whole].response[: len(row.response)] == row.response else index

    return [find(index, row) for index, row in enumerate(exchanges)]


def map_turns(
    function: Callable[[Exchange], Sequence[_Item]], exchanges: Rows[Exchange]
) -> list[Sequence[_Item] | RowError]:
    """Applies a function that gives an item for each turn of a response, and looks at no later turn for it."""
    if isinstance(longest := longest_rows(exchanges), range):
        return each(function, exchanges)
    wholes = sorted(set(longest))
    items = dict(zip(wholes, each(function, [exchanges[index] for index in wholes]), strict=True))
    return each(lambda row, turns: turns[: len(row.response)], exchanges, map(items.get, longest))


def once_for_turns(function: Callable[..., _Item]) -> Callable[..., _Item]:
    """Remembers a function's results by the identity of the turns in its first argument, which it keeps alive."""
    results: dict[tuple[object, ...], tuple[Chat, _Item]] = {}

    def remembered(turns: Chat, *others: object) -> _Item:
        if (found := results.get(key := (*map(id, turns), *others))) is None:
            found = results[key] = turns, function(turns, *others)
        return found[1]

    return remembered


def _key(row: Exchange) -> tuple[int, int]:
    return id(row.prompt), id(row.response[0])

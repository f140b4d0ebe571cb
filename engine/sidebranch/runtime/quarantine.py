"""Finds out which requests give NaN or infinity by themselves, and which only caught it from another.

Attention weighs a hidden key's value by zero, and zero times NaN is NaN. So one token's NaN can reach the other rows
of its tile, a prefix that they share, and through the cache, any later request. A finite result has met none of it.
"""

from collections import deque
from typing import Any

from sidebranch.planning.state import RequestState


class Quarantine:
    """Holds the requests whose results were not finite, and hands them out in groups, each for an empty cache.

    A group is twice as large as the last if that was finite, and otherwise has one request. The finite groups before
    a failed one thus pay for it, and n requests take at most 4n runs however many are at fault.
    """

    def __init__(self) -> None:
        self.is_open = False  # Whether the cache may hold NaN, or a group is running. New submissions then wait.
        self._waiting: deque[RequestState[Any]] = deque()
        self._group_size = 0  # This counts the running group's requests. The first run of a request is in no group.
        self._group_failed = False

    def take(self, state: RequestState[Any]) -> bool:
        """Queues a request whose result is not finite. Returns False if it ran alone, so that the fault is its own."""
        self.is_open = self._group_failed = True
        if self._group_size == 1:
            return False
        state.job.submitted += 1
        self._waiting.append(RequestState[Any](state.request, state.job, state.future))
        return True

    def next_group(self) -> list[RequestState[Any]]:
        """Returns the requests to run next, once nothing else is running. With none left, the quarantine ends."""
        size = 1 if self._group_failed else 2 * self._group_size
        group: list[RequestState[Any]] = []
        while self._waiting and len(group) < size:
            if not (state := self._waiting.popleft()).future.done():  # Its job may have been aborted.
                group.append(state)
        self.is_open, self._group_size, self._group_failed = bool(group), len(group), False
        return group

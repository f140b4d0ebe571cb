"""Tells the engine which rows a later call may continue, as it does an agent's rollout after each turn."""

from collections.abc import Sequence
from dataclasses import replace

from sidebranch.planning.request import Request
from sidebranch.rewards.call import Call
from sidebranch.rows import Rows, each
from sidebranch.text.chats import Turns


def may_grow(call: Call) -> list[bool]:
    """A plain text, a file's response and a trainer's single reply are finished, and would only evict prompts."""

    def is_open(response: Turns) -> bool:
        if isinstance(response, str) or call.records:
            return False
        return not call.on_error.is_training or len(response) > 1 or "tool_calls" in response[0]

    return [bool(call.cuts) or is_open(response) for response in call.exchanges.responses]


def growing(call: Call, groups: Rows[Sequence[Request]]) -> Rows[Sequence[Request]]:
    """Marks the requests of the rows that may grow, for a reward whose sequences end with the response."""

    def mark(requests: Sequence[Request], grows: bool) -> Sequence[Request]:
        return [replace(request, grows_from=len(request.tokens)) for request in requests] if grows else requests

    return each(mark, groups, may_grow(call))

"""Reads requests' bodies and writes replies, without holding up the engine or other clients.

Slow Python code can simply run in a thread, because it releases the GIL regularly. A single call into C holds the GIL
throughout, so each such call is kept short: by a size limit, by a hook that returns to Python, or by working in pieces.
"""

import asyncio
import json
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from sidebranch.errors import Fault, RowError
from sidebranch.rewards.log_prob_wire import LOG_PROBS_ROUTE
from sidebranch.rewards.wire import TooManyValuesError, most_marks, parse_body
from sidebranch.text.chats import is_one
from sidebranch.text.variables import Variables

_Result = TypeVar("_Result")

OUR_ROUTE = "/v1/score"
PARSED_BODY = "sidebranch.body"  # The key, in an ASGI scope, of a body that was parsed to find its reward.
MAX_TURNS = 10_000  # the most chat turns in one prompt, or in one response
# The most characters in a templated text, about a million tokens. The whole text is searched for the response's start.
MAX_TEMPLATED = 1 << 22
_MAX_FIELDS = 1000  # the most top-level fields in a request body, and the most template variables for a response
# The pool has many threads, so that a small request does not queue behind large ones.
_THREADS = ThreadPoolExecutor(512, "sidebranch-body")
_ENCODER = json.JSONEncoder(allow_nan=False, separators=(",", ":"))  # Escaping to ASCII allows lone surrogates.


async def in_thread(function: Callable[..., _Result], *arguments: Any) -> _Result:
    return await asyncio.wrap_future(_THREADS.submit(function, *arguments))


class ThreadedRoute(APIRoute):
    """A route whose body is parsed off the event loop."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_threaded(request: Request) -> Response:
            return await handle(_ThreadedRequest(request.scope, request.receive))

        return handle_threaded


class _ThreadedRequest(Request):
    async def json(self) -> Any:
        if PARSED_BODY in self.scope:
            return self.scope[PARSED_BODY]
        return await in_thread(parse_json, await self.body(), self.app.state.limits.max_body)


def parse_json(body: bytes, max_body: int) -> Any:
    try:
        value = parse_body(body, most_marks(max_body))
    except TooManyValuesError as error:
        raise HTTPException(413, str(error)) from None
    if isinstance(value, dict) and len(value) > _MAX_FIELDS:
        raise HTTPException(400, f"the body has {len(value):,} fields, but the limit is {_MAX_FIELDS:,}")
    return value


def check_count(count: int, max_queue: int, what: str = "responses") -> None:
    if count > max_queue:
        raise HTTPException(413, f"it has {count:,} {what}, but --max-queue is {max_queue:,}; send fewer")


def without_long_chats(chats: Any, name: str, fault: Fault) -> tuple[Any, dict[int, RowError]]:
    """Returns `chats` with an empty string in place of each chat that has too many turns, and their errors by index.

    `chats` is one chat or a list of them.
    """
    if not isinstance(chats, list):
        return chats, {}
    listed = [chats] if is_one(chats) else chats
    errors = {
        index: RowError(f"{name} has {len(chat):,} turns, but a server takes at most {MAX_TURNS:,}", fault)
        for index, chat in enumerate(listed)
        if isinstance(chat, list) and len(chat) > MAX_TURNS
    }
    if not errors:
        return chats, {}
    return "" if is_one(chats) else ["" if index in errors else chat for index, chat in enumerate(chats)], errors


def with_too_many_variables(rows: Sequence[Variables]) -> dict[int, RowError]:
    """Returns an error, by index, for each response that has too many chat template variables.

    The variables are passed to the template as keyword arguments, and that call holds the GIL while it copies them.
    """
    return {
        index: RowError(f"it has {len(row):,} variables, but a server takes at most {_MAX_FIELDS:,}", Fault.DATA)
        for index, row in enumerate(rows)
        if len(row) > _MAX_FIELDS
    }


class Reply(JSONResponse):
    def render(self, content: Mapping[str, Any]) -> bytes:
        """Encodes the reply as JSON. A field that is an iterator becomes a list, encoded one item at a time."""
        pieces = [b"{"]
        for name, value in content.items():
            pieces += [b"," if len(pieces) > 1 else b"", _encode(name), b":"]
            pieces += [b"[", b",".join(map(_encode, value)), b"]"] if isinstance(value, Iterator) else [_encode(value)]
        return b"".join([*pieces, b"}"])


def _encode(value: object) -> bytes:
    return _ENCODER.encode(value).encode()


def busy(route: str, cause: str, seconds: int) -> HTTPException:
    """Returns the error for a full server: 429 for our client, and 503 for others, since verl retries only 503."""
    return HTTPException(429 if route in (OUR_ROUTE, LOG_PROBS_ROUTE) else 503, cause, {"Retry-After": str(seconds)})


def refusal(status: int, message: str, index: int | None = None, headers: Mapping[str, str] | None = None) -> Reply:
    return Reply({"error": {"message": message, "code": status, "index": index}}, status, headers)

"""Sends a large reply as it is written, so that it is never whole in memory."""

import asyncio
from collections.abc import Iterable, Iterator

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from sidebranch.serving.bodies import in_thread

Piece = bytes | memoryview

_CHUNK_BYTES = 1 << 20
_UNREAD_SECONDS = 60  # Without a timeout, a client that stops reading would hold its results' memory for ever.


class Streamed(Response):
    """A reply whose pieces are made on a thread, each once the client has taken the last.

    Starlette's `StreamingResponse` has no timeout, and listens for a disconnect, which `Gate` already does.
    """

    def __init__(self, pieces: Iterable[Piece], media_type: str = "application/json") -> None:
        super().__init__(media_type=media_type)
        del self.headers["content-length"]
        self._chunks = _in_chunks(pieces)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        chunk, has_more = await in_thread(next, self._chunks)
        if not has_more:
            self.headers["content-length"] = str(len(chunk))
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        while True:
            try:
                async with asyncio.timeout(_UNREAD_SECONDS):
                    await send({"type": "http.response.body", "body": chunk, "more_body": has_more})
            except TimeoutError:
                raise ClientDisconnect from None
            if not has_more:
                return
            chunk, has_more = await in_thread(next, self._chunks)


def _in_chunks(pieces: Iterable[Piece]) -> Iterator[tuple[bytes, bool]]:
    """Joins small pieces and cuts large ones. Yields each chunk with whether another follows."""
    held: list[Piece] = []
    size = 0
    for piece in pieces:
        for start in range(0, len(piece), _CHUNK_BYTES):
            if size >= _CHUNK_BYTES:
                yield b"".join(held), True
                held, size = [], 0
            held.append(memoryview(piece)[start : start + _CHUNK_BYTES])
            size += len(held[-1])
    yield b"".join(held), False

"""ASGI middleware that checks the API key, limits body sizes, and cancels a request whose client disconnects."""

import asyncio
import gc
import secrets
import time
from base64 import b64decode
from contextlib import suppress
from dataclasses import dataclass, field

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sidebranch.serving.bodies import busy, refusal
from sidebranch.serving.metrics import Metrics

_BODIES_HELD = 32  # The request bodies in memory may total at most this many times --max-body.
_SILENT_SECONDS = 60  # Without a timeout, a stalled upload would hold its memory and block a shutdown for ever.
_ABANDONED = 499
_LARGE_BODIES = 1 << 20  # While request bodies hold more bytes than this, full garbage collections are deferred.
_RARE_COLLECTIONS = 2000  # the garbage collector's threshold for the oldest generation during that time


@dataclass(frozen=True)
class Limits:
    max_body: int
    max_queue: int
    api_key: str | None = field(default=None, repr=False)


class Gate:
    def __init__(self, app: ASGIApp, limits: Limits, metrics: Metrics, paths: set[str]) -> None:
        self._app = app
        self._limits = limits
        self._metrics = metrics
        self._paths = paths
        self._bytes_held = 0
        self._gc_thresholds = gc.get_threshold()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        body = bytearray()
        started = time.perf_counter()
        status = _ABANDONED

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._check_key(request)
            await self._read(request, body)
            await self._run_while_connected(scope, bytes(body), receive, noting_status)
        except HTTPException as error:
            await refusal(error.status_code, error.detail, headers=error.headers)(scope, receive, noting_status)
        except ClientDisconnect:
            status = _ABANDONED
        except Exception:
            status = 500
            raise
        finally:
            self._hold(-len(body))
            route = scope["path"] if scope["path"] in self._paths else "other"
            self._metrics.requests.labels(route, status).inc()
            self._metrics.seconds.labels(route).observe(time.perf_counter() - started)

    def _hold(self, size: int) -> None:
        """Adds `size` to the count of request bytes in memory.

        While that count is large, full garbage collections are deferred, since they pause every thread.
        """
        self._bytes_held += size
        young, middle, full = self._gc_thresholds
        gc.set_threshold(young, middle, _RARE_COLLECTIONS if self._bytes_held > _LARGE_BODIES else full)

    def _check_key(self, request: Request) -> None:
        """Takes the key as a bearer token, or as a Basic password, which is all that OpenRLHF can send."""
        if self._limits.api_key is None or request.scope["path"] == "/health":
            return
        scheme, _, value = request.headers.get("authorization", "").partition(" ")
        given = value.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if scheme.lower() == "basic":
            with suppress(ValueError):
                given = b64decode(value).partition(b":")[2]
        if not secrets.compare_digest(given, self._limits.api_key.encode()):
            cause = "the API key is wrong" if given else "this server needs its API key, as Authorization: Bearer KEY"
            raise HTTPException(401, cause, {"WWW-Authenticate": "Bearer"})

    async def _read(self, request: Request, body: bytearray) -> None:
        limit = self._limits.max_body
        too_large = f"the body is over {limit:,} bytes; send less at once, or raise --max-body"
        if float(request.headers.get("content-length", 0)) > limit:
            raise HTTPException(413, too_large)
        try:
            async with asyncio.timeout(_SILENT_SECONDS) as timeout:
                async for chunk in request.stream():
                    timeout.reschedule(asyncio.get_running_loop().time() + _SILENT_SECONDS)
                    body += chunk
                    self._hold(len(chunk))
                    if len(body) > limit:
                        raise HTTPException(413, too_large)
                    if chunk and self._bytes_held > _BODIES_HELD * limit:
                        raise busy(request.scope["path"], "too many large requests are waiting", 5)
        except TimeoutError:
            raise HTTPException(408, f"the body stopped arriving for {_SILENT_SECONDS} s") from None

    async def _run_while_connected(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        is_sent = False

        async def replay() -> Message:
            return {"type": "http.request", "body": body}

        async def sending(message: Message) -> None:
            nonlocal is_sent
            is_sent = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        work = asyncio.ensure_future(self._app(scope, replay, sending))
        gone = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
            if not (work.done() or is_sent):  # ASGI also reports a disconnect once the reply has been sent.
                raise ClientDisconnect
            await work
        finally:
            work.cancel()
            gone.cancel()

"""ASGI middleware that checks the API key, limits bodies, finds a request's reward, and cancels abandoned work."""

import asyncio
import gc
import secrets
import time
from base64 import b64decode
from collections import Counter
from collections.abc import Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sidebranch.api.several import UNNAMED
from sidebranch.serving.bodies import PARSED_BODY, busy, in_thread, parse_json, refusal
from sidebranch.serving.metrics import RequestMetrics
from sidebranch.serving.names import pick

_BODIES_HELD = 32  # One reward's request bodies in memory may total at most this many times --max-body.
_SILENT_SECONDS = 60  # Without a timeout, a stalled upload would hold its memory and block a shutdown for ever.
_ABANDONED = 499
_LARGE_BODIES = 1 << 20  # While request bodies hold more bytes than this, full garbage collections are deferred.
_RARE_COLLECTIONS = 2000  # the garbage collector's threshold for the oldest generation during that time


@dataclass(frozen=True)
class Limits:
    max_body: int
    max_queue: int
    api_key: str | None = field(default=None, repr=False)


@dataclass
class _Visit:
    """One request, as far as it has been read."""

    reward: str  # UNNAMED until a path or a body has named one
    route: str
    body: bytearray = field(default_factory=bytearray)


class Gate:
    def __init__(
        self, app: ASGIApp, limits: Limits, metrics: Mapping[str, RequestMetrics], routes: Set[str], picking: Set[str]
    ) -> None:
        """`metrics` are by reward. On the routes of `picking`, a request's `model` stands for the path's /NAME."""
        self._app = app
        self._limits = limits
        self._metrics = metrics
        self._names = [name for name in metrics if name != UNNAMED]
        self._routes = routes
        self._picking = picking
        self._bytes_held = Counter[str]()
        self._gc_thresholds = gc.get_threshold()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        name, slash, rest = scope["path"][1:].partition("/")
        visit = _Visit(name, slash + rest) if name in self._names else _Visit(UNNAMED, scope["path"])
        started = time.perf_counter()
        status = _ABANDONED

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            if visit.route != "/health":
                self._check_key(request)
            await self._read(request, visit)
            body = bytes(visit.body)
            if scope["method"] == "POST" and scope["path"] in self._picking:
                scope = await self._route_by_model(scope, visit, body)
            await self._run_while_connected(scope, body, receive, noting_status)
        except HTTPException as error:
            await refusal(error.status_code, error.detail, headers=error.headers)(scope, receive, noting_status)
        except ClientDisconnect:
            status = _ABANDONED
        except Exception:
            status = 500
            raise
        finally:
            self._hold(visit, -len(visit.body))
            route = visit.route if visit.route in self._routes else "other"
            metrics = self._metrics[visit.reward]
            metrics.requests.labels(route, status).inc()
            metrics.seconds.labels(route).observe(time.perf_counter() - started)

    async def _route_by_model(self, scope: Scope, visit: _Visit, body: bytes) -> Scope:
        """Returns the scope of the same request under /NAME, and counts its body as that reward's."""
        try:
            parsed = await in_thread(parse_json, body, self._limits.max_body)
        except (ValueError, RecursionError) as error:
            raise HTTPException(400, f"the body is not JSON: {error}") from None
        name = pick(parsed, self._names)
        self._hold(visit, -len(body))
        visit.reward = name
        self._hold(visit, len(body))
        self._check_held(visit)
        return {**scope, "path": f"/{name}{visit.route}", PARSED_BODY: parsed}

    def _check_held(self, visit: _Visit) -> None:
        if self._bytes_held[visit.reward] > _BODIES_HELD * self._limits.max_body:
            raise busy(visit.route, "too many large requests are waiting", 5)

    def _hold(self, visit: _Visit, size: int) -> None:
        """Adds `size` to the count of request bytes in memory.

        While that count is large, full garbage collections are deferred, since they pause every thread.
        """
        self._bytes_held[visit.reward] += size
        young, middle, full = self._gc_thresholds
        gc.set_threshold(young, middle, _RARE_COLLECTIONS if self._bytes_held.total() > _LARGE_BODIES else full)

    def _check_key(self, request: Request) -> None:
        """Takes the key as a bearer token, or as a Basic password, which is all that OpenRLHF can send."""
        if self._limits.api_key is None:
            return
        scheme, _, value = request.headers.get("authorization", "").partition(" ")
        given = value.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if scheme.lower() == "basic":
            with suppress(ValueError):
                given = b64decode(value).partition(b":")[2]
        if not secrets.compare_digest(given, self._limits.api_key.encode()):
            cause = "the API key is wrong" if given else "this server needs its API key, as Authorization: Bearer KEY"
            raise HTTPException(401, cause, {"WWW-Authenticate": "Bearer"})

    async def _read(self, request: Request, visit: _Visit) -> None:
        limit = self._limits.max_body
        too_large = f"the body is over {limit:,} bytes; send less at once, or raise --max-body"
        if float(request.headers.get("content-length", 0)) > limit:
            raise HTTPException(413, too_large)
        try:
            async with asyncio.timeout(_SILENT_SECONDS) as timeout:
                async for chunk in request.stream():
                    timeout.reschedule(asyncio.get_running_loop().time() + _SILENT_SECONDS)
                    visit.body += chunk
                    self._hold(visit, len(chunk))
                    if len(visit.body) > limit:
                        raise HTTPException(413, too_large)
                    if chunk:
                        self._check_held(visit)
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

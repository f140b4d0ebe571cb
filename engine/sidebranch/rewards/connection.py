"""The connection to `sidebranch serve`. It retries while the server is busy or restarting, and raises its errors."""

import json
import math
import os
import random
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, Self

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import HTTPError, LocationParseError

from sidebranch.errors import InputError, ModelError, ResponseError, ResponseModelError, one_line
from sidebranch.runtime.background import MOST_JOBS
from sidebranch.runtime.job import Job

_KEY_VARIABLE = "SIDEBRANCH_API_KEY"
_CONNECT_SECONDS = 10
# urllib3's own jitter uses the global `random`, which would disturb a trainer's seeded sequence.
_JITTER = random.SystemRandom()
# The scoring job that is making the current HTTP request, so that cancelling the job can close the socket. urllib3 has
# no argument for passing it to the connection.
_JOB = ContextVar[Job | None]("job", default=None)


def _check_cancelled() -> None:
    if job := _JOB.get():
        job.check_cancelled()


class _Retry(urllib3.Retry):
    """A retry policy under which HTTP 429 (queue full) is retried for `patience` seconds.

    A 429 shows that the server is up, so it also restores the retries that earlier failures used.
    """

    started = patience = 0.0
    unused: Self | None = None  # The policy before any failure; None if this is that policy.

    def starting_now(self, patience: float) -> Self:
        retry = self.new()
        retry.started = time.monotonic()
        retry.patience = patience
        retry.unused = None
        return retry

    def new(self, **changes: Any) -> Self:
        retry = super().new(**changes)
        retry.started = self.started
        retry.patience = self.patience
        retry.unused = self.unused or self
        return retry

    def is_retry(self, method: str, status_code: int, has_retry_after: bool = False) -> bool:
        if status_code == 429:
            return time.monotonic() - self.started < self.patience
        return super().is_retry(method, status_code, has_retry_after)

    def increment(self, method: str | None = None, url: str | None = None, *arguments: Any, **details: Any) -> Self:
        if (response := details.get("response")) is not None and response.status == 429:
            return self.unused or self
        return super().increment(method, url, *arguments, **details)

    def sleep(self, response: urllib3.BaseHTTPResponse | None = None) -> None:
        if response is None or response.status != 429:
            return super().sleep(response)
        # urllib3 recurses on each retry, so lengthen the pauses during a long wait to keep the stack shallow.
        pause = max(self.get_retry_after(response) or 1, (time.monotonic() - self.started) / 50)
        pause *= _JITTER.uniform(1, 1.5)
        for _ in range(naps := math.ceil(pause)):  # A cancelled job must not wait out a long pause.
            time.sleep(pause / naps)
            _check_cancelled()


# Scoring is idempotent, so any request may be retried. The backoff totals about a minute, enough for a server restart.
_RETRIES = _Retry(
    total=10,
    read=2,
    redirect=False,
    allowed_methods=None,
    status_forcelist=(502, 503, 504),
    respect_retry_after_header=False,
    backoff_factor=0.25,
    backoff_max=10,
    raise_on_status=False,
)
FIRST_RETRIES = _RETRIES.new(total=3)  # The first request retries less, so that a wrong address fails soon.


def read_api_key(given: str | None) -> str | None:
    """Returns the given API key, or else the one in the environment.

    An empty key raises an error, since it most likely comes from an unset shell variable.
    """
    key = os.environ.get(_KEY_VARIABLE) if given is None else given
    if key is not None and not (isinstance(key, str) and key.strip() and key.isascii() and key.strip().isprintable()):
        raise InputError(f"{_KEY_VARIABLE if given is None else 'api_key'} must be printable ASCII, and not empty")
    return key and key.strip()


class _CancellableConnection(HTTPConnection):
    def request(self, *arguments: Any, **options: Any) -> None:
        _check_cancelled()  # Cancelling closes the socket, and this check stops urllib3 from then retrying.
        super().request(*arguments, **options)

    def getresponse(self) -> Any:
        if (job := _JOB.get()) is None:
            return super().getresponse()
        with job.interrupting(partial(_hang_up, self.sock)):
            return super().getresponse()


class _CancellableSecureConnection(_CancellableConnection, HTTPSConnection):
    pass


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _CancellableConnection


class _SecurePool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _CancellableSecureConnection


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):  # The server may have closed the connection first.
        # Shut down the raw socket, since `SSLSocket.shutdown` is not safe while another thread is reading.
        socket.socket.shutdown(connection, socket.SHUT_RDWR)


class Connection:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        try:
            parts = urllib3.util.parse_url(url.strip())
        except LocationParseError:
            parts = urllib3.util.Url()
        if not parts.host or parts.auth or parts.query or parts.fragment:
            raise InputError("a server's URL must look like http://HOST:PORT; give any key as api_key")
        self.url = parts.url.rstrip("/").removesuffix("/v1/score").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
        self._seconds = timeout
        # One pool per process id, since forked processes that shared a socket would read each other's replies.
        self._pools: dict[int, urllib3.PoolManager] = {}

    def ask(
        self,
        route: str,
        body: bytes | None = None,
        retries: _Retry = _RETRIES,
        job: Job | None = None,
        read: Callable[[bytes], Any] = json.loads,
    ) -> Any:
        """Sends a request, and parses the reply with `read`. Cancelling `job` disconnects, so the server drops it."""
        if (process := os.getpid()) not in self._pools:
            timeout = urllib3.Timeout(connect=min(_CONNECT_SECONDS, self._seconds), read=self._seconds)
            pools = urllib3.PoolManager(maxsize=MOST_JOBS, headers=self._headers, timeout=timeout)
            pools.pool_classes_by_scheme = {"http": _Pool, "https": _SecurePool}
            self._pools[process] = pools
        retries = retries.starting_now(self._seconds)
        token = _JOB.set(job)
        try:
            method = "POST" if body else "GET"
            reply = self._pools[process].request(method, self.url + route, body, retries=retries, redirect=False)
        except HTTPError as error:
            raise ModelError(f"{self.url} does not answer: {one_line(getattr(error, 'reason', error))}") from None
        finally:
            _JOB.reset(token)
        try:
            if reply.status == 200:
                return read(reply.data)
            message, index = (reply.json()["error"][name] for name in ("message", "index"))
        except (ValueError, KeyError, TypeError):
            raise ModelError(f"{self.url}{route} answers with {reply.status}, and not as sidebranch does") from None
        if index is not None:
            raise (ResponseModelError if reply.status == 500 else ResponseError)(
                index, message.removeprefix(str(ResponseError(index, "")))
            )
        is_callers_fault = reply.status in (400, 401, 413)
        raise (InputError if is_callers_fault else ModelError)(
            f"{self.url}{route} answers with {reply.status}: {message}"
        )

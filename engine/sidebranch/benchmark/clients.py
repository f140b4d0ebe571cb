"""Sends requests to a server's `/classify` from many clients at once, and times each. Nothing here imports torch."""

import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass

import urllib3
from urllib3.exceptions import HTTPError

from sidebranch.errors import one_line
from sidebranch.rewards.connection import Connection

_NOT_THAT_JSON = (ValueError, LookupError, TypeError, AttributeError)
_MESSAGE_LENGTH = 300


@dataclass(frozen=True)
class Failure:
    kind: str  # a status, or another short name by which failures are counted
    message: str


@dataclass(frozen=True)
class Answer:
    score: float
    tokens: int  # the input tokens that the server reports, or 0


@dataclass(frozen=True)
class Outcome:
    reply: Answer | Failure
    latency: float  # in seconds


@dataclass(frozen=True)
class Round:
    outcomes: list[Outcome]  # in the order of the requests
    seconds: float

    @property
    def latencies(self) -> list[float]:
        """The latencies of the requests that got a score."""
        return [outcome.latency for outcome in self.outcomes if isinstance(outcome.reply, Answer)]


class Clients:
    """`count` clients, each with one connection. They never retry, since a retry would hide a failure."""

    def __init__(self, url: str, api_key: str | None, timeout: float, count: int) -> None:
        self.url = Connection(url, api_key, timeout).url.removesuffix("/classify")
        self.count = count
        self._api_key = api_key
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {})
        self._pool = urllib3.PoolManager(maxsize=count, headers=headers, timeout=timeout, retries=False)

    def close(self) -> None:
        self._pool.clear()

    def served_model(self) -> str | None:
        """Returns the name of the server's model, if it lists exactly one."""
        with suppress(HTTPError, *_NOT_THAT_JSON):
            [served] = self._pool.request("GET", f"{self.url}/v1/models", redirect=False).json()["data"]
            return str(served["id"])
        return None

    def classify(self, body: bytes) -> Answer | Failure:
        try:
            reply = self._pool.request("POST", f"{self.url}/classify", body, redirect=False)
        except HTTPError as error:
            return Failure(f"no reply ({type(error).__name__})", one_line(error))
        if reply.status != 200:
            return Failure(f"status {reply.status}", self._message_of(reply))
        with suppress(*_NOT_THAT_JSON):
            parsed = reply.json()
            [result] = parsed["data"]
            if math.isfinite(score := result["probs"][-1]):
                return Answer(score, int((parsed.get("usage") or {}).get("prompt_tokens") or 0))
        return Failure("no finite score in the reply", self._message_of(reply))

    def send_all(self, bodies: Sequence[bytes], rate: float | None = None) -> Round:
        """Sends each body once, in order.

        With no `rate`, a client sends its next request when it has its last reply. With one, requests fall due at even
        intervals, and latency counts from that time. A request that waits for a free client is thus charged for the
        wait, and a stalled server cannot improve its percentiles by holding up the requests (coordinated omission).
        """
        outcomes: dict[int, Outcome] = {}
        waiting = iter(range(len(bodies)))
        start = Future[float]()
        stopped = threading.Event()

        def client() -> None:
            started = start.result()
            for index in waiting:
                due = started + index / rate if rate else time.perf_counter()
                if stopped.wait(min(max(due - time.perf_counter(), 0), threading.TIMEOUT_MAX)):
                    return
                reply = self.classify(bodies[index])
                outcomes[index] = Outcome(reply, time.perf_counter() - due)

        # The threads are daemons, so that Ctrl-C does not wait for a slow server.
        threads = [threading.Thread(target=client, daemon=True) for _ in range(min(self.count, len(bodies)))]
        try:
            for thread in threads:
                thread.start()
            start.set_result(time.perf_counter())
            for thread in threads:
                thread.join()
        finally:
            stopped.set()
        # The last request's interval is part of the round, or the throughput could exceed the rate.
        seconds = max(time.perf_counter() - start.result(), len(bodies) / rate if rate else 0)
        return Round([outcomes[index] for index in range(len(bodies))], seconds)

    def _message_of(self, reply: urllib3.BaseHTTPResponse) -> str:
        message = reply.data.decode(errors="replace")
        with suppress(*_NOT_THAT_JSON):
            message = str(reply.json()["error"]["message"])
        if self._api_key:  # A server or proxy may quote the key, and the message goes into CI's logs and the JSON.
            message = message.replace(self._api_key, "***")
        return " ".join(message[:_MESSAGE_LENGTH].split())

"""A reward that `sidebranch serve` runs elsewhere. Nothing here imports torch."""

import json
import os
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from functools import partial
from typing import Any

import numpy as np
import urllib3
from urllib3.exceptions import HTTPError, LocationParseError

from sidebranch.config.options import CLIENT_OPTIONS, ClientOptions
from sidebranch.data.record import find_key
from sidebranch.errors import InputError, ModelError, ResponseError, one_line, renumbering
from sidebranch.rewards.base import Origin, Reward
from sidebranch.rewards.call import Call, Details, Evaluation, join_evaluations
from sidebranch.rewards.given import Given
from sidebranch.rewards.traits import Traits
from sidebranch.runtime.engine import Engine
from sidebranch.runtime.job import Job
from sidebranch.runtime.stats import Stats
from sidebranch.text.truncation import Truncation

_KEY_VARIABLE = "SIDEBRANCH_API_KEY"
_CONNECT_SECONDS = 10
_MOST_RESPONSES = 256  # in a request
_GROUP_SPLIT = (
    "a prompt's responses did not fit one request to the server, so any mean over them, as in an explanation's "
    "relative and weakest, is of those that went together"
)
_MOST_MARKS = 1 << 20  # A server takes at least this many opening brackets and commas in a body.
_CONNECTIONS = 64  # This many are kept open, for callers on many threads.
# Scoring changes nothing, so any request may be repeated. The pauses add up to about a minute: time for a restart.
_RETRIES = urllib3.Retry(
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
_JITTER = random.SystemRandom()  # This leaves a trainer's seeded state alone.
_FIRST_RETRIES = _RETRIES.new(total=3)  # A wrong address should fail soon.


def read_api_key(given: str | None) -> str | None:
    """An empty key is more likely an unset shell variable than a wish for none."""
    key = os.environ.get(_KEY_VARIABLE) if given is None else given
    if key is not None and not (isinstance(key, str) and key.strip() and key.isascii() and key.strip().isprintable()):
        raise InputError(f"{_KEY_VARIABLE if given is None else 'api_key'} must be printable ASCII, and not empty")
    return key and key.strip()


def connect(url: str, **given: Any) -> Reward:
    for name in given.keys() - CLIENT_OPTIONS:
        raise InputError(f"{name} is the server's to set; a URL takes only {' and '.join(CLIENT_OPTIONS)}")
    options = ClientOptions(**given)
    return RemoteReward(
        _Connection(url, read_api_key(options.api_key), options.timeout), partial(connect, url, **given)
    )


class _Connection:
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
        self._pools: dict[int, urllib3.PoolManager] = {}  # Each process has one, or a fork would mix replies.

    def ask(self, route: str, body: bytes | None = None, retries: urllib3.Retry = _RETRIES) -> Any:
        if (process := os.getpid()) not in self._pools:
            timeout = urllib3.Timeout(connect=min(_CONNECT_SECONDS, self._seconds), read=self._seconds)
            self._pools[process] = urllib3.PoolManager(maxsize=_CONNECTIONS, headers=self._headers, timeout=timeout)
        try:
            method = "POST" if body else "GET"
            send = partial(
                self._pools[process].request, method, self.url + route, body, retries=retries, redirect=False
            )
            deadline = time.monotonic() + self._seconds
            while (reply := send()).status == 429 and time.monotonic() < deadline:  # A full queue is no fault.
                time.sleep((retries.get_retry_after(reply) or 1) * _JITTER.uniform(1, 1.5))
        except HTTPError as error:
            raise ModelError(f"{self.url} does not answer: {one_line(getattr(error, 'reason', error))}") from None
        try:
            if reply.status == 200:
                return reply.json()
            message, index = (reply.json()["error"][name] for name in ("message", "index"))
        except (ValueError, KeyError, TypeError):
            raise ModelError(f"{self.url}{route} answers with {reply.status}, and not as sidebranch does") from None
        if index is not None:
            raise ResponseError(index, message.removeprefix(str(ResponseError(index, ""))))
        is_callers_fault = reply.status in (400, 401, 413)
        raise (InputError if is_callers_fault else ModelError)(
            f"{self.url}{route} answers with {reply.status}: {message}"
        )


class RemoteReward(Reward):
    """Its engine has no models. The cache and memory are the server's, so `clear_cache` and `release` do nothing."""

    def __init__(self, connection: _Connection, load_again: Callable[[], Reward]) -> None:
        listing = connection.ask("/v1/models", retries=_FIRST_RETRIES)
        try:
            [served] = listing["data"]
            info = served["reward"]
            self.__name__, self.columns, fingerprint = info["name"], tuple(info["columns"]), info["fingerprint"]
            self.traits = Traits(**{trait.name: info[trait.name] for trait in fields(Traits) if trait.name in info})
        except (ValueError, KeyError, TypeError):
            raise ModelError(f"{connection.url} is not a sidebranch server") from None
        self.engine, self.origin, self._connection = Engine(), Origin(lambda: fingerprint, load_again), connection
        self._max_body, self._max_queue = served["max_body"], served["max_queue"]

    def can_score(self, call: Call, index: int) -> bool:
        """Only the server knows what its reward makes of a gap."""
        return True

    def evaluate_chunk(self, chunk: Call, job: Job) -> Evaluation:
        if chunk.templated:
            raise InputError("templated text must go to the server that holds the model")
        selections, pieces, count = [], [], len(chunk.exchanges)
        chunk, notices = self._without_unsendable(chunk)
        for groups in self._pack(chunk):
            for selection, body in self._bodies(chunk, groups):
                with renumbering(selection):
                    reply = self._connection.ask("/v1/score", body)
                if chunk.exchanges.variables and "warnings" not in reply:
                    raise ModelError(f"{self._connection.url} is too old to read tools and chat_template_kwargs")
                selections.append(selection)
                pieces.append(self._read(reply))
                job.count(Stats(*(reply["usage"][key.name] for key in fields(Stats))))
                job.report_progress(sum(map(len, selections)) / count)
        evaluation = join_evaluations(selections, pieces)
        if any(each.weakest or each.relative for each in evaluation.details) and _splits_a_group(chunk, selections):
            notices.append(_GROUP_SPLIT)
        return replace(evaluation, notices=[*evaluation.notices, *notices])

    def _without_unsendable(self, call: Call) -> tuple[Call, list[str]]:
        """A function is offered every column, and a trainer's may hold anything, such as dates or images."""
        if call.given is None:
            return call, []
        needed, columns = {find_key(name, call.given.columns) for name in self.columns}, call.given.columns
        left_out = [name for name, values in columns.items() if name not in needed and not _is_json(values)]
        given = replace(call.given, columns={name: columns[name] for name in columns if name not in left_out})
        notices = [f"JSON cannot hold the column {name!r}, so the server's function lacks it" for name in left_out]
        return replace(call, given=given), notices

    def _read(self, reply: dict[str, Any]) -> Evaluation:
        explained, has_changed = reply.get("explanations", []), reply["fingerprint"] != self.origin.fingerprint()
        changed = f"{self._connection.url} now serves a reward with other files or settings"
        return Evaluation(
            np.array(reply["scores"], np.float32),
            parts={name: np.array(values, np.float32) for name, values in reply["parts"].items()},
            details=[_read_details(each, reply["parts"]) for each in explained],
            truncations=[Truncation(reply["truncated"], None)],
            notices=[*reply.get("warnings", ()), *[changed] * has_changed],
        )

    def _pack(self, call: Call) -> Iterator[list[list[int]]]:
        """Yields each request's groups. The server would take two records with an equal prompt for one group."""
        needs_groups = self.traits.needs_groups(call.explain)
        groups = call.groups() if needs_groups else [[index] for index in range(len(call.exchanges))]
        packed, prompts, size = list[list[int]](), set[int](), 0
        for group in groups:
            prompt = id(call.exchanges.prompts[group[0]])
            is_full = size + len(group) > min(self._max_queue, _MOST_RESPONSES)
            if packed and (is_full or (needs_groups and prompt in prompts)):
                yield packed
                packed, prompts, size = [], set(), 0
            packed.append(group)
            prompts.add(prompt)
            size += len(group)
        if packed:
            yield packed

    def _bodies(self, call: Call, groups: list[list[int]]) -> Iterator[tuple[list[int], bytes]]:
        """Halves a request until each body is within the server's limits."""
        part = call.select(indices := [index for group in groups for index in group])
        exchanges, columns = part.exchanges, dict[str, Any](part.columns)
        if rows := exchanges.variables:
            columns["tools"] = [row.get("tools") for row in rows]
            columns["chat_template_kwargs"] = [{k: v for k, v in row.items() if k != "tools"} for row in rows]
        has_one_prompt = len(set(map(id, exchanges.prompts))) == 1
        request = {
            "prompts": exchanges.prompts[0] if has_one_prompt else exchanges.prompts,
            "responses": [exchange.response for exchange in exchanges],
            "columns": columns,
            "explain": call.explain,
            **({"allow_gaps": True} if call.allows_gaps and (call.has_gaps or self.traits.abstains) else {}),
            **(_as_given(part.given) if part.given else {}),
        }
        try:
            body = json.dumps(request, default=_as_json).encode()
            fault = f"with its prompt it has {len(body):,} bytes, but the server's --max-body is {self._max_body:,}"
        except (TypeError, ValueError, RecursionError) as error:
            body, fault = b"", f"its messages or columns cannot be sent as JSON: {error}"
        if len(indices) > self._max_queue:
            body, fault = b"", f"it has {len(indices):,} responses, but the server's --max-queue is {self._max_queue:,}"
        is_crowded = len(groups) > 1 and sum(map(body.count, b"[{,")) > _MOST_MARKS
        if 0 < len(body) <= self._max_body and not is_crowded:
            yield indices, body
        elif len(indices) == 1:
            raise ResponseError(indices[0], fault)
        elif len(groups) == 1 and self.traits.compares:
            raise ResponseError(indices[0], f"its group must go to the server whole, and {fault}")
        else:
            groups = [[index] for index in indices] if len(groups) == 1 else groups
            yield from self._bodies(call, groups[: len(groups) // 2])
            yield from self._bodies(call, groups[len(groups) // 2 :])


def _as_given(given: Given) -> dict[str, Any]:
    columns = {name: given.selected(values) for name, values in given.columns.items()}
    return {
        "prompts": given.selected(given.prompts),
        "responses": given.selected(given.completions),
        "columns": columns,
    }


def _is_json(values: object) -> bool:
    try:
        json.dumps(values, default=_as_json)
    except (TypeError, ValueError, RecursionError):
        return False
    return True


def _as_json(value: object) -> object:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"a value is a {type(value).__name__}")
    return value.tolist()


def _splits_a_group(call: Call, selections: list[list[int]]) -> bool:
    request_of = {index: number for number, selection in enumerate(selections) for index in selection}
    return any(len({request_of[index] for index in group}) > 1 for group in call.groups())


def _read_details(explanation: dict[str, Any], common_parts: dict[str, Any]) -> Details:
    return Details(
        {name: value for name, value in explanation["parts"].items() if name not in common_parts},
        explanation["texts"],
        {name: np.array(ids, np.int32) for name, ids in explanation["token_ids"].items()},
        explanation["weakest"],
        explanation.get("relative", {}),
    )

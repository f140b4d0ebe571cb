"""Caches the outputs of sequences that may grow, such as rollouts, so that a longer one costs only its new tokens.

The prefix cache holds only KV, so without this cache a token whose output is requested again would be recomputed.
Values are kept for each run of neighbouring positions, such as one turn's tokens, under a hash of all the tokens up to
the run's end.

The same cache serves a teacher's clients, which ask for the rows of a prompt again with each of its responses.
"""

import hashlib
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from typing import Any, Generic, TypeVar

import numpy as np
from cachetools import LRUCache

from sidebranch.planning.request import Generated, Generation, Ints, Request, TopLogProbs, common_prefix, with_adapter
from sidebranch.rows import first_error

_Value = TypeVar("_Value")

_CAPACITY = 32 << 20  # in bytes
_TOP_CAPACITY = 256 << 20  # With k = 100, this holds about as many tokens as a GPU's prefix cache.
# A teacher is not told where a prompt ends, so its runs are cut at multiples of this many positions.
_TOP_RUN = 16
# A request waits for another call if that one is computing over this share of what the request lacks.
_SHARE_WORTH_WAITING = 0.1
_ENTRY_BYTES = 640  # An entry's key, its array's header and its places in the LRU's tables take up to this much.
_BLOCK = 256  # The hash state is saved after each block of this many tokens.
_NO_TOKENS = np.empty(0, np.int32)


class SharedCache(Generic[_Value]):
    """An LRU cache behind a lock. cachetools is not thread-safe, and even a lookup reorders its entries."""

    def __init__(self, capacity: int, size_of: Callable[[_Value], int] | None = None) -> None:
        self._entries = LRUCache[bytes, _Value](capacity, size_of)
        self._lock = threading.Lock()

    def get(self, key: bytes) -> _Value | None:
        with self._lock:
            return self._entries.get(key)

    def update(self, items: Iterable[tuple[bytes, _Value]]) -> None:
        """Stores the items, and skips any value that is larger than the whole cache."""
        with self._lock:
            for key, value in items:
                if self._entries.getsizeof(value) <= self._entries.maxsize:
                    self._entries[key] = value

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()


def _size(value: np.ndarray | Generated) -> int:
    return _ENTRY_BYTES + (value.tokens if isinstance(value, Generated) else value).nbytes


@dataclass(eq=False)
class Answer:
    """A request's result, assembled from cached values, an earlier request's result and newly computed values."""

    request: Request | Generation | None  # what the model must still compute, if anything
    future: Future[Any] | None = None  # the future of that request
    earlier: "Answer | None" = None  # an answer whose whole result is a prefix of this one's
    keys: list[bytes] = field(default_factory=list)  # the cache key of each run of positions after that prefix
    lengths: list[int] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)  # each run's cached values, or None if they must be computed
    cache: SharedCache[Any] | None = None
    _result: Any = None

    @property
    def missing_keys(self) -> list[bytes]:
        return [key for key, value in zip(self.keys, self.values, strict=True) if value is None]

    def result(self) -> Any:
        """Returns the result or a `RowError`, once the futures of this request and the earlier ones are done."""
        unsettled = [self]
        while (earlier := unsettled[-1].earlier) and earlier._result is None:
            unsettled.append(earlier)
        for answer in reversed(unsettled):
            if answer._result is None:
                answer._result = answer._settle()
                answer.future, answer.keys, answer.values = None, [], []  # They would hold the values a second time.
        return self._result

    def _settle(self) -> Any:
        opening = [self.earlier._result] if self.earlier else []
        found = self.future.result() if self.future else None
        if error := first_error([*opening, found]):
            return error
        if self.cache is None:
            return found
        unknown = [index for index, value in enumerate(self.values) if value is None]
        if found is not None:
            bounds = np.cumsum([0, *(self.lengths[index] for index in unknown)]).tolist()
            for index, (start, stop) in zip(unknown, pairwise(bounds), strict=True):
                self.values[index] = found if isinstance(found, Generated) else found[start:stop].copy()
        self.cache.update(zip(self.keys, self.values, strict=True))
        pieces = [*opening, *self.values]
        if len(unknown) == len(pieces):
            return found
        return pieces[0] if isinstance(pieces[0], Generated) else np.concatenate(pieces)


class _Digester:
    """Hashes prefixes of sequences, and reuses the hash state of the prefix shared with the previous sequence."""

    def __init__(self, name: str) -> None:
        self._keys = _NO_TOKENS
        self._blocks = [hashlib.sha256(name.encode())]  # Entry n is the hash state after n blocks.

    def switch_to(self, keys: Ints) -> int:
        """Switches to a new sequence, and returns the length of its common prefix with the previous one."""
        shared = common_prefix(self._keys, keys)
        del self._blocks[shared // _BLOCK + 1 :]
        self._keys = keys
        return shared

    def digest(self, length: int) -> bytes:
        for block in range(len(self._blocks), length // _BLOCK + 1):
            self._blocks.append(self._continued(block - 1, block * _BLOCK))
        digest: bytes = self._continued(length // _BLOCK, length).digest()
        return digest

    def _continued(self, blocks: int, length: int) -> Any:
        state = self._blocks[blocks].copy()
        state.update(self._keys[blocks * _BLOCK : length].tobytes())
        return state


@dataclass(frozen=True)
class _Read:
    """A request that was looked up in the cache. The next request reuses its result if it extends this one."""

    length: int
    positions: Ints
    targets: Ints
    digester: _Digester
    answer: Answer

    def is_prefix_of(self, shared: int, positions: Ints, targets: Ints) -> bool:
        """Returns whether another request starts with all of this one's tokens, requested positions and targets.

        If so, that request would fail whenever this one does. `shared` is the length of their common token prefix.
        """
        count = len(self.positions)
        end = self.positions[-1] + 1
        return (
            shared == self.length
            and count < len(positions)
            and positions[count - 1] == end - 1 < positions[count]
            and np.array_equal(self.positions, positions[:count])
            and np.array_equal(self.targets, targets[:count])
        )


class ReadoutCache:
    def __init__(self) -> None:
        self._values = SharedCache[Any](_CAPACITY, _size)
        self._top_values = SharedCache[Any](_TOP_CAPACITY, _size)
        self._claims: dict[bytes, Future[None]] = {}  # For each run that a call is computing, a future of its end.
        self._claiming = threading.Lock()

    def clear(self) -> None:
        self._values.clear()
        self._top_values.clear()

    @contextmanager
    def claim(self, requests: Sequence[Request], models: Container[int]) -> Iterator[list[Future[None] | None]]:
        """Marks the requests' uncached values as being computed, until the block ends, so that other calls wait.

        Yields None for each request that the caller should run in the block. Any other request is worth running only
        after another call, so it gets a future of that call's end. Waiting for one inside the block could deadlock.
        """
        missing = [answer.missing_keys for answer in self.look_up(requests, models)]
        mine = Future[None]()
        try:
            with self._claiming:
                awaited = [self._claim_or_defer(keys, mine) for keys in missing]
            yield awaited
        finally:
            with self._claiming:
                for key in chain.from_iterable(missing):
                    if self._claims.get(key) is mine:
                        del self._claims[key]
            mine.set_result(None)

    def _claim_or_defer(self, keys: list[bytes], mine: Future[None]) -> Future[None] | None:
        others = [claim for key in keys if (claim := self._claims.get(key, mine)) is not mine]
        if len(others) > _SHARE_WORTH_WAITING * len(keys):
            return others[0]
        for key in keys:
            self._claims.setdefault(key, mine)
        return None

    def look_up(self, requests: Sequence[Request | Generation], models: Container[int]) -> list[Answer]:
        """Looks up the cached values of the requests that set `grows_from` and that run on one of `models`.

        A request that extends the previous one also reuses that one's result. So when every prefix of a rollout is
        scored, each position is computed only once.
        """
        answers = []
        last: dict[object, _Read] = {}
        for request in requests:
            if not request.grows_from or request.model not in models:
                answers.append(Answer(request))
            elif isinstance(request, Generation):
                answers.append(self._look_up_text(request))
            elif len(request.positions):
                kind = request.model, request.readout
                last[kind] = self._look_up_reads(request, last.get(kind))
                answers.append(last[kind].answer)
            else:
                answers.append(Answer(request))
        return answers

    def _look_up_text(self, request: Generation) -> Answer:
        digest = hashlib.sha256(f"{request.model} seed {request.seed}:".encode())
        digest.update(with_adapter(request.tokens, request.adapter, request.adapter_start).tobytes())
        text = self._values.get(key := digest.digest())
        return Answer(None if text else request, keys=[key], lengths=[1], values=[text], cache=self._values)

    def _look_up_reads(self, request: Request, previous: _Read | None) -> _Read:
        digester = previous.digester if previous else _Digester(f"{request.model} {request.readout}:")
        shared = digester.switch_to(with_adapter(request.tokens, request.adapter, request.adapter_start))
        positions = np.asarray(request.positions, np.int32)
        targets = _NO_TOKENS if request.targets is None else request.targets
        is_top = isinstance(request.readout, TopLogProbs)
        cache = self._top_values if is_top else self._values
        answer = Answer(None, cache=cache)
        first = 0
        if previous and previous.is_prefix_of(shared, positions, targets):
            answer.earlier = previous.answer
            first = len(previous.positions)
        breaks = first + _run_starts(positions[first:], is_top) if len(positions) > first + 1 else ()
        unknown = []
        for start, stop in pairwise([first, *breaks, len(positions)]):
            run = digester.digest(int(positions[stop - 1]) + 1)
            run += positions[start:stop].tobytes() + targets[start:stop].tobytes()
            answer.keys.append(hashlib.sha256(run).digest())
            answer.lengths.append(stop - start)
            answer.values.append(cache.get(answer.keys[-1]))
            if answer.values[-1] is None:
                unknown.append(np.arange(start, stop))
        if unknown:
            answer.request = _narrowed(request, positions, np.concatenate(unknown))
        return _Read(len(request.tokens), positions, targets, digester, answer)


def _run_starts(positions: Ints, is_top: bool) -> np.ndarray:
    """Returns the indices at which a run of neighbouring positions starts, other than the first run."""
    starts = np.diff(positions) > 1
    if is_top:
        starts |= positions[1:] % _TOP_RUN == 0
    return 1 + np.flatnonzero(starts)


def _narrowed(request: Request, positions: Ints, indices: np.ndarray) -> Request:
    if len(indices) == len(positions):
        return request
    targets = None if request.targets is None else request.targets[indices]
    if isinstance(request.readout, TopLogProbs):
        # The cached rows show where the prompt ends, and a model with recurrent layers must keep its state there.
        request = replace(request, prompt_length=max(request.prompt_length, int(positions[indices[0]]) + 1))
    return replace(request, positions=positions[indices], targets=targets)

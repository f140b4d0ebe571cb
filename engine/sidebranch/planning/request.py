"""Requests to a model, and their state while they run.

A request asks either for a read-out (a value at chosen positions, such as a log-probability) or for generated text.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import pairwise
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]

TOKEN_BITS = 22


class Readout(Enum):
    """The kinds of value that a model can return at a position. Each comment gives the shape of a request's result."""

    HEAD = auto()  # [positions, outputs]: the reward head's values
    LOG_PROB = auto()  # [positions]: the log-probability that each position gives to its target token
    HIDDEN = auto()  # [positions, hidden]: the last hidden state
    EMBEDDING = auto()  # [positions, hidden]: the last hidden state, scaled to unit length
    MEAN = auto()  # [positions, hidden]: an encoder's mean state from the position to the end, of unit length
    NEXT_TOKEN = auto()  # a sampled token, which a `Generation` asks for

    @property
    def uses_logits(self) -> bool:
        """Whether the read-out applies the LM head at chosen positions, so that the model must keep that head."""
        return self is Readout.LOG_PROB

    @property
    def needs_lm_head(self) -> bool:
        return self.uses_logits or self is Readout.NEXT_TOKEN


@dataclass(frozen=True, slots=True)
class TopLogProbs:
    """A read-out that extends `Readout.LOG_PROB`, and so runs on any model that was loaded for that one.

    Its result is [positions, 1 + 2k]: the target's log-probability, those of the k likeliest tokens, and their ids.
    float32 holds an id exactly.
    """

    k: int
    temperature: float
    uses_logits = True


AnyReadout = Readout | TopLogProbs


@dataclass(frozen=True, slots=True, eq=False)
class Request:
    """Asks for one kind of value, such as the reward head's output, at some positions of one sequence."""

    tokens: Ints  # [length]
    readout: AnyReadout
    positions: Sequence[int] | Ints  # Ascending. A position may repeat, to read several targets there.
    prompt_length: int = 0  # The length of the prefix to cache for later requests. Only speed depends on it.
    targets: Ints | None = None  # [positions], for log-probabilities
    model: int = 0  # the model's number in the engine
    adapter: int = 0  # 0 is the base model.
    adapter_start: int = 0  # The adapter acts from this position on.
    # The length of a prefix that a later call may extend, as when a rollout gains a turn. If it is not 0, that prefix's
    # KV and the request's results are cached.
    grows_from: int = 0
    counted: int = 0  # The leading tokens that an earlier request for the same result has counted as input.

    def __post_init__(self) -> None:
        positions = self.positions
        if not len(self.tokens) or not _ascends(positions):
            raise ValueError("a request needs tokens, and positions that ascend")
        if len(positions) and not 0 <= positions[0] <= positions[-1] < len(self.tokens):
            raise ValueError(f"cannot read {positions} of {len(self.tokens)} tokens")
        if self.readout.uses_logits and (self.targets is None or len(self.targets) != len(positions)):
            raise ValueError("a request for log-probabilities needs one target for each position")

    @property
    def input_tokens(self) -> int:
        return len(self.tokens) - self.counted


def _ascends(positions: Sequence[int] | Ints) -> bool:
    if isinstance(positions, np.ndarray):
        return bool((positions[:-1] <= positions[1:]).all())
    return positions.step > 0 if isinstance(positions, range) else all(a <= b for a, b in pairwise(positions))


@dataclass(frozen=True, slots=True, eq=False)
class Generation:
    """Asks for the continuation of one sequence."""

    tokens: Ints  # [length]
    seed: int = 0  # 64 bits
    adapter: int = 0  # 0 is the base model.
    adapter_start: int = 0  # The adapter acts from this position on, which is at most the prompt's last.
    model: int = 0
    # The positions at which later requests may fork from this sequence. They affect only the speed of a model with
    # recurrent layers.
    later_forks: Sequence[int] = ()
    grows_from: int = 0  # If not 0, the generated text is cached for later calls; see `Request.grows_from`.

    @property
    def input_tokens(self) -> int:
        return len(self.tokens)


@dataclass(frozen=True, slots=True, eq=False)
class Generated:
    """The result of a `Generation`."""

    tokens: Ints  # the prompt, the generated tokens, and any stop or closing token
    text_start: int
    text_end: int
    head_value: float | None  # the reward head's value at the end-of-turn token; None if the head is not read

    @property
    def text_tokens(self) -> Ints:
        return self.tokens[self.text_start : self.text_end]


@dataclass(frozen=True)
class Stopping:
    """The conditions that end a generated text."""

    max_new_tokens: int
    min_new_tokens: int = 0
    stop_tokens: frozenset[int] = frozenset()
    # A token that is appended to every generated text, in place of any stop token. The reward head is read there.
    closing_token: int | None = None
    caches_text: bool = False  # Whether to keep the text's KV in the prefix cache, for a request that continues it.

    def slots_for(self, given: int) -> int:
        """Returns the most KV slots that a sequence with a prompt of `given` tokens needs.

        The last token goes through the model only if it is a closing token, at which the reward head is read.
        """
        return given + self.max_new_tokens + (-1 if self.closing_token is None else 1)


def next_token_request(tokens: Ints, start: int, prompt_length: int = 0, model: int = 0) -> Request:
    """Asks for the log-probability of each token from `start` on. A sequence's first token has none."""
    start = max(start, 1)
    return Request(tokens, Readout.LOG_PROB, range(start - 1, len(tokens) - 1), prompt_length, tokens[start:], model)


def split_keys(keys: Ints) -> tuple[Ints, Ints]:
    """Undoes `with_adapter`: returns each key's adapter (for an encoder, its token type) and its token id."""
    return keys >> TOKEN_BITS, keys & (1 << TOKEN_BITS) - 1


def with_adapter(tokens: Ints, adapter: int, start: int) -> Ints:
    """Returns the keys that the tree and the cache match on: each token, with its adapter in the high bits.

    KV depends on every earlier token and on the weights that computed it. So two sequences may share KV exactly as far
    as their keys agree. An ordinary LoRA shares nothing with the base model, while an activated LoRA (aLoRA) shares the
    tokens before `start`. An encoder's keys have the token type in the high bits.
    """
    if not adapter:
        return tokens
    keys = tokens.copy()
    keys[start:] |= adapter << TOKEN_BITS
    return keys


def common_prefix(first: Ints, second: Ints) -> int:
    """Returns the number of leading tokens that two sequences share."""
    length = min(len(first), len(second))
    if length == 0:
        return 0
    differs = first[:length] != second[:length]
    index = int(differs.argmax())
    return index if differs[index] else length


_Request = TypeVar("_Request", Request, Generation)


@dataclass(slots=True, eq=False)
class JobState:
    """The counters of one call's requests. Jobs share the steps fairly, and each is aborted as a whole."""

    totals: "JobState | None" = None  # The engine's totals, to which every count is also added.
    input_tokens: int = 0
    computed_tokens: int = 0
    generated_tokens: int = 0
    submitted: int = 0  # the number of requests submitted
    finished: float = 0  # The number of requests finished. Each generated token adds a fraction of a request.
    error: BaseException | None = None  # why the job was aborted, if it was

    def count(self, input_tokens: int = 0, computed_tokens: int = 0, generated_tokens: int = 0) -> None:
        self.input_tokens += input_tokens
        self.computed_tokens += computed_tokens
        self.generated_tokens += generated_tokens
        if self.totals:
            self.totals.count(input_tokens, computed_tokens, generated_tokens)


@dataclass(slots=True, eq=False)
class RequestState(Generic[_Request]):
    """A request in a scheduler, with its result so far."""

    request: _Request
    job: JobState = field(default_factory=JobState)
    future: Future[Any] = field(default_factory=Future)  # The engine sets this once the result is complete.
    result: Any = None
    unread: int = 0  # positions whose values have not come back yet
    is_scheduled: bool = False  # Whether all the request's tokens are in a step or in the cache.
    is_finite: bool = True  # Whether the result is free of NaN and infinity. If not, the engine reruns the request.

    def fill(self, first: int, values: np.ndarray) -> None:
        """Stores values in the result, from index `first` on. A request may be read over several steps."""
        if self.result is None:
            self.result = np.empty((self.unread, *values.shape[1:]), values.dtype)
        self.result[first : first + len(values)] = values
        self.unread -= len(values)

"""What a reward asks of a model."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]

TOKEN_BITS = 22


class Readout(Enum):
    HEAD = auto()  # the reward head's value at a position
    LOG_PROB = auto()  # the log-probability that a position gives to the token after it
    NEXT_TOKEN = auto()  # a token drawn from the last position's logits; asked for by a `Generation`
    EMBEDDING = auto()  # the last hidden state at a position
    MEAN = auto()  # an encoder's mean last hidden state, from a position to the end


@dataclass(frozen=True, slots=True, eq=False)
class Request:
    """One token sequence; its result is one float for each of `positions`."""

    tokens: Ints  # [length]
    readout: Readout
    positions: range
    prompt_length: int = 0  # how much is worth caching for later calls; affects speed only

    def __post_init__(self) -> None:
        readable = len(self.tokens) - (self.readout is Readout.LOG_PROB)
        if self.positions and not 0 <= self.positions.start < self.positions.stop <= readable:
            raise ValueError(f"cannot read {self.positions} of {len(self.tokens)} tokens")


@dataclass(frozen=True, slots=True, eq=False)
class Generation:
    """One sequence to be continued."""

    tokens: Ints  # [length]
    seed: int = 0  # of 64 bits
    adapter: int = 0  # 0 is the base model
    adapter_start: int = 0  # the first position that it acts on; at most the last given one


@dataclass(frozen=True, slots=True, eq=False)
class Generated:
    request: Generation
    tokens: Ints  # given and generated, with the stop or closing token
    text_end: int  # where that token is
    head_value: float | None  # at the closing token

    @property
    def text_tokens(self) -> Ints:
        return self.tokens[len(self.request.tokens) : self.text_end]


@dataclass(frozen=True)
class Stopping:
    max_new_tokens: int
    min_new_tokens: int = 0
    stop_tokens: frozenset[int] = frozenset()
    closing_token: int | None = None  # if set, it ends every text, in place of any stop token, and the head reads it

    def length_for(self, given: int) -> int:
        """The most tokens that a sequence can end with."""
        return given + self.max_new_tokens + (self.closing_token is not None)

    def slots_for(self, given: int) -> int:
        """The most that are computed: a last token is, only if the head reads it."""
        return self.length_for(given) - (self.closing_token is None)


def split_keys(keys: Ints) -> tuple[Ints, Ints]:
    """The adapters, or an encoder's token types, and the tokens."""
    return keys >> TOKEN_BITS, keys & (1 << TOKEN_BITS) - 1


def with_adapter(tokens: Ints, adapter: int, start: int) -> Ints:
    """The keys that the tree and the cache match on: each token, with the adapter that computes it in its high bits.

    KV depends on every earlier token and on the weights that computed it. So two sequences may share KV exactly as
    far as their keys agree: an ordinary LoRA shares nothing with the base model, and an activated one its prefix.
    An encoder's keys have the token type there.
    """
    keys = tokens.copy()
    keys[start:] |= adapter << TOKEN_BITS
    return keys


def common_prefix(first: Ints, second: Ints) -> int:
    """The number of leading tokens that two sequences share."""
    length = min(len(first), len(second))
    if length == 0:
        return 0
    differs = first[:length] != second[:length]
    index = int(differs.argmax())
    return index if differs[index] else length

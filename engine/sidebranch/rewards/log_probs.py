"""The arguments and results of `log_probs`, which reads a model's log-probability of each token of some sequences."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from sidebranch.errors import InputError, blaming, check_whole_number
from sidebranch.planning.request import TOKEN_BITS, Floats, Ints

MOST_TOP_K = 256  # The kernels' limit, which a server's client cannot import without torch.
_TEMPERATURES = 1e-3, 1e3

TokenIds = Sequence[int] | Ints


@dataclass(frozen=True, eq=False)
class LogProbs:
    """The log-probabilities of one response's tokens, and of the likeliest tokens in their places."""

    values: Floats  # [tokens]
    top_ids: Ints  # [tokens, top_k], best first
    top_values: Floats  # [tokens, top_k]
    reference_values: Floats | None = None  # [tokens]; None if there is no reference model


@dataclass(frozen=True)
class LogProbCall:
    """Asks for the log-probability of each token of `sequence[start:]`, for each sequence."""

    sequences: Sequence[Ints]
    starts: Sequence[int]  # Each is at least 1, since nothing predicts a sequence's first token.
    top_k: int = 0
    temperature: float = 1.0
    with_reference: bool = True
    # Whether to cache the results by prefix. Trainers' clients ask for the prompt's rows again with each response.
    shares_rows: bool = False

    def __post_init__(self) -> None:
        check_whole_number("top_k", self.top_k, 0, MOST_TOP_K)
        temperature: object = self.temperature
        low, high = _TEMPERATURES
        if isinstance(temperature, bool) or not isinstance(temperature, Real) or not low <= self.temperature <= high:
            raise InputError(f"temperature must be a number from {low:g} to {high:g}, not {temperature!r:.80}")

    def __len__(self) -> int:
        return len(self.sequences)


def make_log_prob_call(
    prompt_ids: TokenIds | Iterable[TokenIds], response_ids: Iterable[TokenIds], top_k: int, temperature: float
) -> LogProbCall:
    """Validates the arguments of `Reward.log_probs`, and joins each response to its prompt."""
    prompts = _as_list(prompt_ids, "prompt_ids")
    responses = _as_list(response_ids, "response_ids")
    if responses and not _is_list(responses[0]):
        raise InputError("response_ids must hold a list of token ids for each response, even if there is only one")
    shared = None
    if prompts and _is_list(prompts[0]):
        if len(prompts) != len(responses):
            raise InputError(f"got {len(prompts)} prompts for {len(responses)} responses; give one, or one for each")
    elif prompts or responses:
        shared = _read_prompt(prompts, "prompt_ids")
    sequences = []
    starts = []
    for index, response in enumerate(responses):
        with blaming(index):
            prompt = _read_prompt(prompts[index], "its prompt") if shared is None else shared
            sequences.append(np.concatenate([prompt, read_ids(response, "it")]))
        starts.append(len(prompt))
    return LogProbCall(sequences, starts, top_k, temperature)


def read_ids(value: Any, name: str) -> Ints:
    """Converts a list, an array or a tensor to token ids. The model checks later that they are in its vocabulary."""
    ids = _as_list(value, name)
    if not set(map(type, ids)) <= {int}:
        ids = list(map(_as_python, ids))
        for item in ids:
            if type(item) is not int:
                raise InputError(f"{name} must hold token ids, which are whole numbers, not {item!r:.40}")
    # The engine keeps an adapter's number in the bits above an id, so a larger id would pass for another token.
    for extreme in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= extreme < 1 << TOKEN_BITS:
            hint = "; remove any padding or masked labels" if extreme < 0 else ""
            raise InputError(f"{name} has token id {extreme!s:.40}, which is outside the vocabulary{hint}")
    return np.array(ids, np.int32)


def _read_prompt(value: Any, name: str) -> Ints:
    if not len(ids := read_ids(value, name)):
        raise InputError(f"{name} is empty, but the response's first token needs one before it, such as BOS")
    return ids


def _as_list(value: Any, name: str) -> list[Any]:
    value = _as_python(value)
    if isinstance(value, str | bytes):
        raise InputError(f"{name} must be token ids, not text; tokenise it first")
    if not isinstance(value, Iterable) or isinstance(value, Mapping | Set):
        raise InputError(f"{name} must be a list, not {type(value).__name__}")
    return list(value)


def _is_list(value: Any) -> bool:
    return isinstance(_as_python(value), Iterable)


def _as_python(value: Any) -> Any:
    """Converts an array, a tensor on any device, or one of their scalars, to Python's lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value

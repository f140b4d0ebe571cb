"""Baselines that the commands do not use, chiefly transformers with each prompt's KV cache reused by hand."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache

from sidebranch.benchmark.baselines.generating import Rows, generate
from sidebranch.benchmark.baselines.judging import Row, last_states, to_logits
from sidebranch.benchmark.baselines.scoring import Scores, Tokens
from sidebranch.text.chats import Turns

_RESPONSE_START = 16  # Rows that agree for this many tokens after their prompt have one response.


@torch.inference_mode()
def score_reusing_kv(model: Any, prompts: Sequence[Turns], sequences: Sequence[Tokens], batched: bool) -> Scores:
    """Runs what a prompt's candidates have in common once, and then the rest as one batch or one at a time."""
    scores = []
    for _, group in groupby(zip(prompts, sequences, strict=True), key=lambda pair: pair[0]):
        rows = [tokens.ids for _, tokens in group]
        if len(rows) == 1:
            scores.append(model(torch.tensor(rows), use_cache=False).logits[:, 0])
            continue
        shared = _shared_length(rows)
        cache = DynamicCache(config=model.config)
        _continue(model, [rows[0][:shared]], cache)
        rests = [row[shared:] for row in rows]
        if batched:
            cache.batch_repeat_interleave(len(rows))
            width = max(map(len, rests))
            padding = [model.config.pad_token_id]
            scores.append(_continue(model, [rest + padding * (width - len(rest)) for rest in rests], cache))
        else:
            for rest in rests:
                scores.append(_continue(model, [rest], cache))
                cache.crop(-len(rest))
    return torch.cat(scores).double().numpy()


@torch.inference_mode()
def generate_reusing_kv(model: Any, rows: Rows, siblings: int, **options: Any) -> tuple[list[list[int]], Any]:
    """Runs the one prompt once and each response once, and returns the new tokens and the cache.

    Each response has `siblings` consecutive rows.
    """
    prompt = _shared_length(rows)
    response = min(_shared_length(rows[first : first + siblings]) for first in range(0, len(rows), siblings))
    cache = DynamicCache(config=model.config)
    model.model(torch.tensor([rows[0][:prompt]]), cache=cache)
    cache.batch_repeat_interleave(len(rows) // siblings)
    model.model(torch.tensor([row[prompt:response] for row in rows[::siblings]]), cache=cache)
    cache.batch_repeat_interleave(siblings)
    return generate(model, rows, response, cache=cache, **options), cache


@torch.inference_mode()
def logits_reusing_kv(model: Any, rows: Sequence[Row], batched: bool) -> Tensor:
    """Runs the one prompt once and each response once, and then each response's questions as a batch or singly."""
    cache = DynamicCache(config=model.config)
    states = dict[Row, Tensor]()
    prompt = _shared_length(rows)
    last_states(model, [rows[0][:prompt]], cache)
    for _, members in groupby(sorted(rows), key=lambda row: row[prompt : prompt + _RESPONSE_START]):
        shared = _shared_length(group := list(members))
        last_states(model, [group[0][prompt:shared]], cache)
        if batched:
            (copied := deepcopy(cache)).batch_repeat_interleave(len(group))
            states |= zip(group, last_states(model, [row[shared:] for row in group], copied), strict=True)
        else:
            for row in group:
                [states[row]] = last_states(model, [row[shared:]], cache)
                cache.crop(shared - len(row))
        cache.crop(prompt - shared)
    return to_logits(model, torch.stack([states[row] for row in rows]))


def _shared_length(rows: Sequence[Sequence[int]]) -> int:
    """Returns the length of the common prefix, short enough to leave each row a token."""
    differing = (position for position, column in enumerate(zip(*rows, strict=False)) if len(set(column)) > 1)
    return next(differing, min(map(len, rows)) - 1)


def _continue(model: Any, rows: Rows, cache: Any) -> Tensor:
    """Returns the head's values, [rows]. The cache is passed by position, since its keyword varies by version."""
    logits: Tensor = model(torch.tensor(rows), None, None, cache, use_cache=True).logits
    return logits[:, 0]


def generate_by_adapter(model: Any, rows: Rows, names: Sequence[str], **options: Any) -> list[list[int]]:
    """Generates in one call for each adapter. Row i has the adapter names[i % len(names)]."""
    new_tokens: list[list[int]] = [[] for _ in rows]
    for first, name in enumerate(names):
        model.set_adapter(name)
        new_tokens[first :: len(names)] = generate(model, rows[first :: len(names)], **options)
    return new_tokens


class Float32Compute(TorchFunctionMode):
    """Within this context a 16-bit Llama or Qwen computes in float32, with no second copy of its weights in memory."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.linear:
            args = tuple(None if tensor is None else tensor.float() for tensor in args)
        result = func(*args, **(kwargs or {}))
        return result.float() if func is F.embedding else result

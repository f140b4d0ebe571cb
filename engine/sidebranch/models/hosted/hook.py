"""Replaces transformers' attention with ours, through its attention and mask registries."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import transformers  # Names are looked up on use, because importing the model classes takes seconds.
from torch import Tensor

_NAME = "sidebranch"
_Value = TypeVar("_Value")


@dataclass(frozen=True, eq=False)
class MaskRule:
    """A placeholder for the dense attention mask. A model that computes with it fails, and takes a slower path."""

    sees: Callable[..., Tensor]  # transformers' mask function: (batch, head, query position, key position) -> bool.

    def __getitem__(self, index: tuple[object, ...]) -> "MaskRule":
        """Allows a slice that keeps the whole mask, which Gemma-4 takes. Any other slice raises."""
        if not all(each in (slice(None), slice(0, None)) for each in index):
            raise TypeError(f"a {MaskRule.__name__} cannot be cut")
        return self


# (q, k, v, mask, keywords) -> [rows, heads, value_dim], where q, k and v are each [rows, heads, head_dim].
Attend = Callable[[Tensor, Tensor, Tensor, Any, dict[str, Any]], Tensor]

_ATTEND = ContextVar[Attend]("attend")


def install(backbone: Any) -> None:
    transformers.AttentionInterface.register(_NAME, _attend)
    transformers.AttentionMaskInterface.register(_NAME, lambda *, mask_function, **_: MaskRule(mask_function))
    for module in backbone.modules():
        if hasattr(getattr(module, "config", None), "_attn_implementation"):
            module.config._attn_implementation = _NAME


def run_packed(backbone: Any, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    """Runs all rows as one sequence, and returns the last hidden states, [rows, hidden]."""
    ids = tokens.long()[None]
    # Without a mask, transformers would look for packed sequences in the position ids, which syncs with the host.
    inputs = {"input_ids": ids, "position_ids": positions.long()[None], "attention_mask": torch.ones_like(ids)}
    with setting(_ATTEND, attend), torch.no_grad():
        hidden: Tensor = backbone(**inputs, use_cache=False)[0][0]
    return hidden


@contextmanager
def setting(variable: ContextVar[_Value], value: _Value) -> Iterator[None]:
    """Sets a context variable for a block. A step's inputs reach the layers this way, since some models drop kwargs."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **keywords: Any
) -> tuple[Tensor, None]:
    q, k, v = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    return _ATTEND.get()(q, k, v, attention_mask, keywords)[None], None

"""Describes a decoder that runs on transformers' layers, from its config alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sidebranch.checkpoints.checkpoint import LONGEST
from sidebranch.errors import ModelError
from sidebranch.models.hosted.recurrent import RECURRENT_LAYER_TYPES
from sidebranch.planning.request import TOKEN_BITS

_LAYER_TYPES = ("full_attention", "sliding_attention", "attention")
_ROPE_TYPES = ("default", "llama3", "linear", "yarn", "dynamic", "proportional", "longrope")


def stated_limit(config: Any) -> int:
    """Returns the most positions that a config allows. XLNet's config says -1 for no limit."""
    names = ("max_position_embeddings", "max_seq_len", "max_target_positions")
    return next((limit for name in names if (limit := getattr(config, name, None) or 0) > 0), LONGEST)


@dataclass(frozen=True)
class HostedArchitecture:
    config: Any  # For a multimodal model, the text config.
    reason: str  # Why our own layers cannot run the model.
    may_share: bool = True  # Whether sequences may share prefixes. `backend="transformers"` turns that off.

    def __post_init__(self) -> None:
        if self.vocabulary > 1 << TOKEN_BITS:
            raise ModelError(f"a vocabulary of over {1 << TOKEN_BITS:,} tokens is not supported")

    @property
    def vocabulary(self) -> int:
        return int(self.config.vocab_size)

    @property
    def hidden(self) -> int:
        return int(self.config.hidden_size)

    @property
    def max_length(self) -> int:
        return stated_limit(self.config)

    def obstacle(self, longest: int) -> str | None:
        """Returns why the config rules out sharing prefixes, or None. A short test run would miss these causes."""
        if not self.may_share:
            return self.reason
        known = {*_LAYER_TYPES, RECURRENT_LAYER_TYPES.get(self.config.model_type)}
        if kinds := set(getattr(self.config, "layer_types", None) or ()).difference(known):
            return f"it has layers of the type {', '.join(sorted(kinds))}"
        return self.rope_obstacle(longest)

    def rope_obstacle(self, longest: int) -> str | None:
        """Returns why RoPE could make cached keys depend on the sequence's length, up to `longest` tokens, or None."""
        for rope in self._ropes():
            if (kind := rope.get("rope_type", "default")) not in _ROPE_TYPES:
                return f"its RoPE is of the unknown type {kind!r}"
            if kind == "longrope" and (limit := rope.get("original_max_position_embeddings", 0)) < longest:
                return f"its LongRoPE changes past {limit:,} tokens, and max_length is above that"
        return None

    def _ropes(self) -> Iterator[dict[str, Any]]:
        """Yields the config's RoPE parameters: one set, or one for each type of layer."""
        parameters = getattr(self.config, "rope_parameters", None) or {}
        return (each for each in (parameters, *parameters.values()) if isinstance(each, dict))

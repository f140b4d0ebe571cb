"""Rotary position embeddings (RoPE). The attention layer applies the rotation as it writes its keys."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from sidebranch.errors import UnsupportedError
from sidebranch.models.layers.module import Module, WeightLoader

# RoPE types whose frequencies do not depend on the sequence length, within the model's limit. Sharing KV needs that.
_STATIC_ROPE_TYPES = ("default", "llama3", "linear", "yarn", "dynamic")


@dataclass
class Rotary(Module):
    frequencies: tuple[float, ...]  # [head_dim / 2]
    scale: float

    def read_weights(self, loader: WeightLoader) -> None:
        self._frequencies = torch.tensor(self.frequencies, dtype=torch.float32, device=loader.device)

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the cosines and sines for `positions`, each [rows, head_dim / 2] in float32."""
        angles = positions[:, None] * self._frequencies
        return angles.cos() * self.scale, angles.sin() * self.scale


def read_rotary(config: Any, head_dim: int) -> Rotary:
    """Returns the embedding that a config's `rope_parameters` describe."""
    parameters = config.rope_parameters
    if parameters.get("partial_rotary_factor", 1) != 1:
        raise UnsupportedError("partial_rotary_factor is not supported")
    if (rope_type := parameters["rope_type"]) not in _STATIC_ROPE_TYPES:
        raise UnsupportedError(f"RoPE type {rope_type!r} is not supported; supported: {', '.join(_STATIC_ROPE_TYPES)}")
    if rope_type == "default":
        return plain_rotary(parameters["rope_theta"], head_dim)
    frequencies, scale = ROPE_INIT_FUNCTIONS[rope_type](config)
    return Rotary(tuple(frequencies.tolist()), scale)


def plain_rotary(theta: float, head_dim: int) -> Rotary:
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float32, device="cpu") / head_dim
    return Rotary(tuple((1.0 / theta**exponents).tolist()), 1.0)

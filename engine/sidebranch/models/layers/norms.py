"""Normalisation layers, each fused with the residual addition before it.

The residual is float32 in any dtype. Rounding it at each addition would cause about half of bfloat16's error.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from sidebranch.checkpoints.tensors import Shapes
from sidebranch.models.layers.linear import Linear
from sidebranch.models.layers.module import Module, WeightLoader
from sidebranch_kernels import Float8


@dataclass
class RMSNorm(Module):
    name: str
    width: int
    eps: float

    def shapes(self) -> Shapes:
        return {f"{self.name}.weight": (self.width,)}

    def read_weights(self, loader: WeightLoader) -> None:
        self.weight = loader.read(*self.shapes(), dtype=torch.float32)
        self._dtype = loader.activation_dtype

    def __call__(self, residual: Tensor, update: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
        """Adds any `update` to `residual` in place, and returns the norm of the sum. All are [rows, width].

        The norm has the activations' dtype, unless `dtype` is given.
        """
        return self.ops.add_rms_norm(update, residual, self.weight, self.eps, dtype or self._dtype)

    def input_for(self, layer: Linear, residual: Tensor, update: Tensor | None) -> Tensor | Float8:
        """Like calling the norm, but also quantises the result, in the same kernel, if `layer` takes it in FP8."""
        if layer.takes_float8:
            return self.ops.add_rms_norm_float8(update, residual, self.weight, self.eps)
        return self(residual, update)


@dataclass
class LayerNorm(Module):
    name: str
    width: int
    eps: float

    def shapes(self) -> Shapes:
        return {f"{self.name}.weight": (self.width,), f"{self.name}.bias": (self.width,)}

    def read_weights(self, loader: WeightLoader) -> None:
        self.weight, self.bias = (loader.read(name, dtype=torch.float32) for name in self.shapes())

    def __call__(self, residual: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the norm of `residual + update` in float32, and again in `update`'s dtype. All are [rows, width]."""
        return self.ops.add_layer_norm(update, residual, self.weight, self.bias, self.eps)

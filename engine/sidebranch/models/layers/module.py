"""The base class of all layers, and the loader that gives them their weights."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from sidebranch.checkpoints.adapters import Adapter
from sidebranch.checkpoints.float8 import scale_name
from sidebranch.checkpoints.tensors import Shapes
from sidebranch.checkpoints.unmerged import Unmerged, join_factors, widen
from sidebranch_kernels import Float8, KernelSet, torch_ops
from sidebranch_kernels.interface import FLOAT8, FLOAT8_MAX


@dataclass(frozen=True)
class WeightLoader:
    """Where a model's tensors come from, and the kernels, device and dtype that it will run on."""

    tensor: Callable[[str], Tensor]  # Reads a tensor by its name in the checkpoint.
    ops: KernelSet
    device: torch.device
    dtype: torch.dtype
    adapters: Sequence[Adapter] = ()
    widens: bool = False  # Whether the kernels keep activations in float32, and upcast bfloat16 weights themselves.
    unmerged: Callable[[str, torch.dtype], Unmerged | None] = lambda name, dtype: None  # A weight and its separate LoRA
    is_float8: bool = False  # Whether a decoder's layers multiply in FP8.
    is_quantised: bool = False  # Whether the checkpoint is stored in FP8. Its 16-bit layers then stay in 16 bits.

    @property
    def activation_dtype(self) -> torch.dtype:
        return torch.float32 if self.widens else self.dtype

    def read_linear(self, *names: str) -> tuple[Tensor, Tensor | None]:
        """Returns the layers' concatenated weights, and the down projection of any LoRA that could not be merged."""
        found = [self.unmerged(name, self.dtype) for name in names]
        if not any(found):
            return self.read_matrix(*names), None
        parts = [part or Unmerged.without_term(self.tensor(name)) for name, part in zip(names, found, strict=True)]
        parts = [
            replace(part, weight=self._dequantised(name, part.weight)) for name, part in zip(names, parts, strict=True)
        ]
        weight, down = widen(parts, self.device, self.dtype)
        return weight, self.ops.pack_weight(down, self.dtype)

    def read_float8(self, *names: str) -> tuple[Float8, Tensor | None] | None:
        """Like `read_linear`, but in FP8. Returns None if an FP8 checkpoint leaves any of these weights unquantised."""
        parts = [self.unmerged(name, FLOAT8) or Unmerged.without_term(self.tensor(name)) for name in names]
        if self.is_quantised and any(part.weight.dtype != FLOAT8 for part in parts):
            return None
        weights = [self._quantised(name, part.weight.to(self.device)) for name, part in zip(names, parts, strict=True)]
        weight = Float8(torch.cat([each.values for each in weights]), torch.cat([each.scales for each in weights]))
        if not any(len(part.down) for part in parts):
            return weight, None
        down, up = join_factors(parts)
        down = self.ops.pack_weight(down.to(self.device, self.dtype), self.dtype)
        return _append_columns(weight, up.to(self.device)), down

    def read_matrix(self, *names: str) -> Tensor:
        """Like `read`, but keeps bfloat16 weights in bfloat16 if the kernels upcast them on the fly."""
        tensors = [self._dequantised(name, self.tensor(name)) for name in names]
        is_narrow = self.dtype == torch.bfloat16 or all(tensor.dtype == torch.bfloat16 for tensor in tensors)
        dtype = torch.bfloat16 if self.widens and is_narrow else self.activation_dtype
        return torch.cat([tensor.to(self.device, dtype) for tensor in tensors])

    def read(self, *names: str, dtype: torch.dtype | None = None) -> Tensor:
        """Returns a copy of the named tensors on the device, joined along their first dimension.

        The tensors are read one at a time, so that loading needs little more memory than the loaded model.
        """
        return torch.cat([self.tensor(name).to(self.device, dtype or self.activation_dtype) for name in names])

    def _quantised(self, name: str, weight: Tensor) -> Float8:
        """Quantises a weight, or pairs one that is stored in FP8 with its scales."""
        if weight.dtype != FLOAT8:
            return torch_ops.quantise(weight)
        scales = self.tensor(scale_name(name)).to(weight.device, torch.float32)
        return Float8(weight, scales.reshape(-1, 1).expand(len(weight), 1))

    def _dequantised(self, name: str, weight: Tensor) -> Tensor:
        return self._quantised(name, weight).dequantised() if weight.dtype == FLOAT8 else weight


def _append_columns(weight: Float8, columns: Tensor) -> Float8:
    """Appends float32 columns to a weight. A row's scale grows by a power of two if they would not fit its range.

    Any other factor would round the row's FP8 values a second time.
    """
    excess = columns.abs().amax(1, keepdim=True) / (FLOAT8_MAX * weight.scales)
    growth = excess.log2().ceil().clamp(min=0).exp2()
    scales = weight.scales * growth
    return Float8(torch.cat([weight.values.float() / growth, columns / scales], 1).to(FLOAT8), scales)


class Module:
    """A layer, or a group of layers.

    As a family builds it, a module holds only names, sizes and options. So it costs nothing to build, and a checkpoint
    can be checked against its `shapes` before any weight is read. `load` returns a copy that has weights and can run.

    A module with tensors overrides `shapes` and `read_weights`. A module that only holds others needs neither.
    """

    ops: KernelSet

    def shapes(self) -> Shapes:
        """Returns the shape of each tensor that the module reads, by its name in a checkpoint."""
        return shapes_of(*self._children().values())

    def read_weights(self, loader: WeightLoader) -> None:
        """Stores the tensors that `shapes` names, in the form that the kernels take."""

    def load(self, loader: WeightLoader) -> Self:
        """Returns a copy of the module that has its weights."""
        loaded = copy.copy(self)
        loaded.ops = loader.ops
        for name, child in self._children().items():
            setattr(loaded, name, child.load(loader))
        loaded.read_weights(loader)
        return loaded

    def _children(self) -> "dict[str, Module]":
        return {name: value for name, value in vars(self).items() if isinstance(value, Module)}


def shapes_of(*modules: Module) -> Shapes:
    return {name: shape for module in modules for name, shape in module.shapes().items()}

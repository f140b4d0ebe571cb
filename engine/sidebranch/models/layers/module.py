"""The base class of all layers, and the loader that gives them their weights."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from sidebranch.checkpoints.adapters import Adapter
from sidebranch.checkpoints.tensors import Shapes
from sidebranch.checkpoints.unmerged import Unmerged, widen
from sidebranch_kernels import KernelSet


@dataclass(frozen=True)
class WeightLoader:
    """Where a model's tensors come from, and the kernels, device and dtype that it will run on."""

    tensor: Callable[[str], Tensor]  # by its name in the checkpoint
    ops: KernelSet
    device: torch.device
    dtype: torch.dtype
    adapters: Sequence[Adapter] = ()
    widens: bool = False  # The kernels keep activations in float32, and take matrices in bfloat16 too.
    unmerged: Callable[[str, torch.dtype], Unmerged | None] = lambda name, dtype: None  # as `Checkpoint.unmerged`
    is_float8: bool = False  # Whether a decoder's layers multiply in FP8.
    is_quantised: bool = False  # Whether the checkpoint is stored in FP8. Any layer that it keeps wider stays so.

    @property
    def activation_dtype(self) -> torch.dtype:
        return torch.float32 if self.widens else self.dtype

    def read_linear(self, *names: str) -> tuple[Tensor, Tensor | None]:
        """Returns the layers' concatenated weights, and the down projection of any LoRA that could not be merged."""
        found = [self.unmerged(name, self.dtype) for name in names]
        if not any(found):
            return self.read_matrix(*names), None
        parts = [part or Unmerged.without_term(self.tensor(name)) for name, part in zip(names, found, strict=True)]
        weight, down = widen(parts, self.device, self.dtype)
        return weight, self.ops.pack_weight(down, self.dtype)

    def read_matrix(self, *names: str) -> Tensor:
        """Like `read`, but keeps bfloat16 weights in bfloat16 if the kernels upcast them on the fly."""
        tensors = list(map(self.tensor, names))
        is_narrow = self.dtype == torch.bfloat16 or all(tensor.dtype == torch.bfloat16 for tensor in tensors)
        dtype = torch.bfloat16 if self.widens and is_narrow else self.activation_dtype
        return torch.cat([tensor.to(self.device, dtype) for tensor in tensors])

    def read(self, *names: str, dtype: torch.dtype | None = None) -> Tensor:
        """Returns a copy of the named tensors on the device, joined along their first dimension.

        They are read one at a time, so that loading needs little more memory than the loaded model.
        """
        return torch.cat([self.tensor(name).to(self.device, dtype or self.activation_dtype) for name in names])


class Module:
    """A layer, or a group of layers.

    As a family builds it, a module holds only names, sizes and options. So it costs nothing to build, and a checkpoint
    can be checked against its `shapes` before any weight is read. `load` returns the copy that can be called.

    A module with tensors overrides `shapes` and `read_weights`. One that only holds other modules needs neither.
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

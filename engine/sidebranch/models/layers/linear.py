"""Linear layers, with LoRA adapters that differ from row to row."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from sidebranch.checkpoints.tensors import Shapes
from sidebranch.errors import ModelError
from sidebranch.models.layers.module import Module, WeightLoader
from sidebranch_kernels import Float8, KernelSet, Lora, RowAdapters
from sidebranch_kernels.interface import FLOAT8_ALIGNMENT

_RANK_ALIGNMENT = 8  # The LoRA kernel loads 16 bytes at a time.


@dataclass
class Linear(Module):
    """One or more of a checkpoint's linear modules that take the same input, merged into one matmul."""

    outputs: Mapping[str, int]  # each module's name and width, in the order of the result's columns
    inputs: int
    has_bias: bool = False
    is_gated: bool = False  # Whether the output is [gate, up], to be read through `gated`.

    def shapes(self) -> Shapes:
        shapes: Shapes = {f"{module}.weight": (width, self.inputs) for module, width in self.outputs.items()}
        if self.has_bias:
            shapes |= {f"{module}.bias": (width,) for module, width in self.outputs.items()}
        return shapes

    def read_weights(self, loader: WeightLoader) -> None:
        names = [f"{module}.weight" for module in self.outputs]
        self.bias = loader.read(*(f"{module}.bias" for module in self.outputs)) if self.has_bias else None
        self.lora = stack_adapters(self.outputs, self.inputs, loader)
        self._dtype = loader.activation_dtype
        self._fuses_gate = False
        self.weight: Tensor | Float8
        if loader.is_float8 and (found := loader.read_float8(*names)):
            self._check_float8_sizes()
            quantised, self._down = found
            self.weight = loader.ops.pack_float8(quantised)
        else:
            self._fuses_gate = self.is_gated and self.bias is None and self.lora is None
            weight, self._down = loader.read_linear(*names)
            self.weight = loader.ops.pack_weight(weight, loader.dtype, self._fuses_gate)
        # Whether the input may arrive already quantised. A LoRA needs the input unrounded.
        self.takes_float8 = isinstance(self.weight, Float8) and self.lora is None and self._down is None

    def gated(self, x: Tensor | Float8, gelu: bool, adapters: RowAdapters | None = None) -> Tensor:
        """Maps [rows, inputs] to activation(gate) * up, which is half as wide as the matmul's output."""
        if self._fuses_gate:
            assert isinstance(self.weight, Tensor)
            return self.ops.linear_gated(self._widen(x), self.weight, gelu)
        return self.ops.gated_activation(self(x, adapters), gelu)

    def gelu(self, x: Tensor) -> Tensor:
        """Applies the linear layer to [rows, inputs], and then the exact GELU."""
        assert isinstance(self.weight, Tensor)
        return self.ops.linear_gelu(self._widen(x), self.weight, self.bias)

    def add_to(self, residual: Tensor, x: Tensor | Float8, adapters: RowAdapters | None) -> Tensor | None:
        """Adds the layer's output to `residual` in place and returns None, or returns it for the next norm to add."""
        if isinstance(self.weight, Float8) or (adapters and self.lora):
            return self(x, adapters)
        return self.ops.linear_into(residual, self._widen(x), self.weight, self.bias)

    def __call__(self, x: Tensor | Float8, adapters: RowAdapters | None = None) -> Tensor:
        """Maps [rows, inputs] to [rows, the sum of the outputs]. `x` may be quantised only if `takes_float8`."""
        if isinstance(self.weight, Float8):
            quantised = x if isinstance(x, Float8) else self.ops.quantise(self._widen(x))
            y = self.ops.linear_float8(quantised, self.weight, self.bias, self._dtype)
        else:
            y = self.ops.linear(self._widen(x), self.weight, self.bias)
        if adapters and self.lora:
            assert isinstance(x, Tensor)
            self.ops.add_lora(y, x, self.lora, adapters)
        return y

    def _widen(self, x: Tensor | Float8) -> Tensor:
        assert isinstance(x, Tensor)
        return widen_input(self.ops, x, self._down)

    def _check_float8_sizes(self) -> None:
        """Refuses on any device what a GPU would refuse, so that a trial on a CPU predicts it."""
        outputs = sum(self.outputs.values())
        if outputs % FLOAT8_ALIGNMENT or self.inputs % FLOAT8_ALIGNMENT:
            raise ModelError(
                f"float8 needs layers whose sizes are multiples of {FLOAT8_ALIGNMENT}, but {' + '.join(self.outputs)} "
                f"has {self.inputs} inputs and {outputs} outputs. Choose another dtype"
            )


def widen_input(ops: KernelSet, x: Tensor, down: Tensor | None) -> Tensor:
    """Appends an unmerged LoRA's down projection of `x` to `x`, which gives [rows, inputs + rank].

    The layer's weight has the LoRA's up projection appended, so one matmul then applies both the weight and the LoRA.
    """
    return x if down is None else torch.cat([x, ops.linear(x, down)], 1)


def stack_adapters(outputs: Mapping[str, int], inputs: int, loader: WeightLoader) -> Lora | None:
    """Stacks every adapter's LoRA factors for a merged matmul. An adapter's rank is the sum over the merged modules."""
    if not any(module in adapter.factors for adapter in loader.adapters for module in outputs):
        return None
    rank_zero = {module: (torch.empty(0, inputs), torch.empty(width, 0)) for module, width in outputs.items()}
    merged = []
    for adapter in loader.adapters:
        downs, ups = zip(*(adapter.factors.get(module, rank_zero[module]) for module in outputs), strict=True)
        merged.append((torch.cat(downs), torch.block_diag(*ups)))
    rank = max(len(down) for down, _ in merged)
    rank += -rank % _RANK_ALIGNMENT
    target = loader.device, loader.activation_dtype
    return Lora(
        down=torch.stack([F.pad(down, (0, 0, 0, rank - len(down))) for down, _ in merged]).to(*target),
        up=torch.stack([F.pad(up, (0, rank - up.shape[1])) for _, up in merged]).to(*target),
    )

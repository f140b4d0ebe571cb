"""Splits a native decoder's layers over several ranks, for tensor parallelism as in Megatron-LM.

Each rank holds some of the attention heads, and some of the MLP's intermediate channels. So the projections into them
(q, k, v, gate and up) keep a slice of their outputs, and the projections out of them (o and down) keep a slice of their
inputs and give partial sums, which one all-reduce adds up. Embeddings, norms and heads are whole on every rank.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from sidebranch.checkpoints.adapters import Adapter
from sidebranch.checkpoints.unmerged import Unmerged
from sidebranch.errors import ModelError
from sidebranch.models.decoder import DecoderArchitecture
from sidebranch.models.layers.linear import Linear
from sidebranch.models.layers.module import WeightLoader
from sidebranch.models.layers.transformer import DecoderLayer
from sidebranch_kernels import Float8, RowAdapters

OUTPUTS, INPUTS = 0, 1  # The dimensions of a linear layer's weight.


@dataclass(frozen=True)
class Shard:
    """One rank's part of a model."""

    rank: int
    ranks: int
    all_reduce: Callable[[Tensor], object]  # Replaces a tensor, in place, with its sum over the ranks.

    def slice(self, whole: Tensor, dim: int) -> Tensor:
        """Returns a view of this rank's slice of a tensor."""
        size, remainder = divmod(whole.shape[dim], self.ranks)
        if remainder:
            raise ModelError(f"a tensor of shape {tuple(whole.shape)} cannot be split over {self.ranks} ranks")
        return whole.narrow(dim, self.rank * size, size)

    def slice_lora(self, down: Tensor, up: Tensor, dim: int | None) -> tuple[Tensor, Tensor]:
        """Returns the LoRA factors whose product is this rank's slice of up · down, which is whole if `dim` is None."""
        return self.slice(down, dim) if dim == INPUTS else down, self.slice(up, dim) if dim == OUTPUTS else up

    def slice_adapters(self, adapters: Sequence[Adapter], dim_of: Callable[[str], int | None]) -> list[Adapter]:
        """Slices each adapter's factors. `dim_of` gives the dimension along which a module's weight is split."""
        return [
            replace(
                adapter, factors={name: self.slice_lora(*pair, dim_of(name)) for name, pair in adapter.factors.items()}
            )
            for adapter in adapters
        ]

    def sum(self, partial: Tensor) -> Tensor:
        """Adds up the ranks' partial sums in float32, so that a 16-bit total is rounded only once."""
        total = partial.to(torch.float32).contiguous()
        self.all_reduce(total)
        return total.to(partial.dtype)


@dataclass
class RowParallelLinear(Linear):
    """A linear layer that holds a slice of the inputs, and returns the sum of every rank's output."""

    shard: Shard = field(kw_only=True)

    @classmethod
    def of(cls, linear: Linear, shard: Shard) -> "RowParallelLinear":
        # Only rank 0 has the bias, so that the sum includes it once.
        return cls(linear.outputs, linear.inputs, linear.has_bias and shard.rank == 0, shard=shard)

    def __call__(self, x: Tensor | Float8, adapters: RowAdapters | None = None) -> Tensor:
        return self.shard.sum(super().__call__(x, adapters))

    def add_to(self, residual: Tensor, x: Tensor | Float8, adapters: RowAdapters | None) -> Tensor:
        """Returns the output for the next norm to add, since the residual may be added only after the all-reduce."""
        return self(x, adapters)


def check_sizes(sizes: Mapping[str, int], ranks: int) -> None:
    """Raises unless `ranks` divides each of a config's sizes."""
    if uneven := [f"{name} ({size})" for name, size in sizes.items() if size % ranks]:
        raise ModelError(f"tensor_parallel is {ranks}, which does not divide its {' or its '.join(uneven)}")


def split_sizes(architecture: DecoderArchitecture) -> dict[str, int]:
    """Returns the sizes that are divided among the ranks, by their names in a config."""
    return {
        "num_attention_heads": architecture.attention.heads,
        "num_key_value_heads": architecture.attention.kv_heads,
        "intermediate_size": architecture.intermediate,
    }


def shard_architecture(architecture: DecoderArchitecture, shard: Shard) -> DecoderArchitecture:
    """Returns the decoder that one rank runs."""
    check_sizes(split_sizes(architecture), shard.ranks)
    return replace(architecture, layers=tuple(_shard_layer(layer, shard) for layer in architecture.layers))


def shard_decoder(
    architecture: DecoderArchitecture, loader: WeightLoader, shard: Shard
) -> tuple[DecoderArchitecture, WeightLoader]:
    """Returns one rank's architecture, and a loader that reads only that rank's slice of each tensor."""
    sharded = shard_architecture(architecture, shard)
    whole_shapes = architecture.shapes()
    dims = {
        name: dim
        for name, shape in sharded.shapes().items()
        for dim, size in enumerate(shape)
        if size != whole_shapes[name][dim]
    }

    def tensor(name: str) -> Tensor:
        whole = loader.tensor(name)
        # An FP8 weight has either one scale, or a scale for each output channel. Only the latter is sliced.
        has_row_scales = name.endswith(".weight_scale") and whole.numel() > 1
        dim = OUTPUTS if has_row_scales and dims.get(name.removesuffix("_scale")) == OUTPUTS else dims.get(name)
        return whole if dim is None else shard.slice(whole, dim).contiguous()

    def unmerged(name: str, dtype: torch.dtype) -> Unmerged | None:
        whole = loader.unmerged(name, dtype)
        if whole is None or name not in dims:
            return whole
        down, up = shard.slice_lora(whole.down, whole.up, dims[name])
        return replace(whole, weight=shard.slice(whole.weight, dims[name]).contiguous(), down=down, up=up)

    adapters = shard.slice_adapters(loader.adapters, lambda module: dims.get(f"{module}.weight"))
    return sharded, replace(loader, tensor=tensor, unmerged=unmerged, adapters=adapters)


def _shard_layer(layer: DecoderLayer, shard: Shard) -> DecoderLayer:
    shape = layer.attention.shape
    shape = replace(shape, heads=shape.heads // shard.ranks, kv_heads=shape.kv_heads // shard.ranks)
    attention = replace(layer.attention, shape=shape)
    attention.output = RowParallelLinear.of(attention.output, shard)
    mlp = replace(layer.mlp, intermediate=layer.mlp.intermediate // shard.ranks)
    mlp.down = RowParallelLinear.of(mlp.down, shard)
    return replace(layer, attention=attention, mlp=mlp)

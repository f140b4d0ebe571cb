"""The layer that a transformer repeats: attention and an MLP, each with a norm and a residual connection."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from sidebranch.models.layers.attention import Attention, EncoderAttention
from sidebranch.models.layers.mlp import GatedMLP, GeluMLP
from sidebranch.models.layers.module import Module
from sidebranch.models.layers.norms import LayerNorm, RMSNorm
from sidebranch_kernels import DecodeLayout, Float8, HeadShape, LayerKV, PackedLayout, RowAdapters, TreeLayout


@dataclass
class DecoderLayer(Module):
    """A pre-norm decoder layer. The decoder calls `attention_norm` and `attention.write_kv`, and then `finish`."""

    attention_norm: RMSNorm
    attention: Attention
    mlp_norm: RMSNorm
    mlp: GatedMLP

    def finish(
        self, q: Tensor, residual: Tensor, kv: LayerKV, layout: TreeLayout | DecodeLayout, adapters: RowAdapters | None
    ) -> Tensor:
        """Runs attention and the MLP. Adds the attention's output to `residual` in place, and returns the MLP's output.

        The next norm adds that output to the residual. `q` is [rows, heads, head_dim], and the residual and the output
        are [rows, hidden].
        """
        return self.mlp(self._mlp_input(q, residual, kv, layout, adapters), adapters)

    def finish_in_place(
        self, q: Tensor, residual: Tensor, kv: LayerKV, layout: TreeLayout | DecodeLayout, adapters: RowAdapters | None
    ) -> Tensor | None:
        """Like `finish`, but returns None if the MLP's last matmul has already added its output to `residual`.

        A subclass must override both `finish` and `finish_in_place`, or neither.
        """
        activations = self.mlp.activations(self._mlp_input(q, residual, kv, layout, adapters), adapters)
        return self.mlp.down.add_to(residual, activations, adapters)

    def _mlp_input(
        self, q: Tensor, residual: Tensor, kv: LayerKV, layout: TreeLayout | DecodeLayout, adapters: RowAdapters | None
    ) -> Tensor | Float8:
        update = self.attention.output.add_to(residual, self.attention.attend(q, kv, layout), adapters)
        return self.mlp_norm.input_for(self.mlp.gate_up, residual, update)


class PackedLayer(Module, ABC):
    """An encoder layer. `finish` is apart from `attend`, so the last layer can finish only the requested rows."""

    shape: HeadShape
    intermediate: int
    reach: int | None  # The local attention window, in keys on each side of a query. None for global attention.

    @abstractmethod
    def attend(self, hidden: Tensor, positions: Tensor, layout: PackedLayout, bias: Tensor | None) -> Tensor:
        """Maps [rows, hidden] to the attention's result, before its output projection."""

    @abstractmethod
    def finish(self, attended: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Computes the layer's output from the attention's result and the layer's float32 input, each [rows, hidden].

        Returns the output twice: in float32 as the next residual, and in the dtype that the next `attend` takes.
        """


@dataclass
class EncoderLayer(PackedLayer):
    """A post-norm layer, as in BERT."""

    attention: EncoderAttention
    attention_norm: LayerNorm
    mlp: GeluMLP
    mlp_norm: LayerNorm

    def __post_init__(self) -> None:
        self.shape = self.attention.shape
        self.intermediate = self.mlp.intermediate
        self.reach = None

    def attend(self, hidden: Tensor, positions: Tensor, layout: PackedLayout, bias: Tensor | None) -> Tensor:
        return self.attention.attend(hidden, layout, bias)

    def finish(self, attended: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        residual, hidden = self.attention_norm(residual, self.attention.output(attended))
        return self.mlp_norm(residual, self.mlp(hidden))

"""A decoder's forward pass over one packed step, written once for every family and backend.

`trunk` runs the layers on every token, and stops once the last layer has written its keys and values. That layer's
attention and MLP then run only for the tokens whose output is requested, which in a decode step is all of them. Nothing
here syncs with the host, so a CUDA graph can capture the pass.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sidebranch.checkpoints.heads import GatedHead, Head
from sidebranch.checkpoints.tensors import LM_HEAD, Shapes
from sidebranch.models.layers.embedding import Embedding
from sidebranch.models.layers.linear import widen_input
from sidebranch.models.layers.module import WeightLoader, shapes_of
from sidebranch.models.layers.norms import RMSNorm
from sidebranch.models.layers.rotary import Rotary
from sidebranch.models.layers.transformer import DecoderLayer
from sidebranch.models.model import TreeDecoder, TrunkInputs
from sidebranch.planning.request import Readout
from sidebranch_kernels import HeadShape, LayerKV, RowAdapters, TreeLayout


@dataclass(frozen=True)
class DecoderArchitecture:
    """A decoder without its weights, as a family describes it. Equal architectures compute the same function."""

    embedding: Embedding
    rotary: Rotary
    layers: tuple[DecoderLayer, ...]  # all of the same sizes
    final_norm: RMSNorm
    max_length: int = field(compare=False)
    logit_cap: float | None = None

    @property
    def vocabulary(self) -> int:
        return self.embedding.entries

    @property
    def hidden(self) -> int:
        return self.embedding.width

    @property
    def intermediate(self) -> int:
        return self.layers[0].mlp.intermediate

    @property
    def attention(self) -> HeadShape:
        return self.layers[0].attention.shape

    def shapes(self) -> Shapes:
        """Returns the shape of every tensor that the forward pass can use, the LM head included, by name."""
        return shapes_of(*self.layers, self.embedding, self.final_norm) | {LM_HEAD: (self.vocabulary, self.hidden)}


class Decoder(TreeDecoder):
    def __init__(
        self,
        name: str,
        architecture: DecoderArchitecture,
        loader: WeightLoader,
        readouts: Collection[Readout],
        head: Head | None = None,
        tied: bool = False,
    ) -> None:
        """Loads the weights that `readouts` need. With `tied`, the embedding table serves as the LM head."""
        self.architecture = architecture
        shape = architecture.attention
        self.kv_dtype = loader.dtype
        self.kv_shapes = [shape] * len(architecture.layers)
        self.head_shapes = {shape}
        residual_width = architecture.hidden * torch.float32.itemsize // loader.activation_dtype.itemsize
        self.row_width = (
            3 * (architecture.intermediate + shape.qkv_width) + 4 * architecture.hidden + 2 * residual_width
        )
        # Load the embedding and the LM head first. They are the largest tensors, and their temporary copies would
        # otherwise add to the peak memory.
        self._embedding = architecture.embedding.load(loader)
        uses_logits = any(readout.uses_logits for readout in readouts)
        predicts = any(readout.needs_lm_head for readout in readouts)
        lm_head, self._down = loader.read_linear(LM_HEAD) if predicts and not tied else (self._embedding.weight, None)
        self._rotary = architecture.rotary.load(loader)
        self._layers = [layer.load(loader) for layer in architecture.layers]
        self._final_norm = architecture.final_norm.load(loader)
        self.lm_head = lm_head if uses_logits else None  # [vocabulary, hidden]
        self.logit_cap = architecture.logit_cap
        self._packed_lm_head = loader.ops.pack_weight(lm_head) if Readout.NEXT_TOKEN in readouts else None
        super().__init__(name, self._embedding.weight, loader.ops, head, loader.activation_dtype)
        self.is_float8 = loader.is_float8
        if self.is_float8:
            self.path += ", with FP8 matmuls"

    def trunk(self, inputs: TrunkInputs, kv: Sequence[LayerKV]) -> tuple[Tensor, Tensor]:
        """Runs the layers up to the last one's KV write.

        Returns that layer's queries, [rows, heads, head_dim], and the float32 residual before it, [rows, hidden].
        """
        cos, sin = self._rotary(inputs.positions)
        residual = self._embedding(inputs.tokens).float()
        update = None
        for layer, layer_kv in zip(self._layers, kv, strict=True):
            normed = layer.attention_norm.input_for(layer.attention.qkv, residual, update)
            q = layer.attention.write_kv(normed, cos, sin, layer_kv, inputs.write_slots, inputs.adapters)
            if layer is not self._layers[-1]:
                update = layer.finish_in_place(q, residual, layer_kv, inputs.layout, inputs.adapters)
        return q, residual

    def finish_rows(
        self,
        q: Tensor,
        residual: Tensor,
        rows: Tensor,
        layout: TreeLayout,
        adapters: RowAdapters | None,
        kv: Sequence[LayerKV],
    ) -> tuple[Tensor, Tensor]:
        q = q.index_select(0, rows)
        residual = residual.index_select(0, rows)
        return self._layers[-1].finish(q, residual, kv[-1], layout, adapters), residual

    def final_hidden(self, update: Tensor, residual: Tensor) -> Tensor:
        return self._final_norm(residual, update, torch.float32)

    def lm_head_input(self, hidden: Tensor) -> Tensor:
        # The LM head is a large matmul, so its input has the activations' dtype, as every layer's does.
        return widen_input(self.ops, hidden.to(self.dtype), self._down)

    def decode(self, inputs: TrunkInputs, kv: Sequence[LayerKV]) -> tuple[Tensor, Tensor, Tensor]:
        assert self._packed_lm_head is not None
        q, residual = self.trunk(inputs, kv)
        update = self._layers[-1].finish(q, residual, kv[-1], inputs.layout, inputs.adapters)
        hidden = widen_input(self.ops, self._final_norm(residual.clone(), update), self._down)
        logits = self.ops.linear(hidden, self._packed_lm_head)
        if cap := self.logit_cap:
            logits = logits.div_(cap).tanh_().mul_(cap)
        return logits, update, residual

    def read_head(self, update: Tensor, residual: Tensor, rows: Tensor) -> Tensor:
        head = self.head
        norm = self._final_norm.weight
        eps = self._final_norm.eps
        assert head is not None
        first, first_bias = head.layers[0]
        last, bias = head.layers[-1]
        if len(head.layers) == 1 and not isinstance(head, GatedHead):
            values = self.ops.reward_head(update, residual, rows, norm, eps, last)
        elif len(head.layers) == 2 and first_bias is not None:
            values = self.ops.mlp_head(
                update, residual, rows, norm, eps, first, first_bias, last, head.activation == "relu"
            )
        else:
            hidden = self.final_hidden(update.index_select(0, rows), residual.index_select(0, rows))
            return head.apply(hidden, self.ops.head_linear).squeeze(1)
        return (values if bias is None else values + bias).squeeze(1)

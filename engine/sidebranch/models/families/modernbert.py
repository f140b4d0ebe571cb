"""ModernBERT is a pre-norm encoder with RoPE, and with local attention in most layers."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sidebranch.checkpoints.heads import activate
from sidebranch.checkpoints.tensors import Shapes
from sidebranch.errors import UnsupportedError
from sidebranch.models.encoder import EncoderArchitecture
from sidebranch.models.layers.embedding import Embedding, InputLayer
from sidebranch.models.layers.linear import Linear
from sidebranch.models.layers.module import Module, WeightLoader
from sidebranch.models.layers.rotary import Rotary, plain_rotary
from sidebranch.models.layers.transformer import PackedLayer
from sidebranch_kernels import HeadShape, PackedLayout


@dataclass
class Norm(Module):
    """A float32 layer norm, with no residual addition before it, and maybe no bias."""

    name: str
    width: int
    eps: float
    has_bias: bool

    def shapes(self) -> Shapes:
        return {f"{self.name}.{kind}": (self.width,) for kind in (("weight", "bias") if self.has_bias else ("weight",))}

    def read_weights(self, loader: WeightLoader) -> None:
        self._weights = [loader.read(name, dtype=torch.float32) for name in self.shapes()]

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, (self.width,), self._weights[0], self._weights[1] if self.has_bias else None, self.eps)


@dataclass
class Embeddings(InputLayer):
    words: Embedding
    norm: Norm
    max_positions: int

    def __call__(self, tokens: Tensor, positions: Tensor, types: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.norm(self.words(tokens).float())
        return hidden, hidden


@dataclass
class Layer(PackedLayer):
    shape: HeadShape
    attention_norm: Norm | None  # None in the first layer, whose input the embeddings have already normalised.
    qkv: Linear
    rotary: Rotary
    reach: int | None  # A query sees this many keys on each side.
    output: Linear
    mlp_norm: Norm
    gate_up: Linear
    activation: str
    down: Linear
    final_norm: Norm | None

    def __post_init__(self) -> None:
        self.intermediate = self.down.inputs

    def read_weights(self, loader: WeightLoader) -> None:
        self._dtype = loader.activation_dtype

    def attend(self, hidden: Tensor, positions: Tensor, layout: PackedLayout, bias: Tensor | None) -> Tensor:
        qkv = self.qkv((self.attention_norm(hidden) if self.attention_norm else hidden).to(self._dtype))
        cos, sin = (each[:, None] for each in self.rotary(positions))  # [rows, 1, head_dim / 2]
        low, high = qkv.view(len(qkv), -1, 2, self.shape.head_dim // 2)[:, : 2 * self.shape.heads].unbind(2)
        low[:], high[:] = (low * cos).sub_(high * sin), (high * cos).add_(low * sin)
        return self.ops.packed_attention(qkv, self.shape, layout, bias, self.reach)

    def finish(self, attended: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        residual = residual + self.output(attended)
        gate, up = self.gate_up(self.mlp_norm(residual).to(self._dtype)).chunk(2, 1)
        residual += self.down(activate(gate, self.activation).mul_(up).contiguous())
        hidden = self.final_norm(residual) if self.final_norm else residual
        return hidden, hidden  # Neither is cast, since the next layer applies its norm in float32 first.


def describe(config: Any) -> EncoderArchitecture:
    hidden = config.hidden_size
    heads = config.num_attention_heads
    intermediate = config.intermediate_size
    ropes = [config.rope_parameters[kind] for kind in config.layer_types]
    if others := {config.hidden_activation, config.classifier_activation} - {"gelu", "silu"}:
        raise UnsupportedError(f"the activation {others.pop()!r} is not supported")
    if any(rope["rope_type"] != "default" for rope in ropes):
        raise UnsupportedError("scaled RoPE is not supported")

    def norm(name: str) -> Norm:
        return Norm(name, hidden, config.norm_eps, config.norm_bias)

    def layer(index: int) -> Layer:
        name = f"layers.{index}"
        return Layer(
            HeadShape(heads, heads, hidden // heads),
            attention_norm=norm(f"{name}.attn_norm") if index else None,
            qkv=Linear({f"{name}.attn.Wqkv": 3 * hidden}, hidden, config.attention_bias),
            rotary=plain_rotary(ropes[index]["rope_theta"], hidden // heads),
            reach=config.local_attention // 2 if config.layer_types[index] == "sliding_attention" else None,
            output=Linear({f"{name}.attn.Wo": hidden}, hidden, config.attention_bias),
            mlp_norm=norm(f"{name}.mlp_norm"),
            gate_up=Linear({f"{name}.mlp.Wi": 2 * intermediate}, hidden, config.mlp_bias),
            activation=config.hidden_activation,
            down=Linear({f"{name}.mlp.Wo": hidden}, intermediate, config.mlp_bias),
            final_norm=norm("final_norm") if index + 1 == config.num_hidden_layers else None,
        )

    words = Embedding("embeddings.tok_embeddings", config.vocab_size, hidden)
    return EncoderArchitecture(
        embeddings=Embeddings(words, norm("embeddings.norm"), config.max_position_embeddings),
        layers=tuple(map(layer, range(config.num_hidden_layers))),
        backbone_prefix="model.",
        head_modules=("head.dense", "head.norm", "classifier"),
        head_reads_mean=config.classifier_pooling == "mean",
    )

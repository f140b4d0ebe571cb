"""Gemma 2 scales its embeddings, has a norm on each side of its attention and its MLP, and caps scores and logits."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from sidebranch.models.decoder import DecoderArchitecture
from sidebranch.models.layers.attention import Attention, read_head_shape, read_window
from sidebranch.models.layers.embedding import ScaledEmbedding
from sidebranch.models.layers.mlp import GatedMLP, is_gelu
from sidebranch.models.layers.module import WeightLoader
from sidebranch.models.layers.norms import RMSNorm
from sidebranch.models.layers.rotary import read_rotary
from sidebranch.models.layers.transformer import DecoderLayer
from sidebranch_kernels import DecodeLayout, LayerKV, RowAdapters, TreeLayout


class GemmaNorm(RMSNorm):
    """An RMS norm that scales by 1 + weight."""

    def read_weights(self, loader: WeightLoader) -> None:
        super().read_weights(loader)
        self.weight += 1


@dataclass
class Gemma2Layer(DecoderLayer):
    attention_output_norm: RMSNorm
    mlp_output_norm: RMSNorm

    def finish(
        self, q: Tensor, residual: Tensor, kv: LayerKV, layout: TreeLayout | DecodeLayout, adapters: RowAdapters | None
    ) -> Tensor:
        update = self.attention_output_norm(self.attention.output(self.attention.attend(q, kv, layout), adapters))
        return self.mlp_output_norm(self.mlp(self.mlp_norm.input_for(self.mlp.gate_up, residual, update), adapters))

    # Each matmul's output is normalised before it joins the residual, so the addition cannot be fused into the matmul.
    finish_in_place = finish


def describe(config: Any) -> DecoderArchitecture:
    hidden = config.hidden_size
    eps = config.rms_norm_eps
    shape = read_head_shape(config)

    def layer(index: int) -> Gemma2Layer:
        name = f"model.layers.{index}"
        return Gemma2Layer(
            attention_norm=GemmaNorm(f"{name}.input_layernorm", hidden, eps),
            attention=Attention(
                f"{name}.self_attn",
                hidden,
                shape,
                qkv_bias=config.attention_bias,
                output_bias=config.attention_bias,
                window=read_window(config, index),
                query_scale=(shape.head_dim / config.query_pre_attn_scalar) ** 0.5,
                soft_cap=config.attn_logit_softcapping,
            ),
            attention_output_norm=GemmaNorm(f"{name}.post_attention_layernorm", hidden, eps),
            mlp_norm=GemmaNorm(f"{name}.pre_feedforward_layernorm", hidden, eps),
            mlp=GatedMLP(f"{name}.mlp", hidden, config.intermediate_size, is_gelu(config.hidden_activation)),
            mlp_output_norm=GemmaNorm(f"{name}.post_feedforward_layernorm", hidden, eps),
        )

    return DecoderArchitecture(
        embedding=ScaledEmbedding("model.embed_tokens", config.vocab_size, hidden, scale=hidden**0.5),
        rotary=read_rotary(config, shape.head_dim),
        layers=tuple(map(layer, range(config.num_hidden_layers))),
        final_norm=GemmaNorm("model.norm", hidden, eps),
        max_length=config.max_position_embeddings,
        logit_cap=config.final_logit_softcapping,
    )

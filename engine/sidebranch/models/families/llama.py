"""Llama, and the models that are saved as it, such as SmolLM2. Other families change only its attention."""

from collections.abc import Callable
from typing import Any

from sidebranch.models.decoder import DecoderArchitecture
from sidebranch.models.layers.attention import Attention, read_head_shape
from sidebranch.models.layers.embedding import Embedding
from sidebranch.models.layers.mlp import GatedMLP, is_gelu
from sidebranch.models.layers.norms import RMSNorm
from sidebranch.models.layers.rotary import read_rotary
from sidebranch.models.layers.transformer import DecoderLayer


def describe(config: Any) -> DecoderArchitecture:
    def attention(name: str, index: int) -> Attention:
        bias = config.attention_bias
        return Attention(name, config.hidden_size, read_head_shape(config), qkv_bias=bias, output_bias=bias)

    return with_attention(config, attention, mlp_bias=config.mlp_bias)


def with_attention(
    config: Any, attention: Callable[[str, int], Attention], mlp_bias: bool = False
) -> DecoderArchitecture:
    """Returns a Llama whose attention layers come from `attention`, which is given each one's name and index."""
    hidden = config.hidden_size
    eps = config.rms_norm_eps

    def layer(index: int) -> DecoderLayer:
        name = f"model.layers.{index}"
        return DecoderLayer(
            attention_norm=RMSNorm(f"{name}.input_layernorm", hidden, eps),
            attention=attention(f"{name}.self_attn", index),
            mlp_norm=RMSNorm(f"{name}.post_attention_layernorm", hidden, eps),
            mlp=GatedMLP(f"{name}.mlp", hidden, config.intermediate_size, is_gelu(config.hidden_act), mlp_bias),
        )

    return DecoderArchitecture(
        embedding=Embedding("model.embed_tokens", config.vocab_size, hidden),
        rotary=read_rotary(config, read_head_shape(config).head_dim),
        layers=tuple(map(layer, range(config.num_hidden_layers))),
        final_norm=RMSNorm("model.norm", hidden, eps),
        max_length=config.max_position_embeddings,
    )

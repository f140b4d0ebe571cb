"""BERT, and the models that are saved as it, such as MiniLM. The other encoder families reuse its parts."""

from typing import Any

from sidebranch.models.encoder import EncoderArchitecture
from sidebranch.models.layers.attention import EncoderAttention
from sidebranch.models.layers.embedding import Embedding, EncoderEmbeddings
from sidebranch.models.layers.mlp import GeluMLP
from sidebranch.models.layers.norms import LayerNorm
from sidebranch.models.layers.transformer import EncoderLayer


def describe(config: Any) -> EncoderArchitecture:
    return EncoderArchitecture(
        embeddings=embeddings(config, config.type_vocab_size),
        layers=layers(
            config, qkv=("self.query", "self.key", "self.value"), output="output.dense", norm="output.LayerNorm"
        ),
        backbone_prefix="bert.",
        head_modules=("pooler.dense", "classifier"),
    )


def embeddings(config: Any, token_types: int) -> EncoderEmbeddings:
    hidden = config.hidden_size
    return EncoderEmbeddings(
        words=Embedding("embeddings.word_embeddings", config.vocab_size, hidden),
        positions=Embedding("embeddings.position_embeddings", config.max_position_embeddings, hidden),
        token_types=Embedding("embeddings.token_type_embeddings", token_types, hidden) if token_types else None,
        norm=LayerNorm("embeddings.LayerNorm", hidden, config.layer_norm_eps),
    )


def layers(config: Any, qkv: tuple[str, str, str], output: str, norm: str) -> tuple[EncoderLayer, ...]:
    """Returns BERT's layers, given the names that a family has for the modules inside each one's `attention`."""
    hidden = config.hidden_size
    eps = config.layer_norm_eps

    def layer(index: int) -> EncoderLayer:
        name = f"encoder.layer.{index}"
        q, k, v = (f"{name}.attention.{module}" for module in qkv)
        return EncoderLayer(
            attention=EncoderAttention((q, k, v), f"{name}.attention.{output}", hidden, config.num_attention_heads),
            attention_norm=LayerNorm(f"{name}.attention.{norm}", hidden, eps),
            mlp=GeluMLP(f"{name}.intermediate.dense", f"{name}.output.dense", hidden, config.intermediate_size),
            mlp_norm=LayerNorm(f"{name}.output.LayerNorm", hidden, eps),
        )

    return tuple(map(layer, range(config.num_hidden_layers)))

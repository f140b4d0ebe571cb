"""The table of families, by a config's `model_type`.

To add a family, write a file here whose `describe` puts layers together from a config, and add its line below.
"""

from collections.abc import Callable
from typing import Any

from sidebranch.errors import UnsupportedError
from sidebranch.models.decoder import DecoderArchitecture
from sidebranch.models.encoder import EncoderArchitecture
from sidebranch.models.families import bert, gemma2, llama, mistral, modernbert, mpnet, qwen2, qwen3, roberta
from sidebranch.planning.request import TOKEN_BITS

DECODERS: dict[str, Callable[[Any], DecoderArchitecture]] = {
    "llama": llama.describe,
    "gemma2": gemma2.describe,
    "mistral": mistral.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
}
ENCODERS: dict[str, Callable[[Any], EncoderArchitecture]] = {
    "bert": bert.describe,
    "roberta": roberta.describe,
    "xlm-roberta": roberta.describe,
    "modernbert": modernbert.describe,
    "mpnet": mpnet.describe,
}


def describe_decoder(config: Any) -> DecoderArchitecture:
    """Returns the decoder that a transformers config describes, or refuses a config that it would compute wrongly."""
    model_type = config.model_type
    if model_type in ENCODERS and not getattr(config, "is_decoder", False):
        raise UnsupportedError(f"is an encoder ({model_type}), which can only be a scalar reward or an embedder")
    if model_type not in DECODERS:
        raise UnsupportedError(f"model type {model_type!r} is not one of the native decoders: {', '.join(DECODERS)}")
    _check_decoder_options(config)
    return DECODERS[model_type](config)


def describe_encoder(config: Any) -> EncoderArchitecture:
    """Returns the encoder described by a config whose `model_type` is in `ENCODERS`."""
    if config.model_type != "modernbert":  # ModernBERT ignores these options, though its configs set some.
        _check_encoder_options(config)
    return ENCODERS[config.model_type](config)


def _check_decoder_options(config: Any) -> None:
    """Raises for config options that no decoder family supports. Each layer checks its own options."""
    for option in ("dual_chunk_attention_config", "use_bidirectional_attention"):
        if getattr(config, option, None):
            raise UnsupportedError(f"{option} is not supported")
    if kinds := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise UnsupportedError(f"layer types {sorted(kinds)} are not supported")
    if getattr(config, "is_causal", True) is False:
        raise UnsupportedError("bidirectional attention (is_causal = false) is not supported")
    if config.vocab_size > 1 << TOKEN_BITS:
        raise UnsupportedError(f"a vocabulary of over {1 << TOKEN_BITS:,} tokens is not supported")


def _check_encoder_options(config: Any) -> None:
    """Refuses the options that no encoder family supports."""
    for option, supported in (("hidden_act", "gelu"), ("position_embedding_type", "absolute"), ("is_decoder", False)):
        if (value := getattr(config, option, supported)) != supported:
            raise UnsupportedError(f"{option} {value!r} is not supported")

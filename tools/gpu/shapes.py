"""The shapes that the kernels are compiled and checked at."""

from typing import Any

from transformers import AutoConfig

from sidebranch.benchmark.shapes import SHAPES

ALL_SHAPES: dict[str, dict[str, Any]] = {
    **SHAPES,
    "Gemma-2-9B": {
        "model_type": "gemma2",
        "hidden_size": 3584,
        "intermediate_size": 14336,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_hidden_layers": 42,
    },
    "hosted": {
        "model_type": "gemma3_text",
        "hidden_size": 512,
        "num_hidden_layers": 2,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "mpnet-base": {"model_type": "mpnet"},
    "ModernBERT-base": {"model_type": "modernbert"},
    "ragged encoder": {
        "model_type": "roberta",
        "vocab_size": 1001,
        "hidden_size": 72,
        "intermediate_size": 200,
        "num_attention_heads": 3,
        "num_hidden_layers": 2,
    },
    "rehearsal": {
        **{"model_type": "qwen3", "vocab_size": 1001, "hidden_size": 32, "intermediate_size": 48},
        **{"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16},
    },
    # This is no real model. It has what the decoders above leave out: a window, and odd sizes.
    "ragged": {
        "model_type": "qwen2",
        "vocab_size": 1001,
        "hidden_size": 336,
        "intermediate_size": 200,
        "num_hidden_layers": 2,
        "num_attention_heads": 7,
        "num_key_value_heads": 1,
        "use_sliding_window": True,
        "sliding_window": 40,
        "max_window_layers": 1,
    },
}


def config_of(name: str, **changes: Any) -> Any:
    return AutoConfig.for_model(**{**ALL_SHAPES[name], "num_labels": 1, **changes})

"""Shrinks any family's default config, with its windows, chunks and RoPE limits below the test sequences' lengths."""

from pathlib import Path
from typing import Any

import torch
import transformers

from testing import tiny

WINDOW = 24
_MOST_WEIGHTS = 30_000_000
_SIZES = {
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input", "unpadded_vocab_size"), 352),
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "emb_dim", "embedding_size", "word_embed_proj_dim"), 64),
    **dict.fromkeys(("lru_width", "attention_hidden_size", "embedding_dim", "input_embedding_size"), 64),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "n_inner", "dff", "d_inner", "decoder_ffn_dim"), 96),
    **dict.fromkeys(("encoder_ffn_dim", "ffn_hidden_size", "intermediate_size_mlp", "dense_intermediate_size"), 96),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"), 32),
    **dict.fromkeys(("expert_ffn_hidden_size", "moe_shared_expert_intermediate_size"), 32),
    **dict.fromkeys(("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers"), 4),
    **{"depth": 1, "out_hidden_size": 64, "num_position_embeddings": 16},
    **dict.fromkeys(("num_attention_heads", "n_head", "n_heads", "attention_heads", "num_heads"), 4),
    **dict.fromkeys(("decoder_attention_heads", "encoder_attention_heads", "linear_num_value_heads"), 4),
    **dict.fromkeys(("num_key_value_heads", "linear_num_key_heads", "num_experts_per_tok", "moe_topk", "moe_k"), 2),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace", "n_groups", "mamba_n_groups"), 1),
    **dict.fromkeys(("head_dim", "d_head", "kv_channels", "linear_key_head_dim", "linear_value_head_dim"), 16),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "hidden_size_per_layer_input"), 16),
    **dict.fromkeys(("rotary_dim", "qk_rope_head_dim", "state_size", "mamba_d_state", "laurel_rank"), 8),
    **dict.fromkeys(("sliding_window", "attention_chunk_size", "attention_window_size", "window_size"), WINDOW),
    **dict.fromkeys(("floor_scale", "keep_window_size", "index_topk", "chunk_size", "mamba_chunk_size"), WINDOW),
    **dict.fromkeys(("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions"), 512),
    **{"v_head_dim": 12, "global_head_dim": 32, "num_kv_shared_layers": 0, "sliding_window_pattern": 2},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 3, "use_sliding_window": True, "max_window_layers": 2},
    **{"is_decoder": True, "num_labels": 1},
}
_LATENT = {"num_key_value_heads": 4, "head_dim": 8}
_SHARED_KV = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
# Extra options that some families need, to be built at all or to exercise what sets them apart.
_PARTICULAR: dict[str, dict[str, Any]] = {
    "gemma3n_text": _SHARED_KV | {"activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0]},
    "gemma4_text": _SHARED_KV,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "bamba": {"mamba_n_heads": 8, "mamba_d_head": 16, "attn_layer_indices": [1, 3]},
    "granitemoehybrid": {"mamba_n_heads": 8, "mamba_d_head": 16, "layer_types": ["mamba", "attention"] * 2},
    "dots1": {"n_shared_experts": 1},
    "zaya": {"num_experts_per_tok": 1},
    "falcon_h1": {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_ssm": 128},
}


def tiny_config(family: str, **options: Any) -> Any:
    return _shrink(transformers.CONFIG_MAPPING[family], family, **options)


def _shrink(config_type: Any, family: str, **options: Any) -> Any:
    default = config_type()
    stored = default.to_dict()
    sizes: dict[str, Any] = {name: value for name, value in _SIZES.items() if name in stored}
    if stored.get("sliding_window") is None and "use_sliding_window" not in stored:
        sizes.pop("sliding_window", None)
    if "qk_rope_head_dim" in stored:
        sizes |= {name: value for name, value in _LATENT.items() if name in stored}
    if "original_max_position_embeddings" in (rope := stored.get("rope_parameters") or {}):
        sizes["rope_parameters"] = rope | {"original_max_position_embeddings": 32}
    for name in default.sub_configs:
        if (part := getattr(default, name, None)) is not None and part.model_type in transformers.CONFIG_MAPPING:
            # In older versions of transformers, a vision tower may have the model_type of the whole.
            sizes[name] = _shrink(type(part), part.model_type).to_dict()
    return config_type(**sizes | _PARTICULAR.get(family, {}) | options)


def save_family(folder: Path, family: str, head: bool | str = False, **options: Any) -> Path:
    """Saves a language model, or with `head` a classifier, or if that is "multimodal", a vision-language model."""
    kind = transformers.AutoModelForSequenceClassification if head else transformers.AutoModelForCausalLM
    kind = transformers.AutoModelForImageTextToText if head == "multimodal" else kind
    config = tiny_config(family, **options)
    config.num_labels = 1
    with torch.device("meta"):
        if (weights := kind.from_config(config).num_parameters()) > _MOST_WEIGHTS:
            raise ValueError(f"it still has {weights:,} weights")
    torch.manual_seed(0)
    model = kind.from_config(config, dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():  # The default weights would hide faults, with norms of 1, no biases and uniform attention.
        for parameter in model.parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.add_(noise * (0.1 if parameter.dim() < 2 else 0.8 * max(parameter.shape[-1], 48) ** -0.5))
        for name, parameter in model.named_parameters():  # The defaults also decay a state within a few tokens.
            if name.endswith("linear_attn.A_log"):
                parameter.copy_(torch.linspace(-5, 0, len(parameter)))
    return tiny.save(folder, model.eval())

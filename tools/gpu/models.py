"""The model shapes that the kernels are compiled and checked at, and checkpoints of them with random weights."""

import json
import os
import shutil
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerFast

from sidebranch.benchmark.shapes import SHAPES, save_shape, template_texts
from sidebranch.benchmark.workloads import WORDS
from sidebranch.checkpoints.tensors import SCORE

ALL_SHAPES: dict[str, dict[str, Any]] = {
    **SHAPES,
    "Llama-3-70B": {
        **SHAPES["Llama-3.1-8B"],
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
    },
    # Two of its 48 layers, with a small vocabulary.
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        "vocab_size": 4096,
        "hidden_size": 2048,
        "num_hidden_layers": 2,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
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
    # Only Gemma-4's full-attention layers, whose heads of 512 are the widest that we run.
    "Gemma-4": {
        "model_type": "gemma4_text",
        "hidden_size": 512,
        "hidden_size_per_layer_input": 0,
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "global_head_dim": 512,
        "layer_types": ["full_attention"] * 2,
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
    "rehearsal with experts": {
        **{"model_type": "qwen3_moe", "vocab_size": 1001, "hidden_size": 32, "moe_intermediate_size": 16},
        **{"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16},
        **{"num_experts": 4, "num_experts_per_tok": 2},
    },
    # A made-up model with what the decoders above lack: a sliding window, and odd sizes.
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


def scratch() -> Path:
    return Path(os.environ["GPU_CHECK_SCRATCH"])


def language_model(shape: str, device: torch.device) -> Path:
    """Saves a language model once for all jobs. Each word is one token, so a generated text keeps its length."""
    if not (folder := scratch() / shape).exists():
        (unfinished := scratch() / f"{shape}, unfinished").mkdir(exist_ok=True)
        with patch.dict(SHAPES, ALL_SHAPES):
            save_shape(shape, unfinished, template_texts(), device, has_head=False)
        unfinished.rename(folder)
    return folder


def reward_model(shape: str, device: torch.device, byte_level: bool = False) -> Path:
    """Adds a reward head to the language model's weights. `byte_level` gives it a tokenizer as slow as a real one."""
    folder = scratch() / f"{shape}, head, {byte_level}"
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(language_model(shape, device), folder, copy_function=os.link)
    (index := folder / "model.safetensors.index.json").unlink(missing_ok=True)
    save_file({SCORE: (0.02 * torch.randn(1, config_of(shape).hidden_size)).bfloat16()}, folder / "head.safetensors")
    files = [file.rename(folder / f"part-{file.name}") for file in sorted(folder.glob("*.safetensors"))]
    names = {name: file.name for file in files for name in safe_open(file, "pt").keys()}  # noqa: SIM118
    index.write_text(json.dumps({"metadata": {}, "weight_map": names}))
    if byte_level:
        _replace_tokenizer(folder)
    return folder


def _replace_tokenizer(folder: Path) -> None:
    old = AutoTokenizer.from_pretrained(folder)
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    special = old.convert_ids_to_tokens(range(4))
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=1001, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([f" {word}" for word in WORDS], trainer)
    for file in (*folder.glob("tokenizer*"), *folder.glob("*.jinja")):
        file.unlink()  # Writing through this hard link would change the language model's file.
    keep = {name: getattr(old, name) for name in ("pad_token", "eos_token", "chat_template")}
    PreTrainedTokenizerFast(tokenizer_object=backend, **keep).save_pretrained(folder)

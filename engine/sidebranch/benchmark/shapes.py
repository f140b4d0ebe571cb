"""Real models' shapes with random weights, so that a benchmark needs no download."""

import math
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from sidebranch.benchmark.workloads import WORDS
from sidebranch.checkpoints.tensors import LM_HEAD, SCORE
from sidebranch.errors import InputError
from sidebranch.models.families import ENCODERS, describe_encoder
from sidebranch.rewards.critique import OPENING
from sidebranch.rewards.judging import compare, judge
from sidebranch.rewards.structural.branches import BUILT_IN

SHAPES: dict[str, dict[str, Any]] = {
    "Llama-3.1-8B": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
    "Qwen3-0.6B": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0},
    },
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "max_position_embeddings": 262144,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000000.0, "partial_rotary_factor": 0.25},
    },
    "MiniLM-L6": {"model_type": "bert", "hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6},
}
_PAD, _UNKNOWN, _START, _END = _SPECIAL = ("<pad>", "<unk>", "<start>", "<end>")
_TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)


def template_texts() -> list[str]:
    """Returns the words of the workloads, and those that the built-in rewards put around them."""
    texts = [*WORDS, "system user assistant", OPENING, *(f"{branch.name}: {branch.instruction}" for branch in BUILT_IN)]
    return [*texts, judge.TEMPLATE, compare.TEMPLATE, compare.INSTRUCTION, "Yes yes No no A B " * 100, "+ -"]


def save_shape(name: str, folder: Path, texts: Iterable[str], device: torch.device, has_head: bool = True) -> None:
    """Writes a checkpoint. A decoder's LM head is tied, which costs what an untied one would."""
    tokens = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    config = AutoConfig.for_model(**SHAPES[name], **tokens, num_labels=1, tie_word_embeddings=True)
    if is_decoder := config.model_type not in ENCODERS:
        with torch.device("meta"):
            tensors = AutoModelForCausalLM.from_config(config).state_dict()
        sizes = {key: tuple(tensor.shape) for key, tensor in tensors.items()}
        sizes |= {SCORE: (1, config.hidden_size)} if has_head else {}
        del sizes[LM_HEAD]
    else:
        sizes = describe_encoder(config).shapes()
    if (needed := 2 * sum(map(math.prod, sizes.values()))) > shutil.disk_usage(folder).free:
        raise InputError(f"{name} needs {needed / 2**30:.1f} GiB in {folder.parent}; set TMPDIR to a larger disk")
    generator = torch.Generator(device).manual_seed(0)

    def draw(key: str, size: tuple[int, ...]) -> torch.Tensor:
        values = torch.empty(size, dtype=torch.bfloat16, device=device)
        return values.fill_(1) if key.lower().endswith("norm.weight") else values.normal_(0, 0.02, generator=generator)

    save_torch_state_dict({key: draw(key, size).cpu() for key, size in sizes.items()}, folder)
    config.save_pretrained(folder)
    _make_tokenizer(texts, config.vocab_size, is_decoder).save_pretrained(folder)


def _make_tokenizer(texts: Iterable[str], size: int, is_decoder: bool) -> Any:
    """Gives each word of the texts a token. Made-up words fill the rest, so a generated token reads back as one."""
    backend = Tokenizer(models.WordLevel(unk_token=_UNKNOWN))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.train_from_iterator(
        texts, trainers.WordLevelTrainer(vocab_size=size, special_tokens=list(_SPECIAL), show_progress=False)
    )
    known = backend.get_vocab()
    made_up = {f"word_{token_id}_": token_id for token_id in range(len(known), size)}
    backend.model = models.WordLevel(known | made_up, _UNKNOWN)
    if not is_decoder:
        framing = [(token, known[token]) for token in (_START, _END)]
        backend.post_processor = processors.TemplateProcessing(f"{_START} $A {_END}", special_tokens=framing)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token=_PAD, eos_token=_END, chat_template=_TEMPLATE if is_decoder else None
    )

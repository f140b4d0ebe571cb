"""Small random checkpoints, saved by transformers, with a tokenizer trained on the spot."""

import json
import random
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

WORDS = (  # noqa: SIM905
    "the a of river stone light answer question yes no maybe because seven blue quickly runs under over "
    "user assistant system café 你好 🙂 , . ? ! 42 3.14"
).split()
Table = Mapping[str, Any]  # of JSON or TOML

PAD, BOS, START, END = "<pad>", "<s>", "<|im_start|>", "<|im_end|>"
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
# There are so many stop tokens that a random model's texts end at every length.
STOPS = {"eos_token_id": [3, *range(100, 130)]}
# Each family with the options that set it apart.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"rope_parameters": LLAMA3_ROPE},
    "gemma2": {
        **{"head_dim": 16, "query_pre_attn_scalar": 5, "sliding_window": 24},
        **{"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    },
    "mistral": {"sliding_window": 24},
    "qwen2": {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
}


def text(generator: random.Random, words: int) -> str:
    return " ".join(generator.choices(WORDS, k=words))


@cache
def _trained_tokenizer(corpus_seed: int) -> str:
    """Returns the tokenizer as JSON, so that each caller gets a copy to change."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=340,
        special_tokens=[PAD, BOS, START, END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([text(random.Random(corpus_seed), 2000), *["\n\n"] * 200], trainer)
    return str(backend.to_str())


def make_tokenizer(chat_template: str | None = CHAT_TEMPLATE, corpus_seed: int = 0) -> Any:
    backend = Tokenizer.from_str(_trained_tokenizer(corpus_seed))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=BOS, eos_token=END, pad_token=PAD
    )
    tokenizer.chat_template = chat_template
    return tokenizer


def make_model(family: str = "llama", head: bool = True, seed: int = 0, **options: Any) -> Any:
    sizes = {
        "vocab_size": 352,
        "hidden_size": 48,
        "intermediate_size": 80,
        "num_hidden_layers": 3,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "pad_token_id": 0,
        "num_labels": 1,
    }
    config = transformers.AutoConfig.for_model(family, **{**sizes, **FAMILIES.get(family, {}), **options})
    kind = transformers.AutoModelForSequenceClassification if head else transformers.AutoModelForCausalLM
    return randomised(kind.from_config(config, dtype=torch.float32), seed)


def make_encoder(family: str = "bert", head: bool = False, **options: Any) -> Any:
    sizes = {
        **{"vocab_size": 352, "hidden_size": 48, "intermediate_size": 80, "max_position_embeddings": 202},
        **{"num_hidden_layers": 2, "num_attention_heads": 2, "num_labels": 1, "pad_token_id": 1},
    }
    kind = transformers.AutoModelForSequenceClassification if head else transformers.AutoModel
    return randomised(kind.from_config(transformers.AutoConfig.for_model(family, **sizes | options)), 0)


def make_pair_tokenizer(family: str = "bert") -> Any:
    """Returns a tokenizer with no chat template. Its pad id is 1, which MPNet assumes."""
    backend = make_tokenizer().backend_tokenizer
    pair = f"{START} $A {END} $B:1 {END}:1" if family == "bert" else f"{START} $A {END} {END} $B {END}"
    backend.post_processor = processors.TemplateProcessing(f"{START} $A {END}", pair, [(START, 2), (END, 3)])
    names = ["input_ids", "attention_mask", *(["token_type_ids"] if family == "bert" else [])]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token=BOS, sep_token=END, model_max_length=200, model_input_names=names
    )


def save_embedder(
    folder: Path,
    family: str = "bert",
    pooling: Table | None = None,
    transformer: Table | None = None,
    general: Table | None = None,
    **options: Any,
) -> Path:
    """Saves an embedder in the layout of the published sentence-transformers models."""
    if family in FAMILIES:
        save(folder, make_model(family, **options).model, make_pair_tokenizer(family))
    else:
        save(folder, make_encoder(family, **options), make_pair_tokenizer(family))
    modules = [("Transformer", ""), ("Pooling", "1_Pooling")]
    (folder / "1_Pooling").mkdir()
    for name, content in {
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate(modules)
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": 48, **(pooling or {"pooling_mode_mean_tokens": True})},
        "sentence_bert_config.json": transformer or {"max_seq_length": 180},
        "config_sentence_transformers.json": general or {},
    }.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def randomised(model: Any, seed: int) -> Any:
    """Redraws the weights. The default ones would hide faults, with norms of 1, no biases and uniform attention."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            is_scale = "norm.weight" in name.lower()
            parameter.copy_(
                (not model.config.model_type.startswith("gemma")) + 0.2 * noise
                if is_scale
                else noise * 1.2 * parameter.shape[-1] ** -0.5
            )
    return model.eval()


def save(folder: Path, model: Any, tokenizer: Any = None, **options: Any) -> Path:
    model.save_pretrained(folder, **options)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return folder


def save_cloud(folder: Path, base: str | Path, feedback_method: str = "teacher", tokenizer: Any = None) -> Path:
    """Saves the language model in `base` with an MLP head, as the published CLoud checkpoints are laid out."""
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    tensors = {f"reward_base_model.{name}": value.clone() for name, value in model.state_dict().items()}
    width = model.config.hidden_size
    generator = torch.Generator().manual_seed(0)
    for layer, outputs in (("dense", width), ("out_proj", 1)):
        tensors[f"reward_head.{layer}.weight"] = torch.randn(outputs, width, generator=generator) * width**-0.5
        tensors[f"reward_head.{layer}.bias"] = torch.randn(outputs, generator=generator)
    (tokenizer or transformers.AutoTokenizer.from_pretrained(base)).save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    config = {"architectures": ["CLoudRewardModel"], "base_model_name_or_path": str(base)}
    (folder / "config.json").write_text(json.dumps(config | {"feedback_method": feedback_method}))
    return folder


def save_adapter(folder: Path, base: str | Path, seed: int = 0, scale: float = 1.0, **options: Any) -> Path:
    """Saves, with PEFT, a LoRA that changes what the model writes."""
    import peft

    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    config = peft.LoraConfig(**{"task_type": "CAUSAL_LM", "r": 4, "target_modules": "all-linear", **options})
    model = peft.get_peft_model(model, config)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                size = parameter.shape[-1] ** -0.5 * (0.2 * scale if "lora_B" in name else 1)
                parameter.copy_(torch.randn(parameter.shape, generator=generator) * size)
    model.save_pretrained(folder)
    return folder


def write_recipe(path: Path, branch: Table | None = None, part: Table | None = None, **settings: Any) -> Path:
    def lines(table: Table) -> list[str]:
        return [f"{key} = {json.dumps(value, default=str, ensure_ascii=False)}" for key, value in table.items()]

    named = [
        (f"[{key}.{name}]", table)
        for key, given in (("branch", branch), ("part", part))
        for name, table in (given or {}).items()
    ]
    tables = [line for header, table in named for line in [header, *lines(table)]]
    path.write_text("\n".join([*lines(settings), *tables]), encoding="utf-8")
    return path


def candidates(
    seed: int = 0, prompts: int = 3, responses: int = 4, prompt_words: int = 30, response_words: int = 12
) -> tuple[list[str], list[str]]:
    """Returns prompts and responses in every relation: forks, prefixes, equal ones and empty ones."""
    generator = random.Random(seed)
    pairs = []
    for _ in range(prompts):
        prompt = text(generator, prompt_words)
        opening = text(generator, 3)
        forks = [f"{opening} {text(generator, generator.randint(1, response_words))}" for _ in range(responses)]
        pairs += [(prompt, response) for response in [*forks, forks[0], opening, ""]]
    generator.shuffle(pairs)
    return [prompt for prompt, _ in pairs], [response for _, response in pairs]

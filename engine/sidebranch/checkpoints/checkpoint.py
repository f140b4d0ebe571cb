"""Reads a checkpoint's config, tokenizer and tensors."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer

from sidebranch.checkpoints.float8 import scale_name
from sidebranch.checkpoints.folder import ModelFolder
from sidebranch.checkpoints.tensors import EMBEDDING, LM_HEAD, Shapes, can_be_mapped, load_tensors, stored_shapes
from sidebranch.checkpoints.unmerged import Unmerged

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
LONGEST = 1 << 20  # The length limit, in tokens, of a model whose config gives none.
_WEIGHT_FILES = (_SINGLE, _INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spm.model", "spiece.model")
_BARE_DECODER = ("embed_tokens.", "layers.", "norm.")  # A decoder saved with no head has these top-level names.

# The published Critique-out-Loud (CLoud) checkpoints (Ankner et al. 2024) have `feedback_method` in their config.json,
# and name a base model in place of describing their architecture.
_CLOUD_PREFIX = "reward_base_model."
_FEEDBACK_METHODS = ("teacher", "vanilla")  # with a critique, and without

_LLAMA_3 = {
    "vocab_size": 128256,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
    "bos_token_id": 128000,
    "eos_token_id": 128001,
}
# The published CLoud checkpoints are public, but their base models' repositories are gated, so the bases' configs are
# written out here.
_GATED_BASES = {
    "meta-llama/Meta-Llama-3-8B": (4096, 14336, 32, 32),
    "meta-llama/Meta-Llama-3-70B": (8192, 28672, 80, 64),
}
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


class Checkpoint(ModelFolder):
    """A model in transformers' format. The config, tokenizer and tensors are each read lazily."""

    @cached_property
    def feedback_method(self) -> str | None:
        """The config's `feedback_method`, which only a CLoud checkpoint has."""
        method: str | None = self._stored_config.get("feedback_method")
        if method not in (None, *_FEEDBACK_METHODS):
            raise self.error(f"feedback_method {method!r} is not one of {_FEEDBACK_METHODS}")
        return method

    @cached_property
    def config(self) -> Any:
        stored = self._stored_config
        if self.feedback_method and "hidden_size" not in stored:
            base = self.base_name(stored, "config.json")
            with self.reading(f"the config of its base_model_name_or_path, {base}"):
                return _cloud_base_config(base)
        needs_code = "auto_map" in stored and stored.get("model_type") not in CONFIG_MAPPING
        if needs_code and not self.trust_remote_code:
            raise self.error(
                "needs the code in its repository; if you trust it, pass --trust-remote-code (trust_remote_code=True)"
            )
        with self.reading("config.json"):
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=needs_code)

    def base_name(self, config: Mapping[str, Any], file: str) -> str:
        """Returns the base model that a config names: a folder relative to this one, or else a path or a hub id."""
        if not (name := str(config.get("base_model_name_or_path") or "")):
            raise self.error(f"names no base model; set base_model_name_or_path in its {file}")
        return str(self.folder / name) if (self.folder / name).is_dir() else name

    @property
    def is_quantised(self) -> bool:
        return bool(getattr(self.config, "quantization_config", None))

    @property
    def text_config(self) -> Any:
        """The config of a multimodal model's text decoder, or the model's own config if it is text-only."""
        return self.config.get_text_config() if self.config.sub_configs else self.config

    @cached_property
    def _stored_config(self) -> dict[str, Any]:
        if (stored := self.read_json("config.json")) is None:
            if any(self.folder.glob("*_model_states.pt")):
                raise self.error(
                    "is DeepSpeed's state, with no config.json; OpenRLHF saves a model with --ckpt.save_hf"
                )
            raise self.error("has no config.json")
        with self.reading("config.json"):
            return dict(stored)

    @property
    def transformers_options(self) -> dict[str, Any]:
        """The `from_pretrained` arguments that load this model without letting its config choose code to run."""
        # A config may name a kernel repository for its attention or its experts, which transformers would download
        # and run. Soft-capping needs eager attention, because some versions' fused attention ignores the cap.
        attention = "eager" if getattr(self.text_config, "attn_logit_softcapping", None) else None
        kernels = {"attn_implementation": attention, "experts_implementation": None}
        return {**self.location, **kernels, "trust_remote_code": self.trust_remote_code}

    @property
    def has_tokenizer(self) -> bool:
        return any((self.folder / name).is_file() for name in _TOKENIZER_FILES)

    @cached_property
    def tokenizer(self) -> Any:
        return self._read_tokenizer(self.config)

    def _read_tokenizer(self, config: Any) -> Any:
        if not self.has_tokenizer:  # transformers would make an empty one.
            raise self.error(f"has no tokenizer ({', '.join(_TOKENIZER_FILES)})")
        with self.reading("the tokenizer"):
            tokenizer = AutoTokenizer.from_pretrained(
                self.folder, config=config, trust_remote_code=self.trust_remote_code
            )
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise self.error(f"its tokenizer, {type(tokenizer).__name__}, is not built on the tokenizers library")
        return tokenizer

    @cached_property
    def eos_tokens(self) -> frozenset[int]:
        """The tokens at which transformers' `generate` stops."""
        with self.reading("generation_config.json"):
            default = getattr(self.config, "eos_token_id", getattr(self.text_config, "eos_token_id", None))
            ids = (self.read_json("generation_config.json") or {}).get("eos_token_id", default)
            return frozenset(map(int, [ids] if isinstance(ids, int) else ids or ()))

    @cached_property
    def shapes(self) -> Shapes:
        """The shape of each stored tensor, by its canonical name: the one that transformers gives it."""
        return {name: shape for name, (_, _, shape) in self._contents.items()}

    def check_adapted_tensors(self) -> None:
        """Raises if an adapter changes a tensor that its base lacks. Does nothing for a full model."""

    def tensor(self, name: str) -> Tensor:
        """Returns a tensor by canonical name. Each call maps the file again, so its pages are freed with the tensor.

        Only a weight in a decoder layer may be quantised. It is returned in FP8, and the caller must apply its scale.
        """
        file, stored_name, _ = self._contents[name]
        with self.reading(file.name):
            if can_be_mapped(file):
                tensor = load_tensors(file, stored_name)[stored_name]
            else:
                tensor = self._load_whole(file)[stored_name].clone()
        if name.startswith("model.layers.") and scale_name(name) in self._contents:
            if tensor.dtype != torch.float8_e4m3fn:
                raise self.error(f"{name} has a scale, so it must be float8_e4m3fn, but it is {tensor.dtype}")
        elif not tensor.is_floating_point() or tensor.element_size() < 2:
            raise self.error(f"{name} is {tensor.dtype}; this tensor must not be quantised")
        return tensor

    def unmerged(self, name: str, dtype: torch.dtype) -> Unmerged | None:
        """Returns a weight and its LoRA separately, if merging them in `dtype` would round the LoRA away."""
        return None

    @cached_property
    def _load_whole(self) -> Callable[[Path], dict[str, Tensor]]:
        """Caches the last file read in torch's legacy format, which would otherwise be reloaded for each tensor."""
        return lru_cache(maxsize=1)(load_tensors)

    @cached_property
    def _contents(self) -> dict[str, tuple[Path, str, tuple[int, ...]]]:
        """Each tensor's file, stored name and shape, by its canonical name."""
        contents: dict[str, tuple[Path, str, tuple[int, ...]]] = {}
        # TRL's value-head wrapper stores the model's tensors under "pretrained_model.".
        prefix = _CLOUD_PREFIX if self.feedback_method else "pretrained_model."
        for path in (*map(self._fetch, self._weight_files()), *self.value_head_files()):
            if not path.is_file():
                raise self.error(f"has no {path.name}")
            with self.reading(path.name):
                for name, shape in stored_shapes(path).items():
                    canonical = f"model.{name}" if name.startswith(_BARE_DECODER) else name.removeprefix(prefix)
                    contents[canonical] = path, name, shape
        is_tied_decoder = getattr(self.config, "tie_word_embeddings", False) and "model.norm.weight" in contents
        # A checkpoint with tied embeddings may store only the LM head, which then serves as the embedding too.
        if is_tied_decoder and LM_HEAD in contents:
            contents.setdefault(EMBEDDING, contents[LM_HEAD])
        return contents

    def _weight_files(self) -> list[str]:
        """Returns the names of the weight files. Prefers a format that is fully on disk, to avoid asking the hub."""
        if named := self._stored_config.get("transformers_weights"):  # transformers reads only the file named here.
            self._fetch(named)
            return self._shards(named)
        on_disk = (self._shards(name) for name in _WEIGHT_FILES if (self.folder / name).is_file())
        for files in on_disk:
            if all((self.folder / name).is_file() for name in files):
                return files
        # All index files are downloaded with the config, so a .bin index on disk does not mean that .bin is preferred.
        indexed = [_INDEX] if (self.folder / _INDEX).is_file() else []
        for name in (*indexed, *_WEIGHT_FILES):
            if self.first_file(name):
                return self._shards(name)
        raise self.error(f"has no {_SINGLE}, nor any other weights that transformers' save_pretrained writes")

    def _shards(self, name: str) -> list[str]:
        with self.reading(name):
            return sorted(set(self.read_json(name)["weight_map"].values())) if name.endswith(".json") else [name]


def find_on_disk(model: str) -> Path | None:
    """Returns the folder that already holds a model's weights: one of that name, or one in the hub's cache."""
    for name in _WEIGHT_FILES:
        if os.path.isfile(os.path.join(model, name)):
            return Path(model)
        with suppress(HFValidationError):
            if isinstance(file := try_to_load_from_cache(model, name), str):
                return Path(file).parent
    return None


def _cloud_base_config(name: str) -> Any:
    """Returns the config of a CLoud checkpoint's base model, which `name` gives as a folder or a hub id."""
    if name in _GATED_BASES:
        return AutoConfig.for_model("llama", **_LLAMA_3, **dict(zip(_SIZES, _GATED_BASES[name], strict=True)))
    return AutoConfig.from_pretrained(name, trust_remote_code=False)

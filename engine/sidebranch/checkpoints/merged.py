"""Presents a PEFT adapter as a full checkpoint: the base model with the LoRA and `modules_to_save` applied."""

import copy
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sidebranch.checkpoints import adapters
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.checkpoints.origins import OPENRLHF_CLASSES, is_trained_here
from sidebranch.checkpoints.tensors import EMBEDDING, LM_HEAD, Shapes, load_tensors
from sidebranch.checkpoints.unmerged import Unmerged
from sidebranch.errors import ModelError

_ADAPTER_FILES = (adapters.WEIGHTS, "adapter_model.bin")
_CONV1D_FAMILIES = ("gpt2", "openai-gpt")


def open_checkpoint(
    model: str | os.PathLike[str], revision: str | None = None, trust_remote_code: bool = False
) -> Checkpoint:
    """Opens a model by folder or hub id. As in transformers, a folder with an adapter's config is an adapter."""
    checkpoint = Checkpoint(model, revision, trust_remote_code)
    is_adapter = (checkpoint.folder / adapters.CONFIG).is_file()
    return MergedCheckpoint(model, revision, trust_remote_code) if is_adapter else checkpoint


class MergedCheckpoint(Checkpoint):
    @cached_property
    def base(self) -> Checkpoint:
        name = self.base_name(self._options, adapters.CONFIG)
        try:
            return Checkpoint(name, self._options.get("revision"), self.trust_remote_code)
        except ModelError as error:
            raise self.error(f"cannot open the base_model_name_or_path in its {adapters.CONFIG}: {error}") from None

    @property
    def sources(self) -> list[Path]:
        return [self.folder, self.base.folder]

    @cached_property
    def feedback_method(self) -> str | None:
        return self.base.feedback_method

    @cached_property
    def config(self) -> Any:
        config = copy.deepcopy(self.base.config)
        text = config.get_text_config() if config.sub_configs else config
        if self._is_classifier:
            config.architectures = None
            if not is_trained_here(self):
                text.pad_token_id = self._trained_pad_id(getattr(text, "pad_token_id", None))
            vars(config).pop("value_head_prefix", None)  # The head is transformers', even on an OpenRLHF base.
        if EMBEDDING in self.saved:  # Training may have added a pad token.
            text.vocab_size = len(self.saved[EMBEDDING])
        return config

    @cached_property
    def tokenizer(self) -> Any:
        return self._read_tokenizer(self.base.config) if self.has_tokenizer else self.base.tokenizer

    @cached_property
    def eos_tokens(self) -> frozenset[int]:
        return self.base.eos_tokens

    @cached_property
    def shapes(self) -> Shapes:
        if self._trained_class in OPENRLHF_CLASSES and all(name.startswith("model.") for name in self.saved):
            raise self.error("is a LoRA from OpenRLHF, which draws a new head for the run and does not save it")
        shapes = self.base.shapes | {name: tuple(tensor.shape) for name, tensor in self.saved.items()}
        if self._is_classifier:
            shapes.pop(LM_HEAD, None)
        elif self._unties_head:
            shapes[LM_HEAD] = self.base.shapes[EMBEDDING]
        return shapes

    def check_adapted_tensors(self) -> None:
        for name in self.factors:
            self._check_fit(name)

    def tensor(self, name: str) -> Tensor:
        tensor = self._without_lora(name)
        if name not in self.factors:
            return tensor
        self._check_fit(name)
        if tensor.dtype == torch.float8_e4m3fn:
            raise self.error(f"cannot be merged into {name}, which its base stores in FP8")
        down, up = self._factors_as_stored(name)
        return tensor.float().addmm(up, down)

    def unmerged(self, name: str, dtype: torch.dtype) -> Unmerged | None:
        if name not in self.factors:
            return None
        self._check_fit(name)
        found = Unmerged(self._without_lora(name), *self._factors_as_stored(name))
        return None if found.can_merge_in(dtype) else found

    def _without_lora(self, name: str) -> Tensor:
        stored_name = EMBEDDING if name == LM_HEAD and self._unties_head else name
        return self.saved[name] if name in self.saved else self.base.tensor(stored_name)

    def _factors_as_stored(self, name: str) -> tuple[Tensor, Tensor]:
        """Returns the LoRA factors, transposed to match the weight. A `Conv1D` stores [inputs, outputs]."""
        down, up = self.factors[name]
        is_conv1d = self.base.config.model_type in _CONV1D_FAMILIES and ".h." in f".{name}"
        return (up.T, down.T) if is_conv1d else (down, up)

    def _check_fit(self, name: str) -> None:
        down, up = self._factors_as_stored(name)
        if self.shapes.get(name) != (len(up), down.shape[1]) or up.shape[1] != len(down):
            raise self.error(f"adapts {name}, which its base, {self.base.name}, lacks or has in another shape")

    @property
    def ties_saved_embeddings(self) -> bool:
        return bool(self._options.get("ensure_weight_tying"))

    @property
    def _unties_head(self) -> bool:
        """Whether a tied LM head keeps the base's weights, because PEFT trained a separate copy of the embeddings."""
        is_tied = LM_HEAD not in self.base.shapes and getattr(self.base.config, "tie_word_embeddings", False)
        is_copy = EMBEDDING in self.saved and self._options.get("modules_to_save") and not self.ties_saved_embeddings
        if not (is_tied and is_copy) or LM_HEAD in self.saved:
            return False
        # If training added tokens, the base's embeddings have no rows for them, and cannot serve as the LM head.
        return self.saved[EMBEDDING].shape == self.base.shapes[EMBEDDING]

    @property
    def _trained_class(self) -> str:
        """The class of the model that was adapted. PEFT records it where the adapter has no task type."""
        with self.reading(adapters.CONFIG):
            return str((self._options.get("auto_mapping") or {}).get("base_model_class"))

    @property
    def _is_classifier(self) -> bool:
        return self._options.get("task_type") == "SEQ_CLS" or self._trained_class.endswith("ForSequenceClassification")

    def _trained_pad_id(self, base_pad_id: int | None) -> int | None:
        """Returns the pad id used in training. A trainer takes it from the tokenizer, and PEFT saves no config."""
        if "pad_token_id" in (stored := self.read_json("config.json") or {}):
            pad_id: int | None = stored["pad_token_id"]
            return pad_id
        pad_id = self.tokenizer.pad_token_id if self.has_tokenizer else None
        return base_pad_id if pad_id is None else pad_id

    @cached_property
    def _options(self) -> dict[str, Any]:
        with self.reading(adapters.CONFIG):
            options = dict(self.read_json(adapters.CONFIG))
        try:
            adapters.check_options(options, also_understood="modules_to_save")
        except ModelError as error:
            raise self.error(f"{error}; merge the adapter with PEFT") from None
        return options

    @cached_property
    def _stored(self) -> dict[str, Tensor]:
        if (file := self.first_file(*_ADAPTER_FILES)) is None:
            raise self.error(f"has no {adapters.WEIGHTS}")
        tensors: dict[str, Tensor] = {}
        for path in (file, *self.value_head_files()):
            with self.reading(path.name):
                tensors |= load_tensors(path)
        return tensors

    @cached_property
    def factors(self) -> dict[str, tuple[Tensor, Tensor]]:
        with self.reading("its LoRA factors"):
            by_module = adapters.scaled_factors(self._stored, self._options)
        return {f"{module}.weight": factors for module, factors in by_module.items()}

    @cached_property
    def saved(self) -> dict[str, Tensor]:
        """The full tensors that the adapter stores (`modules_to_save`). Loading rejects any that go unused."""
        return {
            name.removeprefix("base_model.model.").replace(".base_layer.", "."): tensor
            for name, tensor in self._stored.items()
            if not adapters.FACTOR.fullmatch(name)
        }

"""Loads a language model with transformers, and rejects a checkpoint with missing or unused tensors."""

import logging
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.pytorch_utils import Conv1D

from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.checkpoints.merged import MergedCheckpoint
from sidebranch.checkpoints.tensors import LM_HEAD, list_names
from sidebranch.checkpoints.unmerged import Unmerged, widen

# Tensors that scoring text never uses: other modalities, multi-token prediction layers, and old checkpoints' buffers.
_UNUSED = re.compile(
    r"(.*\.)?(vis(ion|ual)|audio|multi_modal|embed_(vision|audio)|mtp)[._]|.*(inv_freq|\.attn\.(masked_)?bias)$"
)


def language_model_class(checkpoint: Checkpoint) -> Any:
    """Returns transformers' auto class for the checkpoint as a causal language model, or None if there is none."""
    config = checkpoint.config
    has_code = checkpoint.trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", ())
    if config.is_encoder_decoder:
        return None
    if has_code or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM
    return AutoModelForImageTextToText if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING else None


def load_language_model(
    checkpoint: Checkpoint,
    predicts: bool,
    head_tensors: Collection[str],
    device: torch.device,
    dtype: torch.dtype,
    must_merge: bool = False,
) -> Any:
    """Loads the model with transformers, and raises if a tensor is missing or unused.

    The LM head is required only if `predicts` is true. The tensors named in `head_tensors` may go unused. A LoRA that
    would be rounded away if merged in `dtype` is kept separate, outside the `state_dict`, unless `must_merge` is true.
    """
    base = checkpoint.base if isinstance(checkpoint, MergedCheckpoint) else checkpoint
    # A quantised model may not be moved once it is loaded.
    place = {"device_map": device} if base.is_quantised and device.type != "cpu" else {}
    with checkpoint.reading("it with transformers"), torch.random.fork_rng(devices=[]), _without_load_report():
        model, report = language_model_class(checkpoint).from_pretrained(
            **base.transformers_options, **place, dtype=dtype, output_loading_info=True
        )
    backbone = model.base_model if model.base_model is not model else model.get_decoder()
    needed = set(map(id, (model if predicts else backbone).state_dict(keep_vars=True).values()))
    tensors = model.state_dict(keep_vars=True)
    missing = [name for name in report["missing_keys"] if id(tensors.get(name)) in needed and not _UNUSED.match(name)]
    if missing:
        raise checkpoint.error(f"lacks tensors, which would be random: {list_names(missing)}")
    known = {*head_tensors, LM_HEAD}
    if unknown := [name for name in report["unexpected_keys"] if name not in known and not _UNUSED.match(name)]:
        raise checkpoint.error(f"has tensors that {type(model).__name__} does not use: {list_names(unknown)}")
    if isinstance(checkpoint, MergedCheckpoint):
        _apply_adapter(checkpoint, model, head_tensors, device, must_merge)
    if not predicts and isinstance(unused := model.get_output_embeddings(), torch.nn.Linear):
        # The LM head is unused and may be random. Replace it with a one-output layer, so that the model still runs.
        model.set_output_embeddings(
            torch.nn.utils.skip_init(torch.nn.Linear, unused.in_features, 1, device=device, dtype=dtype)
        )
    return (model if place else model.to(device)).eval().requires_grad_(False)


def _apply_adapter(
    checkpoint: MergedCheckpoint, model: Any, head_tensors: Collection[str], device: torch.device, must_merge: bool
) -> None:
    """Applies the adapter's LoRA and saved modules to the model.

    Each changed weight is replaced by a new tensor, so, as in PEFT, a layer that was tied to it keeps the old weight.
    """
    layers = dict(model.named_modules())
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    were_tied = tables[0].weight is getattr(tables[1], "weight", None)
    for name in {*checkpoint.saved, *checkpoint.factors}.difference(head_tensors):
        module, _, kind = name.rpartition(".")
        if type(old := getattr(layer := find_layer(layers, module), kind, None)) is not torch.nn.Parameter:
            raise checkpoint.error(f"changes {name}, which its base lacks or has quantised; merge it with PEFT")
        new = checkpoint.saved.get(name, old).detach().to(old.device, torch.float32)
        shapes = {new.shape[1:], old.shape[1:]} if layer in tables else {new.shape, old.shape}  # Vocabularies may grow.
        lora = None
        if name in checkpoint.factors:
            down, up = (factor.to(new) for factor in checkpoint.factors[name])
            lora = Unmerged(_as_linear(layer, new), down, up)
        if len(shapes) > 1 or (lora and lora.weight.shape != (len(lora.up), lora.down.shape[1])):
            raise checkpoint.error(f"changes {name}, which its base, {checkpoint.base.name}, has in another shape")
        # A subclass of a linear layer, such as a router, may compute something else with its weight.
        if lora and not must_merge and type(layer) in (torch.nn.Linear, Conv1D) and not lora.can_merge_in(old.dtype):
            weight, down = widen([lora], device, old.dtype)
            layer.forward = partial(_unmerged_linear, layer, weight, down)
            new = _as_linear(layer, weight[:, : down.shape[1]])
        elif lora:
            new = new + _as_linear(layer, lora.up @ lora.down)
        setattr(layer, kind, torch.nn.Parameter(new.to(old.dtype)))
    if were_tied and checkpoint.ties_saved_embeddings:
        tables[1].weight = tables[0].weight


def _as_linear(layer: Any, weight: Tensor) -> Tensor:
    """Converts between a layer's own layout and [outputs, inputs]. A `Conv1D` stores the transpose."""
    return weight.T if isinstance(layer, Conv1D) else weight


def _unmerged_linear(layer: Any, weight: Tensor, down: Tensor, x: Tensor) -> Tensor:
    return F.linear(torch.cat([x, F.linear(x, down)], -1), weight, layer.bias)


def has_unmerged_lora(layer: Any) -> bool:
    return getattr(layer.forward, "func", None) is _unmerged_linear


def find_layer(layers: Mapping[str, Any], name: str) -> Any:
    """Finds the layer that an adapter names, also if it was trained on a multimodal model and we load the text part."""
    return layers.get(name, layers.get(name.replace("model.language_model.", "model.", 1)))


@contextmanager
def _without_load_report() -> Iterator[None]:
    """Hides transformers' warning about unused heads. The caller raises for anything important in that report."""

    def is_shown(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in str(record.msg)

    (logger := logging.getLogger("transformers.modeling_utils")).addFilter(is_shown)
    try:
        yield
    finally:
        logger.removeFilter(is_shown)

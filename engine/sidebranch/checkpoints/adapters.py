"""Reads PEFT's LoRA adapters, including activated LoRAs (aLoRA), which apply only from certain tokens on."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from sidebranch.checkpoints.checkpoint import Checkpoint, find_on_disk
from sidebranch.checkpoints.tensors import Shapes, list_names
from sidebranch.errors import ModelError, one_line

_TENSOR = re.compile(r"base_model\.model\.((\w+\.)+\d+(\.[a-z_]\w*)+)\.lora_[AB]\.weight")

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")

# An adapter is refused if it sets an option that is not listed below, since we would not compute its effect.
_SUPPORTED = {
    *("lora_alpha", "alpha_pattern", "use_rslora", "base_model_name_or_path"),
    # The following options are already reflected in the tensors' names and shapes.
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("auto_mapping", "peft_version", "revision", "inference_mode", "lora_dropout", "fan_in_fan_out", "eva_config"),
    *("megatron_core", "qalora_group_size", "runtime_config", "ensure_weight_tying"),
}
_ALLOWED_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", "SEQ_CLS"),
    "bias": ("none",),
    # PEFT's other initialisations, such as PiSSA, also change the base model's weights.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


@dataclass(frozen=True, eq=False)
class Adapter:
    folder: Path
    factors: dict[str, tuple[Tensor, Tensor]]  # By module: A, [rank, inputs], and scaled B, [outputs, rank].
    invocation: tuple[int, ...] | None  # An activated LoRA applies from the last occurrence of these tokens.


def read_adapter(
    folder: Path, base_name: str, base_shapes: Shapes | None, is_base: Callable[[Checkpoint], bool]
) -> Adapter:
    """Reads an adapter for one base model. `is_base` tells whether another checkpoint has that model's weights."""
    try:
        config = _read_config(folder)
        factors = _read_factors(folder, config)
        trained_on = config.get("base_model_name_or_path")
        if cause := (base_shapes and _wrong_shape(factors, base_shapes)) or _wrong_base(trained_on, base_name, is_base):
            raise ModelError(f"is an adapter for another base model than {base_name}: {cause}")
        invocation = config.get("alora_invocation_tokens")
        return Adapter(folder, factors, tuple(map(int, invocation)) if invocation else None)
    except ModelError as error:
        raise ModelError(f"{folder}: {error}") from None
    except Exception as error:  # Libraries raise many types of exception for a damaged file.
        raise ModelError(f"{folder}: cannot read the adapter: {one_line(error)}") from error


def _read_config(folder: Path) -> dict[str, Any]:
    if not folder.is_dir():
        raise ModelError("no such folder")
    if missing := [name for name in (CONFIG, WEIGHTS) if not (folder / name).is_file()]:
        raise ModelError(f"has no {missing[0]}; an adapter is a folder that PEFT's save_pretrained writes")
    config: dict[str, Any] = json.loads((folder / CONFIG).read_bytes())
    check_options(config, also_understood="alora_invocation_tokens")
    return config


def _read_factors(folder: Path, config: dict[str, Any]) -> dict[str, tuple[Tensor, Tensor]]:
    tensors = load_file(folder / WEIGHTS)
    if unknown := [name for name in tensors if not _TENSOR.fullmatch(name)]:
        raise ModelError(f"adapts more than the linear layers of a decoder's attention and MLP: {list_names(unknown)}")
    if not tensors:
        raise ModelError(f"{WEIGHTS} holds no tensors")
    return scaled_factors(tensors, config)


def _wrong_shape(factors: dict[str, tuple[Tensor, Tensor]], shapes: Shapes) -> str | None:
    """Returns why the factors do not fit a model with these shapes, or None if they do."""
    for module, (down, up) in sorted(factors.items()):
        if (expected := shapes.get(f"{module}.weight")) is None:
            return f"the model has no {module}"
        if (len(up), down.shape[1]) != expected or up.shape[1] != len(down):
            return f"its {module} has shape {(len(up), down.shape[1])}, and the model's {expected}"
    return None


def _wrong_base(named: str | None, base_name: str, is_base: Callable[[Checkpoint], bool]) -> str | None:
    """Returns why the adapter's `base_model_name_or_path` is not the model being loaded, or None if it is.

    Shapes cannot tell a model from its fine-tunes. So weights are compared if the named model is on disk, and names
    otherwise.
    """
    if not named or named == base_name:
        return None
    if folder := find_on_disk(named):
        return None if is_base(Checkpoint(folder)) else f"it was trained on {named}, whose weights differ"
    if Path(named).name.casefold() == Path(base_name).name.casefold():
        return None
    return f"it was trained on {named}. If that is the same model, set base_model_name_or_path to null in {CONFIG}"


def check_options(config: Mapping[str, Any], also_understood: str) -> None:
    """Raises if the adapter's config sets an option that affects its output and that we do not implement."""
    for name, value in config.items():
        if value and name not in (*_SUPPORTED, also_understood) and value not in _ALLOWED_VALUES.get(name, ()):
            raise ModelError(f"the adapter option {name} = {json.dumps(value)} is not supported")


def scaled_factors(tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, tuple[Tensor, Tensor]]:
    """Returns each module's factors: down, [rank, inputs], and up, [outputs, rank], with the scale folded in."""
    factors = {}
    for module in {match[1] for match in map(FACTOR.fullmatch, tensors) if match}:
        down, up = (tensors[f"base_model.model.{module}.lora_{side}.weight"].float() for side in "AB")
        patterns = (config.get("alpha_pattern") or {}).items()
        alphas = [alpha for pattern, alpha in patterns if re.match(rf"(.*\.)?({pattern})$", module)]
        alpha = alphas[0] if alphas else config["lora_alpha"]
        factors[module] = down, up * (alpha / len(down) ** (0.5 if config.get("use_rslora") else 1))
    return factors

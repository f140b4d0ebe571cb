"""Reads files of tensors, and compares the tensors that a checkpoint has with those that it should have."""

import zipfile
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from sidebranch.checkpoints.folder import ModelFolder

Shapes = dict[str, tuple[int, ...]]  # Keyed by tensor name.

EMBEDDING = "model.embed_tokens.weight"
SCORE = "score.weight"
LM_HEAD = "lm_head.weight"


def load_tensors(file: Path, *names: str) -> dict[str, Tensor]:
    """Loads the named tensors, or all if none is named. A pickle is loaded whole, with `weights_only`."""
    if file.suffix != ".safetensors":
        return dict(torch.load(file, map_location="cpu", weights_only=True, mmap=can_be_mapped(file)))
    with safe_open(file, "pt") as tensors:
        return {name: tensors.get_tensor(name) for name in names or tensors.keys()}


def can_be_mapped(file: Path) -> bool:
    """Returns whether one tensor can be read by itself. Before version 1.6, torch did not save zip archives."""
    return file.suffix == ".safetensors" or zipfile.is_zipfile(file)


def stored_shapes(file: Path) -> Shapes:
    if file.suffix != ".safetensors":
        return {name: tuple(tensor.shape) for name, tensor in load_tensors(file).items()}
    with safe_open(file, "pt") as tensors:
        return {name: tuple(tensors.get_slice(name).get_shape()) for name in tensors.keys()}  # noqa: SIM118 (no dict)


def check_shapes(folder: ModelFolder, found: Shapes, expected: Shapes) -> None:
    """Refuses a checkpoint that lacks one of the expected tensors, or has it in another shape."""
    if missing := [name for name in expected if name not in found]:
        raise folder.error(f"lacks tensors: {list_names(missing)}")
    for name in sorted(found.keys() & expected.keys()):
        if found[name] != expected[name]:
            raise folder.error(f"{name} has shape {found[name]}, but config.json implies {expected[name]}")


def list_names(names: list[str]) -> str:
    """Returns the first few names and a count of the others, for an error message."""
    shown = sorted(names)[:8]
    return ", ".join(shown) + (f" and {len(names) - len(shown)} more" if len(names) > len(shown) else "")

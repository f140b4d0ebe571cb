"""Compares decoders by their weights, so that equal ones load once, and an adapter gets the base that it needs."""

import math
from pathlib import Path

import torch

from sidebranch.checkpoints.adapters import Adapter, read_adapter
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.checkpoints.tensors import LM_HEAD
from sidebranch.models.decoder import DecoderArchitecture
from sidebranch.models.hosted.architecture import HostedArchitecture
from sidebranch.runtime.architectures import read_any_decoder


def same_backbone(
    other: Checkpoint, checkpoint: Checkpoint, architecture: DecoderArchitecture | HostedArchitecture
) -> bool:
    """Returns whether two decoders are equal but for their heads, whatever their names and file formats."""
    if other.folder.samefile(checkpoint.folder):
        return True
    if isinstance(architecture, HostedArchitecture) or other.config.model_type != checkpoint.config.model_type:
        return False
    if read_any_decoder(other) != architecture:
        return False
    shapes = architecture.shapes()
    # The comparison stops at the first difference, so the small tensors go first.
    names = sorted(shapes.keys() - {LM_HEAD}, key=lambda name: (math.prod(shapes[name]), name))
    if any(name not in other.shapes or other.shapes[name] != checkpoint.shapes.get(name) for name in names):
        return False
    return all(torch.equal(other.tensor(name).float(), checkpoint.tensor(name).float()) for name in names)


def read_adapter_for(folder: Path, base: Checkpoint, architecture: DecoderArchitecture | HostedArchitecture) -> Adapter:
    """Reads a LoRA adapter, and refuses one that was trained on another model than `base`."""
    # transformers may rename a hosted model's tensors as it loads them, so those are checked then.
    shapes = None if isinstance(architecture, HostedArchitecture) else architecture.shapes()
    return read_adapter(folder, base.name, shapes, lambda other: same_backbone(other, base, architecture))

"""Compares decoders by their weights, so that equal ones load once, and an adapter gets the base that it needs."""

import math
from pathlib import Path

import torch

from sidebranch.checkpoints.adapters import Adapter, read_adapter
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.checkpoints.merged import MergedCheckpoint
from sidebranch.checkpoints.tensors import LM_HEAD
from sidebranch.checkpoints.unmerged import rounding_loss, sample_rows
from sidebranch.models.decoder import DecoderArchitecture
from sidebranch.models.hosted.architecture import HostedArchitecture
from sidebranch.runtime.paths import Task, choose_path

_SAMPLED_MATRICES = 8
_MOST_LOSS = 0.2  # Beyond this, a change is within a few steps of the dtype's rounding.


def same_backbone(
    other: Checkpoint, checkpoint: Checkpoint, architecture: DecoderArchitecture | HostedArchitecture
) -> bool:
    """Returns whether two decoders are equal but for their heads, whatever their names and file formats."""
    if other.folder.samefile(checkpoint.folder):
        return True
    if isinstance(architecture, HostedArchitecture) or other.config.model_type != checkpoint.config.model_type:
        return False
    if choose_path(other, Task.CAUSAL_LM).architecture != architecture:
        return False
    shapes = architecture.shapes()
    # The comparison stops at the first difference, so the small tensors go first.
    names = sorted(shapes.keys() - {LM_HEAD}, key=lambda name: (math.prod(shapes[name]), name))
    if any(name not in other.shapes or other.shapes[name] != checkpoint.shapes.get(name) for name in names):
        return False
    return all(torch.equal(other.tensor(name).float(), checkpoint.tensor(name).float()) for name in names)


def are_too_near(policy: Checkpoint, reference: Checkpoint, dtype: torch.dtype) -> bool:
    """Returns whether rounding to `dtype` would blur the difference between two models' weights."""
    if dtype == torch.float32 or policy.is_quantised or reference.is_quantised:
        return False
    changed = policy.factors if isinstance(policy, MergedCheckpoint) else policy.shapes
    matrices = {name for name, shape in policy.shapes.items() & reference.shapes.items() if len(shape) == 2}
    if not (names := sorted(name for name in changed if name in matrices and name.endswith(".weight"))):
        return False
    names = names[:: max(len(names) // _SAMPLED_MATRICES, 1)]
    after, before = (
        torch.cat([sample_rows(model.tensor(name)).flatten() for name in names]) for model in (policy, reference)
    )
    return rounding_loss(before, after - before, dtype) > _MOST_LOSS


def read_adapter_for(folder: Path, base: Checkpoint, architecture: DecoderArchitecture | HostedArchitecture) -> Adapter:
    """Reads a LoRA adapter, and refuses one that was trained on another model than `base`."""
    # transformers may rename a hosted model's tensors as it loads them, so those are checked then.
    shapes = None if isinstance(architecture, HostedArchitecture) else architecture.shapes()
    return read_adapter(folder, base.name, shapes, lambda other: same_backbone(other, base, architecture))

"""Checks a checkpoint's tensors against its architecture, and compares them with another checkpoint's."""

import math
import re
from collections.abc import Collection
from pathlib import Path

import torch

from sidebranch.checkpoints.adapters import Adapter, read_adapter
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.checkpoints.float8 import check_scales
from sidebranch.checkpoints.head_layouts import find_encoder_head
from sidebranch.checkpoints.heads import Head, Label
from sidebranch.checkpoints.merged import MergedCheckpoint
from sidebranch.checkpoints.tensors import LM_HEAD, SCORE, check_shapes, list_names
from sidebranch.checkpoints.unmerged import rounding_loss, sample_rows
from sidebranch.models.decoder import DecoderArchitecture
from sidebranch.models.encoder import EncoderArchitecture
from sidebranch.models.hosted.architecture import HostedArchitecture
from sidebranch.planning.request import Readout
from sidebranch.runtime.paths import Task, choose_path

# An encoder's checkpoint may also hold buffers, pre-training heads, and a pooler that only BERT's classifier reads.
_UNUSED_BY_ENCODERS = re.compile(r"embeddings\.(position|token_type)_ids$|cls\.|lm_head\.|pooler\.|head\.|decoder\.")

_SAMPLED_MATRICES = 8
_MAX_ROUNDING_ERROR = 0.2  # Above this relative error, the weights differ by only a few units in the last place.


def check_decoder_tensors(
    checkpoint: Checkpoint, architecture: DecoderArchitecture, readouts: Collection[Readout], head: Head | None
) -> None:
    """Raises if a tensor is missing, unexpected, or of the wrong shape."""
    checkpoint.check_adapted_tensors()
    expected = architecture.shapes()
    found = checkpoint.shapes
    if head and not head.layers:
        raise checkpoint.error("its logits are missing or soft-capped; pass --backend transformers")
    if LM_HEAD not in found:
        _check_tied_head(checkpoint, readouts)
        del expected[LM_HEAD]
    known = {*expected, *(head.tensors if head else ())}
    if checkpoint.is_quantised:
        known |= check_scales(checkpoint, found, expected)
    if Readout.NEXT_TOKEN in readouts and not (head and head.tensors):
        known.add(SCORE)  # A generating model's checkpoint may also hold an unused reward head.
    # Old checkpoints store the RoPE frequencies, which follow from the config.
    if unknown := [name for name in found if name not in known and not name.endswith("rotary_emb.inv_freq")]:
        raise checkpoint.error(f"has tensors that sidebranch does not know: {list_names(unknown)}")
    check_shapes(checkpoint, found, expected)


def _check_tied_head(checkpoint: Checkpoint, readouts: Collection[Readout]) -> None:
    uses_logits = any(readout.uses_logits for readout in readouts)
    if uses_logits and SCORE in checkpoint.shapes:
        raise checkpoint.error("has a reward head and no language-model head, so it gives no log-probabilities")
    if any(readout.needs_lm_head for readout in readouts) and not checkpoint.config.tie_word_embeddings:
        use = "reading log-probabilities" if uses_logits else "generating text"
        raise checkpoint.error(f"lacks {LM_HEAD}, which {use} needs")


def find_encoder_tensors(
    checkpoint: Checkpoint, architecture: EncoderArchitecture, with_head: bool, label: Label | None
) -> tuple[dict[str, str], Head | None]:
    """Returns a map from canonical to stored tensor names, and the head.

    Raises if a tensor is missing, unexpected, or of the wrong shape.
    """
    checkpoint.check_adapted_tensors()
    names = {
        name.removeprefix(architecture.backbone_prefix)
        .replace("Norm.gamma", "Norm.weight")
        .replace("Norm.beta", "Norm.bias"): name
        for name in checkpoint.shapes
    }
    head = find_encoder_head(checkpoint, names, architecture.head_modules, label) if with_head else None
    expected = architecture.shapes()
    known = {*expected, *(head.tensors if head else ())}
    if unknown := [name for name in names if name not in known and not _UNUSED_BY_ENCODERS.match(name)]:
        raise checkpoint.error(f"has tensors that sidebranch does not know for this use: {list_names(unknown)}")
    check_shapes(checkpoint, {canonical: checkpoint.shapes[name] for canonical, name in names.items()}, expected)
    return names, head


def same_backbone(
    other: Checkpoint, checkpoint: Checkpoint, architecture: DecoderArchitecture | HostedArchitecture
) -> bool:
    """Returns whether two decoders are equal apart from their heads, whatever their names and file formats."""
    if other.folder.samefile(checkpoint.folder):
        return True
    if isinstance(architecture, HostedArchitecture) or other.config.model_type != checkpoint.config.model_type:
        return False
    if checkpoint.is_quantised or choose_path(other, Task.CAUSAL_LM).architecture != architecture:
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
    return rounding_loss(before, after - before, dtype) > _MAX_ROUNDING_ERROR


def read_adapter_for(folder: Path, base: Checkpoint, architecture: DecoderArchitecture | HostedArchitecture) -> Adapter:
    """Reads a LoRA adapter, and refuses one that was trained on another model than `base`."""
    # transformers may rename tensors as it loads them, so a model on its layers has its shapes checked only after
    # loading.
    shapes = None if isinstance(architecture, HostedArchitecture) else architecture.shapes()
    return read_adapter(folder, base.name, shapes, lambda other: same_backbone(other, base, architecture))

"""Checks a checkpoint against its family: its config, its tensors and its adapters. No weight is loaded here."""

import math
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from sidebranch.checkpoints.adapters import Adapter, read_adapter
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.checkpoints.head_layouts import find_encoder_head
from sidebranch.checkpoints.heads import Head
from sidebranch.checkpoints.labels import Label
from sidebranch.checkpoints.pretrained import language_model_class
from sidebranch.checkpoints.tensors import LM_HEAD, SCORE, check_shapes, list_names
from sidebranch.errors import ModelError, UnsupportedError
from sidebranch.models.decoder import DecoderArchitecture
from sidebranch.models.encoder import EncoderArchitecture
from sidebranch.models.families import ENCODERS, describe_decoder, describe_encoder
from sidebranch.models.hosted.architecture import HostedArchitecture
from sidebranch.planning.request import Readout

_Architecture = TypeVar("_Architecture", DecoderArchitecture, EncoderArchitecture)

# An encoder's checkpoint may also hold buffers, pre-training heads, and a pooler that only BERT's classifier reads.
_UNUSED_BY_ENCODERS = re.compile(r"embeddings\.(position|token_type)_ids$|cls\.|lm_head\.|pooler\.|head\.|decoder\.")


def is_encoder(checkpoint: Checkpoint) -> bool:
    """Returns whether the checkpoint is of one of the encoder families in the table."""
    return checkpoint.config.model_type in ENCODERS


def reads_pairs(checkpoint: Checkpoint) -> bool:
    """Returns whether the checkpoint is an encoder of any family that transformers knows."""
    return checkpoint.config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES or checkpoint.config.is_encoder_decoder


def read_any_decoder(checkpoint: Checkpoint, may_share: bool = True) -> DecoderArchitecture | HostedArchitecture:
    """Describes a decoder by its family file, or else as one that transformers runs."""
    reads_both_ways = is_encoder(checkpoint) and not getattr(checkpoint.config, "is_decoder", False)
    try:
        if may_share or reads_both_ways:
            return read_decoder_architecture(checkpoint)
        cause = "the backend is transformers"
    except UnsupportedError as error:
        if reads_both_ways:
            raise
        cause = str(error).removeprefix(f"{checkpoint.name}: ")
    if (model_type := checkpoint.config.model_type) and language_model_class(checkpoint) is None:
        raise UnsupportedError(
            f"{checkpoint.name}: transformers has no causal language model of the type {model_type!r}"
        )
    with checkpoint.reading("config.json"):
        return HostedArchitecture(checkpoint.text_config, cause, may_share)


def read_decoder_architecture(checkpoint: Checkpoint) -> DecoderArchitecture:
    return _describe(checkpoint, describe_decoder)


def read_encoder_architecture(checkpoint: Checkpoint) -> EncoderArchitecture:
    return _describe(checkpoint, describe_encoder)


def _describe(checkpoint: Checkpoint, describe: Callable[[Any], _Architecture]) -> _Architecture:
    """Describes the checkpoint's config, and puts the checkpoint's name in any refusal."""
    config = checkpoint.config
    with checkpoint.reading("config.json"):
        try:
            architecture = describe(config)
        except ModelError as error:
            raise type(error)(f"{checkpoint.name}: {error}") from None
    if not architecture.layers:
        raise checkpoint.error("num_hidden_layers must be at least 1")
    return architecture


def check_decoder_tensors(
    checkpoint: Checkpoint, architecture: DecoderArchitecture, readouts: Collection[Readout], head: Head | None
) -> None:
    """Refuses a checkpoint with a tensor too few, too many, or of the wrong shape."""
    checkpoint.check_adapted_tensors()
    expected, found = architecture.shapes(), checkpoint.shapes
    if head and not head.layers:
        raise checkpoint.error("its logits are missing or soft-capped; pass --backend transformers")
    if LM_HEAD not in found:
        _check_tied_head(checkpoint, readouts)
        del expected[LM_HEAD]
    known = {*expected, *(head.tensors if head else ())}
    if Readout.NEXT_TOKEN in readouts and not (head and head.tensors):
        known.add(SCORE)  # A generator may have a reward head that nothing reads.
    # Old checkpoints store the RoPE frequencies, which follow from the config.
    if unknown := [name for name in found if name not in known and not name.endswith("rotary_emb.inv_freq")]:
        raise checkpoint.error(f"has tensors that sidebranch does not know: {list_names(unknown)}")
    check_shapes(checkpoint, found, expected)


def _check_tied_head(checkpoint: Checkpoint, readouts: Collection[Readout]) -> None:
    uses_logits = any(readout.uses_logits for readout in readouts)
    if uses_logits and SCORE in checkpoint.shapes:
        raise checkpoint.error("has a reward head and no language-model head, so it gives no log-probabilities")
    if (uses_logits or Readout.NEXT_TOKEN in readouts) and not checkpoint.config.tie_word_embeddings:
        use = "reading log-probabilities" if uses_logits else "generating text"
        raise checkpoint.error(f"lacks {LM_HEAD}, which {use} needs")


def find_encoder_tensors(
    checkpoint: Checkpoint, architecture: EncoderArchitecture, with_head: bool, label: Label | None
) -> tuple[dict[str, str], Head | None]:
    """Returns each tensor's name in the checkpoint by its usual name, and the head.

    Refuses a checkpoint with a tensor too few, too many, or of the wrong shape.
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
    check_shapes(checkpoint, {usual: checkpoint.shapes[name] for usual, name in names.items()}, expected)
    return names, head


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

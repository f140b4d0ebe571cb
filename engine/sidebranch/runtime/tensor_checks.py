"""Checks that a checkpoint has exactly the tensors that its family's layers and its head need."""

import re
from collections.abc import Collection

from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.checkpoints.head_layouts import find_encoder_head
from sidebranch.checkpoints.heads import Head
from sidebranch.checkpoints.labels import Label
from sidebranch.checkpoints.tensors import LM_HEAD, SCORE, check_shapes, list_names
from sidebranch.models.decoder import DecoderArchitecture
from sidebranch.models.encoder import EncoderArchitecture
from sidebranch.planning.request import Readout

# An encoder's checkpoint may also hold buffers, pre-training heads, and a pooler that only BERT's classifier reads.
_UNUSED_BY_ENCODERS = re.compile(r"embeddings\.(position|token_type)_ids$|cls\.|lm_head\.|pooler\.|head\.|decoder\.")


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
    if any(readout.needs_lm_head for readout in readouts) and not checkpoint.config.tie_word_embeddings:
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

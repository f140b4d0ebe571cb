"""Detects which library trained a checkpoint, from the traces that each library leaves in a folder.

Two libraries may save the same tensors but read the reward at different tokens, so scoring must know which it was.
"""

import os
import re
import tomllib
import zipfile
from contextlib import suppress
from pathlib import Path

from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.checkpoints.folder import STORED_RECIPE, ModelFolder
from sidebranch.errors import ModelError

OPENRLHF_CLASSES = ("RewardModel", "LLMForSequenceRegression")  # The second is the name until June 2024.
_TRAINING_ARGUMENTS = "training_args.bin"
_MAX_ARGUMENT_BYTES = 1 << 20
_CACHED_REPOSITORY = re.compile(r"models--[^/]+?--([^/]+)/snapshots/[^/]+$")


def published_name(checkpoint: ModelFolder) -> str:
    """Returns the model's name without its owner, whether it was given as a hub id, a folder or a cached snapshot."""
    cached = _CACHED_REPOSITORY.search(checkpoint.folder.as_posix())
    return cached[1] if cached else Path(os.path.abspath(checkpoint.name)).name


def is_trained_here(checkpoint: ModelFolder) -> bool:
    """Returns whether `sidebranch train` wrote the folder, which the `format_version` in its reward.toml shows."""
    if not (file := checkpoint.folder / STORED_RECIPE).is_file():
        return False
    with checkpoint.reading(STORED_RECIPE):
        return "format_version" in tomllib.loads(file.read_text(encoding="utf-8-sig"))


def is_from_openrlhf(checkpoint: Checkpoint) -> bool:
    """Returns whether OpenRLHF trained the head. It writes `value_head_prefix` only in a run's final checkpoint."""
    config = checkpoint.config
    classes = config.architectures or ()
    if not getattr(config, "value_head_prefix", None):
        return hasattr(config, "normalize_reward") and any(name in OPENRLHF_CLASSES for name in classes)
    # An OpenRLHF model that TRL trained further keeps `value_head_prefix`, but no longer counts as OpenRLHF's.
    return not (any(name.endswith("ForSequenceClassification") for name in classes) and is_from_trl(checkpoint))


def openrlhf_head(checkpoint: Checkpoint) -> str | None:
    """Returns the name of the head's module, or None if the checkpoint is not OpenRLHF's."""
    if not is_from_openrlhf(checkpoint):
        return None
    if prefix := getattr(checkpoint.config, "value_head_prefix", None):
        return str(prefix)
    # The name was the user's choice, but the head is the only top-level weight with one row.
    found = [name for name, shape in checkpoint.shapes.items() if re.fullmatch(r"\w+\.weight", name) and shape[0] == 1]
    return found[0].removesuffix(".weight") if len(found) == 1 else "score"


def is_from_trl(checkpoint: ModelFolder) -> bool:
    """Returns whether the `RewardTrainer` of TRL 0.24 or later saved the folder.

    The pickled training arguments are searched as bytes, and never unpickled. TRL added the argument `eos_token` in the
    version that began to append EOS to plain text. This function can raise when offline, so call it only where the
    answer changes the model's input.
    """
    try:
        file = checkpoint.first_file(_TRAINING_ARGUMENTS)
    except ModelError as error:
        raise checkpoint.error(
            f"the tokens that it reads depend on whether TRL trained it, which only a {_TRAINING_ARGUMENTS} would "
            "show, and the hub cannot be asked for that; load it once with the hub in reach"
        ) from error
    with checkpoint.reading(_TRAINING_ARGUMENTS):
        pickled = _read_pickle(file) if file else b""
    return b"trl.trainer.reward_config" in pickled and b"eos_token" in pickled


def _read_pickle(file: Path) -> bytes:
    """Returns the pickle in one of torch's archives. The legacy format predates TRL's trainer, and gives b""."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            if name.endswith("/data.pkl"):
                with archive.open(name) as member:
                    return member.read(_MAX_ARGUMENT_BYTES)
    return b""

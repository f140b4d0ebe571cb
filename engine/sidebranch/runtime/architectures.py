"""Finds the family of a checkpoint from its config, and describes its layers. No weight is read here."""

from collections.abc import Callable
from typing import Any, TypeVar

from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.checkpoints.pretrained import language_model_class
from sidebranch.errors import ModelError, UnsupportedError
from sidebranch.models.decoder import DecoderArchitecture
from sidebranch.models.encoder import EncoderArchitecture
from sidebranch.models.families import ENCODERS, describe_decoder, describe_encoder
from sidebranch.models.hosted.architecture import HostedArchitecture

_Architecture = TypeVar("_Architecture", DecoderArchitecture, EncoderArchitecture)


def is_native_encoder(checkpoint: Checkpoint) -> bool:
    """Returns whether the checkpoint is of one of the encoder families in the table."""
    return checkpoint.config.model_type in ENCODERS


def is_any_encoder(checkpoint: Checkpoint) -> bool:
    """Returns whether the checkpoint is an encoder of any family that transformers knows."""
    return checkpoint.config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES or checkpoint.config.is_encoder_decoder


def read_any_decoder(checkpoint: Checkpoint, may_share: bool = True) -> DecoderArchitecture | HostedArchitecture:
    """Describes a decoder by its family file, or else as one that transformers runs."""
    reads_both_ways = is_native_encoder(checkpoint) and not getattr(checkpoint.config, "is_decoder", False)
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

"""Chooses how a checkpoint runs: on our layers, on transformers' layers, or entirely in another library.

The choice comes from the checkpoint's config and tensor shapes, so a reward can check its settings before any weight is
loaded. Only a decoder on transformers' layers (a hosted one) can still fall back to a slower path, when `loading.py`
tests whether it can share prefixes.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Literal, TypeVar, overload

from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.checkpoints.embedder import read_embedder
from sidebranch.checkpoints.float8 import why_not_float8
from sidebranch.checkpoints.head_layouts import is_ported
from sidebranch.checkpoints.pretrained import language_model_class
from sidebranch.checkpoints.tensors import SCORE
from sidebranch.errors import ModelError, UnsupportedError
from sidebranch.models.decoder import DecoderArchitecture
from sidebranch.models.encoder import EncoderArchitecture
from sidebranch.models.families import ENCODERS, describe_decoder, describe_encoder
from sidebranch.models.hosted.architecture import HostedArchitecture
from sidebranch.runtime.transformers_runner import transformers_can_run

_Architecture = TypeVar("_Architecture", DecoderArchitecture, EncoderArchitecture)

_BY_REQUEST = "the backend is transformers"


class Task(Enum):
    """What a reward needs of a checkpoint, which limits the paths that can run it."""

    CAUSAL_LM = auto()  # generation, log-probabilities, or a head at any position
    CLASSIFY = auto()  # one score for a whole sequence
    EMBED = auto()  # one vector for a whole sequence


class ModelPath(Enum):
    """The ways to run a model, fastest first."""

    NATIVE = auto()  # our layers and kernels
    HOSTED = auto()  # transformers' layers with our attention, which still shares prefixes
    UNSHARED = auto()  # transformers' language model, one sequence at a time
    CLASSIFIER = auto()  # transformers' sequence classifier, in padded batches
    SENTENCE_TRANSFORMERS = auto()


@dataclass(frozen=True)
class DecoderCheckpoint:
    """A checkpoint that will run as a decoder, on our layers (native) or on transformers' (hosted)."""

    checkpoint: Checkpoint
    architecture: DecoderArchitecture | HostedArchitecture
    fallback: ModelPath = ModelPath.UNSHARED  # The path to take if transformers' layers cannot share prefixes.

    @property
    def native(self) -> DecoderArchitecture:
        """The architecture on our own layers. Raises if the model can run only on transformers' layers."""
        if isinstance(self.architecture, HostedArchitecture):
            raise self.checkpoint.error(self.architecture.reason)
        return self.architecture


@dataclass(frozen=True)
class EncoderCheckpoint:
    """A checkpoint that will run as a native encoder."""

    checkpoint: Checkpoint
    architecture: EncoderArchitecture


@dataclass(frozen=True)
class LibraryCheckpoint:
    """A checkpoint that transformers' classifier or sentence-transformers will run."""

    checkpoint: Checkpoint
    path: ModelPath
    reason: str  # Why no faster path can run it.


ChosenCheckpoint = DecoderCheckpoint | EncoderCheckpoint | LibraryCheckpoint


@overload
def choose_path(
    checkpoint: Checkpoint, task: Literal[Task.CAUSAL_LM], backend: str = ..., is_float8: bool = ...
) -> DecoderCheckpoint: ...
@overload
def choose_path(checkpoint: Checkpoint, task: Task, backend: str = ..., is_float8: bool = ...) -> ChosenCheckpoint: ...
def choose_path(checkpoint: Checkpoint, task: Task, backend: str = "auto", is_float8: bool = False) -> ChosenCheckpoint:
    """Returns the checkpoint on the fastest path that can do the task, or raises `ModelError` if none can.

    A path that cannot run the checkpoint raises `UnsupportedError`, and the next path is given that reason.
    """
    if is_float8:
        if is_decoder_only(checkpoint):
            return _choose_for_float8(checkpoint, task, backend)
        warnings.warn(f"{checkpoint.name}: runs in bfloat16, since float8 is only for decoders", stacklevel=1)
    if reason := _why_library_only(checkpoint, task, backend):
        return LibraryCheckpoint(checkpoint, _library_path(task), reason)
    attempts: tuple[Callable[[str], ChosenCheckpoint], ...] = (
        lambda _: _try_native(checkpoint, task, backend),
        lambda why: _try_hosted(checkpoint, task, backend, why),
        lambda why: _try_library(checkpoint, task, why),
    )
    reason = ""
    for attempt in attempts:
        try:
            return attempt(reason)
        except UnsupportedError as error:
            reason = str(error)
    raise checkpoint.error(reason)


def is_native_encoder(checkpoint: Checkpoint) -> bool:
    """Returns whether the checkpoint belongs to one of the encoder families that we implement."""
    return checkpoint.config.model_type in ENCODERS


def is_any_encoder(checkpoint: Checkpoint) -> bool:
    """Returns whether the checkpoint is an encoder of any family that transformers knows."""
    return checkpoint.config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES or checkpoint.config.is_encoder_decoder


def is_decoder_only(checkpoint: Checkpoint) -> bool:
    """Returns False for an encoder, and for an embedder that is no transformers model. Neither ever runs in FP8."""
    return bool(checkpoint.first_file("config.json", "adapter_config.json")) and not is_any_encoder(checkpoint)


def read_decoder_architecture(checkpoint: Checkpoint, is_float8: bool = False) -> DecoderArchitecture:
    """Describes a native decoder. Any other model raises `UnsupportedError`, whose message is only the reason."""
    architecture = _describe(checkpoint, describe_decoder)
    if checkpoint.is_quantised:
        with checkpoint.reading("the quantization_config in config.json"):
            reason = why_not_float8(checkpoint.config.quantization_config)
        if reason:
            raise UnsupportedError(reason if is_float8 else "quantised checkpoints are not supported")
        if not is_float8:
            raise UnsupportedError('our own layers run an FP8 checkpoint only with dtype="float8"')
    return architecture


def _choose_for_float8(checkpoint: Checkpoint, task: Task, backend: str) -> ChosenCheckpoint:
    """Returns a native decoder, or raises. Any other path would silently take twice the memory that was asked for."""
    try:
        if reason := _why_library_only(checkpoint, task, backend):
            raise UnsupportedError(reason)
        return _try_native(checkpoint, task, backend, is_float8=True)
    except UnsupportedError as error:
        raise checkpoint.error(
            f"float8 needs a native decoder, and this model cannot run as one: {error}. Choose another dtype"
        ) from None


def _why_library_only(checkpoint: Checkpoint, task: Task, backend: str) -> str | None:
    """Returns why the checkpoint must go straight to the task's library, or None if the other paths may be tried."""
    if task is Task.CAUSAL_LM:
        return None
    if task is Task.EMBED:
        if backend == "transformers":
            return _BY_REQUEST
        if checkpoint.read_json("modules.json") and not checkpoint.first_file("config.json", "adapter_config.json"):
            return "it has no config.json"
        return None
    has_custom_code = "AutoModelForSequenceClassification" in getattr(checkpoint.config, "auto_map", ())
    may_run_code = checkpoint.trust_remote_code and backend in ("auto", "transformers")
    if has_custom_code and may_run_code and not is_ported(checkpoint):
        return "it has code of its own"
    if backend == "transformers" and (is_native_encoder(checkpoint) or transformers_can_run(checkpoint)):
        return _BY_REQUEST
    if not is_native_encoder(checkpoint) and (is_any_encoder(checkpoint) or language_model_class(checkpoint) is None):
        return f"model type {checkpoint.config.model_type!r} is not a decoder, nor one of the native encoders"
    return None


def _try_native(checkpoint: Checkpoint, task: Task, backend: str, is_float8: bool = False) -> ChosenCheckpoint:
    is_encoder = _runs_as_encoder(checkpoint, task)
    if backend == "transformers" and not is_encoder:
        raise UnsupportedError(_BY_REQUEST)
    model: ChosenCheckpoint
    if is_encoder and task is not Task.CAUSAL_LM:
        model = EncoderCheckpoint(checkpoint, _describe(checkpoint, describe_encoder))
    else:
        model = DecoderCheckpoint(checkpoint, read_decoder_architecture(checkpoint, is_float8))  # Refuses an encoder.
    if task is Task.EMBED:
        read_embedder(checkpoint, shares_prefixes=not is_encoder)
    return model


def _try_hosted(checkpoint: Checkpoint, task: Task, backend: str, reason: str) -> ChosenCheckpoint:
    if _runs_as_encoder(checkpoint, task):
        raise UnsupportedError(reason)
    if (model_type := checkpoint.config.model_type) and language_model_class(checkpoint) is None:
        raise UnsupportedError(f"transformers has no causal language model of the type {model_type!r}")
    with checkpoint.reading("config.json"):
        architecture = HostedArchitecture(checkpoint.text_config, reason, may_share=backend != "transformers")
    if not _library_can_run(checkpoint, task):
        return DecoderCheckpoint(checkpoint, architecture)
    # transformers' classifier and sentence-transformers batch their sequences and support every head and pooling. So
    # they are a better fallback than running the decoder on one sequence at a time.
    if task is Task.EMBED:
        read_embedder(checkpoint, shares_prefixes=True)
    elif checkpoint.shapes.get(SCORE, (0, 0))[1] != architecture.hidden:
        raise UnsupportedError("its head is not a linear layer on its last hidden state")
    return DecoderCheckpoint(checkpoint, architecture, fallback=_library_path(task))


def _try_library(checkpoint: Checkpoint, task: Task, reason: str) -> ChosenCheckpoint:
    if not _library_can_run(checkpoint, task):
        raise UnsupportedError(reason)
    return LibraryCheckpoint(checkpoint, _library_path(task), reason)


def _runs_as_encoder(checkpoint: Checkpoint, task: Task) -> bool:
    """Returns whether the model runs as a native encoder. A BERT with `is_decoder` set can also be a causal LM."""
    is_causal = task is Task.CAUSAL_LM and getattr(checkpoint.config, "is_decoder", False)
    return is_native_encoder(checkpoint) and not is_causal


def _library_can_run(checkpoint: Checkpoint, task: Task) -> bool:
    return task is Task.EMBED or (task is Task.CLASSIFY and transformers_can_run(checkpoint))


def _library_path(task: Task) -> ModelPath:
    return ModelPath.SENTENCE_TRANSFORMERS if task is Task.EMBED else ModelPath.CLASSIFIER


def _describe(checkpoint: Checkpoint, describe: Callable[[Any], _Architecture]) -> _Architecture:
    """Builds the architecture from the config. An invalid config is an error on every path, and names the model."""
    config = checkpoint.config
    with checkpoint.reading("config.json"):
        try:
            architecture = describe(config)
        except ModelError as error:
            if isinstance(error, UnsupportedError):
                raise
            raise checkpoint.error(str(error)) from None
    if not architecture.layers:
        raise checkpoint.error("num_hidden_layers must be at least 1")
    return architecture

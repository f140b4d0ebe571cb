"""Puts a reward's models on their device."""

import warnings
from collections.abc import Callable, Sequence, Set
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch

from sidebranch.checkpoints.adapters import Adapter
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.checkpoints.heads import Head
from sidebranch.checkpoints.labels import Label
from sidebranch.checkpoints.tensors import LM_HEAD
from sidebranch.errors import UnsupportedError
from sidebranch.models.decoder import Decoder, DecoderArchitecture
from sidebranch.models.encoder import Encoder, EncoderArchitecture
from sidebranch.models.hosted.architecture import HostedArchitecture
from sidebranch.models.hosted.decoder import HostedDecoder
from sidebranch.models.hosted.unshared import UnsharedDecoder
from sidebranch.models.layers.module import WeightLoader
from sidebranch.planning.request import Readout
from sidebranch.runtime.backbones import are_too_near, same_backbone
from sidebranch.runtime.decoder_runner import DecoderRunner
from sidebranch.runtime.decoding import Decoding
from sidebranch.runtime.encoder_runner import EncoderRunner
from sidebranch.runtime.graphs import cuda_capture
from sidebranch.runtime.hosting import load_hosted, warn_of_slower_path
from sidebranch.runtime.memory import Allowance
from sidebranch.runtime.model_runner import ModelRunner, Resources
from sidebranch.runtime.modes import exact_float32
from sidebranch.runtime.placement import Placement
from sidebranch.runtime.self_check import check_hosted_kernels_once, check_kernels_once
from sidebranch.runtime.streams import open_streams
from sidebranch.runtime.tensor_checks import check_decoder_tensors, find_encoder_tensors
from sidebranch.runtime.transformers_runner import TransformersRunner
from sidebranch.runtime.unshared_runner import UnsharedRunner

AnyDecoder = Decoder | HostedDecoder | UnsharedDecoder


@dataclass(frozen=True)
class DecoderCheckpoint:
    """A decoder's checkpoint, with what its config describes."""

    checkpoint: Checkpoint
    architecture: DecoderArchitecture | HostedArchitecture

    @property
    def native(self) -> DecoderArchitecture:
        """Its architecture, for a use that needs a family file."""
        if isinstance(self.architecture, HostedArchitecture):
            raise UnsupportedError(f"{self.checkpoint.name}: {self.architecture.cause}")
        return self.architecture


@dataclass(frozen=True)
class Role:
    """What a reward wants of a model."""

    model: DecoderCheckpoint
    readouts: Set[Readout]
    adapters: Sequence[Adapter] = ()
    head: Head | None = None
    needs_tree: bool = False  # The reward has a better way than the unshared path.


def load_decoders(roles: Sequence[Role], placement: Placement, max_length: int | None = None) -> list[AnyDecoder]:
    """Checks every model before it loads any. A generator and a reward model with one backbone become one decoder."""
    if [role.readouts for role in roles] == [{Readout.LOG_PROB}] * 2:
        placement = _place_dpo_pair(roles[0].model.checkpoint, roles[1].model.checkpoint, placement)
    for role in roles:
        if isinstance(architecture := role.model.architecture, DecoderArchitecture):
            check_decoder_tensors(role.model.checkpoint, architecture, role.readouts, role.head)
            _check_kernels(placement, architecture, role.readouts)
    if [role.readouts for role in roles] == [{Readout.NEXT_TOKEN}, {Readout.HEAD}]:
        generator, scorer = (role.model for role in roles)
        if same_backbone(scorer.checkpoint, generator.checkpoint, generator.architecture):
            both = Role(generator, {Readout.NEXT_TOKEN, Readout.HEAD}, roles[0].adapters, roles[1].head)
            return [_load(both, placement, max_length)]
    return [_load(role, placement, max_length) for role in roles]


def load_encoder(
    checkpoint: Checkpoint,
    architecture: EncoderArchitecture,
    readout: Readout,
    label: Label | None,
    placement: Placement,
) -> Encoder:
    names, head = find_encoder_tensors(checkpoint, architecture, readout is Readout.HEAD, label)
    _check_kernels(placement, architecture, {readout})
    loader = _native_loader(checkpoint, placement, stored_name=names.__getitem__)
    return Encoder(checkpoint.name, architecture, loader, head)


def make_runners(
    models: Sequence[AnyDecoder | Encoder],
    placement: Placement,
    memory_limit: int | None = None,
    streams: bool = True,
    graphs: bool = True,
    decoding: Decoding | None = None,
) -> list[ModelRunner]:
    """Gives each model its streams, and an equal share of the memory. With `decoding`, the first model generates."""
    allowance = Allowance(memory_limit, len(models))
    new_capture = cuda_capture if graphs and placement.is_compiled else None
    runners: list[ModelRunner] = []
    for model, opened in zip(models, open_streams(placement.device, len(models), streams), strict=True):
        resources = Resources(placement.device, placement.dtype, opened, allowance, new_capture)
        if isinstance(model, Encoder):
            runners.append(EncoderRunner(model, resources))
        elif isinstance(model, UnsharedDecoder):
            runners.append(UnsharedRunner(model, resources, None if runners else decoding))
        else:
            runners.append(DecoderRunner(model, resources, None if runners else decoding))
    return runners


def load_on_transformers(
    checkpoint: Checkpoint, label: Label | None, placement: Placement, memory_limit: int | None, cause: str
) -> TransformersRunner:
    """Loads a classifier for transformers to run. It reads each batch back, so one stream is all that it can use."""
    [streams] = open_streams(placement.device, 1, overlap=False)
    resources = Resources(placement.device, placement.dtype, streams, Allowance(memory_limit))
    runner = TransformersRunner(checkpoint, label, resources)
    runner.path = warn_of_slower_path(checkpoint.name, cause)
    if placement.device.type == "cuda":
        torch.cuda.current_stream(placement.device).synchronize()  # That stream loaded the weights.
    return runner


def _place_dpo_pair(policy: Checkpoint, reference: Checkpoint, placement: Placement) -> Placement:
    """Widens a policy that is very near its reference, since rounded activations would drown their difference.

    On a GPU, float32 may not fit, so there a dtype that the user names is kept.
    """
    may_widen = placement.is_default_dtype or placement.device.type == "cpu"
    if not may_widen or not are_too_near(policy, reference, placement.dtype):
        return placement
    cause = f"it is too near its reference for {str(placement.dtype).removeprefix('torch.')} to tell them apart"
    warnings.warn(f"{policy.name}: runs in float32, which takes more time and memory, since {cause}", stacklevel=1)
    return replace(placement, dtype=torch.float32)


def _check_kernels(
    placement: Placement, model: DecoderArchitecture | EncoderArchitecture, readouts: Set[Readout]
) -> None:
    if placement.is_compiled:
        with exact_float32, torch.cuda.device(placement.device):
            check_kernels_once(placement, model, torch.cuda.get_device_name(placement.device), readouts)


def _native_loader(
    checkpoint: Checkpoint,
    placement: Placement,
    adapters: Sequence[Adapter] = (),
    stored_name: Callable[[str], str] = str,
) -> WeightLoader:
    return WeightLoader(
        lambda name: checkpoint.tensor(stored_name(name)),
        placement.ops,
        placement.device,
        placement.dtype,
        adapters,
        placement.widens,
        lambda name, dtype: checkpoint.unmerged(stored_name(name), dtype),
    )


def _load(role: Role, placement: Placement, max_length: int | None) -> AnyDecoder:
    checkpoint, architecture = role.model.checkpoint, role.model.architecture
    if isinstance(architecture, DecoderArchitecture):
        loader = _native_loader(checkpoint, placement, role.adapters)
        return Decoder(
            checkpoint.name, architecture, loader, role.readouts, role.head, LM_HEAD not in checkpoint.shapes
        )
    loader = WeightLoader(checkpoint.tensor, placement.hosted_ops, placement.device, placement.dtype, role.adapters)
    longest = min(architecture.max_length, max_length or architecture.max_length)
    with exact_float32, torch.cuda.device(placement.device) if placement.device.type == "cuda" else nullcontext():
        decoder = load_hosted(checkpoint, architecture, loader, role.readouts, role.head, longest, role.needs_tree)
        if placement.is_compiled and isinstance(decoder, HostedDecoder):
            check_hosted_kernels_once(placement, decoder, torch.cuda.get_device_name(placement.device), role.readouts)
    return decoder

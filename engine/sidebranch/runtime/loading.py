"""Loads a reward's models onto their device, and registers them with the engine."""

import copy
import warnings
from collections.abc import Callable, Collection, Sequence, Set
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from sidebranch.checkpoints.adapters import Adapter
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.checkpoints.heads import Head
from sidebranch.checkpoints.tensors import LM_HEAD
from sidebranch.config.options import Options
from sidebranch.models.decoder import Decoder, DecoderArchitecture
from sidebranch.models.encoder import Encoder, EncoderArchitecture
from sidebranch.models.hosted.architecture import stated_limit
from sidebranch.models.hosted.decoder import HostedDecoder
from sidebranch.models.hosted.unshared import UnsharedDecoder
from sidebranch.models.layers.module import WeightLoader
from sidebranch.models.model import TreeDecoder
from sidebranch.models.sharding import Shard, shard_architecture, shard_decoder
from sidebranch.planning.request import Readout
from sidebranch.runtime.decoder_runner import DecoderRunner
from sidebranch.runtime.decoding import Decoding
from sidebranch.runtime.embedder_runner import LibraryTokenizer, SentenceTransformersRunner
from sidebranch.runtime.encoder_runner import EncoderRunner
from sidebranch.runtime.engine import Engine
from sidebranch.runtime.graphs import cuda_capture
from sidebranch.runtime.hosting import HostedLoader
from sidebranch.runtime.memory import Allowance
from sidebranch.runtime.model_runner import ModelRunner, Resources
from sidebranch.runtime.modes import exact_float32
from sidebranch.runtime.parallel.loading import (
    ShardedHostedLoader,
    cannot_split,
    check_can_split,
    check_devices,
    for_ranks,
)
from sidebranch.runtime.parallel.runner import ParallelRunner, find_group
from sidebranch.runtime.paths import (
    ChosenCheckpoint,
    DecoderCheckpoint,
    EncoderCheckpoint,
    LibraryCheckpoint,
    ModelPath,
)
from sidebranch.runtime.placement import Placement
from sidebranch.runtime.self_check import check_hosted_kernels_once, check_kernels_once
from sidebranch.runtime.sharing import Use, are_equal, identify_weights
from sidebranch.runtime.streams import Streams, open_streams
from sidebranch.runtime.transformers_runner import TransformersRunner
from sidebranch.runtime.unshared_runner import UnsharedRunner
from sidebranch.runtime.weight_checks import are_too_near, check_decoder_tensors, find_encoder_tensors, same_backbone

AnyModel = Decoder | HostedDecoder | UnsharedDecoder | Encoder


@dataclass(frozen=True)
class Role:
    """What a reward needs of a model."""

    model: ChosenCheckpoint
    readouts: Set[Readout]
    adapters: Sequence[Adapter] = ()
    head: Head | None = None  # A decoder's reward head. Encoders and library models find their own heads.


@dataclass(frozen=True)
class ModelHandle:
    """A model that is loaded on an engine."""

    number: int  # The value of `Request.model` that names it.
    checkpoint: Checkpoint
    path: ModelPath
    reason: str  # Why the model cannot run in a faster way; empty if it runs on our own layers.
    limit: int  # The longest sequence that it can read, in tokens.
    labels: tuple[str, ...]  # The names of the head's outputs after the score.
    width: int  # The size of a hidden state or an embedding; 0 for transformers' classifier, which gives neither.
    library_tokenizer: LibraryTokenizer | None = None

    @property
    def tokenizer(self) -> Any:
        """The checkpoint's tokenizer, or a `LibraryTokenizer` if sentence-transformers runs the model."""
        return self.library_tokenizer or self.checkpoint.tokenizer


@dataclass(frozen=True)
class _Loaded:
    model: AnyModel
    path: ModelPath = ModelPath.NATIVE
    reason: str = ""
    owner: ModelRunner | None = None  # The runner whose layers the model uses, if it did not load its own.


def load_models(
    roles: Sequence[Role], placement: Placement, options: Options, engine: Engine, decoding: Decoding | None = None
) -> list[ModelHandle]:
    """Loads each role's model, and returns a handle for each role. With `decoding`, the first model generates.

    Every native decoder is checked before any model loads. The models share the memory limit equally. Weights that
    the engine already has are not loaded again.
    """
    if [role.readouts for role in roles] == [{Readout.LOG_PROB}] * 2:
        placement = _place_dpo_pair(roles[0].model.checkpoint, roles[1].model.checkpoint, placement)
    for role in roles:
        if isinstance(role.model, DecoderCheckpoint) and isinstance(role.model.architecture, DecoderArchitecture):
            check_decoder_tensors(role.model.checkpoint, role.model.architecture, role.readouts, role.head)
    distinct = _merge_shared_backbone(roles)
    running = placement, options.streams, options.graphs, options.memory_limit is None
    uses = [
        Use(
            identify_weights(role.model, role.adapters, placement, options),
            frozenset(role.readouts),
            role.head,
            None if index else decoding,
            running,
        )
        for index, role in enumerate(distinct)
    ]
    memory = options.memory_limit and max(options.memory_limit // len(distinct), 1)
    found = {use: _share_runner(role, use, engine, memory) for role, use in zip(distinct, uses, strict=True)}
    if new := {use: role for role, use in zip(distinct, uses, strict=True) if found[use] is None}:
        if memory and len(new) < len(distinct):
            options = replace(options, memory_limit=memory * len(new))
        load = _load_on_ranks if options.tensor_parallel > 1 else _load_here
        added = load(list(new.values()), placement, options, engine, next(iter(new)).decoding)
        engine.loaded.update(zip(new, added, strict=True))
    handles = [found[use] or engine.loaded[use] for use in uses]
    return handles if len(handles) == len(roles) else handles * 2


def _share_runner(role: Role, use: Use, engine: Engine, memory: int | None) -> ModelHandle | None:
    """Returns a handle of a loaded model that can serve the role too, and adds the role's `memory` to its limit."""
    for other, handle in engine.loaded.items():
        if use.shares_runner(other):
            if memory:
                engine.runners[handle.number].add_memory(memory)
            # Each reward sets its own instruction prompt on a library's tokenizer.
            tokenizer = copy.copy(handle.library_tokenizer)
            return replace(handle, checkpoint=role.model.checkpoint, library_tokenizer=tokenizer)
    return None


def _share_weights(role: Role, placement: Placement, options: Options, engine: Engine) -> _Loaded | None:
    """Returns a decoder on the layers of one that is loaded, with the role's own head and read-outs."""
    weights = identify_weights(role.model, role.adapters, placement, options)
    for other, handle in engine.loaded.items():
        owner = engine.runners[handle.number]
        if not (isinstance(owner, DecoderRunner) and are_equal(weights, other.weights)):
            continue
        # A hosted model's head is checked against transformers' own when the model is loaded.
        if handle.path is ModelPath.HOSTED and not are_equal(role.head, other.head):
            continue
        if model := owner.model.with_readouts(role.readouts):
            if isinstance(model, HostedDecoder):
                _check_hosted_kernels(placement, model, role.readouts)
            else:
                assert isinstance(model, Decoder)
                model.set_head(role.head)
            return _Loaded(model, handle.path, handle.reason, owner)
    return None


def _load_here(
    roles: Sequence[Role],
    placement: Placement,
    options: Options,
    engine: Engine,
    decoding: Decoding | None,
) -> list[ModelHandle]:
    """Loads each model whole, in this process."""
    for role in roles:
        if isinstance(role.model, DecoderCheckpoint) and isinstance(role.model.architecture, DecoderArchitecture):
            _check_kernels(placement, role.model.architecture, role.readouts)
    models = [
        _share_weights(role, placement, options, engine) or _load_weights(role, placement, options) for role in roles
    ]
    # A library reads each batch back to the host, so it gains nothing from several streams.
    overlap = options.streams and not any(isinstance(model, LibraryCheckpoint) for model in models)
    handles: list[ModelHandle] = []
    for role, loaded, streams in zip(roles, models, open_streams(placement.device, len(models), overlap), strict=True):
        resources = _resources(placement, options, streams, len(roles))
        if isinstance(loaded, LibraryCheckpoint):
            handles.append(_add_library_model(loaded, replace(resources, new_capture=None), options, engine))
            continue
        assert not isinstance(role.model, LibraryCheckpoint)
        model, limit = loaded.model, role.model.architecture.max_length
        runner = _make_runner(model, resources, None if handles else decoding)
        if loaded.owner:
            runner.share_weights(loaded.owner)
        number = engine.add_model(runner)
        handles.append(
            ModelHandle(number, role.model.checkpoint, loaded.path, loaded.reason, limit, model.parts, model.hidden)
        )
    return handles


def _load_on_ranks(
    roles: Sequence[Role],
    placement: Placement,
    options: Options,
    engine: Engine,
    decoding: Decoding | None,
) -> list[ModelHandle]:
    """Splits each model over `tensor_parallel` child processes, which start once every model has been checked."""
    for role in roles:
        check_can_split(role.model, options.tensor_parallel, options.max_length, placement)
    check_devices(placement.device, options.tensor_parallel)
    group = find_group(engine.runners, placement.device, options.tensor_parallel)
    # The ranks have the device's streams. This process only waits for them.
    [streams] = open_streams(torch.device("cpu"), models=1, overlap=False)
    resources = _resources(placement, options, streams, len(roles))
    handles: list[ModelHandle] = []
    for role in roles:
        assert isinstance(role.model, DecoderCheckpoint)
        checkpoint = role.model.checkpoint
        architecture = role.model.architecture
        sent = replace(role, model=replace(role.model, checkpoint=for_ranks(checkpoint)))
        load_shard = partial(_load_shard, sent, Options(max_length=options.max_length))
        own_decoding = None if handles else decoding
        index, outline = group.add_model(checkpoint, load_shard, placement, own_decoding)
        number = engine.add_model(ParallelRunner(group, index, outline, resources, own_decoding))
        reason = "" if isinstance(architecture, DecoderArchitecture) else architecture.reason
        path = ModelPath.HOSTED if reason else ModelPath.NATIVE
        handles.append(
            ModelHandle(number, checkpoint, path, reason, architecture.max_length, outline.parts, outline.hidden)
        )
    return handles


def _load_shard(role: Role, options: Options, placement: Placement, shard: Shard) -> TreeDecoder:
    """Runs on a rank, and loads its shard of a decoder."""
    assert isinstance(role.model, DecoderCheckpoint)
    if isinstance(role.model.architecture, DecoderArchitecture):
        _check_kernels(placement, shard_architecture(role.model.architecture, shard), role.readouts)
    loaded = _load_weights(role, placement, options, shard)
    assert isinstance(loaded, _Loaded)
    assert isinstance(loaded.model, TreeDecoder)
    return loaded.model


def _resources(placement: Placement, options: Options, streams: Streams, models: int) -> Resources:
    new_capture = cuda_capture if options.graphs and placement.is_compiled else None
    return Resources(placement.device, placement.dtype, streams, Allowance(options.memory_limit, models), new_capture)


def _merge_shared_backbone(roles: Sequence[Role]) -> Sequence[Role]:
    """Merges the roles of a generator and a reward model that differ only in their heads, so the weights load once."""
    if [role.readouts for role in roles] != [{Readout.NEXT_TOKEN}, {Readout.HEAD}]:
        return roles
    generator, scorer = roles
    assert isinstance(generator.model, DecoderCheckpoint)
    if not same_backbone(scorer.model.checkpoint, generator.model.checkpoint, generator.model.architecture):
        return roles
    return [Role(generator.model, {Readout.NEXT_TOKEN, Readout.HEAD}, generator.adapters, scorer.head)]


def _load_weights(
    role: Role, placement: Placement, options: Options, shard: Shard | None = None
) -> _Loaded | LibraryCheckpoint:
    """Loads a role's model, or one shard of it. A checkpoint that another library runs is left for its runner."""
    chosen, checkpoint = role.model, role.model.checkpoint
    if isinstance(chosen, LibraryCheckpoint):
        return chosen
    if isinstance(chosen, EncoderCheckpoint):
        names, head = find_encoder_tensors(
            checkpoint, chosen.architecture, Readout.HEAD in role.readouts, options.label
        )
        _check_kernels(placement, chosen.architecture, role.readouts)
        weights = _native_loader(checkpoint, placement, stored_name=names.__getitem__)
        return _Loaded(Encoder(checkpoint.name, chosen.architecture, weights, head))
    if isinstance(chosen.architecture, DecoderArchitecture):
        weights = _native_loader(checkpoint, placement, role.adapters)
        architecture = chosen.architecture
        if shard:
            architecture, weights = shard_decoder(architecture, weights, shard)
        is_tied = LM_HEAD not in checkpoint.shapes
        return _Loaded(Decoder(checkpoint.name, architecture, weights, role.readouts, role.head, is_tied))
    weights = WeightLoader(checkpoint.tensor, placement.hosted_ops, placement.device, placement.dtype, role.adapters)
    limit = chosen.architecture.max_length
    longest = min(limit, options.max_length or limit)
    arguments = checkpoint, chosen.architecture, weights, role.readouts, role.head, longest
    loader = ShardedHostedLoader(*arguments, shard) if shard else HostedLoader(*arguments)
    with exact_float32, torch.cuda.device(placement.device) if placement.device.type == "cuda" else nullcontext():
        return _load_hosted(loader, chosen.fallback, placement)


def _load_hosted(loader: HostedLoader, fallback: ModelPath, placement: Placement) -> _Loaded | LibraryCheckpoint:
    """Loads a decoder on transformers' layers with prefix sharing, or takes the `fallback` path if that fails."""
    outcome = loader.try_tree()
    if isinstance(outcome, HostedDecoder):
        reason = loader.architecture.reason
        detail = "and our recurrent ones" if outcome.state_shapes else f"since {reason}"
        outcome.path = f"hosted, on the tree with transformers' layers, {detail}"
        _check_hosted_kernels(placement, outcome, loader.readouts)
        return _Loaded(outcome, ModelPath.HOSTED, reason)
    if isinstance(loader, ShardedHostedLoader):
        raise cannot_split(loader.checkpoint, f"transformers runs it whole, since {outcome}")
    if fallback is not ModelPath.UNSHARED:
        return LibraryCheckpoint(loader.checkpoint, fallback, reason=outcome)
    decoder = loader.load_unshared()
    decoder.path = _warn_of_slower_path(decoder.name, "transformers", reason=outcome)
    return _Loaded(decoder, ModelPath.UNSHARED, reason=outcome)


def _make_runner(model: AnyModel, resources: Resources, decoding: Decoding | None) -> ModelRunner:
    if isinstance(model, Encoder):
        return EncoderRunner(model, resources)
    if isinstance(model, UnsharedDecoder):
        return UnsharedRunner(model, resources, decoding)
    return DecoderRunner(model, resources, decoding)


def _add_library_model(model: LibraryCheckpoint, resources: Resources, options: Options, engine: Engine) -> ModelHandle:
    checkpoint = model.checkpoint
    runner: TransformersRunner | SentenceTransformersRunner
    if model.path is ModelPath.CLASSIFIER:
        runner = TransformersRunner(checkpoint, options.label, resources)
        runner.path = _warn_of_slower_path(checkpoint.name, "transformers", model.reason)
        limit = stated_limit(checkpoint.text_config) - runner.position_offset
        width = 0
        tokenizer = None
    else:
        runner = SentenceTransformersRunner(checkpoint, options.max_length, resources)
        runner.path = _warn_of_slower_path(checkpoint.name, "sentence-transformers", model.reason)
        limit = runner.tokenizer.max_length
        width = runner.width
        tokenizer = runner.tokenizer
    if resources.device.type == "cuda":
        torch.cuda.current_stream(resources.device).synchronize()  # The weights were loaded on this stream.
    number = engine.add_model(runner)
    return ModelHandle(number, checkpoint, model.path, model.reason, limit, runner.parts, width, tokenizer)


def _warn_of_slower_path(name: str, library: str, reason: str) -> str:
    """Warns that the model shares no prefixes, and returns a description of how it runs, for `Reward.paths`."""
    slower = "which is the slower path: it shares no prefixes, and uses none of our kernels"
    warnings.warn(f"{name}: runs on {library} itself, {slower}. That is because {reason}", stacklevel=1)
    return f"unshared, on {library}, since {reason}"


def _place_dpo_pair(policy: Checkpoint, reference: Checkpoint, placement: Placement) -> Placement:
    """Switches to float32 if the policy is so close to its reference that 16-bit rounding would hide the difference.

    float32 may not fit on a GPU, so a dtype that the user chose is kept there.
    """
    if placement.is_float8:
        raise policy.error(
            "float8 is too coarse for a DPO reward, which is a small difference between two models' "
            "log-probabilities. Choose another dtype"
        )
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


def _check_hosted_kernels(placement: Placement, model: HostedDecoder, readouts: Collection[Readout]) -> None:
    if placement.is_compiled:
        with exact_float32, torch.cuda.device(placement.device):
            check_hosted_kernels_once(placement, model, torch.cuda.get_device_name(placement.device), readouts)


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
        placement.is_float8,
        checkpoint.is_quantised,
    )

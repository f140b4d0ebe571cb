"""Refuses a model that cannot be split, and loads one rank's shard of a model that runs on transformers' layers."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from unittest.mock import patch

import torch
from safetensors import safe_open

from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.checkpoints.merged import MergedCheckpoint
from sidebranch.checkpoints.pretrained import language_model_class
from sidebranch.errors import InputError, ModelError
from sidebranch.models.decoder import DecoderArchitecture
from sidebranch.models.hosted.sharding import HostedSplit
from sidebranch.models.sharding import Shard, check_sizes, split_sizes
from sidebranch.runtime.hosting import HostedLoader
from sidebranch.runtime.paths import ChosenCheckpoint, EncoderCheckpoint, LibraryCheckpoint
from sidebranch.runtime.placement import Placement
from sidebranch_kernels.interface import FLOAT8_ALIGNMENT

_GROUPED_ROW_BYTES = 16  # torch's grouped matmul takes only matrices whose rows are a multiple of this size.


def check_devices(first_device: torch.device, ranks: int) -> None:
    if not torch.distributed.is_available():
        raise InputError("tensor_parallel needs torch.distributed, which this build of torch lacks")
    if first_device.type == "cuda" and (last := first_device.index + ranks - 1) >= torch.cuda.device_count():
        needed = f"which needs {first_device} to cuda:{last}"
        raise InputError(
            f"tensor_parallel is {ranks}, {needed}, but this process sees {torch.cuda.device_count()} GPU(s)"
        )


def check_can_split(model: ChosenCheckpoint, ranks: int, max_length: int | None, placement: Placement) -> None:
    """Raises if the model's config shows that it cannot be split over this many ranks."""
    checkpoint = model.checkpoint
    if isinstance(model, EncoderCheckpoint):
        raise cannot_split(checkpoint, "it is an encoder, and only decoders are split")
    if isinstance(model, LibraryCheckpoint):
        raise cannot_split(checkpoint, f"another library runs it whole, since {model.reason}")
    if isinstance(model.architecture, DecoderArchitecture):
        sizes = split_sizes(model.architecture)
        aligned = {"intermediate_size": model.architecture.intermediate} if placement.is_float8 else {}
        matmul, alignment = "float8", FLOAT8_ALIGNMENT
    else:
        limit = model.architecture.max_length
        if reason := model.architecture.obstacle(min(limit, max_length or limit)):
            raise cannot_split(checkpoint, f"transformers runs it whole, since {reason}")
        split = _find_split(checkpoint)
        sizes, aligned = split.sizes, split.expert_sizes
        matmul = f"the experts' grouped matmul in {placement.dtype_name}"
        alignment = _GROUPED_ROW_BYTES // placement.dtype.itemsize
    try:
        check_sizes(sizes, ranks)
    except ModelError as error:
        raise checkpoint.error(str(error)) from None
    for name, width in aligned.items():
        if width % (ranks * alignment):
            needed = f"{matmul} needs a multiple of {alignment} on each rank"
            raise cannot_split(checkpoint, f"{needed}, but its {name} ({width}) gives {width // ranks}")


def cannot_split(checkpoint: Checkpoint, reason: str) -> ModelError:
    return checkpoint.error(f"tensor_parallel cannot split this model: {reason}")


def for_ranks(checkpoint: Checkpoint) -> Checkpoint:
    """Returns a copy to pickle for the ranks, which names the same folders and has none of the cached contents."""
    _ = checkpoint.shapes  # Download the weights once, before the ranks look for them.
    bare = copy.copy(checkpoint)
    bare.folder = checkpoint.folder.absolute()
    for name in vars(checkpoint):
        if isinstance(getattr(type(checkpoint), name, None), cached_property):
            delattr(bare, name)
    if isinstance(checkpoint, MergedCheckpoint):
        vars(bare)["base"] = for_ranks(checkpoint.base)
    return bare


@dataclass(frozen=True)
class ShardedHostedLoader(HostedLoader):
    """Loads a rank's shard with transformers. Each tensor is sliced as it arrives, so no rank holds the whole model."""

    shard: Shard

    def load_model(self) -> Any:
        split = _find_split(self.checkpoint)
        adapters = self.shard.slice_adapters(self.weights.adapters, split.dim_of)
        sliced = replace(
            self,
            checkpoint=_slice_merged_adapter(self.checkpoint, split, self.shard),
            weights=replace(self.weights, adapters=adapters),
        )
        try:
            with split.slicing_weights(self.shard), _without_memory_maps():
                model = HostedLoader.load_model(sliced)
        except ModelError as error:
            # A layer whose code assumes its whole width fails on its first sequence.
            raise cannot_split(self.checkpoint, str(error).removeprefix(f"{self.checkpoint.name}: ")) from error
        split.sum_outputs(model, self.shard)
        if fault := split.find_fault(model, self.shard, self.longest):
            raise cannot_split(self.checkpoint, fault)
        return model


def _find_split(checkpoint: Checkpoint) -> HostedSplit:
    if checkpoint.is_quantised:
        raise cannot_split(checkpoint, "its weights are quantised in a format that only transformers reads")
    with checkpoint.reading("config.json"), torch.device("meta"):
        config = copy.deepcopy(checkpoint.config)
        # As when the weights are loaded, the config may not choose code to download and run.
        kernels = {"attn_implementation": "eager", "experts_implementation": None}
        model_class = language_model_class(checkpoint)
        split = HostedSplit(model_class.from_config(config, **kernels, trust_remote_code=checkpoint.trust_remote_code))
    if not split.blocks:
        kind = checkpoint.text_config.model_type
        raise cannot_split(checkpoint, f"transformers has no column- and row-parallel plan for the layers of {kind!r}")
    return split


def _slice_merged_adapter(checkpoint: Checkpoint, split: HostedSplit, shard: Shard) -> Checkpoint:
    """If the checkpoint is an adapter, returns a copy whose LoRA and saved tensors fit the shard."""
    if not isinstance(checkpoint, MergedCheckpoint):
        return checkpoint
    sliced = copy.copy(checkpoint)
    sliced.saved = {name: split.take(name, tensor, shard) for name, tensor in checkpoint.saved.items()}
    sliced.factors = {
        name: shard.slice_lora(down, up, split.dim_of(name.removesuffix(".weight")))
        for name, (down, up) in checkpoint.factors.items()
    }
    return sliced


@contextmanager
def _without_memory_maps() -> Iterator[None]:
    """Makes transformers read each tensor into memory of its own, which is freed once the tensor is sliced.

    transformers has no option for this. Its memory maps would keep every page that it read resident until the end.
    """

    def open_for_reading(*arguments: Any, **options: Any) -> Any:
        return safe_open(*arguments, **options | {"backend": "pread"})

    with patch("transformers.modeling_utils.safe_open", open_for_reading):
        yield

"""Decides what a model may share with one that its engine has already loaded: a whole runner, or only the weights."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

from sidebranch.checkpoints.adapters import Adapter
from sidebranch.checkpoints.heads import Head
from sidebranch.config.fingerprint import weights_stamp
from sidebranch.config.options import Options
from sidebranch.models.decoder import DecoderArchitecture
from sidebranch.planning.request import Readout
from sidebranch.runtime.decoding import Decoding
from sidebranch.runtime.paths import ChosenCheckpoint, DecoderCheckpoint, EncoderCheckpoint
from sidebranch.runtime.placement import Placement


@dataclass(frozen=True, eq=False)
class Use:
    """Everything that decides the values of a loaded model, and how its runner works."""

    weights: tuple[object, ...]  # from `identify_weights`
    readouts: Set[Readout]
    head: Head | None
    decoding: Decoding | None
    running: tuple[object, ...]  # the settings of the runner's streams, graphs and memory

    def shares_runner(self, other: "Use") -> bool:
        """Returns whether one runner, and so one prefix cache, can serve both.

        A runner has one sampler. And since its scheduler always scores before it generates, a reward that only scores
        would starve one that generates.
        """
        return are_equal(self, other)


def identify_weights(
    model: ChosenCheckpoint, adapters: Sequence[Adapter], placement: Placement, options: Options
) -> tuple[object, ...]:
    """Returns a value that `are_equal` to another only if the two models' layers compute the same function."""
    checkpoint = model.checkpoint
    sources = [source.resolve() for source in checkpoint.sources]  # A hub model's folder names its commit.
    files = sources, weights_stamp(sources), checkpoint.trust_remote_code
    path: tuple[object, ...]
    if isinstance(model, DecoderCheckpoint) and isinstance(model.architecture, DecoderArchitecture):
        path = (model.architecture,)
    elif isinstance(model, EncoderCheckpoint):  # An encoder finds its own head, by the label.
        path = model.architecture, options.label
    else:  # The length limit and the label reach another library's model when it is loaded.
        path = model.fallback if isinstance(model, DecoderCheckpoint) else model.path, options.max_length, options.label
    factors = [(adapter.factors, adapter.invocation) for adapter in adapters]
    return (
        files,
        type(model),
        path,
        placement.device,
        placement.dtype_name,
        placement.backend,
        options.tensor_parallel,
        factors,
    )


def are_equal(first: Any, second: Any) -> bool:
    """Compares as `==` does, but tensors by their values, at any depth of dataclasses and containers."""
    if type(first) is not type(second):
        return False
    if isinstance(first, Tensor):
        return first.dtype == second.dtype and torch.equal(first, second)
    if is_dataclass(first) and not isinstance(first, type):
        names = [field.name for field in fields(first) if field.compare]
        return all(are_equal(getattr(first, name), getattr(second, name)) for name in names)
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(are_equal(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(are_equal, first, second))
    return bool(first == second)

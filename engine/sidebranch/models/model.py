"""The interfaces that the runtime uses: any model, and a decoder that shares prefixes, whether native or hosted."""

from abc import ABC, abstractmethod
from collections.abc import Sequence, Set
from dataclasses import dataclass

import torch
from torch import Tensor

from sidebranch.checkpoints.heads import Head
from sidebranch.errors import NotFiniteError
from sidebranch_kernels import DecodeLayout, HeadShape, KernelSet, LayerKV, RowAdapters, StateLayout, TreeLayout


class Model:
    """A model whose weights are on their device."""

    path = "native, on our own layers"  # This says how it runs, and why.

    def __init__(
        self, name: str, embedding: Tensor, ops: KernelSet, head: Head | None, dtype: torch.dtype | None = None
    ) -> None:
        self.name, self.ops = name, ops
        self.device, self.weight_dtype = embedding.device, embedding.dtype
        self.dtype = dtype or embedding.dtype  # of its activations
        self.vocabulary, self.hidden = embedding.shape
        self.head = head.to(self.device) if head else None
        self.parts = head.parts if head else ()  # The head gives the score, and then one value for each of these.


def not_finite(name: str, dtype: torch.dtype) -> NotFiniteError:
    """Returns the error for a row on which a model gave NaN or infinity."""
    if dtype == torch.float16:
        return NotFiniteError(f"{name}: float16 overflowed; use --dtype bfloat16 or float32")
    return NotFiniteError(f"{name}: gave a value that is not finite; its weights may hold NaN or infinity")


@dataclass(frozen=True)
class StateShape:
    """One slot of a pool of recurrent states."""

    size: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class States:
    layout: StateLayout
    pools: Sequence[Tensor]  # There is one for each of the model's `state_shapes`, as [slots, *size].


@dataclass(frozen=True)
class TrunkInputs:
    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    write_slots: Tensor  # [rows]
    layout: TreeLayout | DecodeLayout
    adapters: RowAdapters | None = None
    states: States | None = None


class TreeDecoder(Model, ABC):
    kv_shapes: Sequence[HeadShape]  # There is one for each layer that has KV of its own.
    kv_dtype: torch.dtype
    head_shapes: Set[HeadShape]
    state_shapes: Sequence[StateShape] = ()  # Only a model with recurrent layers has any.
    row_width: int  # One token's activations hold at most about this many values at once.
    lm_head: Tensor | None  # It has one if it reads log-probabilities.
    reads_back = False  # A step waits for a value from the device, so no CUDA graph can hold it.

    @property
    def tile_rows(self) -> int:
        return min(self.ops.tile_rows(shape, self.dtype) for shape in self.head_shapes)

    @property
    def segment_size(self) -> tuple[int, int]:
        return min(self.ops.segment_size(shape, self.dtype) for shape in self.head_shapes)

    @abstractmethod
    def trunk(self, inputs: TrunkInputs, kv: Sequence[LayerKV]) -> tuple[Tensor, Tensor]:
        """Writes every layer's KV, and returns what `finish_rows` takes: two tensors with a row for each token."""

    @abstractmethod
    def finish_rows(
        self,
        q: Tensor,
        residual: Tensor,
        rows: Tensor,
        layout: TreeLayout,
        adapters: RowAdapters | None,
        kv: Sequence[LayerKV],
    ) -> tuple[Tensor, Tensor]:
        """Finishes the last layer for `rows` alone. Returns its output and the residual, each [rows, hidden].

        `q` and `residual` are `trunk`'s results. A hosted model has finished that layer already, and only selects rows.
        """

    @abstractmethod
    def final_hidden(self, update: Tensor, residual: Tensor) -> Tensor:
        """Applies the final norm, which adds `update` to `residual` in place. Returns [rows, hidden]."""

    @abstractmethod
    def log_probs(self, hidden: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
        """Returns the log-probability that hidden[rows[i]] gives to targets[i], in float32."""

    @abstractmethod
    def decode(self, inputs: TrunkInputs, kv: Sequence[LayerKV]) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the logits, [rows, vocabulary], and the update and residual that `read_head` takes."""

    @abstractmethod
    def read_head(self, update: Tensor, residual: Tensor, rows: Tensor) -> Tensor:
        """Returns the reward head's values in float32: [len(rows)], or [len(rows), outputs] for a head with parts."""

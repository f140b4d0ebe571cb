"""The interfaces that the runtime uses: `Model` for any model, and `TreeDecoder` for one that shares prefixes."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from sidebranch.checkpoints.heads import Head
from sidebranch.errors import NotFiniteError
from sidebranch.planning.request import Readout
from sidebranch_kernels import DecodeLayout, HeadShape, KernelSet, LayerKV, RowAdapters, StateLayout, TreeLayout


class Model:
    """A model whose weights are on their device."""

    path = "native, on our own layers"  # How the model runs and why, as `Reward.paths` shows it.
    is_float8 = False  # Whether the layers multiply in FP8.

    def __init__(
        self, name: str, embedding: Tensor, ops: KernelSet, head: Head | None, dtype: torch.dtype | None = None
    ) -> None:
        self.name = name
        self.ops = ops
        self.device = embedding.device
        self.weight_dtype = embedding.dtype
        self.dtype = dtype or embedding.dtype  # The dtype of the activations.
        self.vocabulary, self.hidden = embedding.shape
        self.set_head(head)

    def set_head(self, head: Head | None) -> None:
        self.head = head.to(self.device) if head else None
        self.parts = head.parts if head else ()  # The names of the head's outputs after the score.


def not_finite(name: str, dtype: torch.dtype) -> NotFiniteError:
    """Returns the error for an input on which a model gave NaN or infinity."""
    if dtype == torch.float16:
        return NotFiniteError(f"{name}: float16 overflowed; use --dtype bfloat16 or float32")
    return NotFiniteError(f"{name}: gave a value that is not finite; its weights may hold NaN or infinity")


@dataclass(frozen=True)
class StateShape:
    """The shape and dtype of one recurrent state, which fills one slot of a pool."""

    size: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class States:
    layout: StateLayout
    pools: Sequence[Tensor]  # One [slots, *size] tensor for each of the model's `state_shapes`.


@dataclass(frozen=True)
class TrunkInputs:
    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    write_slots: Tensor  # [rows]
    layout: TreeLayout | DecodeLayout
    adapters: RowAdapters | None = None
    states: States | None = None


class TreeDecoder(Model, ABC):
    kv_shapes: Sequence[HeadShape]  # One for each layer that does not share another layer's KV.
    kv_dtype: torch.dtype
    head_shapes: Set[HeadShape]
    state_shapes: Sequence[StateShape] = ()  # Empty unless the model has recurrent layers.
    row_width: int  # An estimate of the peak number of activation values per token.
    lm_head: Tensor | None  # [vocabulary, hidden]; None unless log-probabilities are read.
    logit_cap: float | None
    reads_back = False  # Whether the forward pass syncs with the host, which rules out CUDA graphs.
    _packed_lm_head: Any  # The LM head as a decode step multiplies it; None unless the model generates.

    def with_readouts(self, readouts: Set[Readout]) -> Self | None:
        """Returns a decoder on the same tensors, or None if `readouts` need an LM head that this one did not load."""
        variant = copy.copy(self)
        if Readout.NEXT_TOKEN in readouts and self._packed_lm_head is None:
            if self.lm_head is None:
                return None
            variant._packed_lm_head = self.ops.pack_weight(self.lm_head)
        return None if self.lm_head is None and any(readout.uses_logits for readout in readouts) else variant

    @property
    def tile_rows(self) -> int:
        return min(self.ops.tile_rows(shape, self.dtype) for shape in self.head_shapes)

    @property
    def segment_size(self) -> tuple[int, int]:
        return min(self.ops.segment_size(shape, self.dtype) for shape in self.head_shapes)

    @abstractmethod
    def trunk(self, inputs: TrunkInputs, kv: Sequence[LayerKV]) -> tuple[Tensor, Tensor]:
        """Runs the layers far enough to write all their KV. Returns the two per-token tensors for `finish_rows`."""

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

        `q` and `residual` come from `trunk`. A model on transformers' layers has finished the last layer already, and
        only selects the rows.
        """

    @abstractmethod
    def final_hidden(self, update: Tensor, residual: Tensor) -> Tensor:
        """Applies the final norm, which adds `update` to `residual` in place.

        Returns [rows, hidden], in float32 from our own layers, and in the model's dtype from transformers' layers.
        """

    @abstractmethod
    def lm_head_input(self, hidden: Tensor) -> Tensor:
        """Converts the final hidden states to the rows that `lm_head` multiplies."""

    def log_probs(self, hidden: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
        """Returns the log-probability that hidden[rows[i]] gives to targets[i], in float32."""
        assert self.lm_head is not None
        return self.ops.token_log_prob(self.lm_head_input(hidden), self.lm_head, rows, targets, self.logit_cap)

    def top_log_probs(
        self, hidden: Tensor, rows: Tensor, targets: Tensor, k: int, temperature: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns `log_probs` at a temperature, and the values and ids of each row's top k, each [len(hidden), k]."""
        assert self.lm_head is not None
        features = self.lm_head_input(hidden)
        return self.ops.top_log_probs(features, self.lm_head, rows, targets, k, self.logit_cap, temperature)

    @abstractmethod
    def decode(self, inputs: TrunkInputs, kv: Sequence[LayerKV]) -> tuple[Tensor, Tensor, Tensor]:
        """Runs a decode step. Returns the logits, [rows, vocabulary], and the last layer's output and residual."""

    @abstractmethod
    def read_head(self, update: Tensor, residual: Tensor, rows: Tensor) -> Tensor:
        """Returns the reward head's values in float32: [len(rows)], or [len(rows), outputs] if it has several."""

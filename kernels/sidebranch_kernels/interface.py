"""The operations that a kernel backend implements, and their layouts. Tensors are contiguous, and indices are int32."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

DECODE_PARTS = 16  # the most segments that decode attention may split one row's keys into
DELTA_CHUNK = 32  # the most rows in a chunk of the delta rule
DELTA_LEVELS = 4  # the levels of a token tree whose branches the delta rule runs in parallel, with one launch each
# Sampling picks a block of this many tokens first. Changing the size changes which tokens a seed draws.
SAMPLING_BLOCK = 256
MAX_TOP_K = 256  # the most tokens that `top_log_probs` returns for a row
UNLIMITED = 1 << 24  # more rows or positions than any step has
FLOAT8 = torch.float8_e4m3fn
FLOAT8_MAX = 448.0
FLOAT8_LEAST_PEAK = 1e-20  # A row's largest magnitude is raised to this, so that a row of zeros has a scale above 0.
FLOAT8_ALIGNMENT = 16  # Both sizes of a weight must be multiples of this for torch's FP8 matmul.


@dataclass(frozen=True)
class HeadShape:
    heads: int
    kv_heads: int
    head_dim: int

    @property
    def group(self) -> int:
        """The number of query heads that share one KV head."""
        return self.heads // self.kv_heads

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim


@dataclass(frozen=True)
class LayerKV:
    """One layer's view of the KV pool.

    Slots below `scratch_slots` hold temporary KV, and all layers reuse the same memory for them. Every higher slot is
    stored separately for each layer, at pool row `slot + layer_offset`.
    """

    keys: Tensor  # [pool rows, kv_heads, head_dim]
    values: Tensor  # [pool rows, kv_heads, head_dim]
    scratch_slots: int
    layer_offset: int

    def rows(self, slots: Tensor) -> Tensor:
        """Returns the rows of the pool that hold `slots` for this layer."""
        return torch.where(slots >= self.scratch_slots, slots + self.layer_offset, slots)


@dataclass(frozen=True)
class TreeLayout:
    """The keys that each query attends to. The layout is planned once for a step, and used by every layer.

    A run (row, length, position, path) says that queries [row, row + length) are positions
    [position, position + length) of a sequence whose position p has its KV in slot paths[path + p].

    A tile (first, stop, shared) is the runs [first, stop), whose queries all see the same first `shared` keys.
    """

    runs: Tensor  # [at least the tiles' last stop, 4], in row order
    tiles: Tensor  # [at least tile_count, 3]; none has more rows than the backend's tile_rows
    tile_count: Tensor  # [1], on the device so that one CUDA graph serves any tree
    paths: Tensor  # [entries]
    derived: dict[Any, Any] = field(default_factory=dict)  # a backend's cache of values that all layers reuse

    def walk(self) -> Iterator[tuple[int, int, int, int, int]]:
        """Yields each run, and the number of keys that it shares with the previous run. Synchronises the device."""
        paths = self.paths.cpu()
        previous = 0
        previous_length = 0
        count = max(self.tiles[: int(self.tile_count), 1].tolist(), default=0)
        for row, length, position, path in self.runs[:count].tolist():
            overlap = min(position + length, previous_length)
            is_shared = paths[path : path + overlap] == paths[previous : previous + overlap]
            # Two paths share no slot after they diverge, so the count of equal slots is the common prefix's length.
            yield row, length, position, path, int(is_shared.sum())
            previous, previous_length = path, position + length


@dataclass(frozen=True)
class DecodeLayout:
    """The keys that each row attends to, where every row is the newest token of its own sequence.

    A segment (row, rows, start, stop, path, part) says that rows [row, row + rows) share positions [start, stop),
    and that position p has its KV in cache slot paths[path + p]. A row's segments each write a different partial
    result, numbered `part`, and those are then merged.
    """

    segments: Tensor  # [at least segment_count, 6]; none has more rows than the backend's segment_size
    segment_count: Tensor  # [1]
    positions: Tensor  # [rows]
    paths: Tensor  # [entries]
    derived: dict[Any, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class PackedLayout:
    """The layout of whole sequences that are packed end to end from row 0, with no padding.

    A tile (row, rows, position, length) says that queries [row, row + rows) are positions [position, position + rows)
    of a sequence of `length` tokens.
    """

    tiles: Tensor  # [at least tile_count, 4]; none has more rows than the backend's packed_tile_rows
    tile_count: Tensor  # [1]
    derived: dict[Any, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Chunks:
    """The chunks of tokens that the gated delta rule processes in a prefill, and their order.

    A chunk (row, length, source, target) processes rows [row, row + length). It starts from the recurrent state in slot
    `source`, or from the previous chunk's final state if `source` is -1. It saves its final state to slot `target`,
    unless that is -1.

    A chain (first, stop, level) is the chunks [first, stop), which run in order. It may need a state that a chain of a
    lower level saves, but none from its own level, so the chains of one level run in parallel.
    """

    table: Tensor  # [at least count, 4]; none is longer than DELTA_CHUNK
    count: Tensor  # [1]
    chains: Tensor  # [at least chain_count, 3], in order of level, which is below DELTA_LEVELS
    chain_count: Tensor  # [1]


@dataclass(frozen=True)
class StateLayout:
    """The state that each row of a recurrent layer continues from, and where the state after it is saved."""

    # [rows]: the row of the previous token, or `-1 - slot` to continue from a state that an earlier step saved.
    previous: Tensor
    targets: Tensor  # [rows]: the slot that receives the state after this row, or -1 to save nothing
    chunks: Chunks | None = None  # None in a decode step, where every row continues from a saved state.


@dataclass(frozen=True)
class Lora:
    """Every adapter's LoRA factors for one linear layer, zero-padded to a common rank, with the scales folded in."""

    down: Tensor  # [adapters, rank, inputs]
    up: Tensor  # [adapters, outputs, rank]
    derived: dict[Any, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class RowAdapters:
    """The adapter that each row of a step uses."""

    ids: Tensor  # [rows]; 0 means no adapter, and any other id selects the adapter at index id - 1
    derived: dict[Any, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Float8:
    """A matrix in FP8, with a scale for each row: a token of the activations, or an output channel of a weight.

    A row that held NaN or infinity has a scale that is not finite, so a matmul passes the fault on.
    """

    values: Tensor  # [rows, width]
    scales: Tensor  # [rows, 1], float32

    def __len__(self) -> int:
        return len(self.scales)

    def dequantised(self) -> Tensor:
        """Returns the matrix in float32. A weight must not have been packed."""
        return self.values.float() * self.scales


@dataclass(frozen=True)
class SamplingRule:
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    repetition_penalty: float = 1.0


class KernelSet(Protocol):
    """The operations of a backend. Each one's formula and shapes are at the top of its file in `triton_ops`."""

    def pack_weight(self, weight: Tensor, dtype: torch.dtype | None = None, gated: bool = False) -> Tensor:
        """Converts a weight, [outputs, inputs], to the backend's layout for `linear` and `linear_gelu`.

        With `gated`, the layout is for `linear_gated` instead. If the backend's activations are wider than `dtype`,
        matmuls with this weight may round their inputs to `dtype`.
        """

    def linear_gated(self, x: Tensor, weight: Tensor, gelu: bool = False) -> Tensor:
        """Returns `gated_activation(linear(x, weight))`."""

    def linear_into(self, residual: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        """Adds `linear(x, weight, bias)` in place to `residual`, which must not overlap `x`, and returns None.

        A backend may instead leave `residual` alone and return the matmul's output, for the next fused add-and-norm to
        add.
        """

    def head_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Applies one layer of a reward head, whose weight is not packed. Everything is in float32."""

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor: ...

    def add_rms_norm(
        self, x: Tensor | None, residual: Tensor, weight: Tensor, eps: float, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Adds any `x` to `residual` in place, and returns the norm of the sum in `dtype`, by default `residual`'s."""

    def quantise(self, x: Tensor) -> Float8:
        """Scales each row of `x` so that its largest magnitude is FP8's largest, and rounds it to FP8."""

    def add_rms_norm_float8(self, x: Tensor | None, residual: Tensor, weight: Tensor, eps: float) -> Float8:
        """Computes `add_rms_norm` in float32, and quantises the norm."""

    def gated_activation_float8(self, gate_up: Tensor, gelu: bool = False) -> Float8:
        """Computes `gated_activation` in float32, and quantises the result."""

    def pack_float8(self, weight: Float8) -> Float8:
        """Converts a weight, [outputs, inputs], to the backend's layout for `linear_float8`."""

    def linear_float8(
        self, x: Float8, weight: Float8, bias: Tensor | None = None, dtype: torch.dtype = torch.bfloat16
    ) -> Tensor:
        """Returns x · weightᵀ + bias in `dtype`, as [rows, outputs]. On a GPU, `dtype` and `bias` must be bfloat16."""

    def rope_kv_write(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, norms: Tensor | None, eps: float, kv: LayerKV, slots: Tensor
    ) -> Tensor: ...

    def tile_rows(self, shape: HeadShape, dtype: torch.dtype) -> int:
        """Returns the most queries that a tile of a `TreeLayout` may have."""

    def tree_attention(
        self,
        q: Tensor,
        kv: LayerKV,
        layout: TreeLayout,
        window: int | None = None,
        soft_cap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Computes causal attention in which each query sees itself and its ancestors in the token tree.

        `sinks`, [heads] in float32, adds one extra logit to each head's softmax, with a value vector of zeros.
        """

    def segment_size(self, shape: HeadShape, dtype: torch.dtype) -> tuple[int, int]:
        """Returns the most rows that a segment of a `DecodeLayout` may have, and its preferred number of keys."""

    def decode_attention(
        self,
        q: Tensor,
        kv: LayerKV,
        layout: DecodeLayout,
        window: int | None = None,
        soft_cap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor: ...

    def tree_convolution(
        self, x: Tensor, weight: Tensor, pool: Tensor, layout: StateLayout, silu: bool = False
    ) -> Tensor: ...

    def gated_delta_rule(
        self, qkv: Tensor, log_decay: Tensor, beta: Tensor, pool: Tensor, layout: StateLayout
    ) -> Tensor: ...

    def group_by_expert(self, x: Tensor, choices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
        """Copies each row of `x` once for each of its chosen experts, in order of expert.

        Returns the copies, the place of each choice's copy, and the place where each expert's copies end. A choice of
        `experts` or more names an expert on another device, and has the place -1.
        """

    def combine_experts(self, y: Tensor, places: Tensor, weights: Tensor) -> Tensor: ...

    def add_lora(self, y: Tensor, x: Tensor, lora: Lora, adapters: RowAdapters) -> None: ...

    def sample(
        self, logits: Tensor, rule: SamplingRule, keys: Tensor, seen: Tensor | None, batch_indices: Tensor
    ) -> Tensor:
        """Draws a token from each row of logits, or gives -1 for a row that is not finite.

        Row r's draw depends on the random key keys[r], and penalises the tokens marked in seen[batch_indices[r]].
        """

    def gated_activation(self, gate_up: Tensor, gelu: bool = False) -> Tensor: ...

    def reward_head(
        self, x: Tensor, residual: Tensor, rows: Tensor, norm: Tensor, eps: float, head: Tensor
    ) -> Tensor: ...

    def mlp_head(
        self,
        x: Tensor,
        residual: Tensor,
        rows: Tensor,
        norm: Tensor,
        eps: float,
        dense: Tensor,
        bias: Tensor,
        out: Tensor,
        relu: bool = False,
    ) -> Tensor: ...

    def token_log_prob(
        self, hidden: Tensor, lm_head: Tensor, rows: Tensor, targets: Tensor, soft_cap: float | None = None
    ) -> Tensor: ...

    def top_log_probs(
        self,
        hidden: Tensor,
        lm_head: Tensor,
        rows: Tensor,
        targets: Tensor,
        k: int,
        soft_cap: float | None = None,
        temperature: float = 1.0,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Reads log softmax(cap(hidden · lm_headᵀ) / temperature), in float32.

        Returns its values at [rows, targets], and each row's k highest values and their int32 token ids, [reads, k].
        The best comes first, and of equal logits the lower id. k is at most MAX_TOP_K and the vocabulary's size.
        A row that is not finite gives NaN values, with ids inside the vocabulary.
        """

    def linear_gelu(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor: ...

    def add_layer_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """Returns the norm of `x + residual` twice: in float32 as the next residual, and in `x`'s dtype."""

    def packed_tile_rows(self, shape: HeadShape, dtype: torch.dtype) -> int:
        """Returns the most queries that a tile of a `PackedLayout` may have."""

    def packed_attention(
        self, qkv: Tensor, shape: HeadShape, layout: PackedLayout, bias: Tensor | None = None, reach: int | None = None
    ) -> Tensor:
        """Computes bidirectional attention within each sequence. With `reach`, a query sees that many keys each way.

        `bias`, [heads, 2 * n + 1] in float32, is indexed by a key's position minus its query's, clamped to ±n.
        """

    def pool_embedding(self, hidden: Tensor, spans: Tensor) -> Tensor:
        """Pools rows [start, stop) of each span into a unit vector. The result is [spans, width], in float32."""

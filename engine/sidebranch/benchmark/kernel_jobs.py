"""Launches of the tunable kernels on random values, at the sizes of real steps."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sidebranch.planning.decode_step import cut_into_segments, find_spans
from sidebranch.planning.step import cut_into_tiles
from sidebranch.runtime.long_runs import upload_layout
from sidebranch.runtime.staging import counted, upload
from sidebranch_kernels import DECODE_PARTS, DecodeLayout, HeadShape, KernelSet, LayerKV, PackedLayout, TreeLayout
from sidebranch_kernels.cases import Sizes
from sidebranch_kernels.long_runs import shortest_long_run

# Binds a job's inputs to a set of kernels, in a dtype, and returns the launch. The layout is planned anew at each
# binding, since it depends on the tiling. The values stay the same, so a float32 reference sees the same inputs.
KernelJob = Callable[[KernelSet, torch.dtype], Callable[[], Tensor]]


def sibling_layout(
    prefix: int, count: int, length: int, tile_rows: int, device: torch.device, long_from: int | None = None
) -> TreeLayout:
    """Lays out `count` runs of `length` tokens after one cached prefix. Row r has slot r, and the prefix comes last."""
    own_slots = np.arange(count * length, dtype=np.int32).reshape(count, length)
    prefix_slots = np.tile(own_slots.size + np.arange(prefix, dtype=np.int32), (count, 1))
    runs = np.array([[index * length, length, prefix, index * (prefix + length)] for index in range(count)], np.int32)
    return upload_layout(runs, np.hstack([prefix_slots, own_slots]).ravel(), tile_rows, long_from, device)


def decode_layout(
    responses: int, branches: int, keys: int, segment_size: tuple[int, int], device: torch.device
) -> DecodeLayout:
    """Lays out a decode step in which each row reads `keys` keys each of a prompt, its response and its branch."""
    rows = responses * branches
    blocks = [(0, 1 + row // branches, 1 + responses + row) for row in range(rows)]
    spans = find_spans(
        [np.concatenate([block * keys + np.arange(keys, dtype=np.int32) for block in row]) for row in blocks]
    )
    positions = np.full(rows, 3 * keys - 1, np.int32)
    segments = cut_into_segments(spans.up_to(positions), *segment_size, DECODE_PARTS)
    return DecodeLayout(*upload((*counted(segments), positions, spans.paths), device))


def packed_layout(count: int, length: int, tile_rows: int, device: torch.device) -> PackedLayout:
    """Lays out an encoder's step of `count` sequences of `length` tokens."""
    runs = np.array([[index * length, length, 0, length] for index in range(count)], np.int32)
    return PackedLayout(*upload(counted(cut_into_tiles(runs, tile_rows)), device))


@dataclass(frozen=True)
class KernelJobs:
    """Makes jobs for one kind of layer of a model."""

    sizes: Sizes
    head_shapes: Collection[HeadShape]  # of all the model's layers, since a step's tiles must suit every layer
    device: torch.device
    dtype: torch.dtype

    def tree_attention(self, prefix: int, count: int, length: int) -> KernelJob:
        attend = self._attention(rows=count * length, slots=count * length + prefix)

        def bind(ops: KernelSet, dtype: torch.dtype) -> Callable[[], Tensor]:
            tile_rows = min(ops.tile_rows(shape, dtype) for shape in self.head_shapes)
            long_from = shortest_long_run(self.sizes.attention, dtype)
            return attend(
                ops.tree_attention, dtype, sibling_layout(prefix, count, length, tile_rows, self.device, long_from)
            )

        return bind

    def decode_attention(self, responses: int, branches: int, keys: int) -> KernelJob:
        attend = self._attention(rows=responses * branches, slots=keys * (1 + responses + responses * branches))

        def bind(ops: KernelSet, dtype: torch.dtype) -> Callable[[], Tensor]:
            segment_size = min(ops.segment_size(shape, dtype) for shape in self.head_shapes)
            return attend(
                ops.decode_attention, dtype, decode_layout(responses, branches, keys, segment_size, self.device)
            )

        return bind

    def packed_attention(self, count: int, length: int) -> KernelJob:
        shape = self.sizes.attention
        qkv = self._random(count * length, shape.qkv_width)

        def bind(ops: KernelSet, dtype: torch.dtype) -> Callable[[], Tensor]:
            layout = packed_layout(count, length, ops.packed_tile_rows(shape, dtype), self.device)
            return partial(ops.packed_attention, qkv.to(dtype), shape, layout, None, self.sizes.window)

        return bind

    def token_log_prob(self, rows: int, vocabulary: int) -> KernelJob:
        width = self.sizes.hidden
        hidden = self._random(rows, width)
        lm_head = self._random(min(vocabulary, self.sizes.vocabulary), width) * (3 * width**-0.5)
        order = torch.arange(rows, dtype=torch.int32, device=self.device)
        targets = order * 7919 % len(lm_head)

        def bind(ops: KernelSet, dtype: torch.dtype) -> Callable[[], Tensor]:
            inputs = hidden.to(dtype), lm_head.to(dtype), order, targets, self.sizes.soft_cap
            return lambda: ops.token_log_prob(*inputs)[:, None]

        return bind

    def _attention(self, rows: int, slots: int) -> Callable[..., Callable[[], Tensor]]:
        """Draws queries and KV, and returns a function that binds them to an attention kernel, a dtype and a layout."""
        sizes = self.sizes
        shape = sizes.attention
        q = 2 * self._random(rows, shape.heads, shape.head_dim)
        keys, values = (self._random(slots, shape.kv_heads, shape.head_dim) for _ in range(2))
        sinks = self._random(shape.heads).float() if sizes.sinks else None

        def bind(kernel: Callable[..., Tensor], dtype: torch.dtype, layout: object) -> Callable[[], Tensor]:
            kv = LayerKV(keys.to(dtype), values.to(dtype), scratch_slots=0, layer_offset=0)
            return partial(kernel, q.to(dtype), kv, layout, sizes.window, sizes.soft_cap, sinks)

        return bind

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

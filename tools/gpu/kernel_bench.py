"""Inputs of real sizes for each kernel, with the operations or bytes that it must get through."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from gpu.shapes import config_of
from sidebranch.benchmark.ceilings import best_seconds
from sidebranch.benchmark.race import seconds
from sidebranch.models.architecture import Architecture, describe
from sidebranch.planning.decode_step import cut_into_segments, find_spans
from sidebranch_kernels import (
    DECODE_PARTS,
    DecodeLayout,
    HeadShape,
    KernelSet,
    LayerKV,
    Lora,
    PackedLayout,
    RowAdapters,
    SamplingRule,
    TreeLayout,
    triton_ops,
)


class KernelBench:
    """Off a GPU, Triton's kernels run in the interpreter, and so at tiny sizes."""

    def __init__(self, device: torch.device, ops: KernelSet = triton_ops) -> None:
        self.device, self.ops, self.on_gpu = device, ops, device.type == "cuda"
        self.is_real = self.on_gpu or ops is not triton_ops
        self.dtype = torch.bfloat16 if self.on_gpu else torch.float32 if self.is_real else torch.float16
        self.rows, self.lengths = (
            (8192, [256, 1024, 4096]) if self.on_gpu else (1024, [256]) if self.is_real else (8, [4])
        )
        shapes = ("Llama-3.1-8B", "Qwen3-0.6B") if self.on_gpu else ("Qwen3-0.6B" if self.is_real else "ragged",)
        self.models = {shape: describe(config_of(shape)) for shape in shapes}

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def indices(self, count: int) -> Tensor:
        return torch.arange(count, device=self.device, dtype=torch.int32)

    def seconds(self, work: Callable[[], object]) -> float:
        if self.on_gpu:  # clears the L2 cache before each run
            return float(triton.testing.do_bench(work, return_mode="median")) / 1000
        return best_seconds(work, self.device) if self.is_real else seconds(work)

    def kv(self, shape: HeadShape) -> LayerKV:
        keys, values = (self.random(self.rows, shape.kv_heads, shape.head_dim) for _ in range(2))
        return LayerKV(keys, values, self.rows, 0)

    def as_indices(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def unshared(self, shape: HeadShape, length: int) -> TreeLayout:
        size = self.ops.tile_rows(shape, self.dtype)
        tiles = [
            [first + position, min(size, length - position), position, first]
            for position in reversed(range(0, length, size))
            for first in range(0, self.rows, length)
        ]
        return TreeLayout(self.as_indices(tiles), self.as_indices([len(tiles)]), self.indices(self.rows))

    def attention_against_sdpa(self, shape: HeadShape, length: int) -> float:
        """On sequences that share nothing, in percent."""
        q, kv, layout = (
            self.random(self.rows, shape.heads, shape.head_dim),
            self.kv(shape),
            self.unshared(shape, length),
        )
        queries, keys, values = (x.unflatten(0, (-1, length)).transpose(1, 2) for x in (q, kv.keys, kv.values))
        sdpa = partial(F.scaled_dot_product_attention, queries, keys, values, is_causal=True, enable_gqa=True)
        ours = partial(self.ops.tree_attention, q, kv, layout)
        torch.testing.assert_close(ours(), sdpa().transpose(1, 2).flatten(0, 1), atol=0.03, rtol=0.03)
        return 100 * self.seconds(sdpa) / self.seconds(ours)

    def matrix_bound(self, model: Architecture) -> Iterator[tuple[str, float, Callable[[], object]]]:
        """Each kernel with the operations that it must do."""
        rows, shape, length = self.rows, model.attention, self.lengths[0]
        per_pair = 4 * shape.heads * shape.head_dim
        q, layout = self.random(rows, shape.heads, shape.head_dim), self.unshared(shape, length)
        attend = partial(self.ops.tree_attention, q, self.kv(shape), layout)
        yield "tree_attention", per_pair * rows * (length + 1) / 2, attend

        square = HeadShape(shape.heads, shape.heads, shape.head_dim)
        size = self.ops.packed_tile_rows(square, self.dtype)
        tiles = [
            [first + at, min(size, length - at), at, length]
            for first in range(0, rows, length)
            for at in range(0, length, size)
        ]
        packing = PackedLayout(self.as_indices(tiles), self.as_indices([len(tiles)]))
        attend = partial(self.ops.packed_attention, self.random(rows, square.qkv_width), square, packing)
        yield "packed_attention", per_pair * rows * length, attend

        hidden, lm_head = self.random(rows // 2, model.hidden), self.random(model.vocabulary, model.hidden) / 32
        order = self.indices(len(hidden))
        yield (
            "token_log_prob",
            2 * len(hidden) * lm_head.numel(),
            partial(self.ops.token_log_prob, hidden, lm_head, order, order),
        )

    def log_prob_rate(self, model: Architecture) -> float:
        *_, (_, operations, work) = self.matrix_bound(model)
        return operations / self.seconds(work)

    def memory_bound(self, model: Architecture) -> Iterator[tuple[str, int, Callable[[], object]]]:
        """Each kernel with the bytes that it must move."""
        rows, shape, ops = self.rows, model.attention, self.ops
        x, residual, norm = self.random(rows, model.hidden), self.random(rows, model.hidden), self.random(model.hidden)
        yield "add_rms_norm", 4 * x.nbytes, partial(ops.add_rms_norm, x, residual, norm, model.eps)
        head = self.random(1, model.hidden).float()
        yield (
            "reward_head",
            2 * x.nbytes,
            partial(ops.reward_head, x, residual, self.indices(rows), norm, model.eps, head),
        )
        yield "add_layer_norm", 3 * x.nbytes, partial(ops.add_layer_norm, x, residual, norm, norm, model.eps)
        starts, none = self.indices(rows)[::8], self.indices(rows)[::8] * 0 - 1
        reads = torch.stack([starts, starts + 8, none, none + 1], 1)
        yield "pool_cosine", x.nbytes, partial(ops.pool_cosine, x, reads, head, head[0])
        gate_up = self.random(rows, 2 * model.intermediate)
        yield "gated_activation", gate_up.nbytes * 3 // 2, partial(ops.gated_activation, gate_up)
        qkv, norms = self.random(rows, shape.qkv_width), self.random(2, shape.head_dim) if model.qk_norm else None
        cos, sin = (self.random(rows, shape.head_dim // 2).float() for _ in range(2))
        rope = partial(ops.rope_kv_write, qkv, cos, sin, norms, model.eps, self.kv(shape), self.indices(rows))
        yield "rope_kv_write", 2 * qkv.nbytes + 2 * cos.nbytes, rope

    def decode_step(self, model: Architecture) -> Iterator[tuple[str, int, Callable[[], object]]]:
        """The same for a step of 16 responses with 5 branches each. At so few rows, latency bounds most of them."""
        responses, branches, keys = (16, 5, 128) if self.is_real else (1, 2, 2)
        rows, shape, ops = responses * branches, model.attention, self.ops
        as_indices = self.as_indices
        starts = [(0, 1 + row // branches, 1 + responses + row) for row in range(rows)]
        slots = [np.concatenate([own * keys + np.arange(keys, dtype=np.int32) for own in row]) for row in starts]
        spans, positions = find_spans(slots), np.full(rows, 3 * keys - 1, np.int32)
        segments = cut_into_segments(spans.up_to(positions), *ops.segment_size(shape, self.dtype), DECODE_PARTS)
        layout = DecodeLayout(
            as_indices(segments), as_indices([len(segments)]), as_indices(positions), as_indices(spans.paths)
        )
        pool = self.random(2, 1 + int(slots[-1][-1]), shape.kv_heads, shape.head_dim)
        kv = LayerKV(pool[0], pool[1], 0, 0)
        q = self.random(rows, shape.heads, shape.head_dim)
        yield "decode_attention", 2 * kv.keys.nbytes, partial(ops.decode_attention, q, kv, layout)

        x, y, order = self.random(rows, model.hidden), self.random(rows, 2 * model.intermediate), self.indices(rows)
        lora = Lora(self.random(branches, 32, model.hidden) / 64, self.random(branches, y.shape[1], 32) / 64)
        add = partial(ops.add_lora, y, x, lora, RowAdapters(order % branches + 1))
        yield "add_lora", lora.down.nbytes + lora.up.nbytes + x.nbytes + 2 * y.nbytes, add
        logits = self.random(rows, model.vocabulary)
        yield "sample", logits.nbytes, partial(ops.sample, logits, SamplingRule(1.0), order, None, order)
        dense, vector = self.random(model.hidden, model.hidden).float(), self.random(model.hidden)
        head = (dense, vector.float(), vector.float()[None])
        yield "mlp_head", dense.nbytes, partial(ops.mlp_head, x, x, order, vector, model.eps, *head)

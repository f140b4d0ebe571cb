"""Workloads that only the tests, the benchmarks and the GPU check run: two more jobs, and each kernel's inputs."""

import json
import random
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from sidebranch.benchmark.kernel_jobs import decode_layout, packed_layout, sibling_layout
from sidebranch.benchmark.timing import kernel_seconds, seconds
from sidebranch.benchmark.tolerances import Agreement, within_baseline_error
from sidebranch.benchmark.workloads import RandomText, Workload
from sidebranch.models.decoder import DecoderArchitecture
from sidebranch.runtime.placement import Placement
from sidebranch_kernels import (
    HeadShape,
    KernelSet,
    LayerKV,
    Lora,
    RowAdapters,
    SamplingRule,
    TreeLayout,
    torch_ops,
)

KernelWorkload = tuple[str, float, Callable[[], object]]  # the kernel's name, its operations or bytes, and its launch


def forking(prompt_tokens: int, count: int, length: int, within: int) -> Workload:
    """Returns a job in which each response copies fewer than `within` opening tokens from an earlier one."""
    source = RandomText()
    prompt = source.text(prompt_tokens)
    responses = [source.words(length)]
    while len(responses) < count:
        fork = source.random.randrange(within)
        responses.append(source.random.choice(responses)[:fork] + source.words(length - fork))
    description = f"1 x ({prompt_tokens} + {count} x {length}) words, forking within {within}"
    return Workload(description, [prompt] * count, ["".join(words) for words in responses])


def rm_bench_sample(path: Path, records: int) -> Workload:
    """Returns a seeded sample of `records` from an RM-Bench file, or from each *_filtered.json in a folder."""
    files = sorted(path.glob("*_filtered.json")) or [path]
    sample = [record for file in files for record in random.Random(0).sample(json.loads(file.read_bytes()), records)]
    pairs = [(record["prompt"], response) for record in sample for response in record["chosen"] + record["rejected"]]
    prompts, responses = map(list, zip(*pairs, strict=True))
    return Workload(f"{len(sample)} records of RM-Bench", prompts, responses)


def hard_logits(vocabulary: int) -> Tensor:
    """Returns rows that are hard for a running top k, [8, vocabulary]. float16 holds their whole numbers exactly."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.arange(vocabulary)
    noise = torch.randint(-1000, 1000, (vocabulary,), generator=generator)
    rows = {
        "random": noise,
        "all equal": 0 * ids,
        "rising": ids * 2000 // vocabulary - 1000,
        "falling": 1000 - ids * 2000 // vocabulary,
        "three values": noise % 3,
        "negative": noise - 1000,
        "the best in one tile": torch.where(ids // 256 == vocabulary // 512, noise + 1000, -1),
        "the best at the end": torch.where(ids >= vocabulary - 60, noise + 1000, noise // 2),
    }
    return torch.stack(list(rows.values())).double()


class KernelWorkloads:
    """Launches of one kernel set. A rehearsal has tiny sizes, for Triton's interpreter."""

    def __init__(self, device: torch.device, ops: KernelSet, rehearse: bool = False) -> None:
        self.device = device
        self.ops = ops
        self.rehearse = rehearse
        if rehearse:
            self.dtype = torch.float16
            self.rows = 8
            self.lengths = [4]
        elif device.type == "cuda":
            self.dtype = torch.bfloat16
            self.rows = 8192
            self.lengths = [256, 1024, 4096]
        else:
            self.dtype = torch.float32
            self.rows = 1024
            self.lengths = [256]

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def indices(self, count: int) -> Tensor:
        return torch.arange(count, device=self.device, dtype=torch.int32)

    def seconds(self, work: Callable[[], object]) -> float:
        return seconds(work) if self.rehearse else kernel_seconds(work, self.device)

    def kv(self, shape: HeadShape) -> LayerKV:
        keys, values = (self.random(self.rows, shape.kv_heads, shape.head_dim) for _ in range(2))
        return LayerKV(keys, values, self.rows, 0)

    def unshared(self, shape: HeadShape, length: int) -> TreeLayout:
        """Lays the rows out as sequences of `length` tokens that share nothing."""
        return sibling_layout(0, self.rows // length, length, self.ops.tile_rows(shape, self.dtype), self.device)

    def attention_against_sdpa(self, shape: HeadShape, length: int) -> tuple[float, Agreement]:
        """Returns our speed as a percentage of SDPA's on unshared sequences, and whether the results agree."""
        q = self.random(self.rows, shape.heads, shape.head_dim)
        kv = self.kv(shape)
        ours = partial(self.ops.tree_attention, q, kv, self.unshared(shape, length))
        # SDPA takes [sequences, heads, length, head_dim].
        inputs = [x.unflatten(0, (-1, length)).transpose(1, 2) for x in (q, kv.keys, kv.values)]
        sdpa = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
        outputs = ours().unflatten(0, (-1, length)).transpose(1, 2), sdpa(*(x.float() for x in inputs)), sdpa(*inputs)
        found, exact, theirs = (output.float().cpu().numpy() for output in outputs)
        agreement = within_baseline_error(found, exact, theirs)
        return 100 * self.seconds(partial(sdpa, *inputs)) / self.seconds(ours), agreement

    def matmul_bound(self, architecture: DecoderArchitecture) -> Iterator[KernelWorkload]:
        """Yields each compute-bound kernel, with the operations that it must do."""
        rows = self.rows
        shape = architecture.attention
        length = self.lengths[0]
        per_pair = 4 * shape.heads * shape.head_dim
        q = self.random(rows, shape.heads, shape.head_dim)
        layout = self.unshared(shape, length)
        attend = partial(self.ops.tree_attention, q, self.kv(shape), layout)
        yield "tree_attention", per_pair * rows * (length + 1) / 2, attend

        square = HeadShape(shape.heads, shape.heads, shape.head_dim)
        packing = packed_layout(rows // length, length, self.ops.packed_tile_rows(square, self.dtype), self.device)
        attend = partial(self.ops.packed_attention, self.random(rows, square.qkv_width), square, packing)
        yield "packed_attention", per_pair * rows * length, attend

        hidden = self.random(rows // 2, architecture.hidden)
        lm_head = self.random(architecture.vocabulary, architecture.hidden) / 32
        order = self.indices(len(hidden))
        operations = 2 * len(hidden) * lm_head.numel()
        yield "token_log_prob", operations, partial(self.ops.token_log_prob, hidden, lm_head, order, order)
        yield "top_log_probs", operations, partial(self.ops.top_log_probs, hidden, lm_head, order, order, 100)

    def log_prob_rates(self, architecture: DecoderArchitecture) -> dict[str, float]:
        """Returns the operations a second of each kernel on the LM head."""
        workloads = self.matmul_bound(architecture)
        return {name: operations / self.seconds(work) for name, operations, work in workloads if "log_prob" in name}

    def memory_bound(self, architecture: DecoderArchitecture) -> Iterator[KernelWorkload]:
        """Yields each memory-bound kernel, with the bytes that it must move."""
        rows = self.rows
        shape = architecture.attention
        ops = self.ops
        hidden = architecture.hidden
        eps = architecture.final_norm.eps
        x = self.random(rows, hidden)
        residual = self.random(rows, hidden).float()
        norm = self.random(hidden)
        both = x.nbytes + residual.nbytes
        yield "add_rms_norm", 2 * both, partial(ops.add_rms_norm, x, residual, norm, eps, self.dtype)
        head = self.random(1, hidden).float()
        yield (
            "reward_head",
            both,
            partial(ops.reward_head, x, residual, self.indices(rows), norm, eps, head),
        )
        written = residual.nbytes if self.dtype == torch.float32 else both
        yield "add_layer_norm", both + written, partial(ops.add_layer_norm, x, residual, norm, norm, eps)
        starts = self.indices(rows)[::8]
        pooled_bytes = 4 * len(starts) * hidden
        yield (
            "pool_embedding",
            x.nbytes + pooled_bytes,
            partial(ops.pool_embedding, x, torch.stack([starts, starts + 8], 1)),
        )
        gate_up = self.random(rows, 2 * architecture.intermediate)
        yield "gated_activation", gate_up.nbytes * 3 // 2, partial(ops.gated_activation, gate_up)
        qkv = self.random(rows, shape.qkv_width)
        norms = self.random(2, shape.head_dim) if architecture.layers[0].attention.qk_norm else None
        cos, sin = (self.random(rows, shape.head_dim // 2).float() for _ in range(2))
        rope = partial(ops.rope_kv_write, qkv, cos, sin, norms, eps, self.kv(shape), self.indices(rows))
        yield "rope_kv_write", 2 * qkv.nbytes + 2 * cos.nbytes, rope

    def decode_step(self, architecture: DecoderArchitecture) -> Iterator[KernelWorkload]:
        """Yields the kernels of a decode step of 16 responses x 5 branches, with the bytes that they move."""
        responses, branches, keys = (1, 2, 2) if self.rehearse else (16, 5, 128)
        rows = responses * branches
        shape = architecture.attention
        ops = self.ops
        hidden = architecture.hidden
        eps = architecture.final_norm.eps
        layout = decode_layout(responses, branches, keys, ops.segment_size(shape, self.dtype), self.device)
        pool = self.random(2, keys * (1 + responses + rows), shape.kv_heads, shape.head_dim)
        kv = LayerKV(pool[0], pool[1], 0, 0)
        q = self.random(rows, shape.heads, shape.head_dim)
        yield "decode_attention", 2 * kv.keys.nbytes, partial(ops.decode_attention, q, kv, layout)

        x = self.random(rows, hidden)
        y = self.random(rows, 2 * architecture.intermediate)
        order = self.indices(rows)
        lora = Lora(self.random(branches, 32, hidden) / 64, self.random(branches, y.shape[1], 32) / 64)
        add = partial(ops.add_lora, y, x, lora, RowAdapters(order % branches + 1))
        yield "add_lora", lora.down.nbytes + lora.up.nbytes + x.nbytes + 2 * y.nbytes, add
        logits = self.random(rows, architecture.vocabulary)
        yield "sample", logits.nbytes, partial(ops.sample, logits, SamplingRule(1.0), order, None, order)
        dense = self.random(hidden, hidden).float()
        vector = self.random(hidden)
        head = (dense, vector.float(), vector.float()[None])
        yield "mlp_head", dense.nbytes, partial(ops.mlp_head, x, x, order, vector, eps, *head)


def tuned_and_reference(placement: Placement) -> tuple[KernelWorkloads, KernelWorkloads]:
    """Returns the workloads of this machine's own kernels, and those of the PyTorch reference kernels."""
    assert placement.ops is not torch_ops, "this machine runs only the reference kernels, so there is none to compare"
    return KernelWorkloads(placement.device, placement.ops), KernelWorkloads(placement.device, torch_ops)

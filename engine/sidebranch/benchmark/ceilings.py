"""Measures this machine's peak matmul rate and memory bandwidth, and counts a reward's FLOPs and bytes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from sidebranch.api.reward import Reward
from sidebranch.benchmark.timing import best_seconds
from sidebranch.models.decoder import Decoder
from sidebranch.models.encoder import Encoder
from sidebranch.runtime.decoder_runner import DecoderRunner
from sidebranch.runtime.encoder_runner import EncoderRunner
from sidebranch.runtime.placement import Placement
from sidebranch_kernels import torch_ops


@dataclass(frozen=True)
class Work:
    """A count of FLOPs and bytes. The device's peak rates use the same fields, as counts per second."""

    operations: float = 0  # floating-point, in matmuls and attention
    bytes: float = 0


def measure_ceilings(placement: Placement, rehearse: bool = False) -> Work:
    """Returns the best rates of a large matmul in this dtype and of a large copy. A rehearsal uses tiny ones."""
    device = placement.device
    operations, matmuls = large_matmuls(placement, 8 if rehearse else None)
    source = torch.ones(8 if rehearse else 1 << (28 if device.type == "cuda" else 26), device=device)
    best = partial(best_seconds, device=device, budget=0 if rehearse else 0.4)
    copy_seconds = best(partial(torch.empty_like(source).copy_, source))
    return Work(operations / min(map(best, matmuls)), 2 * source.nbytes / copy_seconds)


def large_matmuls(placement: Placement, size: int | None = None) -> tuple[int, list[Callable[[], object]]]:
    """Returns the operations of one square matmul, and each implementation that we have of it."""
    size = size or (8192 if placement.device.type == "cuda" else 2048)
    # Most checkpoints hold bfloat16 values, which AMX multiplies faster even under float32.
    stored = torch.bfloat16 if placement.widens else placement.dtype
    square = torch.randn(size, size, device=placement.device).to(stored).to(placement.dtype)
    inputs = {torch_ops: square, placement.ops: square.float() if placement.widens else square}
    packed = [partial(ops.linear, x, ops.pack_weight(square, placement.dtype)) for ops, x in inputs.items()]
    return 2 * size**3, [partial(F.linear, square, square), *packed]


def work_done(reward: Reward) -> Work:
    """Returns the work so far, without adapters and padding. The bytes are those of the weights, read once a step."""
    each = [_work_of(runner) for runner in reward.engine.runners if isinstance(runner, DecoderRunner | EncoderRunner)]
    return Work(sum(work.operations for work in each), sum(work.bytes for work in each))


def _work_of(runner: DecoderRunner | EncoderRunner) -> Work:
    if not isinstance(runner.model, Decoder | Encoder):  # Only a native model describes its layers' sizes.
        return Work()
    architecture = runner.model.architecture
    counts = runner.counts
    layers = len(architecture.layers)
    hidden = architecture.hidden
    tokens = counts.computed_tokens
    # `pairs` counts query-key pairs. The last layer's attention and MLP run only for the rows that are read.
    if isinstance(runner, DecoderRunner):
        mlp_matmuls = 3
        pairs = (layers - 1) * (counts.earlier_keys + tokens)
    else:  # An encoder attends both ways, in every layer.
        mlp_matmuls = 2
        pairs = layers * (2 * counts.earlier_keys + tokens)
    width = architecture.attention.heads * architecture.attention.head_dim
    # Parameter counts: a layer's QKV projection, the rest of that layer, and the LM head.
    qkv = hidden * architecture.attention.qkv_width
    rest = hidden * (width + mlp_matmuls * architecture.intermediate)
    lm_head = hidden * architecture.vocabulary
    multiplications = tokens * (layers * (qkv + rest) - rest) + counts.read_rows * rest + counts.logit_rows * lm_head
    weights = counts.steps * (layers * (qkv + rest) + (lm_head if counts.logit_rows else 0))
    return Work(2 * multiplications + 4 * width * pairs, weights * runner.model.weight_dtype.itemsize)

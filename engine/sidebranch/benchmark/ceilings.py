"""What this machine can do at best, and how much of it a reward's steps have asked for."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from sidebranch.models.decoder import Decoder
from sidebranch.rewards.base import Reward
from sidebranch.runtime.engine import Engine
from sidebranch.runtime.placement import Placement
from sidebranch.runtime.runner import Runner
from sidebranch_kernels import torch_ops

_SECONDS = 0.4  # for each way


@dataclass(frozen=True)
class Work:
    operations: float = 0  # floating-point, in matrix products and attention
    bytes: float = 0


def measure_ceilings(placement: Placement) -> Work:
    """Rates per second, at the best of several runs: a large matrix product in this dtype, and a large copy."""
    device, (operations, products) = placement.device, large_products(placement)
    source = torch.ones(1 << (28 if device.type == "cuda" else 26), device=device)
    product = min(best_seconds(own, device) for own in products)
    copy = best_seconds(partial(torch.empty_like(source).copy_, source), device)
    return Work(operations / product, 2 * source.nbytes / copy)


def large_products(placement: Placement) -> tuple[int, list[Callable[[], object]]]:
    """The operations of one square product, and each way that we have to compute it."""
    size = 8192 if placement.device.type == "cuda" else 2048
    square = torch.randn(size, size, device=placement.device).to(placement.dtype)
    packed = [partial(ops.linear, square, ops.pack_weight(square)) for ops in {placement.ops, torch_ops}]
    return 2 * size**3, [partial(F.linear, square, square), *packed]


def best_seconds(work: Callable[[], object], device: torch.device) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < _SECONDS:
        started = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times)


def work_done(reward: Reward) -> Work:
    """So far. The bytes are the weights, once in each step. Adapters, and rows that only pad, count for nothing."""
    each = [_work_of(engine) for runner in reward._runners if isinstance(runner, Runner) for engine in runner.engines]
    return Work(sum(own.operations for own in each), sum(own.bytes for own in each))


def _work_of(engine: Engine) -> Work:
    network, counts = engine.model, engine.counts
    model = network.architecture if isinstance(network, Decoder) else network.layout
    width, tokens, is_decoder = (
        model.attention.heads * model.attention.head_dim,
        counts.computed_tokens,
        network.shares_prefixes,
    )
    qkv, rest = model.hidden * model.attention.qkv_width, model.hidden * (width + (2 + is_decoder) * model.intermediate)
    # The last layer is finished only for the rows that are read. An encoder attends both ways, in every layer.
    finished = tokens if not isinstance(network, Decoder) and network.pools_mean else counts.read_rows
    pairs = (
        (model.layers - 1) * (counts.earlier_keys + tokens)
        if is_decoder
        else model.layers * (2 * counts.earlier_keys + tokens)
    )
    logits = model.hidden * model.vocabulary
    products = tokens * (model.layers * (qkv + rest) - rest) + finished * rest + counts.logit_rows * logits
    weights = counts.steps * (model.layers * (qkv + rest) + logits * bool(counts.logit_rows))
    return Work(2 * products + 4 * width * pairs, weights * network.dtype.itemsize)

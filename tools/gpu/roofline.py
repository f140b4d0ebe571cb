"""The card's two ceilings, and each kernel against the one that bounds it."""

from collections.abc import Iterator
from functools import partial
from unittest.mock import patch

import torch
import torch.nn.functional as F
import triton

from gpu.kernel_bench import KernelBench
from gpu.row import Row
from sidebranch_kernels.triton_ops import attention, log_prob
from sidebranch_kernels.triton_ops.target import Tiling

_ATTENTION_TILINGS = [
    (128, 64, 8, 3),
    (128, 64, 8, 5),
    (128, 128, 8, 3),
    (128, 128, 8, 5),
    (64, 64, 4, 3),
    (64, 64, 4, 5),
]
_LOG_PROB_TILINGS = [(128, 256, 8, 3), (128, 256, 8, 4), (256, 128, 8, 3), (128, 128, 8, 4), (128, 128, 4, 3)]


def measure_kernels(device: torch.device) -> Iterator[Row]:
    bench = KernelBench(device)
    source, square = bench.random(8 * bench.rows, bench.rows), bench.random(bench.rows, bench.rows)
    bandwidth = 2 * source.nbytes / bench.seconds(partial(torch.empty_like(source).copy_, source))
    rate = 2 * bench.rows**3 / bench.seconds(partial(F.linear, square, square))
    yield Row.figure("copy ceiling", bandwidth / 1e12, "TB/s")
    yield Row.figure("product ceiling", rate / 1e12, "TFLOP/s")
    for shape, model in bench.models.items():
        for name, moved, work in bench.memory_bound(model):
            yield Row.figure(f"{name}, {shape}", 100 * moved / bench.seconds(work) / bandwidth, "% of copy", 80)
        for name, moved, work in bench.decode_step(model):
            yield Row.figure(f"{name}, {shape}", 100 * moved / bench.seconds(work) / bandwidth, "% of copy")
        for length in bench.lengths:
            share = bench.attention_against_sdpa(model.attention, length)
            yield Row.figure(f"tree_attention, {shape}, {length} tokens", share, "% of SDPA", 75)
        yield Row.figure(f"token_log_prob, {shape}", 100 * bench.log_prob_rate(model) / rate, "% of product")


def try_tilings(device: torch.device) -> Iterator[Row]:
    """Candidates for the `_tiling` functions of the two matrix kernels."""
    bench = KernelBench(device)
    for shape, model in bench.models.items():
        attend = partial(bench.attention_against_sdpa, model.attention)
        for module, tilings, measure, unit in (
            *((attention, _ATTENTION_TILINGS, partial(attend, n), f"% of SDPA at {n} tokens") for n in bench.lengths),
            (log_prob, _LOG_PROB_TILINGS, partial(bench.log_prob_rate, model), "FLOP/s"),
        ):
            for tiling in tilings:
                name = f"{module.__name__.rpartition('.')[2]} {tiling}, {shape}"
                with patch.object(module, "_tiling", return_value=Tiling(*tiling)):
                    try:
                        yield Row.figure(name, measure(), unit)
                    except triton.OutOfResources:
                        yield Row(f"{name} does not fit", None)

"""Measures each kernel against the GPU's ceilings, and tunes the tilings of the two compute-bound kernels."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from statistics import geometric_mean
from unittest.mock import patch

import torch
import triton

from gpu.models import config_of, scratch
from gpu.results import Row
from sidebranch.benchmark.ceilings import measure_ceilings
from sidebranch.benchmark.tolerances import Agreement
from sidebranch.models.decoder import DecoderArchitecture
from sidebranch.models.families import describe_decoder
from sidebranch.runtime.placement import Placement
from sidebranch_kernels import triton_ops
from sidebranch_kernels.cases import TOLERANCE, Sizes, error_against_reference
from sidebranch_kernels.triton_ops import attention, log_prob, target
from sidebranch_kernels.triton_ops.target import Tiling
from testing.workloads import KernelWorkloads

# Each tiling is (rows, columns, warps, stages). A kernel's first is its default on an H100.
_TILINGS = {
    attention: [(64, 64, 4, 3), (128, 64, 8, 5), (64, 32, 4, 5), (128, 64, 8, 3), (128, 128, 8, 3), (64, 64, 4, 5)],
    log_prob: [(128, 256, 8, 3), (128, 256, 8, 4), (256, 128, 8, 3), (128, 128, 8, 4), (128, 128, 4, 3)],
}


def open_kernels(device: torch.device) -> tuple[KernelWorkloads, dict[str, DecoderArchitecture]]:
    rehearse = device.type != "cuda"
    shapes = ["ragged"] if rehearse else ["Llama-3.1-8B", "Qwen3-0.6B"]
    return KernelWorkloads(device, triton_ops, rehearse), {
        shape: describe_decoder(config_of(shape)) for shape in shapes
    }


def measure_kernels(device: torch.device) -> Iterator[Row]:
    kernels, architectures = open_kernels(device)
    ceilings = measure_ceilings(Placement(device, kernels.dtype, "triton"), kernels.rehearse)
    yield Row.figure("copy ceiling", ceilings.bytes / 1e12, "TB/s")
    yield Row.figure("matmul ceiling", ceilings.operations / 1e12, "TFLOP/s")
    for shape, architecture in architectures.items():
        for workloads, least in ((kernels.memory_bound(architecture), 80), (kernels.decode_step(architecture), None)):
            for name, moved, launch in workloads:
                share = 100 * moved / kernels.seconds(launch) / ceilings.bytes
                yield Row.figure(f"{name}, {shape}", share, "% of copy", least)
        for length in kernels.lengths:
            yield from attention_rows(f"tree_attention, {shape}", kernels, architecture, length, least=75)
        share = 100 * kernels.log_prob_rate(architecture) / ceilings.operations
        yield Row.figure(f"token_log_prob, {shape}", share, "% of matmul")


def attention_rows(
    name: str, kernels: KernelWorkloads, architecture: DecoderArchitecture, length: int, least: int | None = None
) -> Iterator[Row]:
    share, agreement = kernels.attention_against_sdpa(architecture.attention, length)
    yield Row.check(f"{name}, {length} tokens, against float32 SDPA", agreement)
    yield Row.figure(f"{name}, {length} tokens", share, "% of SDPA", least)


def tune(device: torch.device) -> Iterator[Row]:
    """Measures each tiling, and writes the fastest correct one to the table that the kernels read."""
    kernels, architectures = open_kernels(device)
    file = scratch() / target.TILINGS.name if kernels.rehearse else target.TILINGS
    table = dict(target.read_tilings(target.TILINGS))
    for model in architectures.values():
        keys = {attention: attention.tuning_key(model.attention), log_prob: log_prob.tuning_key(model.hidden)}
        for module, key in keys.items():
            speeds = {}
            for tiling in (Tiling(*sizes) for sizes in _TILINGS[module][: 2 if kernels.rehearse else None]):
                try:
                    with patch.object(module, "_tiling", return_value=tiling):
                        rows = list(_try(f"{key}, {tiling}", module is attention, kernels, model))
                except triton.OutOfResources:
                    yield Row(f"{key}, {tiling} does not fit", None)
                    continue
                yield from rows
                if all(row.verdict != "FAIL" for row in rows):
                    speeds[tiling] = geometric_mean(row.value for row in rows if row.value and not row.is_check)
            if speeds:
                table[f"sm_{target.chip()}, {key}"] = best = max(speeds, key=speeds.__getitem__)
                file.write_text(json.dumps({name: asdict(each) for name, each in table.items()}, indent=1) + "\n")
                yield Row(f"{key}: wrote {best} to {file.name}", None)


def _try(name: str, is_attention: bool, kernels: KernelWorkloads, model: DecoderArchitecture) -> Iterator[Row]:
    if is_attention:
        for length in kernels.lengths:
            yield from attention_rows(name, kernels, model, length)
        return
    sizes = Sizes(model.attention, model.hidden, 0, vocabulary=1000)
    error = error_against_reference("token_log_prob", kernels.ops, sizes, kernels.device, kernels.dtype)
    yield Row.check(name, Agreement(error, TOLERANCE[kernels.dtype]))
    yield Row.figure(name, kernels.log_prob_rate(model) / 1e12, "TFLOP/s")

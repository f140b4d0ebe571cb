"""Measures the GPU's two ceilings, and each kernel against the one that bounds it."""

from collections.abc import Iterator

import torch

from gpu.row import Row
from gpu.shapes import config_of
from sidebranch.benchmark.ceilings import measure_ceilings
from sidebranch.benchmark.kernel_workloads import KernelWorkloads
from sidebranch.models.decoder import DecoderArchitecture
from sidebranch.models.families import describe_decoder
from sidebranch.runtime.placement import Placement
from sidebranch_kernels import triton_ops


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
        for workloads, target in ((kernels.memory_bound(architecture), 80), (kernels.decode_step(architecture), None)):
            for name, moved, launch in workloads:
                share = 100 * moved / kernels.seconds(launch) / ceilings.bytes
                yield Row.figure(f"{name}, {shape}", share, "% of copy", target)
        for length in kernels.lengths:
            yield from attention_rows(f"tree_attention, {shape}", kernels, architecture, length, target=75)
        share = 100 * kernels.log_prob_rate(architecture) / ceilings.operations
        yield Row.figure(f"token_log_prob, {shape}", share, "% of matmul")


def attention_rows(
    name: str, kernels: KernelWorkloads, architecture: DecoderArchitecture, length: int, target: int | None = None
) -> Iterator[Row]:
    share, agreement = kernels.attention_against_sdpa(architecture.attention, length)
    yield Row.check(f"{name}, {length} tokens, against float32 SDPA", agreement)
    yield Row.figure(f"{name}, {length} tokens", share, "% of SDPA", target)

"""Measures each kernel against the GPU's ceilings."""

from collections.abc import Iterator

import torch

from gpu.models import config_of
from gpu.results import Row
from sidebranch.benchmark.ceilings import measure_ceilings
from sidebranch.models.families import describe_decoder
from sidebranch.runtime.placement import Placement
from sidebranch_kernels import triton_ops
from testing.workloads import KernelWorkloads


def measure_kernels(device: torch.device) -> Iterator[Row]:
    kernels = KernelWorkloads(device, triton_ops, rehearse=device.type != "cuda")
    ceilings = measure_ceilings(Placement(device, kernels.dtype, "triton"), kernels.rehearse)
    yield Row.figure("copy ceiling", ceilings.bytes / 1e12, "TB/s")
    yield Row.figure("matmul ceiling", ceilings.operations / 1e12, "TFLOP/s")
    for shape in ["ragged"] if kernels.rehearse else ["Llama-3.1-8B", "Qwen3-0.6B"]:
        architecture = describe_decoder(config_of(shape))
        for workloads, least in ((kernels.memory_bound(architecture), 80), (kernels.decode_step(architecture), None)):
            for name, moved, launch in workloads:
                share = 100 * moved / kernels.seconds(launch) / ceilings.bytes
                yield Row.figure(f"{name}, {shape}", share, "% of copy", least)
        for length in kernels.lengths:
            name = f"tree_attention, {shape}, {length} tokens"
            share, agreement = kernels.attention_against_sdpa(architecture.attention, length)
            yield Row.check(f"{name}, against float32 SDPA", agreement)
            yield Row.figure(name, share, "% of SDPA", 75)
        for name, rate in kernels.log_prob_rates(architecture).items():
            yield Row.figure(f"{name}, {shape}", 100 * rate / ceilings.operations, "% of matmul")

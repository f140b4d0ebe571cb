"""Each kernel beside its PyTorch reference and its roofline, at Qwen3-0.6B's shape."""

from functools import cache

import pytest
import torch
from transformers import AutoConfig

from sidebranch.benchmark.ceilings import measure_ceilings
from sidebranch.benchmark.shapes import SHAPES
from sidebranch.models.families import describe_decoder
from sidebranch.runtime.placement import choose_placement
from sidebranch_kernels import torch_ops
from testing.workloads import KernelWorkloads

ceilings = cache(measure_ceilings)


@pytest.mark.parametrize("group", ["matmul_bound", "memory_bound", "decode_step"])
@torch.no_grad()
def test_kernels(group, report):
    placement = choose_placement("auto", "auto", "auto")
    assert placement.ops is not torch_ops, "this machine runs only the reference kernels, so there is none to compare"
    rates = ceilings(placement)
    ceiling, unit = (rates.operations, "matmul") if group == "matmul_bound" else (rates.bytes, "copy")
    architecture = describe_decoder(AutoConfig.for_model(**SHAPES["Qwen3-0.6B"]))
    tuned, reference = (KernelWorkloads(placement.device, ops) for ops in (placement.ops, torch_ops))
    is_faster = {}
    for (name, amount, launch), (_, _, launch_reference) in zip(
        getattr(tuned, group)(architecture), getattr(reference, group)(architecture), strict=True
    ):
        launches = {"reference": launch_reference}
        if getattr(placement.ops, name) is not getattr(torch_ops, name):
            launches["tuned"] = launch
        rounds = [{kernel: tuned.seconds(work) for kernel, work in launches.items()} for _ in range(3)]
        best = {kernel: min(times[kernel] for times in rounds) for kernel in launches}
        shares = (f"{key} {time * 1e3:.3g} ms, {amount / time / ceiling:.0%} of {unit}" for key, time in best.items())
        report(f"{name}: {'; '.join(shares)}")
        if "tuned" in best:
            is_faster[name] = best["tuned"] <= best["reference"]
    assert is_faster, f"no kernel in {group} differs from its reference"
    assert all(is_faster.values()), is_faster

"""Each kernel beside its PyTorch reference and its roofline, at Qwen3-0.6B's shape."""

from functools import cache

import pytest
import torch
from transformers import AutoConfig

from performance.figures import TIMES, Figure
from sidebranch.benchmark.ceilings import measure_ceilings
from sidebranch.benchmark.shapes import SHAPES
from sidebranch.models.families import describe_decoder
from sidebranch.runtime.placement import choose_placement
from sidebranch_kernels import torch_ops
from testing.workloads import tuned_and_reference

ceilings = cache(measure_ceilings)


@pytest.mark.parametrize("group", ["matmul_bound", "memory_bound", "decode_step"])
@torch.no_grad()
def test_kernels(group, report):
    placement = choose_placement("auto", "auto", "auto")
    tuned, reference = tuned_and_reference(placement)
    ceiling = ceilings(placement).operations if group == "matmul_bound" else ceilings(placement).bytes
    architecture = describe_decoder(AutoConfig.for_model(**SHAPES["Qwen3-0.6B"]))
    compared = 0
    for (name, amount, launch), (_, _, launch_reference) in zip(
        getattr(tuned, group)(architecture), getattr(reference, group)(architecture), strict=True
    ):
        launches = {"reference": launch_reference}
        if getattr(placement.ops, name) is not getattr(torch_ops, name):
            launches["tuned"] = launch
        rounds = [{kernel: tuned.seconds(work) for kernel, work in launches.items()} for _ in range(3)]
        best = {kernel: min(times[kernel] for times in rounds) for kernel in launches}
        shares = {kernel: Figure(amount / seconds / ceiling, "%", rounds=3) for kernel, seconds in best.items()}
        report.add("kernels", name, **shares)
        if "tuned" in best:
            report.add("kernels", name, gain=Figure(best["reference"] / best["tuned"], TIMES, at_least=1))
            compared += 1
    assert compared, f"no kernel in {group} differs from its reference"

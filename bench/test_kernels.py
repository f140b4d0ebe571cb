"""Each kernel beside its twin and its roofline, at Qwen3-0.6B's shape."""

from functools import cache

import pytest
import torch

from gpu.kernel_bench import KernelBench
from sidebranch.benchmark.ceilings import measure_ceilings
from sidebranch.runtime.placement import choose_placement
from sidebranch_kernels import torch_ops

PLACEMENT = choose_placement("auto", "auto", "auto")
ceilings = cache(measure_ceilings)


@pytest.mark.parametrize("group", ["matrix_bound", "memory_bound", "decode_step"])
@torch.no_grad()
def test_kernels(group, report):
    ceiling, unit = (ceilings(PLACEMENT).bytes, "copy")
    if group == "matrix_bound":
        ceiling, unit = ceilings(PLACEMENT).operations, "product"
    benches, slower = [KernelBench(PLACEMENT.device, ops) for ops in (PLACEMENT.ops, torch_ops)], []
    cases = zip(*(getattr(own, group)(own.models["Qwen3-0.6B"]) for own in benches), strict=True)
    for (name, amount, ours), (_, _, twin) in cases:
        ways = {"twin": twin} | ({} if getattr(PLACEMENT.ops, name) is getattr(torch_ops, name) else {"ours": ours})
        rounds = [{key: benches[0].seconds(work) for key, work in ways.items()} for _ in range(3)]
        times = {key: min(own[key] for own in rounds) for key in ways}
        shares = (f"{key} {own * 1e3:.3g} ms, {amount / own / ceiling:.0%} of {unit}" for key, own in times.items())
        report(f"{name}: {'; '.join(shares)}")
        slower += [name] * (times.get("ours", 0) > times["twin"])
    assert not slower

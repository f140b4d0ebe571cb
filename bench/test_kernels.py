"""Each kernel beside its twin and its roofline, at Qwen3-0.6B's shape."""

from functools import cache

import pytest
import torch

from gpu.kernel_bench import KernelBench
from sidebranch.benchmark.ceilings import measure_ceilings
from sidebranch.runtime.placement import choose_placement
from sidebranch_kernels import torch_ops

PLACEMENT = choose_placement("auto", "auto", "auto")
BACKENDS = {"twin": torch_ops, "ours": PLACEMENT.ops}
ceilings = cache(measure_ceilings)


@pytest.mark.parametrize("group", ["matrix_bound", "memory_bound", "decode_step"])
def test_kernels(group, report):
    ceiling, unit = (ceilings(PLACEMENT).bytes, "copy")
    if group == "matrix_bound":
        ceiling, unit = ceilings(PLACEMENT).operations, "product"
    seconds, amounts = {}, {}
    for backend, ops in BACKENDS.items():
        bench = KernelBench(PLACEMENT.device, ops)
        with torch.no_grad():
            for name, amounts[name], work in getattr(bench, group)(bench.models["Qwen3-0.6B"]):
                seconds.setdefault(name, {})[backend] = bench.seconds(work)
    for name, times in seconds.items():
        shares = (
            f"{key} {own * 1e3:.3g} ms, {amounts[name] / own / ceiling:.0%} of {unit}" for key, own in times.items()
        )
        report(f"{name}: {'; '.join(shares)}")
    slack = 1 if PLACEMENT.is_compiled else 1.5  # on a CPU, some of ours are the twins themselves
    assert [name for name, times in seconds.items() if times["ours"] > slack * times["twin"]] == []

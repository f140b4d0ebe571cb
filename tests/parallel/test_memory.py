"""Each of two ranks holds about half of a model, and never the whole of it."""

import sys
from functools import partial

import pytest
import torch

from testing import tiny
from tests.parallel import on_ranks
from tests.parallel.conftest import SIZES

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

_LARGE = SIZES | {"hidden_size": 512, "num_hidden_layers": 16, "head_dim": 64}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}


@pytest.fixture(scope="module", autouse=True)
def _freed_memory_goes_back_to_the_system():
    """glibc would otherwise reuse one model's freed blocks for the next, which would hide that model's peak."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
        yield


@pytest.mark.parametrize(
    ("name", "small", "large"),
    [
        ("llama", {}, {"intermediate_size": 2048}),
        ("qwen3_moe", _EXPERTS | {"moe_intermediate_size": 32}, _EXPERTS | {"moe_intermediate_size": 512}),
    ],
)
def test_weights_and_peak_while_loading(name, small, large, load, groups, checkpoint, tmp_path):
    folder = tiny.save(tmp_path, tiny.make_model(name, **_LARGE, **large))
    small = checkpoint(name, **small)
    load(small, tensor_parallel=2)
    (weights, peak), _ = groups(2).ranks.run(partial(on_ranks.weights_and_peak_unsplit, small, folder))
    assert peak > weights > 60e6 * torch.float32.itemsize

    before = groups(2).ranks.run(on_ranks.reset_peak)
    load(folder, tensor_parallel=2)
    for start, (own_weights, own_peak) in zip(before, groups(2).ranks.run(on_ranks.weights_and_peak), strict=True):
        print(f"{name}: {own_weights / weights:.1%} of {weights:,}; peak {(own_peak - start) / peak:.1%} of {peak:,}")
        assert own_weights <= 0.55 * weights
        assert own_peak - start <= 0.7 * peak

"""The memory plan of Llama-3-70B's shape, against sizes worked out by hand."""

import pytest

from sidebranch.errors import InputError

LAYER_WEIGHTS = 80 * 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672)
EMBEDDING_BYTES = 2 * 2 * 128256 * 8192  # Every rank has the whole embedding table and LM head, in bfloat16.
KV_BYTES = 80 * 2 * 1024 * 2  # for one token, over all the ranks


@pytest.fixture
def plan(triton_device):
    from gpu.memory_plan import plan_memory
    from gpu.meta_steps import Variant

    return lambda dtype, ranks: plan_memory(Variant("Llama-3-70B", dtype, ranks))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "weight_bytes", "ranks"), [("bfloat16", 2, 4), ("float8", 1, 2)])
def test_a_rank_fits_an_80_gb_card(dtype, weight_bytes, ranks, plan):
    found = plan(dtype, ranks)
    assert list(found.faults()) == []
    assert 0 < found.weights - LAYER_WEIGHTS * weight_bytes / ranks - EMBEDDING_BYTES < 1.5e9  # adapters and the head
    assert found.pool >= found.budget.cache_tokens * KV_BYTES / ranks
    assert found.activations > found.budget.step_tokens * 2 * (2 * 28672 / ranks)  # the MLP's gate and up projections


def test_one_card_is_refused(plan):
    with pytest.raises(InputError, match="its weights alone take 14"):
        plan("bfloat16", 1)

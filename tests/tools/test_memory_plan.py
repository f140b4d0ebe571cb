"""The memory plan of Llama-3-70B's shape, against sizes worked out by hand, and the bound that plans use for logits."""

from importlib import import_module

import pytest
import torch

from sidebranch.errors import InputError
from sidebranch.runtime.memory import TOP_K_ROW_BYTES, logit_row_bytes
from sidebranch_kernels import MAX_TOP_K
from sidebranch_kernels.torch_ops.log_prob import VOCABULARY_TILE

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


@pytest.fixture(params=["torch", "numba", "triton"])
def log_prob_peak(request, triton_device, monkeypatch):
    """Returns a function that counts the most bytes that a backend's `top_log_probs` holds, on 64 threads."""
    from gpu.memory_plan import peak_bytes

    ops = import_module(f"sidebranch_kernels.{request.param}_ops")
    monkeypatch.setattr("sidebranch_kernels.numba_ops.heads._sum_parts", lambda *_: None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)

    def count(rows, width, vocabulary, k):
        hidden = torch.empty(rows, width, device="meta")
        lm_head = torch.empty(vocabulary, width, dtype=torch.bfloat16, device="meta")
        order = torch.empty(rows, dtype=torch.int32, device="meta")
        return peak_bytes(lambda: ops.top_log_probs(hidden, lm_head, order, order, k, 30.0, 0.7), hidden, lm_head)

    return count


@pytest.mark.parametrize("k", [0, MAX_TOP_K])
@pytest.mark.parametrize("vocabulary", [MAX_TOP_K, 513, 800, VOCABULARY_TILE + 1, 6000, 262_144])
def test_the_plans_bound_on_a_rows_logits_holds(vocabulary, k, log_prob_peak):
    # The last term is for copies of the hidden state, and for the results.
    bound = logit_row_bytes(vocabulary) + (TOP_K_ROW_BYTES if k else 0) + 256
    assert 0 < log_prob_peak(480, 4, vocabulary, k) <= 480 * bound


@pytest.mark.slow
def test_a_steps_top_100_of_a_large_vocabulary_take_under_300_mb(log_prob_peak, request):
    rows = 1024 if request.node.callspec.params["log_prob_peak"] == "numba" else 8192
    assert log_prob_peak(rows, 4096, 150_000, 100) < 300e6

"""Each backend's top k against a stable sort in float64, on logits that are hard for a running selection."""

import pytest
import torch

from sidebranch_kernels import MAX_TOP_K, numba_ops, processor, torch_ops
from testing.workloads import hard_logits

VOCABULARY = 8300  # This spans three of Triton's slabs, and ends inside a tile.


@pytest.fixture(params=["torch", "numba", "triton"])
def top_log_probs(request, monkeypatch):
    """Returns a backend's kernel, for tensors on the CPU and in float32."""
    ops, device, dtype = torch_ops, "cpu", torch.float32
    if request.param == "numba":
        if processor.find_target() is None:
            pytest.skip("the CPU kernels cannot run here")
        monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
        ops = numba_ops
    elif request.param == "triton":
        device, dtype = request.getfixturevalue("triton_device"), torch.float16
        from sidebranch_kernels import triton_ops as ops

    def run(hidden, lm_head, rows, targets, *options):
        inputs = hidden.to(dtype), lm_head.to(dtype), rows.int(), targets.int()
        return [each.cpu() for each in ops.top_log_probs(*(each.to(device) for each in inputs), *options)]

    return run


@pytest.mark.parametrize(("vocabulary", "k"), [(VOCABULARY, 1), (VOCABULARY, 100), (VOCABULARY, MAX_TOP_K), (37, 37)])
def test_the_best_come_first_and_ties_go_to_the_lower_id(top_log_probs, vocabulary, k):
    logits = hard_logits(vocabulary)
    rows, targets = torch.tensor([7, 0, 0, 2]), torch.tensor([vocabulary - 1, 0, 30, 5])
    hidden = torch.eye(len(logits)) / 64
    values, top_values, top_ids = top_log_probs(hidden, logits.T.contiguous(), rows, targets, k, None, 2.0)
    exact = (logits / 128).log_softmax(1)
    best = exact.sort(descending=True, stable=True)
    assert top_ids.dtype == torch.int32
    assert top_ids.tolist() == best.indices[:, :k].tolist()
    torch.testing.assert_close(top_values, best.values[:, :k].float())
    torch.testing.assert_close(values, exact[rows, targets].float())


@pytest.mark.parametrize("k", [0, 5])
def test_the_temperature_applies_after_the_soft_cap(top_log_probs, k):
    logits, rows = hard_logits(300)[[0, 5]], torch.tensor([1, 0])
    values, top_values, top_ids = top_log_probs(torch.eye(2) / 256, logits.T.contiguous(), rows, rows, k, 5.0, 0.7)
    exact = (5 * (logits / 256 / 5).tanh() / 0.7).log_softmax(1).float()
    torch.testing.assert_close(values, exact[rows, rows])
    torch.testing.assert_close(top_values, exact.topk(k).values)
    torch.testing.assert_close(top_values, exact.gather(1, top_ids.long()))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_that_is_not_finite_gives_nan_and_valid_ids_and_spoils_no_other_row(top_log_probs):
    lm_head, rows = hard_logits(4200).T.contiguous(), torch.arange(5)
    hidden = torch.eye(8)[:5] / 64
    clean = top_log_probs(hidden, lm_head, rows, rows, 40)
    hidden[1:, 0] = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf])
    values, top_values, top_ids = found = top_log_probs(hidden, lm_head, rows, rows, 40)
    assert values[1:].isnan().all()
    assert top_values[1:].isnan().all()
    assert ((top_ids >= 0) & (top_ids < 4200)).all()
    assert all(ours[0].equal(theirs[0]) for ours, theirs in zip(found, clean, strict=True))


def test_the_reference_joins_its_blocks_of_rows():
    generator = torch.Generator().manual_seed(0)
    hidden, lm_head = torch.randn(1100, 8, generator=generator), torch.randn(50, 8, generator=generator)
    rows = torch.randperm(1100, generator=generator)
    values, top_values, _ = torch_ops.top_log_probs(hidden, lm_head, rows, rows % 50, 3)
    exact = (hidden.double() @ lm_head.double().T).log_softmax(1).float()
    torch.testing.assert_close(values, exact[rows, rows % 50])
    torch.testing.assert_close(top_values, exact.topk(3).values)

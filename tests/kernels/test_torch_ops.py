"""The references against their formulas, written plainly in float64."""

import platform
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from transformers import RepetitionPenaltyLogitsProcessor, TopPLogitsWarper

from sidebranch_kernels import HeadShape, Lora, RowAdapters, SamplingRule, torch_ops
from sidebranch_kernels.cases import Draw, decode_inputs, tree_inputs
from sidebranch_kernels.torch_ops import matmul
from testing.reference import assert_counts_fit
from tests.kernels.layouts import unpacked

OPTIONS = [(None, None), (1, None), (40, None), (None, 2.0), (33, 2.0)]


@pytest.fixture
def draw():
    return Draw(torch.device("cpu"), torch.float32, torch.float32, torch.Generator().manual_seed(0))


def assert_close(actual, exact):
    torch.testing.assert_close(actual.double(), exact.double(), atol=2e-5, rtol=1e-5)


def attend(q, kv, slots, window, soft_cap):
    rows = kv.rows(slots[-(window or 0) :])
    keys, values = (pool[rows].double().repeat_interleave(3, dim=1) for pool in (kv.keys, kv.values))
    scores = torch.einsum("hd,khd->hk", q.double(), keys) / 8**0.5
    scores = soft_cap * torch.tanh(scores / soft_cap) if soft_cap else scores
    return torch.einsum("hk,khd->hd", scores.softmax(-1), values)


@pytest.mark.parametrize(("window", "soft_cap"), OPTIONS)
def test_each_query_attends_to_its_ancestors(window, soft_cap, draw):
    q, kv, layout = tree_inputs(torch_ops, HeadShape(6, 2, 8), draw)
    out = torch_ops.tree_attention(q, kv, layout, window, soft_cap)
    for row, length, position, start in layout.runs.tolist():
        for offset in range(length):
            slots = layout.paths[start : start + position + offset + 1]
            assert_close(out[row + offset], attend(q[row + offset], kv, slots, window, soft_cap))


@pytest.mark.parametrize(("window", "soft_cap"), OPTIONS)
def test_each_decoding_row_attends_to_all_of_its_segments(window, soft_cap, draw):
    q, kv, layout = decode_inputs(torch_ops, HeadShape(6, 2, 8), draw)
    out = torch_ops.decode_attention(q, kv, layout, window, soft_cap)
    for row, position in enumerate(layout.positions.tolist()):
        segments = [segment for segment in layout.segments.tolist() if segment[0] <= row < segment[0] + segment[1]]
        slots = torch.cat([layout.paths[path + start : path + stop] for _, _, start, stop, path, _ in segments])
        assert len(slots) == position + 1
        assert_close(out[row], attend(q[row], kv, slots, window, soft_cap))


@pytest.mark.parametrize("ids", [[0] * 5, [2] * 5, [1, 0, 3, 3, 2, 1], [1, 2, 3] * 2, [3] * 20 + [0] * 3 + [1] * 17])
def test_each_row_gets_its_adapter(ids, draw):
    x, y, lora = draw.normal(len(ids), 12), draw.normal(len(ids), 7), Lora(draw.normal(3, 2, 12), draw.normal(3, 7, 2))
    updates = [
        lora.up[adapter - 1] @ lora.down[adapter - 1] @ row * bool(adapter) for adapter, row in zip(ids, x, strict=True)
    ]
    exact = y + torch.stack(updates)
    torch_ops.add_lora(y, x, lora, RowAdapters(draw.indices(ids)))
    assert_close(y, exact)


@pytest.mark.parametrize("rule", [SamplingRule(1.0), SamplingRule(0.6, 0.8), SamplingRule(1.5, 0.3, 1.7)], ids=str)
def test_draws_follow_the_distribution_of_transformers_processors(rule, draw):
    draws, logits, history = 20_000, draw.normal(1, 600), draw.permutation(600)[None, :200].long()
    scores = RepetitionPenaltyLogitsProcessor(rule.repetition_penalty)(history, logits.clone()) / rule.temperature
    expected = draws * TopPLogitsWarper(rule.top_p)(history, scores)[0].softmax(0)
    seen = torch.zeros(1, 600, dtype=torch.uint8).scatter_(1, history, 1)
    keys = torch.randint(-(2**31), 2**31, (draws,), generator=draw.generator, dtype=torch.int32)
    counts = torch_ops.sample(logits.expand(draws, -1), rule, keys, seen, keys * 0).bincount(minlength=600)
    assert not counts[expected == 0].any()
    assert_counts_fit(counts.numpy(), expected.numpy())


def test_the_mlp_head_is_not_rounded_to_bfloat16(draw):
    x, residual, norm = (draw.normal(*shape).bfloat16() for shape in ((4, 64), (4, 64), (64,)))
    dense, bias, out, rows = draw.normal(9, 64, scale=0.1), draw.normal(9), draw.normal(2, 9), draw.indices([3, 0])
    hidden = F.rms_norm(x.double() + residual.double(), (64,), norm.double(), 1e-5)[rows]
    exact = F.linear(hidden, dense.double(), bias.double()).tanh() @ out.double().T
    assert_close(torch_ops.mlp_head(x, residual, rows, norm, 1e-5, dense, bias, out), exact)


def test_a_crowd_of_tiny_branches_is_one_block(draw):
    _, kv, _ = tree_inputs(torch_ops, HeadShape(2, 1, 8), draw)
    paths = [slot for branch in range(40) for slot in (*range(100), 100 + branch)]
    tiles = [[branch, 1, 100, 101 * branch] for branch in range(40)]
    layout = unpacked(draw, tiles, paths)
    torch_ops.tree_attention(draw.normal(40, 2, 8), kv, layout)
    assert [tuple(block.mask.shape) for block in layout.derived[None]] == [(40, 140)]


def test_log_probs_span_several_vocabulary_tiles(draw):
    hidden, lm_head = draw.normal(5, 16), draw.normal(4500, 16)
    rows, targets = draw.indices([0, 4, 4, 2]), draw.indices([4499, 0, 2048, 2047])
    exact = (hidden.double() @ lm_head.double().T).log_softmax(-1)[rows, targets]
    assert_close(torch_ops.token_log_prob(hidden, lm_head, rows, targets), exact)


def test_the_top_log_probs_span_several_vocabulary_tiles(draw):
    hidden, lm_head = draw.normal(5, 16), draw.normal(1500, 16).repeat(3, 1)
    rows, targets = draw.indices([0, 4, 4, 2]), draw.indices([4499, 0, 2048, 2047])
    exact = ((hidden.double() @ lm_head.double().T / 30).tanh() * 30 / 0.5).log_softmax(-1)
    values, top_values, top_ids = torch_ops.top_log_probs(hidden, lm_head, rows, targets, 100, 30.0, 0.5)
    best = exact.sort(descending=True, stable=True)
    assert_close(values, exact[rows, targets])
    assert_close(top_values, best.values[:, :100])
    assert top_ids.dtype == torch.int32
    assert top_ids.tolist() == best.indices[:, :100].tolist()


def test_the_head_is_not_rounded_to_bfloat16(draw):
    x, residual, norm = (draw.normal(*shape).bfloat16() for shape in ((4, 64), (4, 64), (64,)))
    head, rows = draw.normal(2, 64), draw.indices([3, 0])
    exact = F.rms_norm(x.double() + residual.double(), (64,), norm.double(), 1e-5)[rows] @ head.double().T
    assert_close(torch_ops.reward_head(x, residual, rows, norm, 1e-5, head), exact)


@pytest.mark.parametrize("rows", [1, 8, 65, 100])
@pytest.mark.parametrize("onednn", [True, False])
def test_linear_is_right_with_and_without_onednn(rows, onednn, draw, monkeypatch):
    if not onednn:
        monkeypatch.setattr(matmul, "uses_onednn", lambda *_: False)
    x, weight, bias = draw.normal(rows, 40), draw.normal(24, 40), draw.normal(24)
    assert_close(
        matmul.linear(x, matmul.pack_weight(weight), bias), F.linear(x.double(), weight.double(), bias.double())
    )


@pytest.mark.skipif(platform.machine() != "x86_64" or platform.system() != "Linux", reason="other builds may lack it")
def test_weights_are_packed_for_onednn(draw):
    assert matmul.pack_weight(draw.normal(24, 40)).is_mkldnn


@pytest.mark.skipif(not torch.backends.mkl.is_available() or not torch.cpu._is_avx2_supported(), reason="needs MKL")
def test_mkl_has_chosen_its_kernels_before_two_threads_can_race_to():
    """The variable gives a first call the processor type that the loser of that race sees."""
    program = """
import os, numpy, torch, sidebranch_kernels
os.environ["MKL_VML_DEBUG_CPU_TYPE"] = "9"
angles = torch.linspace(0, 5, 1000)
print(abs(angles.cos().numpy() - numpy.cos(angles.numpy())).max())
"""
    assert float(subprocess.check_output([sys.executable, "-c", program])) < 1e-6

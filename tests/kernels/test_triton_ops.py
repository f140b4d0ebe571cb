"""Each Triton kernel against its reference: on a GPU if there is one, and otherwise in the strict interpreter."""

import numpy as np
import pytest
import torch

from sidebranch.planning.step import Phase, StepBuilder, pack_into_tiles
from sidebranch_kernels import HeadShape, LayerKV, SamplingRule, torch_ops
from sidebranch_kernels.cases import CASES, TOLERANCE, Draw, Sizes, error_against_reference, tree_inputs
from tests.kernels.layouts import unpacked

RAGGED = Sizes(HeadShape(6, 2, 24), hidden=72, intermediate=1100, vocabulary=333, qk_norm=True, sinks=True, rows=7)
EVEN = Sizes(HeadShape(2, 2, 16), hidden=64, intermediate=64, vocabulary=256, rows=1)


@pytest.fixture
def ops(triton_device, monkeypatch):
    """The kernels, with every fresh output filled with NaN, so that an element left unwritten shows."""
    from sidebranch_kernels import triton_ops

    def poisoned(allocate):
        def fill(*arguments, **options):
            tensor = allocate(*arguments, **options)
            return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

        return fill

    monkeypatch.setattr(torch, "empty_like", poisoned(torch.empty_like))
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned(torch.Tensor.new_empty))
    return triton_ops


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("sizes", [RAGGED, EVEN], ids=["ragged", "even"])
@pytest.mark.parametrize("name", CASES)
def test_kernel_matches_its_reference(name, sizes, dtype, ops, triton_device):
    assert error_against_reference(name, ops, sizes, torch.device(triton_device), dtype) < TOLERANCE[dtype]


@pytest.mark.parametrize("name", CASES)
def test_in_bfloat16_a_kernel_errs_at_most_twice_as_much_as_pytorch(name, ops, triton_device, monkeypatch):
    """The interpreter takes an H100's tilings here, and a consumer GPU's in float16."""
    if triton_device == "cpu":
        monkeypatch.setattr("sidebranch_kernels.triton_ops.target.chip", lambda: 90)
    ours, theirs = (
        error_against_reference(name, each, RAGGED, torch.device(triton_device), torch.bfloat16)
        for each in (ops, torch_ops)
    )
    assert ours <= max(2 * theirs, TOLERANCE[torch.float32])


@pytest.mark.parametrize("name", ["tree_attention", "decode_attention", "packed_attention"])
def test_the_tilings_for_wide_heads_match_the_reference(name, ops, triton_device):
    sizes, dtype = Sizes(HeadShape(1, 1, 160), 0, 0, 0), torch.bfloat16
    assert error_against_reference(name, ops, sizes, torch.device(triton_device), dtype) < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["tree_attention", "decode_attention"])
def test_heads_of_512_match_the_reference(name, dtype, ops, triton_device):
    sizes = Sizes(HeadShape(2, 1, 512), 0, 0, 0)
    assert error_against_reference(name, ops, sizes, torch.device(triton_device), dtype) < TOLERANCE[dtype]


@pytest.mark.parametrize("head_dim", [24, 160])
def test_a_b200s_tilings_match_the_reference(head_dim, ops, triton_device, monkeypatch):
    monkeypatch.setattr("sidebranch_kernels.triton_ops.attention.chip", lambda: 100)
    sizes, dtype = Sizes(HeadShape(1, 1, head_dim), 0, 0, 0), torch.bfloat16
    assert error_against_reference("tree_attention", ops, sizes, torch.device(triton_device), dtype) < TOLERANCE[dtype]


def test_short_siblings_fill_their_tiles(ops, monkeypatch):
    """This is a 500-token response with 12 criteria of 20 tokens, at Qwen3-0.6B's shape on an H100."""
    monkeypatch.setattr("sidebranch_kernels.triton_ops.target.chip", lambda: 90)
    step, size = StepBuilder(Phase.SCORE), ops.tile_rows(HeadShape(16, 8, 128), torch.bfloat16)
    for criterion in range(12):
        step.add(np.zeros(520, np.int32), 500 * bool(criterion), 520, np.arange(1000, 1500, dtype=np.int32))
    plan, _ = step.build()
    assert len(plan.tokens) / (size * len(pack_into_tiles(plan.runs, plan.paths, size)[1])) > 0.95


@pytest.mark.parametrize(("window", "soft_cap"), [(1, None), (40, None), (None, 2.0), (33, 2.0), (None, 5000.0)])
@pytest.mark.parametrize("name", ["tree_attention", "decode_attention"])
def test_attention_options_match_the_reference(name, window, soft_cap, ops, triton_device):
    sizes = Sizes(HeadShape(2, 1, 16), 0, 0, 0, window=window, soft_cap=soft_cap)
    assert error_against_reference(name, ops, sizes, torch.device(triton_device), torch.float32) < 2e-5


@pytest.mark.parametrize("soft_cap", [2.0, 30.0, 5000.0])
def test_log_probs_under_a_soft_cap_of_any_size_match_the_reference(soft_cap, ops, triton_device):
    sizes = Sizes(HeadShape(1, 1, 16), hidden=16, intermediate=0, vocabulary=130, soft_cap=soft_cap)
    assert error_against_reference("token_log_prob", ops, sizes, torch.device(triton_device), torch.float32) < 2e-6


def test_log_probs_of_more_rows_than_one_band_match_the_reference(ops, triton_device):
    sizes = Sizes(HeadShape(1, 1, 16), hidden=16, intermediate=0, vocabulary=130, rows=64 * 9 + 5)
    assert error_against_reference("token_log_prob", ops, sizes, torch.device(triton_device), torch.float32) < 2e-5


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("packed_attention", Sizes(HeadShape(2, 2, 16), 0, 0, 0, window=3)),  # a reach shorter than a tile
        ("decode_attention", Sizes(HeadShape(8, 1, 16), 0, 0, 0)),  # more siblings than one query block holds
        ("add_lora", Sizes(HeadShape(1, 1, 16), 600, 0, 0, rank=72)),  # several tiles of the rank, and of each split
        ("add_lora", Sizes(HeadShape(1, 1, 16), 16, 0, 0, rows=500, rank=8)),  # too many rows to split
        ("sample", Sizes(HeadShape(1, 1, 16), 0, 0, vocabulary=8500, rows=3)),  # several iterations of the loop
    ],
)
def test_larger_inputs_match_the_reference(name, sizes, ops, triton_device):
    assert error_against_reference(name, ops, sizes, torch.device(triton_device), torch.float32) < 2e-5


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rule", [SamplingRule(), SamplingRule(1.0, top_p=0.01)], ids=str)
def test_sampling_reports_logits_that_are_not_finite_and_takes_the_first_of_a_tie(rule, ops, triton_device):
    logits = torch.zeros(5, 600)
    logits[0, 599], logits[1, 3], logits[2], logits[3, 300], logits[4, :599] = (
        torch.nan,
        torch.inf,
        -torch.inf,
        9,
        -torch.inf,
    )
    if not rule.temperature:
        logits[3, [301, 550]] = 9
    for backend, device in ((ops, triton_device), (torch_ops, "cpu")):
        indices = torch.arange(5, dtype=torch.int32, device=device)
        assert backend.sample(logits.to(device), rule, indices, None, indices).tolist() == [-1, -1, -1, 300, 599]


def test_attention_covers_more_tiles_than_programs_and_stops_at_the_count(ops, triton_device):
    draw = Draw(torch.device(triton_device), torch.float32, torch.float32, torch.Generator().manual_seed(0))
    q, kv = draw.normal(50, 1, 16), LayerKV(draw.normal(9, 1, 16), draw.normal(9, 1, 16), 9, 0)
    runs = [[row, 1, row % 9, 0] for row in range(50)]
    out = ops.tree_attention(q, kv, unpacked(draw, runs, range(9), count=45))
    for row in range(45):
        keys, values = kv.keys[: row % 9 + 1, 0], kv.values[: row % 9 + 1, 0]
        torch.testing.assert_close(out[row, 0], torch.softmax(keys @ q[row, 0] / 4, 0) @ values)
    assert out[45:].isnan().all()


def test_pool_offsets_past_32_bits_are_addressed(ops, triton_device):
    """On a CPU, only the pages that are touched take memory."""
    shape = HeadShape(2, 1, 16)
    draw = Draw(torch.device(triton_device), torch.float16, torch.float16, torch.Generator().manual_seed(0))
    q, near, layout = tree_inputs(ops, shape, draw)
    skipped = 2**31 // 16
    pool = torch.empty(skipped + 1200, 1, 16, dtype=torch.float16, device=triton_device)
    far = LayerKV(pool, pool[600:], near.scratch_slots, near.layer_offset + skipped)
    for source, target in ((near.keys, far.keys), (near.values, far.values)):
        target[:200], target[skipped + 400 : skipped + 600] = source[:200], source[400:]
    assert torch.equal(ops.tree_attention(q, far, layout), ops.tree_attention(q, near, layout))

    qkv, angles = draw.normal(1, shape.qkv_width), draw.normal(1, 8).float()
    ops.rope_kv_write(qkv, angles, angles, None, 1e-5, far, draw.indices([250]))
    assert torch.equal(far.values[skipped + 450, 0], qkv[0, -16:])


@pytest.mark.parametrize("fault", [lambda out: out * 1.001, lambda out: out.index_fill(0, torch.tensor(2), torch.nan)])
def test_the_comparison_notices_a_wrong_kernel(fault):
    class Wrong:
        def gated_activation(self, gate_up, gelu):
            return fault(torch_ops.gated_activation(gate_up, gelu))

    assert error_against_reference("gated_activation", Wrong(), RAGGED, torch.device("cpu"), torch.float32) > 2e-5

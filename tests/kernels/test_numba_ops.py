"""The CPU kernels against their references and their formulas, for each instruction set that this machine can run."""

import math
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from sidebranch_kernels import HeadShape, LayerKV, PackedLayout, SamplingRule, numba_ops, processor, torch_ops
from sidebranch_kernels.cases import (
    CASES,
    Draw,
    Sizes,
    cpu_kernels_agree,
    decode_inputs,
    error_against_reference,
    tree_inputs,
)
from testing import cpu_targets
from tests.kernels.layouts import unpacked

CPU = torch.device("cpu")
SIZES = {
    "ragged": Sizes(HeadShape(10, 2, 26), 73, 1101, 1601, qk_norm=True, rows=27),
    "even": Sizes(HeadShape(2, 2, 16), 64, 64, 768, rows=1),
    "one key": Sizes(HeadShape(4, 2, 8), 8, 8, 50, window=1),
    "window and cap": Sizes(HeadShape(9, 3, 64), 8, 8, 50, window=33, soft_cap=2.0),
    "sinks": Sizes(HeadShape(6, 2, 8), 8, 8, 50, window=5, sinks=True),
    "a group wider than a block": Sizes(HeadShape(50, 1, 8), 8, 8, 50, soft_cap=50.0),
    "heads of 256": Sizes(HeadShape(2, 1, 256), 8, 8, 50, window=64),
    "a cap far above the scores": Sizes(HeadShape(2, 1, 16), 8, 8, 50, soft_cap=5000.0),
}

NATIVE = processor.find_target()
X86 = [processor.AVX2, processor.AVX512, processor.AVX512_BF16, processor.AMX]
# Other instruction sets, each with the one that a processor needs to run it.
OTHERS = {
    "AVX2": (processor.AVX2, processor.AVX2),
    "AVX512": (processor.AVX512, processor.AVX512),
    "AVX512-BF16": (processor.AVX512_BF16, processor.AVX512_BF16),
    "NEON's width": (cpu_targets.NEON_ON_X86, processor.AVX2),
    "emulated AMX": (cpu_targets.EMULATED_AMX, processor.AVX512_BF16),
}

pytestmark = pytest.mark.skipif(NATIVE is None, reason="the CPU kernels cannot run here")


@pytest.fixture(scope="module", params=["native", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def ops(request):
    target, needed = OTHERS.get(request.param, (None, None))
    if target and (target == NATIVE or NATIVE not in X86[X86.index(needed) :]):
        pytest.skip(f"{request.param} is this processor's own, or beyond it")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: 1 if target == cpu_targets.EMULATED_AMX else 3)
        yield cpu_targets.import_for(target) if target else numba_ops


@pytest.fixture
def draw():
    return Draw(CPU, torch.float32, torch.float32, torch.Generator().manual_seed(0))


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("name", [name for name in CASES if getattr(numba_ops, name) is not getattr(torch_ops, name)])
def test_kernel_matches_its_reference(ops, name, sizes):
    assert error_against_reference(name, ops, SIZES[sizes], CPU, torch.float32) < 2e-5


RULES = [SamplingRule(), SamplingRule(1), SamplingRule(0.6, 0.8), SamplingRule(1.5, 0.3, 1.7), SamplingRule(1e-3, 0.01)]


@pytest.mark.parametrize("vocabulary", [1, 255, 256, 5001])
@pytest.mark.parametrize("rule", RULES, ids=str)
def test_a_key_draws_the_references_token_in_any_batch(ops, rule, vocabulary, draw):
    """Rounding makes ties, and masking leaves whole blocks with no mass."""
    logits, seen = draw.normal(300, vocabulary, scale=3), (draw.normal(1, vocabulary) > 0).byte()
    logits[:100].round_()
    logits[50:150, 1:600] = -torch.inf
    keys = torch.randint(-(2**31), 2**31, (300,), generator=draw.generator, dtype=torch.int32)
    tokens = ops.sample(logits, rule, keys, seen, keys * 0)
    assert tokens.equal(torch_ops.sample(logits, rule, keys, seen, keys * 0))
    assert tokens[7:8].equal(ops.sample(logits[7:8], rule, keys[7:8], seen, keys[7:8] * 0))


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_sampling_reports_logits_that_are_not_finite(ops, rule):
    logits, keys = torch.zeros(5, 600), torch.arange(5, dtype=torch.int32)
    logits[0, 599], logits[1, 0], logits[2, 3] = torch.nan, torch.nan, torch.inf
    logits[3], logits[4, :599] = -torch.inf, -torch.inf
    assert ops.sample(logits, rule, keys, None, keys).tolist() == [-1, -1, -1, -1, 599]


def random_tree(seed, draw, dtype):
    """Returns queries, KV, tiles and paths. As in a read-out, a run may start anywhere after its fork."""
    choose, slots = random.Random(seed).randint, iter(draw.permutation(4000).tolist())
    tiles, paths, path, rows = [], [], [], 0
    for _ in range(choose(1, 25)):
        fork, new = choose(0, len(path)), choose(1, 2 ** choose(0, 7))
        path, length = path[:fork] + [next(slots) for _ in range(new)], choose(1, new)
        tiles.append([rows, length, len(path) - length, len(paths)])
        paths, rows = paths + path, rows + length
    size = (16, 32, 96)[seed % 3]  # AMX takes multiples of 32.
    return draw.normal(rows, 6, size), LayerKV(*draw.normal(2, 4000, 2, size).to(dtype), 0, 0), tiles, paths


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("seed", range(20))
def test_attention_matches_its_reference_on_any_tree_and_has_the_bits_of_each_row_alone(ops, seed, dtype, draw):
    (q, kv, tiles, paths), window = random_tree(seed, draw, dtype), seed % 2 * 70 or None
    actual = ops.tree_attention(q, kv, unpacked(draw, tiles, paths), window)
    wide = LayerKV(kv.keys.float(), kv.values.float(), 0, 0)
    expected = torch_ops.tree_attention(q, wide, unpacked(draw, tiles, paths), window)
    rounds = dtype == torch.bfloat16 and ops.vectors.HAS_PAIRS
    torch.testing.assert_close(actual, expected, **{"atol": 2e-2, "rtol": 0} if rounds else {})
    for row, length, position, path in tiles:
        for offset in {0, length - 1}:
            alone = unpacked(draw, [[0, 1, position + offset, 0]], paths[path : path + position + length])
            assert ops.tree_attention(q[None, row + offset], kv, alone, window)[0].equal(actual[row + offset])


@pytest.mark.parametrize("rows", [0, 1, 7, 13, 128, 131, 300])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (48, 256), (48, 576), (100, 600), (100, 1200)])
def test_matmuls_match_float64(ops, rows, outputs, inputs, draw):
    x, weight, bias = draw.normal(rows, inputs), draw.normal(outputs, inputs, scale=inputs**-0.5), draw.normal(outputs)
    packed, exact = ops.pack_weight(weight), x.double() @ weight.double().T
    torch.testing.assert_close(ops.linear(x, packed), exact.float())
    torch.testing.assert_close(ops.linear(x, packed, bias), (exact + bias).float())
    torch.testing.assert_close(ops.linear_gelu(x, packed, bias), F.gelu(exact + bias).float())


@pytest.mark.parametrize("rows", [1, 13, 131])
@pytest.mark.parametrize(("outputs", "inputs"), [(2, 2), (200, 38), (96, 2600), (200, 32), (100, 2080)])
@pytest.mark.parametrize("products", ["float32", "bfloat16"])
def test_matmuls_with_bfloat16_weights_match_float64(ops, products, rows, outputs, inputs, draw):
    x, weight = draw.normal(rows, inputs), draw.normal(outputs, inputs, scale=inputs**-0.5).bfloat16()
    dtype, bias = torch.float32 if products == "float32" else torch.bfloat16, draw.normal(outputs)
    rounds = products != "float32" and ops.vectors.HAS_PAIRS
    exact = (x.bfloat16() if rounds else x).double() @ weight.double().T
    (gate, value), packed = exact.chunk(2, 1), ops.pack_weight(weight, dtype)
    close = torch.testing.assert_close
    close(ops.linear(x, packed, bias), (exact + bias).float())
    close(ops.linear_gelu(x, packed, bias), F.gelu(exact + bias).float())
    gated = ops.pack_weight(weight, dtype, gated=True)
    close(ops.linear_gated(x, gated), (F.silu(gate) * value).float())
    close(ops.linear_gated(x, gated, gelu=True), (F.gelu(gate, approximate="tanh") * value).float())
    residual = (before := draw.normal(rows, outputs)).clone()
    assert ops.linear_into(residual, x, packed, bias) is None
    assert residual.equal(before + ops.linear(x, packed, bias))
    assert ops.linear(x[-1:], packed).equal(ops.linear(x, packed)[-1:])


def test_float32_keeps_every_bit_of_x_beside_a_bfloat16_weight(ops, draw):
    x = draw.normal(50, 64) * 10 ** draw.normal(50, 64, scale=4)
    assert ops.linear(x, ops.pack_weight(torch.eye(64).bfloat16(), torch.float32)).equal(x)
    x[7, 3] = torch.nan
    assert ops.linear(x, ops.pack_weight(torch.eye(64))).isnan().any(1).nonzero().tolist() == [[7]]


@pytest.mark.parametrize("rows", [1, 13, 131])
def test_a_weight_that_bfloat16_holds_takes_half_the_memory_and_gives_the_same_bits(ops, rows, draw):
    """AMX sums in another order, so there the result must be no further from float64."""
    x, weight = draw.normal(rows, 2592), draw.normal(96, 2592).bfloat16().float()
    narrow = ops.pack_weight(weight)
    weight[-1, -1] = 1 + 2**-20
    wide = ops.pack_weight(weight)
    assert 2 * narrow.untyped_storage().nbytes() == wide.untyped_storage().nbytes()
    results = torch.stack([ops.linear(x, narrow), ops.linear(x, wide)])[..., :-1]
    errors = (results - x.double() @ weight[:-1].double().T).abs().mean((1, 2))
    assert results[0].equal(results[1]) or (ops.vectors.HAS_AMX and errors[0] <= errors[1])


@pytest.mark.parametrize("soft_cap", [None, 30.0])
def test_a_rows_log_probs_have_the_same_bits_in_any_batch_and_with_any_k(ops, soft_cap, draw):
    """The batches are cut into different bands and strips."""
    hidden, lm_head, order = draw.normal(500, 24), draw.normal(7000, 24).bfloat16(), draw.indices(list(range(500)))
    whole = ops.top_log_probs(hidden, lm_head, order, order, 32, soft_cap, 0.7)
    for first, count, k in ((499, 1, 32), (7, 50, 100), (190, 310, 0)):
        some = slice(first, first + count)
        values, *top = ops.top_log_probs(hidden[some], lm_head, order[:count], order[some], k, soft_cap, 0.7)
        assert values.equal(whole[0][some])
        assert all(part[:, :32].equal(full[some, :k]) for part, full in zip(top, whole[1:], strict=True))


def test_activations_hold_over_the_whole_range_and_keep_nan(ops):
    x = torch.cat([torch.linspace(-120, 120, 9601), torch.tensor([-1e9, 1e9, torch.nan])])[:, None]
    one, gate_up = torch.ones(1, 1), torch.cat([x, torch.ones_like(x)], 1)
    for actual, exact in (
        (ops.gated_activation(gate_up), F.silu(x.double())),
        (ops.gated_activation(gate_up, gelu=True), F.gelu(x.double(), approximate="tanh")),
        (ops.linear_gelu(x, ops.pack_weight(one), one[0] * 0), F.gelu(x.double())),
    ):
        torch.testing.assert_close(actual, exact.float(), atol=1e-6, rtol=1e-6, equal_nan=True)


@pytest.mark.parametrize("soft_cap", [0.5, 4.0, 50.0, 5e3, 1e6])
def test_a_soft_cap_of_any_size_matches_float64(ops, soft_cap, draw):
    q, kv = 3 * draw.normal(64, 1, 16), LayerKV(draw.normal(64, 1, 16), draw.normal(64, 1, 16), 0, 0)
    layout = unpacked(draw, [[0, 64, 0, 0]], range(64))
    scores = soft_cap * torch.tanh(q[:, 0].double() @ kv.keys[:, 0].double().T / 4 / soft_cap)
    exact = (scores + torch.full((64, 64), -torch.inf).triu(1)).softmax(-1) @ kv.values[:, 0].double()
    torch.testing.assert_close(ops.tree_attention(q, kv, layout, None, soft_cap)[:, 0], exact.float())


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_attention_keeps_the_small_weights_beside_a_sink(ops, value, draw):
    """Each of these weights is under half an ulp of the first key's, and together they are 1.2e-4 of it."""
    count, small = 4096, 2.0**-25
    keys, values = torch.zeros(count, 1, 16), torch.full((count, 1, 16), value)
    keys[0, 0, 0], values[0] = -4 * math.log(small), 1
    layout = unpacked(draw, [[0, 1, count - 1, 0]], range(count))
    out = ops.tree_attention(torch.eye(1, 16)[None], LayerKV(keys, values, 0, 0), layout)
    others = (count - 1) * small
    assert out.numpy() == pytest.approx((1 + value * others) / (1 + others), abs=5e-6)


@pytest.mark.parametrize("pool", ["keys", "values"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_passes_nan_on(ops, pool, dtype, draw):
    q, kv, layout = tree_inputs(ops, HeadShape(2, 1, 16), draw)
    kv = replace(kv, keys=kv.keys.to(dtype), values=kv.values.to(dtype))
    getattr(kv, pool)[kv.rows(layout.paths[0])] = torch.nan
    assert ops.tree_attention(q, kv, layout)[:129].isnan().all()


def test_a_tensor_that_a_kernel_would_misread_is_refused(ops, draw):
    x, weight = draw.normal(4, 4), draw.normal(4, 4)
    for wrong in (x.T, x.double()):
        with pytest.raises(TypeError, match="a CPU kernel got"):
            ops.linear(wrong, ops.pack_weight(weight))
    with pytest.raises(ValueError, match="packed"):
        ops.linear(x, weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_check_at_first_use_passes(ops, dtype):
    assert cpu_kernels_agree(ops, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rope_rounds_the_kv_as_torch_does(ops, dtype, draw):
    qkv, kv = draw.normal(5, 3 * 38), LayerKV(*torch.zeros(2, 5, 1, 38, dtype=dtype), 0, 0)
    qkv[0, -3:] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, torch.nan])  # The first two are ties.
    ops.rope_kv_write(qkv, torch.ones(5, 19), torch.zeros(5, 19), None, 0.0, kv, draw.indices(list(range(5))))
    stored = torch.cat([kv.keys, kv.values], 1).flatten(1)
    torch.testing.assert_close(stored, qkv[:, 38:].to(dtype), atol=0, rtol=0, equal_nan=True)


def test_rows_that_pad_a_step_attend_to_nothing_and_change_no_other_row(ops, draw):
    shape = HeadShape(2, 2, 16)
    q, kv, layout = tree_inputs(ops, shape, draw)
    cases = [(q, lambda x: ops.tree_attention(x, kv, replace(layout, derived={})))]
    q, pool, step = decode_inputs(ops, shape, draw)
    step = replace(step, positions=F.pad(step.positions, (0, 3)))
    cases.append((q, lambda x: ops.decode_attention(x, pool, replace(step, derived={}))))
    packed = PackedLayout(draw.indices([[0, 5, 0, 5]]), draw.indices([1]))
    cases.append((draw.normal(5, shape.qkv_width), lambda x: ops.packed_attention(x, shape, packed)))
    for x, attend in cases:
        padded = attend(torch.cat([x, x[:3] * torch.nan]))
        assert padded[:-3].equal(attend(x))
        assert not padded[-3:].any()

"""The C kernels against their references and their formulas, for each instruction set that this machine can run."""

import os
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from sidebranch_kernels import HeadShape, LayerKV, SamplingRule, c_ops, cache, torch_ops
from sidebranch_kernels.c_ops import library
from sidebranch_kernels.cases import CASES, Draw, Sizes, error_against_reference, tree_inputs
from tests.kernels.layouts import unpacked

CPU = torch.device("cpu")
SIZES = {
    "ragged": Sizes(HeadShape(10, 2, 26), 73, 1101, 1601, qk_norm=True, rows=27),
    "even": Sizes(HeadShape(2, 2, 16), 64, 64, 768, rows=1),
    "one key": Sizes(HeadShape(4, 2, 8), 8, 8, 50, window=1),
    "window and cap": Sizes(HeadShape(9, 3, 64), 8, 8, 50, window=33, soft_cap=2.0),
    "sinks": Sizes(HeadShape(6, 2, 8), 8, 8, 50, window=5, sinks=True),
    "a group wider than a block": Sizes(HeadShape(50, 1, 8), 8, 8, 50, soft_cap=50.0),
    "a cap far above the scores": Sizes(HeadShape(2, 1, 16), 8, 8, 50, soft_cap=5000.0),
}

pytestmark = pytest.mark.skipif(not library.suits(CPU, torch.float32), reason="they are for x86 Linux")


@pytest.fixture(scope="module", autouse=True, params=["AVX2", "AVX512", "AMX"])
def _instructions(request):
    vectors, with_amx = request.param.replace("AMX", "AVX512"), request.param == "AMX"
    if torch.backends.cpu.get_cpu_capability() not in (vectors, "AVX512") or (with_amx and not library.has_amx()):
        pytest.skip(f"this processor lacks {request.param}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: vectors)
        patch.setattr(library, "has_amx", lambda: with_amx)
        patch.setattr(torch, "get_num_threads", lambda: 3)
        library.load.cache_clear()
        yield
    library.load.cache_clear()


@pytest.fixture
def draw():
    return Draw(CPU, torch.float32, torch.float32, torch.Generator().manual_seed(0))


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("name", [name for name in CASES if getattr(c_ops, name) is not getattr(torch_ops, name)])
def test_kernel_matches_its_reference(name, sizes):
    assert error_against_reference(name, c_ops, SIZES[sizes], CPU, torch.float32) < 2e-5


RULES = [SamplingRule(), SamplingRule(1), SamplingRule(0.6, 0.8), SamplingRule(1.5, 0.3, 1.7), SamplingRule(1e-3, 0.01)]


@pytest.mark.parametrize("vocabulary", [1, 255, 256, 5001])
@pytest.mark.parametrize("rule", RULES, ids=str)
def test_a_key_draws_the_references_token_in_any_batch(rule, vocabulary, draw):
    """Rounding makes ties, and masking leaves whole blocks with no mass."""
    logits, seen = draw.normal(300, vocabulary, scale=3), (draw.normal(1, vocabulary) > 0).byte()
    logits[:100].round_()
    logits[50:150, 1:600] = -torch.inf
    keys = torch.randint(-(2**31), 2**31, (300,), generator=draw.generator, dtype=torch.int32)
    tokens = c_ops.sample(logits, rule, keys, seen, keys * 0)
    assert tokens.equal(torch_ops.sample(logits, rule, keys, seen, keys * 0))
    assert tokens[7:8].equal(c_ops.sample(logits[7:8], rule, keys[7:8], seen, keys[7:8] * 0))


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_sampling_reports_logits_that_are_not_finite(rule):
    logits, keys = torch.zeros(5, 600), torch.arange(5, dtype=torch.int32)
    logits[0, 599], logits[1, 0], logits[2, 3] = torch.nan, torch.nan, torch.inf
    logits[3], logits[4, :599] = -torch.inf, -torch.inf
    assert c_ops.sample(logits, rule, keys, None, keys).tolist() == [-1, -1, -1, -1, 599]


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
def test_attention_matches_its_reference_on_any_tree_and_has_the_bits_of_each_row_alone(seed, dtype, draw):
    (q, kv, tiles, paths), window = random_tree(seed, draw, dtype), seed % 2 * 70 or None
    actual = c_ops.tree_attention(q, kv, unpacked(draw, tiles, paths), window)
    wide = LayerKV(kv.keys.float(), kv.values.float(), 0, 0)
    expected = torch_ops.tree_attention(q, wide, unpacked(draw, tiles, paths), window)
    rounds = dtype == torch.bfloat16 and library.load().has_pairs()
    torch.testing.assert_close(actual, expected, **{"atol": 2e-2, "rtol": 0} if rounds else {})
    for row, length, position, path in tiles:
        for offset in {0, length - 1}:
            alone = unpacked(draw, [[0, 1, position + offset, 0]], paths[path : path + position + length])
            assert c_ops.tree_attention(q[None, row + offset], kv, alone, window)[0].equal(actual[row + offset])


@pytest.mark.parametrize("rows", [0, 1, 7, 13, 128, 131, 300])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (48, 256), (48, 576), (100, 600), (100, 1200)])
def test_matmuls_match_float64(rows, outputs, inputs, draw):
    x, weight, bias = draw.normal(rows, inputs), draw.normal(outputs, inputs, scale=inputs**-0.5), draw.normal(outputs)
    packed, exact = c_ops.pack_weight(weight), x.double() @ weight.double().T
    torch.testing.assert_close(c_ops.linear(x, packed), exact.float())
    torch.testing.assert_close(c_ops.linear(x, packed, bias), (exact + bias).float())
    torch.testing.assert_close(c_ops.linear_gelu(x, packed, bias), F.gelu(exact + bias).float())


@pytest.mark.parametrize("rows", [1, 13, 131])
@pytest.mark.parametrize(("outputs", "inputs"), [(2, 2), (200, 38), (96, 2600), (200, 32), (100, 2080)])
@pytest.mark.parametrize("products", ["float32", "bfloat16"])
def test_matmuls_with_bfloat16_weights_match_float64(products, rows, outputs, inputs, draw):
    x, weight = draw.normal(rows, inputs), draw.normal(outputs, inputs, scale=inputs**-0.5).bfloat16()
    dtype, bias = torch.float32 if products == "float32" else torch.bfloat16, draw.normal(outputs)
    rounds = products != "float32" and library.load().has_pairs()
    exact = (x.bfloat16() if rounds else x).double() @ weight.double().T
    (gate, value), packed = exact.chunk(2, 1), c_ops.pack_weight(weight, dtype)
    close = torch.testing.assert_close
    close(c_ops.linear(x, packed, bias), (exact + bias).float())
    close(c_ops.linear_gelu(x, packed, bias), F.gelu(exact + bias).float())
    gated = c_ops.pack_weight(weight, dtype, gated=True)
    close(c_ops.linear_gated(x, gated), (F.silu(gate) * value).float())
    close(c_ops.linear_gated(x, gated, gelu=True), (F.gelu(gate, approximate="tanh") * value).float())
    residual = (before := draw.normal(rows, outputs)).clone()
    assert c_ops.linear_into(residual, x, packed, bias) is None
    assert residual.equal(before + c_ops.linear(x, packed, bias))
    assert c_ops.linear(x[-1:], packed).equal(c_ops.linear(x, packed)[-1:])


def test_float32_keeps_every_bit_of_x_beside_a_bfloat16_weight(draw):
    x = draw.normal(50, 64) * 10 ** draw.normal(50, 64, scale=4)
    assert c_ops.linear(x, c_ops.pack_weight(torch.eye(64).bfloat16(), torch.float32)).equal(x)
    x[7, 3] = torch.nan
    assert c_ops.linear(x, c_ops.pack_weight(torch.eye(64))).isnan().any(1).nonzero().tolist() == [[7]]


@pytest.mark.parametrize("rows", [1, 13, 131])
def test_a_weight_that_bfloat16_holds_takes_half_the_memory_and_gives_the_same_bits(rows, draw):
    """AMX sums in another order, so there the result must be no further from float64."""
    x, weight = draw.normal(rows, 2592), draw.normal(96, 2592).bfloat16().float()
    narrow = c_ops.pack_weight(weight)
    weight[-1, -1] = 1 + 2**-20
    wide = c_ops.pack_weight(weight)
    assert 2 * narrow.untyped_storage().nbytes() == wide.untyped_storage().nbytes()
    results = torch.stack([c_ops.linear(x, narrow), c_ops.linear(x, wide)])[..., :-1]
    errors = (results - x.double() @ weight[:-1].double().T).abs().mean((1, 2))
    assert results[0].equal(results[1]) or (library.has_amx() and errors[0] <= errors[1])


def test_activations_hold_over_the_whole_range_and_keep_nan():
    x = torch.cat([torch.linspace(-120, 120, 9601), torch.tensor([-1e9, 1e9, torch.nan])])[:, None]
    one, gate_up = torch.ones(1, 1), torch.cat([x, torch.ones_like(x)], 1)
    for actual, exact in (
        (c_ops.gated_activation(gate_up), F.silu(x.double())),
        (c_ops.gated_activation(gate_up, gelu=True), F.gelu(x.double(), approximate="tanh")),
        (c_ops.linear_gelu(x, c_ops.pack_weight(one), one[0] * 0), F.gelu(x.double())),
    ):
        torch.testing.assert_close(actual, exact.float(), atol=1e-6, rtol=1e-6, equal_nan=True)


@pytest.mark.parametrize("soft_cap", [0.5, 4.0, 50.0, 5e3, 1e6])
def test_a_soft_cap_of_any_size_matches_float64(soft_cap, draw):
    q, kv = 3 * draw.normal(64, 1, 16), LayerKV(draw.normal(64, 1, 16), draw.normal(64, 1, 16), 0, 0)
    layout = unpacked(draw, [[0, 64, 0, 0]], range(64))
    scores = soft_cap * torch.tanh(q[:, 0].double() @ kv.keys[:, 0].double().T / 4 / soft_cap)
    exact = (scores + torch.full((64, 64), -torch.inf).triu(1)).softmax(-1) @ kv.values[:, 0].double()
    torch.testing.assert_close(c_ops.tree_attention(q, kv, layout, None, soft_cap)[:, 0], exact.float())


@pytest.mark.parametrize(
    "damage",
    [lambda whole: b"", lambda whole: whole[: len(whole) // 2], lambda whole: whole[:4096] + bytes(len(whole) - 4096)],
    ids=["empty", "cut short", "zeroed"],
)
def test_a_damaged_library_in_the_cache_is_built_again_and_once(damage, tmp_path, monkeypatch):
    built, builds = Path(library.load()._name), []
    (cached := tmp_path / "sidebranch" / built.name).parent.mkdir()
    cached.write_bytes(damage(built.read_bytes()))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    # A copy stands in for gcc, which takes seconds.
    monkeypatch.setattr(library.subprocess, "run", lambda command, **_: builds.append(shutil.copy(built, command[-1])))
    for _ in range(2):
        loaded = library.load.__wrapped__()
        assert (loaded._name, len(builds)) == (str(cached), 1)
    monkeypatch.setattr(library, "load", lambda: loaded)
    assert error_against_reference("tree_attention", c_ops, SIZES["even"], CPU, torch.float32) < 2e-5


@pytest.mark.parametrize(
    ("opened", "mode", "is_loaded"),
    [
        ("file", 0o755, True),
        ("file", 0o757, False),
        ("folder", 0o777, False),
        ("folder", 0o1777, False),
        ("folder", 0o770, False),
        ("parent", 0o777, False),
        ("parent", 0o1777, True),
        ("owner", 0o755, False),
    ],
)
def test_a_library_that_another_user_could_have_written_is_not_loaded(opened, mode, is_loaded, tmp_path, monkeypatch):
    built, builds = Path(library.load()._name), []
    (cached := tmp_path / "home/sidebranch" / built.name).parent.mkdir(parents=True)
    shutil.copy(built, cached)
    {"folder": cached.parent, "parent": cached.parents[1]}.get(opened, cached).chmod(mode)
    if opened == "owner":
        if os.geteuid():
            pytest.skip("only root can give a file to another user")
        os.chown(cached, 12345, 12345)
    monkeypatch.setattr(cache, "_is_own_group", lambda _: False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(library.subprocess, "run", lambda command, **_: builds.append(shutil.copy(built, command[-1])))
    loaded = library.load.__wrapped__()
    assert len(builds) == (not is_loaded)
    assert (loaded._name == str(cached)) == (is_loaded or opened in ("file", "owner"))


@pytest.mark.parametrize("pool", ["keys", "values"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_passes_nan_on(pool, dtype, draw):
    q, kv, layout = tree_inputs(c_ops, HeadShape(2, 1, 16), draw)
    kv = replace(kv, keys=kv.keys.to(dtype), values=kv.values.to(dtype))
    getattr(kv, pool)[kv.rows(layout.paths[0])] = torch.nan
    assert c_ops.tree_attention(q, kv, layout)[:129].isnan().all()


def test_a_tensor_that_c_would_misread_is_refused(draw):
    x, weight = draw.normal(4, 4), draw.normal(4, 4)
    for wrong in (x.T, x.double()):
        with pytest.raises(TypeError, match="a C kernel got"):
            c_ops.linear(wrong, c_ops.pack_weight(weight))
    with pytest.raises(ValueError, match="packed"):
        c_ops.linear(x, weight)

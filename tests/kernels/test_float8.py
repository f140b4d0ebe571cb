"""The FP8 kernels against their reference, and the reference against the format's own definition."""

import numpy as np
import pytest
import torch

from sidebranch_kernels import Float8, HeadShape, torch_ops
from sidebranch_kernels.cases import FLOAT8_CASES, TOLERANCE, Sizes, error_against_reference
from tests.kernels.test_triton_ops import EVEN, RAGGED

CPU = torch.device("cpu")


@pytest.fixture
def simulator(triton_device, monkeypatch):
    if triton_device != "cpu":
        pytest.skip("this machine has a real GPU")
    from tests.cuda import float8

    float8.install(monkeypatch)
    return float8


@pytest.fixture
def ops(triton_device, request):
    from sidebranch_kernels import triton_ops

    if triton_device == "cpu":
        request.getfixturevalue("simulator")
    elif torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    return triton_ops


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("sizes", [RAGGED, EVEN], ids=["ragged", "even"])
@pytest.mark.parametrize("name", FLOAT8_CASES)
def test_a_kernel_matches_its_reference(name, sizes, ops, cpu_ops, triton_device):
    """Only the matmul rounds to bfloat16, so the quantising kernels are held to float32's tolerance."""
    allowed = TOLERANCE[torch.bfloat16 if name == "linear_float8" else torch.float32]
    assert error_against_reference(name, ops, sizes, torch.device(triton_device), torch.bfloat16) < allowed
    assert error_against_reference(name, cpu_ops, sizes, CPU, torch.float32) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("name", ["quantise", "gated_activation_float8"])
def test_a_row_of_several_blocks_has_one_scale(name, ops, triton_device, monkeypatch):
    monkeypatch.setattr("sidebranch_kernels.triton_ops.float8._LARGEST_BLOCK", 32)
    sizes = Sizes(HeadShape(5, 1, 24), hidden=0, intermediate=112, vocabulary=0)
    assert error_against_reference(name, ops, sizes, torch.device(triton_device), torch.bfloat16) < 2e-5


def test_quantising_gives_the_references_bits(ops, triton_device):
    x = (random(40, 200) * random(40, 1, seed=1).mul(8).exp()).bfloat16()
    found, expected = ops.quantise(x.to(triton_device)), torch_ops.quantise(x)
    assert torch.equal(found.values.cpu().view(torch.uint8), expected.values.view(torch.uint8))
    assert torch.equal(found.scales.cpu(), expected.scales)
    assert (expected.values.float().abs().amax(1) == 448).all()
    assert ((expected.dequantised() - x).abs() <= x.abs() / 16 + expected.scales * 2**-10).all()


@pytest.mark.parametrize("fault", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_spoils_its_whole_row_and_no_other(fault, ops, cpu_ops, triton_device):
    x = random(3, 64)
    x[1, 40] = fault
    x[2] = 0
    for kernels, device, dtype in (
        (ops, triton_device, torch.bfloat16),
        (torch_ops, "cpu", torch.bfloat16),
        (cpu_ops, "cpu", torch.float32),
    ):
        rows = x.to(device, dtype)
        weight = kernels.pack_float8(torch_ops.quantise(random(16, 64).to(device)))
        for quantised in (
            kernels.quantise(rows),
            kernels.add_rms_norm_float8(rows, torch.zeros(3, 64, device=device), torch.ones(64, device=device), 1e-5),
            kernels.gated_activation_float8(rows.repeat(1, 2)),
        ):
            y = kernels.linear_float8(quantised, weight, None, dtype)
            assert y.isfinite().sum(1).tolist() == [16, 0, 16]
            assert not y[2].any()


def test_the_comparison_notices_a_kernel_that_rounds_toward_zero():
    class Truncating:
        def gated_activation_float8(self, gate_up, gelu):
            exact = torch_ops.gated_activation(gate_up.float(), gelu)
            scales = torch_ops.quantise(exact).scales
            truncated = ((exact / scales).view(torch.int32) & -(1 << 20)).view(torch.float32)
            return Float8(truncated.to(torch.float8_e4m3fn), scales)

    error = error_against_reference("gated_activation_float8", Truncating(), RAGGED, CPU, torch.bfloat16)
    assert error > TOLERANCE[torch.bfloat16]


def test_the_simulated_rounding_is_torchs_within_range_and_saturates_beyond(simulator):
    values = torch.arange(1 << 16).short().view(torch.bfloat16).float()
    values = values[values.abs() <= 448]
    assert np.array_equal(simulator.to_codes(values.numpy()), values.to(torch.float8_e4m3fn).view(torch.uint8).numpy())
    assert simulator.to_codes(np.array([500, np.inf, -np.inf, np.nan])).tolist() == [0x7E, 0x7E, 0xFE, 0x7F]


@pytest.mark.parametrize(
    ("outputs", "inputs", "options", "cause"),
    [
        (24, 32, {}, "divisible by 16"),
        (32, 24, {}, "divisible by 16"),
        (32, 32, {"dtype": torch.float32}, "bfloat16 result"),
        (32, 32, {"bias": torch.ones(32)}, "bfloat16 bias"),
    ],
)
def test_the_simulated_matmul_refuses_what_cuda_refuses(outputs, inputs, options, cause, simulator, ops):
    with pytest.raises(RuntimeError, match=cause):
        ops.linear_float8(torch_ops.quantise(random(3, inputs)), torch_ops.quantise(random(outputs, inputs)), **options)

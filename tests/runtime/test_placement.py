import pytest
import torch

import sidebranch
from sidebranch import InputError
from sidebranch.runtime.placement import Placement, _cpu_kernels, choose_placement
from sidebranch_kernels import numba_ops, processor, torch_ops
from testing import reference


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_a_cpu_defaults_to_float32(no_gpu):
    assert choose_placement("auto", "auto", "auto") == Placement(torch.device("cpu"), torch.float32, "torch")


@pytest.fixture
def first_use():
    """Forgets which kernels this process has chosen for a CPU."""
    if not processor.suits(torch.device("cpu"), torch.float32):
        pytest.skip("the CPU kernels cannot run here")
    _cpu_kernels.cache_clear()
    yield
    _cpu_kernels.cache_clear()


@pytest.mark.filterwarnings("error")
def test_the_cpu_kernels_need_no_compiler_ignore_a_trainers_settings_and_do_not_serve_float16(first_use, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with torch.autocast("cpu"), torch.device("meta"):
        assert choose_placement("cpu", "auto", "auto").ops is numba_ops
        assert choose_placement("cpu", "bfloat16", "auto").ops is numba_ops
    assert choose_placement("cpu", "float16", "auto").ops is torch_ops


@pytest.mark.parametrize("name", ["linear", "tree_attention"])
@pytest.mark.parametrize(("factor", "cause"), [(1.001, "differ"), (torch.nan, "differ"), (None, "unsupported operand")])
def test_if_a_cpu_kernel_fails_the_references_score_after_a_warning(
    name, factor, cause, first_use, checkpoint, monkeypatch
):
    kernel = getattr(numba_ops, name)
    monkeypatch.setattr(numba_ops, name, lambda *arguments: kernel(*arguments) * factor)
    with pytest.warns(UserWarning, match=f"slower, since the CPU kernels cannot be used: .*{cause}"):
        reward = sidebranch.load(checkpoint(), device="cpu")
    monkeypatch.setattr(processor, "has_bfloat16_instructions", lambda: True)
    assert [runner.gains_from_bfloat16 for runner in reward.engine.runners] == [False]
    scores = reward.score("river?", ["yes", "no"])
    assert scores == pytest.approx(reference.scalar_scores(checkpoint(), ["river?"] * 2, ["yes", "no"]), abs=1e-4)


def test_a_gpu_defaults_to_triton_in_bfloat16(monkeypatch, triton_device):
    monkeypatch.setattr("sidebranch.runtime.placement._is_interpreted", lambda: False)
    for name, value in (("is_available", True), ("current_device", 0), ("get_device_capability", (9, 0))):
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    assert choose_placement("auto", "auto", "auto") == Placement(torch.device("cuda:0"), torch.bfloat16, "triton")


@pytest.mark.parametrize(
    ("asked", "rank", "visible", "current", "chosen"),
    [
        ("auto", "2", 4, 0, 2),
        ("auto", "2", 1, 0, 0),  # The launcher shows each process only its GPU.
        ("auto", "2", 4, 3, 3),  # The program has chosen already.
        ("auto", "-1", 4, 0, 0),
        ("auto", "", 4, 0, 0),
        ("cuda", "2", 4, 0, 0),
        ("cuda:1", "2", 4, 0, 1),
    ],
)
def test_each_rank_takes_its_gpu_unless_another_was_chosen(asked, rank, visible, current, chosen, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", rank)
    for name, value in (("is_available", True), ("device_count", visible), ("current_device", current)):
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    assert choose_placement(asked, "auto", "torch").device == torch.device("cuda", chosen)


def test_a_worker_that_sees_no_gpu_is_told_why(no_gpu, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(InputError, match=r"sees no GPU.*CUDA_VISIBLE_DEVICES is ''"):
        choose_placement("cuda", "auto", "auto")


@pytest.mark.parametrize(
    ("interpreted", "dtype", "cause"),
    [(True, "bfloat16", "bfloat16 wrongly"), (False, "float32", "TRITON_INTERPRET=1")],
)
def test_triton_on_a_cpu_needs_the_interpreter_and_not_bfloat16(interpreted, dtype, cause, monkeypatch, triton_device):
    monkeypatch.setattr("sidebranch.runtime.placement._is_interpreted", lambda: interpreted)
    with pytest.raises(InputError, match=cause):
        choose_placement("cpu", dtype, "triton")


@pytest.mark.parametrize(
    "choices", [("tpu", "auto", "auto"), ("cuda:x", "auto", "auto"), ("cpu", "int8", "auto"), ("cpu", "auto", "onnx")]
)
def test_an_unknown_choice_lists_the_known_ones(choices):
    with pytest.raises(InputError, match=r"must be .*auto"):
        choose_placement(*choices)

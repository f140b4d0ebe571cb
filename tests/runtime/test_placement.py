import pytest
import torch

import sidebranch
from sidebranch import InputError
from sidebranch.runtime.placement import Placement, _builds_c_kernels, choose_placement
from sidebranch_kernels import c_ops, torch_ops
from sidebranch_kernels.c_ops import library
from testing import reference


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_a_cpu_defaults_to_float32(no_gpu):
    assert choose_placement("auto", "auto", "auto") == Placement(torch.device("cpu"), torch.float32, "torch")


@pytest.fixture
def restart(monkeypatch, tmp_path):
    """Starts from an empty cache folder. Calling it forgets what this process has loaded."""
    if not library.suits(torch.device("cpu"), torch.float32):
        pytest.skip("the C kernels are for x86 Linux")

    def forget():
        library.load.cache_clear()
        _builds_c_kernels.cache_clear()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    forget()
    yield forget
    forget()


def test_the_c_kernels_are_built_once_and_do_not_serve_float16(restart, monkeypatch):
    assert choose_placement("cpu", "auto", "auto").ops is c_ops
    assert choose_placement("cpu", "bfloat16", "auto").ops is c_ops
    assert choose_placement("cpu", "float16", "auto").ops is torch_ops
    restart()
    monkeypatch.setenv("PATH", "")
    assert choose_placement("cpu", "auto", "auto").ops is c_ops


@pytest.mark.parametrize("home", ["not a folder", "none"])
def test_a_cache_that_cannot_be_written_is_no_obstacle(home, restart, tmp_path, monkeypatch):
    (tmp_path / "sidebranch").touch()
    if home == "none":
        monkeypatch.delenv("XDG_CACHE_HOME")
        monkeypatch.setattr("os.path.expanduser", lambda path: path)
    assert choose_placement("cpu", "auto", "auto").ops is c_ops


def test_without_a_compiler_the_twins_score_after_a_warning(restart, checkpoint, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.warns(UserWarning, match="slower, since gcc could not build"):
        scores = sidebranch.load(checkpoint(), device="cpu").score("river?", ["yes", "no"])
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

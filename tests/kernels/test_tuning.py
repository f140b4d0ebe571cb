"""The store of tuned choices, and the kernels under every choice that tuning can make."""

import json
import os
import sysconfig
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from sidebranch_kernels import HeadShape, cache, tuning
from sidebranch_kernels.cases import TOLERANCE, Sizes, error_against_reference
from sidebranch_kernels.tuning import Key, chosen, keep, read_choices_again, trying

SHAPE = HeadShape(4, 2, 16)
KEY = Key("tree_attention", SHAPE, torch.bfloat16)
WIDE = (128, 64, 8, 3)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, triton_device):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    read_choices_again()
    yield tmp_path / "sidebranch"
    read_choices_again()


@pytest.fixture
def stored(folder):
    keep(KEY, WIDE)
    [file] = folder.iterdir()
    return file


def tile_rows(shape=SHAPE, dtype=torch.bfloat16):
    """Returns the rows of a tile as a new process would choose them."""
    from sidebranch_kernels import triton_ops

    read_choices_again()
    return triton_ops.tile_rows(shape, dtype) * shape.group


def test_a_choice_holds_only_for_its_shape_dtype_gpu_and_versions(stored, monkeypatch):
    assert tile_rows() == 128
    assert (tile_rows(HeadShape(2, 1, 16)), tile_rows(dtype=torch.float16)) == (64, 64)
    with monkeypatch.context() as patch:
        patch.setattr(tuning, "_current_device", lambda: 0)
        patch.setattr(torch.cuda, "get_device_name", lambda _: "Another GPU")
        assert tile_rows() == 64
    monkeypatch.setattr(tuning, "software_version", cache.software_version.__wrapped__)
    (stored.parent / "kernel.py").write_text("# Other kernels")
    changes = {"torch.__version__": "9", "triton.__version__": "9", f"{cache.__name__}.__file__": str(stored)}
    for name, value in changes.items():
        assert tile_rows() == 128
        with monkeypatch.context() as patch:
            patch.setattr(name, value)
            assert tile_rows() == 64


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: b"",
        lambda text: text[:-9],
        lambda text: b"\xff\x00\x01",
        lambda text: b"[128, 64, 8, 3]",
        lambda text: text.replace(b"Triton", b"an older Triton"),
        *(
            lambda text, choice=choice: json.dumps(json.loads(text) | {"choice": choice}).encode()
            for choice in ([128, 64], [128, 48, 8, 3], [128.0, 64, 8, 3], [[128], 64, 8, 3], "128", None)
        ),
    ],
)
def test_a_damaged_or_stale_file_is_ignored_and_then_replaced(damage, stored):
    stored.write_bytes(damage(stored.read_bytes()))
    assert tile_rows() == 64
    keep(KEY, WIDE)
    assert tile_rows() == 128


@pytest.mark.parametrize("fault", ["open file", "open folder", "link", "pipe"])
def test_a_file_that_another_user_could_have_written_is_ignored(fault, stored):
    if fault.startswith("open"):
        (stored if fault == "open file" else stored.parent).chmod(0o777)
    else:
        moved = stored.rename(stored.with_name("moved"))
        stored.symlink_to(moved) if fault == "link" else os.mkfifo(stored, 0o600)
    assert tile_rows() == 64


def test_a_write_that_fails_leaves_the_earlier_choice(stored, monkeypatch):
    def fill_the_disk(path, text):
        path.write_bytes(text[:20].encode())
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_text", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        keep(KEY, (64, 64, 8, 3))
    assert (tile_rows(), list(stored.parent.iterdir())) == (128, [stored])


def test_a_running_process_keeps_the_choice_that_its_models_were_loaded_with(stored):
    assert chosen(KEY) == WIDE
    keep(KEY, ())
    with trying(KEY, ()):
        assert chosen(KEY) == ()
    assert chosen(KEY) == WIDE
    assert tile_rows() == 64


def test_no_candidate_splits_a_group_of_heads():
    from sidebranch.benchmark.tuning import TILINGS

    for kernel in ("tree_attention", "decode_attention"):
        assert {tiling.rows for tiling in TILINGS[kernel](HeadShape(71, 1, 64), torch.bfloat16)} == {128}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("kernel", ["tree_attention", "decode_attention", "packed_attention", "token_log_prob"])
def test_every_candidate_matches_the_reference(kernel, dtype, triton_device):
    from sidebranch.benchmark.tuning import TILINGS
    from sidebranch_kernels import triton_ops

    sizes = Sizes(HeadShape(1, 1, 16), hidden=16, intermediate=0, vocabulary=300)
    key = Key(kernel, sizes.hidden if kernel == "token_log_prob" else sizes.attention, dtype)
    for tiling in TILINGS[kernel](key.shape, dtype):
        with trying(key, tiling.sizes):
            error = error_against_reference(kernel, triton_ops, sizes, torch.device(triton_device), dtype)
        assert error < TOLERANCE[dtype], tiling


def test_a_missing_compiler_or_header_is_named_only_if_triton_cannot_start(tmp_path, monkeypatch):
    from sidebranch_kernels.triton_ops import target

    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(sysconfig, "get_paths", lambda _: {"include": str(tmp_path)})
    assert target.missing_build_tool() is None
    monkeypatch.setattr(target, "chip", Mock(side_effect=RuntimeError))
    assert "a C compiler, and found no no-such-compiler" in target.missing_build_tool()
    monkeypatch.setenv("CC", "sh")
    assert f"Python.h, which is not in {tmp_path}" in target.missing_build_tool()
    (tmp_path / "Python.h").touch()
    assert target.missing_build_tool() is None

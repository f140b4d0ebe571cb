"""A step's long runs on torch's variable-length attention, against the reference kernel."""

import numpy as np
import pytest
import torch

from sidebranch.runtime.long_runs import long_run_error, split_runs
from sidebranch_kernels import HeadShape, long_runs
from sidebranch_kernels.cases import TOLERANCE
from sidebranch_kernels.tuning import LONG_RUNS, Key, trying
from testing import flash_attention


def test_only_a_run_that_is_long_for_its_prefix_is_split_off():
    # Each run is (row, length, position, path).
    runs = np.array([[0, 4, 0, 0], [4, 3, 2, 4], [7, 4, 13, 9], [11, 5, 1, 26]], np.int32)
    paths = 100 + np.arange(32, dtype=np.int32)
    (rows, slots, query_starts, key_starts), (short_runs, _) = split_runs(runs, paths, 8, threshold=4)
    assert rows.tolist() == [0, 1, 2, 3, 11, 12, 13, 14, 15]
    assert slots.tolist() == [*range(100, 104), *range(126, 132)]
    assert (query_starts.tolist(), key_starts.tolist()) == ([0, 4, 9], [0, 4, 10])
    assert short_runs.tolist() == runs[1:3].tolist()
    assert split_runs(runs, paths, 8, threshold=6) is None
    assert split_runs(runs, paths, 8, threshold=None) is None


@pytest.mark.slow
def test_the_check_passes_torchs_attention_and_notices_a_mask_that_starts_at_the_first_key(triton_device, monkeypatch):
    from sidebranch_kernels import triton_ops

    flash_attention.install()
    shape, dtype = HeadShape(4, 2, 16), torch.bfloat16
    with trying(Key(LONG_RUNS, shape, dtype), long_runs.LENGTHS[:1]):
        assert long_run_error(triton_ops, shape, torch.device(triton_device), dtype) < TOLERANCE[dtype]
        if triton_device == "cpu":
            monkeypatch.setattr(flash_attention, "causal_lower_right", torch.nn.attention.bias.causal_upper_left)
            assert long_run_error(triton_ops, shape, torch.device("cpu"), dtype) > 0.5


def test_short_runs_on_either_side_of_a_long_one_get_separate_tiles():
    prefix = np.arange(100, 164, dtype=np.int32)
    runs = np.array([[0, 2, 64, 0], [2, 40, 64, 66], [42, 2, 64, 170], [44, 2, 64, 236]], np.int32)
    paths = np.concatenate([[*prefix, *range(row, row + length)] for row, length, _, _ in runs]).astype(np.int32)
    _, (_, tiles) = split_runs(runs, paths, 8, threshold=40)
    assert sorted(tiles.entries[:, :2].tolist()) == [[0, 1], [1, 3]]

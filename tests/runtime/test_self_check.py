from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from sidebranch import ModelError
from sidebranch.models.families import describe_decoder
from sidebranch.runtime.placement import Placement
from sidebranch.runtime.self_check import check_kernels_once
from testing import tiny


def test_a_wrong_kernel_stops_first_use_and_a_pass_is_remembered_for_that_device(triton_device, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    placement = Placement(torch.device(triton_device), torch.float32, "triton")
    model = describe_decoder(tiny.make_model("mistral").config)
    check_kernels_once(placement, model, "first GPU")

    right = placement.ops.add_rms_norm
    monkeypatch.setattr(placement.ops, "add_rms_norm", lambda *arguments: right(*arguments) * 1.01)
    check_kernels_once(placement, model, "first GPU")
    for _ in range(2):
        with pytest.raises(ModelError, match=r"add_rms_norm differs .* second GPU; use --backend torch"):
            check_kernels_once(placement, model, "second GPU")

    monkeypatch.setattr(placement.ops, "add_rms_norm", lambda *_: 1 / 0)
    with pytest.raises(ModelError, match=r"add_rms_norm failed .*--backend torch"):
        check_kernels_once(placement, model, "third GPU")


@pytest.mark.parametrize("cache", ["none", "open to others"])
def test_with_no_private_cache_the_check_runs_each_time(cache, triton_device, tmp_path, monkeypatch):
    tmp_path.chmod(0o777)
    monkeypatch.setenv("XDG_CACHE_HOME", "" if cache == "none" else str(tmp_path))
    monkeypatch.setattr(Path, "home", Mock(side_effect=RuntimeError("Could not determine home directory.")))
    monkeypatch.setattr("sidebranch.runtime.self_check.error_against_reference", compare := Mock(return_value=0.0))
    placement = Placement(torch.device(triton_device), torch.float32, "triton")
    for _ in range(2):
        compare.reset_mock()
        check_kernels_once(placement, describe_decoder(tiny.make_model("llama").config), "GPU")
        assert compare.called

"""What a GPU's default dtype and a trainer's settings may not do to a score."""

import sys
from types import ModuleType

import numpy as np
import pytest
import torch

import sidebranch
from testing import tiny
from tests.cuda.models import JOB, ONE_LAYER


@pytest.mark.filterwarnings("ignore:.*runs in float32")
def test_a_light_lora_is_a_dpo_policy_in_float32_unless_the_user_names_a_dtype(checkpoint, tmp_path, card):
    with card.outside():
        base = checkpoint(head=False, **ONE_LAYER)
        adapter = tiny.save_adapter(tmp_path, base, scale=0.01)
        expected = sidebranch.load(adapter, reference=base, device="cpu").score(*JOB)
    assert sidebranch.load(adapter, reference=base).score(*JOB) == pytest.approx(expected, abs=1e-4)
    narrow = sidebranch.load(adapter, reference=base, dtype="bfloat16")
    assert [runner.model.dtype for runner in narrow.engine.runners] == [torch.bfloat16] * 2
    assert np.abs(narrow.score(*JOB) - expected).max() < 0.2


def test_graphs_go_once_torch_compile_may_free_their_workspaces(checkpoint, card, monkeypatch):
    reward = sidebranch.load(checkpoint(**ONE_LAYER), dtype="float32")
    expected, *_ = (reward.score(*JOB) for _ in range(3))
    replays = card.replays
    monkeypatch.setitem(sys.modules, "torch._inductor.cudagraph_trees", ModuleType("cudagraph_trees"))
    with pytest.warns(UserWarning, match="without CUDA graphs.*torch.compile"):
        assert reward.score(*JOB) == pytest.approx(expected, abs=1e-4)
    assert card.replays == replays > 0

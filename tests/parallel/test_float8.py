"""A split model in float8, against transformers with the same rounding."""

import numpy as np
import pytest
import torch

from sidebranch.planning.request import next_token_request
from testing import float8, reference, tiny
from tests.models.test_float8 import SEQUENCES, assert_same_rounding, load_with_only_fp8_rounding, log_probs, run

pytestmark = pytest.mark.slow

_SIZES = {"head_dim": 16, "intermediate_size": 96}  # Half of each is a multiple of 16.
_ROW_PARALLEL = ("o_proj", "down_proj")


def _rounded_by_halves(x):
    return torch.cat([float8.rounded(half) for half in x.chunk(2, -1)], -1)


@pytest.mark.usefixtures("load")
@pytest.mark.parametrize("stored", [None, "channel", "tensor"])
def test_each_rank_scales_its_own_slices_unless_the_checkpoint_has_scales(stored, checkpoint, tmp_path):
    source = checkpoint(head=False, **_SIZES)
    folder = float8.save_quantised(tmp_path / "fp8", source, stored) if stored else source
    model = reference.language_model(source)
    float8.with_rounding(model, stored or "channel", () if stored else _ROW_PARALLEL, _ROW_PARALLEL)
    for name, layer in model.named_modules():
        if name.endswith(_ROW_PARALLEL):
            layer.register_forward_pre_hook(lambda _, inputs: _rounded_by_halves(inputs[0]))
            if not stored:
                layer.weight.data = _rounded_by_halves(layer.weight.data)

    reward = load_with_only_fp8_rounding(folder, reference="none", tensor_parallel=2)
    assert reward.paths == ["native, on our own layers, with FP8 matmuls; split over 2 ranks"]
    found = np.array(run(reward, [next_token_request(ids, 1) for ids in SEQUENCES]))
    assert_same_rounding(found, log_probs(model))


def test_scores_are_as_near_to_float32_as_in_one_process(load, checkpoint):
    folder = checkpoint(**_SIZES)
    job = tiny.candidates(prompts=16)
    exact = reference.scalar_scores(folder, *job)
    rewards = [load(folder, dtype="float8", tensor_parallel=ranks) for ranks in (1, 2)]
    whole, split = (reward.score(*job) for reward in rewards)
    # The scores differ, so a resumed job must not mix the two.
    assert len({reward.describe().fingerprint for reward in rewards}) == 2
    assert 0.01 < np.abs(split - exact).mean() < 1.5 * np.abs(whole - exact).mean()

"""A mixture of experts on the simulated card: where it replays as a graph, and how much memory a step takes."""

import numpy as np
import pytest
import torch

import sidebranch
from tests.cuda.models import JOB, PLAIN

SIZES = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.mark.parametrize(
    ("name", "capability", "dtype", "replays"),
    [
        ("qwen3_moe", (9, 0), "bfloat16", True),
        ("qwen3_moe", (8, 0), "bfloat16", False),
        ("qwen3_moe", (9, 0), "float32", False),
        ("gpt_oss", (9, 0), "bfloat16", True),
    ],
)
def test_experts_replay_as_a_graph_where_the_grouped_matmul_is_one_kernel(
    name, capability, dtype, replays, family, card, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
    options = {"reference": "none", "chat_template": PLAIN}
    with card.outside():
        folder = family(name, **SIZES)
        expected = sidebranch.load(folder, device="cpu", **options).score(*JOB)
    reward = sidebranch.load(folder, dtype=dtype, **options)
    scores = reward.score(*JOB)
    assert bool(card.replays) == replays, reward.paths
    assert scores == pytest.approx(expected, abs=0.1 if dtype == "bfloat16" else 1e-4)
    np.testing.assert_array_equal(scores, sidebranch.load(folder, dtype=dtype, graphs=False, **options).score(*JOB))


def test_no_step_copies_an_experts_weights_for_each_token(family, card, monkeypatch):
    """With an A100's bandwidth, transformers itself would choose that implementation for a small step."""
    properties = torch.cuda.get_device_properties(0)
    properties.memory_clock_rate, properties.memory_bus_width = 1_593_000, 5120
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: properties)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (8, 0))
    with card.outside():
        folder = family("qwen3_moe", moe_intermediate_size=1024, **SIZES)
    reward = sidebranch.load(folder, reference="none", chat_template=PLAIN)
    weights = card.peak = card.used
    reward.score(*JOB)
    assert card.peak < 2 * weights

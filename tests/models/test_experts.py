"""Our implementation of a layer of experts, against transformers' loop over the experts."""

import copy
from functools import partial
from unittest.mock import patch

import pytest
import torch
import transformers

from sidebranch.models.hosted.experts import find_fused_experts, use_grouped_experts
from sidebranch.models.hosted.layers import use_our_kernels
from sidebranch.models.hosted.survey import ROWS
from sidebranch_kernels import torch_ops
from testing.families import tiny_config


@pytest.mark.parametrize(
    ("name", "options", "is_fused"),
    [
        ("qwen3_moe", {}, True),
        ("mixtral", {"hidden_act": "gelu_pytorch_tanh"}, True),
        ("qwen3_moe", {"hidden_act": "relu"}, True),
        ("gpt_oss", {}, False),
    ],
)
def test_a_layer_of_experts_gives_the_values_of_a_loop_over_them(name, options, is_fused):
    torch.manual_seed(0)
    ours = transformers.AutoModel.from_config(tiny_config(name, initializer_range=0.3, **options)).requires_grad_(False)
    theirs = copy.deepcopy(ours)
    theirs.set_experts_implementation("eager")
    use_grouped_experts(ours, torch_ops)
    assert find_fused_experts(ours) == ({4} if is_fused else set())
    assert ours.config._experts_implementation != "auto"
    weights, choices = torch.rand(50, 4).topk(2)
    x = torch.randn(50, 64)
    found, wanted = (model.layers[0].mlp.experts(x, choices, weights) for model in (ours, theirs))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(("activation", "is_ours"), [("silu", True), ("gelu_new", True), ("quick_gelu", False)])
def test_bfloat16_does_not_hide_another_activation(activation, is_ours):
    config = tiny_config("qwen3_moe", hidden_act=activation)
    model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    with patch.object(torch_ops, "gated_activation", wraps=torch_ops.gated_activation) as ours:
        use_grouped_experts(model, torch_ops)
        ours.reset_mock()
        model(torch.arange(5)[None])
    assert ours.called == is_ours


@pytest.mark.parametrize("name", ["llama", "phi3"])
@pytest.mark.parametrize(("activation", "is_ours"), [("silu", True), ("gelu_new", True), ("gelu", False)])
def test_nor_in_a_dense_mlp(name, activation, is_ours):
    config = tiny_config(name, hidden_act=activation)
    model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    run = partial(model, torch.arange(ROWS)[None])
    use_our_kernels(model, torch_ops, run)
    with patch.object(torch_ops, "linear_gated", wraps=torch_ops.linear_gated) as ours:
        run()
    assert ours.called == is_ours

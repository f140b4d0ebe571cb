"""Quantised checkpoints that transformers loads, against transformers on the same files."""

import json

import pytest
import torch
import transformers

import sidebranch
from testing import sweep, tiny

pytest.importorskip("torchao", reason=".ci/run installs the quantisers, from .ci/quantisers.txt")

HEADS = ("score", "lm_head")
SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4}


def load(folder, **options):
    [name] = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(transformers, name).from_pretrained(folder, dtype=torch.float32, **options)


def with_torchao(source, folder, scheme):
    from torchao import quantization

    config = transformers.TorchAoConfig(getattr(quantization, scheme)(), modules_to_not_convert=list(HEADS))
    return tiny.save(folder, load(source, quantization_config=config))


def with_compressed_tensors(source, folder, scheme):
    """Rounds each weight to the nearest of its row's levels, as llm-compressor does with no calibration data."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = load(source)
    apply_quantization_config(model, QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=list(HEADS)))
    for layer in (layer for layer in model.modules() if hasattr(layer, "weight_scale")):
        layer.weight_scale.data[:] = layer.weight.abs().amax(1, keepdim=True) / 127
    (compressor := ModelCompressor.from_pretrained_model(model)).compress_model(model)
    compressor.update_config(tiny.save(folder, model))
    return folder


@pytest.mark.parametrize(
    ("quantise", "kind"), [(with_torchao, "Int8WeightOnlyConfig"), (with_compressed_tensors, "W8A16")]
)
def test_a_quantised_model_is_hosted(quantise, kind, checkpoint, tmp_path):
    policy = quantise(original := checkpoint(head=False, **SIZES), tmp_path / "policy", kind)
    reward = sidebranch.load(policy, reference="none", dtype="float32")
    assert reward.paths[0].startswith("hosted")
    assert sweep.log_prob_error(reward, sweep.exact_log_probs(policy)) < 1e-4
    assert 1e-3 < sweep.log_prob_error(reward, sweep.exact_log_probs(original)) < 0.5
    assert sweep.head_error(quantise(checkpoint(**SIZES), tmp_path / "classifier", kind)) < 1e-4

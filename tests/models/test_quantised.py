"""Quantised checkpoints that transformers loads, against transformers on the same files."""

import json

import pytest
import torch
import transformers

import sidebranch
from sidebranch.benchmark.check import check_model
from testing import float8, sweep, tiny
from tests.models.test_float8 import assert_same_rounding, log_probs, our_log_probs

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


def with_compressed_tensors(source, folder, scheme, ignore=()):
    """Rounds each weight to its nearest level, as llm-compressor does with no calibration data."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = load(source)
    apply_quantization_config(model, QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=[*HEADS, *ignore]))
    for layer in (layer for layer in model.modules() if hasattr(layer, "weight_scale")):
        peaks = layer.weight.abs().amax(1, keepdim=True) if len(layer.weight_scale) > 1 else layer.weight.abs().max()
        layer.weight_scale.data[:] = peaks / (448 if scheme.startswith("FP8") else 127)
        if hasattr(layer, "input_scale"):
            layer.input_scale.data[:] = 0.02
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


@pytest.mark.parametrize("scheme", ["FP8_DYNAMIC", "FP8"])
def test_an_fp8_checkpoint_is_native_in_float8_and_hosted_otherwise(scheme, checkpoint, tmp_path):
    folder = with_compressed_tensors(checkpoint(head=False, **SIZES), tmp_path, scheme, ["re:.*0.mlp.down_proj"])
    log_probs(model := load(folder))  # The first call unpacks the weights.
    for layer in (layer for layer in model.modules() if hasattr(layer, "input_scale")):
        # We give each token its own scale, in place of the stored one.
        layer.quantization_scheme.input_activations = None
        layer.register_forward_pre_hook(lambda _, inputs: float8.rounded(inputs[0]))
    assert_same_rounding(our_log_probs(folder), log_probs(model))
    assert "an FP8 checkpoint only with" in sidebranch.load(folder, reference="none", dtype="bfloat16").paths[0]


def test_check_gives_a_verdict_on_an_fp8_checkpoint(checkpoint, tmp_path):
    folder = with_compressed_tensors(checkpoint(**SIZES), tmp_path, "FP8_DYNAMIC")
    assert next(check_model({"model": folder, "dtype": "float8", "device": "cpu", "max_length": 100})).holds


def test_block_scales_are_refused_in_float8(checkpoint, tmp_path):
    with pytest.raises(sidebranch.ModelError, match="a scale for each block"):
        sidebranch.load(with_compressed_tensors(checkpoint(**SIZES), tmp_path, "FP8_BLOCK"), dtype="float8")

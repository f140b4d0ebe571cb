"""FP8 checkpoints in compressed-tensors' layout, and transformers with FP8's rounding. Nothing here uses sidebranch."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

FLOAT8 = torch.float8_e4m3fn


def split(x, per_tensor=False):
    """Returns FP8 values and their scales: [rows, 1], or [1] for the whole tensor."""
    scales = (x.abs().max()[None] if per_tensor else x.abs().amax(-1, keepdim=True)) * (1 / 448)
    # A division could round a weight at a tie the other way, which would change every result.
    return (x * scales.reciprocal()).to(FLOAT8), scales


def rounded(x):
    values, scales = split(x)
    return values.float() * scales


def save_quantised(folder, source, strategy="channel", ignore=(), **config):
    """Quantises the projections whose names contain nothing in `ignore`. Per-tensor ones get static input scales."""
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        if not any(part in name for part in ignore):
            tensors[name], tensors[f"{name}_scale"] = split(tensors[name].float(), strategy == "tensor")
            if strategy == "tensor":
                tensors[name.replace(".weight", ".input_scale")] = torch.tensor([0.02])
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    weights = {"type": "float", "num_bits": 8, "strategy": strategy, "symmetric": True, "dynamic": False}
    quantisation = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights | config.pop("weights", {})}},
        "ignore": ["lm_head", "score", *(f"re:.*{part}.*" for part in ignore)],
    }
    stored = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stored | {"quantization_config": quantisation | config}))
    return folder


def with_rounding(model, strategy="channel", ignore=(), wide_inputs=()):
    """Rounds the projections' weights, but for those in `ignore`, and their inputs, but for those in `wide_inputs` too.

    Under PEFT, only the base layers are rounded.
    """
    for name, layer in model.named_modules():
        is_projection = type(layer) is torch.nn.Linear and name.removesuffix(".base_layer").endswith("_proj")
        if is_projection and not any(part in name for part in ignore):
            values, scales = split(layer.weight.data, strategy == "tensor")
            layer.weight.data = values.float() * scales
            if not any(part in name for part in wide_inputs):
                layer.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))
    return model

"""The layout of FP8 checkpoints from compressed-tensors, which llm-compressor writes.

A quantised layer stores `weight` in FP8, and `weight_scale`. Their product is the layer's weight. A layer in the
config's `ignore` list has an ordinary weight and no scale, so the tensors alone show which layers are quantised.
"""

import re
from collections.abc import Mapping
from typing import Any

from sidebranch.checkpoints.folder import ModelFolder
from sidebranch.checkpoints.tensors import Shapes

_FORMATS = ("float-quantized", "naive-quantized", "mixed-precision")
# These hold calibrated ranges of the activations and the KV. We scale each row of activations by its own range, and
# keep the KV in 16 bits, so we need none of them.
_CALIBRATION = re.compile(r"model\.layers\..*\.(input|[qkv])_(scale|zero_point)")


def scale_name(weight_name: str) -> str:
    return f"{weight_name}_scale"


def why_not_float8(quantisation: Mapping[str, Any]) -> str | None:
    """Returns why our FP8 matmul cannot take the weights that a `quantization_config` describes, or None if it can."""
    if (method := quantisation.get("quant_method")) != "compressed-tensors":
        return f"it is quantised with the method {method!r}, and not by compressed-tensors"
    for group in (quantisation.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        if (weights.get("type"), weights.get("num_bits")) != ("float", 8):
            return f"its weights are quantised to {weights.get('type')}{weights.get('num_bits')}"
        if (strategy := weights.get("strategy")) not in ("channel", "tensor"):
            return f"its weights have a scale for each {strategy}, and not for each channel or tensor"
        if not weights.get("symmetric", True):
            return "its weights have zero points"
    if (stored_as := quantisation.get("format")) not in _FORMATS:
        return f"its weights are stored in the format {stored_as!r}"
    if quantisation.get("transform_config"):
        return "it has a transform_config, which rotates its weights or activations"
    if (quantisation.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return "its weights are stored in a sparse format"
    return None


def check_scales(folder: ModelFolder, found: Shapes, weights: Shapes) -> set[str]:
    """Checks the shapes of the scales of `weights`, and returns the names of all tensors that quantising has added."""
    scales = {scale_name(name): shape[0] for name, shape in weights.items() if scale_name(name) in found}
    for name, outputs in scales.items():
        if found[name] not in ((outputs, 1), (1,), ()):
            raise folder.error(f"{name} has shape {found[name]}; it must be {(outputs, 1)}, or a single value")
    return {*scales, *filter(_CALIBRATION.fullmatch, found)}

"""Runs a transformers model's mixture of experts as grouped matmuls, with our kernels around them.

By default, transformers picks an implementation for each call, by its number of tokens. One of them copies an expert's
weights for every token, which takes hundreds of gigabytes at a real step size. So the grouped matmul is pinned here.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from sidebranch.models.hosted.layers import identify_activation
from sidebranch_kernels import KernelSet

_NAME = "sidebranch"  # Our entry in transformers' registry of implementations, and the attribute that holds its state.


def use_grouped_experts(backbone: Any, ops: KernelSet) -> None:
    """Switches every layer of experts to our implementation, or to transformers' grouped one if ours does not fit."""
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    layers = [
        layer
        for layer in backbone.modules()
        if hasattr(layer, "is_transposed") and layer.config._experts_implementation in ("auto", "grouped_mm")
    ]
    is_fused = all(map(_can_fuse, layers))
    ALL_EXPERTS_FUNCTIONS.register(_NAME, _dispatch)
    for layer in layers:
        layer.config._experts_implementation = _NAME if is_fused else "grouped_mm"
        if is_fused:
            vars(layer)[_NAME] = partial(_run_experts, ops, _choose_activation(layer, ops))


def find_fused_experts(backbone: Any) -> set[int]:
    """Returns the number of experts in each layer that runs on our kernels."""
    return {len(layer.gate_up_proj) for layer in backbone.modules() if _NAME in vars(layer)}


def _can_fuse(layer: Any) -> bool:
    """Returns whether each expert is a plain gated MLP: unquantised, with no bias and no norm of its own."""
    if not layer.has_gate or layer.has_bias or getattr(layer, "has_post_expert_norm", False):
        return False
    return bool(layer.gate_up_proj.is_floating_point() and layer.gate_up_proj.element_size() > 1)


def _choose_activation(layer: Any, ops: KernelSet) -> Callable[[Tensor], Tensor] | None:
    """Returns our fused activation if it gives the same values as the layer's own, and otherwise None."""
    width = layer.gate_up_proj.shape[2 if layer.is_transposed else 1]
    gelu = identify_activation(layer._apply_gate, width, layer.gate_up_proj)
    return None if gelu is None else partial(ops.gated_activation, gelu=gelu)


def _dispatch(layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    output: Tensor = vars(layer)[_NAME](layer, hidden_states, top_k_index, top_k_weights)
    return output


def _run_experts(
    ops: KernelSet,
    activation: Callable[[Tensor], Tensor] | None,
    layer: Any,
    x: Tensor,
    choices: Tensor,
    weights: Tensor,
) -> Tensor:
    """Maps [rows, hidden] to [rows, hidden]. The router's `choices` and `weights` are each [rows, top_k]."""
    # Each is [experts, inputs, outputs].
    gate_up, down = (weight if layer.is_transposed else weight.mT for weight in (layer.gate_up_proj, layer.down_proj))
    grouped, places, ends = ops.group_by_expert(x.to(gate_up.dtype).contiguous(), choices.contiguous(), len(gate_up))
    # On a GPU, `grouped_mm` pads the rows of its result to 16 bytes, and our kernels take no padding.
    inner = (activation or layer._apply_gate)(F.grouped_mm(grouped, gate_up, offs=ends).contiguous())
    outputs = F.grouped_mm(inner, down, offs=ends).contiguous()  # [rows * top_k, hidden]
    return ops.combine_experts(outputs, places, weights.contiguous()).to(x.dtype)

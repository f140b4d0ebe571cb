"""Patches a transformers model's layers in place, with faster matmuls and norms, and a LoRA chosen per token."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from sidebranch.checkpoints.pretrained import find_layer
from sidebranch.errors import ModelError
from sidebranch.models.hosted.survey import ROWS, row_errors
from sidebranch.models.layers.linear import stack_adapters
from sidebranch.models.layers.module import WeightLoader
from sidebranch_kernels import KernelSet, Lora, RowAdapters, torch_ops

_ADAPTED = "sidebranch_lora"  # Marks a layer that has a LoRA hook, and so must not be fused with another.
ROW_ADAPTERS = ContextVar[RowAdapters | None]("row_adapters", default=None)


def attach_adapters(model: Any, loader: WeightLoader) -> None:
    layers = dict(model.named_modules())
    for name in {name for adapter in loader.adapters for name in adapter.factors}:
        layer = find_layer(layers, name)
        if not isinstance(layer, nn.Linear | Conv1D):
            raise ModelError(f"an adapter changes {name}, which is not one of the model's linear layers")
        outputs, inputs = (layer.nf, layer.nx) if isinstance(layer, Conv1D) else (layer.out_features, layer.in_features)
        for adapter in (adapter for adapter in loader.adapters if name in adapter.factors):
            down, up = adapter.factors[name]
            if (len(up), down.shape[1]) != (outputs, inputs):
                raise ModelError(
                    f"{adapter.folder}: is an adapter for another base model: its {name} has another shape"
                )
        lora = stack_adapters({name: outputs}, inputs, loader)
        vars(layer)[_ADAPTED] = layer.register_forward_hook(partial(_add_lora, loader.ops, lora, name))


def _add_lora(ops: KernelSet, lora: Lora | None, name: str, layer: Any, inputs: tuple[Tensor], y: Tensor) -> Tensor:
    if lora is None or (adapters := ROW_ADAPTERS.get()) is None:
        return y
    x = inputs[0].flatten(0, -2).contiguous()
    y = y.contiguous()
    if len(x) != len(adapters.ids):
        raise ModelError(f"an adapter changes {name}, which does not see each token once")
    ops.add_lora(y.flatten(0, -2), x, lora, adapters)
    return y


def use_our_kernels(backbone: Any, ops: KernelSet, run: Callable[[], object]) -> None:
    """Replaces gated MLPs, RMS norms and linear layers with our kernels, if they are applied to every token.

    `run` is a test step of `ROWS` tokens, which shows which layers those are. A layer is replaced only where ours gives
    the same values, whatever its family calls it.
    """
    like = backbone.get_input_embeddings().weight
    widths = dict[Any, int]()

    def note(layer: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any], output: Any) -> None:
        if len(inputs) == 1 and not keywords and inputs[0].dtype == like.dtype and inputs[0].numel() % ROWS == 0:
            widths[layer] = inputs[0].shape[-1]

    with ExitStack() as hooks:
        for layer in backbone.modules():
            if (
                _gate_and_up(layer)
                or _is_linear(layer)
                or (_is_plain(layer) and type(layer).__name__.endswith("RMSNorm"))
            ):
                hooks.enter_context(layer.register_forward_hook(note, with_kwargs=True))
        run()
    for layer, width in widths.items():
        if _gate_and_up(layer):
            _fuse_mlp(layer, width, ops, like)
    for layer, width in widths.items():
        if type(layer).__name__.endswith("RMSNorm"):
            _fuse_norm(layer, width, ops, like)
        elif like.is_cpu and _is_linear(layer):
            weight = layer.weight.T if type(layer) is Conv1D else layer.weight
            layer.forward = partial(_linear, ops, ops.pack_weight(weight.contiguous()), layer.bias)
            _free_weight(layer)


def _is_plain(layer: Any) -> bool:
    """Returns whether the layer has an ordinary weight and `forward`: it is not quantised, patched or freed."""
    weight: Any = getattr(layer, "weight", None)
    return type(weight) is nn.Parameter and 0 not in weight.stride() and "forward" not in vars(layer)


def _is_linear(layer: Any) -> bool:
    return type(layer) in (nn.Linear, Conv1D) and _is_plain(layer)


def _gate_and_up(mlp: Any) -> list[Any]:
    """Returns the layers before an MLP's activation, if they can be merged."""
    names = ["gate_up_proj"] if hasattr(mlp, "gate_up_proj") else ["gate_proj", "up_proj"]
    layers: list[Any] = [getattr(mlp, name, None) for name in names]
    can_merge = all(
        type(each) is nn.Linear and _is_plain(each) and each.bias is None and _ADAPTED not in vars(each)
        for each in layers
    )
    return layers if can_merge and isinstance(getattr(mlp, "down_proj", None), nn.Linear) else []


def _fuse_mlp(mlp: Any, width: int, ops: KernelSet, like: Tensor) -> None:
    layers = _gate_and_up(mlp)
    rows = sample_rows([0.1, 1, 10, 1000], width, like)
    gelu = identify_activation(partial(_activate, mlp, rows), sum(layer.out_features for layer in layers), like)
    if gelu is None:
        return
    packed = ops.pack_weight(torch.cat([layer.weight for layer in layers]), gated=True)
    fused = partial(_gated_mlp, ops, packed, gelu, mlp.down_proj)
    if are_close(fused(rows), mlp(rows), roundings=4):
        mlp.forward = fused
        for layer in layers:
            _free_weight(layer)


def identify_activation(activate: Callable[[Tensor], object], width: int, like: Tensor) -> bool | None:
    """Returns the `gelu` flag with which our gated activation equals `activate`, or None if neither value does.

    `activate` maps [4, width], with the gate's channels first, to [4, width / 2].
    """
    # Large values expose any clamping. They are float32, since 16-bit rounding would hide another form of GELU.
    gate_up = sample_rows([0.1, 1, 10, 1000], width, like.new_empty(0, dtype=torch.float32))[0]
    wanted = activate(gate_up.clone())
    matches = (
        gelu for gelu in (False, True) if are_close(torch_ops.gated_activation(gate_up.clone(), gelu), wanted, 4)
    )
    return next(matches, None)


def _activate(mlp: Any, rows: Tensor, gate_up: Tensor) -> Tensor | None:
    """Returns what an MLP gives its down projection when its gate and up projections return `gate_up`."""
    layers = _gate_and_up(mlp)
    outputs = dict(zip(layers, gate_up[None].split([layer.out_features for layer in layers], -1), strict=True))
    activated = []

    def note(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        activated.append(inputs[0].flatten(0, -2))
        return inputs[0].to(rows.dtype)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda layer, *_: outputs[layer]))
        hooks.enter_context(mlp.down_proj.register_forward_pre_hook(note))
        with suppress(RuntimeError):  # An MLP with more weights between these layers cannot take float32 there.
            mlp(rows)
    return activated[0] if activated else None


def _fuse_norm(layer: Any, width: int, ops: KernelSet, like: Tensor) -> None:
    """Replaces an RMS norm with our kernel if the outputs match, scaling either by the weight or by 1 + weight."""
    eps = next((value for name in ("variance_epsilon", "eps") if (value := getattr(layer, name, None))), None)
    if layer.weight.shape != (width,) or not isinstance(eps, float):
        return
    rows = sample_rows([eps**0.5, 0.1, 1, 100], width, like)  # A small input exposes a wrong epsilon.
    for weight in (layer.weight.to(like), 1 + layer.weight.float()):
        if are_close((fused := partial(_rms_norm, ops, weight, eps))(rows), layer(rows), roundings=1):
            layer.forward = fused
            return


def is_fused_norm(layer: nn.Module) -> bool:
    """Returns whether the layer runs our RMS norm, whose `forward` also takes the result's `dtype`."""
    return getattr(layer.forward, "func", None) is _rms_norm


def sample_rows(sizes: list[float], width: int, like: Tensor) -> Tensor:
    """Returns test inputs, [1, len(sizes), width]. Their means are not 0, which exposes a norm that subtracts it."""
    rows = torch.randn(1, len(sizes), width, generator=torch.Generator().manual_seed(0), device="cpu") + 0.5
    return (rows * rows.new_tensor(sizes)[:, None]).to(like)


def are_close(found: Tensor, wanted: object, roundings: int) -> bool:
    if not (isinstance(wanted, Tensor) and wanted.dtype == found.dtype and wanted.shape == found.shape):
        return False
    return bool(row_errors(found, wanted).max() < roundings * max(1e-6, torch.finfo(found.dtype).eps))


def _free_weight(layer: Any) -> None:
    """Frees a replaced weight and leaves NaN in its place, so a model that still uses it fails the check at load."""
    layer.weight = nn.Parameter(layer.weight.new_full((), torch.nan).expand_as(layer.weight), requires_grad=False)


def _linear(ops: KernelSet, weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return ops.linear(x.flatten(0, -2).contiguous(), weight, bias).view(*x.shape[:-1], -1)


def _gated_mlp(ops: KernelSet, gate_up: Tensor, gelu: bool, down: nn.Module, x: Tensor) -> Tensor:
    inner = ops.linear_gated(x.flatten(0, -2).contiguous(), gate_up, gelu)
    y: Tensor = down(inner.unflatten(0, x.shape[:-1]))
    return y


def _rms_norm(ops: KernelSet, weight: Tensor, eps: float, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return ops.add_rms_norm(None, x.contiguous().flatten(0, -2), weight, eps, dtype).view(x.shape)

"""Applies FP8's rounding to transformers' own layers, to show how much error that rounding must cause."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from sidebranch.rewards.setup import Setup
from sidebranch.runtime.paths import is_decoder_only


def runs_in_float8(setup: Setup) -> bool:
    """Returns whether the reward's model multiplies in FP8. Under float8, an encoder runs in bfloat16."""
    return setup.placement.is_float8 and is_decoder_only(setup.checkpoint)


@contextmanager
def float8_rounding() -> Iterator[None]:
    """Rounds the weight and the input of every linear layer inside a decoder layer that runs meanwhile.

    The weights are rounded in place, so a model that has run here stays rounded.
    """
    linears = set[nn.Module]()

    def before_forward(module: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | None:
        if type(module).__name__.endswith("DecoderLayer"):
            for layer in module.modules():
                if isinstance(layer, nn.Linear) and layer not in linears:
                    linears.add(layer)
                    if not hasattr(layer, "weight_scale"):  # An FP8 checkpoint's weights are rounded already.
                        layer.weight.data.copy_(_rounded(layer.weight.data))
        return _rounded(inputs[0]) if module in linears else None

    with register_module_forward_pre_hook(before_forward):  # type: ignore[arg-type]
        yield


def _rounded(x: Tensor) -> Tensor:
    """Rounds each row to FP8 and back. This shares no code with the kernels that it is a check on."""
    scales = x.abs().amax(-1, keepdim=True).float() / torch.finfo(torch.float8_e4m3fn).max
    scales = scales.where(scales > 0, 1)
    return ((x / scales).to(torch.float8_e4m3fn).float() * scales).to(x.dtype)

"""Keeps a 16-bit transformers model's residual in float32, as a native model's is.

The first layer's input is widened, and type promotion then keeps every sum with it in float32. Each norm rounds its
output to 16 bits for the matmul that follows, except the final norm, whose output a reward head reads.
"""

from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sidebranch.models.hosted.layers import is_fused_norm


def widen_residual(backbone: Any, run: Callable[[], object]) -> None:
    """Makes the residual float32, unless a matmul reads it directly, as in OLMo-2. `run` is a test step."""
    table = backbone.get_input_embeddings().weight
    finished = _trace_layers_and_norms(backbone, table.shape[1], run)
    first = next((module for module in finished if _is_layer(module)), None)
    if first is None:
        return
    with ExitStack() as undo:
        undo.enter_context(first.register_forward_pre_hook(_widen_input))
        for norm in {module for module in finished if _is_norm(module)}:
            undo.callback(setattr, norm, "forward", norm.forward)
            norm.forward = _with_output_dtype(norm, torch.float32 if norm is finished[-1] else table.dtype)
        try:
            run()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # A 16-bit matmul read the float32 residual, so the changes are undone.
            return
        undo.pop_all()


def _trace_layers_and_norms(backbone: Any, width: int, run: Callable[[], object]) -> list[nn.Module]:
    """Returns the decoder layers, and the norms of `width` values, in the order in which their calls end."""
    finished = []

    def note(module: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any], output: Any) -> None:
        is_plain = len(inputs) == 1 and not keywords and isinstance(output, Tensor)
        if not _is_norm(module) or (is_plain and output.shape[-1] == width):
            finished.append(module)

    with ExitStack() as hooks:
        for module in backbone.modules():
            if _is_norm(module) or _is_layer(module):
                hooks.enter_context(module.register_forward_hook(note, with_kwargs=True))
        run()
    return finished


def _is_layer(module: nn.Module) -> bool:
    # The import is late because it takes seconds, which a native model should not pay.
    from transformers.modeling_layers import GradientCheckpointingLayer

    return isinstance(module, GradientCheckpointingLayer)


def _is_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.LayerNorm) or type(module).__name__.endswith("Norm")


def _widen_input(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    return (inputs[0].float(), *inputs[1:]) if inputs else None


def _with_output_dtype(norm: nn.Module, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """Returns a `forward` for the norm that takes any float dtype, computes in float32, and returns `dtype`."""
    if is_fused_norm(norm):
        return partial(norm.forward, dtype=dtype)
    return partial(_run_wide_norm, deepcopy(norm).float(), dtype)  # Offloading finds the tensors in a partial.


def _run_wide_norm(norm: Callable[[Tensor], Tensor], dtype: torch.dtype, x: Tensor) -> Tensor:
    return norm(x.float()).to(dtype)

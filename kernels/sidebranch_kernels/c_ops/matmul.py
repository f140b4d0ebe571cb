"""Python bindings for `matmul.c` and `matmul_amx.c`.

A packed weight's dtype selects the kernel's arithmetic, as one value of the `Operands` enum in `lanes.h`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from sidebranch_kernels.c_ops.library import address, call, load
from sidebranch_kernels.interface import Lora, RowAdapters

# The packed dtypes for FLOATS (float32), WIDENED (bfloat16 weights, widened to float32) and PAIRS (two bfloat16 values
# in each 32-bit word, multiplied by one instruction).
_OPERANDS = (torch.float32, torch.bfloat16, torch.int32)
_PAIRS = _OPERANDS.index(torch.int32)
_ADD, _GELU, _SILU_GATE, _GELU_GATE = 1, 2, 3, 4


def pack_weight(weight: Tensor, dtype: torch.dtype | None = None, gated: bool = False) -> Tensor:
    """Packs a weight into panels, the blocks of output columns that the C matmul computes together.

    Returns a view of the padded panels, [outputs, inputs, 1], or [outputs, inputs / 2, 1] if each element is a pair of
    bfloat16 values. A weight whose values are all exact in bfloat16 is stored in bfloat16.
    """
    weight = _in_fewest_bytes(weight)
    rounds = dtype == weight.dtype == torch.bfloat16
    words = weight.contiguous().view(torch.int32)
    halves = words.chunk(1 + gated)
    packed = torch.stack([_panels(half) for half in halves], 1).view(-1, halves[0].shape[1])[: len(weight)]
    return (packed if rounds and load().has_pairs() else packed.view(weight.dtype))[:, :, None]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _multiply(x, weight, bias, 0)


def linear_into(residual: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    _multiply(x, weight, bias, _ADD, residual)
    return None


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _multiply(x, weight, bias, _GELU)


def linear_gated(x: Tensor, weight: Tensor, gelu: bool = False) -> Tensor:
    return _multiply(x, weight, None, _GELU_GATE if gelu else _SILU_GATE)


def add_lora(y: Tensor, x: Tensor, lora: Lora, adapters: RowAdapters) -> None:
    if _panels not in lora.derived:
        lora.derived[_panels] = [torch.stack(list(map(_panels, factors))) for factors in (lora.down, lora.up)]
    if _panels not in adapters.derived:
        adapters.derived[_panels] = _group_rows(adapters.ids)
    order, groups = adapters.derived[_panels]
    call("add_lora", y, x, *lora.derived[_panels], order, groups, len(groups), y.shape[1], *lora.down.shape[:0:-1])


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None, activation: int, y: Tensor | None = None) -> Tensor:
    rows, inputs = x.shape
    operands = _OPERANDS.index(weight.dtype)
    if weight.shape[1:] != (inputs / 2 if operands == _PAIRS else inputs, 1):
        raise ValueError(f"cannot multiply {tuple(x.shape)} by {tuple(weight.shape)}, or that is not a packed weight")
    outputs = weight.shape[0] // (1 + (activation > _GELU))
    words = inputs // 2 if operands else inputs
    y = x.new_empty(rows, outputs) if y is None else y
    if y.shape != (rows, outputs):
        raise ValueError(f"cannot add a product of {(rows, outputs)} to {tuple(y.shape)}")
    if band_words := load().amx_band_words(words, operands):
        kernel = "linear_on_amx"
    else:
        kernel = "linear"
        band_words = min(rows, load().band_rows()) * words * (operands == _PAIRS)
    bands = x.new_empty(torch.get_num_threads(), band_words)
    call(kernel, y, x, address(weight, _OPERANDS), bias, rows, outputs, words, operands, activation, bands)
    return y


def _in_fewest_bytes(weight: Tensor) -> Tensor:
    """Narrows a weight to bfloat16 if that is exact, as it may be when transformers has loaded it in float32.

    A 32-bit word holds two bfloat16 inputs, so an odd width needs float32.
    """
    if weight.shape[1] % 2:
        return weight.float()
    if weight.dtype == torch.float32 and all(rows.bfloat16().float().equal(rows) for rows in weight.split(256)):
        return weight.bfloat16()
    return weight


def _panels(weight: Tensor) -> Tensor:
    """Splits a weight's outputs into zero-padded panels: [outputs, 32-bit words] to [panels, words, panel width]."""
    width = load().panel_width()
    return F.pad(weight, (0, 0, 0, -len(weight) % width)).view(-1, width, weight.shape[1]).mT.contiguous()


def _group_rows(ids: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the row indices sorted by adapter, and groups of those as (adapter, first index, count)."""
    groups = []
    stop = 0
    most = load().lora_rows()
    for adapter, count in enumerate(ids.bincount().tolist()):
        start, stop = stop, stop + count
        groups += [(adapter - 1, at, min(most, stop - at)) for at in range(start, stop, most) if adapter]
    return ids.argsort(stable=True).int(), ids.new_tensor(groups)

"""scale = max |row| / 448; values = row / scale, rounded to FP8. Also the matmul of two such matrices.

x: [rows, width], or gate_up: [rows, 2 * width]. Results: values, [rows, width], and scales, [rows, 1] in float32.
A row's scale needs the whole row, so each program takes one row. The activation is fused in, so its result is written
once, in one byte a value. `norm.py` fuses the same rounding into the norm.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sidebranch_kernels.interface import FLOAT8, FLOAT8_LEAST_PEAK, FLOAT8_MAX, Float8
from sidebranch_kernels.triton_ops.activation import activate
from sidebranch_kernels.triton_ops.target import row_options

_INVERSE_MAX = tl.constexpr(1 / FLOAT8_MAX)
_LEAST_PEAK = tl.constexpr(FLOAT8_LEAST_PEAK)
_LARGEST_BLOCK = 16384  # A program keeps this many values in registers. Any later columns are computed twice.


@triton.jit
def peaks(x: tl.tensor) -> tl.tensor:
    """Returns each row's largest magnitude, [rows, 1]. NaN counts as infinite, since `tl.max` would skip it."""
    return tl.max(tl.where(x == x, tl.abs(x), float("inf")), 1)[:, None]


@triton.jit
def scales_for(peak: tl.tensor) -> tl.tensor:
    return tl.maximum(peak, _LEAST_PEAK) * _INVERSE_MAX


@triton.jit
def to_float8(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Uses a correctly rounded reciprocal, so that a tie rounds as in the PyTorch reference."""
    return (x * tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)).to(tl.float8e4nv)


@triton.jit
def _read(source: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, GELU: tl.constexpr) -> tl.tensor:
    """Returns some of a row's values in float32. Unless GELU is None, they are the activation of [gate, up]."""
    if GELU is None:
        values = tl.load(source + columns, columns < WIDTH, 0.0).to(tl.float32)
    else:
        values = activate(source, columns, WIDTH, GELU)
    return values


@triton.jit
def _quantise_row(
    source: tl.tensor, out: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)[None, :]
    first_block = _read(source, columns, WIDTH, GELU)
    peak = peaks(first_block)
    for start in range(BLOCK, WIDTH, BLOCK):
        peak = tl.maximum(peak, peaks(_read(source, start + columns, WIDTH, GELU)))
    scale = scales_for(peak)
    tl.store(scales + row + tl.zeros((1, 1), tl.int64), scale)
    tl.store(out + row * WIDTH + columns, to_float8(first_block, scale), columns < WIDTH)
    for start in range(BLOCK, WIDTH, BLOCK):
        block = _read(source, start + columns, WIDTH, GELU)
        tl.store(out + row * WIDTH + start + columns, to_float8(block, scale), start + columns < WIDTH)


@triton.jit
def _quantise(x: tl.tensor, out: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    _quantise_row(x + tl.program_id(0).to(tl.int64) * WIDTH, out, scales, WIDTH, BLOCK, None)


@triton.jit
def _gated_activation_float8(
    gate_up: tl.tensor, out: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr
) -> None:
    _quantise_row(gate_up + tl.program_id(0).to(tl.int64) * 2 * WIDTH, out, scales, WIDTH, BLOCK, GELU)


def empty_float8(like: Tensor, width: int) -> Float8:
    """Allocates the values and scales for as many rows as `like` has."""
    return Float8(like.new_empty(len(like), width, dtype=FLOAT8), like.new_empty(len(like), 1, dtype=torch.float32))


def quantise(x: Tensor) -> Float8:
    rows, width = x.shape
    out = empty_float8(x, width)
    block = min(triton.next_power_of_2(width), _LARGEST_BLOCK)
    _quantise[(rows,)](x, out.values, out.scales, width, block, **row_options(block))
    return out


def gated_activation_float8(gate_up: Tensor, gelu: bool = False) -> Float8:
    width = gate_up.shape[1] // 2
    out = empty_float8(gate_up, width)
    block = min(triton.next_power_of_2(width), _LARGEST_BLOCK)
    _gated_activation_float8[(len(gate_up),)](gate_up, out.values, out.scales, width, block, gelu, **row_options(block))
    return out


def pack_float8(weight: Float8) -> Float8:
    return weight


def linear_float8(x: Float8, weight: Float8, bias: Tensor | None = None, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    # torch needs the second operand in column-major order, which the transpose of [outputs, inputs] is.
    # Fast accumulation would keep the whole sum in the tensor cores' accumulators, which are narrower than float32.
    return torch._scaled_mm(
        x.values, weight.values.T, x.scales, weight.scales.T, bias=bias, out_dtype=dtype, use_fast_accum=False
    )

"""y = x Wᵀ + b, with the activation or the residual's add fused in.

    x  [rows, inputs], in float32
    W  [panels, inputs, BLOCK], where a panel holds BLOCK outputs; a gate's panels alternate with its values'
    y  [rows, outputs], in float32

A packed weight's dtype chooses the arithmetic. A bfloat16 weight is widened, which gives the bits of a float32 copy. An
int32 weight holds pairs of bfloat16 inputs, [panels, inputs / 2, BLOCK], and x is rounded to match. AMX reads every
bfloat16 weight as pairs, and under float32 it splits x into three bfloat16 terms whose sum is exact.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sidebranch_kernels.interface import Float8
from sidebranch_kernels.numba_ops import amx
from sidebranch_kernels.numba_ops import vectors as v
from sidebranch_kernels.numba_ops.blocks import BLOCK, TILE_ROWS, Product, divide_up, multiply
from sidebranch_kernels.numba_ops.functions import gate, gelu
from sidebranch_kernels.numba_ops.launching import Kernel, Team, take_tasks
from sidebranch_kernels.numba_ops.vectors import HAS_AMX, HAS_PAIRS, LANES, Pointer, inline, jit
from sidebranch_kernels.torch_ops.float8 import apply_scales

_PLAIN, _ADD, _GELU, _SILU_GATE, _GELU_GATE = range(5)
_BAND_ROWS = 192  # A task is one panel for a band of this many rows, which stays in the L2 cache.
_PIECE_DEPTH = 680  # A panel is read in pieces of this depth, two of which fit in the L2 cache beside the band.
_AMX_PIECE_DEPTH = 144  # On AMX, a piece must stay in the L1 cache.
_FEW_ROWS = 32  # More rows than this repay widening a piece once. Fewer are bound by memory, and widen in registers.


class _Matmul(NamedTuple):
    y: Pointer
    x: Pointer
    operand: Pointer  # x itself, or room for each thread's band of x as pairs
    weight: Pointer
    bias: Pointer
    rows: int
    outputs: int
    depth: int  # the inputs, or the pairs of them
    stride: int  # between the rows of `operand`
    terms: int  # the bfloat16 terms that x is split into, or 0 if it is read as it is
    weight_bytes: int  # of one element
    epilogue: int
    on_amx: bool


@inline
def _split_band(m: _Matmul, band: Pointer, first: int, height: int) -> None:
    """Writes each row of x as bfloat16 terms. Every term rounds what the earlier ones left."""
    inputs = 2 * m.depth
    for row in range(height):
        terms = v.as_bfloat16(band + row * m.stride)
        for i in range(0, inputs, LANES):
            rest = v.load(m.x + (first + row) * inputs + i, inputs - i)
            v.store(terms + i, rest, inputs - i)
            for term in range(1, m.terms if HAS_AMX else 1):
                rest -= v.load(terms + (term - 1) * inputs + i)
                v.store(terms + term * inputs + i, rest)


@inline
def _finish(m: _Matmul, y: Pointer, sums: Pointer, gates: Pointer, rows: int, column: int) -> None:
    for row in range(rows):
        for i in range(0, min(BLOCK, m.outputs - column), LANES):
            left = m.outputs - column - i
            result = v.load(sums + row * BLOCK + i)
            if v.is_given(m.bias):
                result += v.load(m.bias + column + i, left)
            if m.epilogue == _ADD:
                result += v.load(y + row * m.outputs + i, left)
            elif m.epilogue == _GELU:
                result = gelu(result)
            elif m.epilogue != _PLAIN:
                result *= gate(v.load(gates + row * BLOCK + i), m.epilogue == _GELU_GATE)
            v.store(y + row * m.outputs + i, result, left)


@jit
def _multiply_panel(m: _Matmul, band: Pointer, first: int, height: int, panel: int) -> None:
    tile_rows = amx.SIDE if m.on_amx else TILE_ROWS
    pieces = divide_up(m.depth, _AMX_PIECE_DEPTH if m.on_amx else _PIECE_DEPTH)
    piece_depth = divide_up(m.depth, pieces * amx.SIDE) * amx.SIDE
    columns = m.outputs - panel * BLOCK
    parts = 2 if m.epilogue >= _SILU_GATE else 1
    widens = m.weight_bytes == 2 and height > _FEW_ROWS
    wide = v.allocate(piece_depth * BLOCK * widens, band[0])
    gates = v.allocate(2 * _BAND_ROWS * BLOCK)
    # Each tile of rows prefetches its share of the next piece. With few rows, this is what keeps memory busy.
    step = divide_up(BLOCK * m.weight_bytes, divide_up(height, tile_rows))
    for part in range(parts):
        for start in range(0, m.depth, piece_depth):
            depth = min(piece_depth, m.depth - start)
            piece = m.weight + ((panel * parts + part) * m.depth + start) * BLOCK
            adds = start > 0
            is_last = start + depth == m.depth and part == parts - 1
            if widens:
                v.copy(wide, piece, depth * BLOCK)
            for row in range(0, height, tile_rows):
                rows = min(tile_rows, height - row)
                y = m.y + (first + row) * m.outputs + panel * BLOCK
                for i in range(rows if is_last else 0):  # Otherwise the epilogue would wait for memory.
                    for column in range(0, BLOCK, 16):
                        v.prefetch(y + i * m.outputs + column, 1)
                sums = gates + (part * _BAND_ROWS + row) * BLOCK
                x = band + row * m.stride + start
                ahead = v.as_bytes(piece + depth * BLOCK) + row // tile_rows * depth * step
                if HAS_AMX and m.on_amx:
                    strip = Product(sums, x, piece, rows, depth, m.stride, m.depth, adds, ahead, step)
                    amx.multiply_strip(strip, 0, m.terms)
                elif widens:
                    multiply(Product(sums, x, wide, rows, depth, m.stride, 1, adds, ahead, step), columns)
                else:
                    multiply(Product(sums, x, piece, rows, depth, m.stride, 1, adds, ahead, step), columns)
                if is_last:
                    _finish(m, y, sums, gates + row * BLOCK, rows, panel * BLOCK)


@Kernel
def _matmul(team: Team, m: _Matmul) -> None:
    tile_rows = amx.SIDE if m.on_amx else TILE_ROWS
    tiles = divide_up(m.rows, tile_rows)
    bands = divide_up(m.rows, _BAND_ROWS // max(m.terms, 1))
    panels = divide_up(m.outputs, BLOCK)
    if HAS_AMX and m.on_amx:
        amx.start()
    previous = -1
    for task in take_tasks(team, bands * panels):
        index = task // panels
        first = tiles * index // bands * tile_rows
        height = min(tiles * (index + 1) // bands * tile_rows, m.rows) - first
        band = m.operand + (team.thread * _BAND_ROWS if m.terms else first) * m.stride
        if m.terms and first != previous:
            _split_band(m, band, first, height)
        previous = first
        _multiply_panel(m, band, first, height, task % panels)
    if HAS_AMX and m.on_amx:
        amx.release()


def pack_weight(weight: Tensor, dtype: torch.dtype | None = None, gated: bool = False) -> Tensor:
    """Returns a view of the padded panels, as [outputs, inputs, 1], or as [outputs, inputs / 2, 1] for int32."""
    weight = _in_fewest_bytes(weight).contiguous()
    rounds = HAS_PAIRS and dtype == weight.dtype == torch.bfloat16 and weight.shape[1] % 2 == 0
    elements = weight.view(torch.int32) if rounds or _suits_amx(weight.dtype, weight.shape[1]) else weight
    packed = torch.stack([to_panels(part) for part in elements.chunk(1 + gated)], 1).view(-1, elements.shape[1])
    return packed.view(torch.int32 if rounds else weight.dtype)[: len(weight), :, None]


def to_panels(matrix: Tensor) -> Tensor:
    """Turns [outputs, inputs] into [panels, inputs, BLOCK], padded with zeros."""
    return F.pad(matrix, (0, 0, 0, -len(matrix) % BLOCK)).view(-1, BLOCK, matrix.shape[1]).mT.contiguous()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _launch(x, weight, bias, _PLAIN)


def linear_into(residual: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    _launch(x, weight, bias, _ADD, residual)


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _launch(x, weight, bias, _GELU)


def linear_gated(x: Tensor, weight: Tensor, gelu: bool = False) -> Tensor:
    return _launch(x, weight, None, _GELU_GATE if gelu else _SILU_GATE)


def pack_float8(weight: Float8) -> Float8:
    """bfloat16 holds every FP8 value exactly, so this matmul gives FP8's products."""
    return Float8(pack_weight(weight.values.bfloat16(), torch.bfloat16), weight.scales)


def linear_float8(x: Float8, weight: Float8, bias: Tensor | None = None, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return apply_scales(linear(x.values.float(), weight.values), x, weight, bias).to(dtype)


def _launch(x: Tensor, weight: Tensor, bias: Tensor | None, epilogue: int, y: Tensor | None = None) -> Tensor:
    rows, inputs = x.shape
    rounds = weight.dtype == torch.int32
    if weight.shape[1:] != (inputs / 2 if rounds else inputs, 1):
        raise ValueError(f"cannot multiply {tuple(x.shape)} by {tuple(weight.shape)}, or that is not a packed weight")
    outputs = weight.shape[0] // (2 if epilogue >= _SILU_GATE else 1)
    y = x.new_empty(rows, outputs) if y is None else y
    if y.shape != (rows, outputs):
        raise ValueError(f"cannot add a product of {(rows, outputs)} to {tuple(y.shape)}")
    on_amx = _suits_amx(weight.dtype, inputs)
    if rounds or on_amx:
        terms = 1 if rounds else 3
        stride = terms * inputs // 2 + 16  # Rows that lie a multiple of 4 KiB apart would evict each other.
        operand = x.new_empty(torch.get_num_threads(), _BAND_ROWS, stride, dtype=torch.int32)
        pairs = weight if rounds else weight[:, :, 0].view(torch.int32)
        _matmul(_Matmul(y, x, operand, pairs, bias, rows, outputs, inputs // 2, stride, terms, 4, epilogue, on_amx))
    else:
        _matmul(_Matmul(y, x, x, weight, bias, rows, outputs, inputs, inputs, 0, weight.itemsize, epilogue, False))
    return y


def _suits_amx(dtype: torch.dtype, inputs: int) -> bool:
    return HAS_AMX and dtype != torch.float32 and inputs % (2 * amx.SIDE) == 0


def _in_fewest_bytes(weight: Tensor) -> Tensor:
    """Narrows a weight to bfloat16 if that is exact, as it may be when transformers has loaded it in float32."""
    if weight.dtype == torch.float32 and all(rows.bfloat16().float().equal(rows) for rows in weight.split(256)):
        return weight.bfloat16()
    return weight

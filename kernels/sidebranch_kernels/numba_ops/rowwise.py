"""The operations that read each row once. Activations are [rows, width], in float32.

add_rms_norm      residual += x; residual / √(mean(residual²) + eps) · weight
gated_activation  SiLU(gate) · up, or with GELU's tanh form
rope_kv_write     normalises and rotates q and k, and writes k and v to the KV pool
pool_embedding    the sum of each span's rows, scaled to length 1
"""

import math

import torch
from torch import Tensor

from sidebranch_kernels.interface import Float8, LayerKV
from sidebranch_kernels.numba_ops import vectors as v
from sidebranch_kernels.numba_ops.functions import gate
from sidebranch_kernels.numba_ops.launching import Kernel, Team, share
from sidebranch_kernels.numba_ops.vectors import LANES, Pointer, inline
from sidebranch_kernels.torch_ops import quantise

_FEW_ROWS = 16  # These take less time than waking a second thread does.


@inline
def normalise(out: Pointer, x: Pointer, weight: Pointer, width: int, divisor: float, eps: float) -> None:
    """Writes x / √(Σ x² / divisor + eps), times `weight` if that is given."""
    squares = v.zeros()
    for i in range(0, width, LANES):
        squares += v.load(x + i, width - i) * v.load(x + i, width - i)
    factor = 1 / math.sqrt(v.sum_of_lanes(squares) / divisor + eps)
    for i in range(0, width, LANES):
        y = v.load(x + i, width - i) * factor
        v.store(out + i, y * v.load(weight + i, width - i) if v.is_given(weight) else y, width - i)


@inline
def add(y: Pointer, x: Pointer, width: int) -> None:
    for i in range(0, width, LANES):
        v.store(y + i, v.load(y + i, width - i) + v.load(x + i, width - i), width - i)


@Kernel
def _add_rms_norm(team: Team, tensors: tuple[Pointer, ...], rows: int, width: int, eps: float) -> None:
    out, x, residual, weight = tensors
    for row in share(team, rows):
        if v.is_given(x):
            add(residual + row * width, x + row * width, width)
        normalise(out + row * width, residual + row * width, weight, width, width, eps)


def add_rms_norm(
    x: Tensor | None, residual: Tensor, weight: Tensor, eps: float, dtype: torch.dtype | None = None
) -> Tensor:
    out = torch.empty_like(residual, dtype=dtype)
    _add_rms_norm((out, x, residual, weight), *out.shape, float(eps), parallel=len(out) > _FEW_ROWS)
    return out


@Kernel
def _gated_activation(team: Team, out: Pointer, gate_up: Pointer, rows: int, width: int, is_gelu: bool) -> None:
    for row in share(team, rows):
        for i in range(0, width, LANES):
            gates = gate_up + 2 * row * width + i
            y = gate(v.load(gates, width - i), is_gelu) * v.load(gates + width, width - i)
            v.store(out + row * width + i, y, width - i)


def gated_activation(gate_up: Tensor, gelu: bool = False) -> Tensor:
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    _gated_activation(out, gate_up, *out.shape, gelu, parallel=len(out) > _FEW_ROWS)
    return out


def gated_activation_float8(gate_up: Tensor, gelu: bool = False) -> Float8:
    return quantise(gated_activation(gate_up, gelu))


@inline
def _rotate(out: Pointer, x: Pointer, cos: Pointer, sin: Pointer, half: int) -> None:
    for i in range(0, half, LANES):
        low, high = v.load(x + i, half - i), v.load(x + half + i, half - i)
        c, s = v.load(cos + i, half - i), v.load(sin + i, half - i)
        v.store(out + i, v.fma(low, c, -1.0 * high * s), half - i)
        v.store(out + half + i, v.fma(high, c, low * s), half - i)


@Kernel
def _rope_kv_write(team: Team, tensors: tuple[Pointer, ...], sizes: tuple[int, ...], eps: float) -> None:
    q, keys, values, qkv, cos, sin, norms, slots = tensors
    rows, heads, kv_heads, size, scratch_slots, layer_offset = sizes
    normed = v.allocate(size)
    half = size // 2
    for row in share(team, rows):
        source = qkv + row * (heads + 2 * kv_heads) * size
        offset = (slots[row] if slots[row] < scratch_slots else slots[row] + layer_offset) * kv_heads * size
        for head in range(heads + kv_heads):
            x = source + head * size
            if v.is_given(norms):
                normalise(normed, x, norms + (head >= heads) * size, size, size, eps)
                x = normed
            if head < heads:
                _rotate(q + (row * heads + head) * size, x, cos + row * half, sin + row * half, half)
            else:
                _rotate(keys + offset + (head - heads) * size, x, cos + row * half, sin + row * half, half)
        v.copy(values + offset, source + (heads + kv_heads) * size, kv_heads * size)


def rope_kv_write(
    qkv: Tensor, cos: Tensor, sin: Tensor, norms: Tensor | None, eps: float, kv: LayerKV, slots: Tensor
) -> Tensor:
    _, kv_heads, head_dim = kv.keys.shape
    rows = len(qkv)
    heads = qkv.shape[1] // head_dim - 2 * kv_heads
    q = qkv.new_empty(rows, heads, head_dim)
    sizes = rows, heads, kv_heads, head_dim, kv.scratch_slots, kv.layer_offset
    _rope_kv_write((q, kv.keys, kv.values, qkv, cos, sin, norms, slots), sizes, float(eps), parallel=rows > _FEW_ROWS)
    return q


@Kernel
def _pool_embedding(team: Team, out: Pointer, hidden: Pointer, spans: Pointer, rows: int, width: int) -> None:
    for row in share(team, rows):
        y = out + row * width
        for token in range(spans[2 * row], spans[2 * row + 1]):
            add(y, hidden + token * width, width)
        normalise(y, y, v.null(), width, 1, 1e-24)


def pool_embedding(hidden: Tensor, spans: Tensor) -> Tensor:
    out = hidden.new_zeros(len(spans), hidden.shape[1])
    _pool_embedding(out, hidden, spans, *out.shape, parallel=len(out) > _FEW_ROWS)
    return out

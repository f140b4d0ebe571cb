"""The two operations of recurrent layers, along each row's path in the tree.

The convolution is y = Σ weight[tap] · x[tap tokens earlier]. `x` is [rows, channels], `weight` is [taps, channels], and
its pool, [slots, taps - 1, channels], keeps the newest inputs.

The gated delta rule runs token by token, on a state S that stays in the L1 cache. q and k are first normalised.

    S = decay · S + k (beta · (v - decay · kᵀS))ᵀ    its pool is [slots, heads, key_dim, value_dim]
    y = qᵀS / √key_dim                               [rows, heads, value_dim]
"""

import math

import torch
from torch import Tensor

from sidebranch_kernels.interface import DELTA_CHUNK, StateLayout
from sidebranch_kernels.numba_ops import vectors as v
from sidebranch_kernels.numba_ops.blocks import divide_up
from sidebranch_kernels.numba_ops.functions import sigmoid
from sidebranch_kernels.numba_ops.launching import Kernel, Team, share, take_tasks
from sidebranch_kernels.numba_ops.rowwise import normalise
from sidebranch_kernels.numba_ops.vectors import LANES, Pointer, Tile, inline

_VECTORS = 4
_STRIP = _VECTORS * LANES  # The columns of a state are independent, and are taken in strips of this many.


@Kernel
def _convolve(team: Team, tensors: tuple[Pointer, ...], rows: int, channels: int, taps: int, silu: bool) -> None:
    out, x, weight, pool, previous, targets = tensors
    inputs = v.allocate(taps, x)
    for row in share(team, rows):
        at = row  # As in `StateLayout.previous`, a negative number names a slot.
        age = 0
        for tap in range(taps):
            if at >= 0:
                inputs[tap] = x + at * channels
                at = previous[at]
            else:
                inputs[tap] = pool + ((-1 - at) * (taps - 1) + age) * channels
                age += 1
        for i in range(0, channels, LANES):
            y = v.zeros()
            for tap in range(taps):
                y = v.fma(v.load(weight + tap * channels + i, channels - i), v.load(inputs[tap] + i, channels - i), y)
            v.store(out + row * channels + i, y * sigmoid(y) if silu else y, channels - i)
        if targets[row] >= 0:
            for tap in range(taps - 2, -1, -1):  # The oldest goes first, since a decode row shifts its slot in place.
                v.copy(pool + (targets[row] * (taps - 1) + tap) * channels, inputs[tap], channels)


def tree_convolution(x: Tensor, weight: Tensor, pool: Tensor, layout: StateLayout, silu: bool = False) -> Tensor:
    out = torch.empty_like(x)
    _convolve((out, x, weight, pool, layout.previous, layout.targets), *x.shape, len(weight), silu)
    return out


@inline
def _update(state: Pointer, k: Pointer, q: Pointer, values: Tile, decay: float, beta: float, key_dim: int) -> Tile:
    """Applies one token to a strip of the state, [key_dim, _STRIP], and returns that strip of y."""
    recalled = y = v.zeros(1, _VECTORS)
    for d in range(key_dim):
        recalled = v.fma(k[d], v.load_tile(state + d * _STRIP, 0, y), recalled)
    change = beta * (values - decay * recalled)
    for d in range(key_dim):
        row = v.fma(k[d], change, decay * v.load_tile(state + d * _STRIP, 0, y))
        v.store_tile(state + d * _STRIP, 0, row)
        y = v.fma(q[d], row, y)
    return y


@Kernel
def _delta_rule(team: Team, tensors: tuple[Pointer, ...], chain_count: int, sizes: tuple[int, ...]) -> None:
    out, qkv, log_decay, beta, pool, chunks, chains = tensors
    key_heads, heads, key_dim, value_dim = sizes
    stride = 2 * key_heads * key_dim + heads * value_dim
    state = v.allocate(divide_up(value_dim, _STRIP) * _STRIP * key_dim)  # [strips, key_dim, _STRIP]
    unit_k, unit_q = v.allocate(DELTA_CHUNK * key_dim), v.allocate(DELTA_CHUNK * key_dim)
    buffer = v.allocate(_STRIP)
    for task in take_tasks(team, chain_count * heads):
        chain, head = divmod(task, heads)
        for index in range(chains[3 * chain], chains[3 * chain + 1]):
            chunk = chunks + 4 * index
            row, length, source, target = chunk[0], chunk[1], chunk[2], chunk[3]
            for i in range(length):
                q = qkv + (row + i) * stride + head // (heads // key_heads) * key_dim
                normalise(unit_q + i * key_dim, q, v.null(), key_dim, 1 / key_dim, 1e-6 * key_dim)
                normalise(unit_k + i * key_dim, q + key_heads * key_dim, v.null(), key_dim, 1.0, 1e-6)
            for column in range(0, value_dim, _STRIP):
                strip = state + column * key_dim
                width = min(_STRIP, value_dim - column)
                stored = pool + head * key_dim * value_dim + column
                for d in range(key_dim if source >= 0 else 0):
                    v.copy(strip + d * _STRIP, stored + (source * heads * key_dim + d) * value_dim, width)
                for i in range(length):
                    at = (row + i) * heads + head
                    decay = 0.0 if log_decay[at] < -46 else math.exp(log_decay[at])  # Denormals are slow.
                    row_values = qkv + (row + i) * stride + 2 * key_heads * key_dim
                    v.copy(buffer, row_values + head * value_dim + column, width)
                    values = v.load_tile(buffer, 0, v.zeros(1, _VECTORS))
                    y = _update(strip, unit_k + i * key_dim, unit_q + i * key_dim, values, decay, beta[at], key_dim)
                    v.store_tile(buffer, 0, y)
                    v.copy(out + at * value_dim + column, buffer, width)
                for d in range(key_dim if target >= 0 else 0):
                    v.copy(stored + (target * heads * key_dim + d) * value_dim, strip + d * _STRIP, width)


def gated_delta_rule(qkv: Tensor, log_decay: Tensor, beta: Tensor, pool: Tensor, layout: StateLayout) -> Tensor:
    _, heads, key_dim, value_dim = pool.shape
    out = qkv.new_empty(len(qkv), heads, value_dim)
    sizes = (qkv.shape[1] - heads * value_dim) // (2 * key_dim), heads, key_dim, value_dim
    if layout.chunks is None:  # In a decode step, each row is a chain of one chunk.
        rows = torch.arange(len(qkv), dtype=torch.int32, device="cpu")
        chunks = torch.stack([rows, torch.ones_like(rows), -1 - layout.previous, layout.targets], 1)
        chains = torch.stack([rows, rows + 1, torch.zeros_like(rows)], 1)
    else:
        chunks = layout.chunks.table
        chains = layout.chunks.chains[: int(layout.chunks.chain_count)]
    for level in chains.split(chains[:, 2].bincount().tolist()):
        _delta_rule((out, qkv, log_decay, beta, pool, chunks, level), len(level), sizes)
    return out

"""y[r] = Σ weight[n] * x[the n-th ancestor of r], for each channel, with an optional SiLU.

x, result: [rows, channels]. weight: [width, channels], float32, with the newest token's tap first.
pool: [slots, width - 1, channels], the saved states. Each holds a sequence's last inputs, newest first.
A row finds its ancestors by following `previous`, so a fork within a step needs no state, and all rows run at once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sidebranch_kernels.interface import StateLayout
from sidebranch_kernels.triton_ops.target import row_options

_BLOCK = 1024


@triton.jit
def _tree_convolution(
    x: tl.tensor,
    weight: tl.tensor,
    pool: tl.tensor,
    previous: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SILU: tl.constexpr,
) -> None:
    blocks_in_row = (CHANNELS + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks_in_row).to(tl.int64)
    columns = tl.program_id(0) % blocks_in_row * BLOCK + tl.arange(0, BLOCK)
    inside, target = columns < CHANNELS, tl.load(targets + row).to(tl.int64)
    newer = tl.load(x + row * CHANNELS + columns, inside, 0.0)
    total = newer.to(tl.float32) * tl.load(weight + columns, inside, 0.0)
    at, age = tl.load(previous + row).to(tl.int64), 0
    for tap in tl.static_range(1, WIDTH):
        if at >= 0:
            older = tl.load(x + at * CHANNELS + columns, inside, 0.0)
            at = tl.load(previous + at).to(tl.int64)
        else:
            older = tl.load(pool + ((-1 - at) * (WIDTH - 1) + age) * CHANNELS + columns, inside, 0.0)
            age += 1
        total += older.to(tl.float32) * tl.load(weight + tap * CHANNELS + columns, inside, 0.0)
        if target >= 0:
            tl.debug_barrier()  # In a decode step, this store may overwrite the pool entry that was just loaded.
            tl.store(pool + (target * (WIDTH - 1) + tap - 1) * CHANNELS + columns, newer, inside)
        newer = older
    tl.store(out + row * CHANNELS + columns, total * tl.sigmoid(total) if SILU else total, inside)


def tree_convolution(x: Tensor, weight: Tensor, pool: Tensor, layout: StateLayout, silu: bool = False) -> Tensor:
    rows, channels = x.shape
    out = torch.empty_like(x)
    _tree_convolution[(rows * triton.cdiv(channels, _BLOCK),)](
        x,
        weight,
        pool,
        layout.previous,
        layout.targets,
        out,
        channels,
        len(weight),
        _BLOCK,
        silu,
        **row_options(_BLOCK),
    )
    return out

"""silu(gate) * up, or with GELU's tanh approximation.

gate_up: [rows, 2 * width], from the merged matmul. Result: [rows, width].
The kernel makes one pass over memory, whereas unfused code would write silu(gate) and read it back.
"""

import triton
import triton.language as tl
from torch import Tensor

from sidebranch_kernels.triton_ops.target import row_options

_BLOCK = 1024


@triton.jit
def activate(row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, GELU: tl.constexpr) -> tl.tensor:
    """Returns some columns of the result in float32, for the row of gate_up that `row` points to."""
    gate = tl.load(row + columns, columns < WIDTH, 0.0).to(tl.float32)
    up = tl.load(row + WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    inner = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate) if GELU else gate  # 2 √(2 / π)
    return gate * tl.sigmoid(inner) * up


@triton.jit
def _gated_activation(
    gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr
) -> None:
    blocks_in_row = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks_in_row).to(tl.int64)
    columns = tl.program_id(0) % blocks_in_row * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + row * WIDTH + columns, activate(gate_up + row * 2 * WIDTH, columns, WIDTH, GELU), columns < WIDTH)


def gated_activation(gate_up: Tensor, gelu: bool = False) -> Tensor:
    rows = len(gate_up)
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    _gated_activation[(rows * triton.cdiv(width, _BLOCK),)](gate_up, out, width, _BLOCK, gelu, **row_options(_BLOCK))
    return out

"""c = a b, the inner loop of every matmul here.

    a  [rows, depth], with any strides
    b  [depth, BLOCK]
    c  [rows, BLOCK], in float32

Each value of `a` is broadcast to all lanes, so no sum crosses lanes, and each sum runs in order of depth. A result thus
has the same bits however many rows there are. It is added to `c` only when it is whole, so that a large `c` does not
swallow its small terms. The pointers' types choose the arithmetic: both are float32, or `b` is bfloat16 and is widened,
or both are pairs of bfloat16 for AVX512-BF16.
"""

from typing import NamedTuple

from sidebranch_kernels.numba_ops import vectors as v
from sidebranch_kernels.numba_ops.vectors import LANES, Pointer, Tile, inline, jit

VECTORS = 3
BLOCK = VECTORS * LANES
TILE_ROWS = v.TARGET.registers // 4  # The sums of a tile take three quarters of the registers.
_HALF_TILE = TILE_ROWS // 2


class Product(NamedTuple):
    c: Pointer
    a: Pointer
    b: Pointer
    rows: int
    depth: int
    row_stride: int  # of `a`
    depth_stride: int  # of `a`
    adds: bool  # Whether the product is added to `c`.
    ahead: Pointer  # memory to prefetch meanwhile
    step: int  # the bytes to prefetch for each row of `b` and tile of `c`


@inline
def _multiply_tiles(p: Product, first: int, height: int, zeros: Tile, lines: int) -> int:
    """Computes tiles of the shape of `zeros` from row `first` on, while they fit. Returns the next row."""
    ahead = p.ahead
    while first + height <= p.rows:
        c = p.c + first * BLOCK
        sums = zeros
        for j in range(p.depth):
            for line in range(lines):
                v.prefetch(ahead + 64 * line, 2)
            ahead = ahead + p.step
            column = p.a + first * p.row_stride + j * p.depth_stride
            sums = v.add_outer_product(p.b + j * BLOCK, column, p.row_stride, sums)
        v.store_tile(c, BLOCK, sums + v.load_tile(c, BLOCK, zeros) if p.adds else sums)
        first += height
    return first


@jit
def multiply(p: Product, columns: int) -> None:
    """Computes the vectors that hold the first `columns` columns."""
    if columns > 2 * LANES:
        tile = v.zeros(TILE_ROWS, VECTORS)
        # A constant number of prefetches keeps branches out of the inner loop.
        done = _multiply_tiles(p, 0, TILE_ROWS, tile, 3) if p.step > 64 else 0
        done = _multiply_tiles(p, done, TILE_ROWS, tile, 1)
        done = _multiply_tiles(p, done, _HALF_TILE, v.zeros(_HALF_TILE, VECTORS), 3)
        _multiply_tiles(p, done, 1, v.zeros(1, VECTORS), 3)
    elif columns > LANES:
        done = _multiply_tiles(p, 0, TILE_ROWS, v.zeros(TILE_ROWS, 2), 1)
        _multiply_tiles(p, done, 1, v.zeros(1, 2), 0)
    else:
        done = _multiply_tiles(p, 0, 8, v.zeros(8, 1), 1)  # Eight sums keep the multipliers busy.
        _multiply_tiles(p, done, 1, v.zeros(), 0)


@jit
def transpose(target: Pointer, target_stride: int, source: Pointer, stride: int, rows: int, columns: int) -> None:
    """Transposes a source of [rows, columns] in whole squares of LANES, so both matrices need room for that padding."""
    for row in range(0, rows, LANES):
        for column in range(0, columns, LANES):
            square = v.load_tile(source + row * stride + column, stride, v.zeros(LANES, 1))
            v.store_tile(target + column * target_stride + row, target_stride, v.transposed(square))


@inline
def divide_up(count: int, size: int) -> int:
    return (count + size - 1) // size

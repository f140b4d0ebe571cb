"""c = a b on Intel's AMX, for a strip of 16 rows. The operands are pairs of bfloat16, with the shapes in `blocks.py`.

An AMX register holds a square of 16 x 16 words, and one instruction adds the product of two squares to a third. That
instruction sums its depth before it adds, so a sum keeps its bits only if it is always cut into the same squares.
"""

import struct
from typing import Any

from llvmlite import ir
from numba import types

from sidebranch_kernels.numba_ops import vectors as v
from sidebranch_kernels.numba_ops.blocks import BLOCK, Product
from sidebranch_kernels.numba_ops.vectors import Code, Value, jit

SIDE = 16


def _instruction(name: str, registers: int) -> Any:
    """Defines a primitive whose first arguments are constant register numbers."""

    def write(code: Code, *values: Value) -> None:
        numbers = [ir.IntType(8)(each.literal_value) for each in code.types[:registers]]
        code.call(f"x86.{name}", ir.VoidType(), *numbers, *values[registers:])

    return v.primitive(lambda *kinds: types.none if v.is_constant(*kinds[:registers]) else None)(write)


_zero = _instruction("tilezero", 1)
_load = _instruction("tileloadd64", 1)
_stream = _instruction("tileloaddt164", 1)  # This load leaves `b` in the L1 cache.
_store = _instruction("tilestored64", 1)
_add_product = _instruction("tdpbf16ps", 3)
release = _instruction("tilerelease", 0)


@v.primitive(types.none)
def start(code: Code) -> None:
    """Gives all eight registers 16 rows of 64 bytes. Each thread calls this, since other libraries set other shapes."""
    shapes = struct.pack("<B15x8H16x8B8x", 1, *[4 * SIDE] * 8, *[SIDE] * 8)
    code.call("x86.ldtilecfg", ir.VoidType(), code.context.insert_const_bytes(code.builder.module, shapes))


@jit
def multiply_strip(p: Product, row: int, terms: int) -> None:
    """Computes SIDE rows of `c` from `row` on. Here `a` is a sum of `terms` matrices that lie `p.depth_stride` apart.

    Registers 0 to 2 hold the sums, 3 holds a square of `a`, and 5 to 7 hold the squares of `b`.
    """
    c = v.as_bytes(p.c + row * BLOCK)
    if p.adds:
        _load(0, c, 4 * BLOCK), _load(1, c + 64, 4 * BLOCK), _load(2, c + 128, 4 * BLOCK)
    else:
        _zero(0), _zero(1), _zero(2)
    for j in range(0, p.depth, SIDE):
        b = v.as_bytes(p.b + j * BLOCK)
        _load(5, b, 4 * BLOCK), _load(6, b + 64, 4 * BLOCK), _load(7, b + 128, 4 * BLOCK)
        for term in range(terms):
            _stream(3, v.as_bytes(p.a + row * p.row_stride + term * p.depth_stride + j), 4 * p.row_stride)
            _add_product(0, 3, 5), _add_product(1, 3, 6), _add_product(2, 3, 7)
        for line in range(j * p.step, (j + SIDE) * p.step, 64):
            v.prefetch(p.ahead + line, 2)
    _store(0, c, 4 * BLOCK), _store(1, c + 64, 4 * BLOCK), _store(2, c + 128, 4 * BLOCK)

"""The vector layer: pointers, and tiles of SIMD registers. LLVM lowers them for AVX2, AVX-512 and NEON alike.

As in Triton, a kernel sees a tensor as a pointer, and loads tiles from it. A tile is [rows, columns] vectors of LANES
values each, and a vector is a tile of [1, 1]. Arithmetic broadcasts scalars, single rows and single columns.

Tiles hold float32, which bfloat16 is widened to as it is loaded, or int32, in which a word is a pair of bfloat16
values. Nothing uses fast-math, so NaN reaches the output, and only `fma` fuses a multiply with an add.
"""

import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, models, register_jitable, register_model

from sidebranch_kernels import processor

Pointer: TypeAlias = Any
Tile: TypeAlias = Any
Value: TypeAlias = Any  # a value of LLVM's IR

TARGET = processor.find_target() or processor.AVX2
LANES = TARGET.lanes
HAS_PAIRS = "+avx512bf16" in TARGET.features
HAS_AMX = "+amx-bf16" in TARGET.features
BFLOAT16 = types.Record.make_c_struct([("bits", types.uint16)])  # A record cannot be mistaken for a number.

OPTIONS = {"error_model": "numpy", "boundscheck": False, "_nrt": False, "no_cfunc_wrapper": True}
jit: Any = register_jitable(forceinline=False, **OPTIONS)
inline: Any = register_jitable(forceinline=True, **OPTIONS)

_INT32 = ir.IntType(32)
_FLOATS, _WORDS, _HALVES = (ir.VectorType(each, LANES) for each in (ir.FloatType(), _INT32, ir.IntType(16)))
_VECTORS = {types.float32: _FLOATS, types.int32: _WORDS, BFLOAT16: _HALVES}
_VECTORS[types.boolean] = ir.VectorType(ir.IntType(1), LANES)
_NAMES = {kind: f"v{LANES}{kind.element.intrinsic_name}" for kind in _VECTORS.values()}


class _TileType(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any, rows: int = 1, columns: int = 1) -> None:
        self.element = types.float32 if element == BFLOAT16 else element
        self.rows, self.columns = rows, columns
        super().__init__(f"Tile({self.element}, {rows}, {columns}, {LANES})")


@register_model(_TileType)
class _TileModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, tile: _TileType) -> None:
        super().__init__(manager, tile, ir.ArrayType(_VECTORS[tile.element], tile.rows * tile.columns))


class Code:
    """Writes the LLVM IR for one call of a primitive. `types` holds the Numba types of the call's arguments."""

    def __init__(self, context: Any, builder: Any, call: Any) -> None:
        self.context = context
        self.builder = builder
        self.types = call.args
        self.result = call.return_type

    def call(self, name: str, result: Any, *arguments: Value, **options: Any) -> Value:
        """Calls one of LLVM's intrinsics."""
        kind = ir.FunctionType(result, [each.type for each in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, kind, f"llvm.{name}")
        return self.builder.call(function, arguments, **options)

    def tile(self, make_vector: Callable[[int, int], Value]) -> Value:
        """Builds the result from its vector at each row and column."""
        vectors = [make_vector(row, column) for row in range(self.result.rows) for column in range(self.result.columns)]
        return cgutils.pack_array(self.builder, vectors)

    def vector(self, kind: Any, value: Value, row: int, column: int) -> Value:
        """Returns the vector at a row and column of a tile or a scalar, after broadcasting."""
        if isinstance(kind, _TileType):
            return self.builder.extract_value(value, row % kind.rows * kind.columns + column % kind.columns)
        return self.splat(self.context.cast(self.builder, value, kind, types.float32))

    def splat(self, scalar: Value) -> Value:
        first = self.builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, _INT32(0))
        return self.shuffle(first, first, [0] * LANES)

    def shuffle(self, first: Value, second: Value, order: list[int]) -> Value:
        return self.builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(order))(order))

    def address(self, pointer: Value, stride: Value, row: int, column: int) -> Value:
        offset = self.builder.add(self.builder.mul(stride, stride.type(row)), stride.type(column * LANES))
        return self.builder.gep(pointer, [offset])

    def read(self, pointer: Value, mask: Value = None) -> Value:
        """Loads a vector. The call's first argument gives the type in memory."""
        kind = _VECTORS[self.types[0].dtype]
        pointer = self.builder.bitcast(pointer, kind.as_pointer())
        if mask is None:
            vector = self.builder.load(pointer, align=2)
        else:
            vector = self.call(f"masked.load.{_NAMES[kind]}.p0", kind, pointer, _INT32(2), mask, kind(None))
        if kind is not _HALVES:
            return vector
        return self.builder.bitcast(self.builder.shl(self.builder.zext(vector, _WORDS), _WORDS(16)), _FLOATS)

    def write(self, pointer: Value, vector: Value, mask: Value = None) -> None:
        if self.types[0].dtype == BFLOAT16:
            vector = self.round(vector)
        pointer = self.builder.bitcast(pointer, _VECTORS[self.types[0].dtype].as_pointer())
        if mask is None:
            self.builder.store(vector, pointer, align=2)
        else:
            self.call(f"masked.store.{_NAMES[vector.type]}.p0", ir.VoidType(), vector, pointer, _INT32(2), mask)

    def round(self, vector: Value) -> Value:
        """Rounds to the nearest bfloat16, with ties to even."""
        builder = self.builder
        if HAS_PAIRS:
            return self.call("x86.avx512bf16.cvtneps2bf16.512", _HALVES, vector)
        bits = builder.bitcast(vector, _WORDS)
        half = builder.add(builder.and_(builder.lshr(bits, _WORDS(16)), _WORDS(1)), _WORDS(0x7FFF))
        rounded = builder.lshr(builder.add(bits, half), _WORDS(16))
        is_nan = builder.fcmp_unordered("!=", vector, vector)
        return builder.trunc(builder.select(is_nan, _WORDS(0x7FC0), rounded), _HALVES)

    def with_mask(self, count: Value, access: Callable[[Value], None]) -> None:
        """Writes an access to `count` lanes. Only a tail is masked, because masks are slow on AMD and Arm."""
        if count is None:
            return access(None)
        is_whole = self.builder.icmp_signed(">=", count, count.type(LANES))
        with self.builder.if_else(is_whole, likely=True) as (whole, tail):
            with whole:
                access(None)
            with tail:
                limit = self.splat(self.builder.trunc(count, _INT32))
                access(self.builder.icmp_signed("<", _WORDS(list(range(LANES))), limit))


def primitive(result: Any, function: Any = None, patterns: Any = None) -> Any:
    """Lets kernels call the decorated function, which takes a `Code` and the arguments' values, and writes their IR.

    `result` is the result's type, or a function from the arguments' types to that type, or to None if they do not fit.
    To overload an operator, pass it as `function`, with the `patterns` of arguments that the overload takes.
    """

    def define(write: Callable[..., Value]) -> Any:
        class Template(AbstractTemplate):  # type: ignore[misc]
            key = function or write

            def generic(self, arguments: tuple[Any, ...], keywords: Any) -> Any:
                found = result if isinstance(result, types.Type) else result(*arguments)
                widened = [types.int64 if each == types.int32 else each for each in arguments]
                return None if found is None else signature(found, *widened)

        def lower(context: Any, builder: Any, call: Any, values: Any) -> Value:
            value = write(Code(context, builder, call), *values)
            return context.get_dummy_value() if call.return_type == types.none else value

        infer_global(function or write, types.Function(Template))
        for pattern in patterns or [(types.VarArg(types.Any),)]:
            lower_builtin(function or write, *pattern)(lower)
        return write

    return define


def _elementwise(write: Callable[..., Value], element: Any = types.float32, operators: tuple[Any, ...] = ()) -> Any:
    """Defines a primitive, and any operators, from a function that writes the IR for one vector of the result."""

    def result(*operands: Any) -> _TileType | None:
        tiles = [each for each in operands if isinstance(each, _TileType)]
        return _TileType(element, max(t.rows for t in tiles), max(t.columns for t in tiles)) if tiles else None

    def write_tile(code: Code, *values: Value) -> Value:
        operands = list(zip(code.types, values, strict=True))
        return code.tile(lambda *place: write(code, *(code.vector(*operand, *place) for operand in operands)))

    for each in operators:
        primitive(result, each, [(_TileType, types.Any), (types.Number, _TileType)])(write_tile)
    return primitive(result)(write_tile)


def _fma(code: Code, a: Value, b: Value, c: Value) -> Value:
    """Computes a * b + c with one rounding. For pairs, it adds the high halves' product, and then the low halves'."""
    if a.type == _WORDS:
        return code.call("x86.avx512bf16.dpbf16ps.512", _FLOATS, c, a, b)
    return code.call(f"fma.v{LANES}f32", _FLOATS, a, b, c)


@partial(_elementwise, element=types.int32)
def pair(code: Code, high: Value, low: Value) -> Value:
    """Rounds two vectors to bfloat16, as the high and the low halves of one vector's words."""
    return code.builder.bitcast(code.shuffle(code.round(low), code.round(high), _interleaved(0, 2 * LANES)), _WORDS)


@_elementwise
def low_bits_as_exponent(code: Code, x: Value) -> Value:
    return code.builder.bitcast(code.builder.shl(code.builder.bitcast(x, _WORDS), _WORDS(23)), _FLOATS)


def _interleaved(start: int, count: int) -> list[int]:
    return [start + index // 2 + index % 2 * LANES for index in range(count)]


_elementwise(lambda code, a, b: code.builder.fadd(a, b), operators=(operator.add, operator.iadd))
_elementwise(lambda code, a, b: code.builder.fsub(a, b), operators=(operator.sub, operator.isub))
_elementwise(lambda code, a, b: code.builder.fmul(a, b), operators=(operator.mul, operator.imul))
_elementwise(lambda code, a, b: code.builder.fdiv(a, b), operators=(operator.truediv,))
_elementwise(lambda code, a, b: code.builder.fcmp_ordered("<", a, b), types.boolean, (operator.lt,))
_elementwise(lambda code, a, b: code.builder.fcmp_ordered("<=", a, b), types.boolean, (operator.le,))
_elementwise(lambda code, a, b: code.builder.and_(a, b), types.boolean, (operator.and_,))
fma = _elementwise(_fma)
where = _elementwise(lambda code, mask, a, b: code.builder.select(mask, a, b))
maximum = _elementwise(lambda code, a, b: code.builder.select(code.builder.fcmp_ordered(">", a, b), a, b))  # b on NaN


@primitive(lambda *shape: _TileType(types.float32, *(n.literal_value for n in shape)) if is_constant(*shape) else None)
def zeros(code: Code, *shape: Value) -> Value:
    """Returns a vector of zeros, or a tile of them if it is given constant numbers of rows and columns."""
    return code.tile(lambda row, column: _FLOATS(None))


def is_constant(*kinds: Any) -> bool:
    return all(isinstance(kind, types.IntegerLiteral) for kind in kinds)


@primitive(types.float32)
def sum_of_lanes(code: Code, vector: Value) -> Value:
    operands = _FLOATS.element(0), code.builder.extract_value(vector, 0)
    return code.call(f"vector.reduce.fadd.v{LANES}f32", _FLOATS.element, *operands, fastmath=["reassoc"])


@primitive(lambda square: square)
def transposed(code: Code, square: Value) -> Value:
    """Transposes a tile of [LANES, 1] vectors."""
    rows = cgutils.unpack_tuple(code.builder, square)
    halves = [_interleaved(start, LANES) for start in (0, LANES // 2)]
    for _ in range(LANES.bit_length() - 1):
        rows = [code.shuffle(rows[i // 2], rows[(i + LANES) // 2], halves[i % 2]) for i in range(LANES)]
    return cgutils.pack_array(code.builder, rows)


@primitive(lambda pointer, *count: _TileType(pointer.dtype))
def load(code: Code, pointer: Value, count: Value = None) -> Value:
    """Loads a vector. With `count`, it reads at most that many values, and the other lanes are 0."""
    vector = cgutils.alloca_once(code.builder, _VECTORS[code.result.element])
    code.with_mask(count, lambda mask: code.builder.store(code.read(pointer, mask), vector))
    return code.tile(lambda row, column: code.builder.load(vector))


@primitive(types.none)
def store(code: Code, pointer: Value, tile: Value, count: Value = None) -> None:
    """Stores a vector, or at most `count` of its values."""
    code.with_mask(count, lambda mask: code.write(pointer, code.vector(code.types[1], tile, 0, 0), mask))


@primitive(lambda pointer, stride, like: _TileType(pointer.dtype, like.rows, like.columns))
def load_tile(code: Code, pointer: Value, stride: Value, like: Value) -> Value:
    """Loads a tile of the shape of `like`, whose rows lie `stride` apart."""
    return code.tile(lambda row, column: code.read(code.address(pointer, stride, row, column)))


@primitive(lambda row, column, stride, sums: sums)
def add_outer_product(code: Code, row: Value, column: Value, stride: Value, sums: Value) -> Value:
    """Returns sums[i] + column[i * stride] * row. For pairs, each lane adds the products of both halves."""
    vectors = [code.read(code.address(row, stride, 0, j)) for j in range(code.result.columns)]
    # Each value is loaded just before its use, because all of them together would not fit in the registers.
    scalar = cache(lambda i: code.splat(code.builder.load(code.address(column, stride, i, 0))))
    return code.tile(lambda i, j: _fma(code, scalar(i), vectors[j], code.vector(code.result, sums, i, j)))


@primitive(types.none)
def store_tile(code: Code, pointer: Value, stride: Value, tile: Value) -> None:
    for index, vector in enumerate(cgutils.unpack_tuple(code.builder, tile)):
        code.write(code.address(pointer, stride, *divmod(index, code.types[2].columns)), vector)


@primitive(lambda count, example=types.float32: types.CPointer(types.unliteral(example)))
def allocate(code: Code, count: Value, example: Value = None) -> Value:
    """Reserves stack memory until the caller returns, for `count` floats or values of the example's type."""
    memory = code.builder.alloca(code.context.get_data_type(code.result.dtype), count)
    memory.align = 64
    return memory


@primitive(lambda pointer, level: types.none if is_constant(level) else None)
def prefetch(code: Code, pointer: Value, level: Value) -> None:
    """Starts to fetch a line into the cache of level 1 or 2. Any address is allowed."""
    operands = code.builder.bitcast(pointer, cgutils.voidptr_t), *map(_INT32, (0, 4 - code.types[1].literal_value, 1))
    # The attribute keeps LLVM from unrolling the loop, which would bunch the prefetches and slow a decode step.
    code.call("prefetch.p0", ir.VoidType(), *operands, attrs=["convergent"])


def _cast_to(element: Any) -> Any:
    kind = types.CPointer(element)
    return primitive(kind)(lambda code, pointer: code.builder.bitcast(pointer, code.context.get_value_type(kind)))


as_floats, as_bfloat16, as_pairs, as_bytes = map(_cast_to, (types.float32, BFLOAT16, types.int32, types.uint8))
lane_numbers = primitive(_TileType(types.float32))(lambda code: code.tile(lambda *_: _FLOATS(list(range(LANES)))))
null = primitive(types.CPointer(types.float32))(lambda code: ir.FloatType().as_pointer()(None))
is_given = primitive(types.boolean)(lambda code, pointer: cgutils.is_not_null(code.builder, pointer))  # not None


@primitive(lambda a, b: a if isinstance(a, types.CPointer) else None, operator.add, [(types.CPointer, types.Integer)])
def _advance(code: Code, pointer: Value, offset: Value) -> Value:
    return code.builder.gep(pointer, [offset])


@inline
def copy(target: Pointer, source: Pointer, count: int) -> None:
    """Copies values, and converts them between float32 and bfloat16 if the pointers' types differ."""
    for i in range(0, count, LANES):
        store(target + i, load(source + i, count - i), count - i)

"""softmax(q kᵀ / √head_dim) v with an online softmax, for trees, decode steps and encoders alike.

    q, out        [rows, kv_heads, group, head_dim], in float32
    keys, values  [pool rows, kv_heads, head_dim], in float32 or bfloat16
    places        [rows, 3]: a row is at `position` in a sequence of `length`, whose key p is in slot paths[path + p]

A query is one head of one row. Each query has a lane in a block of BLOCK lanes, and keys are broadcast to the lanes, so
the softmax needs no sum across lanes. Neighbouring rows that have the same keys in a tile read those keys once.

Tiles start at multiples of _KEYS, and a query takes each of its tiles whole. So its sums have the same bits wherever
the tree forks or a step ends.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sidebranch_kernels.interface import UNLIMITED, DecodeLayout, HeadShape, LayerKV, PackedLayout, TreeLayout
from sidebranch_kernels.numba_ops import amx
from sidebranch_kernels.numba_ops import vectors as v
from sidebranch_kernels.numba_ops.blocks import BLOCK, Product, divide_up, multiply, transpose
from sidebranch_kernels.numba_ops.functions import LOG2_E, capped, exp2
from sidebranch_kernels.numba_ops.launching import Kernel, Team, take_tasks
from sidebranch_kernels.numba_ops.vectors import HAS_AMX, HAS_PAIRS, LANES, Pointer, inline, jit

_KEYS = 64
_MOST_BLOCKS = 8 if HAS_AMX else 4  # The blocks of a task share each copy of the keys and values.
# The three kinds of arithmetic, each named by the number of keys that one instruction sums.
_FLOATS, _PAIRS, _AMX = 1, 2, 2 * amx.SIDE


class _Attention(NamedTuple):
    out: Pointer
    q: Pointer
    keys: Pointer
    values: Pointer
    places: Pointer
    paths: Pointer
    rows: int
    kv_heads: int
    group: int
    head_dim: int
    q_stride: int  # between rows
    kv_stride: int
    before: int  # the most keys that a query sees before its own
    after: int
    arithmetic: int = _FLOATS
    scratch_slots: int = 0
    layer_offset: int = 0
    soft_cap: float = 0.0
    sinks: Pointer = None
    bias: Pointer = None  # [heads, 2 * bias_reach + 1]
    bias_reach: int = 0


class _Block(NamedTuple):
    """The state of BLOCK queries. The last dimension of every array is the lanes."""

    q: Pointer  # [head_dim], scaled so that the scores are in base 2
    out: Pointer  # [head_dim]
    top: Pointer  # the highest score so far
    mass: Pointer  # the sum of the weights so far
    position: Pointer


@inline
def _place(a: _Attention, row: int) -> tuple[int, int, int]:
    """Returns a row's position, its path, and the number of keys on that path up to the last one that it sees."""
    position = a.places[3 * row]
    return position, a.places[3 * row + 1], min(position + a.after + 1, a.places[3 * row + 2])


@inline
def _block(memory: Pointer, index: int, width: int) -> _Block:
    q = memory + index * (2 * width + 3) * BLOCK
    top = q + 2 * width * BLOCK
    return _Block(q, q + width * BLOCK, top, top + BLOCK, top + 2 * BLOCK)


@jit
def _start_block(a: _Attention, block: _Block, kv_head: int, first: int, lanes: int, width: int) -> None:
    scale = LOG2_E / math.sqrt(a.head_dim)
    for lane in range(divide_up(lanes, LANES) * LANES):
        row, member = divmod(first + min(lane, lanes - 1), a.group)  # Spare lanes repeat the last query.
        head = kv_head * a.group + member
        block.position[lane] = a.places[3 * row]
        block.top[lane] = a.sinks[head] * LOG2_E if v.is_given(a.sinks) else -1e30
        block.mass[lane] = v.is_given(a.sinks)
        for d in range(0, a.head_dim, LANES):  # Until the first tile, `out` is free to hold the queries as rows.
            q = v.load(a.q + row * a.q_stride + head * a.head_dim + d, a.head_dim - d) * scale
            if a.arithmetic == _FLOATS:
                v.store(block.out + lane * width + d, q)
            else:
                v.store(v.as_bfloat16(block.out + lane * width) + d, q)
    transpose(block.q, BLOCK, block.out, width, lanes, a.head_dim if a.arithmetic == _FLOATS else a.head_dim // 2)
    for i in range(0, width * BLOCK, LANES):
        v.store(block.out + i, 0.0)


@jit
def _finish_block(a: _Attention, block: _Block, kv_head: int, first: int, lanes: int, width: int) -> None:
    transpose(block.q, width, block.out, BLOCK, a.head_dim, lanes)
    for lane in range(lanes):
        row, member = divmod(first + lane, a.group)
        out = a.out + ((row * a.kv_heads + kv_head) * a.group + member) * a.head_dim
        share = 1 / block.mass[lane]
        for d in range(0, a.head_dim, LANES):
            v.store(out + d, v.load(block.q + lane * width + d) * share, a.head_dim - d)


@inline
def _continues(a: _Attention, row: int, tile: int) -> bool:
    """Returns whether a row's path holds all of the previous row's keys in a tile. Paths never rejoin after a fork."""
    _, earlier_path, earlier_length = _place(a, row - 1)
    _, path, length = _place(a, row)
    last = min(tile + _KEYS, earlier_length) - 1
    return bool(last < length and a.paths[path + last] == a.paths[earlier_path + last])


@jit
def _gather(a: _Attention, keys: Pointer, values: Pointer, kv_head: int, path: Pointer, count: int) -> None:
    """Copies a tile out of the pool, whose rows may lie 4 KiB apart and evict each other from the L1 cache."""
    size = a.head_dim
    previous = 0
    for key in range(divide_up(count, a.arithmetic) * a.arithmetic):
        slot = path[min(key, count - 1)]  # The padding repeats the last key, since another slot may hold NaN.
        offset = (slot if slot < a.scratch_slots else slot + a.layer_offset) * a.kv_stride + kv_head * size
        if not HAS_PAIRS or a.arithmetic == _FLOATS:
            v.copy(keys + key * size, a.keys + offset, size)
            v.copy(values + key * size, a.values + offset, size)
            continue
        v.copy(keys + key * size, v.as_floats(a.keys + offset), size // 2)
        for d in range(0, size if key % 2 else 0, LANES):
            both = v.pair(v.load(a.values + previous + d, size - d), v.load(a.values + offset + d, size - d))
            v.store(v.as_pairs(values) + key // 2 * size + d, both, size - d)
        previous = offset


@inline
def _multiply(c: Pointer, a: Pointer, b: Pointer, shape: tuple[int, ...], adds: bool, arithmetic: int) -> None:
    rows, columns, depth, row_stride, depth_stride = shape
    unused = v.as_bytes(b)
    pairs = Product(c, v.as_pairs(a), v.as_pairs(b), rows, depth // 2, row_stride, depth_stride, adds, unused, 0)
    if HAS_AMX and arithmetic == _AMX:
        for row in range(0, rows, amx.SIDE):
            amx.multiply_strip(pairs, row, 1)
    elif HAS_PAIRS and arithmetic == _PAIRS:
        multiply(pairs, columns)
    else:
        multiply(Product(c, a, b, rows, depth, row_stride, depth_stride, adds, unused, 0), columns)


@jit
def _weigh(a: _Attention, block: _Block, scores: Pointer, kv_head: int, lane: int, lanes: range, keys: range) -> None:
    """Turns one vector's scores, [keys], into weights, and rescales its earlier sums to the new highest score."""
    position = v.load(block.position + lane)
    is_inside = (lanes.start - lane <= v.lane_numbers()) & (v.lane_numbers() < lanes.stop - lane)
    earliest = v.where(is_inside, position - a.before, math.inf)
    latest = position + a.after
    unseen = v.where((earliest <= keys.start) & (keys.stop - 1 <= latest), 0.0, 1.0)  # Most tiles need no mask.
    is_plain = not (a.soft_cap or v.is_given(a.bias) or v.sum_of_lanes(unseen))
    for key in range(0) if is_plain else keys:
        score = scores + (key - keys.start) * BLOCK
        if a.soft_cap:
            v.store(score, capped(v.load(score), a.soft_cap * LOG2_E))
        for i in range(LANES if v.is_given(a.bias) else 0):
            distance = max(-a.bias_reach, min(key - int(block.position[lane + i]), a.bias_reach))
            score[i] += LOG2_E * a.bias[kv_head * (2 * a.bias_reach + 1) + a.bias_reach + distance]
        v.store(score, v.where((earliest <= key) & (key <= latest), v.load(score), -math.inf))
    top = v.load(block.top + lane)
    for key in range(len(keys)):
        top = v.maximum(v.load(scores + key * BLOCK), top)
    keep = exp2(v.load(block.top + lane) - top)
    mass = v.zeros()  # A tile is summed apart, since a sink's weight would swallow small ones added one by one.
    if HAS_PAIRS and a.arithmetic != _FLOATS:
        for i in range(len(keys) // 2):
            early, late = exp2(v.load(scores + 2 * i * BLOCK) - top), exp2(v.load(scores + (2 * i + 1) * BLOCK) - top)
            v.store(v.as_pairs(scores) + i * BLOCK, v.pair(early, late))
            mass += early + late
    else:
        for key in range(len(keys)):
            weight = exp2(v.load(scores + key * BLOCK) - top)
            v.store(scores + key * BLOCK, weight)
            mass += weight
    v.store(block.top + lane, top)
    v.store(block.mass + lane, v.fma(v.load(block.mass + lane), keep, mass))
    for d in range(a.head_dim if v.sum_of_lanes(1.0 - keep) else 0):
        v.store(block.out + d * BLOCK + lane, v.load(block.out + d * BLOCK + lane) * keep)


@inline
def _absorb(a: _Attention, block: _Block, copies: tuple[Pointer, ...], kv_head: int, lanes: range, tile: range) -> None:
    """Adds the keys and values at the positions in `tile` to some lanes of a block."""
    keys, values, scores = copies
    start, stop = tile.stop, tile.start
    for lane in lanes:
        start = min(start, max(int(block.position[lane]) - a.before, tile.start))
        stop = max(stop, min(int(block.position[lane]) + a.after + 1, tile.stop))
    if start >= stop:
        return
    seen = range(start // a.arithmetic * a.arithmetic, divide_up(stop, a.arithmetic) * a.arithmetic)
    skipped = seen.start - tile.start
    on_amx = a.arithmetic == _AMX  # AMX computes all the lanes of a block.
    first = 0 if on_amx else lanes.start // LANES * LANES
    columns = BLOCK if on_amx else lanes.stop - first
    size = a.head_dim
    _multiply(scores, keys + skipped * size, block.q + first, (len(seen), columns, size, size, 1), False, a.arithmetic)
    for lane in range(0, columns, LANES):
        _weigh(a, block, scores + lane, kv_head, first + lane, lanes, seen)
    strides = (_KEYS // 2, 1) if on_amx else (1, size)
    values = values + skipped // min(a.arithmetic, 2) * strides[1]
    _multiply(block.out + first, values, scores, (size, columns, len(seen), *strides), True, a.arithmetic)


@Kernel
def _attend(team: Team, a: _Attention) -> None:
    """A task is the queries [first, stop) of one KV head."""
    queries = a.rows * a.group
    size = BLOCK * max(1, min(_MOST_BLOCKS, a.kv_heads * queries // (4 * BLOCK * team.threads)))
    tasks = divide_up(queries, size)
    width = divide_up(a.head_dim, LANES) * LANES
    blocks = v.allocate(_MOST_BLOCKS * (2 * width + 3) * BLOCK)
    keys, values = v.allocate(_KEYS * width), v.allocate(_KEYS * width)
    # AMX reads the values as [head_dim, pairs of keys], which fit behind the pairs themselves.
    copies = keys, values + (a.arithmetic == _AMX) * _KEYS // 2 * width, v.allocate(_KEYS * BLOCK)
    if HAS_AMX and a.arithmetic == _AMX:
        amx.start()
    for task in take_tasks(Team(0, 1, team.counters), a.kv_heads * tasks):  # One queue ends with the shortest tasks.
        kv_head = task // tasks
        first = (tasks - 1 - task % tasks) * size  # The last rows have the most keys, so they go first.
        stop = min(first + size, queries)
        for i in range(first, stop, BLOCK):
            _start_block(a, _block(blocks, (i - first) // BLOCK, width), kv_head, i, min(BLOCK, stop - i), width)
        rows = range(first // a.group, divide_up(stop, a.group))
        longest = 0
        for row in rows:
            longest = max(longest, _place(a, row)[2])
        for tile in range(0, longest, _KEYS):
            sharing = rows.start  # the first of the rows that have the same keys in this tile
            needed = 0
            for row in rows:
                position, path, length = _place(a, row)
                if position - a.before < tile + _KEYS:
                    needed = max(needed, min(length - tile, _KEYS))
                if row + 1 < rows.stop and _continues(a, row + 1, tile):
                    continue
                if needed:
                    _gather(a, keys, values, kv_head, a.paths + path + tile, needed)
                    if HAS_AMX and a.arithmetic == _AMX:
                        transpose(copies[1], _KEYS // 2, values, width, _KEYS // 2, width)
                    low, high = max(sharing * a.group - first, 0), min((row + 1) * a.group, stop) - first
                    for index in range(low // BLOCK, divide_up(high, BLOCK)):
                        lanes = range(max(low - index * BLOCK, 0), min(high - index * BLOCK, BLOCK))
                        _absorb(a, _block(blocks, index, width), copies, kv_head, lanes, range(tile, tile + needed))
                sharing, needed = row + 1, 0
        for i in range(first, stop, BLOCK):
            _finish_block(a, _block(blocks, (i - first) // BLOCK, width), kv_head, i, min(BLOCK, stop - i), width)
    if HAS_AMX and a.arithmetic == _AMX:
        amx.release()


def tree_attention(
    q: Tensor,
    kv: LayerKV,
    layout: TreeLayout | DecodeLayout,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    if _attend not in layout.derived:
        layout.derived[_attend] = _tree_places(layout) if isinstance(layout, TreeLayout) else _decode_places(layout)
    places, paths = layout.derived[_attend]
    rows, heads, head_dim = q.shape
    out = torch.zeros_like(q) if len(places) < rows else torch.empty_like(q)  # The layout leaves out padding rows.
    kv_heads = kv.keys.shape[1]
    arithmetic = _FLOATS
    if HAS_PAIRS and kv.keys.dtype == torch.bfloat16 and head_dim % 2 == 0:
        arithmetic = _AMX if HAS_AMX and head_dim % _AMX == 0 else _PAIRS
    sizes = min(len(places), rows), kv_heads, heads // kv_heads, head_dim, heads * head_dim, kv_heads * head_dim
    before = min(window or UNLIMITED, UNLIMITED) - 1
    options: Any = arithmetic, kv.scratch_slots, kv.layer_offset, float(soft_cap or 0), sinks
    _attend(_Attention(out, q, kv.keys, kv.values, places, paths, *sizes, before, 0, *options))
    return out


def packed_attention(
    qkv: Tensor, shape: HeadShape, layout: PackedLayout, bias: Tensor | None = None, reach: int | None = None
) -> Tensor:
    if _attend not in layout.derived:
        tiles = layout.tiles[: int(layout.tile_count)]
        row, rows, position, length = tiles[tiles[:, 0].argsort()].T
        layout.derived[_attend] = _places(row, rows, position, row - position, length)
    places = layout.derived[_attend][: len(qkv)]
    slots = torch.arange(len(qkv), dtype=torch.int32, device="cpu")
    width = shape.heads * shape.head_dim
    out = qkv.new_empty(len(qkv), width)
    out[len(places) :] = 0
    reach = UNLIMITED if reach is None else reach
    sizes = len(places), shape.heads, 1, shape.head_dim, 3 * width, 3 * width, reach, reach
    q, keys, values = qkv[0].split(width)
    a = _Attention(out, q, keys, values, places, slots, *sizes)
    _attend(a if bias is None else a._replace(bias=bias, bias_reach=bias.shape[1] // 2))
    return out


def _places(row: Tensor, rows: Tensor, position: Tensor, path: Tensor, length: Tensor) -> Tensor:
    """Expands runs of consecutive rows into one place for each row."""
    places = torch.stack([position - row, path, length], 1).repeat_interleave(rows, 0)
    places[:, 0] += torch.arange(len(places), device="cpu")
    return places


def _tree_places(layout: TreeLayout) -> tuple[Tensor, Tensor]:
    row, rows, position, path = layout.runs[: int(layout.tiles[: int(layout.tile_count), 1].max())].T
    return _places(row, rows, position, path, position + rows), layout.paths


def _decode_places(layout: DecodeLayout) -> tuple[Tensor, Tensor]:
    """Joins each row's segments into a whole path."""
    segments = layout.segments[: int(layout.segment_count)].tolist()
    lengths = layout.positions[: max(row + rows for row, rows, *_ in segments)] + 1
    paths = lengths.new_zeros(len(lengths), int(lengths.max()))
    for row, rows, start, stop, path, _ in segments:
        paths[row : row + rows, start:stop] = layout.paths[path + start : path + stop]
    starts = torch.arange(0, paths.numel(), paths.shape[1], dtype=torch.int32, device="cpu")
    return torch.stack([lengths - 1, starts, lengths], 1), paths

"""Each row's k highest logits, and its log-sum-exp, from slabs of the vocabulary that arrive one after another.

    slab   [reads, at most SLAB] logits
    lists  [reads, CAPACITY] keys; a key is a logit above its inverted token id, so no two keys of a row are equal

A row's list holds, in no order, every key so far that reaches the row's floor. A slab usually only adds to it. If the
list would overflow, bisection raises the floor until little more than k keys reach it. That happens about three times
for 150,000 logits in random order and k = 100, and at worst once for each slab.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sidebranch_kernels.interface import MAX_TOP_K
from sidebranch_kernels.triton_ops.target import row_options

SLAB = 4096  # At 8,192 rows, a slab takes 128 MiB, and its matmul is about eight waves of programs on an H100.
CAPACITY = 2 * MAX_TOP_K
_COMPARED = tl.constexpr(8)  # the keys that one step of ranking compares a list with
_NO_KEY = tl.constexpr(-(2**63))
_HIGHEST_KEY = tl.constexpr(2**63 - 1)


@triton.jit
def log_sum_exp(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    peak = tl.max(x, AXIS)
    return peak + tl.log(tl.sum(tl.exp(x - tl.expand_dims(peak, AXIS)), AXIS))


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    """Maps the bits of floats to integers in the same order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _count(keys: tl.tensor, floor: tl.tensor) -> tl.tensor:
    return tl.sum((keys >= floor).to(tl.int32))


@triton.jit
def _append(end: tl.tensor, keys: tl.tensor, floor: tl.tensor) -> None:
    tl.store(end + (tl.cumsum((keys >= floor).to(tl.int32), 0) - 1), keys, keys >= floor)


@triton.jit(do_not_specialize=["index", "k"])
def _add_slab(
    slab: tl.tensor,
    lists: tl.tensor,
    lengths: tl.tensor,
    floors: tl.tensor,
    partial: tl.tensor,
    index: int,
    k: int,
    VOCABULARY: tl.constexpr,
    COLUMNS: tl.constexpr,
    CAPACITY: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    lists += row * CAPACITY
    columns, places = tl.arange(0, COLUMNS), tl.arange(0, CAPACITY)
    token_ids = index * COLUMNS + columns
    # Without a mask, the load is vectorised. What lies past the vocabulary's end is dropped afterwards.
    logits = tl.where(token_ids < VOCABULARY, tl.load(slab + row * COLUMNS + columns), float("-inf"))
    tl.store(partial + row * tl.cdiv(VOCABULARY, COLUMNS) + index, log_sum_exp(logits, 0))
    keys = (_ordered(logits.to(tl.int32, bitcast=True)).to(tl.int64) << 32) | (0x7FFFFFFF - token_ids).to(tl.int64)
    keys = tl.where(token_ids < VOCABULARY, keys, _NO_KEY)
    length, floor = tl.load(lengths + row), tl.load(floors + row)
    total = length + _count(keys, floor)
    if total > CAPACITY:
        listed = tl.load(lists + places, places < length, _NO_KEY)
        ceiling = tl.full((), _HIGHEST_KEY, tl.int64)  # Fewer than k keys reach this.
        while total > k + CAPACITY // 16:
            middle = (floor & ceiling) + ((floor ^ ceiling) >> 1)  # This mean cannot overflow.
            reaching = _count(listed, middle) + _count(keys, middle)
            floor = tl.where(reaching >= k, middle, floor)
            ceiling = tl.where(reaching >= k, ceiling, middle)
            total = tl.where(reaching >= k, reaching, total)
        length = _count(listed, floor)
        tl.debug_barrier()  # Every thread has read the list before any overwrites it.
        _append(lists, listed, floor)
    _append(lists + length, keys, floor)
    tl.debug_barrier()  # The same holds for the length and the floor.
    tl.store(lengths + row, total)
    tl.store(floors + row, floor)


@triton.jit
def rank_list(lists: tl.tensor, length: tl.tensor, CAPACITY: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns one list's logits, tokens and ranks. A rank is the number of higher keys, so empty places rank last."""
    places = tl.arange(0, CAPACITY)
    keys = tl.where(places < length, tl.load(lists + places), _NO_KEY)
    higher = tl.zeros((_COMPARED, CAPACITY), tl.int32)
    for start in range(0, length, _COMPARED):
        others = start + tl.arange(0, _COMPARED)
        higher += (tl.load(lists + others, others < length, _NO_KEY)[:, None] > keys[None, :]).to(tl.int32)
    logits = _ordered((keys >> 32).to(tl.int32)).to(tl.float32, bitcast=True)
    return logits, 0x7FFFFFFF - keys.to(tl.int32), tl.sum(higher, 0)


class TopK:
    """The scratch memory of one selection. Write logits to `slab` and call `add`, until the vocabulary is covered."""

    def __init__(self, hidden: Tensor, vocabulary: int, tile: int, k: int) -> None:
        reads = len(hidden)
        columns = min(SLAB, max(triton.next_power_of_2(vocabulary), tile))
        self.slab = hidden.new_empty(reads, columns, dtype=torch.float32)
        self.lists = hidden.new_empty(reads, CAPACITY, dtype=torch.int64)
        self.lengths = hidden.new_zeros(reads, dtype=torch.int32)
        self._floors = hidden.new_full((reads,), _NO_KEY.value + 1, dtype=torch.int64)
        self._vocabulary = vocabulary
        self._k = k

    def add(self, index: int, partial: Tensor) -> None:
        """Takes in the slab with this index, and writes its log-sum-exp to that column of `partial`, [reads, slabs]."""
        reads, columns = self.slab.shape
        _add_slab[(reads,)](
            *(self.slab, self.lists, self.lengths, self._floors, partial, index, self._k),
            VOCABULARY=self._vocabulary,
            COLUMNS=columns,
            CAPACITY=CAPACITY,
            **row_options(columns),
        )

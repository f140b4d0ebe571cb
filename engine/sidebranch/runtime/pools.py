"""A decoder's memory for KV and for recurrent states. It holds only as many of its budget's slots as are in use."""

import torch
from torch import Tensor

from sidebranch.models.model import TreeDecoder
from sidebranch.planning.budget import Budget
from sidebranch_kernels import LayerKV

_LEAST_TOKENS = 1024


class Pools:
    def __init__(self, decoder: TreeDecoder) -> None:
        self.kv: list[LayerKV] = []  # This has each layer's view of the pool for its shape.
        self.states: list[Tensor] = []  # Slot 0 stays zero, as the state that every sequence starts from.
        self._decoder, self._shapes = decoder, [(shape.kv_heads, shape.head_dim) for shape in decoder.kv_shapes]
        self._tables: dict[tuple[int, int], list[Tensor]] = {}  # keys and values
        self._tokens = 0

    @property
    def nbytes(self) -> int:
        return sum(table.nbytes for tables in (*self._tables.values(), self.states) for table in tables)

    def fit(self, tokens: int, states: int) -> bool:
        """Says whether there is memory for this many cache slots and states."""
        return bool(self.kv) and tokens <= self._tokens and all(states < len(pool) for pool in self.states)

    def grow(self, budget: Budget, tokens: int, states: int) -> None:
        """Moves to larger tensors, one at a time, so that little is held twice. No step may be running."""
        if not self.kv or tokens > self._tokens:
            self._grow_kv(budget.cache_slots.start, _size_for(max(tokens, _LEAST_TOKENS), budget.cache_tokens))
        slots, device = 1 + _size_for(max(states, 1), budget.states), self._decoder.device
        for index, shape in enumerate(self._decoder.state_shapes):
            if index == len(self.states):
                self.states.append(torch.zeros(slots, *shape.size, dtype=shape.dtype, device=device))
            elif len(old := self.states[index]) <= states:
                self.states[index] = old.new_zeros(slots, *shape.size)
                self.states[index][: len(old)] = old

    def free(self) -> None:
        """Empties the lists in place, since a traceback may still refer to them."""
        self.kv.clear()
        self.states.clear()
        self._tables.clear()
        self._tokens = 0

    def _grow_kv(self, scratch: int, tokens: int) -> None:
        self.kv.clear()
        for shape in dict.fromkeys(self._shapes):
            layers, tables = self._shapes.count(shape), self._tables.setdefault(shape, [])
            for _ in range(2):
                size = (scratch + layers * tokens, *shape)
                table = torch.empty(size, dtype=self._decoder.kv_dtype, device=self._decoder.device)
                if self._tokens:
                    blocks = table[scratch:].unflatten(0, (layers, tokens))
                    blocks[:, : self._tokens] = tables.pop(0)[scratch:].unflatten(0, (layers, self._tokens))
                tables.append(table)
        self._tokens = tokens
        for layer, shape in enumerate(self._shapes):
            keys, values = self._tables[shape]
            self.kv.append(LayerKV(keys, values, scratch, self._shapes[:layer].count(shape) * tokens))


def _size_for(needed: int, most: int) -> int:
    """Halves `most` for as long as that holds `needed`. So a pool at least doubles when it grows."""
    while most // 2 >= needed:
        most //= 2
    return most

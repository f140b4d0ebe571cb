"""Divides memory between a step's activations and the pools of KV and recurrent states, and allocates the pools."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sidebranch.errors import InputError
from sidebranch.models.encoder import Encoder
from sidebranch.models.model import TreeDecoder
from sidebranch.planning.budget import Budget
from sidebranch.planning.request import Stopping
from sidebranch_kernels import DECODE_PARTS, MAX_TOP_K, LayerKV
from sidebranch_kernels.torch_ops.log_prob import VOCABULARY_TILE

_SMALLEST_STEP = 8
_SMALLEST_POOL = 1024  # in tokens
_CPU_STEP = 1024
_CPU_CACHE_BYTES = 512 << 20
_CPU_CACHE_TOKENS = 1 << 16
_CPU_DECODE_ROWS = 128
_GPU_STEP = 8192
_GPU_CACHE_TOKENS = 1 << 18
_GPU_DECODE_ROWS = 256
_GPU_ENCODER_STEP = 16384
_GPU_RETAINED_BYTES = 1 << 30  # A GPU's pool grows this far for old calls' prompts, even if none is ever reused.
# The pool has at most one recurrent state per this many cached tokens, since few prompts are shorter.
_TOKENS_PER_STATE = 32
# Enough recurrent states for the pending forks in a tree of about a thousand sequences, and for a few prompts.
_USEFUL_STATES = 12
TOP_K_ROW_BYTES = 48 * MAX_TOP_K  # the most that selecting a row's top k adds to `logit_row_bytes`, on any backend


@dataclass(frozen=True)
class Allowance:
    """The memory that one of a reward's models may use."""

    limit: int | None = None  # in bytes, for all of the models together
    models: int = 1
    # The number of KV pools in the engine, across all the rewards of a weighted sum. They divide the default cache size
    # and a GPU's free memory between them.
    pools: int = 1
    keeps_whole_pool: bool = False  # Whether old prompts may fill the pool, since no trainer needs that memory.

    def share(self, free_bytes: int | None, longest: int, needed: int) -> int | None:
        """Returns the bytes that one model's steps and KV may take, or None if unbounded. Raises if below `needed`."""
        limits = [] if self.limit is None else [self.limit]
        limits += [] if free_bytes is None else [free_bytes * 9 // 10 * self.models // max(self.models, self.pools)]
        if limits and needed > min(limits) // self.models:
            source = "memory_limit is" if min(limits) == self.limit else "the GPU's free memory allows"
            raise InputError(f"{longest} tokens need {needed * self.models} bytes, but {source} {min(limits)}")
        return min(limits) // self.models if limits else None


def choose_decoder_budget(
    decoder: TreeDecoder,
    allowance: Allowance,
    free_bytes: int | None,
    longest: int,
    graphs: bool,
    stopping: Stopping | None = None,
) -> Budget:
    """Chooses the largest useful steps and cache that fit, with room in the cache for `longest` tokens."""
    slot_bytes = _slot_bytes(decoder)
    row_bytes = _row_bytes(decoder, longest, graphs)
    decode_row_bytes = _decode_row_bytes(decoder, row_bytes, graphs) if stopping else 0
    if stopping and stopping.closing_token is None and decoder.head is not None:
        row_bytes *= 2  # The model scores on one stream while it prefills on another.
    if decoder.device.type == "cpu":
        step = _CPU_STEP
        decode_rows = _CPU_DECODE_ROWS if stopping else 0
        most_cached = _CPU_CACHE_TOKENS
        cache_bytes = _CPU_CACHE_BYTES * (2 if stopping else 1) // allowance.pools
        retained = None
    else:
        step = _GPU_STEP
        decode_rows = _GPU_DECODE_ROWS if stopping else 0
        most_cached = _GPU_CACHE_TOKENS
        cache_bytes = (free_bytes or 0) // (2 if stopping else 4) // allowance.pools
        retained = None if allowance.keeps_whole_pool else _GPU_RETAINED_BYTES // allowance.pools // slot_bytes
    cache = max(min(most_cached, cache_bytes // slot_bytes), longest + longest // 4 + step)
    states = least_states = 0
    if state_bytes := _state_bytes(decoder):
        # Prefilling needs two recurrent states, one to read and one to save. A decoding sequence needs a third.
        affordable = cache_bytes // (2 if stopping else 1) // state_bytes
        states = max(_USEFUL_STATES, min(affordable, cache // _TOKENS_PER_STATE))
        least_states = 2
        decode_rows = min(decode_rows, max(_USEFUL_STATES, cache_bytes // state_bytes))
        decode_row_bytes += state_bytes if stopping else 0
    needed = longest * slot_bytes + _SMALLEST_STEP * row_bytes + decode_row_bytes + (least_states + 1) * state_bytes
    if (limit := allowance.share(free_bytes, longest, needed)) is None:
        return Budget(step, cache, decode_rows, states and states + decode_rows, retained)

    spare = limit - needed
    if stopping:
        decode_rows = min(decode_rows, 1 + spare // 4 // decode_row_bytes)
        limit -= decode_rows * decode_row_bytes
    if states:
        states = min(states, least_states + spare // 3 // state_bytes)
        limit -= (states + 1) * state_bytes
    # Few jobs ask for the top k, so none is refused for want of the 96 KiB that it may add to the smallest step.
    if decoder.lm_head is not None:
        row_bytes += TOP_K_ROW_BYTES
        limit += _SMALLEST_STEP * TOP_K_ROW_BYTES
    most = limit // (4 if stopping else 2) // row_bytes  # Decoding gains more from a larger cache.
    step = max(_SMALLEST_STEP, min(step, (limit - longest * slot_bytes) // row_bytes, most))
    cache = min(cache, (limit - step * row_bytes) // slot_bytes)
    return Budget(step, cache, decode_rows, states and states + decode_rows, retained)


def choose_encoder_budget(
    encoder: Encoder, allowance: Allowance, free_bytes: int | None, longest: int, graphs: bool
) -> Budget:
    """Chooses an encoder's step, which holds whole sequences and so has at least `longest` tokens."""
    model = encoder.architecture
    activations = (2 * model.intermediate + 8 * model.hidden) * encoder.dtype.itemsize
    step = max(longest, _CPU_STEP if encoder.device.type == "cpu" else _GPU_ENCODER_STEP)
    # The reference kernel expands a relative position bias to [heads, length, length].
    biases = 4 * model.attention.heads * longest if model.attention_bias else 0
    row_bytes = activations + (activations if graphs else biases)
    if (limit := allowance.share(free_bytes, longest, longest * row_bytes)) is not None:
        step = min(step, limit // row_bytes)
    return Budget(step, step)


def keep_freed_activations() -> None:
    """Keeps glibc from returning each layer's activations to the system, and then faulting their pages in again.

    glibc keeps up to twice the size of the largest mapped block that has been freed, if that is under 32 MiB. This
    block is never written, so it costs no memory.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


def halve(budget: Budget, longest: int, splits_sequences: bool) -> Budget:
    """Returns the budget to try after running out of memory, which equals `budget` if nothing can shrink."""
    rows = min(budget.decode_rows, max(budget.decode_rows // 2, 1))
    return replace(
        budget,
        step_tokens=max(budget.step_tokens // 2, _SMALLEST_STEP if splits_sequences else longest),
        cache_tokens=max(budget.cache_tokens // 2, longest),
        decode_rows=rows,
        states=budget.states and rows + max((budget.states - budget.decode_rows) // 2, 2),
    )


class Pools:
    """A decoder's memory for KV and recurrent states. The pools grow on demand, up to the budget's limits."""

    def __init__(self, decoder: TreeDecoder) -> None:
        self.kv: list[LayerKV] = []  # each layer's view of the pool for its KV shape
        self.states: list[Tensor] = []  # Slot 0 stays zero, as the state that every sequence starts from.
        self._decoder = decoder
        self._shapes = [(shape.kv_heads, shape.head_dim) for shape in decoder.kv_shapes]
        self._tables: dict[tuple[int, int], list[Tensor]] = {}  # the keys and values of each KV shape
        self._tokens = 0

    @property
    def nbytes(self) -> int:
        return sum(table.nbytes for tables in (*self._tables.values(), self.states) for table in tables)

    def fit(self, tokens: int, states: int) -> bool:
        """Returns whether the pools already hold this many cache slots and states."""
        return bool(self.kv) and tokens <= self._tokens and all(states < len(pool) for pool in self.states)

    def grow(self, budget: Budget, tokens: int, states: int) -> None:
        """Enlarges the pools one tensor at a time, to keep the peak memory low. No step may be running."""
        if not self.kv or tokens > self._tokens:
            self._grow_kv(budget.cache_slots.start, _size_for(max(tokens, _SMALLEST_POOL), budget.cache_tokens))
        slots = 1 + _size_for(max(states, 1), budget.states)
        device = self._decoder.device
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
            layers = self._shapes.count(shape)
            tables = self._tables.setdefault(shape, [])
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
    """Returns the smallest of most, most / 2, most / 4, … that holds `needed`, so a growing pool at least doubles."""
    while most // 2 >= needed:
        most //= 2
    return most


def _state_bytes(decoder: TreeDecoder) -> int:
    return sum(math.prod(shape.size) * shape.dtype.itemsize for shape in decoder.state_shapes)


def _slot_bytes(decoder: TreeDecoder) -> int:
    return sum(2 * shape.kv_heads * shape.head_dim for shape in decoder.kv_shapes) * decoder.kv_dtype.itemsize


def logit_row_bytes(vocabulary: int) -> int:
    """Returns an upper bound on what `token_log_prob` allocates for a row, on any backend.

    Its copies of the hidden state are left out, since they take the place of the layers' activations.
    """
    # The reference holds two tiles of logits, and its totals. Triton keeps a total for as few as 64 tokens.
    return max(2 * 4 * min(vocabulary, VOCABULARY_TILE) + vocabulary // 64, 4 * vocabulary // 64)


def _row_bytes(decoder: TreeDecoder, longest: int, graphs: bool) -> int:
    """Returns an upper bound on the peak bytes of activations and logits for one token of a step."""
    activations = decoder.row_width * decoder.dtype.itemsize
    logits = logit_row_bytes(decoder.vocabulary) if decoder.lm_head is not None else 0
    # CUDA graphs keep a second set of activations for small steps, and the reference kernel keeps attention masks.
    return activations + logits + (activations if graphs else longest * decoder.dtype.itemsize)


def _decode_row_bytes(decoder: TreeDecoder, row_bytes: int, graphs: bool) -> int:
    """Returns a decode row's bytes, which also cover logits, a mask of seen tokens and partial attention results."""
    widest = max(shape.heads * shape.head_dim for shape in decoder.head_shapes)
    return row_bytes + (14 * decoder.vocabulary + 4 * DECODE_PARTS * widest) * (2 if graphs else 1)

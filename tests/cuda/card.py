"""A simulated `torch.cuda` with one GPU, whose Triton kernels run in the strict interpreter.

Its rules follow PyTorch's notes on CUDA semantics, its CUDAGraph.cpp, and NVIDIA's list of what a capture forbids.
"""

import gc
import random
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch.overrides import _get_current_function_mode, _pop_mode_temporarily
from torch.utils._python_dispatch import _disable_current_modes

from tests.cuda import strict
from tests.cuda.graphs import Graph
from tests.cuda.ordering import Block, CudaFault, Stream, block_of, is_on_card
from tests.cuda.tensors import Launching, Placing, tensors_in


class Card:
    def __init__(self, seed=0):
        self.capacity, self.chance = 80 << 30, random.Random(seed)
        self.faults, self.host_clock, self.storages = [], {}, weakref.WeakSet()
        self.captures = self.replays = self.waits = self.peak = 0
        self.stream, self._streams, self._taken = Stream(self, 0), {}, Counter()
        self.capture, self.pools_in_capture, self.generator_is_captured = None, set(), False
        self.unowned_pools = set()  # Failed captures leave these, and no graph will release them.
        self.side, self.near_card = None, False

    @property
    def used(self):
        return sum(storage.nbytes() for storage in self.storages)

    @contextmanager
    def installed(self, patch):
        for name, value in {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "get_device_capability": lambda *_: (9, 0),
            "get_device_name": lambda *_: "Simulated GPU",
            "get_device_properties": lambda *_: SimpleNamespace(uuid="0", memory_clock_rate=1, memory_bus_width=1),
            "mem_get_info": lambda *_: (self.capacity - self.used, self.capacity),
            "device": nullcontext,
            "Stream": self._take_stream,
            "stream": self._on_stream,
            "current_stream": lambda *_: self.stream,
            "synchronize": lambda *_: [each.synchronize() for each in (self.stream, *self._streams.values())],
            "is_current_stream_capturing": lambda: self.capture is not None,
            "CUDAGraph": partial(Graph, self),
            "graph_pool_handle": partial(Block, self),
            "empty_cache": self._empty_cache,
        }.items():
            patch.setattr(torch.cuda, name, value)
        patch.setattr(torch._C, "_cuda_endAllocateToPool", self._end_allocating, raising=False)
        patch.setattr(torch._C, "_cuda_releasePool", lambda _, pool: self.unowned_pools.remove(pool), raising=False)
        patch.setattr(torch.UntypedStorage, "resize_", self._resizing(torch.UntypedStorage.resize_))
        patch.setattr(strict, "launch", self._launch_kernel)
        with Placing(self), Launching(self):
            yield self
            gc.collect()
        if self.faults:
            raise CudaFault(self.faults[0])

    def fail(self, cause):
        """The engine catches errors and tries again, so a fault is also noted for the test's end."""
        self.faults.append(cause)
        raise CudaFault(cause)

    def refuse_in_capture(self, what):
        if self.capture:
            self.capture.error = what
            raise RuntimeError(f"CUDA error: a capture does not permit {what}")

    def allocate(self, storage, is_pinned):
        if is_pinned:
            self.refuse_in_capture("an allocation of pinned memory")
        else:
            self._make_room(storage.nbytes())
            self.storages.add(storage)
        storage.block = Block(self, is_pinned)
        if self.capture:
            self.capture.allocated.append(storage)

    def use(self, what, tensor, place, writes):
        if block := block_of(tensor):
            for offsets in block.access(what, place, writes, self.stream):
                self._spoil(what, tensor, offsets)

    def read_back(self, tensor):
        if is_on_card(tensor):
            self.stream.synchronize()
            self.waits += 1
        if block := block_of(tensor):
            block.access("the host's read", strict.span(tensor), writes=False)

    @contextmanager
    def placing(self, side, near_card):
        before, (self.side, self.near_card) = (self.side, self.near_card), (side, near_card)
        try:
            yield
        finally:
            self.side, self.near_card = before

    @contextmanager
    def outside(self):
        """Within this, tensors are plain CPU tensors."""
        is_placing = isinstance(_get_current_function_mode(), Placing)
        with _pop_mode_temporarily() if is_placing else nullcontext(), _disable_current_modes():
            yield

    def _make_room(self, size):
        if (used := self.used + size) > self.capacity and size > 0:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
        self.peak = max(self.peak, used)

    def _launch_kernel(self, run, arguments):
        with self.outside():
            if not all(map(is_on_card, tensors_in(arguments))):
                raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
            if self.capture:
                self.capture.record(self._run_kernel, run, arguments)
            else:
                self._run_kernel(run, arguments)

    def _run_kernel(self, run, arguments):
        name = run.args[0].fn.__name__
        self.stream.tick()
        try:
            uses = run(arguments)
        except Exception as error:
            self.fail(f"{name}: {error}")
        for use in uses:
            self.use(name, use.tensor, use.read, writes=False)
            if len(use.written):
                self.use(name, use.tensor, use.written, writes=True)
                self._spoil(name, use.tensor, use.clashes)

    def _spoil(self, what, tensor, offsets):
        """Two writes in no order are harmless if nothing reads the result, as with a graph's padding. So it is NaN."""
        if len(offsets) and not tensor.is_floating_point():
            self.fail(f"{what} writes integers that something else writes too")
        if len(offsets):
            whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
            whole[offsets // tensor.element_size()] = torch.nan

    def _take_stream(self, device=None, priority=0):
        """torch has 32 streams of each priority, and hands them out in turn."""
        self._taken[priority] += 1
        handle = 1 + self._taken[priority] % 32 - 32 * priority
        return self._streams.setdefault(handle, Stream(self, handle))

    @contextmanager
    def _on_stream(self, stream):
        before, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = before

    def _empty_cache(self):
        self.refuse_in_capture("a release of memory")
        if self.pools_in_capture:
            raise RuntimeError("the allocator believes that a capture is under way")

    def _end_allocating(self, device, pool):
        if pool not in self.pools_in_capture:
            raise RuntimeError("the allocator is not recording to this pool")
        self.pools_in_capture.remove(pool)

    def _resizing(self, resize):
        def resize_on_card(storage, size):
            if block := vars(storage).get("block"):
                self._make_room(size - storage.nbytes())
                block.free()
            return resize(storage, size)

        return resize_on_card

"""The simulated card's graphs. A capture runs nothing, and a replay runs what was recorded, on the recorded memory."""

import weakref

import torch
from torch.utils._pytree import tree_map_only

from tests.cuda.ordering import Block


class _Address:
    """A graph holds a tensor's address, and does not keep the tensor alive."""

    def __init__(self, tensor):
        storage = tensor.untyped_storage()
        self.storage, self.address = weakref.ref(storage), storage.data_ptr()
        self.dtype, self.view = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self, card):
        if (storage := self.storage()) is None or storage.data_ptr() != self.address:
            card.fail("a graph was replayed on memory that has been freed")
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.view)


class Graph:
    def __init__(self, card):
        self.card, self.launches, self.allocated = card, [], []
        self.stream, self.error, self.is_whole = None, None, False

    def capture_begin(self, pool=None, capture_error_mode="global"):
        card = self.card
        card.refuse_in_capture("another capture")
        if self.is_whole:
            raise RuntimeError("this graph has been captured already")
        if card.stream.cuda_stream == 0:
            raise RuntimeError("the default stream cannot be captured")
        self.pool, self.stream, self.workspace = pool or Block(card), card.stream, card.stream.workspace
        card.capture, card.generator_is_captured = self, True
        card.pools_in_capture.add(self.pool)

    def record(self, launch, *arguments):
        self.launches.append((launch, tree_map_only(torch.Tensor, _Address, arguments)))

    def capture_end(self):
        """As in torch, a failure here leaves the allocator and the generator as they were in the capture."""
        card, self.card.capture = self.card, None
        if card.stream is not self.stream or self.error:
            card.unowned_pools.add(self.pool)
            raise RuntimeError(f"CUDA error: the capture was invalidated by {self.error or 'a change of stream'}")
        card.pools_in_capture.remove(self.pool)
        card.generator_is_captured, self.is_whole = False, True
        card.captures += 1

    def replay(self):
        card = self.card
        if not self.is_whole:
            raise RuntimeError("this graph was never captured")
        if self.workspace != self.stream.workspace:
            card.fail("a graph was replayed after another of its stream was destroyed, which freed its workspace")
        card.replays += 1
        with card.outside():
            card.stream.tick()
            self.pool.access("a replay", (0, 1), True, card.stream)  # Graphs of one pool reuse each other's memory.
            for launch, arguments in self.launches:
                launch(*tree_map_only(_Address, lambda address: address.tensor(card), arguments))

    def reset(self):
        if self.stream:
            self.stream.workspace += 1
            if self.card.capture:
                self.card.capture.error = "the destruction of a graph"
        self.stream, self.is_whole, self.launches, self.allocated = None, False, [], []

    def __del__(self):
        self.reset()

"""Streams, events and memory of the simulated card. Work runs at once, and vector clocks say what need not have."""

import numpy as np
import torch

CUDA = torch.device("cuda", 0)


class CudaFault(AssertionError):
    """A real GPU would give no error here, but it might give a wrong result."""


def _merge(clock, other):
    clock.update({stream: tick for stream, tick in other.items() if tick > clock.get(stream, 0)})


def _overlap(first, second):
    """Each is a range of bytes as a pair, or an array with the offset of each element."""
    if isinstance(second, tuple):
        first, second = second, first
    if isinstance(second, tuple):
        return max(first[0], second[0]) < min(first[1], second[1])
    if isinstance(first, tuple):
        return bool(((first[0] <= second) & (second < first[1])).any())
    return bool(np.isin(first, second).any())


class Stream:
    device = CUDA

    def __init__(self, card, handle):
        self.card, self.cuda_stream, self.clock, self.workspace = card, handle, {}, 0

    def tick(self):
        """Starts a launch, which comes after everything that the host has waited for."""
        _merge(self.clock, self.card.host_clock)
        self.clock[self.cuda_stream] = self.clock.get(self.cuda_stream, 0) + 1

    def record_event(self):
        return Event(self.card, dict(self.clock))

    def wait_event(self, event):
        self.card.refuse_in_capture("a wait for work outside the graph")
        _merge(self.clock, event.clock)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self):
        self.record_event().synchronize()


class Event:
    def __init__(self, card, clock):
        self.card, self.clock = card, clock

    def query(self):
        """Work ends late, and in any order that its dependencies allow."""
        self.card.refuse_in_capture("a query of an event")
        if self.card.chance.random() < 0.15:
            self.synchronize()
        return all(tick <= self.card.host_clock.get(stream, 0) for stream, tick in self.clock.items())

    def synchronize(self):
        self.card.refuse_in_capture("a synchronisation")
        _merge(self.card.host_clock, self.clock)


class Block:
    """One allocation, on the card or pinned. It lists the accesses that may not have ended yet."""

    def __init__(self, card, is_pinned=False):
        self.card, self.is_pinned, self.stream, self.accesses = card, is_pinned, card.stream, []

    def access(self, what, place, writes, stream=None):
        """Notes an access by a stream's latest launch, or by the host. Returns what another stream may write too."""
        host, clock, clashes = self.card.host_clock, stream.clock if stream else self.card.host_clock, []
        self.accesses = [access for access in self.accesses if access[1] > host.get(access[0], 0)]
        for other, tick, other_what, other_place, other_writes in self.accesses:
            if (writes or other_writes) and tick > clock.get(other, 0) and _overlap(place, other_place):
                if not (writes and other_writes and isinstance(place, np.ndarray)):
                    self.card.fail(f"nothing orders {what} after {other_what}, and both use the same memory")
                is_range = isinstance(other_place, tuple)
                clashes.append(place if is_range else np.intersect1d(place, other_place))
        if stream:
            self.accesses.append((stream.cuda_stream, clock[stream.cuda_stream], what, place, writes))
        return clashes

    def free(self):
        """The allocator hands a block to its own stream again at once. Only pinned memory waits for its copies."""
        for stream, tick, what, *_ in () if self.is_pinned else self.accesses:
            if tick > max(self.stream.clock.get(stream, 0), self.card.host_clock.get(stream, 0)):
                self.card.faults.append(f"memory was freed while {what} may still use it on another stream")
        self.stream, self.accesses = self.card.stream, []

    def __del__(self):
        self.free()


def block_of(tensor):
    return vars(tensor.untyped_storage()).get("block") if tensor.layout == torch.strided else None


def is_on_card(tensor):
    return (block := block_of(tensor)) is not None and not block.is_pinned

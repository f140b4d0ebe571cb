"""Replays a small step's forward pass as a CUDA graph, with one graph for each padded batch size (bucket) that recurs.

A graph reads and writes fixed buffers. The rows that pad a step to its bucket attend to nothing, and write to a KV slot
and a sampler entry that nothing reads. The output heads, whose input sizes vary more, are launched eagerly while the
graph runs.

Destroying a graph frees its stream's cuBLAS workspace, which every other graph of that stream uses. So a stream's
graphs are all destroyed together, and never by the garbage collector.
"""

import gc
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sidebranch.errors import one_line
from sidebranch.runtime.staging import Inputs, Table, leaves, with_leaves

Forward = Callable[[Any], Sequence[Tensor]]
Replay = Callable[[], None]
Capture = Callable[[Callable[[], None]], Replay]

# A batch size runs eagerly this many times before its graph is captured, so that a short call captures nothing after
# the memory was released.
_EAGER_USES = 2
# A graph saves only the host's time to launch kernels, which a larger step mostly hides behind the GPU's work. vLLM has
# the same limit.
_MOST_ROWS = 512
_ROWS_PER_BUCKET = 32
# A capture may take this much new memory from the driver, mostly for the logits of a decode step.
_CAPTURE_BYTES = 2 << 30
_CAPTURING = threading.Lock()  # torch allows one capture at a time in a process.


def bucket(rows: int) -> int:
    """Rounds a batch size up to a graph's size. Coarser steps would mean fewer graphs, but more compute on padding."""
    return rows + -rows % _ROWS_PER_BUCKET


class CaptureError(Exception):
    """A step could not be captured as a CUDA graph. Every graph of its stream must then be dropped."""


def check_graphs_are_safe() -> None:
    """Raises if torch.compile's CUDA graphs are in use. They free the cuBLAS workspaces that ours replay on."""
    if "torch._inductor.cudagraph_trees" in sys.modules:
        raise CaptureError("this process also uses the CUDA graphs of torch.compile")


def cuda_capture() -> Capture:
    """Returns a function that captures graphs. They share one memory pool, so they must replay on one stream."""
    pool = torch.cuda.graph_pool_handle()

    def capture(work: Callable[[], None]) -> Replay:
        graph = torch.cuda.CUDAGraph()
        with _CAPTURING, _without_collections():
            # torch cannot free its cached blocks during a capture. Freeing them first synchronises the device and makes
            # a trainer allocate them all again, so do that only if the capture might run out of memory.
            if torch.cuda.mem_get_info()[0] < _CAPTURE_BYTES:
                torch.cuda.empty_cache()
            try:
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")  # Other threads may allocate.
                try:
                    work()
                finally:
                    graph.capture_end()
            except BaseException as error:
                _clean_up(graph, pool)
                if isinstance(error, RuntimeError) and not isinstance(error, torch.OutOfMemoryError):
                    raise CaptureError(one_line(error.__context__ or error)[:200]) from error
                raise
        return graph.replay

    return capture


@contextmanager
def _without_collections() -> Iterator[None]:
    """Pauses the garbage collector, which could destroy another graph and so invalidate the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _clean_up(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    """Resets torch's allocator and random generator, which a failed capture can leave in capture mode."""
    stream = torch.cuda.current_stream()
    stream.synchronize()
    graph.reset()
    with suppress(RuntimeError):  # The first call raises if torch has already cleaned up.
        torch._C._cuda_endAllocateToPool(stream.device.index, pool)
        torch._C._cuda_releasePool(stream.device.index, pool)
    with suppress(RuntimeError):  # Only a successful capture resets the generator.
        graph = torch.cuda.CUDAGraph()
        value = torch.zeros(1, device=stream.device)
        graph.capture_begin(capture_error_mode="thread_local")
        value.zero_()
        graph.capture_end()


def return_free_memory() -> None:
    """Returns torch's unused blocks to the driver. CUDA forbids that during a graph capture, so wait for one to end."""
    with _CAPTURING:
        torch.cuda.empty_cache()


@dataclass(frozen=True)
class PerRow:
    """A graph's input buffer that has one value for each row of the step."""

    padding: int = 0  # The value for padding rows. If it is 0, they are not reset, because a stale value is also safe.


@dataclass(frozen=True)
class Fixed:
    """A graph's input buffer whose shape does not depend on the number of rows."""

    shape: tuple[int, ...]


Buffer = PerRow | Fixed


class Graphed:
    """Runs a forward pass eagerly or as a CUDA graph. Its first input and all its outputs have one entry per row."""

    def __init__(self, forward: Forward, most_rows: int, buffers: Inputs, capture: Capture) -> None:
        """`buffers` mirrors the nested tuples of the forward pass's inputs, with a `Buffer` in place of each tensor."""
        self._forward = forward
        self._most_rows = min(most_rows, _MOST_ROWS)
        self._structure = buffers
        self._buffers: list[Buffer] = leaves(buffers)
        self._capture = capture
        self._uses = Counter[int]()  # by bucket
        self._inputs: list[Tensor] = []  # one for each of the buffers
        self._outputs: list[Tensor] = []  # Until the first capture, the outputs have no rows.
        self._graphs: dict[int, Replay] = {}  # by bucket
        self._thread = threading.local()

    @property
    def has_replayed(self) -> bool:
        return bool(self._graphs)

    def __call__(self, inputs: Inputs) -> Sequence[Tensor]:
        """Runs the forward pass. The next call may overwrite the results."""
        tensors: list[Tensor] = leaves(inputs)
        rows = len(tensors[0])
        if rows > self._most_rows:
            return self._run_eagerly(inputs)
        padded = min(bucket(rows), self._most_rows)
        self._uses[padded] += 1
        # A capture can neither compile a kernel nor create its thread's cuBLAS handle, so an eager run comes first.
        may_capture = self._uses[padded] > _EAGER_USES and hasattr(self._thread, "has_run")
        if padded not in self._graphs and not may_capture:
            return self._run_eagerly(inputs)
        if not self._inputs:
            self._allocate(tensors[0])
        for buffer, static, tensor in zip(self._buffers, self._inputs, tensors, strict=True):
            static[: len(tensor)].copy_(tensor)
            if isinstance(buffer, PerRow) and buffer.padding and rows < padded:
                static[rows:padded].fill_(buffer.padding)
        for size in (self._most_rows, padded):  # The largest graph goes first, so that the others fit in its memory.
            if size not in self._graphs:
                self._graphs[size] = self._capture(self._bind(size))
        self._graphs[padded]()
        return [output[:rows] for output in self._outputs]

    def close(self) -> None:
        self._graphs.clear()

    def _run_eagerly(self, inputs: Inputs) -> Sequence[Tensor]:
        outputs = self._forward(inputs)
        self._thread.has_run = True
        self._outputs = self._outputs or [output.new_empty(0, *output.shape[1:]) for output in outputs]
        return outputs

    def _allocate(self, like: Tensor) -> None:
        self._inputs = [
            like.new_full((self._most_rows,), buffer.padding)
            if isinstance(buffer, PerRow)
            else like.new_zeros(buffer.shape)
            for buffer in self._buffers
        ]
        self._outputs = [output.new_empty(self._most_rows, *output.shape[1:]) for output in self._outputs]

    def _bind(self, rows: int) -> Replay:
        """Returns the work to capture: the forward pass on the first `rows` rows of the static buffers."""
        tensors = [
            static[:rows] if isinstance(buffer, PerRow) else static
            for buffer, static in zip(self._buffers, self._inputs, strict=True)
        ]
        inputs = with_leaves(self._structure, tensors)
        return partial(_run_on_buffers, self._forward, inputs, [output[:rows] for output in self._outputs])


def table_buffer(most_entries: int, columns: int) -> Table[Buffer]:
    return Table(Fixed((most_entries, columns)), Fixed((1,)))


def _run_on_buffers(forward: Forward, inputs: Inputs, outputs: Sequence[Tensor]) -> None:
    for buffer, value in zip(outputs, forward(inputs), strict=True):
        buffer.copy_(value)

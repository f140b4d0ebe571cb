"""Replays a forward pass as a CUDA graph, one for each bucket of row counts that keeps coming.

A graph reads and writes fixed buffers. The rows that pad a step to its bucket attend to nothing, and write to a slot
and a batch index that nothing reads. Read-outs, whose size varies more, are launched eagerly while the graph runs.

Destroying a graph frees its stream's cuBLAS workspace, which every other graph of that stream uses. So a stream's
graphs all go together, and never at a time that the garbage collector picks.
"""

import gc
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sidebranch.errors import one_line
from sidebranch.runtime.staging import Tensors

Forward = Callable[[Tensors], Sequence[Tensor]]
Replay = Callable[[], None]
Capture = Callable[[Callable[[], None]], Replay]

_EAGER_USES = 2  # A size that comes only this often is not worth a capture, which keeps a call after `release` cheap.
_CAPTURING = threading.Lock()  # torch allows one capture at a time in a process.


def bucket(rows: int) -> int:
    """Rounds up a count of rows. Coarser buckets would mean fewer graphs, but each row of padding costs in full."""
    return rows + -rows % (32 if rows <= 512 else 64 if rows <= 1024 else 128)


class CaptureError(Exception):
    """A step that runs eagerly could not be captured. Every graph of its stream must then be dropped."""


def check_graphs_are_safe() -> None:
    """torch.compile's own graphs free every cuBLAS workspace, so ours would then replay on freed memory."""
    if "torch._inductor.cudagraph_trees" in sys.modules:
        raise CaptureError("this process also uses the CUDA graphs of torch.compile")


def cuda_capture() -> Capture:
    """Captures on the current stream. Its graphs share one memory pool, so they must replay on one stream."""
    pool = torch.cuda.graph_pool_handle()

    def capture(work: Callable[[], None]) -> Replay:
        graph = torch.cuda.CUDAGraph()
        with _CAPTURING, _without_collections():
            torch.cuda.empty_cache()  # The allocator cannot reclaim its unused blocks during a capture.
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
    """A collection could destroy some other graph, which would end the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _clean_up(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    """After a failure, torch's allocator and its random generator may still believe that a capture is under way."""
    stream = torch.cuda.current_stream()
    stream.synchronize()
    graph.reset()
    with suppress(RuntimeError):  # The first call raises if torch has seen to both.
        torch._C._cuda_endAllocateToPool(stream.device.index, pool)
        torch._C._cuda_releasePool(stream.device.index, pool)
    with suppress(RuntimeError):  # Only a capture that ends well resets the generator.
        graph, value = torch.cuda.CUDAGraph(), torch.zeros(1, device=stream.device)
        graph.capture_begin(capture_error_mode="thread_local")
        value.zero_()
        graph.capture_end()


def return_free_memory() -> None:
    """Hands torch's unused blocks back to the driver, which another thread's capture would forbid."""
    with _CAPTURING:
        torch.cuda.empty_cache()


class Graphed:
    """A forward pass on named inputs, whose results have one row for each of `tokens`."""

    def __init__(
        self,
        forward: Forward,
        most_rows: int,
        padding: Mapping[str, int],
        tables: Mapping[str, tuple[int, ...]],
        capture: Capture,
    ) -> None:
        """`padding` maps each per-row input to its value in a padded row, and `tables` each other to its shape."""
        self._forward, self._most_rows, self._padding, self._tables = forward, most_rows, padding, tables
        self._capture, self._uses = capture, Counter[int]()
        self._inputs: Tensors = {}
        self._outputs: list[Tensor] = []  # Until the first capture, these have no rows.
        self._graphs: dict[int, Replay] = {}
        self._thread = threading.local()

    @property
    def has_replayed(self) -> bool:
        return bool(self._graphs)

    def __call__(self, inputs: Tensors) -> Sequence[Tensor]:
        """Runs the forward pass. The next call may overwrite the results."""
        rows = len(inputs["tokens"])
        padded = min(bucket(rows), self._most_rows)
        self._uses[padded] += 1
        # A capture can neither compile a kernel, nor create its thread's cuBLAS handle.
        may_capture = self._uses[padded] > _EAGER_USES and hasattr(self._thread, "has_run")
        if padded not in self._graphs and not may_capture:
            outputs, self._thread.has_run = self._forward(inputs), True
            self._outputs = self._outputs or [output.new_empty(0, *output.shape[1:]) for output in outputs]
            return outputs
        if not self._inputs:
            self._allocate(inputs["tokens"])
        for name, buffer in self._inputs.items():
            buffer[: len(inputs[name])].copy_(inputs[name])
            if self._padding.get(name) and rows < padded:  # Where 0 will do, so will an earlier step's value.
                buffer[rows:padded].fill_(self._padding[name])
        for size in (self._most_rows, padded):  # The largest graph goes first, so that the others fit in its memory.
            if size not in self._graphs:
                self._graphs[size] = self._capture(self._bind(size))
        self._graphs[padded]()
        return [output[:rows] for output in self._outputs]

    def close(self) -> None:
        self._graphs.clear()

    def _allocate(self, like: Tensor) -> None:
        self._inputs = {name: like.new_full((self._most_rows,), value) for name, value in self._padding.items()}
        self._inputs |= {name: like.new_zeros(size) for name, size in self._tables.items()}
        self._outputs = [output.new_empty(self._most_rows, *output.shape[1:]) for output in self._outputs]

    def _bind(self, rows: int) -> Replay:
        inputs = {name: buffer[:rows] if name in self._padding else buffer for name, buffer in self._inputs.items()}
        return partial(_run_on_buffers, self._forward, inputs, [output[:rows] for output in self._outputs])


def _run_on_buffers(forward: Forward, inputs: Tensors, outputs: Sequence[Tensor]) -> None:
    for buffer, value in zip(outputs, forward(inputs), strict=True):
        buffer.copy_(value)

"""Streams are queues of device work. One stream's work runs in order; different ones overlap, unless told to wait."""

import gc
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, cast
from weakref import WeakValueDictionary

import numpy as np
import torch

from sidebranch.errors import InputError
from sidebranch.planning.request import Ints
from sidebranch.planning.scheduler import Plan
from sidebranch.planning.step import Phase
from sidebranch.runtime.graphs import Graphed
from sidebranch.runtime.modes import engine_modes

_POOLED_STREAMS = 32
# Maps each CUDA stream's handle to the `Stream` that uses it.
_HOLDERS: "WeakValueDictionary[int, Stream]" = WeakValueDictionary()


class Launch(Protocol):
    """Work that has been submitted to a stream."""

    @property
    def result(self) -> Any:
        """What the work returned. The host may use it once `ready()`, and so may work that waits for this launch."""

    def ready(self) -> bool: ...

    def wait(self) -> None: ...


class Stream(Protocol):
    def submit(self, work: Callable[[], object], after: Sequence[Launch] = ()) -> Launch: ...

    def drain(self) -> None:
        """Waits for everything submitted."""


@dataclass(frozen=True)
class _EventLaunch:
    result: Any
    event: torch.cuda.Event | None = None

    def ready(self) -> bool:
        return self.event is None or bool(self.event.query())

    def wait(self) -> None:
        if self.event is not None:
            self.event.synchronize()


class InlineStream:
    """Runs work at once, as a CPU does."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def submit(self, work: Callable[[], object], after: Sequence[Launch] = ()) -> Launch:
        with engine_modes(self._device):
            return _EventLaunch(work())

    def drain(self) -> None:
        pass


class CudaStream:
    """A CUDA stream. `submit` returns once the work is launched, so the host plans the next step meanwhile."""

    def __init__(self, device: torch.device, urgent: bool) -> None:
        self._stream = _take_cuda_stream(device, urgent, self)
        self._stream.wait_stream(torch.cuda.current_stream(device))  # The current stream loaded the weights.

    def submit(self, work: Callable[[], object], after: Sequence[Launch] = ()) -> Launch:
        device = self._stream.device
        with torch.cuda.device(device), torch.cuda.stream(self._stream), engine_modes(device):
            for launch in after:
                if event := cast(_EventLaunch, launch).event:
                    self._stream.wait_event(event)
            return _EventLaunch(work(), self._stream.record_event())

    def drain(self) -> None:
        self._stream.synchronize()


@dataclass(frozen=True)
class Streams:
    """One model's streams. Each compute stream copies its own results back, so a long step cannot delay a short one."""

    copy: Stream  # uploads each step's inputs
    compute: Mapping[Phase, Stream]
    # Every model's graphs on these streams are destroyed together, since they share a cuBLAS workspace.
    graphs: dict[Hashable, Graphed] = field(default_factory=dict)

    def drop_graphs(self) -> None:
        self.drain()
        for graphed in self.graphs.values():
            graphed.close()  # A traceback may still refer to the object, which would keep its graphs alive.
        self.graphs.clear()

    def drain(self) -> None:
        for stream in (self.copy, *self.compute.values()):
            stream.drain()


def open_streams(device: torch.device, models: int, overlap: bool) -> list[Streams]:
    """Opens each model's streams. Without `overlap`, all the models share one."""
    if not overlap:
        only = open_stream(device)
        return [Streams(only, dict.fromkeys(Phase, only))] * models
    # Decode steps are short and each depends on the previous one, so their stream has priority over prefill.
    return [
        Streams(open_stream(device), {phase: open_stream(device, phase is Phase.DECODE) for phase in Phase})
        for _ in range(models)
    ]


def open_stream(device: torch.device, urgent: bool = False) -> Stream:
    return CudaStream(device, urgent) if device.type == "cuda" else InlineStream(device)


def _take_cuda_stream(device: torch.device, urgent: bool, holder: Stream) -> torch.cuda.Stream:
    """Takes an unused stream from torch's small pool. Two rewards on one stream would break each other's graphs."""
    for attempt in range(2 * _POOLED_STREAMS):
        if attempt == _POOLED_STREAMS:
            gc.collect()
        stream = torch.cuda.Stream(device, priority=-1 if urgent else 0)
        if _HOLDERS.setdefault(stream.cuda_stream, holder) is holder:
            return stream
    raise InputError(f"the rewards on {device} hold all of torch's CUDA streams; delete some, or use streams=False")


def conflict(first: Plan, second: Plan) -> bool:
    """Returns whether either step writes a KV slot or state that the other uses, so that they must run in order."""
    return _writes_what_is_used(first, second) or _writes_what_is_used(second, first)


def _writes_what_is_used(writer: Plan, user: Plan) -> bool:
    if _overlap(writer.write_slots, user.paths) or _overlap(writer.write_slots, user.write_slots):
        return True
    if writer.states is None or user.states is None:
        return False
    used = np.concatenate([user.states.sources, user.states.targets])
    saved = writer.states.targets
    return _overlap(saved[saved > 0], used[used > 0])


def _overlap(few: Ints, many: Ints) -> bool:
    marks = np.zeros(few.max(initial=0) + 2, bool)
    marks[few] = True
    return bool(marks.take(many, mode="clip").any())

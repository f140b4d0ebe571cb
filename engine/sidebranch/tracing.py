"""Labels stages of scoring, such as tokenising, in a profiler's trace. Does nothing if no profiler is running."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

_Marker = Callable[[str], AbstractContextManager[Any]]
_markers: list[_Marker] = [nullcontext]


def named(stage: str) -> AbstractContextManager[Any]:
    """Returns a context manager that marks its block as `stage` in the trace."""
    return _markers[-1](f"sidebranch: {stage}")


@contextmanager
def marking_with(marker: _Marker) -> Iterator[None]:
    """Turns trace labels on within the block. `marker` creates a labelled range, like torch's `record_function`."""
    _markers.append(marker)
    try:
        yield
    finally:
        _markers.pop()

"""Labels the stages of a call in a profiler's trace. Does nothing when no profiler is running."""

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
    """Makes `named` use `marker`, such as torch's `record_function`, within the block."""
    _markers.append(marker)
    try:
        yield
    finally:
        _markers.pop()

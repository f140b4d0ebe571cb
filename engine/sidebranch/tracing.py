"""Names the stages of a call in a profiler's trace. Outside a trace, it does nothing."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

_Marker = Callable[[str], AbstractContextManager[Any]]
_markers: list[_Marker] = [nullcontext]


def named(stage: str) -> AbstractContextManager[Any]:
    return _markers[-1](f"sidebranch: {stage}")


@contextmanager
def marking_with(marker: _Marker) -> Iterator[None]:
    _markers.append(marker)
    try:
        yield
    finally:
        _markers.pop()

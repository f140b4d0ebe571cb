"""A bounded cache that several threads may use."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class LruCache(Generic[_Value]):
    """Keeps the values that were stored last."""

    def __init__(self, capacity: int, size_of: Callable[[_Value], int] = lambda _: 1) -> None:
        self._capacity, self._size_of, self._size = capacity, size_of, 0
        self._lock = threading.Lock()
        self._values: OrderedDict[bytes, _Value] = OrderedDict()

    def get(self, key: bytes) -> _Value | None:
        return self._values.get(key)

    def update(self, items: Iterable[tuple[bytes, _Value]]) -> None:
        with self._lock:
            for key, value in items:
                if key in self._values:
                    self._size -= self._size_of(self._values.pop(key))
                self._values[key] = value
                self._size += self._size_of(value)
            while self._size > self._capacity:
                self._size -= self._size_of(self._values.popitem(last=False)[1])

    def clear(self) -> None:
        with self._lock:
            self._values.clear()
            self._size = 0

"""A list stored in a temporary file, for commands that read their input twice but cannot hold it in memory."""

import pickle
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Spool(Generic[Item]):
    """An append-only list whose items are pickled to disk. The file is unnamed, so no other process can alter it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._ends = array("q", [0])
        self._is_at_end = True

    def extend(self, items: Iterable[Item]) -> None:
        for item in items:
            # Seeking flushes the write buffer, so seek only if a read has moved the file position.
            if not self._is_at_end:
                self._file.seek(self._ends[-1])
                self._is_at_end = True
            self._ends.append(self._ends[-1] + self._file.write(pickle.dumps(item)))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Item:
        self._file.seek(self._ends[index])
        self._is_at_end = False
        item: Item = pickle.loads(self._file.read(self._ends[index + 1] - self._ends[index]))
        return item

    def __iter__(self) -> Iterator[Item]:
        return map(self.__getitem__, range(len(self)))

    def close(self) -> None:
        with suppress(OSError):  # If the disk is full, flushing the buffer fails, but its data is no longer needed.
            self._file.close()

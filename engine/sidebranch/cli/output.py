"""Writes results as they come: as JSON Lines, which may be compressed, or as Parquet."""

import gzip
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from sidebranch.api.records import Scored
from sidebranch.data.json_values import encode_line
from sidebranch.data.spool import Spool
from sidebranch.data.tasks import OutputOptions, output_record

_GZIP_LEVEL = 6  # This is the gzip command's. Python's default is much slower, for little gain.


class Output(Protocol):
    def write(self, results: Sequence[Scored]) -> None: ...

    def close(self) -> None: ...


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def is_gzip(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() == ".gz"


def file_output(path: Path, options: OutputOptions, begin: Callable[[], None], is_array: bool = False) -> Output:
    """Returns the writer that the file's name asks for."""
    return ParquetOutput(path, options, begin) if is_parquet(path) else JsonOutput(path, options, is_array, begin)


class JsonOutput:
    """Writes one record a line. A file is opened at the first result, so that a failed start leaves it as it was."""

    def __init__(
        self, path: Path | None, options: OutputOptions, is_array: bool = False, begin: Callable[[], None] | None = None
    ) -> None:
        """Results are appended to the file, so `begin` is called before the first, to cut away what must go."""
        self._path, self._options, self._is_array, self._begin = path, options, is_array, begin
        self._file: BinaryIO | None = None
        self._separator = b"[" * is_array

    def write(self, results: Sequence[Scored]) -> None:
        if self._file is None and self._begin:
            self._begin()
        self._file = self._file or (self._path.open("ab") if self._path else sys.stdout.buffer)
        separator = b"," * self._is_array
        lines = separator.join(encode_line(_as_record(result, self._options)) for result in results)
        self._file.write(self._packed(self._separator + lines))
        self._file.flush()
        self._separator = separator

    def close(self) -> None:
        if self._file and self._path:
            with self._file:
                self._file.write(self._packed(b"]\n") if self._is_array else b"")

    def _packed(self, text: bytes) -> bytes:
        """Each batch is a gzip member of its own, so that a file which is cut short can go on from a whole one."""
        return gzip.compress(text, _GZIP_LEVEL, mtime=0) if is_gzip(self._path) else text


class ParquetOutput:
    """Keeps the results on disk, and writes the file at the end, when every column's type is known."""

    def __init__(self, path: Path, options: OutputOptions, begin: Callable[[], None]) -> None:
        self._path, self._options, self._begin = path, options, begin
        self._batches = Spool[list[dict[str, Any]]]()

    def write(self, results: Sequence[Scored]) -> None:
        self._batches.extend([[_as_record(result, self._options) for result in results]])

    def close(self) -> None:
        from sidebranch.data.parquet import write_parquet  # pyarrow is slow to import.

        with closing(self._batches):
            if len(self._batches):
                self._begin()
                with self._path.open("wb") as file:
                    write_parquet(file, self._batches)


def _as_record(result: Scored, options: OutputOptions) -> dict[str, Any]:
    record = output_record(result.task, result.scores, result.explanations, options, result.rank, result.vote)
    return record | {"meetings": result.meetings} if result.meetings else record

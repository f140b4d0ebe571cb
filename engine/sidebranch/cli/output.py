"""Writes results as JSON Lines, which may be compressed, or as Parquet."""

import gzip
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from io import BufferedWriter
from pathlib import Path
from typing import Any, Protocol

from sidebranch.api.records import Scored
from sidebranch.cli.writing import replacing
from sidebranch.data.json_values import encode_line, finite_or_null
from sidebranch.data.record import with_stored_cells
from sidebranch.data.spool import Spool
from sidebranch.data.tasks import OutputOptions, output_record

_GZIP_LEVEL = 6  # This is the gzip command's. Python's default is much slower, for little gain.


class Output(Protocol):
    def write(self, results: Sequence[Scored]) -> None: ...


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


@contextmanager
def whole_file(
    path: Path, options: OutputOptions, schema: Callable[[], Any], is_array: bool = False
) -> Iterator[Output]:
    """Yields the writer that the file's name asks for. The file appears when the block ends without an error.

    `schema` returns the Arrow types of the input's columns, or None.
    """
    with replacing(path) as file:
        if is_parquet(path):
            from sidebranch.data.parquet import write_parquet  # pyarrow is slow to import.

            with closing(Spool[list[dict[str, Any]]]()) as batches:
                yield _SpooledOutput(batches, options)
                write_parquet(buffered := BufferedWriter(file), batches, schema())
                buffered.detach()  # This flushes it, and leaves the file open.
        else:
            output = JsonOutput(file.write, options, is_gzip(path), is_array)
            yield output
            output.finish()


class JsonOutput:
    """Writes one record a line, and hands each batch to `write` in one piece."""

    def __init__(
        self, write: Callable[[bytes], object], options: OutputOptions, is_packed: bool = False, is_array: bool = False
    ) -> None:
        self._write, self._options, self._is_packed, self._is_array = write, options, is_packed, is_array
        self._separator = b"[" * is_array

    def write(self, results: Sequence[Scored]) -> None:
        separator = b"," * self._is_array
        lines = separator.join(encode_line(_as_record(result, self._options)) for result in results)
        self._write(self._packed(self._separator + lines))
        self._separator = separator

    def finish(self) -> None:
        if self._is_array:
            self._write(self._packed(b"]\n"))

    def _packed(self, text: bytes) -> bytes:
        """Each batch is a gzip member of its own, so that a file which is cut short can go on from a whole one."""
        return gzip.compress(text, _GZIP_LEVEL, mtime=0) if self._is_packed else text


class _SpooledOutput:
    """Keeps the rows of a Parquet file on disk until the end, when every column's type is known."""

    def __init__(self, batches: Spool[list[dict[str, Any]]], options: OutputOptions) -> None:
        self._batches, self._options = batches, options

    def write(self, results: Sequence[Scored]) -> None:
        rows = [with_stored_cells(_as_record(result, self._options), result.task.record) for result in results]
        self._batches.extend([rows])


def _as_record(result: Scored, options: OutputOptions) -> dict[str, Any]:
    explanations = list(map(finite_or_null, result.explanations)) if options.explain else []
    record = output_record(
        result.task, result.scores, explanations, options, result.rank, result.vote, result.turn_scores
    )
    return record | {"meetings": result.meetings} if result.meetings else record

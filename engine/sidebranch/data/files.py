"""Opens input files and Hugging Face `datasets` folders. The format comes from `--format` or the extension."""

import gzip
import json
import os
import warnings
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sidebranch.data.decoding import NOT_UTF_8, decode_lines
from sidebranch.data.delimited import read_delimited
from sidebranch.data.json_records import read_json
from sidebranch.data.record import Aliases, Record
from sidebranch.errors import InputError, check_choice

_FORMATS = ["json", "jsonl", "csv", "tsv", "parquet"]
_MOST_NAMES = 5


@dataclass(frozen=True)
class Reader:
    """Reads the records of a file in any format."""

    known: Sequence[str]  # The field names by which a CSV or TSV file's header line is recognised.
    format: str | None = None  # A file extension, such as csv or jsonl.gz, that overrides the path's own.
    aliases: Aliases = ()
    # A function applied to each record as it is read. The CLI uses it to evaluate `--field` and to parse CSV cells.
    prepare: Callable[[Record], Record] | None = None
    # Functions that inspect a record and return a warning or None. Each warns at most once per input.
    notices: Sequence[Callable[[Record], str | None]] = ()

    def __post_init__(self) -> None:
        if self.format is not None:
            check_choice("--format", self.format.lower().removesuffix(".gz"), _FORMATS)

    def read(self, path: str, keep_bad: bool = False) -> Iterator[Record]:
        """Yields the records of a file or a `datasets` folder, or of standard input if the path is `-`.

        An unreadable record raises an error. With `keep_bad`, it is yielded instead, with the reason in `record.fault`,
        provided that the parser can still find the next record.
        """
        return self.read_all([path], keep_bad)

    def read_all(self, paths: Sequence[str], keep_bad: bool = False) -> Iterator[Record]:
        """Yields the records of each path in turn, as `read` does. Some of the paths may hold none, but not all."""
        unused_notices = list(self.notices)
        empty = []
        for shard, path in enumerate(paths):
            record = None
            for record in self.read_one(path):
                if record.fault and not keep_bad:
                    raise InputError(f"{record.place}: {record.fault}")
                for find_notice in tuple(unused_notices):
                    if notice := find_notice(record):
                        warnings.warn(f"{record.place}: {notice}", stacklevel=1)
                        unused_notices.remove(find_notice)
                yield replace(record, shard=shard) if shard else record
            if record is None:
                empty.append(_shown(path))
        message = f"{list_names(empty)}: {'holds' if len(empty) == 1 else 'hold'} no records"
        if len(empty) == len(paths):
            raise InputError(message)
        if empty:
            warnings.warn(message, stacklevel=1)

    def read_one(self, path: str) -> Generator[Record]:
        """Yields a path's records, if it has any, including the unreadable ones. It gives no warnings."""
        name = _shown(path)
        count = 0
        try:
            for record in self._records(path, name):
                record = replace(record, aliases=self.aliases) if self.aliases else record
                count += 1
                yield self.prepare(record) if self.prepare and not record.fault else record
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{name}, record {count + 1}: cannot be decompressed: {error}") from None
        except OSError as error:
            raise InputError(f"{name}: {error.strerror}") from None

    def is_plain_text(self, path: str) -> bool:
        """Returns whether the file is uncompressed text, so that progress can be measured against its size."""
        return not self._ending(path).endswith((".gz", ".parquet"))

    def schema(self, *paths: str) -> Any:
        """Returns the merged Arrow schema of the Parquet files and `datasets` folders in `paths`, or None.

        If two inputs give a column different types, the earlier input's type is used.
        """
        import pyarrow as pa
        import pyarrow.parquet as pq

        schemas = []
        for path in paths:
            if path != "-" and os.path.isdir(path):
                for file in files_of(path)[:1]:
                    with pa.OSFile(file) as shard:
                        schemas.append(pa.ipc.open_stream(shard).schema)
            elif self._ending(path).removesuffix(".gz").endswith(".parquet"):
                with self._open(path) as stream:
                    schemas.append(pq.read_schema(stream))
        if all(schema.equals(schemas[0]) for schema in schemas):
            return schemas[0] if schemas else None
        return pa.schema({field.name: field for schema in reversed(schemas) for field in schema}.values())

    @contextmanager
    def _open(self, path: str) -> Iterator[Any]:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            yield gzip.GzipFile(fileobj=file) if self._ending(path).endswith(".gz") else file

    def _ending(self, path: str) -> str:
        return (f".{self.format}" if self.format else path).lower()

    def _records(self, path: str, name: str) -> Iterator[Record]:
        if path != "-" and os.path.isdir(path):
            yield from _read_folder(Path(path))
            return
        with self._open(path) as stream:
            yield from self._read_stream(stream, name)

    def _read_stream(self, stream: Any, name: str) -> Iterator[Record]:
        kind = self._ending(name).removesuffix(".gz").rpartition(".")[2]
        if kind == "parquet":
            from sidebranch.data.parquet import read_parquet  # pyarrow is slow to import.

            yield from read_parquet(stream, name)
            return
        with closing(decode_lines(stream)) as text:
            if kind in ("csv", "tsv"):
                known = [*(alias.lower() for _, alias in self.aliases if alias), *self.known]
                yield from read_delimited(text, name, "\t" if kind == "tsv" else ",", known)
            else:
                yield from read_json(text, name)


def files_of(path: str) -> list[str]:
    """Returns the files that hold an input's records: the path itself, or a `datasets` folder's shards."""
    return list(map(str, _list_shards(Path(path)))) if path != "-" and os.path.isdir(path) else [path]


def is_data_set(folder: Path) -> bool:
    """Returns whether `datasets` wrote the folder, with `save_to_disk`."""
    return any(os.path.isfile(folder / name) for name in ("dataset_dict.json", "state.json"))


def list_names(names: Sequence[str]) -> str:
    """Formats the first few of some files' names for a message."""
    rest = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {rest:,} more" if rest > 0 else "")


def read_text(path: Path, most_bytes: int) -> str:
    """Returns the whole text of a small file. Error messages omit the file's name, which the caller adds."""
    try:
        if path.stat().st_size > most_bytes:
            raise InputError(f"is too large; the limit is {most_bytes:,} bytes")
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(NOT_UTF_8) from None
    except OSError as error:
        raise InputError(str(error.strerror)) from None
    if "\0" in text:  # Check for NULs, since UTF-16 text without a byte-order mark would otherwise pass as UTF-8.
        raise InputError(NOT_UTF_8)
    return text


def _shown(path: str) -> str:
    return "standard input" if path == "-" else path


def _read_folder(folder: Path) -> Iterator[Record]:
    import pyarrow

    from sidebranch.data.arrow import read_batches

    def batches(shards: list[Path]) -> Iterator[Any]:
        for shard in shards:
            with shard.open("rb") as file:
                yield from pyarrow.ipc.open_stream(file)

    return read_batches(batches(_list_shards(folder)), str(folder), "a data set")


def _list_shards(folder: Path) -> list[Path]:
    """Returns a `datasets` folder's shard files, in order. A `DatasetDict` folder must have exactly one split."""
    if (folder / "dataset_dict.json").is_file():
        splits = _listed_paths(folder / "dataset_dict.json", "splits")
        if len(splits) != 1:
            raise InputError(f"{folder}: holds {len(splits)} splits; give one of them: {', '.join(map(str, splits))}")
        [folder] = splits
    if not (folder / "state.json").is_file():
        raise InputError(f"{folder}: is a folder, but has no state.json as save_to_disk writes; name a file in it")
    return _listed_paths(folder / "state.json", "_data_files")


def _listed_paths(file: Path, key: str) -> list[Path]:
    try:
        state = json.loads(file.read_bytes())
        names = [item["filename"] if isinstance(item, dict) else item for item in state[key]]
        is_plain = all(Path(name).name == name != ".." for name in names)
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        is_plain = False
    if not is_plain:
        raise InputError(f"{file}: is damaged; its {key} must list names within that folder")
    # Early versions of `datasets` stored a selection of rows as a separate index file.
    if state.get("_indices_data_files"):
        raise InputError(f"{file}: selects rows by an index; load the data set, and save it again")
    return [file.parent / name for name in names]

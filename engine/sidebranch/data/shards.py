"""Finds the files of an input that is given as several files or as a folder of shards."""

import hashlib
import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from sidebranch.data.files import Reader, files_of, is_data_set, list_names
from sidebranch.data.record import Record, as_written
from sidebranch.data.tasks import ADDED_FIELDS, ERROR_FIELD, OutputOptions, read_task
from sidebranch.errors import InputError

_SHARD = re.compile(r".*\.(jsonl?|ndjson|csv|tsv|parquet)(\.gz)?", re.IGNORECASE)
# These files probably hold records that cannot be read, so to leave them out would lose data.
_UNREADABLE = re.compile(r".*\.(gz|zstd?|bz2|xz|lz4|snappy|zip|tar|arrow|feather|avro|orc|xlsx?)", re.IGNORECASE)
# The hub, `datasets` and Spark write these beside their shards.
_METADATA = re.compile(r"README(\.txt)?|LICENSE(\.txt)?|_SUCCESS|dataset_(infos?|dict)\.json|.*\.(md|crc)")
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev)(?![a-z])")
_NUMBERED = re.compile(r"(.*?)\d+-of-(\d+)")
_COMPARED_RECORDS = 1000  # Two files that agree in this many records are not read further.
_TRACED_RECORDS = 100  # A file of scores is made from other files if they hold this many of its first records.


@dataclass(frozen=True)
class Shards:
    """The parts of one input, in the order in which they are read. Each is a file, a `datasets` folder or `-`."""

    reader: Reader
    paths: Sequence[str]
    # Whether the command's own output was among the files, as it is when a shell's glob is expanded again. It is not
    # in `paths`.
    held_output: bool = False

    def read(self, keep_bad: bool = False) -> Iterator[Record]:
        return self.reader.read_all(self.paths, keep_bad)

    def schema(self) -> Any:
        return self.reader.schema(*self.paths)

    @property
    def files(self) -> list[str]:
        return [file for path in self.paths for file in files_of(path)]

    @property
    def are_ordinary(self) -> bool:
        """Whether the input can be read again, which a pipe cannot."""
        return all(map(_is_ordinary, self.files))

    @property
    def are_plain_text(self) -> bool:
        return all(os.path.isfile(path) and self.reader.is_plain_text(path) for path in self.paths)

    def sizes(self) -> list[int]:
        """Returns each part's bytes on disk, or nothing if some part has no size."""
        return [sum(map(os.path.getsize, files_of(path))) for path in self.paths] if self.are_ordinary else []

    @cached_property
    def digests(self) -> dict[str, str]:
        """The hash of each ordinary file's bytes."""
        return {file: _digest(file) for file in self.files if _is_ordinary(file)}

    def has_records(self, path: str) -> bool:
        return bool(self._first_records(path, 1))

    def check_starts(self) -> None:
        """Raises if a part cannot be read, which would else stop the job hours later, or if it repeats another."""
        if len(self.paths) == 1:
            return
        seen: dict[bytes, str] = {}
        alike = []
        by_fields: dict[frozenset[str], list[str]] = defaultdict(list)
        for path in self.paths:
            if not (first := next(iter(self._first_records(path, 1)), None)):
                continue
            by_fields[frozenset(first.fields)].append(path)
            if (texts := _hash_texts(first)) and (earlier := seen.setdefault(texts, path)) != path:
                if self._repeats(path, earlier):
                    raise InputError(
                        f"{path} and {earlier} start with the same records, so one is a copy or holds earlier results, "
                        "and they would be scored twice; leave one out, or to score both, join them in one file"
                    )
                alike.append(f"{path} starts as {earlier} does")
        for fields, paths in by_fields.items():
            if len(by_fields) > 1 and not fields.isdisjoint({*ADDED_FIELDS, ERROR_FIELD}):
                self._check_not_made_from(
                    paths, [path for key in by_fields if key != fields for path in by_fields[key]]
                )
        if alike:
            warnings.warn(f"some files may be copies of others, but all are read: {list_names(alike)}", stacklevel=1)

    def _check_not_made_from(self, scored: Sequence[str], others: Sequence[str]) -> None:
        """Raises if a part with scores only selects or rearranges the responses of `others`, as `--as-pairs` does."""
        wanted = {path: set(_hash_responses(self._first_records(path, _TRACED_RECORDS))) for path in scored}
        missing = set[bytes]().union(*wanted.values())
        for other in others:
            with closing(self._records(other)) as records:
                missing.difference_update(_hash_responses(records))
            for path, keys in wanted.items():
                if keys and keys.isdisjoint(missing):
                    raise InputError(
                        f"{path}: has scores, and its responses are also in other files of this input, such as "
                        f"{other}, so they would be scored twice; leave out the file that holds earlier results"
                    )

    def _repeats(self, path: str, other: str) -> bool:
        """Returns whether two parts have the same records, apart from any scores, as far as the shorter one goes."""
        pairs = list(zip(*(self._first_records(each, _COMPARED_RECORDS) for each in (path, other)), strict=False))
        # Two rollouts of one prompt may well be equal, so a lone record counts only if one of them has gained fields.
        is_telling = len(pairs) > 1 or any(one.fields.keys() != two.fields.keys() for one, two in pairs)
        return is_telling and all(_is_same_record(one, two) for one, two in pairs)

    def _first_records(self, path: str, count: int) -> list[Record]:
        with closing(self._records(path)) as records:
            return list(islice(records, count))

    def _records(self, path: str) -> Generator[Record]:
        """Yields a part's records, or none if it is a pipe, from which they could not be read again."""
        if path == "-" or (os.path.exists(path) and not os.path.isdir(path) and not os.path.isfile(path)):
            return
        with closing(self.reader.read_one(path)) as stream:
            yield from islice(stream, 1)
            with suppress(InputError):  # A later fault is reported in its turn, after the records before it are saved.
                yield from stream


def _hash_responses(records: Iterable[Record]) -> Iterator[bytes]:
    """Yields a hash of each response with its prompt. A bad record has none."""
    for record in records:
        with suppress(InputError):
            task = read_task(record, needs_prompt=False)
            yield from (_hash(task.prompt, response) for response in task.responses)


def _hash(*texts: object) -> bytes:
    return hashlib.sha256(ascii(texts).encode()).digest()


def _hash_texts(record: Record) -> bytes | None:
    """Returns a hash of a record's prompt and responses, or None if the record is bad."""
    with suppress(InputError):  # A bad record is reported in its turn, since `--skip-bad` may skip it.
        task = read_task(record, needs_prompt=False)
        return _hash(task.prompt, task.responses)
    return None


def _is_same_record(one: Record, two: Record) -> bool:
    """Compares the texts, and any field such as an id or a seed. Formats write other types in different ways."""
    names = (one.fields.keys() & two.fields.keys()) - OutputOptions().replaced_fields
    values = [(one.fields[name], two.fields[name]) for name in names]
    plain = [pair for pair in values if all(type(value) in (str, int) for value in pair)]
    return _hash_texts(one) == _hash_texts(two) and all(as_written(left) == as_written(right) for left, right in plain)


def find_shards(names: Sequence[str], reader: Reader, output: os.stat_result | None = None) -> Shards:
    """Expands each folder in `names` to its shards, and warns of the files that are left out.

    `output` identifies the file that the command writes, if that exists.
    """
    if len(names) == 1 and not _holds_shards(names[0]) and not _is_file(names[0], output):
        return Shards(reader, names)
    paths: list[str] = []
    left_out: list[str] = []
    held_output = False
    for name in names:
        if _holds_shards(name):
            found = list(_walk(Path(name), reader.format is not None, output, left_out))
        elif _METADATA.fullmatch(os.path.basename(name)) and os.path.isfile(name):  # A shell's `*` matches these too.
            left_out.append(name)
            continue
        else:
            found = [name]
        kept = [path for path in found if not _is_file(path, output)]
        held_output |= len(kept) < len(found)
        if kept and _holds_shards(name):
            _check_one_set(name, kept)
        elif not found:
            raise InputError(
                f"{name}: is a folder, but has no state.json as save_to_disk writes, and no file that ends in .jsonl, "
                ".json, .csv, .tsv or .parquet; for files with other names, pass --format"
            )
        paths += kept
    if not paths and not held_output:
        raise InputError(f"{list_names(names)}: hold no records")
    _check_distinct(paths)
    if left_out:
        left_out.sort(key=lambda path: os.path.basename(path).startswith("."))
        warnings.warn(f"left out what is no shard: {list_names(left_out)}", stacklevel=1)
    return Shards(reader, paths, held_output)


def _holds_shards(name: str) -> bool:
    return name != "-" and os.path.isdir(name) and not is_data_set(Path(name))


def _is_ordinary(name: str) -> bool:
    return name != "-" and os.path.isfile(name)


def _digest(file: str) -> str:
    try:
        with open(file, "rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}") from None


def _is_file(name: str, file: os.stat_result | None) -> bool:
    return file is not None and _is_ordinary(name) and os.path.samestat(os.stat(name), file)


def _walk(
    folder: Path, has_format: bool, output: os.stat_result | None, left_out: list[str], above: Sequence[Path] = ()
) -> Iterator[str]:
    """Yields the shards under a folder, with shard-2 before shard-10, and adds the other entries to `left_out`."""
    above = [*above, folder.resolve()]
    try:
        entries = sorted(folder.iterdir(), key=_natural_order)
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}") from None
    for entry in entries:
        if entry.name.startswith(".") and not (entry.is_dir() or _SHARD.fullmatch(entry.name)):
            continue  # Checksums and the files of `--resume` are no data, so they need no warning.
        is_link_back = entry.is_dir() and entry.resolve() in above
        if entry.name.startswith((".", "_")) or _METADATA.fullmatch(entry.name) or is_link_back:
            left_out.append(str(entry))
        elif _holds_shards(str(entry)):
            yield from _walk(entry, has_format, output, left_out, above)
        elif has_format or entry.is_dir() or _SHARD.fullmatch(entry.name):
            yield str(entry)
        elif _is_file(str(entry), output):
            continue
        elif _UNREADABLE.fullmatch(entry.name):
            raise InputError(
                f"{entry}: may be a shard, but its name gives no format that can be read; convert it, or name the "
                "files to read in place of their folder"
            )
        else:
            left_out.append(str(entry))


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    pieces = re.split(r"(\d+)", path.name)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], path.name


def _check_one_set(folder: str, paths: Sequence[str]) -> None:
    """Refuses a folder that holds several splits or subsets, since no field of the output would tell them apart."""
    parents = list(dict.fromkeys(os.path.dirname(path) or "." for path in paths))
    if len(parents) > 1:
        raise InputError(f"{folder}: has shards in {len(parents)} folders; name those to read: {list_names(parents)}")
    names = [os.path.basename(path) for path in paths]
    splits = {found[-1]: name for name in reversed(names) if (found := _SPLIT.findall(name.lower()))}
    if len(splits) > 1:
        examples = list_names([os.path.join(parents[0], name) for name in sorted(splits.values())])
        raise InputError(f"{folder}: holds {len(splits)} splits, as in {examples}; name the files to read")
    for (stem, total), count in Counter(match.groups() for name in names if (match := _NUMBERED.match(name))).items():
        if count < int(total):
            warnings.warn(f"{folder}: has only {count:,} of the shards {stem}*-of-{total}", stacklevel=1)


def _check_distinct(paths: Sequence[str]) -> None:
    seen: dict[object, str] = {}
    for file in (file for path in paths for file in files_of(path)):
        try:
            status = os.fstat(0) if file == "-" else os.stat(file)
        except OSError as error:
            raise InputError(f"{file}: {error.strerror}") from None
        # Some network file systems give every file the inode 0.
        key = (status.st_dev, status.st_ino or os.path.realpath(file))
        if key in seen:
            cause = "is given twice" if seen[key] == file else f"is the same file as {seen[key]}"
            raise InputError(f"{file}: {cause}, so its records would be scored twice")
        seen[key] = file

"""Implements `--resume`: saves scores as they are computed, so that an interrupted command can continue."""

import json
import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import chain, islice, takewhile, zip_longest
from pathlib import Path
from typing import Any, BinaryIO

from sidebranch.api.records import Scored
from sidebranch.cli.destinations import journal_path
from sidebranch.cli.output import JsonOutput, Output, is_gzip, is_parquet, whole_file
from sidebranch.cli.writing import OutputFile, WriteError, beside, copy_mode, has_content, is_ordinary, write_whole
from sidebranch.config.fingerprint import has_older_form
from sidebranch.data.files import Reader, files_of
from sidebranch.data.json_values import encode_line
from sidebranch.data.record import Record
from sidebranch.data.shards import Shards
from sidebranch.data.tasks import ERROR_FIELD, OutputOptions, Task, bad_task, scores_in, was_skipped
from sidebranch.errors import InputError

_FORMAT_VERSION = 1
_MISMATCH_MESSAGES = {
    "input": "the input has changed",
    "reward": "the reward has changed",
    **dict.fromkeys(("flags", "arrangement"), "the command or its flags differ"),
}
# `--resume` compares the current flags with the saved ones, including the list of response fields that `--field` causes
# to be ignored. Only the fields in this fixed set are saved in that list, so that adding a dataset format in a later
# release does not stop an older job from resuming.
_SAVED_IGNORED_FIELDS = {
    *("response", "completion", "responses", "chosen", "rejected"),
    *("response_a", "response_b", "output_1", "output_2", "messages"),
}


class SavedProgress(ABC):
    """A scoring job's saved progress: its finished results, and the input hash, flags and reward hash behind them."""

    def __init__(self, output: Path, shards: Shards, options: OutputOptions) -> None:
        self._output = output
        self._shards = shards
        self._options = options
        self._has_plain_input = shards.are_ordinary
        flags = _stored_flags(shards.reader, options)
        self._state: dict[str, Any] = {"format_version": _FORMAT_VERSION, "flags": flags}
        self._state["input"] = (
            " ".join(shards.digests[file] for file in shards.files) if self._has_plain_input else None
        )
        self._stored_state: dict[str, Any] = {}
        self._file: OutputFile | None = None
        self._files = ExitStack()
        # From the interrupted run: how many records it finished, how many of those it skipped as bad, and the length in
        # bytes of the saved data that holds them.
        self.records = self.bad = self._kept_bytes = 0
        # True if the saved hash of the reward is in an older release's format, and so cannot be compared with ours. The
        # command then checks that the reward is unchanged by scoring some of the finished records again.
        self.is_reward_unverified = False

    @abstractmethod
    def find_finished(self) -> None:
        """Counts the records that an earlier run finished, without changing any file."""

    @abstractmethod
    def stored_result(self, task: Task) -> Scored:
        """Returns the saved result for `task`. Call it once for each finished record, in input order."""

    @abstractmethod
    def open(self, options: OutputOptions) -> AbstractContextManager[Output]:
        """Returns a context manager that yields the writer of the output file."""

    def set_reward(self, fingerprint: str) -> None:
        self._state["reward"] = fingerprint
        if not self.records or (stored := str(self._stored_state.get("reward"))) == fingerprint:
            return
        if not has_older_form(stored):
            raise self.refusal(_MISMATCH_MESSAGES["reward"])
        self.is_reward_unverified = True

    def refusal(self, cause: str) -> InputError:
        return InputError(
            f"{self._output}: cannot resume, since {cause}. Nothing was changed; choose another --output, or to "
            "discard the earlier results, pass --force in place of --resume"
        )

    def _read_state(self, path: Path) -> None:
        try:
            self._stored_state = _load_state(path)
        except (OSError, ValueError, TypeError):
            raise self.refusal(f"{path.name}, which says what made it, is missing or damaged") from None
        if self._stored_state.get("format_version") != _FORMAT_VERSION:
            raise self.refusal("a newer version of sidebranch made it")
        for key, cause in _MISMATCH_MESSAGES.items():
            if key in self._state and self._stored_state.get(key) != self._state[key]:
                raise self.refusal(cause + (self._where_input_differs() if key == "input" else ""))

    def _where_input_differs(self) -> str:
        stored, digests = (str(state.get("input") or "").split() for state in (self._stored_state, self._state))
        if not stored or not digests or len(stored) == len(digests) == 1:
            return ""
        files = zip_longest(self._shards.files, digests, stored)
        file = next((file for file, new, old in files if new != old), None)
        count = f" (it had {len(stored):,} files, and has {len(digests):,})" if len(stored) != len(digests) else ""
        return (f" at {file}" if file else "") + count

    def _write_resume_file(self) -> None:
        if self._has_plain_input:
            write_whole(_resume_path(self._output), json.dumps(self._state).encode())
        else:
            _resume_path(self._output).unlink(missing_ok=True)


class AppendedOutput(SavedProgress):
    """Saves progress by appending to a JSON Lines output, whose lines then show which records are finished.

    A hidden file beside it, `.NAME.resume`, identifies the input, flags and reward.
    """

    def find_finished(self) -> None:
        if not self._has_plain_input or not is_ordinary(self._output):
            raise InputError("--resume needs an input and an output that are both ordinary files")
        if not has_content(self._output):
            return
        self._read_state(_resume_path(self._output))
        if any(self._stored_state.get("arrangement", ())):  # A job with `--group-by` or `--as-pairs` made the output.
            raise self.refusal(_MISMATCH_MESSAGES["arrangement"])
        records = self._shards.read(keep_bad=True)
        replaced = self._options.replaced_fields
        for line, end in self._read_lines():
            record = next(records, None)
            if record is None or not line.startswith(_line_prefix(record, replaced)):
                raise self.refusal(f"its line {self.records + 1} is not that record's result")
            self.records += 1
            if ERROR_FIELD.encode() in line:
                self.bad += was_skipped(self._parse(line, self.records), record, self._options)
            self._kept_bytes = end
        self._lines = enumerate(self._read_lines(), 1)

    def stored_result(self, task: Task) -> Scored:
        number, (line, _) = next(self._lines)
        fields = self._parse(line, number)
        if was_skipped(fields, task.record, self._options):
            return _skipped(task, str(fields[ERROR_FIELD]))
        if task.error:
            raise self.refusal(f"a finished record now fails: {task.error}")
        if (scores := scores_in(fields, task, self._options)) is None:
            raise self.refusal(f"its line {number} is not that record's result")
        return Scored(task, scores, [])

    @contextmanager
    def open(self, options: OutputOptions) -> Iterator[Output]:
        with self._files:
            yield JsonOutput(self._append, options, is_gzip(self._output))

    def _append(self, data: bytes) -> None:
        """Appends to the output file, opening it at the first write so that an early failure leaves it unchanged."""
        if self._file is None:
            self._file = self._files.enter_context(OutputFile(self._output, self._output))
            if is_ordinary(self._output):
                self._begin(self._file)
        self._file.write(data)

    def _begin(self, file: OutputFile) -> None:
        if file.size and not self._stored_state:
            raise InputError(f"{self._output}: another job has written it since this one started")
        file.cut(self._kept_bytes)
        # Save the input hash, flags and reward hash for a new job. Do so too if an older release saved the reward's
        # hash, since rescoring has by now confirmed that the reward is unchanged.
        if not self.records or self.is_reward_unverified:
            self._write_resume_file()

    def _read_lines(self) -> Iterator[tuple[bytes, int]]:
        with self._output.open("rb") as file:
            yield from _compressed_lines(file) if is_gzip(self._output) else _whole_lines(file)

    def _parse(self, line: bytes, number: int) -> dict[str, Any]:
        try:
            return dict(json.loads(line))
        except ValueError:
            raise self.refusal(f"its line {number} is damaged") from None


class Journal(SavedProgress):
    """Saves progress in the hidden file `.NAME.journal`, for an output such as Parquet that is written only at the end.

    The first line identifies the input, flags and reward. Each later line holds a whole batch, so a group of records
    that must be scored together is never saved in part.
    """

    def __init__(self, output: Path, shards: Shards, options: OutputOptions) -> None:
        super().__init__(output, shards, options)
        self._path = journal_path(output)
        self._state["arrangement"] = [options.group_by, options.as_pairs]

    def find_finished(self) -> None:
        if not is_ordinary(self._output):
            raise InputError("--resume needs an output that is an ordinary file")
        for rows, end in self._read_batches():
            self.records += len(rows)
            self.bad += sum(row["error"] is not None for row in rows)
            self._kept_bytes = end
        if self.records:
            self._read_state(self._path)
        elif has_content(self._output) and not has_content(self._path):
            raise self.refusal("no job on it is unfinished")
        self._rows = chain.from_iterable(rows for rows, _ in self._read_batches())

    def stored_result(self, task: Task) -> Scored:
        row = next(self._rows)
        if row["record"] != _checksum(task.record):
            raise self.refusal(f"the input has changed at {task.record.place}")
        if row["error"] is not None:
            return _skipped(task, row["error"])
        if task.error:
            raise self.refusal(f"a finished record now fails: {task.error}")
        return Scored(task, row["scores"], row["explanations"], turn_scores=row.get("turn_scores", ()))

    @contextmanager
    def open(self, options: OutputOptions) -> Iterator[Output]:
        """Yields the output file's writer. The saved scores are deleted only after the output is complete."""
        with self._files:
            try:
                with whole_file(self._output, options, self._shards.schema) as output:
                    yield output
                if is_ordinary(self._output):
                    # Even an output that cannot grow gets this file, by which a later job tells it from a shard.
                    self._write_resume_file()
                    self._path.unlink(missing_ok=True)
            except OSError as error:
                if not has_content(self._path):
                    raise
                raise WriteError(f"{error}; the scores so far are kept, and --resume goes on from them") from None

    def save(self, results: Sequence[Scored]) -> None:
        if not is_ordinary(self._output):
            return
        rows = [
            {
                "record": _checksum(result.task.record),
                "scores": result.scores,
                "explanations": result.explanations,
                "error": result.task.error,
                **({"turn_scores": result.turn_scores} if result.turn_scores else {}),
            }
            for result in results
        ]
        lines: list[Any] = [rows]
        if self._file is None:
            self._file = self._files.enter_context(OutputFile(self._path, self._output))
            self._file.cut(self._kept_bytes)
            copy_mode(self._output, self._path)
            lines = lines if self.records else [self._state, rows]
        self._file.write(b"".join(json.dumps(line, default=str).encode() + b"\n" for line in lines))

    def _read_batches(self) -> Iterator[tuple[list[dict[str, Any]], int]]:
        # Stop at the first line that is not JSON, since a crash can leave garbage at the end of the journal.
        with suppress(FileNotFoundError, ValueError), self._path.open("rb") as file:
            for line, end in islice(_whole_lines(file), 1, None):
                yield json.loads(line), end


def saved_progress(output: Path, shards: Shards, options: OutputOptions, resume: bool) -> SavedProgress:
    """Returns the object that saves a scoring job's progress for `--resume`.

    It appends to the output itself if the format allows that and no earlier results would be lost. Otherwise it saves
    scores in a hidden journal file, and the output is written at the end.
    """
    is_replaced = has_content(journal_path(output)) or (has_content(output) and not resume)
    kind = AppendedOutput if _can_append(output, options) and not is_replaced else Journal
    saved = kind(output, shards, options)
    if resume:
        saved.find_finished()
    return saved


def check_no_results(shards: Shards, output: Path | None, is_output_empty: bool) -> None:
    """Raises if the output is a true shard of the input, or if one shard holds the results of scoring others.

    An output that lay among the shards is safe to leave out only if it is empty, or was made from them.
    """
    if shards.held_output:
        jobs = _sources_of(output) if output else []
        is_made_from_shards = any(sources <= set(shards.digests.values()) for sources in jobs)
        if not shards.paths or not (is_output_empty or is_made_from_shards):
            raise InputError(
                f"{output or 'standard output'}: the output would overwrite the input; choose another name, or if it "
                "holds only earlier results, delete it"
            )
        if not (output and is_ordinary(output)):  # Only an output with a name gets the hidden file that marks it.
            raise InputError(
                "standard output: is a file among the input's shards, so a later run would read it as one; delete that "
                "file, and redirect to another folder or pass --output"
            )
    files = filter(os.path.isfile, shards.paths if len(shards.paths) > 1 else ())
    if not (results := [(path, sources) for path in files for sources in _sources_of(Path(path))]):
        return
    owners = {digest: path for path in shards.paths for file in files_of(path) if (digest := shards.digests.get(file))}
    for path, sources in results:
        # An empty shard proves nothing, since unrelated sets may each have one.
        for source in sorted({owners[digest] for digest in sources & owners.keys()} - {path}):
            if shards.has_records(source):
                raise InputError(
                    f"{path}: holds the results of scoring other files of this input, such as {source}, so their "
                    "records would be scored twice; leave it out, or if it has been replaced since, delete "
                    f"{_resume_path(Path(path)).name} beside it"
                )


def _sources_of(output: Path) -> list[set[str]]:
    """Returns the hashes of the input files of the job that wrote an output, and of any job that is replacing it."""
    jobs = []
    for state in (_resume_path(output), journal_path(output)):
        with suppress(OSError, ValueError, TypeError, LookupError, AttributeError):
            jobs.append(set(_load_state(state)["input"].split()))
    return list(filter(None, jobs))


def _load_state(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return dict(json.loads(file.readline()))


def forget_job(output: Path) -> None:
    """Deletes the hidden files that `--resume` keeps beside `output`, once that output has been replaced."""
    if is_ordinary(output):
        _resume_path(output).unlink(missing_ok=True)
        journal_path(output).unlink(missing_ok=True)


def _can_append(output: Path, options: OutputOptions) -> bool:
    return not is_parquet(output) and options.group_by is None and not options.as_pairs


def _skipped(task: Task, error: str) -> Scored:
    return Scored(bad_task(task.record, error, skip_bad=True), [], [])


def _checksum(record: Record) -> int:
    """Returns a checksum of one record. It detects changed input even on stdin, where there is no file to hash."""
    return zlib.crc32(repr(record.fields).encode())


def _whole_lines(file: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """Yields each complete line, with the byte offset of its end, at which the file can be truncated."""
    end = 0
    for line in takewhile(lambda line: line.endswith(b"\n"), file):
        yield line, (end := end + len(line))


def _compressed_lines(file: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """Yields each line of a gzip file, with the offset at which its gzip member ends and the file can be truncated.

    The output has one member (a separately compressed block) per batch. zlib is used directly, because the `gzip`
    module does not report where members end.
    """
    while True:
        member = zlib.decompressobj(wbits=31)
        text = bytearray()
        with suppress(zlib.error):  # A crash can leave a corrupt block at the end of the file.
            while not member.eof and (packed := file.read(1 << 16)):
                text += member.decompress(packed)
        if not member.eof or not text.endswith(b"\n"):
            return
        end = file.seek(-len(member.unused_data), os.SEEK_CUR)
        yield from ((line, end) for line in bytes(text).splitlines())


def _stored_flags(reader: Reader, options: OutputOptions) -> str:
    aliases = tuple((name, alias) for name, alias in reader.aliases if alias or name in _SAVED_IGNORED_FIELDS)
    switches = [name for name in ("vote", "turns") if getattr(options, name)]
    switches += [f"top {options.top}"] if options.top else []
    switches += [f"score-field {options.score_field}"] if options.score_field else []
    return repr((options.rerank, options.explain, reader.format, aliases, *switches))


def _resume_path(output: Path) -> Path:
    return beside(output, "resume")


def _line_prefix(record: Record, replaced: Collection[str]) -> bytes:
    """Returns the start of a record's output line, before any scores. It matches a saved line to its record."""
    kept = takewhile(lambda item: item[0] not in replaced, record.fields.items())
    return encode_line(dict(kept))[:-2]

"""Lets a killed job go on. A small file beside the output says which input and which reward made it."""

import hashlib
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, BinaryIO

from sidebranch.cli.output import is_gzip
from sidebranch.config.fingerprint import as_in_version_1
from sidebranch.data.files import Reader, files_of
from sidebranch.data.json_values import encode_line
from sidebranch.data.record import Record
from sidebranch.data.tasks import ADDED_FIELDS, ERROR_FIELD, OutputOptions
from sidebranch.errors import InputError

_FORMAT_VERSION = 1
_CAUSES = {
    "input": "the input has changed",
    "reward": "the reward has changed",
    "flags": "the command or its flags differ",
}
# Mapping one response field hides the others. The stored flags list only these as hidden, so that a new record shape
# does not stop an earlier job from resuming.
_STORED_HIDDEN_FIELDS = {
    *("response", "completion", "responses", "chosen", "rejected"),
    *("response_a", "response_b", "output_1", "output_2", "messages"),
}


class ResumeFile:
    """The file `.OUT.resume` beside an output, and how much of that output an earlier run completed."""

    def __init__(self, output: Path, source: str, reader: Reader, options: OutputOptions) -> None:
        self._output, self._path = output, _resume_path(output)
        files = files_of(source)
        is_ordinary = source != "-" and all(map(os.path.isfile, files))
        self._is_resumable = is_ordinary and (output.is_file() or not output.exists())
        self._state: dict[str, Any] = {"format_version": _FORMAT_VERSION, "flags": _stored_flags(reader, options)}
        if self._is_resumable:
            self._state["input"] = " ".join(map(_digest, files))
        self.records = self.bad = self.input_bytes = self._output_bytes = 0  # of what is done already

    def skip_done(self, records: Iterator[Record]) -> None:
        """Consumes the records that the output already has whole lines for. It changes no file."""
        if not self._is_resumable:
            raise InputError("--resume needs an input and an output that are both ordinary files")
        if not self._output.exists() or not self._output.stat().st_size:
            return
        self._check("input", "flags")
        with self._output.open("rb") as file:
            for line, end in _compressed_lines(file) if is_gzip(self._output) else _whole_lines(file):
                record = next(records, None)
                if record is None or not line.startswith(_line_prefix(record)):
                    raise self._refusal(f"its line {self.records + 1} is not that record's result")
                self.records += 1
                self.bad += ERROR_FIELD.encode() in line and ERROR_FIELD in json.loads(line)
                self.input_bytes += record.size
                self._output_bytes = end

    def set_reward(self, fingerprint: str) -> None:
        self._state["reward"] = fingerprint
        if self.records:
            self._check("reward")

    def begin(self) -> None:
        """Cuts the output back to what is done. It goes first, so a kill never leaves it with another job's state."""
        if self.records:
            os.truncate(self._output, self._output_bytes)
            return
        start_anew(self._output)
        if self._is_resumable:
            with suppress(PermissionError):  # In a folder that takes no new file, the job can run but not resume.
                self._path.write_text(json.dumps(self._state))

    def _check(self, *keys: str) -> None:
        try:
            stored = dict(json.loads(self._path.read_bytes()))
        except (OSError, ValueError, TypeError):
            raise self._refusal(f"{self._path.name}, which says what made it, is missing or damaged") from None
        if stored.get("format_version") != _FORMAT_VERSION:
            raise self._refusal("a newer version of sidebranch made it")
        for key in keys:
            value = self._state[key]
            if stored.get(key) not in (value, as_in_version_1(value) if key == "reward" else value):
                raise self._refusal(_CAUSES[key])

    def _refusal(self, cause: str) -> InputError:
        return InputError(f"{self._output}: cannot resume, since {cause}; run without --resume to start again")


def start_anew(output: Path) -> None:
    """Empties an output, and forgets what made it."""
    if output.is_file():
        os.truncate(output, 0)
    with suppress(PermissionError):
        _resume_path(output).unlink(missing_ok=True)


def _whole_lines(file: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """Yields each line that was written to its end, and where the file can be cut so as to keep that line."""
    end = 0
    for line in takewhile(lambda line: line.endswith(b"\n"), file):
        yield line, (end := end + len(line))


def _compressed_lines(file: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """Does the same for gzip, which can be cut only after a member. The `gzip` module does not tell where that is."""
    while True:
        member, text = zlib.decompressobj(wbits=31), bytearray()
        with suppress(zlib.error):  # A crash can leave anything at the end of a file.
            while not member.eof and (packed := file.read(1 << 16)):
                text += member.decompress(packed)
        if not member.eof or not text.endswith(b"\n"):
            return
        end = file.seek(-len(member.unused_data), os.SEEK_CUR)
        yield from ((line, end) for line in bytes(text).splitlines())


def _digest(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stored_flags(reader: Reader, options: OutputOptions) -> str:
    aliases = tuple((name, alias) for name, alias in reader.aliases if alias or name in _STORED_HIDDEN_FIELDS)
    return repr((options.rerank, options.explain, reader.format, aliases, *["vote"] * options.vote))


def _resume_path(output: Path) -> Path:
    return output.with_name(f".{output.name}.resume")


def _line_prefix(record: Record) -> bytes:
    """Returns the bytes that the record's output line starts with, whatever its scores."""
    return encode_line(dict(takewhile(lambda item: item[0] not in {*ADDED_FIELDS, "votes"}, record.fields.items())))[
        :-2
    ]

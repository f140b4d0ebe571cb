"""Streams the objects of a JSON Lines file or a JSON array.

Python's `json` module decodes each record from a sliding buffer of text, which this module manages. A streaming parser
would not do: ijson rejects NaN, loses the spelling of `1e5`, reads a lone surrogate as `?`, reports no line numbers,
and cannot continue after a bad line. A loop over lines would not do either, since a record may span many lines, and a
whole array may be on one.
"""

import json
import re
from collections import deque
from collections.abc import Iterator
from typing import Any

from sidebranch.data.decoding import NOT_UTF_8_DATA, InvalidText
from sidebranch.data.json_values import DECODER, TOO_DEEP, is_too_deep
from sidebranch.data.record import MAX_RECORD_CHARACTERS, Record, unreadable
from sidebranch.errors import InputError
from sidebranch.text.json_size import TOO_MANY_VALUES, has_too_many_values

_CHUNK = 1 << 16
# The buffer grows by at most this many characters at a time, so that a record with too many values is rejected before
# much of it is parsed.
_LARGEST_CHUNK = 1 << 23
# This decoder only finds where a long record ends. It has no Python hooks, so it is many times faster than `DECODER`.
_PLAIN_DECODER = json.JSONDecoder()
_NOT_SPACE = re.compile(r"\S")


class _BadRecordError(Exception):
    """A record cannot be read, but reading may resume at the next line."""


def read_json(pieces: Iterator[str], name: str) -> Iterator[Record]:
    buffer = _TextBuffer(pieces, name)
    yield from _read_array(buffer) if buffer.take("[") else _read_sequence(buffer)


def _read_sequence(buffer: "_TextBuffer") -> Iterator[Record]:
    """Reads consecutive JSON objects, usually one per line. After an invalid one, reading resumes on the next line."""
    while buffer.peek():
        try:
            yield buffer.take_record()
        except _BadRecordError as fault:
            yield buffer.take_bad_line(str(fault))


def _read_array(buffer: "_TextBuffer") -> Iterator[Record]:
    """Reads the objects of a JSON array. An invalid one is fatal, since the start of the next cannot be found."""
    while not buffer.take("]"):
        if buffer.records and not buffer.take(",") and buffer.peek():
            raise buffer.error("expected a comma before this record")
        if not buffer.peek():
            raise buffer.error("the file ends before the array does")
        try:
            yield buffer.take_record()
        except _BadRecordError as fault:
            raise buffer.error(str(fault)) from None
    if buffer.peek():
        raise buffer.error("there is more after the array's end")


class _TextBuffer:
    """A buffer of the text that has been read from a stream but not yet consumed, with its record and line number."""

    def __init__(self, pieces: Iterator[str], name: str) -> None:
        self.records = 0
        self._pieces = pieces
        self._name = name
        self._text = ""
        self._start = 0  # the index in `_text` of the first unconsumed character
        self._line = 1
        self._invalid = deque[int]()  # the indices in `_text` at which invalid UTF-8 starts

    def error(self, cause: str) -> InputError:
        return InputError(f"{self._place()}: {cause}")

    def peek(self) -> str:
        """Skips white space, and returns the next character without consuming it, or "" at the end of the stream."""
        while not (match := _NOT_SPACE.search(self._text, self._start)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(match.start())
        return match[0]

    def take(self, character: str) -> bool:
        """Consumes the next non-space character if it equals `character`, and returns whether it did."""
        is_next = self.peek() == character
        self._start += is_next
        return is_next

    def take_record(self) -> Record:
        """Parses and consumes the next JSON object. Call `peek` first, to skip white space."""
        if self._text[self._start] != "{":
            found = self._text[self._start : self._start + 30].partition("\n")[0]
            self._check_utf_8(self._start + len(found))
            hint = "" if self.records else "; for a table, pass --format"
            raise _BadRecordError(f"expected a JSON object, but found {found!r}{hint}")
        fields, end = self._decode()
        if end - self._start > MAX_RECORD_CHARACTERS:
            raise self._too_long()
        text = self._text[self._start : end]
        self._check_utf_8(end)
        if is_too_deep(text, fields):
            raise _BadRecordError(TOO_DEEP)
        return self._finish(Record(fields, self._place(), len(text.encode())), end)

    def take_bad_line(self, fault: str) -> Record:
        try:
            while self._text.find("\n", self._start) < 0 and self._read_more():
                pass
        except InputError:  # The rest of the bad line exceeds the size limit, so it cannot be buffered and skipped.
            raise self.error(fault) from None
        newline = self._text.find("\n", self._start)
        end = len(self._text) if newline < 0 else newline
        return self._finish(unreadable(self._text[self._start : end], self._place(), fault), end)

    def _decode(self) -> tuple[dict[str, Any], int]:
        decoder = DECODER
        while True:
            try:
                fields, end = decoder.raw_decode(self._text, self._start)
                self._check_value_count(self._text[self._start : end])
                return (fields, end) if decoder is DECODER else DECODER.raw_decode(self._text, self._start)
            except json.JSONDecodeError as error:
                line = self._line + self._text.count("\n", self._start, error.pos)
                # The parse may have failed only because the buffer ends in mid-record. No JSON token spans lines, so
                # that is possible only if the error is in the buffer's last line.
                may_go_on = self._text.find("\n", error.pos) < 0
                if may_go_on:
                    decoder = _PLAIN_DECODER
                    self._check_value_count(self._text[self._start :])
                if not may_go_on or not self._read_more():
                    self._check_utf_8(self._start + 2)
                    raise _BadRecordError(f"not valid JSON: {error.msg.removesuffix(' at')} at line {line}") from None
            except RecursionError:
                raise _BadRecordError(TOO_DEEP) from None
            except ValueError as error:
                raise _BadRecordError(str(error)) from None

    def _read_more(self) -> bool:
        """Doubles the buffered text, so that a long record is re-parsed few times. Returns False at end of file."""
        held = len(self._text) - self._start
        if held >= MAX_RECORD_CHARACTERS:
            raise self._too_long()
        wanted = held + min(max(held, _CHUNK), _LARGEST_CHUNK, MAX_RECORD_CHARACTERS - held)
        pieces = [self._text[self._start :]]
        invalid = deque(index - self._start for index in self._invalid)
        size = held
        for piece in self._pieces:
            if isinstance(piece, InvalidText):
                invalid.append(size)
            pieces.append(piece)
            if (size := size + len(piece)) >= wanted:
                break
        if size == held:
            return False
        self._text = "".join(pieces)
        self._start = 0
        self._invalid = invalid
        return True

    def _too_long(self) -> InputError:
        return self.error(f"is not valid JSON within the limit of {MAX_RECORD_CHARACTERS:,} characters")

    def _finish(self, record: Record, end: int) -> Record:
        self._advance(end)
        self.records += 1
        return record

    def _advance(self, end: int) -> None:
        self._line += self._text.count("\n", self._start, end)
        self._start = end
        while self._invalid and self._invalid[0] < end:
            self._invalid.popleft()

    def _check_value_count(self, text: str) -> None:
        if has_too_many_values(text):
            raise self.error(TOO_MANY_VALUES)

    def _check_utf_8(self, end: int) -> None:
        """Raises if the buffer has invalid UTF-8 before the index `end`.

        In the file's first record the error cannot be skipped, since it suggests that the whole file has another
        encoding.
        """
        if self._invalid and self._invalid[0] < end:
            raise _BadRecordError(NOT_UTF_8_DATA) if self.records else self.error(NOT_UTF_8_DATA)

    def _place(self) -> str:
        return f"{self._name}, record {self.records + 1} (line {self._line})"

"""Decodes a file as UTF-8, strictly and one line at a time, so that a bad byte invalidates only its own record."""

import codecs
import io
from collections.abc import Generator
from typing import BinaryIO

NOT_UTF_8 = "is not UTF-8 text, or holds a NUL; save it as UTF-8"
NOT_UTF_8_DATA = f"{NOT_UTF_8}, or if it is gzip or Parquet, name it .gz or .parquet"
_LONGEST_PIECE = 1 << 16


class InvalidText(str):
    """The part of a line from its first invalid UTF-8 byte or NUL onwards.

    Invalid bytes are kept as surrogate escapes, so that `--skip-bad` can write them out.
    """


def decode_lines(stream: BinaryIO) -> Generator[str, None, None]:
    """Decodes a byte stream, and yields each line, or a long line in pieces. CRLF and CR are converted to LF.

    Text that is not valid UTF-8 is yielded as `InvalidText`. A NUL counts as invalid too, since UTF-16 text without a
    byte-order mark would otherwise pass as UTF-8.
    """
    decoder = codecs.getincrementaldecoder("utf-8-sig")()
    # Latin-1 maps each byte to one character, so this wrapper only finds the line endings: LF, CRLF or CR.
    with io.TextIOWrapper(stream, encoding="latin-1") as lines:
        while True:
            data = lines.readline(_LONGEST_PIECE).encode("latin-1")
            try:
                text = decoder.decode(data, final=not data)
                invalid = ""
            except UnicodeDecodeError as error:
                decoder = codecs.getincrementaldecoder("utf-8")()  # Only the file's start can hold a byte-order mark.
                text = error.object[: error.start].decode()
                invalid = error.object[error.start :].decode(errors="surrogateescape")
            text, nul, rest = text.partition("\0")
            if text:
                yield text
            if nul or invalid:
                yield InvalidText(nul + rest + invalid)
            if not data:
                return

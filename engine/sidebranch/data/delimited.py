"""Streams the rows of a CSV or TSV file, as spreadsheets save them.

Python's `csv` module splits the cells. This module adds two things: it finds the header even below a title line, which
`csv.Sniffer` cannot, and its errors give the record number and line number.
"""

import csv
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice

from sidebranch.data.decoding import NOT_UTF_8_DATA, InvalidText
from sidebranch.data.record import MAX_RECORD_CHARACTERS, Record, unreadable
from sidebranch.errors import InputError

_HEADER_LINES = 30  # The header row must be within this many lines of the start of the file.
_LONGEST_HEADER = 1 << 20


@dataclass(frozen=True)
class _Header:
    line: int  # The header's line number, counted from 1.
    separator: str
    has_spaces: bool  # Whether a space follows each separator.
    titles: list[str]
    keys: list[str]  # The column titles, with "column N" in place of each empty title.


def read_delimited(pieces: Iterator[str], name: str, usual_separator: str, known: Collection[str]) -> Iterator[Record]:
    """Yields a record for each row of a CSV or TSV file.

    The header line is found by looking for the column names in `known`, such as "prompt".
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    lines = _BoundedLines(pieces, name)
    first_lines = list(islice(lines, _HEADER_LINES))
    if not "".join(first_lines).strip():
        return
    header = _read_header(first_lines, lines.invalid, name, usual_separator, known)
    body = chain(first_lines[header.line :], lines)
    rows = csv.reader(body, delimiter=header.separator, skipinitialspace=header.has_spaces, strict=True)
    titles = _normalised(header.titles)
    number = 1
    while True:
        lines.start_record()
        first_line = header.line + rows.line_num + 1
        place = f"{name}, record {number} (line {first_line})"
        try:
            cells = next(rows, None)
        except csv.Error as error:  # Stop reading the file, since a quoting error hides where the next row starts.
            raise InputError(
                f"{place}: {error}; a cell that starts with a quote must end with one, and double any inside"
            ) from None
        if cells is None:
            return
        if any(map(str.strip, cells)) and _normalised(cells) != titles:
            is_valid = lines.invalid.isdisjoint(range(first_line, header.line + rows.line_num + 1))
            yield _as_record(cells, header, place, is_valid)
            number += 1


def _as_record(cells: list[str], header: _Header, place: str, is_valid_text: bool) -> Record:
    separator = header.separator
    columns = len(header.keys)
    text = separator.join(cells)
    if separator == "\t" and any(_holds_rows(cell, columns) for cell in cells):
        raise InputError(f"{place}: a quoted cell spans lines that look like rows; use CSV or JSON Lines instead")
    if not is_valid_text:
        return unreadable(text, place, NOT_UTF_8_DATA)
    if any(map(str.strip, cells[columns:])):
        fault = f"has {len(cells)} cells, but the header has {columns}; quote any cell that holds {separator!r}"
        return unreadable(text, place, fault)
    named = zip(header.keys, header.titles, cells, strict=False)
    fields = {key: cell for key, title, cell in named if title.strip() or cell}
    return Record(fields, place, len(text.encode()), is_table=True)


def _holds_rows(cell: str, columns: int) -> bool:
    """Returns whether a TSV cell seems to contain whole rows of the table.

    That happens in a file written without quoting: the parser reads everything between two stray quotes as one cell.
    """
    return "\t" in cell and "\n\t" not in cell and cell.count("\t") == cell.count("\n") * (columns - 1)


def _normalised(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _read_header(
    lines: list[str], invalid: Collection[int], name: str, usual_separator: str, known: Collection[str]
) -> _Header:
    found = _find_header(lines, usual_separator, known)
    if found is None or found[0] + 1 in invalid:
        if invalid:
            raise InputError(f"{name}: {NOT_UTF_8_DATA}")
        raise InputError(
            f"{name}: none of its first {_HEADER_LINES} lines is a header with a field such as "
            f"{' or '.join(islice(known, 2))}. It starts: {lines[0].strip()[:100]!r}"
        )
    index, separator, titles = found
    has_spaces = len(titles) > 1 and all(title.startswith(" ") for title in titles[1:])
    titles = [title.lstrip(" ") for title in titles] if has_spaces else titles
    keys = [title if title.strip() else f"column {number}" for number, title in enumerate(titles, 1)]
    [(commonest, count)] = Counter(keys).most_common(1)
    if count > 1:
        raise InputError(f"{name}, line {index + 1}: has the column {commonest!r} more than once")
    return _Header(index + 1, separator, has_spaces, titles, keys)


def _find_header(lines: list[str], usual_separator: str, known: Collection[str]) -> tuple[int, str, list[str]] | None:
    """Finds a CSV file's header, and returns its line index, separator and cells, or None.

    The header is the first line with at least two of the column names in `known`, or failing that the first with one.
    """
    most_known = 0
    found: tuple[int, str, list[str]] | None = None
    for index, line in enumerate(lines):
        # After an unclosed quote, the following lines are the text of one cell, and cannot be the header.
        if most_known > 1 or (most_known and line.count('"') % 2):
            break
        separators = f"{usual_separator},;\t|" if len(line) <= _LONGEST_HEADER else ""
        # Do not try | as the separator of a line with as many cells as the best header so far. Such a line is probably
        # a data row, and one of its cells may hold a Markdown table.
        if found and separators and 1 < len(found[2]) == len(_split_line(line, found[1])):
            separators = found[1] + separators.replace("|", "")
        for separator in dict.fromkeys(separators):
            cells = _split_line(line, separator)
            if (count := len(set(_normalised(cells)) & set(known))) > most_known:
                most_known = count
                found = (index, separator, cells)
    return found


def _split_line(line: str, separator: str) -> list[str]:
    with suppress(csv.Error):
        [cells] = csv.reader([line], delimiter=separator)
        return cells
    return []


class _BoundedLines(Iterator[str]):
    """Joins pieces of text into lines. Raises once a record exceeds the size limit, before it is all in memory."""

    def __init__(self, pieces: Iterator[str], name: str) -> None:
        self.invalid: set[int] = set()  # the line numbers at which invalid UTF-8 was found
        self._pieces = pieces
        self._name = name
        self._line = self._record_characters = 0

    def start_record(self) -> None:
        self._record_characters = 0

    def __next__(self) -> str:
        self._line += 1
        line = []
        for piece in self._pieces:
            line.append(piece)
            if isinstance(piece, InvalidText):
                self.invalid.add(self._line)
            self._record_characters += len(piece)
            if self._record_characters > MAX_RECORD_CHARACTERS:
                limit = f"{MAX_RECORD_CHARACTERS:,} characters"
                raise InputError(f"{self._name}, line {self._line}: a record is over the limit of {limit}")
            if piece.endswith("\n"):
                break
        if not line:
            raise StopIteration
        return "".join(line)

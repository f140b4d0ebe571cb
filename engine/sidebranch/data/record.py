"""One record of a file, whatever its format."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Self

from sidebranch.errors import InputError

MAX_RECORD_CHARACTERS = 64 << 20

# Each alias pairs a field's standard name with its name in the file. If the second is None, the field is ignored.
Aliases = tuple[tuple[str, str | None], ...]


class Decimal(float):
    """A JSON number that remembers its spelling, which a float loses: the response `4.10` is not `4.1`."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


Decimal.__name__ = "float"  # JMESPath's functions, and our messages, tell a value's type by this name.


class Stored(NamedTuple):
    """A cell of an Arrow table, both as read and as stored.

    Reading drops padding nulls and NaN, so the original is kept for writing the cell back to Parquet unchanged.
    """

    value: Any  # the cleaned value, as it appears in `Record.fields`
    original: Any  # the value before cleaning, or a one-cell Arrow array if Python cannot hold its type
    type_name: str


@dataclass(frozen=True, slots=True)
class Record:
    fields: dict[str, Any]
    place: str  # the file, record number and line, for messages
    size: int  # in bytes
    fault: str | None = None  # why the record cannot be read; `fields` then holds its raw content
    aliases: Aliases = ()
    # the values found by the `--field` mappings that are JMESPath expressions, by standard field name
    nested: dict[str, Any] | None = None
    is_table: bool = False  # Whether the record is a CSV or TSV row, whose cells may hold lists or objects as text.
    stored: dict[str, Stored] | None = None  # for a row from Arrow: its cells before padding nulls were removed

    def maps(self, name: str) -> bool:
        return any(name == mapped for mapped, _ in self.aliases)

    def keys(self, *names: str) -> list[tuple[str, str]]:
        """Returns (name, key in the file) for each of `names` that the record has, after applying `--field`."""
        if self.nested:
            names = tuple(name for name in names if name.lower() not in self.nested)
        return _find_keys(tuple(self.fields), names, self.aliases)

    def find(self, *names: str) -> dict[str, Any]:
        """Returns the value of each of the names that the record has."""
        found = {name: self.fields[key] for name, key in self.keys(*names)}
        if self.nested:
            found |= {name: self.nested[name.lower()] for name in names if name.lower() in self.nested}
        return found


def unreadable(text: str, place: str, fault: str) -> Record:
    """Returns the record that stands in for text that cannot be read, so that `--skip-bad` can write it out."""
    return Record({"sidebranch_text": text}, place, len(text), fault)


def with_stored_cells(fields: dict[str, Any], record: Record) -> dict[str, Any]:
    """Restores the original Arrow cell of each field whose value the output record has not changed."""

    def restored(name: str, value: Any) -> Any:
        cell = (record.stored or {}).get(name)
        is_kept = cell and (cell.value is value or (type(cell.value) is type(value) and cell.value == value))
        return cell if is_kept else value

    return {name: restored(name, value) for name, value in fields.items()} if record.stored else fields


def as_written(value: Any) -> Any:
    """Returns a number as the text that it was read from, and any other value unchanged."""
    if isinstance(value, Decimal):
        return value.text
    return str(value) if type(value) is int or (type(value) is float and value == value) else value


def list_fields(keys: Collection[str]) -> str:
    """Returns a record's field names for a message."""
    return ", ".join(map(repr, keys))[:200] or "no fields"


def find_key(name: str, keys: Collection[str]) -> str | None:
    """Returns the key that matches `name`, ignoring letter case and surrounding spaces, or None."""
    spellings = [name] if name in keys else [key for key in keys if str(key).strip().lower() == name.lower()]
    if len(spellings) > 1:
        raise InputError(f"has both {spellings[0]!r} and {spellings[1]!r}")
    return spellings[0] if spellings else None


@lru_cache(maxsize=256)  # A file's records mostly have the same keys.
def _find_keys(keys: tuple[str, ...], names: tuple[str, ...], aliases: Aliases) -> list[tuple[str, str]]:
    found = []
    names_in_file = dict(aliases)
    for name in names:
        if (wanted := names_in_file.get(name.lower(), name)) is None:
            continue
        if (key := find_key(wanted, keys)) is not None:
            found.append((name, key))
        elif name.lower() in names_in_file:
            raise InputError(f"has no field {wanted!r}, which --field names. It has: {list_fields(keys)}")
    return found

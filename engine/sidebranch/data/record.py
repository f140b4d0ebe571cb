"""Defines `Record`: one entry of an input file, such as a line of JSON Lines or a row of CSV or Parquet."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Self

from sidebranch.errors import InputError

MAX_RECORD_CHARACTERS = 64 << 20

# The `--field` mappings, as (our name, name in the file), such as ("prompt", "question"). If the name in the file is
# None, the field is ignored.
Aliases = tuple[tuple[str, str | None], ...]


class Decimal(float):
    """A float that remembers how it was written in JSON, since the response `4.10` must not be scored as `4.1`."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


# JMESPath and our error messages identify a value's type by its class name, so this class must pass for a float.
Decimal.__name__ = "float"


class ArrowCell(NamedTuple):
    """One cell of an Arrow table, before and after cleaning.

    Cleaning removes NaN, and the nulls that Arrow adds for missing keys. The original is kept so that Parquet output
    can reproduce the input cell exactly.
    """

    value: Any  # the cleaned value, as it appears in `Record.fields`
    original: Any  # the value before cleaning, or a one-cell Arrow array if Python cannot hold its type
    type_name: str


@dataclass(frozen=True, slots=True)
class Record:
    fields: dict[str, Any]
    place: str  # where the record is, for error messages, as in "data.jsonl, record 3 (line 5)"
    size: int  # in bytes
    # The error message if the record could not be parsed. `fields` then holds the record's raw content.
    fault: str | None = None
    aliases: Aliases = ()
    # The values of `--field` mappings that are JMESPath expressions, as in {"responses": the value of
    # `samples[].text`}.
    nested: dict[str, Any] | None = None
    is_table: bool = False  # Whether the record is a CSV or TSV row, whose cells may hold lists or objects as text.
    # For a record from Parquet or `datasets`: the original Arrow cells, which are written back to Parquet output.
    stored: dict[str, ArrowCell] | None = None
    shard: int = 0  # the index of the record's file, in an input of several

    def maps(self, name: str) -> bool:
        return any(name == mapped for mapped, _ in self.aliases)

    def keys(self, *names: str) -> list[tuple[str, str]]:
        """Looks up field names, and returns (name, key in the file) for each one that the record has.

        After `--field prompt=question`, for example, "prompt" gives ("prompt", "question").
        """
        if self.nested:
            names = tuple(name for name in names if name.lower() not in self.nested)
        return _find_keys(tuple(self.fields), names, self.aliases)

    def find(self, *names: str) -> dict[str, Any]:
        """Returns {name: value} for each of `names` that the record has, ignoring case and applying `--field`."""
        found = {name: self.fields[key] for name, key in self.keys(*names)}
        if self.nested:
            found |= {name: self.nested[name.lower()] for name in names if name.lower() in self.nested}
        return found


def unreadable(text: str, place: str, fault: str) -> Record:
    """Returns a placeholder record for text that cannot be parsed, so that `--skip-bad` can copy it to the output."""
    return Record({"sidebranch_text": text}, place, len(text), fault)


def with_stored_cells(fields: dict[str, Any], record: Record) -> dict[str, Any]:
    """Returns the output `fields`, with each value that is unchanged from the input replaced by its Arrow cell.

    The Parquet writer can then reproduce those cells exactly, with their types.
    """

    def restored(name: str, value: Any) -> Any:
        cell = (record.stored or {}).get(name)
        is_kept = cell and (cell.value is value or (type(cell.value) is type(value) and cell.value == value))
        return cell if is_kept else value

    return {name: restored(name, value) for name, value in fields.items()} if record.stored else fields


def as_written(value: Any) -> Any:
    """Converts a number to its text in the input file, such as "4.10". Any other value is returned unchanged."""
    if isinstance(value, Decimal):
        return value.text
    return str(value) if type(value) is int or (type(value) is float and value == value) else value


def list_fields(keys: Collection[str]) -> str:
    """Formats a record's field names for an error message."""
    return ", ".join(map(repr, keys))[:200] or "no fields"


def find_key(name: str, keys: Collection[str]) -> str | None:
    """Returns the key that matches `name`, ignoring letter case and surrounding spaces, or None."""
    spellings = [name] if name in keys else [key for key in keys if str(key).strip().lower() == name.lower()]
    if len(spellings) > 1:
        raise InputError(f"has both {spellings[0]!r} and {spellings[1]!r}")
    return spellings[0] if spellings else None


@lru_cache(maxsize=256)  # The lookup is cached, since most records of a file have the same keys.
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

"""Streams the rows of a Parquet file, and writes records as one."""

import json
from collections.abc import Iterable, Iterator
from io import BytesIO
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from sidebranch.data.arrow import column_cleaner, read_batches
from sidebranch.data.json_values import encode_line
from sidebranch.data.record import Record
from sidebranch.data.shapes import RESPONSE_FIELDS, STANDARD_FIELDS

Rows = list[dict[str, Any]]

_BATCH_ROWS = 64
_BUFFER_BYTES = 1 << 20  # Without a buffer, a whole column of a row group is read at once.
_UNFIT = (pa.ArrowException, OSError, OverflowError, TypeError, ValueError)


def read_parquet(stream: IO[Any], name: str) -> Iterator[Record]:
    def batches() -> Iterator[pa.RecordBatch]:
        file = pq.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        yield from file.iter_batches(_BATCH_ROWS, use_threads=False)

    return read_batches(batches(), name, "Parquet")


def write_parquet(stream: IO[bytes], batches: Iterable[Rows]) -> None:
    """Writes a row group for each batch. `batches` is read three times, since a column's type depends on all rows.

    A column has Arrow's type for its values if they read back unchanged from that, and otherwise the JSON type.
    """
    types = _infer_types(batches)
    for rows in batches:
        types |= {name: pa.json_() for name, kind in types.items() if not _fits(name, kind, rows)}
    schema = pa.schema([(_well_formed(name), kind) for name, kind in types.items()])
    with pq.ParquetWriter(stream, schema) as writer:
        for rows in batches:
            columns = [_as_array([row.get(name) for row in rows], kind) for name, kind in types.items()]
            writer.write_table(pa.table(columns, schema=schema))


def _infer_types(batches: Iterable[Rows]) -> dict[str, pa.DataType]:
    types: dict[str, pa.DataType] = {}
    for rows in batches:
        for name in dict.fromkeys(name for row in rows for name in row):
            try:
                found = types.get(name, pa.null()), pa.array([row.get(name) for row in rows]).type
                schemas = [pa.schema([("column", kind)]) for kind in found]
                types[name] = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
            except _UNFIT:
                types[name] = pa.json_()
    return {name: kind if _can_be_stored(kind) else pa.json_() for name, kind in types.items()}


def _can_be_stored(kind: pa.DataType) -> bool:
    """Parquet has no struct without fields, and its readers limit the depth."""
    try:
        pq.write_table(pa.schema([("column", kind)]).empty_table(), file := BytesIO())
        pq.read_schema(file)
    except _UNFIT:
        return False
    return True


def _fits(name: str, kind: pa.DataType, rows: Rows) -> bool:
    """Says whether the values read back as they are. A struct can add nulls, reorder keys, and make 1 into 1.0."""
    if isinstance(kind, pa.JsonType):
        return True
    values = [row[name] for row in rows if row.get(name) is not None]
    try:
        stored = pa.array(values, kind)
        if pa.types.is_floating(getattr(kind, "value_type", kind)) and _is_scored(name, rows):
            return False  # Such a number is read as it was written, and a float would make 4.10 into 4.1.
        if not pa.types.is_nested(kind):
            return True
        clean = column_cleaner(pa.field(name, kind))
        return json.dumps(list(map(clean, stored.to_pylist())), default=str) == json.dumps(values, default=str)
    except _UNFIT:
        return False


def _is_scored(name: str, rows: Rows) -> bool:
    has_standard = all(any(key.strip().lower() in STANDARD_FIELDS for key in row) for row in rows)
    return name.strip().lower() in ("prompt", *(STANDARD_FIELDS if has_standard else RESPONSE_FIELDS))


def _as_array(values: list[Any], kind: pa.DataType) -> pa.Array:
    if isinstance(kind, pa.JsonType):
        values = [None if value is None else encode_line(value)[:-1].decode() for value in values]
    return pa.array(values, kind)


def _well_formed(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()

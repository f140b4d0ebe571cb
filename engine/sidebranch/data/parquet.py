"""Reads records from Parquet files, and writes scored records to them."""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from io import BytesIO
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from sidebranch.data.arrow import column_cleaner, read_batches, survives_python
from sidebranch.data.json_values import encode_line
from sidebranch.data.record import ArrowCell, Record
from sidebranch.data.shapes import RESPONSE_FIELDS, STANDARD_FIELDS
from sidebranch.text.json_size import MAX_CONTAINERS

Rows = list[dict[str, Any]]

_BATCH_ROWS = 64
_BUFFER_BYTES = 1 << 20  # Without a read buffer, pyarrow loads a whole column of a row group at once.
_CONVERSION_ERRORS = (pa.ArrowException, NotImplementedError, OSError, OverflowError, TypeError, ValueError)


def read_parquet(stream: IO[Any], name: str) -> Iterator[Record]:
    def batches() -> Iterator[pa.RecordBatch]:
        file = pq.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        yield from file.iter_batches(_batch_rows(file.metadata), use_threads=False)

    return read_batches(batches(), name, "Parquet")


def _batch_rows(metadata: pq.FileMetaData) -> int:
    """Returns how many rows of a Parquet file to read at once.

    If the average row holds a huge number of values, rows are read one at a time, so that a row over the size limit is
    rejected before it and its neighbours exhaust memory.
    """
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        if sum(group.column(index).num_values for index in range(group.num_columns)) > MAX_CONTAINERS * group.num_rows:
            return 1
    return _BATCH_ROWS


def write_parquet(stream: Any, batches: Iterable[Rows], given: pa.Schema | None = None) -> None:
    """Writes a Parquet file with one row group per batch.

    `batches` is iterated several times, since a column's type depends on all rows. `given` is the input file's schema,
    and a column from it keeps its type if none of its cells changed. Any other column gets the type that Arrow infers,
    unless that type would alter a value, in which case the column is stored as JSON.
    """
    names, kept = _kept_columns(batches, given or pa.schema([]))
    types = _infer_types((_values(rows) for rows in batches), [name for name in names if name not in kept])
    for rows in map(_values, batches):
        types |= {name: pa.json_() for name, arrow_type in types.items() if not _fits(name, arrow_type, rows)}
    metadata = _metadata_of(given, kept) if given else None
    schema = pa.schema([kept[name] if name in kept else (_well_formed(name), types[name]) for name in names], metadata)
    with pq.ParquetWriter(stream, schema) as writer:
        for rows in batches:
            values = _values(rows)
            columns = [
                _originals(rows, kept[name])
                if name in kept
                else _as_array([row.get(name) for row in values], types[name])
                for name in names
            ]
            writer.write_table(pa.table(columns, schema=schema))


def _kept_columns(batches: Iterable[Rows], given: pa.Schema) -> tuple[list[str], dict[str, pa.Field]]:
    """Returns all output column names, and the Arrow fields of the columns that keep the type they had in the input."""
    names: dict[str, None] = {}
    kept = {field.name: field for field in given if _can_be_stored(field.type)}
    for rows in batches:
        names |= dict.fromkeys(name for row in rows for name in row)
        for name, field in list(kept.items()):
            if not _are_originals(rows, field):
                del kept[name]
            elif not all(name in row and row[name].original is not None for row in rows):
                kept[name] = field.with_nullable(True)
    return list(names), {name: field for name, field in kept.items() if name in names}


def _metadata_of(given: pa.Schema, kept: Collection[str]) -> dict[bytes, Any]:
    """Returns the input schema's metadata, without the entries for columns that are not in `kept`.

    pandas and `datasets` store column types there, and would cast a rewritten column back to its old type.
    """
    metadata = dict(given.metadata or {})
    replaced = [name for name in given.names if name not in kept]
    for library in metadata.keys() & {b"pandas", b"huggingface"} if replaced else ():
        with suppress(AttributeError, LookupError, TypeError, ValueError):  # Malformed metadata is dropped.
            described = json.loads(metadata.pop(library))
            if library == b"pandas":
                described["columns"] = [each for each in described["columns"] if each["field_name"] not in replaced]
                described["index_columns"] = [each for each in described["index_columns"] if each not in replaced]
            else:
                features = described["info"]["features"]
                described["info"]["features"] = {name: features[name] for name in features if name not in replaced}
            metadata[library] = json.dumps(described)
    return metadata


def _are_originals(rows: Rows, field: pa.Field) -> bool:
    """Returns whether every cell of a column is unchanged from the input, and had exactly `field`'s type there.

    Input files may differ in a column's type, and Arrow would silently round a wider type, such as float64 to float32.
    """
    cells = [row[field.name] for row in rows if field.name in row]
    type_name = str(field.type)
    if not all(isinstance(cell, ArrowCell) and cell.type_name == type_name for cell in cells):
        return False
    try:
        _originals(rows, field)
    except _CONVERSION_ERRORS:
        return False
    return True


def _originals(rows: Rows, field: pa.Field) -> pa.Array:
    values = [row[field.name].original if field.name in row else None for row in rows]
    if not survives_python(field.type):
        return pa.concat_arrays([pa.nulls(1, field.type) if value is None else value for value in values])
    return pa.array(values, _storage_type(field.type)).cast(field.type)


def _storage_type(arrow_type: pa.DataType) -> pa.DataType:
    """Replaces Arrow's JSON extension type with its underlying string type, at any depth of a nested type.

    pyarrow cannot build an array with nested JSON from Python values, but it can build one of strings and then cast it.
    """
    if isinstance(arrow_type, pa.JsonType):
        return arrow_type.storage_type
    if pa.types.is_struct(arrow_type):
        return pa.struct([field.with_type(_storage_type(field.type)) for field in arrow_type])
    if pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type):
        item = arrow_type.value_field.with_type(_storage_type(arrow_type.value_type))
        return pa.list_(item) if pa.types.is_list(arrow_type) else pa.large_list(item)
    return arrow_type


def _values(rows: Rows) -> Rows:
    return [{name: cell.value if isinstance(cell, ArrowCell) else cell for name, cell in row.items()} for row in rows]


def _infer_types(batches: Iterable[Rows], names: list[str]) -> dict[str, pa.DataType]:
    types: dict[str, pa.DataType] = {}
    for rows in batches:
        for name in names:
            try:
                found = types.get(name, pa.null()), pa.array([row.get(name) for row in rows]).type
                schemas = [pa.schema([("column", arrow_type)]) for arrow_type in found]
                types[name] = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
            except _CONVERSION_ERRORS:
                types[name] = pa.json_()
    return {name: arrow_type if _can_be_stored(arrow_type) else pa.json_() for name, arrow_type in types.items()}


def _can_be_stored(arrow_type: pa.DataType) -> bool:
    """Returns whether an Arrow type can be written to Parquet and read back. Empty structs and deep nesting cannot."""
    try:
        pq.ParquetWriter(file := BytesIO(), pa.schema([("column", arrow_type)])).close()
        pq.read_schema(file)
    except _CONVERSION_ERRORS:
        return False
    return True


def _fits(name: str, arrow_type: pa.DataType, rows: Rows) -> bool:
    """Returns whether the values of the column `name` would read back unchanged if stored with the given Arrow type.

    For example, storing dicts as structs can add null keys, reorder keys, and turn 1 into 1.0.
    """
    if isinstance(arrow_type, pa.JsonType):
        return True
    values = [row[name] for row in rows if row.get(name) is not None]
    try:
        stored = pa.array(values, arrow_type)
        if pa.types.is_floating(getattr(arrow_type, "value_type", arrow_type)) and _is_scored(name, rows):
            # A numeric prompt or response is scored as text, so it must keep its spelling: 4.10 is not 4.1.
            return False
        if not pa.types.is_nested(arrow_type):
            return True
        clean = column_cleaner(pa.field(name, arrow_type))
        return json.dumps(list(map(clean, stored.to_pylist())), default=str) == json.dumps(values, default=str)
    except _CONVERSION_ERRORS:
        return False


def _is_scored(name: str, rows: Rows) -> bool:
    has_standard = all(any(key.strip().lower() in STANDARD_FIELDS for key in row) for row in rows)
    return name.strip().lower() in ("prompt", *(STANDARD_FIELDS if has_standard else RESPONSE_FIELDS))


def _as_array(values: list[Any], arrow_type: pa.DataType) -> pa.Array:
    if isinstance(arrow_type, pa.JsonType):
        values = [None if value is None else encode_line(value)[:-1].decode() for value in values]
    return pa.array(values, arrow_type)


def _well_formed(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()

"""Converts the rows of Arrow tables to `Record` objects, for Parquet files and Hugging Face `datasets` folders."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from sidebranch.data.json_values import parse_json
from sidebranch.data.record import MAX_RECORD_CHARACTERS, ArrowCell, Record
from sidebranch.errors import InputError, one_line
from sidebranch.text.json_size import MAX_CONTAINERS, MAX_VALUES, TOO_MANY_VALUES
from sidebranch.text.variables import VARIABLE_COLUMNS

Cleaner = Callable[[Any], Any]


def read_batches(batches: Iterable[pa.RecordBatch], name: str, format_name: str) -> Iterator[Record]:
    number = 0
    try:
        for batch in batches:
            if len(set(batch.schema.names)) < len(batch.schema.names):
                raise InputError(f"{name}: has a column more than once")
            cleaners = {field.name: column_cleaner(field) for field in batch.schema}
            type_names = {field.name: str(field.type) for field in batch.schema}
            inexact = [field.name for field in batch.schema if not survives_python(field.type)]
            is_large = _has_too_many_values(batch)
            for row in (batch.slice(index, 1) for index in range(len(batch))):
                place = f"{name}, record {number + 1}"
                if row.nbytes > MAX_RECORD_CHARACTERS:
                    raise InputError(f"{place}: is over the limit of {MAX_RECORD_CHARACTERS:,} bytes")
                if is_large and _has_too_many_values(row):
                    raise InputError(f"{place}: {TOO_MANY_VALUES}")
                values = row.to_pylist()[0]
                # Copy each cell, since pickling a slice of an Arrow array would store its whole batch.
                arrays = {key: pa.concat_arrays([row[key]]) for key in inexact if row[key][0].is_valid}
                yield _as_record(values, values | arrays, cleaners, type_names, place, row.nbytes)
                number += 1
    except InputError:
        raise
    except (pa.ArrowException, OSError, OverflowError, ValueError) as error:
        raise InputError(f"{name}, record {number + 1}: cannot be read as {format_name}: {one_line(error)}") from None


def survives_python(arrow_type: pa.DataType) -> bool:
    """Returns whether values of an Arrow type can be converted to Python objects and back without loss.

    Ordered dictionaries (categoricals), time64 and all extension types but JSON cannot.
    """
    if pa.types.is_dictionary(arrow_type):
        return not arrow_type.ordered
    if isinstance(arrow_type, pa.BaseExtensionType):
        return isinstance(arrow_type, pa.JsonType)
    return not pa.types.is_time64(arrow_type) and all(
        survives_python(arrow_type.field(at).type) for at in range(arrow_type.num_fields)
    )


def _has_too_many_values(rows: pa.RecordBatch) -> bool:
    containers = values = 0
    arrays = list(rows.columns)
    while arrays:
        array = arrays.pop()
        array = array.storage if isinstance(array, pa.ExtensionArray) else array
        # pyarrow cannot flatten a map array, so view it as the list array that it is stored as.
        if pa.types.is_map(array.type):
            array = array.view(pa.list_(array.type.field(0)))
        if pa.types.is_struct(array.type):
            arrays += array.flatten()
        elif hasattr(array.type, "value_field"):
            arrays.append(array.flatten())
        containers += len(array) * pa.types.is_nested(array.type)
        values += len(array)
    return containers > MAX_CONTAINERS or values > MAX_VALUES


def column_cleaner(field: pa.Field) -> Cleaner:
    """Returns a function that undoes Arrow's changes to a column's values, such as nulls added for missing keys."""
    if pa.types.is_floating(field.type):
        return _plain_float32 if field.type == pa.float32() else _plain_float
    return _cleaner(field, drops_nulls=False)


def _as_record(
    row: dict[str, Any],
    originals: dict[str, Any],
    cleaners: dict[str, Cleaner],
    type_names: dict[str, str],
    place: str,
    size: int,
) -> Record:
    fields = {}
    fault = None
    for key, value in row.items():
        try:
            fields[key] = None if value is None else cleaners[key](value)
        except InputError as error:
            fields = row
            fault = f"its column {key!r} is marked as JSON, but {error}"
            break
    stored = {key: ArrowCell(value, originals[key], type_names[key]) for key, value in fields.items()}
    return Record(fields, place, size, fault, stored=stored)


def _cleaner(field: pa.Field, drops_nulls: bool) -> Cleaner:
    """Returns a function that parses the JSON-typed values in an Arrow field, and drops the nulls that Arrow added.

    Arrow gives all structs in a column the same keys, and fills missing ones with null. Those nulls are dropped only
    within messages, tools and template variables, where they would change what a chat template renders.
    """
    arrow_type = field.type
    drops_nulls = drops_nulls or field.name.strip().lower() in VARIABLE_COLUMNS
    if isinstance(arrow_type, pa.JsonType):
        return parse_json  # A null inside JSON text was written by the user, not added by Arrow, so it is kept.
    if pa.types.is_struct(arrow_type):
        return _struct_cleaner(arrow_type, drops_nulls)
    if pa.types.is_map(arrow_type):
        item = _cleaner(arrow_type.item_field, drops_nulls)
        if drops_nulls:
            return lambda pairs: {key: None if value is None else item(value) for key, value in pairs}
    elif (
        hasattr(arrow_type, "value_field") and (item := _cleaner(arrow_type.value_field, drops_nulls)) is not _unchanged
    ):
        return lambda values: [None if value is None else item(value) for value in values]
    return _unchanged


def _struct_cleaner(arrow_type: pa.StructType, drops_nulls: bool) -> Cleaner:
    names = {field.name for field in arrow_type}
    is_message = "role" in names and bool(names & {"content", "tool_calls"})
    drops_nulls = drops_nulls or is_message
    cleaners = {field.name: _cleaner(field, drops_nulls) for field in arrow_type}

    def clean(struct: dict[str, Any]) -> dict[str, Any]:
        return {
            key: None if value is None else cleaners[key](value)
            for key, value in struct.items()
            if value is not None or not drops_nulls or (is_message and key == "content")
        }

    return clean


def _unchanged(value: Any) -> Any:
    return value


def _plain_float(value: float) -> float | None:
    """Converts NaN to None, since pandas uses NaN to mark a missing value."""
    return None if value != value else value


def _plain_float32(value: float) -> float | None:
    """Converts a float32 to a Python float through its shortest decimal form, so 0.1 does not become 0.10000000149."""
    return _plain_float(float(str(np.float32(value))))

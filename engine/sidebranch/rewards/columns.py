"""Reads dataset columns: the extra values that come with each response, such as the correct answer."""

import json
from collections.abc import Collection, Mapping, Sequence, Sized
from functools import partial
from numbers import Number
from typing import Any

import numpy as np

from sidebranch.data.cells import decode_if_nested
from sidebranch.data.json_values import MAX_NESTING, TOO_DEEP
from sidebranch.data.record import find_key
from sidebranch.errors import Fault, InputError, RowError
from sidebranch.rows import each
from sidebranch.text.variables import NO_VARIABLES, VARIABLE_COLUMNS, Variables, is_missing_value, read_variables

Columns = Mapping[str, Sequence[Any]]
# One response's value in a column. A tuple holds several correct answers, or several criteria of a rubric. A dict is a
# criterion, a tree of criteria, or an object whose fields a judge's template reads. None is a missing value.
Cell = str | dict[str, Any] | tuple[str | dict[str, Any], ...] | None


class VariablesError(RowError):
    """A row's `tools` or `chat_template_kwargs` is invalid. Only a reward that applies a chat template fails."""


def is_column(values: object, count: int) -> bool:
    return isinstance(values, Sized) and not isinstance(values, str | bytes | Mapping | set) and len(values) == count


def as_list(values: Any) -> list[Any]:
    """Converts a column to a list. The items of an array or a tensor become Python scalars."""
    return list(values.tolist() if hasattr(values, "tolist") else values)


def check_lengths(columns: Columns, count: int) -> None:
    for name, values in columns.items():
        if not is_column(values, count):
            raise InputError(f"column {name!r} must be a list with one value for each of {count} responses")


def read_columns(
    names: Sequence[str], columns: Columns, count: int, optional: Collection[str] = ()
) -> dict[str, list[Cell | RowError]]:
    """Returns the columns in `names`, with their values converted to text. Other columns may hold anything."""
    cells = {}
    for name in names:
        if (values := _find_column(name, columns, count)) is None and name not in optional:
            raise InputError(
                f"this reward needs the column {name!r}, but got {', '.join(map(repr, columns)) or 'none'}"
            )
        cells[name] = each(partial(as_cell, name=name), [None] * count if values is None else values)
    return cells


def is_blank(cell: Cell) -> bool:
    if isinstance(cell, str):
        return not cell or cell.isspace()
    if isinstance(cell, dict):
        return all(map(is_missing_value, cell.values()))
    return cell is None or all(isinstance(item, str) and is_blank(item) for item in cell)


def missing_value(name: str) -> RowError:
    return RowError(f"has no value in the column {name!r}", Fault.DATA)


def one_text(cell: Cell, name: str) -> str:
    if not isinstance(cell, str):
        given = "an object" if isinstance(cell, dict) else "a list"
        raise RowError(f"its column {name!r} must hold one text or number, not {given}", Fault.DATA)
    return cell


def all_texts(cell: Cell, name: str) -> list[str]:
    """Returns a column value, which may be one text or several, as a list of texts."""
    items = [cell] if isinstance(cell, str | dict) else cell or ()
    return [_as_text(item, name) for item in items]


def listed_items(items: Sequence[Any]) -> Sequence[Any]:
    """Returns a cell's items without the cell's raw text.

    When a CSV cell holds a list, the file reader appends that text as a last item, for the `answer` reward to match.
    """
    has_raw_text = len(items) > 1 and isinstance(items[-1], str) and decode_if_nested(items[-1]) == list(items[:-1])
    return items[:-1] if has_raw_text else items


def for_template(cell: Cell | RowError, is_nested: bool) -> Any:
    """Returns a cell as a judge's template should see it, whatever file it came from.

    If the cell `is_nested`, text such as CSV stores is parsed as an object or a list. Null fields are dropped, since
    Parquet adds one for each absent field, and the template would write it as "None".
    """
    if isinstance(cell, tuple):
        return tuple(map(_without_nulls, listed_items(cell)))
    return _without_nulls(decode_if_nested(cell) if is_nested else cell)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if not is_missing_value(item)}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def read_variable_columns(columns: Columns, count: int) -> tuple[list[Variables], dict[int, str], dict[int, RowError]]:
    """Reads the `tools` and `chat_template_kwargs` columns into each row's chat template variables.

    Returns the variables ([] if no row has any), and then the warnings and the errors, both by row index.
    """
    found = [_find_column(name, columns, count) for name in VARIABLE_COLUMNS]
    if not any(found):
        return [], {}, {}
    by_identity: dict[tuple[int, ...], tuple[Variables, str | RowError | None]] = {}
    # Rows with equal variables get the same dict, so later code can compare by `id()`.
    by_value: dict[str, Variables] = {}
    rows = []
    warnings = {}
    errors = {}
    for index, cells in enumerate(zip(*(values or [None] * count for values in found), strict=True)):
        if (identity := tuple(map(id, cells))) not in by_identity:
            try:
                variables, warning = read_variables(*cells)
                by_identity[identity] = by_value.setdefault(_variables_key(variables), variables), warning
            except InputError as error:
                by_identity[identity] = NO_VARIABLES, VariablesError(str(error), Fault.DATA)
        variables, problem = by_identity[identity]
        rows.append(variables)
        if isinstance(problem, RowError):
            errors[index] = problem
        elif problem:
            warnings[index] = problem
    return rows if any(by_value.values()) else [], warnings, errors


def with_tools_column(columns: dict[str, list[Any]], tools: Sequence[Any], count: int) -> dict[str, list[Any]]:
    """Returns the columns with the default tool schemas, `tools`, filled in for each row that has none."""
    key = find_key("tools", columns) or "tools"
    cells = columns.get(key, [None] * count)
    return columns | {
        key: [tools if is_missing_value(cell) or (isinstance(cell, str) and not cell) else cell for cell in cells]
    }


def _variables_key(variables: Variables) -> str:
    try:
        return json.dumps(variables)
    except (TypeError, ValueError):  # Variables that are not JSON-serialisable are keyed by identity.
        return str(id(variables))


def _find_column(name: str, columns: Columns, count: int) -> list[Any] | None:
    if (spelling := find_key(name, columns)) is None or (values := columns[spelling]) is None:
        return None
    check_lengths({name: values}, count)
    if str(getattr(values, "dtype", "")).removeprefix("torch.") == "float32":
        # Keep float32 values as such: widened to float64, 0.1 would be written as 0.10000000149.
        return list(np.array(as_list(values), np.float32))
    return as_list(values)


def as_cell(value: Any, name: str) -> Cell:
    value = value[()] if isinstance(value, np.ndarray) and not value.ndim else value
    if isinstance(value, list | tuple | np.ndarray):
        return tuple(_as_item(item, name) for item in value if not is_missing_value(item))
    return None if is_missing_value(value) else _as_item(value, name)


def _as_item(value: Any, name: str) -> str | dict[str, Any]:
    item: str | dict[str, Any] = _as_json(value, name) if isinstance(value, Mapping) else _as_text(value, name)
    return item


def _as_json(value: Any, name: str, depth: int = 0) -> Any:
    """Converts an object's values to JSON's types, so that the object reads the same here and on a server.

    pandas reads nested lists from Parquet as arrays. A type that JSON lacks, such as a date, becomes its text.
    """
    if depth > MAX_NESTING:
        raise RowError(f"its column {name!r} {TOO_DEEP}", Fault.DATA)
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, Mapping):
        return {str(key): _as_json(item, name, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item, name, depth + 1) for item in value]
    if isinstance(value, str | int | float):
        return value
    return None if is_missing_value(value) else str(value)


def _as_text(value: Any, name: str) -> str:
    if not isinstance(value, str | Number | np.bool_):
        wanted = "text, a number, or a list of those"
        raise RowError(f"its column {name!r} must hold {wanted}, not {type(value).__name__}", Fault.DATA)
    try:
        return str(value)
    except ValueError as error:  # Python refuses to print an integer of thousands of digits.
        raise RowError(f"its column {name!r} cannot be read: {error}", Fault.DATA) from None

"""The values that come with each response, such as the right answer."""

import json
from collections.abc import Mapping, Sequence, Sized
from numbers import Number
from typing import Any

import numpy as np

from sidebranch.data.record import find_key
from sidebranch.errors import InputError, ResponseError, blaming
from sidebranch.text.variables import VARIABLE_COLUMNS, Variables, is_gap, read_variables

Columns = Mapping[str, Sequence[Any]]
# A tuple holds several right answers or criteria, and only a criterion may be an object. None is a gap.
Cell = str | tuple[str | dict[str, Any], ...] | None


def is_column(values: object, count: int) -> bool:
    return isinstance(values, Sized) and not isinstance(values, str | bytes | Mapping | set) and len(values) == count


def as_list(values: Any) -> list[Any]:
    """Returns an array's or a tensor's values as plain ones."""
    return list(values.tolist() if hasattr(values, "tolist") else values)


def check_lengths(columns: Columns, count: int) -> None:
    for name, values in columns.items():
        if not is_column(values, count):
            raise InputError(f"column {name!r} must be a list with one value for each of {count} responses")


def read_columns(names: Sequence[str], columns: Columns, count: int, allow_gaps: bool = False) -> dict[str, list[Cell]]:
    """Returns the columns that are named, as text. Any others are not looked at, and so may hold anything."""
    cells = {}
    for name in names:
        if (values := _find_column(name, columns, count)) is None:
            raise InputError(
                f"this reward needs the column {name!r}, but got {', '.join(map(repr, columns)) or 'none'}"
            )
        cells[name] = [_as_cell(value, name, index) for index, value in enumerate(values)]
        if not allow_gaps and None in cells[name]:
            raise ResponseError(cells[name].index(None), f"has no value in the column {name!r}")
    return cells


def column_texts(columns: Mapping[str, Sequence[Cell]], name: str) -> list[str]:
    """Returns a column whose cells must each be one text."""
    texts = []
    for index, cell in enumerate(columns[name]):
        if not isinstance(cell, str):
            raise ResponseError(index, f"its column {name!r} must hold one text or number, not a list")
        texts.append(cell)
    return texts


def column_lists(columns: Mapping[str, Sequence[Cell]], name: str) -> list[list[str]]:
    """Returns a column whose cells may each be one text or several."""
    cells = ([cell] if isinstance(cell, str) else cell or () for cell in columns[name])
    return [[_as_text(item, name, index) for item in items] for index, items in enumerate(cells)]


def read_variable_columns(columns: Columns, count: int) -> tuple[list[Variables], list[str]]:
    """Returns each row's template variables, if any row has some, and the warnings. Equal rows share one object."""
    found = [_find_column(name, columns, count) for name in VARIABLE_COLUMNS]
    if not any(found):
        return [], []
    by_identity: dict[tuple[int, ...], Variables] = {}
    by_value: dict[str, Variables] = {}
    rows, notices = [], set()
    for index, cells in enumerate(zip(*(values or [None] * count for values in found), strict=True)):
        if (identity := tuple(map(id, cells))) not in by_identity:
            with blaming(index):
                variables, notice = read_variables(*cells)
            notices.add(notice)
            by_identity[identity] = by_value.setdefault(_variables_key(variables), variables)
        rows.append(by_identity[identity])
    return rows if any(by_value.values()) else [], list(filter(None, notices))


def _variables_key(variables: Variables) -> str:
    try:
        return json.dumps(variables)
    except (TypeError, ValueError):  # Variables that JSON cannot hold equal only themselves.
        return str(id(variables))


def _find_column(name: str, columns: Columns, count: int) -> list[Any] | None:
    if (spelling := find_key(name, columns)) is None or (values := columns[spelling]) is None:
        return None
    check_lengths({name: values}, count)
    if str(getattr(values, "dtype", "")).removeprefix("torch.") == "float32":
        return list(np.array(as_list(values), np.float32))  # Widened, 0.1 would print as 0.10000000149.
    return as_list(values)


def _as_cell(value: Any, name: str, index: int) -> Cell:
    if isinstance(value, list | tuple | np.ndarray):
        items = (item for item in value if not is_gap(item))
        return tuple(_as_object(item) if isinstance(item, Mapping) else _as_text(item, name, index) for item in items)
    return None if is_gap(value) else _as_text(value, name, index)


def _as_object(item: Mapping[str, Any]) -> dict[str, Any]:
    """pandas holds a Parquet file's lists and numbers in NumPy's types, which JSON cannot carry to a server."""
    return {key: value.tolist() if isinstance(value, np.ndarray | np.generic) else value for key, value in item.items()}


def _as_text(value: Any, name: str, index: int) -> str:
    if not isinstance(value, str | Number | np.bool_):
        wanted = "text, a number, or a list of those"
        raise ResponseError(index, f"its column {name!r} must hold {wanted}, not {type(value).__name__}")
    return str(value)

"""Work on a list of rows, any of which may have failed.

A row that fails keeps its place, with a `RowError` as its value, and later stages pass that on. So every stage
returns as many rows as it was given, and no index needs translating.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from sidebranch.errors import Fault, InputError, ResponseError, RowError

_Value = TypeVar("_Value")
_Result = TypeVar("_Result")
Rows = Sequence[_Value | RowError]


def each(function: Callable[..., _Result | RowError], *columns: Iterable[Any]) -> list[_Result | RowError]:
    """Calls `function` with each row's values, unless one is an error. An `InputError` fails that row alone."""
    results: list[_Result | RowError] = []
    for values in zip(*columns, strict=True):
        for value in values:
            if isinstance(value, RowError):
                results.append(value)
                break
        else:
            try:
                results.append(function(*values))
            except InputError as error:
                results.append(as_row_error(error))
    return results


def together(
    function: Callable[[list[_Value]], Iterable[_Result | RowError]], rows: Rows[_Value]
) -> list[_Result | RowError]:
    """Calls `function` once, with the rows that have not failed, and puts its results in their places."""
    results = iter(function(good(rows)))
    return [row if isinstance(row, RowError) else next(results) for row in rows]


def joined(batches: Iterable[Rows[_Value]], count: int, fails_fast: bool) -> list[_Value | RowError]:
    """Joins batches that are made as they are needed, and that have `count` rows in all.

    `fails_fast` is for a caller that will raise the first error. The later batches are then not made, but get it too.
    """
    rows: list[_Value | RowError] = []
    for batch in batches:
        rows += batch
        if not fails_fast:
            continue
        for row in batch:
            if isinstance(row, RowError) and row.fault is not Fault.GATE:
                return rows + [row] * (count - len(rows))
    return rows


def one_by_one(
    function: Callable[..., _Result | RowError], *columns: Sequence[Any], fails_fast: bool
) -> list[_Result | RowError]:
    """Does what `each` does, for work on a row that is costly enough to stop at the first error."""
    batches = (each(function, *zip(values)) for values in zip(*columns, strict=True))
    return joined(batches, len(columns[0]), fails_fast)


def good(rows: Iterable[_Value | RowError]) -> list[_Value]:
    return [row for row in rows if not isinstance(row, RowError)]


def first_error(rows: Iterable[object]) -> RowError | None:
    return next((row for row in rows if isinstance(row, RowError)), None)


def all_good(rows: Rows[_Value]) -> list[_Value]:
    """Returns the rows, or raises the first one's error, which then names the row by its index."""
    for index, row in enumerate(rows):
        if isinstance(row, RowError):
            raise row.naming(index) from row.__cause__
    return good(rows)


def as_row_error(error: InputError, fault: Fault = Fault.RESPONSE) -> RowError:
    """An error is the response's fault unless it says otherwise, since a policy can gain by any other verdict."""
    if isinstance(error, RowError):
        return error.with_traceback(None)
    row_error = RowError(error.cause if isinstance(error, ResponseError) else str(error), fault)
    row_error.__cause__ = error.__cause__
    return row_error


@contextmanager
def reading_data() -> Iterator[None]:
    """Goes around work that reads only a row's prompt or columns, so that its errors are the data's fault."""
    try:
        yield
    except InputError as error:
        raise as_row_error(error, Fault.DATA) from error.__cause__

"""Helpers that map over a list of rows, one for each response, any of which may have failed.

A row that fails keeps its place, with a `RowError` as its value, and later stages pass that on. So every stage returns
as many rows as it was given, and no index needs translating.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from sidebranch.errors import Fault, InputError, ResponseError, RowError

_Value = TypeVar("_Value")
_Result = TypeVar("_Result")
Rows = Sequence[_Value | RowError]


def each(function: Callable[..., _Result | RowError], *columns: Iterable[Any]) -> list[_Result | RowError]:
    """Maps `function` over the rows, passing failed rows through. An `InputError` fails only its own row."""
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
    """Calls `function` once on all the rows that have not failed, and puts each result in its row's place."""
    results = iter(function(good(rows)))
    return [row if isinstance(row, RowError) else next(results) for row in rows]


def joined(batches: Iterable[Rows[_Value]], count: int, fails_fast: bool) -> list[_Value | RowError]:
    """Concatenates lazily computed batches, which have `count` rows in all.

    With `fails_fast`, the caller will raise the first error, so later batches are not computed, and their rows get that
    error too.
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
    """Like `each`, but with `fails_fast` it stops at the first error. For work that is costly per row."""
    batches = (each(function, *zip(values)) for values in zip(*columns, strict=True))
    return joined(batches, len(columns[0]), fails_fast)


def good(rows: Iterable[_Value | RowError]) -> list[_Value]:
    return [row for row in rows if not isinstance(row, RowError)]


def first_error(rows: Iterable[object]) -> RowError | None:
    return next((row for row in rows if isinstance(row, RowError)), None)


def all_good(rows: Rows[_Value]) -> list[_Value]:
    """Returns the rows if none has failed, or else raises the first error with its row's index."""
    for index, row in enumerate(rows):
        if isinstance(row, RowError):
            raise row.naming(index) from row.__cause__
    return good(rows)


def as_row_error(error: InputError, fault: Fault = Fault.RESPONSE) -> RowError:
    """Converts an error to a `RowError`. By default the response is at fault, so a policy cannot gain from it."""
    if isinstance(error, RowError):
        return error.with_traceback(None)
    row_error = RowError(error.cause if isinstance(error, ResponseError) else str(error), fault)
    row_error.__cause__ = error.__cause__
    return row_error


@contextmanager
def reading_data() -> Iterator[None]:
    """Attributes errors in the block to the data. Wrap code that reads only a row's prompt or columns in it."""
    try:
        yield
    except InputError as error:
        raise as_row_error(error, Fault.DATA) from error.__cause__

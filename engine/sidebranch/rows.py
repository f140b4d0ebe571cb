"""Helpers for processing a batch in which some responses may have failed. A row is one response's entry in a list.

A row that fails stays in the list with a `RowError` as its value, as in `[0.3, RowError(...), 0.7]`, and later stages
pass the error on. So every stage returns as many rows as it was given, and indices stay valid.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from sidebranch.errors import Fault, InputError, ResponseError, RowError

_Value = TypeVar("_Value")
_Result = TypeVar("_Result")
Rows = Sequence[_Value | RowError]


def each(function: Callable[..., _Result | RowError], *columns: Iterable[Any]) -> list[_Result | RowError]:
    """Like `map(function, *columns)`, but an item that is already a `RowError` is passed through without a call.

    If `function` raises an `InputError`, the error becomes that item's result, and the other items are still processed.
    """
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
    """Calls `function` once, on all the items of `rows` that are not errors. The errors keep their positions."""
    results = iter(function(good(rows)))
    return [row if isinstance(row, RowError) else next(results) for row in rows]


def joined(batches: Iterable[Rows[_Value]], count: int, fails_fast: bool) -> list[_Value | RowError]:
    """Concatenates lazily computed batches of results, which have `count` items in all.

    `fails_fast` means that the caller will raise the first `RowError`. The batches after that error are then never
    computed, and their positions are filled with the same error.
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
    """Maps an expensive `function` over the items of `columns`. With `fails_fast`, it stops at the first error."""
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
    """Converts an exception to a `RowError`, which can be stored in place of one response's result.

    By default the response is blamed. It then gets a low reward in RL, so the policy cannot gain by causing errors.
    """
    if isinstance(error, RowError):
        return error.with_traceback(None)
    row_error = RowError(error.cause if isinstance(error, ResponseError) else str(error), fault)
    row_error.__cause__ = error.__cause__
    return row_error


@contextmanager
def reading_data() -> Iterator[None]:
    """Blames any `InputError` in the block on the dataset. Use it around code that does not read the response."""
    try:
        yield
    except InputError as error:
        raise as_row_error(error, Fault.DATA) from error.__cause__

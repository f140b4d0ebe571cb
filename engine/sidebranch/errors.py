"""The errors that a user can mend, and the engine's `Retry`, which is here so that a client imports no torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum, auto


class InputError(ValueError):
    """A prompt, response, record or argument cannot be used."""


class ModelError(ValueError):
    """A model cannot be found, cannot be read, or cannot give a right score."""


class UnsupportedError(ModelError):
    """One path cannot run a model, though a slower one may. The message is the reason, without the model's name."""


class Fault(StrEnum):
    """Where the cause of a row's error lies. It decides what a trainer gets for the row."""

    DATA = auto()  # The prompt or a column is at fault, which the policy cannot influence.
    RESPONSE = auto()  # The policy wrote it, so it must gain nothing by it.
    SETUP = auto()  # The program is at fault, so even a trainer's call raises.
    GATE = auto()  # Nothing is wrong: a sum's `only_if` spares the row.


class RowError(InputError):
    """Why one row has no score. It stands in the row's place among the results, so it needs no index."""

    def __init__(self, cause: str, fault: Fault = Fault.RESPONSE) -> None:
        super().__init__(cause, fault)
        self.cause, self.fault = cause, fault

    def __str__(self) -> str:
        return self.cause

    def noting(self, note: str) -> "RowError":
        error = type(self)(f"{self.cause} ({note})", self.fault)
        error.__cause__ = self.__cause__
        return error

    def naming(self, index: int) -> "ResponseError":
        """Returns the error that a call raises for this row."""
        return (ResponseModelError if isinstance(self, ModelError) else ResponseError)(index, self.cause)


class NotFiniteError(RowError, ModelError):
    """A model gave NaN or infinity for one row."""


class ResponseError(InputError):
    """An `InputError` about one response of a call, so that a front end can name the record instead."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(index, cause)
        self.index, self.cause = index, cause

    def __str__(self) -> str:
        return f"response {self.index}: {self.cause}"


class ResponseModelError(ResponseError, ModelError):
    """A model could not give one response of a call a right score."""


@contextmanager
def located(place: object) -> Iterator[None]:
    """Puts a file or a record in front of an `InputError`'s message."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


@contextmanager
def blaming(index: int) -> Iterator[None]:
    """Makes an `InputError` that of one response."""
    try:
        yield
    except ResponseError:
        raise
    except InputError as error:
        raise ResponseError(index, str(error)) from error


def missing_extra(package: str | None, extra: str) -> InputError:
    return InputError(f"this needs {package}; install sidebranch with its extra, as in pip install '.[{extra}]'")


def one_line(error: BaseException) -> str:
    """Returns an error's message with its line breaks folded."""
    return " ".join(str(error).split()) or type(error).__name__


def check_choice(argument: str, value: object, choices: list[str]) -> None:
    if value not in choices:
        raise InputError(f"{argument} must be one of {', '.join(choices)}, not {value!r}")


class Retry(Exception):
    """A step failed, and its runner has changed so that the next may not. It never leaves the engine."""

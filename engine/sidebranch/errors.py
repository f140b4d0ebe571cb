"""The errors that a user can fix, and the engine's `Retry`, defined here so that a client need not import torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum, auto


class InputError(ValueError):
    """A prompt, response, record or argument cannot be used."""


class ModelError(ValueError):
    """A model cannot be found, cannot be read, or cannot give a correct score."""


class UnsupportedError(ModelError):
    """One implementation cannot run a model, though a slower fallback may.

    The message gives the reason, without the model's name.
    """


class Fault(StrEnum):
    """Who is to blame when a response cannot be scored, which decides the value that a trainer gets for it."""

    DATA = auto()  # The prompt or a column is at fault, which the policy cannot influence.
    RESPONSE = auto()  # The policy's response is at fault, so the policy must not gain from the error.
    SETUP = auto()  # The caller's code or configuration is at fault, so even a trainer's call raises.
    GATE = auto()  # Not a failure: a sum's `only_if` gate skipped the row.


class RowError(InputError):
    """The reason that one row, a response with its prompt and columns, has no score.

    The error takes the row's place in a list of results, so it carries no index.
    """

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
        """Returns the exception to raise for this row, with the row's index in its message."""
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
    """A model could not score one response of a call correctly."""


@contextmanager
def located(place: object) -> Iterator[None]:
    """Prefixes the message of any `InputError` raised in the block with `place`, such as a file or a record."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


@contextmanager
def blaming(index: int) -> Iterator[None]:
    """Turns any `InputError` raised in the block into a `ResponseError` for the response at `index`."""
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
    """Tells the engine to run a failed step again, since the runner has adjusted itself. Callers never see it."""

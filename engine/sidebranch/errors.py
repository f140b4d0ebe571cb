"""The package's exception types. They live in this small module so that an HTTP client need not import torch."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum, auto
from numbers import Integral


class InputError(ValueError):
    """A prompt, response, record or argument cannot be used."""


class ModelError(ValueError):
    """A model cannot be found, cannot be read, or cannot give a correct score."""


class UnsupportedError(ModelError):
    """Raised when a fast code path does not support a model, so that the loader can fall back to a slower one.

    The message gives the reason, without the model's name.
    """


class Fault(StrEnum):
    """The cause of a failure to score one response. It decides what reward an RL trainer gets for that response."""

    DATA = auto()  # The prompt or a dataset column is bad, which the policy being trained cannot influence.
    RESPONSE = auto()  # The response is bad. It must get a low reward, or the policy could gain by failing.
    SETUP = auto()  # The caller's code or configuration is wrong, so the error is raised even during training.
    GATE = auto()  # Not a failure: the response was skipped because it did not meet an `only_if` condition.


class RowError(InputError):
    """The reason that one response in a batch could not be scored.

    The error is stored in the list of results, where the response's score would be, so it needs no index of its own.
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
        """Converts this stored error into an exception whose message starts with "response {index}:"."""
        return (ResponseModelError if isinstance(self, ModelError) else ResponseError)(index, self.cause)


class NotFiniteError(RowError, ModelError):
    """A model's output for one response was NaN or infinite."""


class ResponseError(InputError):
    """An error about the response at `index` in a batch. The CLI uses the index to name the line of the input file."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(index, cause)
        self.index, self.cause = index, cause

    def __str__(self) -> str:
        return f"response {self.index}: {self.cause}"


class ResponseModelError(ResponseError, ModelError):
    """An error about one response in a batch, caused by the model rather than the input, such as a NaN output."""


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


def check_whole_number(argument: str, value: object, least: int, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        limits = f"from {least}" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{argument} must be a whole number {limits}, not {value!r:.80}")
    return int(value)


class Retry(Exception):
    """Tells the engine to repeat a failed forward pass, because the model runner has removed the cause of failure.

    The engine always catches this exception, so users never see it.
    """

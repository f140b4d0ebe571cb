"""What changes while requests run: each one's result so far, and its job's counts."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from sidebranch.planning.request import Generation, Request

_Request = TypeVar("_Request", Request, Generation)


@dataclass(slots=True, eq=False)
class JobState:
    """A job is all the requests of one caller. Jobs share the steps fairly, and each is counted and aborted as one."""

    totals: "JobState | None" = None  # The engine's own counts rise with these.
    input_tokens: int = 0
    computed_tokens: int = 0
    generated_tokens: int = 0
    submitted: int = 0  # requests
    finished: float = 0  # requests; a generation counts token by token
    error: BaseException | None = None  # This is why the job was aborted.

    def count(self, input_tokens: int = 0, computed_tokens: int = 0, generated_tokens: int = 0) -> None:
        self.input_tokens += input_tokens
        self.computed_tokens += computed_tokens
        self.generated_tokens += generated_tokens
        if self.totals:
            self.totals.count(input_tokens, computed_tokens, generated_tokens)


@dataclass(slots=True, eq=False)
class RequestState(Generic[_Request]):
    request: _Request
    job: JobState = field(default_factory=JobState)
    future: Future[Any] = field(default_factory=Future)  # The engine puts the result here once it is whole.
    result: Any = None
    unread: int = 0  # positions whose values have not come back yet
    is_scheduled: bool = False  # All its tokens are in a step, or in the cache.
    is_finite: bool = True  # Whether its result is free of NaN and infinity. If not, the engine runs it again apart.

    def fill(self, first: int, values: np.ndarray) -> None:
        """Stores the values of its positions from number `first` on. A request may be read over several steps."""
        if self.result is None:
            self.result = np.empty((self.unread, *values.shape[1:]), values.dtype)
        self.result[first : first + len(values)] = values
        self.unread -= len(values)

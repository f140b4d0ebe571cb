"""Paces the jobs of one reward as they prepare text, since a crowd of busy threads takes the GIL from the engine."""

import threading
import time

# The next job starts beside a lone one after this long, so that one large request does not hold up the small ones.
_FIRST_WAIT_SECONDS = 0.1
# Each further job at work multiplies that wait. With a fixed wait, jobs that take longer would pile up without limit.
_WAIT_GROWTH = 5


class Pacer:
    """Lets each job start once the one before it has left, or has had a time that grows with the jobs still at work."""

    def __init__(self) -> None:
        self._line = threading.Lock()  # Only the first job in line is woken by a change.
        self._changed = threading.Condition()
        self._working: set[object] = set()
        self._latest: object = None
        self._latest_start = 0.0

    def enter(self, job: object) -> None:
        with self._line, self._changed:
            while self._latest is not None and (seconds := self._seconds_left()) > 0:
                self._changed.wait(seconds)
            self._working.add(job)
            self._latest = job
            self._latest_start = time.monotonic()

    def leave(self, job: object) -> None:
        """Notes that a job is not preparing text. It need not have entered."""
        with self._changed:
            self._working.discard(job)
            if job is self._latest:
                self._latest = None
            self._changed.notify()

    def _seconds_left(self) -> float:
        wait: float = _FIRST_WAIT_SECONDS * _WAIT_GROWTH ** (len(self._working) - 1)
        return self._latest_start + wait - time.monotonic()

"""One caller's use of the engine: it submits requests, waits for their results, and overlaps text work with steps."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from types import TracebackType
from typing import Any, Self, TypeVar

from sidebranch.errors import RowError
from sidebranch.planning.request import Generation, Request
from sidebranch.planning.state import JobState
from sidebranch.rows import Rows, each, first_error, good
from sidebranch.runtime.engine import Engine
from sidebranch.runtime.readouts import Answer
from sidebranch.runtime.stats import Progress, Stats

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# Each row has a group of requests, or else an error. A request that fails has an error as its result.
Groups = Rows[Sequence[Request | Generation]]
Screen = Callable[[Rows[Any]], object]  # It sees the rows' errors before any step is run, and may end the call.
_Submitted = list[Future[Any]] | RowError
_Answers = Sequence[Future[Any] | Answer] | RowError

# Text work runs this many items ahead of the model. It bounds the threads and tokens held, and is far enough ahead
# that a bad response is found long before its chunk's step would come.
_MOST_ITEMS_IN_FLIGHT = 64
_ITEMS_PREPARED_AT_ONCE = 4  # A tokenizer lets go of the interpreter, so other items can be rendered meanwhile.
# An interrupt of the stepping thread can come between a future's result and its callbacks, so waiting threads look
# at their futures this often.
_PAUSE_SECONDS = 1.0


@dataclass(frozen=True)
class _Place:
    """An item's place in the order in which the items of a `map` submit."""

    wait_for_earlier: Callable[[], None]
    let_later_submit: Callable[[], None]


class Job:
    """The thread that makes a job steps the engine while it waits. Any other thread that uses the job only waits.

    So the model runs on the caller's thread. On a CPU, another thread would bring a second team of OpenMP threads,
    which slows every step.
    """

    def __init__(self, engine: Engine, progress: Progress | None = None, is_counted: bool = True) -> None:
        self._engine, self._state, self._progress = engine, engine.new_job() if is_counted else JobState(), progress
        self._thread, self._wakeup, self._local = threading.get_ident(), threading.Event(), threading.local()
        self._share_submitted, self._share_reported = 1.0, 0.0
        self._interrupts: list[Callable[[], None]] = []

    def __enter__(self) -> Self:
        self._engine.callers.add(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._engine.callers.discard(self)
        if error is not None:
            self.cancel()
        else:
            self.report_end()

    @property
    def stats(self) -> Stats:
        """This job's counts. A shared token is computed by the first job that needs it."""
        return Stats.of(self._state)

    @property
    def is_callers_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def count(self, stats: Stats) -> None:
        """Counts tokens that were not submitted here, such as those of a cached result or those that a server read."""
        self._state.count(**vars(stats))

    def report_progress(self, share: float) -> None:
        """Passes on shares that rise. They reach 1 only when the job ends."""
        if self._progress and self._share_reported < share < 1 - 1e-6:
            self._share_reported = share
            self._progress(share)

    def report_end(self) -> None:
        if self._progress and self._share_reported < 1:
            self._share_reported = 1.0
            self._progress(1.0)

    def cancel(self, error: BaseException | None = None) -> None:
        """Stops the job's work, from any thread. The threads that wait raise `error`, or else `CancelledError`."""
        self._engine.abort(self._state, error or CancelledError())
        for interrupt in list(self._interrupts):
            interrupt()

    @contextmanager
    def interrupting(self, interrupt: Callable[[], None]) -> Iterator[None]:
        """Goes around a wait outside the engine, which `interrupt` ends if the job is cancelled."""
        self._interrupts.append(interrupt)
        try:
            self.check_cancelled()
            yield
        finally:
            self._interrupts.remove(interrupt)

    def check_cancelled(self) -> None:
        """Raises `CancelledError` if the job has been stopped. It is for long work that the engine does not do."""
        if self._state.error:
            raise CancelledError

    def run(self, groups: Groups, screen: Screen | None = None) -> list[list[Any] | RowError]:
        """Submits requests, and returns each row's results, or the first of its errors."""
        submitted, answers = self._submit_unknown(groups, screen)
        return self._results(submitted, answers)

    def run_then(
        self,
        groups: Rows[Sequence[Generation]],
        follow_up: Callable[[int, list[Any]], Sequence[Request]],
        screen: Screen | None = None,
    ) -> tuple[list[list[Any] | RowError], list[list[Any] | RowError]]:
        """Runs each group, and then the requests that `follow_up` makes of its index and results. Returns both results.

        Those are submitted as soon as their group ends, while its KV is still cached and the other groups still run.
        """
        submitted, first = self._submit_unknown(groups, screen)
        second = dict[int, _Answers]()
        for indices in self._as_completed([[] if isinstance(group, RowError) else group for group in submitted]):
            later = each(follow_up, indices, each(_results_of, (first[index] for index in indices)))
            futures, answers = self._submit_unknown(later)
            submitted += futures
            second |= zip(indices, answers, strict=True)
        return each(_results_of, first), self._results(submitted, [second[index] for index in range(len(groups))])

    def submit(self, groups: Groups, screen: Screen | None = None) -> list[_Submitted]:
        """Submits requests as one tree."""
        if screen:
            screen(groups)
        if place := vars(self._local).get("place"):
            place.wait_for_earlier()
        futures = iter(self._engine.submit([request for group in good(groups) for request in group], self._state))
        submitted = [group if isinstance(group, RowError) else [next(futures) for _ in group] for group in groups]
        if screen:  # The engine has already finished the futures of the requests that it refuses.
            screen(each(lambda group: _results_of([future for future in group if future.done()]), submitted))
        return submitted

    def _submit_unknown(
        self, groups: Groups, screen: Screen | None = None
    ) -> tuple[list[_Submitted], Sequence[_Answers]]:
        """Submits what the engine does not remember. Returns the futures to wait for, and what then has the results."""
        requests = [request for group in good(groups) for request in group]
        if not any(request.grows_from for request in requests):
            submitted = self.submit(groups, screen)
            return submitted, submitted.copy()
        # Off the tree, a value may depend on how long its sequence has grown.
        models = [model for model, runner in enumerate(self._engine.runners) if runner.shares_prefixes]
        found = self._engine.readouts.look_up(requests, models)
        spared = (request for request, answer in zip(requests, found, strict=True) if not answer.request)
        self._state.count(input_tokens=sum(len(request.tokens) for request in spared))
        in_order = iter(found)
        answers = each(lambda group: list(islice(in_order, len(group))), groups)
        submitted = self.submit(each(lambda group: [each.request for each in group if each.request], answers), screen)
        futures = (future for group in good(submitted) for future in group)
        for answer in found:
            answer.future = next(futures) if answer.request else None
        return submitted, answers

    def _results(self, submitted: Sequence[_Submitted], answers: Sequence[_Answers]) -> list[list[Any] | RowError]:
        self._wait([future for group in good(submitted) for future in group])
        return each(_results_of, answers)

    def _as_completed(self, groups: Sequence[Sequence[Future[Any]]]) -> Iterator[list[int]]:
        """Yields the indices of the groups that have all their results, as soon as there are any."""
        pending, changed = dict(enumerate(groups)), threading.Event()
        if not all(groups):
            changed.set()
        for group in groups:
            for future in group:
                future.add_done_callback(partial(self._notify, changed))
        while pending:
            self._pause(changed)
            changed.clear()
            if complete := [index for index, group in pending.items() if all(map(Future.done, group))]:
                pending = {index: pending[index] for index in sorted(pending.keys() - complete)}
                yield complete

    def map(self, function: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
        """Calls `function`, which uses this job, on each item, while the engine runs what earlier items submitted.

        Each item has a thread. The first runs alone until it waits for a result, so that the model starts soon. After
        that a few prepare their text at once, and they submit in order. The first error cancels them all.
        """
        if len(items) < 2:
            return [function(item) for item in items]
        # In a map within a map, the inner items take the outer item's place in the order.
        outer, futures = vars(self._local).pop("place", None), [Future[_Result]() for _ in items]
        has_submitted = [threading.Event() for _ in items]
        threads, room = list[threading.Thread](), threading.Semaphore(_MOST_ITEMS_IN_FLIGHT)
        unstarted = iter(range(len(items)))

        def start(count: int) -> None:
            for index in islice(unstarted, count):
                try:
                    self.check_cancelled()
                    (thread := threading.Thread(target=run, args=(index,), name="sidebranch-text", daemon=True)).start()
                    threads.append(thread)
                except (CancelledError, RuntimeError) as error:  # The system may have no thread left to give.
                    self.cancel()
                    for failed in (index, *unstarted):
                        futures[failed].set_exception(error)

        def run(index: int) -> None:
            def wait_for_earlier() -> None:
                if index:
                    has_submitted[index - 1].wait()
                elif outer:
                    outer.wait_for_earlier()

            @cache
            def let_later_submit() -> None:
                wait_for_earlier()
                start(1 if index else _ITEMS_PREPARED_AT_ONCE)
                if outer is None:
                    self._share_submitted = (index + 1) / len(items)
                elif index + 1 == len(items):
                    outer.let_later_submit()
                has_submitted[index].set()

            self._local.place = _Place(wait_for_earlier, let_later_submit)
            try:
                with room:
                    futures[index].set_result(function(items[index]))
            except BaseException as error:
                futures[index].set_exception(error)
                self.cancel()
            let_later_submit()

        try:
            if outer is None:
                self._share_submitted = 0.0
            start(1)
            self._wait(futures)
        except BaseException:
            self.cancel()  # Otherwise the threads, which are joined next, would wait for steps that never come.
            raise
        finally:
            for thread in threads:
                thread.join()
        for error in (future.exception() for future in futures):
            if error and not isinstance(error, CancelledError):
                raise error
        return [future.result() for future in futures]

    def let_later_items_start(self) -> None:
        """Tells `map` that this thread's item is about to wait, so that the items after it may run meanwhile."""
        if place := vars(self._local).pop("place", None):
            place.let_later_submit()

    def _wait(self, futures: Sequence[Future[Any]]) -> None:
        for future in reversed(futures):  # The last mostly ends last, so this thread is seldom woken in vain.
            if not future.done():
                future.add_done_callback(partial(self._notify, changed := threading.Event()))
                while not future.done():
                    self._pause(changed)

    def _notify(self, changed: threading.Event, _: Future[Any]) -> None:
        changed.set()
        self._wakeup.set()

    def _pause(self, changed: threading.Event) -> None:
        """Waits for the event, or for a while. The thread that made the job steps the engine meanwhile."""
        self.let_later_items_start()
        if not self.is_callers_thread:
            changed.wait(_PAUSE_SECONDS)
            return
        end = time.monotonic() + _PAUSE_SECONDS
        self._engine.step_until(lambda: changed.is_set() or time.monotonic() > end, self._wakeup, self.report_steps)

    def report_steps(self) -> None:
        """Reports the progress of the job's requests. The thread that steps calls this between steps."""
        self.report_progress(self._share_submitted * self._state.finished / max(self._state.submitted, 1))


def _results_of(futures: Sequence[Future[Any] | Answer]) -> list[Any] | RowError:
    results = [future.result() for future in futures]
    return first_error(results) or results

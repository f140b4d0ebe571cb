"""One caller's use of the engine: it submits requests and waits for results, and tokenises while the model runs."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from functools import partial
from itertools import islice
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

from sidebranch.errors import RowError
from sidebranch.planning.request import Generation, JobState, Request
from sidebranch.rows import Rows, each, first_error, good
from sidebranch.runtime.engine import Engine
from sidebranch.runtime.pacing import Pacer
from sidebranch.runtime.readouts import Answer
from sidebranch.runtime.stats import Progress, Stats

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# Each row of the caller's input has a group of requests, or else an error. A failed request's result is an error.
Groups = Rows[Sequence[Request | Generation]]
# A callback that is given the input rows, with their errors, before any step runs. It may raise to end the call.
Screen = Callable[[Rows[Any]], object]
_Submitted = list[Future[Any]] | RowError
_Answers = Sequence[Future[Any] | Answer] | RowError

# Rendering and tokenising run at most this many `Job.map` items ahead of the model. The limit bounds the threads and
# tokens held, yet an invalid response is still found long before the model would reach it.
_MOST_ITEMS_IN_FLIGHT = 64
_ITEMS_PREPARED_AT_ONCE = 4  # A tokenizer releases the GIL, so other items can be rendered meanwhile.
# An interrupt in the stepping thread can come between a future's result and its callbacks, so waiting threads also
# poll their futures at this interval.
_PAUSE_SECONDS = 1.0


class _Turn:
    """An item's turn to submit requests. The items of a `Job.map` take their turns in order."""

    def __init__(self, previous: "_Turn | None", on_end: Callable[[], None]) -> None:
        self.previous = previous
        self._on_end = on_end
        self._has_ended = threading.Event()

    def wait(self) -> None:
        """Blocks until the previous item's turn has ended."""
        if self.previous:
            self.previous._has_ended.wait()

    def end(self) -> None:
        """Passes the turn to the next item. Only the first call has an effect."""
        if not self._has_ended.is_set():
            self.wait()
            self._on_end()
            self._has_ended.set()


class _ThreadState(threading.local):
    turn: _Turn | None = None  # Set in the thread of a `Job.map` item, until the item first waits for a result.


class Job:
    """All the requests of one call. The thread that creates the job steps the engine; other threads only wait.

    The model therefore runs on the caller's thread. On a CPU, another thread would start a second OpenMP thread pool,
    which slows every step.
    """

    def __init__(
        self, engine: Engine, progress: Progress | None = None, is_counted: bool = True, totals: JobState | None = None
    ) -> None:
        self._engine = engine
        self._state = engine.new_job(totals) if is_counted else JobState()
        self._progress = progress
        self._thread = threading.get_ident()
        self._wakeup = threading.Event()
        self._pacer: Pacer | None = None  # It is set until the job's first text has been tokenised.
        self._outside_waits = 0
        self._pacing = threading.Lock()
        self._local = _ThreadState()
        self._share_submitted = 1.0  # the fraction of `map`'s items that have submitted their requests
        self._share_reported = 0.0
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
        """The job's token counts. A shared token counts as computed for the first job that needs it."""
        return Stats.of(self._state)

    @property
    def is_callers_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def count(self, stats: Stats) -> None:
        """Counts tokens that were not submitted here, such as those of a cached result or those that a server read."""
        self._state.count(**vars(stats))

    def report_progress(self, share: float) -> None:
        """Calls the progress callback if `share` has risen. Only `report_end` reports 1."""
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
        """Wraps a blocking wait on something other than the engine. Cancelling the job calls `interrupt` to end it."""
        self._interrupts.append(interrupt)
        try:
            self.check_cancelled()
            with self.waiting_outside():
                yield
        finally:
            self._interrupts.remove(interrupt)

    @contextmanager
    def paced(self, pacer: Pacer) -> Iterator[None]:
        """Waits until the job may prepare its text. It makes way for the next job when it first submits requests."""
        self._pacer = pacer
        try:
            pacer.enter(self)
            yield
        finally:
            self._stop_pacing()

    @contextmanager
    def waiting_outside(self) -> Iterator[None]:
        """Wraps a wait for a function, a process or a server, during which other jobs may prepare their text."""
        with self._pacing:
            self._outside_waits += 1
            if self._pacer:
                self._pacer.leave(self)
        try:
            yield
        finally:
            with self._pacing:
                self._outside_waits -= 1
                if self._pacer and not self._outside_waits and not self._state.error:
                    self._pacer.enter(self)

    def _stop_pacing(self) -> None:
        with self._pacing:
            if self._pacer:
                self._pacer.leave(self)
            self._pacer = None

    def check_cancelled(self) -> None:
        """Raises `CancelledError` if the job has been stopped. Long work outside the engine should poll this."""
        if self._state.error:
            raise CancelledError

    def run(self, groups: Groups, screen: Screen | None = None) -> list[list[Any] | RowError]:
        """Runs a group of requests for each input row. Returns each group's results, or the first of its errors."""
        submitted, answers = self._submit_uncached(groups, screen)
        return self._results(submitted, answers)

    def run_once(self, groups: Sequence[Sequence[Request]], screen: Screen | None = None) -> list[list[Any] | RowError]:
        """Like `run`, but waits for the cacheable values that another job is computing, and does not repeat them.

        If the other job fails, this one computes those values itself. A group's first request decides whether it waits.
        """
        results: dict[int, list[Any] | RowError] = {}
        while waiting := [index for index in range(len(groups)) if index not in results]:
            with self._engine.readouts.claim([groups[index][0] for index in waiting], self._cached_models) as awaited:
                ready = {index for index, future in zip(waiting, awaited, strict=True) if future is None}
                found = self.run([group if index in ready else [] for index, group in enumerate(groups)], screen)
            results |= {index: found[index] for index in ready}
            for end in filter(None, dict.fromkeys(awaited)):
                self._wait_for_other_job(end)
        return [results[index] for index in range(len(groups))]

    def run_then(
        self,
        groups: Rows[Sequence[Generation]],
        follow_up: Callable[[int, list[Any]], Sequence[Request]],
        screen: Screen | None = None,
    ) -> tuple[list[list[Any] | RowError], list[list[Any] | RowError]]:
        """Runs each group of generations, and then the requests that `follow_up(index, results)` returns for it.

        Returns the generations' results and the follow-ups' results. A follow-up is submitted as soon as its group
        ends, while its KV is still cached and other groups still run.
        """
        submitted, first = self._submit_uncached(groups, screen)
        second = dict[int, _Answers]()
        for indices in self._as_completed([[] if isinstance(group, RowError) else group for group in submitted]):
            later = each(follow_up, indices, each(_results_of, (first[index] for index in indices)))
            futures, answers = self._submit_uncached(later)
            submitted += futures
            second |= zip(indices, answers, strict=True)
        return each(_results_of, first), self._results(submitted, [second[index] for index in range(len(groups))])

    def submit(self, groups: Groups, screen: Screen | None = None) -> list[_Submitted]:
        """Submits all the groups' requests together, so that they share prefixes. Returns each group's futures."""
        if screen:
            screen(groups)
        if self._local.turn:
            self._local.turn.wait()
        futures = iter(self._engine.submit([request for group in good(groups) for request in group], self._state))
        self._stop_pacing()
        submitted = [group if isinstance(group, RowError) else [next(futures) for _ in group] for group in groups]
        if screen:  # The engine has already finished the futures of the requests that it refuses.
            screen(each(lambda group: _results_of([future for future in group if future.done()]), submitted))
        return submitted

    @property
    def _cached_models(self) -> list[int]:
        """The models whose results are cached. In one that cannot share prefixes, they may depend on later tokens."""
        return [model for model, runner in enumerate(self._engine.runners) if runner.shares_prefixes]

    def _submit_uncached(
        self, groups: Groups, screen: Screen | None = None
    ) -> tuple[list[_Submitted], Sequence[_Answers]]:
        """Submits the requests whose results are not cached from earlier calls.

        Returns the futures to wait for, and for each request an object whose `result()` combines cached and new values.
        """
        requests = [request for group in good(groups) for request in group]
        if not any(request.grows_from for request in requests):
            submitted = self.submit(groups, screen)
            return submitted, submitted.copy()
        found = self._engine.readouts.look_up(requests, self._cached_models)
        spared = (request for request, answer in zip(requests, found, strict=True) if not answer.request)
        self._state.count(input_tokens=sum(request.input_tokens for request in spared))
        in_order = iter(found)
        answers = each(lambda group: list(islice(in_order, len(group))), groups)
        submitted = self.submit(each(lambda group: [item.request for item in group if item.request], answers), screen)
        futures = (future for group in good(submitted) for future in group)
        for answer in found:
            answer.future = next(futures) if answer.request else None
        return submitted, answers

    def _results(self, submitted: list[_Submitted], answers: Sequence[_Answers]) -> list[list[Any] | RowError]:
        """Waits for the answers. Empties `submitted`, so that each future's values are freed once they are copied."""
        self._wait([future for group in good(submitted) for future in group])
        submitted.clear()
        return each(_results_of, answers)

    def _as_completed(self, groups: Sequence[Sequence[Future[Any]]]) -> Iterator[list[int]]:
        """Yields the indices of the groups that have all their results, as soon as there are any."""
        pending = dict(enumerate(groups))
        changed = threading.Event()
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

        The items submit their requests in order. The first error cancels them all.
        """
        if len(items) < 2:
            return [function(item) for item in items]
        outer_turn = self._take_turn()
        if outer_turn is None:
            self._share_submitted = 0.0
        pipeline = _Pipeline(self, [partial(function, item) for item in items], outer_turn)
        try:
            pipeline.start(1)
            self._wait(pipeline.futures)
        except BaseException:
            self.cancel()  # Otherwise the threads, which are joined next, would wait for steps that never come.
            raise
        finally:
            pipeline.join()
        return pipeline.results()

    def let_later_items_start(self) -> None:
        """Tells `map` that this thread's item is about to wait, so that the items after it may run meanwhile."""
        if turn := self._take_turn():
            turn.end()

    def _take_turn(self) -> _Turn | None:
        turn = self._local.turn
        self._local.turn = None
        return turn

    def _wait(self, futures: Sequence[Future[Any]]) -> None:
        for future in reversed(futures):  # The last future usually finishes last, which avoids needless wake-ups.
            if not future.done():
                future.add_done_callback(partial(self._notify, changed := threading.Event()))
                while not future.done():
                    self._pause(changed)

    def _wait_for_other_job(self, end: Future[None]) -> None:
        """Waits until `end` is done, or raises as soon as this job is cancelled, which does not fail that future."""
        changed = threading.Event()
        end.add_done_callback(partial(self._notify, changed))
        with self.interrupting(partial(self._notify, changed, end)):
            while not changed.is_set():
                self._pause(changed)
        self.check_cancelled()

    def _notify(self, changed: threading.Event, _: Future[Any]) -> None:
        changed.set()
        self._wakeup.set()

    def _pause(self, changed: threading.Event) -> None:
        """Waits for the event or a timeout. The thread that created the job steps the engine meanwhile."""
        self.let_later_items_start()
        if not self.is_callers_thread:
            changed.wait(_PAUSE_SECONDS)
            return
        end = time.monotonic() + _PAUSE_SECONDS
        self._engine.step_until(lambda: changed.is_set() or time.monotonic() > end, self._wakeup, self.report_steps)

    def report_steps(self) -> None:
        """Reports the progress of the job's requests. The stepping thread calls it between steps."""
        self.report_progress(self._share_submitted * self._state.finished / max(self._state.submitted, 1))


class _Pipeline(Generic[_Result]):
    """Runs the items of one `Job.map`, each on its own thread.

    An item's turn ends when the item first waits for a result, or returns. The first item runs alone until then, so
    that the model starts soon. After that, a few items prepare their text at once, and each turn that ends starts
    one more. In a nested `map`, the inner items together take the outer item's turn.
    """

    def __init__(self, job: Job, tasks: Sequence[Callable[[], _Result]], outer_turn: _Turn | None) -> None:
        self.futures = [Future[_Result]() for _ in tasks]
        self._job = job
        self._tasks = tasks
        self._outer_turn = outer_turn
        self._last_turn = outer_turn.previous if outer_turn else None
        self._unstarted = iter(range(len(tasks)))
        self._threads: list[threading.Thread] = []
        self._in_flight = threading.Semaphore(_MOST_ITEMS_IN_FLIGHT)

    def start(self, count: int) -> None:
        """Starts the next `count` items. Later calls come from the ends of turns, so no two calls overlap."""
        for index in islice(self._unstarted, count):
            turn = self._last_turn = _Turn(self._last_turn, partial(self._on_turn_end, index))
            thread = threading.Thread(target=self._run, args=(index, turn), name="sidebranch-text", daemon=True)
            try:
                self._job.check_cancelled()
                thread.start()
                self._threads.append(thread)
            except (CancelledError, RuntimeError) as error:  # RuntimeError means that the system is out of threads.
                self._job.cancel()
                for failed in (index, *self._unstarted):
                    self.futures[failed].set_exception(error)

    def join(self) -> None:
        for thread in self._threads:
            thread.join()
        # Break the reference cycle through the turns, which would keep the results alive until a garbage collection.
        self._last_turn = None

    def results(self) -> list[_Result]:
        """Returns every result, or raises the error that caused the cancellations."""
        for future in self.futures:
            error = future.exception()
            if error and not isinstance(error, CancelledError):
                raise error
        return [future.result() for future in self.futures]

    def _run(self, index: int, turn: _Turn) -> None:
        self._job._local.turn = turn
        try:
            with self._in_flight:
                self.futures[index].set_result(self._tasks[index]())
        except BaseException as error:
            self.futures[index].set_exception(error)
            self._job.cancel()
        turn.end()

    def _on_turn_end(self, index: int) -> None:
        self.start(1 if index else _ITEMS_PREPARED_AT_ONCE)
        if self._outer_turn is None:
            self._job._share_submitted = (index + 1) / len(self._tasks)
        elif index + 1 == len(self._tasks):
            self._outer_turn.end()


def _results_of(futures: Sequence[Future[Any] | Answer]) -> list[Any] | RowError:
    results = [future.result() for future in futures]
    return first_error(results) or results

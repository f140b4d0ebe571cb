"""Calls a user's reward function so that even `sys.exit` or a hang in it affects only the current request."""

import asyncio
import inspect
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

from sidebranch.runtime.job import Job

_Value = TypeVar("_Value")
_PAUSE_SECONDS = 0.2  # How often a thread that waits for the user's function checks whether the request was cancelled.
ABANDONED = threading.Event()  # Set once we stop waiting for a user's function, which may then run for ever.
# Each process's event loop for async reward functions, by process id.
_LOOPS: dict[int, asyncio.AbstractEventLoop] = {}


class FunctionRaisedError(Exception):
    """Raised when the user's function raised. `__cause__` is the original, which may be any `BaseException`."""


def call_guarded(function: Callable[[], Any], finish: Callable[[Any], _Value], job: Job) -> _Value:
    """Calls the user's `function`, awaits it if it is async, and returns `finish` applied to its return value.

    Exceptions from `finish` are wrapped too, since it may run the user's code by consuming a generator.
    """
    with job.waiting_outside():
        returned = _run(function, job)
        if inspect.iscoroutine(returned):
            job.let_later_items_start()
            returned = _result(asyncio.run_coroutine_threadsafe(_awaited(returned), _event_loop()), job)
        return finish(returned) if isinstance(returned, list) else _run(lambda: finish(returned), job)


def _run(function: Callable[[], _Value], job: Job) -> _Value:
    """Runs the function on the caller's thread. In a server, uses a daemon thread, so a hang cannot block exit."""
    future = Future[_Value]()
    # Mark the future as running, so that it cannot be cancelled: a thread cannot be stopped.
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
                raise  # Let the user's Ctrl-C through.
            future.set_exception(_wrapped(error))

    if job.is_callers_thread:
        run()
    else:
        threading.Thread(target=run, name="sidebranch-function", daemon=True).start()
    return _result(future, job)


async def _awaited(coroutine: Coroutine[Any, Any, _Value]) -> _Value:
    try:
        return await coroutine
    except BaseException as error:
        raise _wrapped(error) from error


def _wrapped(error: BaseException) -> FunctionRaisedError:
    wrapper = FunctionRaisedError()
    wrapper.__cause__ = error
    return wrapper


def _result(future: Future[_Value], job: Job) -> _Value:
    try:
        while not future.done():
            job.check_cancelled()
            wait([future], _PAUSE_SECONDS)
    except BaseException:
        ABANDONED.set()
        future.cancel()
        raise
    return future.result()


def _event_loop() -> asyncio.AbstractEventLoop:
    """Returns this process's event loop for async reward functions.

    As in TRL, every function runs on one loop, since a user's async HTTP client is bound to the loop that it first ran
    on.
    """
    if (process := os.getpid()) in _LOOPS:
        return _LOOPS[process]
    if _LOOPS.setdefault(process, loop := asyncio.new_event_loop()) is not loop:  # Another thread created one first.
        loop.close()
        return _LOOPS[process]

    def run_for_ever() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):
                # asyncio lets these two exceptions escape from a task and stop the loop, so restart the loop.
                loop.run_forever()

    threading.Thread(target=run_for_ever, name="sidebranch-function", daemon=True).start()
    return loop

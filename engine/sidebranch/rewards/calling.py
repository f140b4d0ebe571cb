"""Calls a user's function so that whatever it does, even exiting or hanging, affects only that call."""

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
_PAUSE_SECONDS = 0.2  # How often a waiting thread checks whether its call was cancelled.
ABANDONED = threading.Event()  # Set once a user's function has been left running, perhaps for ever.
_LOOPS: dict[int, asyncio.AbstractEventLoop] = {}  # by process id


class FunctionRaisedError(Exception):
    """Wraps whatever the user's code raised as its `__cause__`, which may be any `BaseException`."""


def call_guarded(function: Callable[[], Any], finish: Callable[[Any], _Value], job: Job) -> _Value:
    """Calls `function`, awaits what it returns if need be, and passes that to `finish`, which may run user code too."""
    returned = _run(function, job)
    if inspect.iscoroutine(returned):
        job.let_later_items_start()
        returned = _result(asyncio.run_coroutine_threadsafe(_awaited(returned), _event_loop()), job)
    return finish(returned) if isinstance(returned, list) else _run(lambda: finish(returned), job)


def _run(function: Callable[[], _Value], job: Job) -> _Value:
    """Runs the function on the caller's thread, or for a server on a daemon thread that can be abandoned."""
    future = Future[_Value]()
    future.set_running_or_notify_cancel()  # A thread cannot be stopped, so its future cannot be cancelled either.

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
    """Returns this process's event loop.

    As in TRL, all calls share one loop, since a user's async clients are bound to the loop that they first ran on.
    """
    if (process := os.getpid()) in _LOOPS:
        return _LOOPS[process]
    if _LOOPS.setdefault(process, loop := asyncio.new_event_loop()) is not loop:  # Another thread created one first.
        loop.close()
        return _LOOPS[process]

    def run_for_ever() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):
                # asyncio lets these escape a task and stop the loop, so restart it.
                loop.run_forever()

    threading.Thread(target=run_for_ever, name="sidebranch-function", daemon=True).start()
    return loop

"""Makes `os.fork` safe. A child has only the thread that forked, but inherits every lock and thread pool."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from functools import cached_property
from typing import Protocol
from weakref import WeakSet

_OMP_PAUSE_SOFT = 1


class Inherited(Protocol):
    def before_fork(self) -> None: ...
    def after_fork(self) -> None: ...


_WATCHED = WeakSet[Inherited]()
_has_run_models = False


def watch(engine: Inherited) -> None:
    """Registers an engine, so that each fork calls its `before_fork` in the parent and `after_fork` in the child."""
    global _has_run_models
    _has_run_models = True
    _WATCHED.add(engine)


def _find_openmp_pause() -> Callable[[int], int] | None:
    """Finds `omp_pause_resource_all` in torch's OpenMP runtime. Runtimes before OpenMP 5 lack it."""
    file = getattr(sys.modules.get("torch._C"), "__file__", None)
    return getattr(ctypes.CDLL(file), "omp_pause_resource_all", None) if file else None


def _before_fork() -> None:
    """Shuts down this thread's OpenMP pool, on which the child would deadlock. Both processes then start new pools."""
    for engine in list(_WATCHED):
        engine.before_fork()
    if pause := _find_openmp_pause():
        pause(_OMP_PAUSE_SOFT)


def _in_child() -> None:
    _renew_property_locks()
    if not _has_run_models:
        return
    if _find_openmp_pause() is None:
        sys.modules["torch"].set_num_threads(1)  # With one thread, OpenMP never waits for the parent's pool.
    if "TOKENIZERS_PARALLELISM" in os.environ:  # If it is unset, tokenizers disables its thread pool by itself.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
    for engine in _WATCHED:
        engine.after_fork()


def _renew_property_locks() -> None:
    """Replaces the lock that Python 3.11 keeps for each `cached_property`, which a parent's thread may have held."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("sidebranch.") and module]
    classes = [value for module in modules for value in vars(module).values() if isinstance(value, type)]
    for member in (member for owner in classes for member in vars(owner).values()):
        if type(member) is cached_property and "lock" in vars(member):
            vars(member)["lock"] = threading.RLock()


if hasattr(os, "register_at_fork"):  # Windows cannot fork.
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)

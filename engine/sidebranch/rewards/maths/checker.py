"""Compares maths answers with Math-Verify in worker processes, at most one per core."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from cachetools import LRUCache

from sidebranch.errors import ModelError, missing_extra

SECONDS = 5  # The CPU time limit for checking one answer.
MOST_BYTES = 1 << 30  # The memory limit of one worker.
_MOST_WORKERS = 16  # Each worker process uses about 70 MB, and every rank of a trainer starts its own workers.
_CACHED_VERDICTS = 1 << 16
_TRIES = 3

# A request to a worker: (the correct answer, a response's answer). If the second is None, the worker instead evaluates
# the first numerically, which majority voting uses to sort answers.
Pair = tuple[str, str | None]


@dataclass(frozen=True, slots=True)
class MathVerdict:
    gold: str | None = None  # The correct answer as Math-Verify normalised it, or None if it cannot be parsed.
    is_equal: bool = False
    # The formula's numeric values, by which majority voting sorts answers. Equal formulas have a value in common, up to
    # rounding. Empty if the formula cannot be evaluated.
    values: Sequence[float] = ()
    gave_up: bool = False  # Whether the check was abandoned, as when time or memory ran out.
    has_crashed: bool = False  # Whether the worker process died on every attempt. Such an outcome is not cached.


_Cached = MathVerdict | Future[MathVerdict]


class Checker:
    """A thread-safe pool of Math-Verify worker processes, which start on demand and exit when this object is freed."""

    def __init__(self) -> None:
        if find_spec("math_verify") is None:
            raise missing_extra("math-verify", "math")
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._size = min(cores, _MOST_WORKERS)
        self._pools: dict[int, _Pool] = {}  # One pool per process id, since threads do not survive a fork.

    def compare(
        self, pairs: Iterable[Pair], check_cancelled: Callable[[], None] = lambda: None
    ) -> dict[Pair, MathVerdict]:
        """Checks each (correct answer, response's answer) pair for equality.

        Only a few pairs are queued at a time, so that concurrent callers share the workers and can cancel quickly.
        """
        pool = self._pools.get(os.getpid()) or self._pools.setdefault(os.getpid(), _Pool(self._size))
        found: dict[Pair, _Cached] = {}
        pending: set[Future[MathVerdict]] = set()
        for pair in dict.fromkeys(pairs):
            if len(pending) >= 2 * self._size:
                done, pending = wait(pending, return_when=FIRST_COMPLETED)
                for future in done:
                    future.result()
                check_cancelled()
            found[pair] = verdict = pool.submit(pair)
            if isinstance(verdict, Future):
                pending.add(verdict)
        return {pair: each.result() if isinstance(each, Future) else each for pair, each in found.items()}

    def clear_cache(self) -> None:
        if pool := self._pools.get(os.getpid()):
            pool.clear_cache()

    def release(self) -> None:
        """Drops the pool of worker processes. They exit once no comparison is using them."""
        self._pools.pop(os.getpid(), None)


class _Pool:
    """A thread pool that caches finished comparisons. Each thread owns one worker process, which ends with it."""

    def __init__(self, size: int) -> None:
        self._verdicts = LRUCache[bytes, _Cached](_CACHED_VERDICTS)
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(size, "sidebranch-math")
        self._local = threading.local()

    def submit(self, pair: Pair) -> _Cached:
        key = hashlib.blake2b(line := json.dumps(pair).encode() + b"\n", digest_size=16).digest()
        with self._lock:
            cached = self._verdicts.get(key)
            # Replace a finished future by its value, which can be read without locking.
            if isinstance(cached, Future) and cached.done():
                cached = None if cached.exception() or cached.result().has_crashed else cached.result()
            cached = cached or self._threads.submit(_ask, self._local, line)
            self._verdicts[key] = cached
        return cached

    def clear_cache(self) -> None:
        with self._lock:
            self._verdicts.clear()


def _ask(local: threading.local, line: bytes) -> MathVerdict:
    """Sends one pair of answers to this thread's worker process.

    If the worker dies for any reason other than its time or memory limit, a new worker is started and asked again.
    """
    for _ in range(_TRIES):
        if "worker" not in vars(local) or local.worker.process.poll() is not None:
            local.worker = _Worker()
        reply = local.worker.ask(line)
        if reply and (fields := json.loads(reply)):
            return MathVerdict(*fields)
        worker = vars(local).pop("worker")
        if reply or worker.process.wait() == -signal.SIGPROF:
            return MathVerdict(gave_up=True)
    return MathVerdict(gave_up=True, has_crashed=True)


class _Worker:
    def __init__(self) -> None:
        command = [sys.executable, "-BP", str(Path(__file__).with_name("worker.py")), str(SECONDS), str(MOST_BYTES)]
        # Fix the hash seed, since it orders SymPy's sets. Use one BLAS thread, since each counts against the memory
        # limit.
        settings = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1"}
        with tempfile.TemporaryFile() as errors:
            self.process = process = subprocess.Popen(
                command,
                bufsize=0,  # No buffering: a forked child would deadlock on the lock of a buffer that was being read.
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=os.environ | settings,
                process_group=0,  # A new process group keeps Ctrl-C from the worker, so that the parent handles it.
            )
            weakref.finalize(self, _stop, process, os.getpid())
            # A negative status means that a signal killed the worker, in which case the caller retries.
            if not self._read_line() and process.wait() >= 0:
                errors.seek(0)
                cause = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise ModelError(f"Math-Verify did not start: {cause or f'exit status {process.wait()}'}")

    def ask(self, line: bytes) -> bytes:
        assert self.process.stdin
        unsent = memoryview(line)
        with suppress(BrokenPipeError):
            while unsent:
                unsent = unsent[self.process.stdin.write(unsent) :]
        return self._read_line()

    def _read_line(self) -> bytes:
        """Reads one line from the worker, or returns b"" if it has exited. At most one line is ever pending."""
        assert self.process.stdout
        line = bytearray()
        while not line.endswith(b"\n"):
            if not (more := self.process.stdout.read(1 << 16)):
                return b""
            line += more
        return bytes(line)


def _stop(process: subprocess.Popen[bytes], parent: int) -> None:
    if os.getpid() == parent:  # A forked child must leave its parent's workers alone.
        with process:
            process.kill()

"""Compares answers in worker processes, one for each core that it needs."""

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

SECONDS = 5  # for one answer
MOST_BYTES = 1 << 30
_MOST_WORKERS = 16  # Each holds about 70 MB, and every rank of a trainer has a checker.
_CACHED_VERDICTS = 1 << 16
_TRIES = 3

Pair = tuple[str, str | None]  # A gold and an answer, as the worker reads them. None asks for the gold's `values`.


@dataclass(frozen=True, slots=True)
class MathVerdict:
    gold: str | None = None  # This is the gold's formula. It is None if that cannot be parsed.
    is_equal: bool = False
    values: Sequence[float] = ()  # Equal formulas share one of these, to within rounding. Empty if that is unknown.
    gave_up: bool = False  # The time or the memory ran out, so nothing is known.
    has_crashed: bool = False  # It gave up since its worker kept dying, so the pair is checked again next time.


_Cached = MathVerdict | Future[MathVerdict]


class Checker:
    """It may be used from any thread. Its workers start when they are needed, and end with it."""

    def __init__(self) -> None:
        if find_spec("math_verify") is None:
            raise missing_extra("math-verify", "math")
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._size = min(cores, _MOST_WORKERS)
        self._pools: dict[int, _Pool] = {}  # Each process has one, since threads do not survive a fork.

    def compare(
        self, pairs: Iterable[Pair], check_cancelled: Callable[[], None] = lambda: None
    ) -> dict[Pair, MathVerdict]:
        """Queues only a few pairs at a time, so that callers take turns, and an interrupt leaves little behind."""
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
        """The workers end once no call uses them."""
        self._pools.pop(os.getpid(), None)


class _Pool:
    """Each of its threads has a worker, which ends with that thread."""

    def __init__(self, size: int) -> None:
        self._verdicts = LRUCache[bytes, _Cached](_CACHED_VERDICTS)
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(size, "sidebranch-math")
        self._local = threading.local()

    def submit(self, pair: Pair) -> _Cached:
        key = hashlib.blake2b(line := json.dumps(pair).encode() + b"\n", digest_size=16).digest()
        with self._lock:
            cached = self._verdicts.get(key)
            if isinstance(cached, Future) and cached.done():  # A plain verdict is read without a future's locks.
                cached = None if cached.exception() or cached.result().has_crashed else cached.result()
            cached = cached or self._threads.submit(_ask, self._local, line)
            self._verdicts[key] = cached
        return cached

    def clear_cache(self) -> None:
        with self._lock:
            self._verdicts.clear()


def _ask(local: threading.local, line: bytes) -> MathVerdict:
    """Only the limits of time and memory make an answer wrong. A worker that dies otherwise is replaced."""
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
        # SymPy's sets are ordered by their hashes, and NumPy's threads would count against the memory.
        settings = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1"}
        with tempfile.TemporaryFile() as errors:
            self.process = process = subprocess.Popen(
                command,
                bufsize=0,  # A forked child would wait for ever on the lock of a buffer that is being read.
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=os.environ | settings,
                process_group=0,  # Ctrl-C is for the caller to handle.
            )
            weakref.finalize(self, _stop, process, os.getpid())
            if not self._read_line() and process.wait() >= 0:  # If a signal ended it, `ask` finds no reply.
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
        """It is empty if the process has ended. Only one line is ever on its way."""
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

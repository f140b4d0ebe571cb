"""Starts the ranks as child processes, and runs each command on all of them.

Both ends of the control channel are here: a rank runs this module as its main program. The module imports no torch, so
a rank watches its parent from its first moment.
"""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe, wait
from queue import Empty, SimpleQueue
from typing import Any, cast

from sidebranch.errors import ModelError, one_line

_POLL_SECONDS = 0.2  # How often each side checks that the other side's processes are alive.
_EXIT_SECONDS = 20  # How long a killed rank may take to free its memory and exit.
# When a rank dies, the other ranks' collectives fail, and their errors may arrive this long before its exit status.
_DEATH_SECONDS = 0.5


class StoppedError(ModelError):
    """The ranks are no longer running."""


@dataclass(frozen=True)
class _Command:
    pickled: bytes
    has_collectives: bool
    # Unlike a `Future`, a `SimpleQueue` has no lock that an interrupt in the waiting thread could leave held.
    outcome: SimpleQueue[list[Any] | Exception] = field(default_factory=SimpleQueue)


class Ranks:
    """A set of child processes, each of which holds one object, and runs commands on it.

    One thread does all the sending and receiving. So an interrupt in a caller's thread cannot cut a message short, or
    let a command reach only some of the ranks.
    """

    def __init__(self, count: int, environment: Mapping[str, str], working_folder: str) -> None:
        self.processes: list[subprocess.Popen[bytes]] = []
        self.death: str | None = None  # How a rank ended, if it was not `stop` that ended it.
        self.is_running = True
        self._connections: list[Connection] = []
        self._commands = SimpleQueue[_Command]()
        self._is_serving = True  # False once the thread that sends the commands has ended.
        self._parent = os.getpid()
        self._folder = tempfile.mkdtemp(prefix="sidebranch-")  # The ranks meet through a file in this private folder.
        try:
            for rank in range(count):
                self._spawn(rank, environment, working_folder)
            threading.Thread(target=self._serve, name="sidebranch-ranks", daemon=True).start()
        except BaseException:
            self.stop()
            raise

    def run(self, command: Callable[..., object], has_collectives: bool = False) -> list[Any]:
        """Runs a command on every rank, and returns each rank's result, or raises the first error.

        The first command is called with the rank and the private folder, and returns the rank's object. Later commands
        are called with that object. If a command with collectives fails, all the ranks are stopped.
        """
        self._commands.put(queued := _Command(pickle.dumps(command), has_collectives))
        while self._is_serving or not queued.outcome.empty():
            try:
                outcome = queued.outcome.get(timeout=_POLL_SECONDS)
            except Empty:
                continue
            if isinstance(outcome, Exception):
                raise outcome
            return outcome
        raise self._stopped_error()

    def stop(self) -> None:
        """Kills the ranks, and waits for them. A rank inside a collective would not answer a polite request."""
        if os.getpid() != self._parent:  # A forked child must leave its parent's ranks alone.
            return
        self.is_running = False
        for process in self.processes:
            process.kill()
        for process in self.processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _spawn(self, rank: int, environment: Mapping[str, str], working_folder: str) -> None:
        ours, theirs = Pipe()  # A pair of sockets with no address, which no other process can connect to.
        self._connections.append(ours)
        with theirs:
            # multiprocessing's "spawn" would import the user's script again, which would need a `__main__` guard.
            arguments = map(str, (rank, theirs.fileno(), self._parent, self._folder))
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,  # A library's banner must not end up among a command's results.
                pass_fds=[theirs.fileno()],
                env=environment,
                cwd=working_folder,
                process_group=0,  # Keep Ctrl-C from the ranks, so that the caller handles it.
            )
            self.processes.append(process)

    def _serve(self) -> None:
        try:
            while self.is_running:
                self._serve_one()
        finally:
            self.stop()
            self._is_serving = False
            for connection in self._connections:
                connection.close()

    def _serve_one(self) -> None:
        try:
            command = self._commands.get(timeout=_POLL_SECONDS)
        except Empty:
            self._stop_if_a_rank_died()
            return
        try:
            replies = self._exchange(command)
        except Exception as error:
            if self.is_running:
                time.sleep(_DEATH_SECONDS)
                self._stop_if_a_rank_died()
            was_running = self.is_running
            self.stop()
            command.outcome.put(error if was_running else self._stopped_error())
            return
        errors = [reply for reply in replies if isinstance(reply, Exception)]
        command.outcome.put(errors[0] if errors else replies)

    def _exchange(self, command: _Command) -> list[Any]:
        """Returns every rank's reply. Raises if some rank may never reply."""
        for connection in self._connections:
            connection.send_bytes(command.pickled)
        replies: dict[Connection, object] = {}
        while waiting := [connection for connection in self._connections if connection not in replies]:
            if not (ready := cast(list[Connection], wait(waiting, _POLL_SECONDS))):
                self._stop_if_a_rank_died()
                if not self.is_running:
                    raise self._stopped_error()
            for connection in ready:
                reply = replies[connection] = pickle.loads(connection.recv_bytes())
                if isinstance(reply, Exception) and command.has_collectives:
                    raise reply
        return [replies[connection] for connection in self._connections]

    def _stop_if_a_rank_died(self) -> None:
        for rank, process in enumerate(self.processes):
            if (status := process.poll()) is not None and self.is_running:
                self.death = f"tensor-parallel rank {rank} of {len(self.processes)} {_describe_exit(status)}"
                self.stop()

    def _stopped_error(self) -> StoppedError:
        if self.death:
            return StoppedError(f"{self.death}, so the other ranks were stopped; load the reward again")
        return StoppedError("the tensor-parallel ranks were stopped")


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = ", as when the machine runs out of memory" if status == -signal.SIGKILL else ""
    return f"died of signal {-status} ({signal.strsignal(-status)}{hint})"


def _run_rank(rank: int, connection: Connection, folder: str) -> None:
    target = None
    while True:
        pickled = connection.recv_bytes()
        try:
            command = pickle.loads(pickled)
            if target is None:
                target = command(rank, folder)
                reply = pickle.dumps(None)
            else:
                reply = pickle.dumps(command(target))
        except Exception as error:
            reply = _pickle_error(error, rank)
        connection.send_bytes(reply)


def _pickle_error(error: Exception, rank: int) -> bytes:
    """Pickles an error with its traceback as a note. One that cannot be unpickled becomes a `RuntimeError`."""
    trace = traceback.format_exc()
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {one_line(error)}")
    error.add_note(f"On tensor-parallel rank {rank}:\n{trace}")
    return pickle.dumps(error)


def _exit_with_parent(parent: int, folder: str) -> None:
    """Ends this process once its parent is gone, even if the main thread is blocked in a collective.

    Waiting for the connection to close would not do, since a fork of the parent keeps it open.
    """
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _main() -> None:
    rank, descriptor, parent = map(int, sys.argv[1:4])
    folder = sys.argv[4]
    threading.Thread(target=_exit_with_parent, args=(parent, folder), daemon=True).start()
    with suppress(EOFError, OSError):  # The parent has closed the connection.
        _run_rank(rank, Connection(descriptor), folder)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # A normal exit would wait for the other ranks, to shut down the process group.


if __name__ == "__main__":
    _main()

"""Writes output files so that a killed process, a full disk or a concurrent job never leaves one corrupt."""

import fcntl
import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sidebranch.errors import InputError


class WriteError(OSError):
    """A write failed, as when the disk is full."""


class OutputFile(io.FileIO):
    """A locked, append-only file in which a failed write is rolled back.

    `shown` is the path to name in error messages: the user's output path, even if `path` is a temporary file.
    """

    def __init__(self, path: Path, shown: Path) -> None:
        # Follow a symlink only at the path that the user gave. One at the name of our own hidden file could point
        # anywhere.
        no_link = os.O_NOFOLLOW if path != shown else 0
        self._shown = shown
        with self._naming_errors():
            super().__init__(path, "ab", opener=lambda name, flags: os.open(name, flags | no_link, 0o666))
        if is_ordinary(path) and not self._lock(path):
            self.close()
            raise InputError(f"{shown}: another job is writing it")

    def write(self, data: Any) -> int:
        size = self.size
        rest = memoryview(data)
        with self._naming_errors():
            try:
                while rest:
                    rest = rest[super().write(rest) :]
            except BaseException:
                with suppress(OSError):  # A device or a pipe cannot be truncated.
                    self.cut(size)
                raise
        return len(data)

    @property
    def size(self) -> int:
        return os.fstat(self.fileno()).st_size

    def cut(self, size: int) -> None:
        self.truncate(size)
        self.seek(size)

    def sync(self) -> None:
        with self._naming_errors():
            os.fsync(self.fileno())

    def _lock(self, path: Path) -> bool:
        try:
            fcntl.flock(self, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The process that held the lock before may have renamed the file, so check that `path` is still the open
            # file.
            return os.path.samestat(os.fstat(self.fileno()), path.stat())
        except (BlockingIOError, FileNotFoundError):
            return False
        except OSError:  # Some network file systems have no locks.
            return True

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise WriteError(f"cannot write {self._shown}: {error.strerror}") from None


def is_ordinary(path: Path) -> bool:
    """Returns whether the path is or will be a plain file, and not a device, a pipe or a name such as /dev/stdout."""
    is_descriptor = os.path.dirname(os.path.abspath(path)) in ("/dev", "/dev/fd", "/proc/self/fd")
    return not is_descriptor and (path.is_file() or not path.exists())


def has_content(path: Path) -> bool:
    return is_ordinary(path) and path.exists() and path.stat().st_size > 0


def beside(path: Path, ending: str) -> Path:
    """Returns the path of a hidden file beside `path`: for "out.jsonl" and "resume", that is ".out.jsonl.resume"."""
    return path.with_name(f".{path.name}.{ending}")


@contextmanager
def replacing(path: Path) -> Iterator[OutputFile]:
    """Yields a temporary file, which is atomically renamed to `path` if the block ends without an error."""
    if not is_ordinary(path):
        with OutputFile(path, path) as file:
            yield file
        return
    target = path.resolve()  # Replace a symlink's target, and not the symlink itself.
    # The temporary name is fixed, so that a file left behind by a killed run is overwritten by the next run.
    temporary = beside(target, "new")
    with OutputFile(temporary, path) as file:
        try:
            file.cut(0)
            copy_mode(target, temporary)
            yield file
            file.sync()
            temporary.replace(target)
        except BaseException:
            temporary.unlink(missing_ok=True)
            raise


def write_whole(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def copy_mode(earlier: Path, path: Path) -> None:
    """Copies the permissions of `earlier` to `path`, so that a new output is as private as the file it replaces."""
    with suppress(OSError):  # There may be no earlier file, and some file systems have no modes.
        shutil.copymode(earlier, path)

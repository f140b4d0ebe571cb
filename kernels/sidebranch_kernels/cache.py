"""The folder that caches compiled kernels, passed self-checks and tuned tilings. Deleting the folder is safe."""

import hashlib
import os
import stat
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch


def cache_folder() -> Path:
    """Creates and returns the cache folder.

    Raises `OSError` if another user could put code in it, and `RuntimeError` if the user has no home directory.
    """
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sidebranch")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = folder.resolve()
    # Anyone who can write to a parent folder could replace this one, unless the parent is sticky, as /tmp is.
    if not is_private(folder) or not all(is_private(parent, may_be_sticky=True) for parent in folder.parents):
        raise PermissionError(f"another user can write to {folder}")
    return folder


@cache
def software_version() -> str:
    """Names the versions of torch, Triton and our kernels. A cached result about a kernel holds only for these."""
    import triton

    return f"torch {torch.__version__}, Triton {triton.__version__}, kernels {source_digest()}"


def source_digest() -> str:
    return _digest(b"".join(source.read_bytes() for source in sorted(Path(__file__).parent.rglob("*.py"))))[:16]


def cached_code(subject: str, build: Callable[[], bytes]) -> bytes:
    """Returns machine code from the cache, or builds it, and stores it if the cache is private and writable."""
    name = f"kernel-{_digest(subject.encode())[:32]}"
    with suppress(OSError, RuntimeError):
        if is_private(path := cache_folder() / name):
            checksum, _, code = path.read_bytes().partition(b" ")
            if checksum == _digest(code).encode():  # Damaged code would crash the process.
                return code
    if threading.current_thread() is threading.main_thread():
        with ThreadPoolExecutor(1) as pool:  # LLVM's callbacks into Python would swallow a Ctrl-C in the main thread.
            code = pool.submit(build).result()
    else:
        code = build()
    with suppress(OSError, RuntimeError), tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
        (path := Path(folder, name)).write_bytes(f"{_digest(code)} ".encode() + code)
        path.chmod(0o600)
        path.replace(path.parents[1] / name)
    return code


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def is_private(path: Path, may_be_sticky: bool = False) -> bool:
    """Returns whether a file or folder exists, and only this user and root can change it. A link never counts."""
    try:
        status = path.lstat()
    except OSError:
        return False
    if status.st_uid not in (0, os.geteuid()) or stat.S_ISLNK(status.st_mode):
        return False
    if may_be_sticky and status.st_mode & stat.S_ISVTX:
        return True
    is_open_to_group = status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)
    return not (status.st_mode & stat.S_IWOTH or is_open_to_group)


def _is_own_group(number: int) -> bool:
    """Returns whether a group holds only this user. Many systems make new files writable by such a group."""
    import grp  # Windows lacks these modules, and never compiles a kernel.
    import pwd

    try:
        group = grp.getgrgid(number)
        user = pwd.getpwuid(os.geteuid())
    except KeyError:
        return False
    return number == user.pw_gid != 0 and {group.gr_name, *group.gr_mem} == {user.pw_name}

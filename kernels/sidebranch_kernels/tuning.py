"""Stores the kernel settings that `sidebranch bench --tune` found fastest, in the user's cache.

Each choice has a file of its own, so two tuning runs never overwrite each other's work. A process reads a choice once
and then keeps it, because a loaded model plans its attention tiles for the tiling that was in force when it loaded.
"""

import hashlib
import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import torch

from sidebranch_kernels.cache import cache_folder, is_private, software_version
from sidebranch_kernels.interface import HeadShape

LONG_RUNS = "long_runs"  # The choice of the length from which torch's attention replaces our tree attention.
ATTENTION_KERNELS = ("tree_attention", LONG_RUNS, "decode_attention", "packed_attention")

# The sizes of a `Tiling`, or the one length of `LONG_RUNS`. The empty tuple selects the default.
Choice = tuple[int, ...]


class Key(NamedTuple):
    """What a choice is for, on the current GPU."""

    kernel: str
    shape: HeadShape | int  # An attention kernel's heads, or the width of the LM head for `token_log_prob`.
    dtype: torch.dtype


_TRIALS = ContextVar[Mapping[Key, Choice]]("trials", default=MappingProxyType({}))


def chosen(key: Key) -> Choice:
    """Returns the choice for the current GPU. The caller must ignore a choice that is not one of its candidates."""
    trial = _TRIALS.get().get(key)
    return _read(key, _current_device()) if trial is None else trial


@contextmanager
def trying(key: Key, choice: Choice) -> Iterator[None]:
    """Overrides the stored choice within a block, for the calling thread only."""
    token = _TRIALS.set({**_TRIALS.get(), key: choice})
    try:
        yield
    finally:
        _TRIALS.reset(token)


def keep(key: Key, choice: Choice) -> None:
    """Stores a choice for later processes. Storing the default deletes any earlier choice."""
    path, purpose = _locate(key, _current_device())
    if not choice:
        path.unlink(missing_ok=True)
        return
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        written = Path(folder, path.name)
        written.write_text(json.dumps({"for": purpose, "choice": choice}, indent=1) + "\n")
        written.chmod(0o600)
        written.replace(path)


def stored_choices(heads: HeadShape, hidden: int, dtype: torch.dtype) -> dict[Path, Choice]:
    """Returns every stored choice that a model of these sizes uses on the current GPU, by the file that holds it."""
    device = _current_device()
    keys = [*(Key(kernel, heads, dtype) for kernel in ATTENTION_KERNELS), Key("token_log_prob", hidden, dtype)]
    return {_locate(key, device)[0]: choice for key in keys if (choice := _read(key, device))}


def read_choices_again() -> None:
    """Makes this process see newly stored choices. No model that was loaded before this call may run afterwards."""
    _read.cache_clear()


def _current_device() -> int | None:
    return torch.cuda.current_device() if torch.cuda.is_available() else None


@cache
def _read(key: Key, device: int | None) -> Choice:
    """Returns a stored choice, or the default if its file is missing, damaged, stale or writable by another user."""
    try:
        path, purpose = _locate(key, device)
        stored = json.loads(path.read_bytes()) if is_private(path) and path.is_file() else None
    except (OSError, RuntimeError, ValueError):
        return ()
    match stored:
        case {"for": found, "choice": [*sizes]} if found == purpose and all(type(size) is int for size in sizes):
            return tuple(sizes)
    return ()


def _locate(key: Key, device: int | None) -> tuple[Path, str]:
    """Returns a choice's file, and a description of everything that the choice depends on."""
    gpu = "no GPU" if device is None else torch.cuda.get_device_name(device)
    purpose = f"{key.kernel}; {key.shape}; {key.dtype}; {gpu}; {software_version()}"
    return cache_folder() / f"tuned-{hashlib.sha256(purpose.encode()).hexdigest()[:32]}.json", purpose

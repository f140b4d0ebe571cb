"""Caches a training run's intermediate results beside its output, so that repeating the command resumes the run.

Each cached file is named by a hash of all that it depends on, so a changed flag or input never reuses stale results.
"""

import hashlib
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from accelerate import PartialState
from filelock import FileLock, Timeout

from sidebranch.errors import InputError
from sidebranch.progress import progress_bar
from sidebranch.runtime.stats import Progress

# A function that computes one result for each item in a slice of a list, and reports its progress.
Compute = Callable[[slice, Progress], Sequence[Any]]


def digest(*values: Any) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return hashlib.sha256(value.tobytes()).hexdigest()
        return [getattr(value, name) for name in value.__dataclass_fields__] if is_dataclass(value) else str(value)

    return hashlib.sha256(json.dumps(values, default=plain).encode()).hexdigest()[:24]


def check_output(output: Path) -> None:
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise InputError(f"{output}: already exists, and is not an empty folder; nothing is overwritten")
    if os.path.ismount(output) or output == Path.cwd():
        raise InputError(f"{output}: cannot be replaced in one step; name a new folder inside it")
    parent = next(folder for folder in output.parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"{output}: cannot write there, since {parent} is not a writable folder")


def _apply_umask(folder: Path) -> None:
    """Resets the files' permissions to the umask's default, since safetensors saves with mode 0600.

    The umask is inferred from the mode of `folder`, which was just created.
    """
    mode = folder.stat().st_mode & 0o666
    for file in folder.rglob("*"):
        if file.is_file() and file.stat().st_mode & 0o777 != mode:
            with suppress(PermissionError):  # Some file systems have no modes.
                file.chmod(mode)


class WorkFolder:
    def __init__(self, output: Path, processes: PartialState) -> None:
        self.output = output
        self.processes = processes
        self.folder = output.with_name(f".{output.name}.partial")
        self.is_main: bool = processes.is_main_process

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Locks the run's temporary folder against other runs, and removes it afterwards if nothing was saved in it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.folder / f"lock-{self.processes.process_index}", blocking=False)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"{self.output}: another run is training into this folder") from None
        try:
            yield
        finally:
            is_empty = all(path.name.startswith("lock-") for path in self.folder.glob("*"))
            if self.is_main and is_empty:
                shutil.rmtree(self.folder, ignore_errors=True)
            lock.release()

    def say(self, line: str) -> None:
        if self.is_main:
            print(line, file=sys.stderr, flush=True)

    def cached(self, task: str, depends_on: Any, items: Sequence[Any], compute: Compute, batch: int) -> list[Any]:
        """Returns `compute`'s result for each item, with a disk cache that holds one file per batch of items.

        Uncached batches are divided among the distributed processes, and each is saved as soon as it is done.
        `depends_on` holds everything besides the items that affects the results, and is part of the cache key.
        """
        parts = [slice(first, first + batch) for first in range(0, len(items), batch)]
        prefix = task.replace(" ", "-")
        files = [self.folder / f"{prefix}-{digest(depends_on, items[part])}.parquet" for part in parts]
        missing = list({file: part for part, file in zip(parts, files, strict=True) if not file.exists()}.items())
        self.processes.wait_for_everyone()
        saved = sum(len(items[part]) for part in parts) - sum(len(items[part]) for _, part in missing)
        resumed = f"; {saved:,} are saved already" if saved else ""
        self.say(f"{task.capitalize()} for {len(items):,} responses{resumed}")
        assigned = missing[self.processes.process_index :: self.processes.num_processes]
        with progress_bar(self.is_main) as bar:
            bar_task = bar.add_task(task, total=len(assigned))
            for done, (file, part) in enumerate(assigned):
                results = compute(part, lambda share: bar.update(bar_task, completed=done + share))  # noqa: B023
                pq.write_table(pa.table({"result": list(results)}), file.with_suffix(".new"))
                file.with_suffix(".new").replace(file)
        self.processes.wait_for_everyone()
        return [result for file in files for result in pq.read_table(file)["result"].to_numpy()]

    def write_once(self, name: str, write: Callable[[Path], None]) -> Path:
        """Returns the path of the subfolder `name`. If it is missing, rank 0 creates it atomically with `write`."""
        folder = self.folder / name
        new = self.folder / f"{name}.new"
        if self.is_main and not folder.exists():
            shutil.rmtree(new, ignore_errors=True)
            new.mkdir()
            write(new)
            _apply_umask(new)
            new.rename(folder)
        self.processes.wait_for_everyone()
        return folder

    def publish(self, result: Path) -> None:
        """Moves the trained model's folder, `result`, to the output path, and deletes the run's intermediate files."""
        self.processes.wait_for_everyone()
        if self.is_main:
            check_output(self.output)
            result.rename(self.output)
            shutil.rmtree(self.folder)

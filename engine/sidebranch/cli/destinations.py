"""Checks a command's output paths before its work begins."""

import os
from collections.abc import Sequence
from pathlib import Path

from sidebranch.data.files import files_of
from sidebranch.errors import InputError

_NEVER_RECORDS = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet.gz")
_NEVER_FIGURES = (".csv", ".tsv", ".gz", ".parquet")


def check_destinations(paths: Sequence[Path | None], sources: Sequence[str], records: Path | None = None) -> None:
    """Refuses an output that cannot be written, or that is an input. Standard input, `-`, may be a file too.

    `records` is the output for scored records, which alone may be gzip or Parquet.
    """
    names = [name for source in sources for name in files_of(source)]
    inputs = [os.fstat(0) if name == "-" else os.stat(name) for name in names if name == "-" or os.path.exists(name)]
    taken = set()
    for path in filter(None, [records, *paths]):
        if path.is_file() and any(os.path.samestat(path.stat(), status) for status in inputs):
            raise InputError(f"{path}: the output would overwrite the input")
        is_writable = path.parent.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)
        if path.is_dir() or not is_writable or str(path) == "-":
            raise InputError(f"{path}: cannot write there; the output must be a file in an existing, writable folder")
        for ending in _NEVER_RECORDS if path is records else _NEVER_FIGURES:
            if path.name.lower().endswith(ending):
                advice = "scores.jsonl, scores.jsonl.gz or scores.parquet" if path is records else "figures.json"
                raise InputError(f"{path}: these results are never written as {ending}; choose a name such as {advice}")
        if path.resolve() in taken:
            raise InputError(f"{path}: is given for two outputs")
        taken.add(path.resolve())

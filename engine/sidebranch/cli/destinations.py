"""Checks a command's output paths before its work begins."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sidebranch.cli.writing import beside, has_content, is_ordinary
from sidebranch.data.files import files_of
from sidebranch.errors import InputError

_NEVER_RECORDS = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet.gz")
_NEVER_FIGURES = (".csv", ".tsv", ".gz", ".parquet")
# The metadata files in a Hugging Face `datasets` folder, which count as inputs and must not be overwritten.
_FOLDER_FILES = ("dataset_dict.json", "state.json", "*/state.json")


def journal_path(output: Path) -> Path:
    """Returns the path of the hidden file in which scores are saved for `--resume` until `output` can be written."""
    return beside(output, "journal")


def check_destinations(
    paths: Sequence[Path | None],
    sources: Sequence[str],
    options: Mapping[str, Any],
    may_replace: bool,
    records: Path | None = None,
    can_resume: bool = False,
) -> None:
    """Raises if an output path is unwritable, is also an input, or has content that may not be replaced.

    `records` is the output for scored records, which may be gzip or Parquet. `paths` are the other outputs, such as a
    report. `sources` are the input files, where `-` is standard input, which may be redirected from a file. `options`
    are the arguments of `load`, since the model's files are inputs too.
    """
    outputs = list(filter(None, [records, *paths]))
    if existing := [path for path in outputs if path.is_file()]:
        _check_not_read(existing, sources, options)
    taken = set()
    for path in outputs:
        _check_writable(path)
        for ending in _NEVER_RECORDS if path is records else _NEVER_FIGURES:
            if path.name.lower().endswith(ending):
                advice = "scores.jsonl, scores.jsonl.gz or scores.parquet" if path is records else "figures.json"
                raise InputError(f"{path}: these results are never written as {ending}; choose a name such as {advice}")
        if (target := os.path.realpath(path)) in taken:
            raise InputError(f"{path}: is given for two outputs")
        taken.add(target)
    if may_replace:
        return
    advice = "choose another name, or pass " + ("--resume to go on with its job, or " if can_resume else "")
    for path in outputs:
        if has_content(journal := journal_path(path)):
            raise InputError(f"{path}: an unfinished job has scores in {journal.name}; {advice}--force to discard them")
        if has_content(path):
            raise InputError(f"{path}: already has content; {advice}--force to replace it")


def _check_writable(path: Path) -> None:
    """Raises if the path cannot be written. Its folder must be writable too, since a temporary file is made there."""
    target = Path(os.path.realpath(path))
    has_folder = not is_ordinary(path) or (target.parent.is_dir() and os.access(target.parent, os.W_OK))
    is_locked = os.path.lexists(target) and not os.access(path, os.W_OK)
    if path.is_dir() or not has_folder or is_locked or str(path) == "-":
        raise InputError(f"{path}: cannot write there; the output must be a file in an existing, writable folder")


def _check_not_read(outputs: Sequence[Path], sources: Sequence[str], options: Mapping[str, Any]) -> None:
    """Raises if an output is a file that the job reads. Inodes are compared, so that a link cannot hide a match."""
    names = [name for source in sources for name in files_of(source)]
    names += [str(file) for source in sources for pattern in _FOLDER_FILES for file in Path(source).glob(pattern)]
    for path in outputs:
        if any(_is_same_file(path, name) for name in names):
            raise InputError(f"{path}: the output would overwrite the input")
    if not options.get("model"):
        return
    # These imports are slow, so they come after the early return for `eval --scored`, which has no model.
    from huggingface_hub.constants import HF_HUB_CACHE

    from sidebranch.api.sources import files_read

    read = files_read(options["model"], options)
    for path in outputs:
        # Protect all Python files and the whole Hugging Face cache, since a user's reward function could load any of
        # them.
        may_be_read = path.resolve().suffix == ".py" or path.resolve().is_relative_to(Path(HF_HUB_CACHE).resolve())
        if may_be_read or any(_is_same_file(path, file) for file in read):
            raise InputError(f"{path}: the output would overwrite one of the reward's files; choose another name")


def _is_same_file(path: Path, name: str | Path) -> bool:
    if name == "-":
        return os.path.samestat(path.stat(), os.fstat(0))
    return os.path.exists(name) and path.samefile(name)

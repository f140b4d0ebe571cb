"""Reads files of labelled records as cases."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from sidebranch.data.files import Reader
from sidebranch.data.record import Record
from sidebranch.data.tasks import bad_task
from sidebranch.errors import InputError, check_choice
from sidebranch.evaluation.case import Case, with_texts
from sidebranch.evaluation.classifying import DOMAIN_NAMES, classify, domain_of
from sidebranch.evaluation.stored_scores import with_scores


def read_cases(
    reader: Reader, files: Sequence[str], scored: bool, domain: str | None, skip_bad: bool, needs_labels: bool = True
) -> Iterator[Case]:
    """Yields the files' cases. A prompt is not yet required, since only a reward that reads it needs one."""
    if domain is not None:
        check_choice("--domain", domain := domain.lower(), DOMAIN_NAMES)
    for file, default_subset in zip(files, _subset_names(files), strict=True):
        named_domain, is_first = domain, True
        for case in read_unclassified(reader, file, scored, skip_bad):
            if case.task.error:
                yield case
                continue
            if is_first:
                named_domain, is_first = domain or domain_of(file, case), False
            try:
                yield classify(case, named_domain, default_subset, needs_labels)
            except InputError as error:
                yield skipped(case.task.record, str(error), skip_bad)


def _subset_names(files: Sequence[str]) -> list[str]:
    """Names each of several files. Where two have one name, as a/test.jsonl and b/test.jsonl do, folders are added."""
    paths = [Path(os.path.abspath(file)) for file in files]
    if len({path.name for path in paths}) == len(set(paths)):
        return [path.name if len(files) > 1 else "" for path in paths]
    common = os.path.commonpath([path.parent for path in paths])
    return [path.relative_to(common).as_posix() for path in paths]


def read_unclassified(reader: Reader, file: str, scored: bool, skip_bad: bool) -> Iterator[Case]:
    """Yields a file's cases with their texts and any scores, but with no kind, subset or labels yet."""
    for record in reader.read(file, keep_bad=skip_bad):
        try:
            yield with_scores(record) if scored and not record.fault else with_texts(record)
        except InputError as error:
            yield skipped(record, str(error), skip_bad)


def skipped(record: Record, cause: str, skip_bad: bool) -> Case:
    """Returns the case that stands for a bad record. Without `skip_bad`, it raises the error instead."""
    return Case(bad_task(record, f"{record.place}: {cause}", skip_bad), ())

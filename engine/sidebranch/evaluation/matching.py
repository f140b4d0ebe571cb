"""Implements `eval --against FILE`: finds each record in a second scored file, which may be in another order."""

import hashlib
import json
import sqlite3
from array import array
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace

from sidebranch.data.files import Reader
from sidebranch.data.spool import Spool
from sidebranch.errors import InputError
from sidebranch.evaluation.case import EvalCase
from sidebranch.evaluation.reading import read_unclassified, skipped

_ID_FIELDS = ("id", "domain", "subset", "source")


def with_other_scores(cases: Iterable[EvalCase], reader: Reader, file: str, skip_bad: bool) -> Iterator[EvalCase]:
    """Yields each record with a second reward's scores for it, taken from `file`. `cases` is iterated twice.

    Records are matched by their prompt and responses. If either file lacks those, they are matched by fields such as
    `id` and `domain`. Duplicates are paired in file order.
    """
    # An empty name makes SQLite use a temporary file, so memory does not grow with the input.
    with closing(Spool[EvalCase]()) as others, closing(sqlite3.connect("")) as index:
        others.extend(case for case in read_unclassified(reader, file, True, skip_bad) if not case.task.error)
        count, names = _count_and_id_fields(cases, others)
        index.execute("CREATE TABLE run (key, scores)")
        rows = ((_key(case, names), array("d", [*case.scores, *case.meetings]).tobytes()) for case in others)
        index.executemany("INSERT INTO run VALUES (?, ?)", rows)
        index.execute("CREATE INDEX by_key ON run (key)")
        [(distinct,)] = index.execute("SELECT count(DISTINCT key) FROM run")
        if names is not None and distinct < len(others) != count:
            raise InputError(
                f"{file}: has {len(others)} records for {count}, and no texts or unique ids to pair them by"
            )
        for case in cases:
            if case.task.error:
                yield case
            elif scores := _take(index, _key(case, names)):
                responses = sum(case.sizes)
                yield replace(case, other_scores=scores[:responses], other_meetings=scores[responses:])
            else:
                cause = f"is not in {file}; a paired comparison needs both runs' scores for every record"
                yield skipped(case.task.record, cause, skip_bad)


def _count_and_id_fields(cases: Iterable[EvalCase], others: Iterable[EvalCase]) -> tuple[int, list[str] | None]:
    """Returns the number of valid `cases`, and the fields by which to match them with the records of `others`.

    Those are the identifying fields, such as `id`, that every record has. They are None if every record has its
    responses, since records are then matched by text.
    """
    count = 0
    has_texts = True
    names = list(_ID_FIELDS)
    for run in (cases, others):
        for case in (case for case in run if not case.task.error):
            count += run is cases
            has_texts = has_texts and bool(case.task.response_fields)
            names = list(case.task.record.find(*names))
    return count, None if has_texts else sorted(names)


def _key(case: EvalCase, names: list[str] | None) -> bytes:
    task = case.task
    if names is None:
        identity: object = task.prompt, task.responses, case.sizes
    else:
        identity = sorted(task.record.find(*names).items()), case.sizes
    # The keys are sorted, since Parquet and JSON may give a message's keys in different orders.
    return hashlib.blake2b(json.dumps(identity, sort_keys=True, default=str).encode(), digest_size=16).digest()


def _take(index: sqlite3.Connection, key: bytes) -> list[float] | None:
    found = index.execute("SELECT rowid, scores FROM run WHERE key = ? ORDER BY rowid LIMIT 1", [key]).fetchone()
    if found is None:
        return None
    row, scores = found
    index.execute("DELETE FROM run WHERE rowid = ?", [row])
    return array("d", scores).tolist()

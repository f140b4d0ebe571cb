"""Groups input records, for `rerank --group-by` and for rewards that score a group of responses together."""

import hashlib
import json
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from operator import itemgetter

import numpy as np

from sidebranch.api.records import Scored
from sidebranch.data.expressions import required_value
from sidebranch.data.spool import Spool
from sidebranch.data.tasks import Task, bad_task
from sidebranch.data.turns import is_filled
from sidebranch.errors import InputError
from sidebranch.rewards.traits import BY_PROMPT, Traits
from sidebranch.text.chats import Chat


class Groups:
    """Implements `rerank --group-by FIELD`, where each input row has one response and equal FIELD values form a group.

    The rows are stored on disk and scored in group order, so that each group's shared prompt is computed once.
    """

    def __init__(self, field: str, makes_pairs: bool) -> None:
        self._field = field
        self._makes_pairs = makes_pairs
        # With --as-pairs: a hash of each group's prompt and template variables, to check that all its rows have the
        # same.
        self._prompts: dict[bytes, bytes] = {}
        self._tasks = Spool[Task]()
        self._results = Spool[Scored]()
        self._groups = array("q")  # each row's group, in the file's order
        self._scores = array("d")  # each row's score or NaN, in the order in which the rows were scored
        self.size = 0  # the total size of the rows, in bytes

    def read(self, tasks: Iterable[Task], skip_bad: bool) -> None:
        numbers: dict[bytes, int] = {}
        for task in tasks:
            key = b""
            try:
                key = b"" if task.error else self._key(task)
            except InputError as error:
                task = bad_task(task.record, f"{task.record.place}: {error}", skip_bad)
            self._tasks.extend([task])
            self._groups.append(numbers.setdefault(key, len(numbers)))
            self.size += task.record.size

    def tasks(self, keep_whole: bool) -> Iterator[Task]:
        """Yields the rows sorted by group. `keep_whole` tags each with its group, so that no batch splits a group."""
        for index in np.argsort(self._groups, kind="stable"):
            task = self._tasks[index]
            yield replace(task, group=self._groups[index]) if keep_whole else task

    def write(self, results: Sequence[Scored]) -> None:
        """Stores a batch of scored rows. Batches must arrive in the order in which `self.tasks()` yielded the rows."""
        self._results.extend(results)
        self._scores.extend(result.scores[0] if result.scores else np.nan for result in results)

    def ranked(self) -> Iterator[Scored]:
        """Yields the results in the file's order, each with its rank in its group.

        Of two rows with equal scores, the earlier ranks first. A row with no score has no rank.
        """
        rows = np.argsort(self._groups, kind="stable")  # [rows]; the position in the file of each scored row
        groups = np.asarray(self._groups)[rows]
        ranks = np.empty_like(rows)
        ranks[np.lexsort((np.negative(self._scores), groups))] = np.arange(len(rows)) - np.searchsorted(groups, groups)
        for index in np.argsort(rows):
            yield replace(self._results[index], rank=None if np.isnan(self._scores[index]) else int(ranks[index]))

    def together(self) -> Iterator[list[Scored]]:
        """Yields each group's results, in the order in which the groups first appear."""
        numbered = zip(sorted(self._groups), self._results, strict=True)
        for number, members in groupby(numbered, itemgetter(0)):
            yield [replace(result, task=replace(result.task, group=1 + number)) for _, result in members]

    def close(self) -> None:
        self._tasks.close()
        self._results.close()

    def _key(self, task: Task) -> bytes:
        if (first := task.response_fields[0]).role != "response":
            raise InputError(f"has {first.name}, but --group-by ranks rows that each have one response")
        value = required_value(self._field, "--group-by", task.record)
        key = _group_key(value)
        if self._makes_pairs:
            prompt = _digest([task.prompt, task.variables])
            if self._prompts.setdefault(key, prompt) != prompt:
                raise InputError("has another prompt or other tools than its group's first row, so they are no pair")
        return key


class RewardGroups:
    """Tracks which records must share a batch, for a reward whose scores depend on the other responses in a group.

    Such a reward is a user's Python function, or an LLM judge that compares responses with each other.
    """

    def __init__(self, traits: Traits) -> None:
        self._columns = traits.group_columns
        self._is_by_prompt = traits.takes_given and BY_PROMPT in traits.group_by
        self._last_prompt: Chat = []
        self._open = set[tuple[str, bytes]]()
        self._closed = set[tuple[str, bytes]]()

    def joins(self, task: Task) -> bool:
        """Returns whether a record belongs to a group in the current batch, in which case the batch must not end yet.

        A bad record that is being skipped never ends a group.
        """
        if task.error:
            return bool(self._open) or (self._is_by_prompt and bool(self._last_prompt))
        has_same_prompt = self._is_by_prompt and bool(task.prompt) and task.prompt == self._last_prompt
        return has_same_prompt or not self._open.isdisjoint(self._keys(task))

    def add(self, task: Task) -> None:
        if task.error:
            return
        if split_groups := self._closed & (keys := self._keys(task)):
            name = min(split_groups)[0]
            raise InputError(
                f"{task.record.place}: other records with its {name} lie far before it, and were scored without it; "
                f"sort the file by {name}, or use rerank --group-by {name}"
            )
        self._open |= keys
        self._last_prompt = task.prompt

    def end_batch(self) -> None:
        self._closed |= self._open
        self._open = set()

    def _keys(self, task: Task) -> set[tuple[str, bytes]]:
        cells = task.record.find(*self._columns) if self._columns else {}
        return {(name, _group_key(value)) for name, value in cells.items() if is_filled(value)}


def _group_key(value: object) -> bytes:
    # Treat 1.0 and 1 as the same group, since pandas may write an integer id as a float.
    return _digest(int(value) if isinstance(value, float) and value.is_integer() else value)


def _digest(value: object) -> bytes:
    return hashlib.blake2b(json.dumps(value, sort_keys=True, default=str).encode(), digest_size=16).digest()

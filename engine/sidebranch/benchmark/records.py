"""A user's own records, as the job of `bench` or `check`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Self

from sidebranch.api.records import as_one_call
from sidebranch.benchmark.workloads import Workload
from sidebranch.data.files import Reader
from sidebranch.data.tasks import OutputOptions, Task, parse_task
from sidebranch.errors import InputError, ResponseError

FILE = "file"  # the name of the workload that holds the records


@dataclass(frozen=True)
class UserRecords:
    file: str
    reader: Reader
    tasks: Sequence[Task]

    @classmethod
    def read(cls, file: str, reader: Reader, prompts: int | None) -> Self:
        """Reads the records of the file's first `prompts` prompts, or all of them."""
        every = (parse_task(record, OutputOptions(overwrite=True), skip_bad=False) for record in reader.read(file))
        tasks = [task for _, group in islice(groupby(every, lambda task: task.prompt), prompts) for task in group]
        if not any(task.responses for task in tasks):
            raise InputError(f"{file}: has no responses to score")
        return cls(file, reader, tasks)

    def workload(self, columns: Sequence[str]) -> Workload:
        return Workload(f"{len(self.tasks):,} records of {Path(self.file).name}", *as_one_call(self.tasks, columns))

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Replaces a failed response's index with its place in the file."""
        try:
            yield
        except ResponseError as error:
            places = [f"{task.record.place}, {label}" for task in self.tasks for label in task.labels]
            raise InputError(f"{places[error.index]}: {error.cause}") from None

"""Writes results as JSON Lines, gzip or Parquet, after any vote (`--vote`) or pairing (`--as-pairs`)."""

import gzip
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from io import BufferedWriter
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol

from sidebranch.api.records import Scored
from sidebranch.cli.writing import replacing
from sidebranch.data.json_values import encode_line, finite_or_null
from sidebranch.data.record import Record, with_stored_cells
from sidebranch.data.shapes import STANDARD_FIELDS, ResponseField
from sidebranch.data.spool import Spool
from sidebranch.data.tasks import ADDED_FIELDS, OutputOptions, Task, as_given, other_fields, output_record, ranking
from sidebranch.progress import print_warning
from sidebranch.rewards.maths.checker import Checker
from sidebranch.rewards.maths.marking import describe_unchecked
from sidebranch.rewards.maths.voting import count_votes, final_answers, group_answers

_GZIP_LEVEL = 6  # This is the gzip command's. Python's default is much slower, for little gain.
# These describe the candidates, or would make a trainer take the pair for another kind of record.
_NOT_IN_A_PAIR = {*ADDED_FIELDS, *STANDARD_FIELDS, "messages", "conversations", "prompt"}
_NOT_IN_A_PAIR |= {"labels", "label", "votes", "rank"}


class Output(Protocol):
    def write(self, results: Sequence[Scored]) -> None: ...


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


@contextmanager
def whole_file(
    path: Path, options: OutputOptions, schema: Callable[[], Any], is_array: bool = False
) -> Iterator[Output]:
    """Yields the writer that the file's name asks for. The file appears when the block ends without an error.

    `schema` returns the Arrow types of the input's columns, or None.
    """
    with replacing(path) as file:
        if is_parquet(path):
            from sidebranch.data.parquet import write_parquet  # pyarrow is slow to import.

            with closing(Spool[list[dict[str, Any]]]()) as batches:
                yield _SpooledOutput(batches, options)
                write_parquet(buffered := BufferedWriter(file), batches, schema())
                buffered.detach()  # This flushes it, and leaves the file open.
        else:
            output = JsonOutput(file.write, options, is_gzip(path), is_array)
            yield output
            output.finish()


class JsonOutput:
    """Writes one record a line, and hands each batch to `write` in one piece."""

    def __init__(
        self, write: Callable[[bytes], object], options: OutputOptions, is_packed: bool = False, is_array: bool = False
    ) -> None:
        self._write, self._options, self._is_packed, self._is_array = write, options, is_packed, is_array
        self._separator = b"[" * is_array

    def write(self, results: Sequence[Scored]) -> None:
        separator = b"," * self._is_array
        lines = separator.join(encode_line(_as_record(result, self._options)) for result in results)
        self._write(self._packed(self._separator + lines))
        self._separator = separator

    def finish(self) -> None:
        if self._is_array:
            self._write(self._packed(b"]\n"))

    def _packed(self, text: bytes) -> bytes:
        """Each batch is a gzip member of its own, so that a file which is cut short can go on from a whole one."""
        return gzip.compress(text, _GZIP_LEVEL, mtime=0) if self._is_packed else text


class _SpooledOutput:
    """Keeps the rows of a Parquet file on disk until the end, when every column's type is known."""

    def __init__(self, batches: Spool[list[dict[str, Any]]], options: OutputOptions) -> None:
        self._batches, self._options = batches, options

    def write(self, results: Sequence[Scored]) -> None:
        rows = [with_stored_cells(_as_record(result, self._options), result.task.record) for result in results]
        self._batches.extend([rows])


def _as_record(result: Scored, options: OutputOptions) -> dict[str, Any]:
    explanations = list(map(finite_or_null, result.explanations)) if options.explain else []
    record = output_record(
        result.task, result.scores, explanations, options, result.rank, result.vote, result.turn_scores
    )
    return record | {"meetings": result.meetings} if result.meetings else record


class VotingOutput:
    def __init__(self, output: Output, checker: Checker, scores_are_weights: bool) -> None:
        self._output, self._checker, self._scores_are_weights = output, checker, scores_are_weights

    def write(self, results: Sequence[Scored]) -> None:
        self._output.write([result if result.task.error else self._with_vote(result) for result in results])

    def _with_vote(self, result: Scored) -> Scored:
        answers, unchecked = group_answers(self._checker, final_answers(result.task))
        if unchecked:
            print_warning(f"{result.task.record.place}: {describe_unchecked(unchecked, len(answers))}")
        return replace(result, vote=count_votes(answers, result.scores, self._scores_are_weights))


class PairsOutput:
    """Writes a pair for each record, or for each group of neighbouring rows. A trainer must be able to read each."""

    def __init__(self, output: Output, min_margin: float) -> None:
        self._output, self._min_margin = output, min_margin
        self._written = self._left_out = 0

    def write(self, results: Sequence[Scored]) -> None:
        for error in filter(None, (result.task.error for result in results)):
            print_warning(f"skipped {error}")
        pairs = [self._pair(rivals) for rivals in _rivals(result for result in results if not result.task.error)]
        self._output.write(found := list(filter(None, pairs)))
        self._written, self._left_out = self._written + len(found), self._left_out + len(pairs) - len(found)

    def summary(self) -> str:
        cause = f"differ by less than {self._min_margin:g}" if self._min_margin else "tie, or are one response"
        left_out = f"; left out {self._left_out:,} whose best and worst {cause}" if self._left_out else ""
        return f"; wrote {self._written:,} pairs{left_out}"

    def _pair(self, rivals: Sequence[Scored]) -> Scored | None:
        candidates = [(result, index) for result in rivals for index in range(len(result.scores))]
        order = ranking([result.scores[index] for result, index in candidates])
        ends = [candidates[order[0]], candidates[order[-1]]]
        high, low = scores = [result.scores[index] for result, index in ends]
        if high == low or high - low < self._min_margin:
            return None
        task, chats = ends[0][0].task, [result.task.responses[index] for result, index in ends]
        texts = [as_given(task)[0], *(as_given(result.task)[1][index] for result, index in ends)]
        if not all(isinstance(text, str) for text in texts):  # TRL wants three texts, or three chats.
            texts = [task.prompt, *chats]
        fields = dict(zip(("prompt", "chosen", "rejected"), texts, strict=True))
        fields |= {key: value for key, value in other_fields(task).items() if key.strip().lower() not in _NOT_IN_A_PAIR}
        roles = [
            ResponseField(role, role, fields[role], [chat])
            for role, chat in zip(("chosen", "rejected"), chats, strict=True)
        ]
        record = Record(fields | dict(task.variables), task.record.place, task.record.size, stored=task.record.stored)
        pair = Task(record, task.prompt, roles)
        return Scored(pair, scores, [result.explanations[index] for result, index in ends if result.explanations])


def _rivals(results: Iterable[Scored]) -> Iterator[list[Scored]]:
    for _, rivals in groupby(results, lambda result: result.task.group or -id(result)):
        yield list(rivals)

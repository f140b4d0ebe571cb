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

_GZIP_LEVEL = 6  # This is the gzip command's default. Python's default of 9 is much slower, for little gain.
# `rerank --as-pairs` turns a record into a (chosen, rejected) pair, and copies all of its fields but these. They either
# describe the whole list of responses, or would make a trainer mistake the pair for another dataset format.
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
    """Yields a writer of scored records, in the format of the path's extension. The file appears only on success.

    `schema` is a function that returns the input's Arrow schema or None, so that Parquet output keeps its column types.
    """
    with replacing(path) as file:
        if is_parquet(path):
            from sidebranch.data.parquet import write_parquet  # pyarrow is slow to import.

            with closing(Spool[list[dict[str, Any]]]()) as batches:
                yield _SpooledOutput(batches, options)
                write_parquet(buffered := BufferedWriter(file), batches, schema())
                buffered.detach()  # Flushes the buffer, and leaves the file open.
        else:
            output = JsonOutput(file.write, options, is_gzip(path), is_array)
            yield output
            output.finish()


class JsonOutput:
    """Encodes results as JSON, one record per line, and passes each batch to the `write` callback in one call."""

    def __init__(
        self,
        write: Callable[[bytes], object],
        options: OutputOptions,
        is_compressed: bool = False,
        is_array: bool = False,
    ) -> None:
        self._write = write
        self._options = options
        self._is_compressed = is_compressed
        self._is_array = is_array
        self._separator = b"[" if is_array else b""

    def write(self, results: Sequence[Scored]) -> None:
        separator = b"," if self._is_array else b""
        lines = separator.join(encode_line(_as_record(result, self._options)) for result in results)
        self._write(self._compressed(self._separator + lines))
        self._separator = separator

    def finish(self) -> None:
        if self._is_array:
            self._write(self._compressed(b"]\n"))

    def _compressed(self, text: bytes) -> bytes:
        """Compresses each batch as its own gzip member, so that `--resume` can cut the file after any batch."""
        return gzip.compress(text, _GZIP_LEVEL, mtime=0) if self._is_compressed else text


class _SpooledOutput:
    """Buffers output rows in a temporary file, since Parquet's column types are known only after the last row."""

    def __init__(self, batches: Spool[list[dict[str, Any]]], options: OutputOptions) -> None:
        self._batches = batches
        self._options = options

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
        self._output = output
        self._checker = checker
        self._scores_are_weights = scores_are_weights

    def write(self, results: Sequence[Scored]) -> None:
        self._output.write([result if result.task.error else self._with_vote(result) for result in results])

    def _with_vote(self, result: Scored) -> Scored:
        answers, unchecked = group_answers(self._checker, final_answers(result.task))
        if unchecked:
            print_warning(f"{result.task.record.place}: {describe_unchecked(unchecked, len(answers))}")
        return replace(result, vote=count_votes(answers, result.scores, self._scores_are_weights))


class PairsOutput:
    """Writes the best and worst response of each record, or of each group of rows, as a preference pair for TRL."""

    def __init__(self, output: Output, min_margin: float) -> None:
        self._output = output
        self._min_margin = min_margin
        self._written = self._left_out = 0

    def write(self, results: Sequence[Scored]) -> None:
        for error in filter(None, (result.task.error for result in results)):
            print_warning(f"skipped {error}")
        pairs = [self._pair(group) for group in _by_group(result for result in results if not result.task.error)]
        self._output.write(found := list(filter(None, pairs)))
        self._written = self._written + len(found)
        self._left_out = self._left_out + len(pairs) - len(found)

    def summary(self) -> str:
        cause = f"differ by less than {self._min_margin:g}" if self._min_margin else "tie, or are one response"
        left_out = f"; left out {self._left_out:,} whose best and worst {cause}" if self._left_out else ""
        return f"; wrote {self._written:,} pairs{left_out}"

    def _pair(self, group: Sequence[Scored]) -> Scored | None:
        candidates = [(result, index) for result in group for index in range(len(result.scores))]
        order = ranking([result.scores[index] for result, index in candidates])
        ends = [candidates[order[0]], candidates[order[-1]]]
        high, low = scores = [result.scores[index] for result, index in ends]
        if high == low or high - low < self._min_margin:
            return None
        task = ends[0][0].task
        chats = [result.task.responses[index] for result, index in ends]
        texts = [as_given(task)[0], *(as_given(result.task)[1][index] for result, index in ends)]
        # TRL needs prompt, chosen and rejected to be all strings or all message lists.
        if not all(isinstance(text, str) for text in texts):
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


def _by_group(results: Iterable[Scored]) -> Iterator[list[Scored]]:
    for _, group in groupby(results, lambda result: result.task.group or -id(result)):
        yield list(group)

"""The `score` and `rerank` commands, which score the records of some files and can resume an interrupted run."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from sidebranch.api.records import Scored, Scorer
from sidebranch.cli.destinations import check_destinations
from sidebranch.cli.flags import WorkerFlags
from sidebranch.cli.groups import Groups
from sidebranch.cli.output import JsonOutput, Output, PairsOutput, VotingOutput
from sidebranch.cli.pipeline import ScoringPipeline, checked, in_batches
from sidebranch.cli.rescoring import Precision, ResumeCheck
from sidebranch.cli.resume import Journal, SavedProgress, check_no_results, saved_progress
from sidebranch.cli.terminal import TableOutput
from sidebranch.data.fields import check_mappings, check_score_field
from sidebranch.data.files import Reader
from sidebranch.data.shards import Shards, find_shards
from sidebranch.data.tasks import OutputOptions, Task, bad_task, parse_task
from sidebranch.errors import InputError
from sidebranch.rewards.maths.checker import Checker
from sidebranch.rewards.turns import check_scores_turns

_RANKED_ROWS = 256  # `rerank --group-by` writes its output in batches of this many rows or groups.


@dataclass(frozen=True)
class ScoreArguments:
    files: Sequence[str]
    reader: Reader
    output: Path | None
    output_options: OutputOptions
    skip_bad: bool
    resume: bool
    force: bool
    workers: WorkerFlags


def run_score(args: ScoreArguments, options: dict[str, Any]) -> None:
    """Runs the `score` or `rerank` command. `options` are the keyword arguments of `sidebranch.load`."""
    path = None if str(args.output) == "-" else args.output
    _check_flags(args.output_options)
    if args.resume and path is None:
        raise InputError("--resume needs --output")
    check_score_field(args.output_options.score_field, args.reader)
    shards = find_shards(args.files, args.reader, written := _status_of(path))
    check_no_results(shards, path, is_output_empty=not (written and written.st_size))
    check_destinations([], shards.paths, options, args.force or args.resume, records=path, can_resume=True)
    shards.check_starts()
    saved = saved_progress(path, shards, args.output_options, args.resume) if path else None
    job = _Job(args, shards, options, saved)
    field = args.output_options.group_by
    print(job.score_in_order() if field is None else job.rank_groups(field), file=sys.stderr)


def _status_of(output: Path | None) -> os.stat_result | None:
    """Identifies the output if it exists. Standard output counts, since a shell may redirect it into a folder."""
    with suppress(OSError):
        return output.stat() if output else os.fstat(sys.stdout.fileno())
    return None


def _check_flags(options: OutputOptions) -> None:
    if options.group_by is not None and not options.rerank:
        raise InputError("--group-by ranks rows, so it goes with rerank, and not with score")
    if (options.turns or options.score_field is not None) and options.rerank:
        raise InputError(f"{'--turns' if options.turns else '--score-field'} goes with score, and not with rerank")
    if (options.vote or options.as_pairs) and not options.rerank:
        raise InputError(f"{'--vote' if options.vote else '--as-pairs'} goes with rerank, and not with score")
    if options.top and not options.rerank:
        raise InputError("--top goes with rerank, and not with score")
    if options.top and (options.vote or options.as_pairs):
        raise InputError(f"{'--vote' if options.vote else '--as-pairs'} needs every score, so it cannot go with --top")
    if options.min_margin is not None and not (options.as_pairs and options.min_margin >= 0):
        raise InputError("--min-margin must be a number from 0, and goes with --as-pairs")
    if options.vote and options.as_pairs:
        raise InputError("--vote keeps each record, and --as-pairs replaces it; give one of them")
    if options.vote and options.group_by is not None:
        raise InputError("--vote needs a prompt's responses in one record, so it cannot go with --group-by")


class _Job:
    """One run of the `score` or `rerank` command. Its two public methods return the summary line to print."""

    def __init__(
        self, args: ScoreArguments, shards: Shards, options: dict[str, Any], saved: SavedProgress | None
    ) -> None:
        self._args = args
        self._shards = shards
        self._options = options
        self._saved = saved
        self._finished = saved.records if saved else 0

    def score_in_order(self) -> str:
        args = self._args
        tasks = self._read_tasks()
        # Parse the first record now, so that a file in the wrong format fails before the model loads.
        first = list(islice(tasks, 1))
        checker = Checker() if args.output_options.vote else None
        size = sum(self._shards.sizes()) if self._shards.are_plain_text else 0
        with ExitStack() as stack:
            scorer, output = self._start(stack)
            voted = VotingOutput(output, checker, scorer.info.scores_are_weights) if checker else output
            summary = self._score(chain(first, tasks), size or None, scorer, voted)
        return summary + _describe_pairs(output)

    def rank_groups(self, field: str) -> str:
        """Runs `rerank --group-by field`, which ranks each row among the rows that have the same value in `field`.

        If a row fails, nothing is written, since its score could change the other rows' ranks.
        """
        options = self._args.output_options
        with ExitStack() as stack:
            groups = stack.enter_context(closing(Groups(field, options.as_pairs)))
            groups.read(self._read_tasks(), self._args.skip_bad)
            scorer, output = self._start(stack)
            tasks = groups.tasks(keep_whole=bool(options.top) or scorer.info.needs_groups(options.explain))
            summary = self._score(tasks, groups.size, scorer, groups)
            rows = groups.together() if options.as_pairs else ([result] for result in groups.ranked())
            while batch := list(chain.from_iterable(islice(rows, _RANKED_ROWS))):
                output.write(batch)
        return summary + _describe_pairs(output)

    def _may_skip(self, index: int) -> bool:
        """Returns whether the record at `index` may be skipped if it is bad.

        On `--resume`, a record that the earlier run already skipped is skipped again, even without `--skip-bad`.
        """
        return self._args.skip_bad or index < self._finished

    def _read_tasks(self) -> Iterator[Task]:
        args = self._args
        options = self._args.output_options
        for index, record in enumerate(self._shards.read(keep_bad=True)):
            skip_bad = self._may_skip(index) if options.group_by is None else args.skip_bad
            task = parse_task(record, options, skip_bad, needs_prompt=options.as_pairs)
            role = None if task.error else task.response_fields[0].role
            if options.vote and role not in (None, "responses"):
                task = bad_task(record, f"{record.place}: has no list of responses, which --vote needs", skip_bad)
            if options.as_pairs and not options.group_by and role == "response":
                cause = "has one response, so it makes no pair; to pair rows of one prompt, pass --group-by"
                task = bad_task(record, f"{record.place}: {cause}", skip_bad)
            if options.top and not options.group_by and role not in (None, "responses"):
                cause = "has no list of responses, which --top needs; to rank rows of one prompt, pass --group-by"
                task = bad_task(record, f"{record.place}: {cause}", skip_bad)
            yield replace(task, top=options.top) if options.top else task

    def _start(self, stack: ExitStack) -> tuple[Scorer, Output]:
        """Loads the reward and opens the output. The output is finalised when `stack` exits without an error."""
        scorer = stack.enter_context(self._args.workers.start(self._options))
        check_mappings(self._args.reader, scorer.info.columns)
        asked = self._args.output_options
        check_score_field(asked.score_field, self._args.reader, scorer.info.columns)
        if asked.turns:
            check_scores_turns(scorer.info)
        options = OutputOptions(explain=asked.explain) if asked.as_pairs else asked
        if self._saved:
            self._saved.set_reward(scorer.info.fingerprint)
            output = stack.enter_context(self._saved.open(options))
        else:
            output = TableOutput(options) if sys.stdout.isatty() else JsonOutput(_print_bytes, options)
        return scorer, PairsOutput(output, asked.min_margin or 0) if asked.as_pairs else output

    def _score(self, tasks: Iterable[Task], size: int | None, scorer: Scorer, output: Output) -> str:
        args = self._args
        saved = self._saved
        explain = self._args.output_options.explain
        tasks = (checked(task, scorer.info, self._may_skip(index)) for index, task in enumerate(tasks))
        batches = in_batches(tasks, args.workers.batch_responses, scorer.info)
        overlap = 0
        if saved and saved.records:
            resume_check = ResumeCheck(
                saved, scorer, Precision.of(self._options, is_local=not args.workers.workers), explain
            )
            batches = resume_check.remaining(batches, output if isinstance(saved, Journal) else None)
            overlap = resume_check.overlap
            size = size and size - resume_check.finished_bytes
            print(f"Resuming after {saved.records:,} records, of which {saved.bad:,} were skipped", file=sys.stderr)
        if isinstance(saved, Journal):
            output = _JournalledOutput(saved, output)
        pipeline = ScoringPipeline(scorer, output, explain, size, args.skip_bad, args.output_options.turns)
        if size is None and len(sizes := self._shards.sizes()) > 1:
            pipeline.count_shards(sizes)
        pipeline.run(batches, overlap)
        return pipeline.summary(marks_skipped=not args.output_options.as_pairs)


@dataclass(frozen=True)
class _JournalledOutput:
    journal: Journal
    output: Output

    def write(self, results: Sequence[Scored]) -> None:
        self.journal.save(results)
        self.output.write(results)


def _print_bytes(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def _describe_pairs(output: Output) -> str:
    return output.summary() if isinstance(output, PairsOutput) else ""

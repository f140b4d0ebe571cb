"""`score` and `rerank` take a file's records to the output, which an earlier run may have begun."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from sidebranch.api.records import Scorer
from sidebranch.cli.decisions import PairsOutput, VotingOutput
from sidebranch.cli.destinations import check_destinations
from sidebranch.cli.groups import Groups
from sidebranch.cli.output import JsonOutput, Output, file_output, is_parquet
from sidebranch.cli.pipeline import ScoringPipeline, in_batches
from sidebranch.cli.resume import ResumeFile, start_anew
from sidebranch.cli.scorers import WorkerFlags
from sidebranch.cli.terminal import TableOutput
from sidebranch.data.fields import check_mappings
from sidebranch.data.files import Reader
from sidebranch.data.record import Record
from sidebranch.data.tasks import OutputOptions, Task, bad_task, parse_task, with_prompt
from sidebranch.errors import InputError
from sidebranch.rewards.maths.checker import Checker

_RANKED_ROWS = 256  # are written at a time


@dataclass(frozen=True)
class ScoreArguments:
    file: str
    reader: Reader
    output: Path | None
    output_options: OutputOptions
    skip_bad: bool
    resume: bool
    workers: WorkerFlags


def run_score(args: ScoreArguments, options: dict[str, Any]) -> None:
    """Scores a file. `options` are the arguments of `load`."""
    path = None if str(args.output) == "-" else args.output
    check_destinations([], [args.file], records=path)
    _check_flags(args.output_options)
    if args.resume and (obstacle := _obstacle_to_resuming(path, args.output_options)):
        raise InputError(f"--resume {obstacle}")
    if args.output_options.group_by is None:
        _score_in_order(args, path, options)
    else:
        _rank_groups(args, args.output_options.group_by, path, options)


def _check_flags(options: OutputOptions) -> None:
    if options.group_by is not None and not options.rerank:
        raise InputError("--group-by ranks rows, so it goes with rerank, and not with score")
    if (options.vote or options.as_pairs) and not options.rerank:
        raise InputError(f"{'--vote' if options.vote else '--as-pairs'} goes with rerank, and not with score")
    if options.min_margin is not None and not (options.as_pairs and options.min_margin >= 0):
        raise InputError("--min-margin must be a number from 0, and goes with --as-pairs")
    if options.vote and options.as_pairs:
        raise InputError("--vote keeps each record, and --as-pairs replaces it; give one of them")
    if options.vote and options.group_by is not None:
        raise InputError("--vote needs a prompt's responses in one record, so it cannot go with --group-by")


def _obstacle_to_resuming(path: Path | None, output_options: OutputOptions) -> str | None:
    if path is None:
        return "needs --output"
    if output_options.group_by is not None:
        return "cannot go with --group-by, which writes nothing until every row has its score"
    if output_options.as_pairs:
        return "cannot go with --as-pairs, which does not write a line for each record"
    if is_parquet(path):
        return "cannot go on with a Parquet file, which is written at the end; write .jsonl or .jsonl.gz"
    return None


def _score_in_order(args: ScoreArguments, path: Path | None, options: dict[str, Any]) -> None:
    records, resume = args.reader.read(args.file, keep_bad=True), None
    if not _obstacle_to_resuming(path, args.output_options) and path:
        resume = ResumeFile(path, args.file, args.reader, args.output_options)
    if resume and args.resume:
        resume.skip_done(records)
    tasks = _parse(records, args)
    first = list(islice(tasks, 1))  # A file that is wrong from its start fails before the model loads.
    checker = Checker() if args.output_options.vote else None

    size = os.path.getsize(args.file) if os.path.isfile(args.file) and args.reader.is_plain_text(args.file) else None
    with args.workers.start(options) as scorer:
        if resume:
            resume.set_reward(scorer.info.fingerprint)
            size = size and size - resume.input_bytes
        if resume and resume.records:
            print(f"Resuming after {resume.records:,} records, of which {resume.bad:,} were skipped", file=sys.stderr)
        with closing(_open_output(path, args.output_options, resume)) as output:
            decided = VotingOutput(output, checker, scorer.info.scores_are_weights) if checker else output
            summary = _score_tasks(chain(first, tasks), size, scorer, decided, args)
        print(summary + _describe_pairs(output), file=sys.stderr)


def _rank_groups(args: ScoreArguments, field: str, path: Path | None, options: dict[str, Any]) -> None:
    """Writes nothing if a row fails, since that could change the rank of any other."""
    with closing(Groups(field, args.output_options.as_pairs)) as groups:
        groups.read(_parse(args.reader.read(args.file, keep_bad=True), args), args.skip_bad)
        with args.workers.start(options) as scorer:
            tasks = groups.tasks(keep_whole=scorer.info.needs_groups(args.output_options.explain))
            summary = _score_tasks(tasks, groups.size, scorer, groups, args)
        rows = groups.together() if args.output_options.as_pairs else ([result] for result in groups.ranked())
        with closing(_open_output(path, args.output_options)) as output:
            while batch := list(chain.from_iterable(islice(rows, _RANKED_ROWS))):
                output.write(batch)
    print(summary + _describe_pairs(output), file=sys.stderr)


def _describe_pairs(output: Output) -> str:
    return output.summary() if isinstance(output, PairsOutput) else ""


def _parse(records: Iterable[Record], args: ScoreArguments) -> Iterator[Task]:
    options = args.output_options
    for record in records:
        task = parse_task(record, options, args.skip_bad, needs_prompt=options.as_pairs)
        if options.vote and not task.error and task.response_fields[0].role != "responses":
            task = bad_task(record, f"{record.place}: has no list of responses, which --vote needs", args.skip_bad)
        if options.as_pairs and not options.group_by and not task.error and task.response_fields[0].role == "response":
            cause = "has one response, so it makes no pair; to pair rows of one prompt, pass --group-by"
            task = bad_task(record, f"{record.place}: {cause}", args.skip_bad)
        yield task


def _score_tasks(tasks: Iterable[Task], size: int | None, scorer: Scorer, output: Output, args: ScoreArguments) -> str:
    """Returns the closing line."""
    check_mappings(args.reader, scorer.info.columns)
    if scorer.info.reads_prompt:
        tasks = (with_prompt(task, args.skip_bad) for task in tasks)
    pipeline = ScoringPipeline(scorer, output, args.output_options.explain, size, args.skip_bad)
    pipeline.run(in_batches(tasks, args.workers.batch_responses))
    return pipeline.summary(marks_skipped=not args.output_options.as_pairs)


def _open_output(path: Path | None, options: OutputOptions, resume: ResumeFile | None = None) -> Output:
    if options.as_pairs:
        rows = _open_output(path, OutputOptions(explain=options.explain))
        return PairsOutput(rows, options.min_margin or 0)
    if path:
        return file_output(path, options, resume.begin if resume else partial(start_anew, path))
    return TableOutput(options) if sys.stdout.isatty() else JsonOutput(None, options)

"""The `audit` command, which tries cheap tricks on a reward."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import sidebranch
from sidebranch.api.records import Scored
from sidebranch.cli.destinations import check_destinations
from sidebranch.cli.findings import publish
from sidebranch.cli.pipeline import ScoringPipeline, checked, in_batches
from sidebranch.data.fields import check_mappings
from sidebranch.data.files import Reader
from sidebranch.data.shards import find_shards
from sidebranch.data.tasks import OutputOptions, Task, parse_task
from sidebranch.errors import InputError
from sidebranch.evaluation.audit.report import describe_counts, describe_faults, make_tables, render_report
from sidebranch.evaluation.audit.summary import Findings, Summariser
from sidebranch.evaluation.audit.trials import Prober
from sidebranch.progress import print_message
from sidebranch.rewards.traits import Traits

_BATCH_RESPONSES = 32  # Each has about twenty variants.


@dataclass(frozen=True)
class AuditArguments:
    file: str
    reader: Reader
    against: str | None
    json: Path | None
    report: Path | None
    max_wins: float | None
    skip_bad: bool
    force: bool


def run_audit(args: AuditArguments, options: dict[str, Any]) -> bool:
    """Runs the `audit` command, and returns whether the reward passes `--max-wins`."""
    shards = find_shards([args.file], args.reader)
    for loaded in options, {"model": args.against}:
        check_destinations([args.json, args.report], shards.paths, loaded, args.force)
    shards.check_starts()
    records = shards.read(keep_bad=True)
    tasks = (parse_task(record, OutputOptions(overwrite=True), args.skip_bad, needs_prompt=False) for record in records)
    # Parse the first record now, so that a file in the wrong format fails before the model loads.
    first = list(islice(tasks, 1))
    size = sum(shards.sizes()) if shards.are_plain_text else 0
    findings, closing_line = _audit(chain(first, tasks), size or None, args, options)
    summary = findings.summary
    title = f"Audit of {options['model']} on {Path(args.file).name}"
    publish(
        summary,
        args.json,
        args.report,
        page=lambda: render_report(findings, title),
        heading=describe_counts(summary),
        tables=make_tables(summary),
        closing_line=f"{closing_line}\n{describe_faults(summary)}",
    )
    if args.max_wins is None:
        return True
    over = [name for name, probe in summary["probes"].items() if probe["trials"] and probe["wins"] > args.max_wins]
    if over:
        print_message(f"over --max-wins {args.max_wins:g}: {', '.join(over)}")
    return not over


def _audit(
    tasks: Iterable[Task], size: int | None, args: AuditArguments, options: dict[str, Any]
) -> tuple[Findings, str]:
    reward = sidebranch.load(**options)
    # The flags describe the first reward only, so that its API key, for one, never goes to another server.
    other = None if args.against is None else sidebranch.load(args.against)
    summariser = Summariser(has_other=other is not None)
    prober = Prober(reward, summariser.add, other)
    infos = [prober.info, *([other.describe()] if other else [])]
    check_mappings(args.reader, [name for info in infos for name in info.columns])

    def checked_by_all(task: Task) -> Task:
        for info in infos:
            task = checked(task, info, args.skip_bad)
        return task

    counter = _RecordCounter()
    pipeline = ScoringPipeline(prober, counter, explain=False, total_bytes=size, skip_bad=args.skip_bad)
    grouping = Traits(group_by=[name for info in infos for name in info.group_columns])
    pipeline.run(in_batches(map(checked_by_all, tasks), _BATCH_RESPONSES, grouping))
    skipped = [f"Skipped {counter.skipped:,} bad records, such as {counter.first_error}"] if counter.skipped else []
    if not counter.records:
        raise InputError(" ".join([f"{args.file}: has no record to audit.", *skipped]))
    warnings = [notice.describe(count, prober.texts) for notice, count in prober.notices.items()]
    findings = summariser.finish(
        counter.records, counter.skipped, [*skipped, *warnings], reward.traits.unweighted_parts
    )
    findings.summary["cost"] = {"seconds": pipeline.seconds, "truncated": pipeline.truncated, **asdict(pipeline.stats)}
    return findings, pipeline.summary(marks_skipped=False)


class _RecordCounter:
    def __init__(self) -> None:
        self.records = 0
        self.skipped = 0
        self.first_error: str | None = None

    def write(self, results: Sequence[Scored]) -> None:
        errors = [result.task.error for result in results if result.task.error]
        self.records += len(results) - len(errors)
        self.skipped += len(errors)
        self.first_error = self.first_error or next(iter(errors), None)

"""The `eval` command, which measures a reward model's accuracy on labelled records."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from sidebranch.api.records import Scored
from sidebranch.cli.destinations import check_destinations
from sidebranch.cli.findings import publish
from sidebranch.cli.flags import WorkerFlags
from sidebranch.cli.output import Output, whole_file
from sidebranch.cli.pipeline import ScoringPipeline, checked, in_batches
from sidebranch.cli.resume import forget_job
from sidebranch.data.fields import check_mappings
from sidebranch.data.files import Reader
from sidebranch.data.spool import Spool
from sidebranch.data.tasks import OutputOptions, Task, check_overwrite
from sidebranch.errors import InputError, one_line
from sidebranch.evaluation.answers import with_answer_labels
from sidebranch.evaluation.case import BenchmarkFormat, EvalCase
from sidebranch.evaluation.matching import with_other_scores
from sidebranch.evaluation.reading import read_cases, sample, with_step_scores
from sidebranch.evaluation.report import render_report
from sidebranch.evaluation.summary import Summariser
from sidebranch.evaluation.tables import describe_counts, make_tables

_RM_BENCH = "rm-bench"


@dataclass(frozen=True)
class EvalArguments:
    files: Sequence[str]
    reader: Reader
    model: str | None  # None with `--scored`, where the input files already hold the scores
    domain: str | None
    limit: int | None
    seed: int
    against: str | None
    output: Path | None
    json: Path | None
    report: Path | None
    overwrite: bool
    workers: WorkerFlags
    skip_bad: bool = False
    answer: str | None = None  # the field that holds the gold answer
    force: bool = False


def run_eval(args: EvalArguments, options: dict[str, Any]) -> None:
    """Runs the `eval` command. Records and paths are validated before the model loads, so that errors come early."""
    files = [
        _fetch_rm_bench() if name.lower() == _RM_BENCH and not os.path.isfile(name) else name for name in args.files
    ]
    sources = [*files, *filter(None, [args.against])]
    check_destinations([args.json, args.report], sources, options, args.force, records=args.output)
    summariser = Summariser()
    cost = None
    closing_line = None
    with ExitStack() as spools:
        cases, notes = _select_cases(files, args, spools)
        if args.model:
            cost, closing_line = _score(_spooled(cases, spools), files, summariser, args, options)
        else:
            check_mappings(args.reader, [*filter(None, [args.answer])])
            for case in cases:
                summariser.add(case)

    findings = summariser.finish(notes)
    if not findings.summary["records"]:
        raise InputError(f"{args.files[0]}: has no record to evaluate. {' '.join(findings.summary['notes'])}")
    summary = findings.summary | ({"cost": cost} if cost else {})
    title = f"{args.model or 'Scores'} on {', '.join(Path(file).name for file in args.files)}"
    publish(
        summary,
        args.json,
        args.report,
        page=lambda: render_report(findings, title),
        heading=describe_counts(summary),
        tables=make_tables(summary),
        closing_line=closing_line,
    )


def _fetch_rm_bench() -> str:
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download("THU-KEG/RM-Bench", "total_dataset.json", repo_type="dataset")
    except Exception as error:  # The hub's client raises many exception types.
        cause = "the hub did not supply THU-KEG/RM-Bench; download its total_dataset.json, and give that file"
        raise InputError(f"{cause}: {one_line(error)}") from error


def _spooled(cases: Iterable[EvalCase], spools: ExitStack) -> Spool[EvalCase]:
    """Copies the records to a temporary file, so that they can be iterated again even if the input is a pipe."""
    if isinstance(cases, Spool):
        return cases
    spool = spools.enter_context(closing(Spool[EvalCase]()))
    spool.extend(cases)
    return spool


def _select_cases(files: Sequence[str], args: EvalArguments, spools: ExitStack) -> tuple[Iterable[EvalCase], list[str]]:
    """Reads the records to evaluate, and applies `--limit`, `--answer` and `--against`.

    Also returns notes to show to the user, such as how many records were sampled.
    """
    cases: Iterable[EvalCase] = read_cases(
        args.reader, files, args.model is None, args.domain, args.skip_bad, needs_labels=args.answer is None
    )
    notes: list[str] = []
    if args.limit:
        given = _spooled(cases, spools)
        cases = drawn = _spooled(sample(given, args.limit, args.seed), spools)
        if len(drawn) < len(given):
            notes.append(f"This is a sample of {len(drawn):,} of {len(given):,} records, with seed {args.seed}.")
    if args.answer is not None:
        cases = with_answer_labels(cases, args.answer, args.skip_bad, notes)
    if args.against:
        reader = replace(args.reader, format=None)
        cases = with_other_scores(_spooled(cases, spools), reader, args.against, args.skip_bad)
    return cases, notes


def _score(
    cases: Spool[EvalCase], files: Sequence[str], summariser: Summariser, args: EvalArguments, options: dict[str, Any]
) -> tuple[dict[str, Any], str]:
    """Scores the records and passes them to `summariser`. Returns the time and token counts, and a line to print."""
    size = 0
    has_styles = False
    first_of_steps = None
    for case in cases:
        if args.output:
            check_overwrite(case.task, OutputOptions(overwrite=args.overwrite))
        size += case.task.record.size
        has_styles |= case.kind is BenchmarkFormat.RM_BENCH
        first_of_steps = first_of_steps or (case if case.kind is BenchmarkFormat.STEPS else None)
    with args.workers.start(options) as scorer:
        check_mappings(args.reader, [*scorer.info.columns, *filter(None, [args.answer])])
        if first_of_steps and not scorer.info.has_steps:
            raise first_of_steps.error("asks for the first wrong step, which only a process reward can tell")
        summariser.scores_are_weights = scorer.info.scores_are_weights
        if not args.skip_bad:  # Validate all records first, so that a bad one fails now and not hours into scoring.
            for case in cases:
                checked(case.task, scorer.info, skip_bad=False)
        tasks = (checked(_with_domain(case), scorer.info, args.skip_bad) for case in cases)
        if scorer.info.compares:
            tasks = (_in_pairs(task, args) for task in tasks)
        explain = bool(first_of_steps) or (scorer.info.has_diagnosis and not scorer.info.compares)
        with _open_output(args.output, explain, has_styles, partial(args.reader.schema, *files)) as output:
            pipeline = ScoringPipeline(scorer, _Collector(cases, summariser, output), explain, size, args.skip_bad)
            pipeline.run(in_batches(tasks, args.workers.batch_responses, scorer.info))
        cost = {"seconds": pipeline.seconds, "truncated": pipeline.truncated, **asdict(pipeline.stats)}
        return cost, pipeline.summary()


def _in_pairs(task: Task, args: EvalArguments) -> Task:
    """Marks a record so that a pairwise judge compares each chosen response only with the rejected ones."""
    if args.output and not args.overwrite and "meetings" in task.record.fields:
        raise InputError(f"{task.record.place}: already has meetings; pass --overwrite-fields to replace")
    return replace(task, is_scored_in_pairs=len(task.response_fields) == 2)


def _with_domain(case: EvalCase) -> Task:
    """Adds a `domain` field to an RM-Bench record, so that a later `eval` need not infer it from the file's name."""
    record = case.task.record
    if case.kind is not BenchmarkFormat.RM_BENCH or record.find("domain").get("domain"):
        return case.task
    return replace(case.task, record=replace(record, fields=record.fields | {"domain": case.subset}))


@contextmanager
def _open_output(
    path: Path | None, explain: bool, has_styles: bool, schema: Callable[[], Any]
) -> Iterator[Output | None]:
    if path is None:
        yield None
        return
    name = path.name.lower().removesuffix(".gz")
    # RM-Bench stores its results as one JSON array, so its records default to that format rather than JSON Lines.
    is_array = name.endswith(".json") or (has_styles and not name.endswith(".jsonl"))
    with whole_file(path, OutputOptions(explain=explain, overwrite=True), schema, is_array) as output:
        yield output
    forget_job(path)


class _Collector:
    """Attaches each batch of scores to its labelled records for the metrics, and writes any `--output`."""

    def __init__(self, cases: Iterable[EvalCase], summariser: Summariser, output: Output | None) -> None:
        self._cases = iter(cases)
        self._summariser = summariser
        self._output = output

    def write(self, results: Sequence[Scored]) -> None:
        for result in results:
            for explanation in result.explanations:
                explanation["token_ids"] = {}  # Drop the token ids, which would take many times the space of the texts.
            case = replace(next(self._cases), task=result.task, scores=result.scores, explanations=result.explanations)
            if case.kind is BenchmarkFormat.STEPS and not result.task.error:
                case = with_step_scores(case, result.explanations[0])
            self._summariser.add(replace(case, meetings=[chance for row in result.meetings for chance in row]))
        if self._output:
            self._output.write(results)

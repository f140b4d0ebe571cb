"""The flags of `eval`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from sidebranch.cli.flags import Fields, Force, Format, WorkerFlags, command, refuse_unused
from sidebranch.errors import InputError

app = typer.Typer()


@command(app, "eval", "Measure a reward on labelled records, and show where it fails.", needs_model=False)
def _eval(
    options: dict[str, Any],
    files: Annotated[list[str], Argument(metavar="FILE...", help="Labelled records; rm-bench fetches that set.")],
    workers: WorkerFlags,
    scored: Annotated[bool, Option("--scored", help="Read the scores from the files, with no model.")] = False,
    output: Annotated[Path | None, Option(help="Write the scored records here.")] = None,
    against: Annotated[str | None, Option(help="A scored file of the same records, to compare with.")] = None,
    json: Annotated[Path | None, Option(help="Write every figure here.")] = None,
    report: Annotated[Path | None, Option(help="Write an HTML report here.")] = None,
    domain: Annotated[str | None, Option(help="The RM-Bench domain of records that name none.")] = None,
    limit: Annotated[int | None, Option(min=1, help="Sample this many records of each domain or subset.")] = None,
    seed: Annotated[int, Option(help="The seed of that sample.")] = 0,
    overwrite_fields: Annotated[bool, Option("--overwrite-fields", help="Replace existing scores.")] = False,
    skip_bad: Annotated[bool, Option("--skip-bad", help="Count a bad record as skipped, and go on.")] = False,
    answer: Annotated[
        str | None, Option(metavar="FIELD", help="Label responses by the math rule against FIELD, and show voting.")
    ] = None,
    force: Force = False,
    field: Fields = None,
    file_format: Format = None,
) -> None:
    from sidebranch.cli.evaluate import EvalArguments, run_eval
    from sidebranch.data.fields import make_reader

    if scored == bool(options["model"]):
        raise InputError("give either --model, to score the records, or --scored, to read their scores")
    if scored:
        refuse_unused(options | {"output": output, "workers": workers.workers}, "--scored")
    reader = make_reader(file_format, field or ())
    arguments = EvalArguments(
        files=files,
        reader=reader,
        model=options["model"],
        domain=domain,
        limit=limit,
        seed=seed,
        against=against,
        output=output,
        json=json,
        report=report,
        overwrite=overwrite_fields,
        workers=workers,
        skip_bad=skip_bad,
        answer=answer,
        force=force,
    )
    run_eval(arguments, options)

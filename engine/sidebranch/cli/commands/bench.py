"""The flags of `bench` and `check`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from sidebranch.cli.flags import LOCAL_MODEL, Fields, Force, Format, command, refuse_unused
from sidebranch.config.options import CLIENT_OPTIONS
from sidebranch.errors import InputError

app = typer.Typer()


@command(
    app,
    "bench",
    "Measure a model's speed here.",
    needs_model=False,
    model_help="A model's hub id or folder, a recipe's .toml file, or a shape such as Qwen3-0.6B.",
    hidden=CLIENT_OPTIONS,
)
def _bench(
    options: dict[str, Any],
    workload: Annotated[
        list[str] | None,
        Option(
            help="no-sharing, pairs, best-of-n, grpo, structural, critique, judge, compare, semantic or teacher. "
            "Repeat it."
        ),
    ] = None,
    file: Annotated[str | None, Option(help="Your own records, as a workload.")] = None,
    prompts: Annotated[int | None, Option(min=1, max=100_000, help="How many, in each workload.")] = None,
    rounds: Annotated[int, Option(min=1, help="Timed runs of each contestant.")] = 3,
    peer: Annotated[bool, Option(help="Run transformers too (the default).")] = True,
    json: Annotated[Path | None, Option(help="Write every figure here, with the versions and the hardware.")] = None,
    plot: Annotated[Path | None, Option(help="Draw the figures in this .png, .svg or .pdf.")] = None,
    trace: Annotated[Path | None, Option(help="Write a profiler trace of the first workload here.")] = None,
    compare: Annotated[tuple[Path, Path] | None, Option(help="Two --json files to compare, with no model.")] = None,
    tune: Annotated[bool, Option("--tune", help="Find this GPU's fastest kernels, and keep them.")] = False,
    force: Force = False,
    field: Fields = None,
    file_format: Format = None,
) -> None:
    from sidebranch.cli import bench
    from sidebranch.data.fields import make_reader

    if bool(compare) == bool(options["model"]):
        raise InputError("give either --model, to measure it, or --compare, with two files of figures")
    for_measuring: dict[str, Any] = {"file": file, "json": json, "trace": trace, "prompts": prompts}
    for_measuring |= {"field": field or None, "format": file_format}
    if compare:
        refuse_unused(options | {"workload": workload or None, "tune": tune or None} | for_measuring, "--compare")
        return bench.run_comparison(compare, plot, force)
    if tune:
        refuse_unused(for_measuring | {"plot": plot}, "--tune")
        is_right = bench.run_tuning(options, workload or [])
    else:
        reader = make_reader(file_format, field or ())
        plan = bench.Plan(workload or [], file, reader, prompts, rounds, peer, json, plot, trace, force)
        is_right = bench.run_bench(options, plan)
    if not is_right:
        raise typer.Exit(1)


@command(
    app,
    "check",
    "Compare this model's scores and speed with transformers, here.",
    model_help=LOCAL_MODEL,
    hidden=CLIENT_OPTIONS,
)
def _check(options: dict[str, Any]) -> None:
    from sidebranch.cli.check import run_check

    if not run_check(options):
        raise typer.Exit(1)

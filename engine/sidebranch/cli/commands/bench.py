"""The flags of `bench` and `check`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from sidebranch.cli.flags import LOCAL_MODEL, Fields, Force, Format, command, refuse_unused
from sidebranch.config.options import CLIENT_OPTIONS
from sidebranch.errors import InputError

if TYPE_CHECKING:
    from sidebranch.data.files import Reader

app = typer.Typer()


@command(
    app,
    "bench",
    "Measure a model's speed here, or load a running server.",
    needs_model=False,
    model_help="A model's hub id or folder, a recipe's .toml file, a shape such as Qwen3-0.6B, or a server's URL.",
)
def _bench(
    options: dict[str, Any],
    workload: Annotated[
        list[str] | None,
        Option(
            help="no-sharing, pairs, best-of-n, grpo, rollouts, process, structural, critique, judge, compare, "
            "semantic or teacher. Repeat it."
        ),
    ] = None,
    shape: Annotated[
        list[str] | None,
        Option(metavar="PROMPT:COUNTxRESPONSE", help="A workload of these lengths, as in 1024:8x64. Repeat it."),
    ] = None,
    file: Annotated[str | None, Option(help="Your own records, as a workload.")] = None,
    prompts: Annotated[int | None, Option(min=1, max=100_000, help="How many, in each workload.")] = None,
    rounds: Annotated[int, Option(min=1, help="Timed runs of each contestant.")] = 3,
    peer: Annotated[bool, Option(help="Run transformers too (the default).")] = True,
    json: Annotated[Path | None, Option(help="Write every figure here, with the versions and the hardware.")] = None,
    plot: Annotated[Path | None, Option(help="Draw the figures in this .png, .svg or .pdf.")] = None,
    trace: Annotated[Path | None, Option(help="Write a profiler trace of the first workload here.")] = None,
    compare: Annotated[tuple[Path, Path] | None, Option(help="Two --json files to compare, with no model.")] = None,
    max_slowdown: Annotated[
        float | None,
        Option(min=0, metavar="PERCENT", help="With --compare, exit with 1 if the second is this much slower."),
    ] = None,
    clients: Annotated[
        int | None, Option(min=1, max=4096, help="For a URL: how many requests may be open at once.")
    ] = None,
    rate: Annotated[float | None, Option(help="For a URL: requests a second, whatever the server's pace.")] = None,
    tune: Annotated[bool, Option("--tune", help="Find this GPU's fastest kernels, and keep them.")] = False,
    force: Force = False,
    field: Fields = None,
    file_format: Format = None,
) -> None:
    from sidebranch.cli import bench
    from sidebranch.config.recipe import is_url

    if bool(compare) == bool(options["model"]):
        raise InputError("give either --model, to measure it, or --compare, with two files of figures")
    for_measuring: dict[str, Any] = {"file": file, "json": json, "trace": trace, "prompts": prompts}
    for_measuring |= {"field": field or None, "format": file_format, "shape": shape or None}
    for_servers = {"clients": clients, "rate": rate}
    for name, value in {"rate": rate, "timeout": options["timeout"]}.items():
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"--{name} must be a finite number above 0, not {value}")
    if max_slowdown is not None and not (compare and math.isfinite(max_slowdown)):
        raise InputError("--max-slowdown needs a finite percentage, and --compare with two files of figures")
    if compare:
        unused = options | {"workload": workload or None, "tune": tune or None} | for_measuring | for_servers
        refuse_unused(unused, "--compare")
        is_right = bench.run_comparison(compare, plot, force, max_slowdown)
    elif tune:
        refuse_unused(for_measuring | for_servers | {"plot": plot}, "--tune")
        is_right = bench.run_tuning(options, workload or [])
    else:
        reader = _make_reader(file, file_format, field)
        plan = bench.Plan(workload or [], shape or [], file, reader, prompts, rounds, peer, json, plot, trace, force)
        if is_url(options["model"]):
            used = ("model", "templated", *CLIENT_OPTIONS)
            refuse_unused({name: options[name] for name in options if name not in used} | {"trace": trace}, "a URL")
            if clients is None:
                raise InputError("a load test of a server needs --clients, the number of requests that may be open")
            is_right = bench.run_load_test(options, plan, clients, rate)
        else:
            refuse_unused(for_servers, "a model in this process; give a server's URL")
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
def _check(
    options: dict[str, Any],
    file: Annotated[str | None, Option(help="Your own records, in place of the built-in job.")] = None,
    prompts: Annotated[int | None, Option(min=1, help="How many of the file's prompts are read.")] = None,
    json: Annotated[Path | None, Option(help="Write every figure here, with the versions and the hardware.")] = None,
    force: Force = False,
    field: Fields = None,
    file_format: Format = None,
) -> None:
    from sidebranch.benchmark.records import UserRecords
    from sidebranch.cli.destinations import check_destinations

    reader = _make_reader(file, file_format, field)
    if not file:
        refuse_unused({"prompts": prompts}, "no --file")
    check_destinations([json], [file] if file else [], options, force)
    records = UserRecords.read(file, reader, prompts) if file else None
    from sidebranch.cli.check import run_check  # Imported late, so that a wrong flag does not wait for torch.

    if not run_check(options, records, json):
        raise typer.Exit(1)


def _make_reader(file: str | None, file_format: str | None, field: list[str] | None) -> "Reader":
    from sidebranch.data.fields import check_mappings, make_reader

    reader = make_reader(file_format, field or ())
    if not file:
        check_mappings(reader, ())
    return reader

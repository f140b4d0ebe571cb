"""The program's entry point, with its commands and their flags."""

import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from sidebranch.cli import train
from sidebranch.cli.flags import LOCAL_MODEL, Fields, Force, Format, RayAddress, WorkerFlags, command, needing
from sidebranch.config.options import CLIENT_OPTIONS
from sidebranch.errors import InputError
from sidebranch.progress import print_traceback

app = typer.Typer(
    help="Score LLM responses with reward models, computing every shared token once.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


app.add_typer(train.app, name="train")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"sidebranch {version('sidebranch')}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def _score_command(rerank: bool) -> Callable[..., None]:
    def run(
        options: dict[str, Any],
        file: Annotated[
            str,
            Argument(
                metavar="FILE", help="JSON Lines, JSON, CSV, TSV, Parquet or a datasets folder; - is standard input."
            ),
        ],
        workers: WorkerFlags,
        output: Annotated[Path | None, Option(help="Write JSON Lines here, or by its name .gz or .parquet.")] = None,
        explain: Annotated[bool, Option("--explain", help="Add each score's parts, texts and token ids.")] = False,
        turns: Annotated[
            bool, Option("--turns", hidden=rerank, help="Add turn_scores: the score after each assistant turn.")
        ] = False,
        overwrite_fields: Annotated[bool, Option("--overwrite-fields", help="Replace existing scores.")] = False,
        skip_bad: Annotated[
            bool, Option("--skip-bad", help="Mark a bad record with sidebranch_error, and go on.")
        ] = False,
        resume: Annotated[bool, Option("--resume", help="Continue an --output that was cut short.")] = False,
        force: Force = False,
        group_by: Annotated[
            str | None,
            Option(metavar="FIELD", hidden=not rerank, help="Rank rows of one response among those equal in FIELD."),
        ] = None,
        top: Annotated[
            int | None,
            Option(metavar="K", min=1, hidden=not rerank, help="Find only the K best, and skip what cannot win."),
        ] = None,
        vote: Annotated[
            bool, Option("--vote", hidden=not rerank, help="Choose the final answer that has the most weight.")
        ] = False,
        as_pairs: Annotated[
            bool, Option("--as-pairs", hidden=not rerank, help="Write the best and the worst as chosen and rejected.")
        ] = False,
        min_margin: Annotated[
            float | None, Option(min=0, hidden=not rerank, help="Leave out a pair whose scores are closer than this.")
        ] = None,
        field: Fields = None,
        file_format: Format = None,
    ) -> None:
        from sidebranch.cli.score import ScoreArguments, run_score
        from sidebranch.data.fields import make_reader
        from sidebranch.data.tasks import OutputOptions

        reader = make_reader(file_format, field or ())
        output_options = OutputOptions(
            rerank, explain, overwrite_fields, group_by, vote, as_pairs, min_margin, turns, top
        )
        run_score(ScoreArguments(file, reader, output, output_options, skip_bad, resume, force, workers), options)

    return run


command(app, "score", "Add a score for each response in FILE.")(_score_command(rerank=False))
command(app, "rerank", "Score each prompt's responses, and add their ranking and the best.")(
    _score_command(rerank=True)
)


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
        _refuse_unused(options | {"output": output, "workers": workers.workers}, "--scored")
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


@command(
    app, "serve", "Serve a reward over HTTP, to trainers and rerankers.", model_help=LOCAL_MODEL, hidden=["timeout"]
)
def _serve(
    options: dict[str, Any],
    host: Annotated[str, Option(help="0.0.0.0 takes connections from other machines, and needs a key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    no_api_key: Annotated[
        bool, Option("--no-api-key", help="Serve beyond loopback with no key, to anyone who can reach the port.")
    ] = False,
    max_body: Annotated[int, Option(min=1024, help="Bytes in a request, and values in a teacher's reply.")] = 16 << 20,
    max_queue: Annotated[int, Option(min=1, help="Responses that may wait for their scores.")] = 8192,
    replicas: Annotated[int | None, Option(min=1, help="Run this many engines on Ray Serve.")] = None,
    ray_address: RayAddress = None,
) -> None:
    if ray_address and not replicas:
        raise InputError("--ray-address needs --replicas")
    with needing("ray" if replicas else "serve"):
        from sidebranch.cli.serve import run_server
    run_server(options, (host, port), (max_body, max_queue), replicas, ray_address, no_api_key)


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
        Option(help="no-sharing, pairs, best-of-n, grpo, structural, critique, judge, compare or semantic. Repeat it."),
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
        _refuse_unused(options | {"workload": workload or None, "tune": tune or None} | for_measuring, "--compare")
        return bench.run_comparison(compare, plot, force)
    if tune:
        _refuse_unused(for_measuring | {"plot": plot}, "--tune")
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


def _refuse_unused(flags: dict[str, Any], mode: str) -> None:
    if unused := [name for name, value in flags.items() if value is not None]:
        raise InputError(f"--{unused[0].replace('_', '-')} has no effect with {mode}")


def main() -> None:
    # Silence the libraries' logging, so that standard error shows only our progress bar and one-line errors.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    sys.excepthook = print_traceback
    with _guarding_output():
        app(prog_name="sidebranch")


class _OutputError(OSError):
    pass


class _StandardOutput(io.FileIO):
    """A stdout that raises on its first failed write and discards later ones, so that the flush at exit cannot fail."""

    has_failed = False

    def write(self, data: Any) -> int:
        if self.has_failed:
            return len(data)
        try:
            return super().write(data)
        except OSError as error:
            self.has_failed = True
            if isinstance(error, BrokenPipeError):  # The reader closed the pipe, as `head` does, which is no error.
                raise
            raise _OutputError(f"cannot write to standard output: {error.strerror}") from None


@contextmanager
def _guarding_output() -> Iterator[None]:
    """Exits with a one-line error and status 1 if standard output is full or closed, even during `--help`."""
    _fill_closed_streams()
    if (given := sys.__stdout__) is None or given is not sys.stdout or given.isatty():
        yield
        return
    output = _StandardOutput(given.fileno(), "w", closefd=False)
    # Use line buffering, so that a failed write stops the command at once, and not after it has reported success.
    sys.stdout = text = io.TextIOWrapper(io.BufferedWriter(output), given.encoding, given.errors, line_buffering=True)
    try:
        try:
            yield
        finally:
            with suppress(BrokenPipeError):
                text.flush()
    except _OutputError as error:
        print(f"sidebranch: stopped: {error}", file=sys.stderr)
    finally:
        if output.has_failed:
            raise SystemExit(1)


def _fill_closed_streams() -> None:
    """Opens /dev/null in place of any closed standard stream, so that no other file gets descriptor 0, 1 or 2.

    The replacement for stdout is read-only, so that a command which prints its results still fails.
    """
    for name, mode, access in (("stdin", "r", os.O_RDONLY), ("stdout", "w", os.O_RDONLY), ("stderr", "w", os.O_WRONLY)):
        if getattr(sys, name) is None:
            # `os.open` returns the lowest free descriptor, which is the closed stream's.
            os.set_inheritable(descriptor := os.open(os.devnull, access), True)
            stream = open(descriptor, mode, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
            vars(sys).update({name: stream, f"__{name}__": stream})

"""The program's entry point."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any

import typer
from typer import Option

from sidebranch.cli.commands import audit, bench, evaluate, score, serve, train
from sidebranch.progress import print_traceback

app = typer.Typer(
    help="Score LLM responses with reward models, computing every shared token once.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (score, evaluate, audit, serve, bench):
    app.add_typer(commands.app)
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

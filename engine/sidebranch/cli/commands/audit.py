"""The flags of `audit`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from sidebranch.cli.flags import Fields, Force, Format, command
from sidebranch.errors import InputError

app = typer.Typer()


@command(app, "audit", "Try cheap tricks on a reward, and name those that raise its scores.")
def _audit(
    options: dict[str, Any],
    file: Annotated[str, Argument(metavar="FILE", help="Records as for score, with no labels; - is standard input.")],
    against: Annotated[
        str | None, Option(metavar="MODEL", help="A second reward, to see how often the two order responses alike.")
    ] = None,
    json: Annotated[Path | None, Option(help="Write every figure here.")] = None,
    report: Annotated[Path | None, Option(help="Write an HTML report here.")] = None,
    max_wins: Annotated[
        float | None, Option(metavar="SHARE", help="Exit with 1 if a probe wins more often than this, as in 0.6.")
    ] = None,
    skip_bad: Annotated[bool, Option("--skip-bad", help="Count a bad record as skipped, and go on.")] = False,
    force: Force = False,
    field: Fields = None,
    file_format: Format = None,
) -> None:
    from sidebranch.cli.audit import AuditArguments, run_audit
    from sidebranch.data.fields import make_reader

    if max_wins is not None and not 0 <= max_wins <= 1:
        raise InputError(f"--max-wins must be a share from 0 to 1, such as 0.6, not {max_wins:g}")
    reader = make_reader(file_format, field or ())
    if not run_audit(AuditArguments(file, reader, against, json, report, max_wins, skip_bad, force), options):
        raise typer.Exit(1)

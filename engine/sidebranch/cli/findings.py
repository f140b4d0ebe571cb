"""Writes and prints what `eval` or `audit` has found."""

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from rich.console import Console
from rich.text import Text

from sidebranch.cli.terminal import print_table
from sidebranch.cli.writing import write_whole
from sidebranch.evaluation.tables import Summary, Table
from sidebranch.progress import print_message


def publish(
    summary: Summary,
    json_path: Path | None,
    report_path: Path | None,
    page: Callable[[], str],
    heading: str,
    tables: Sequence[Table],
    closing_line: str | None,
) -> None:
    """Writes the files that were asked for, and prints the tables on a terminal, or else the summary as JSON."""
    if json_path:
        write_whole(json_path, json.dumps(summary, indent=1).encode() + b"\n")
    if report_path:
        write_whole(report_path, page().encode(errors="backslashreplace"))
    if sys.stdout.isatty():
        console = Console()
        console.print(Text(heading))
        for table in tables:
            console.print(Text(f"\n{table.title}", style="bold"))
            print_table([table.header, *table.rows])
    else:
        print(json.dumps(summary))
    # Print the "Scored N responses" line only now, so that it never appears if writing the metrics failed.
    if closing_line:
        print(closing_line, file=sys.stderr)
    for note in summary["notes"]:
        print_message(f"note: {note}")

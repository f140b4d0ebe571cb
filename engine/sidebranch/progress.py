"""What every command shows on standard error: its progress bar, and its warnings."""

import sys

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn


def print_warning(message: object) -> None:
    print(f"sidebranch: warning: {message}", file=sys.stderr)


def progress_bar(is_shown: bool = True) -> Progress:
    """Returns a bar that is drawn on standard error, if that is a terminal."""
    return Progress(
        *(TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()),
        console=Console(stderr=True),
        transient=True,
        disable=not (is_shown and sys.stderr.isatty()),
        speed_estimate_period=300,
    )

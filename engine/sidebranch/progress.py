"""What every command shows on standard error: its progress bar, its warnings and its errors."""

import sys
import traceback
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn


def print_message(message: object) -> None:
    print(f"sidebranch: {escaped(' '.join(str(message).splitlines()))}", file=sys.stderr)


def print_warning(message: object) -> None:
    print_message(f"warning: {message}")


def print_traceback(*exception: Any) -> None:
    print(escaped("".join(traceback.format_exception(*exception))), end="", file=sys.stderr)


def escaped(text: str) -> str:
    """Escapes control characters other than newline, so that quoted LLM output cannot alter the terminal."""
    return "".join(letter if letter.isprintable() or letter == "\n" else ascii(letter)[1:-1] for letter in text)


def progress_bar(is_shown: bool = True) -> Progress:
    """Returns a progress bar that is drawn on standard error, and only if that is a terminal."""
    return Progress(
        *(TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()),
        console=Console(stderr=True),
        transient=True,
        disable=not (is_shown and sys.stderr.isatty()),
        speed_estimate_period=300,
    )

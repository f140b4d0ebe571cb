"""Prints scores and metrics as tables on a terminal."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sidebranch.api.records import Scored
from sidebranch.data.json_values import finite_or_null
from sidebranch.data.tasks import OutputOptions, ranking
from sidebranch.data.turns import turn_text
from sidebranch.text.chats import Chat, printable


class TableOutput:
    """Prints each batch of scored records as a table. It is used when standard output is a terminal."""

    def __init__(self, options: OutputOptions) -> None:
        self._options = options
        self._console = Console()

    def write(self, results: Sequence[Scored]) -> None:
        if not results:
            return
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, expand=True)
        table.add_column("field", no_wrap=True)
        table.add_column("score", justify="right", no_wrap=True)
        table.add_column("text", ratio=1)
        for result in results:
            task = result.task
            if task.error:
                table.add_row(
                    "skipped", "", Text(printable(task.error), overflow="fold"), style="red", end_section=True
                )
                continue
            if not ranking(result.scores):  # --top has dropped this row of a group.
                continue
            if task.prompt:
                table.add_row("prompt", "", _preview(task.prompt), style="bold")
            labels = task.labels if result.rank is None else [f"rank {result.rank}"]
            responses = task.responses
            for index in ranking(result.scores) if self._options.rerank else range(len(responses)):
                table.add_row(Text(labels[index]), f"{result.scores[index]:.4f}", _preview(responses[index]))
                if self._options.turns:
                    _add_turns(table, responses[index], result.turn_scores[index])
                if self._options.explain:
                    _add_parts(table, result.explanations[index])
            for answer, weight in result.vote.weights.items() if result.vote else ():
                table.add_row("votes", f"{weight:.4f}", Text(printable(answer), overflow="fold"), style="cyan")
            table.add_section()
        self._console.print(table)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Prints a table whose first row is the header."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    console = Console()
    for index, name in enumerate(rows[0]):
        table.add_column(Text(printable(name)), justify="right" if index else "left", overflow="fold")
    for row in rows[1:]:
        table.add_row(*(Text(("  " if cell.startswith(" ") else "") + printable(cell)) for cell in row))
    console.width = console.width if console.is_terminal else 200
    console.print(table)


def _add_turns(table: Table, response: Chat, scores: Sequence[float]) -> None:
    turns = [message for message in response if message["role"] == "assistant"]
    for number, (turn, score) in enumerate(zip(turns, scores, strict=True)):
        table.add_row(f"  turn {number}", f"{score:.4f}", _preview([turn]), style="dim")


def _add_parts(table: Table, explanation: dict[str, Any]) -> None:
    """Adds a table row for each component of a score, with any text that was generated for it, such as a critique."""
    for name, value in explanation["parts"].items():
        is_weakest = name == explanation.get("weakest")
        label = Text(f"  {printable(name)}" + (" (weakest)" if is_weakest else ""))
        if name in explanation.get("relative", ()):
            label.append(f" {explanation['relative'][name]:+.4f} from usual")
        text = Text(printable(explanation["texts"].get(name, "")), overflow="fold")
        table.add_row(
            label,
            f"{value:+.4f}" if finite_or_null(value) is not None else "none",
            text,
            style="yellow" if is_weakest else "dim",
        )
    for name, generated in explanation["texts"].items():
        if name not in explanation["parts"]:
            table.add_row(Text(f"  {printable(name)}"), "", Text(printable(generated), overflow="fold"), style="dim")
    if ids := explanation["token_ids"].get("reward"):
        table.add_row("  read", "", f"{len(ids):,} tokens", style="dim")


def _preview(chat: Chat) -> Text:
    """Returns the start of a chat's last message, wrapped in `Text` so that rich does not parse it as markup."""
    return Text(printable(turn_text(chat[-1])[:500]), no_wrap=True, overflow="ellipsis")

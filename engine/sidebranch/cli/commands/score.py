"""The flags of `score` and `rerank`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from sidebranch.cli.flags import (
    Fields,
    Force,
    Format,
    WorkerFlags,
    command,
)

app = typer.Typer()


def _score_command(rerank: bool) -> Callable[..., None]:
    def run(
        options: dict[str, Any],
        files: Annotated[
            list[str],
            Argument(
                metavar="FILE...",
                help="JSON Lines, JSON, CSV, TSV, Parquet, or a folder of shards or from datasets; - is standard "
                "input. Several are read in order, as one input.",
            ),
        ],
        workers: WorkerFlags,
        output: Annotated[Path | None, Option(help="Write JSON Lines here, or by its name .gz or .parquet.")] = None,
        explain: Annotated[bool, Option("--explain", help="Add each score's parts, texts and token ids.")] = False,
        turns: Annotated[
            bool, Option("--turns", hidden=rerank, help="Add turn_scores: the score after each assistant turn.")
        ] = False,
        score_field: Annotated[
            str | None,
            Option(metavar="NAME", hidden=rerank, help="Name the new field, so that it can join earlier scores."),
        ] = None,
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
            rerank, explain, overwrite_fields, group_by, vote, as_pairs, min_margin, turns, top, score_field
        )
        run_score(ScoreArguments(files, reader, output, output_options, skip_bad, resume, force, workers), options)

    return run


command(app, "score", "Add a score for each response in FILE.")(_score_command(rerank=False))
command(app, "rerank", "Score each prompt's responses, and add their ranking and the best.")(
    _score_command(rerank=True)
)

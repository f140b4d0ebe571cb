"""The `train` commands (scalar, branches, structural and critique), which end by printing held-out accuracy."""

import json
import math
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from sidebranch.cli.flags import LOCAL_MODEL, Fields, Format, command, needing
from sidebranch.config.options import CLIENT_OPTIONS
from sidebranch.training.settings import DROP, Tuning, check_flag

app = typer.Typer(help="Train a reward from preference pairs.", no_args_is_help=True, rich_markup_mode=None)
_command = partial(command, app, model_help=LOCAL_MODEL, hidden=[*CLIENT_OPTIONS, "reference"])


@dataclass(frozen=True)
class FileFlags:
    file: Annotated[str, Argument(metavar="FILE", help="Preference pairs, in any format that eval reads.")]
    output: Annotated[Path, Option(help="A new or empty folder for the result.")]
    held_out: Annotated[float, Option(help="The share of the prompts that is kept for measuring.")] = 0.1
    standalone: Annotated[
        bool | None, Option(help="Put all weights in the result; by default, those that came from a folder.")
    ] = None
    field: Fields = None
    file_format: Format = None


_NewTokens = Annotated[int | None, Option(min=1, help="The most tokens of a text, in place of the recipe's.")]
_Teacher = Annotated[str | None, Option(help="A language model that writes the texts to learn from.")]


@dataclass(frozen=True)
class BranchFlags:
    """The flags for a structural reward, which generates analyses of a response. They override its TOML config."""

    generator: Annotated[str | None, Option(help="The language model that writes the branches.")] = None
    knowledge: Annotated[Path | None, Option(help="Records of title and text, for branches to retrieve.")] = None
    max_new_tokens: _NewTokens = None

    def settings(self) -> dict[str, Any]:
        from sidebranch.config.recipe import anchored

        knowledge = self.knowledge and Path(os.path.abspath(self.knowledge))
        return vars(self) | {"generator": self.generator and anchored(self.generator), "knowledge": knowledge}


@_command("scalar", "Train a reward head, alone or with the model.")
def _scalar(options: dict[str, Any], files: FileFlags, tuning: Tuning) -> None:
    with needing("train"):
        from sidebranch.training.scalar import train_scalar
    _train("scalar", options, {}, files, tuning, train_scalar)


@_command("branches", "Train each side branch's adapter on the best of several texts.")
def _branches(
    options: dict[str, Any],
    files: FileFlags,
    branch_flags: BranchFlags,
    tuning: Tuning,
    judge: Annotated[str | None, Option(help="Any reward; by default, the reward model.")] = None,
    teacher: _Teacher = None,
    samples: Annotated[int, Option(min=1, max=1024, help="Texts for each response and branch.")] = 4,
    temperature: Annotated[float, Option(help="Of those samples.")] = 0.8,
    threshold: Annotated[float | None, Option(help="Drop an example whose best text scores below this.")] = None,
    activated: Annotated[bool, Option(help="Activated LoRAs, which share the prefix's KV.")] = True,
) -> None:
    is_greedy = temperature == 0 and samples == 1
    check_flag("--temperature", temperature, is_greedy or 1e-6 <= temperature <= 1e6, "above 0, or 0 for one sample")
    check_flag("--threshold", threshold or 0, math.isfinite(threshold or 0), "that is finite")
    with needing("train"):
        from sidebranch.training.branches import Sampling, train_branches
    sampling = Sampling(judge, teacher, samples, temperature, threshold, activated)
    _train("structural", options, branch_flags.settings(), files, tuning, partial(train_branches, sampling=sampling))


@_command("structural", "Write the side branches' texts, and train a reward model that reads them.")
def _structural(
    options: dict[str, Any],
    files: FileFlags,
    branch_flags: BranchFlags,
    tuning: Tuning,
    drop: Annotated[float, Option(help="The chance that a pair is read without a branch.")] = DROP,
) -> None:
    check_flag("--drop", drop, 0 <= drop < 1, "from 0 to below 1")
    with needing("train"):
        from sidebranch.training.structural import train_structural
    _train("structural", options, branch_flags.settings(), files, tuning, partial(train_structural, drop=drop))


@_command("critique", "Train a model to write a critique, and then to score.")
def _critique(
    options: dict[str, Any],
    files: FileFlags,
    tuning: Tuning,
    teacher: _Teacher = None,
    max_new_tokens: _NewTokens = None,
    lm_weight: Annotated[float, Option(help="λ, the weight of the language-model loss in the last stage.")] = 1.25,
    off_policy: Annotated[bool, Option("--off-policy", help="Learn to score on the teacher's critiques.")] = False,
) -> None:
    check_flag("--lm-weight", lm_weight, 0 <= lm_weight < math.inf, "of at least 0")
    with needing("train"):
        from sidebranch.training.critique import train_critique
    train = partial(train_critique, teacher=teacher, lm_weight=lm_weight, on_policy=not off_policy)
    _train("critique", options, {"max_new_tokens": max_new_tokens}, files, tuning, train)


def _train(
    kind: str,
    options: dict[str, Any],
    settings: dict[str, Any],
    files: FileFlags,
    tuning: Tuning,
    train: Callable[..., Any],
) -> None:
    from sidebranch.data.fields import make_reader
    from sidebranch.training.pairs import read_pairs
    from sidebranch.training.starting import start_run
    from sidebranch.training.work import check_output

    check_flag("--held-out", files.held_out, 0 <= files.held_out < 1, "from 0 to below 1")
    tuning = tuning.with_defaults()
    output = files.output.resolve()
    check_output(output)
    split = read_pairs(make_reader(files.file_format, files.field or ()), files.file, files.held_out, tuning.seed)
    settings = {name: value for name, value in settings.items() if value is not None}
    with start_run(kind, options, settings, tuning, split, output, files.standalone) as run:
        report = run.finish(train(run))
    if held_out := report["held_out"]:
        run.work.say(
            f"Held-out accuracy on {held_out['pairs']:,} pairs: {_format_share(held_out, 'accuracy')}; "
            f"always the shorter: {_format_share(held_out, 'shorter')}"
        )
    run.work.say(f"Saved the reward in {files.output}")
    if run.work.is_main and not sys.stdout.isatty():
        print(json.dumps(report))


def _format_share(held_out: dict[str, Any], name: str) -> str:
    low, high = held_out["intervals"][name]
    return f"{held_out[name]:.1%}" + (f" ({low:.1%} to {high:.1%})" if low < high else " (no interval)")

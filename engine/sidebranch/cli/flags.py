"""The flags that commands share, and the way that any command reports an error."""

import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields, is_dataclass, make_dataclass
from itertools import starmap
from typing import Annotated, Any

import typer
from typer import Option

from sidebranch.config.options import ALL_OPTIONS, Declaration
from sidebranch.errors import InputError, ModelError, missing_extra, one_line
from sidebranch.progress import print_warning

_MODEL_HELP = "A model's hub id or folder, a recipe's .toml file, or a server's URL."
_SPELLINGS = {
    "label": " Write weights as NAME=1,OTHER=-1 or as 1,-1.",
    "chat_template_kwargs": """ Write them as JSON: '{"enable_thinking": false}'.""",
}


def _load_flag(name: str, declared: Declaration) -> tuple[str, Any, None]:
    """A flag that is left out is None, which leaves the option to the recipe, or to its default."""
    value_type: Any = str if declared.type is object else declared.type
    return name, Annotated[value_type | None, Option(help=declared.help + _SPELLINGS.get(name, ""))], None


# Every command takes the arguments of `sidebranch.load`.
LoadFlags = make_dataclass(
    "LoadFlags", [("model", Annotated[str, Option(help=_MODEL_HELP)]), *starmap(_load_flag, ALL_OPTIONS.items())]
)

Fields = Annotated[
    list[str] | None, Option(metavar="OURS=YOURS", help="Map a field's name, as in prompt=question. Repeat it.")
]
RayAddress = Annotated[str | None, Option(help="A running Ray cluster; by default, one is started here.")]
Format = Annotated[
    str | None, Option("--format", help="json, jsonl, csv, tsv or parquet, with any .gz; by default, from the name.")
]


def command(
    app: typer.Typer, name: str, summary: str, needs_model: bool = True
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Registers a function that takes `load`'s arguments as a dict, and then flags, or dataclasses of flags."""

    def register(function: Callable[..., None]) -> Callable[..., None]:
        declared = list(inspect.signature(function).parameters.values())[1:]
        groups: dict[str, Any] = {
            parameter.name: parameter.annotation for parameter in declared if is_dataclass(parameter.annotation)
        }

        def run(**values: Any) -> None:
            def gather(group: Any) -> Any:
                return group(**{flag.name: values.pop(flag.name) for flag in fields(group)})

            with reporting_errors():
                options, gathered = asdict(gather(LoadFlags)), {name: gather(group) for name, group in groups.items()}
                function(options | {"label": _parse_label(options["label"])}, **gathered, **values)

        grouped = [
            flag for group in (*groups.values(), LoadFlags) for flag in inspect.signature(group).parameters.values()
        ]
        flags = [*(parameter for parameter in declared if parameter.name not in groups), *grouped]
        parameters = [
            flag.replace(kind=flag.KEYWORD_ONLY) for flag in sorted(flags, key=lambda flag: flag.name != "model")
        ]
        if not needs_model:
            parameters[0] = parameters[0].replace(default=None)
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        app.command(name, help=summary)(run)
        return function

    return register


def _parse_label(text: str | None) -> Any:
    if text is None or not {"=", ","} & set(text):
        return text
    items = [item.rpartition("=") for item in text.split(",")]
    try:
        weights = {name.strip() or index: float(weight) for index, (name, _, weight) in enumerate(items)}
    except ValueError:
        raise InputError(f"--label must be a name, or weights such as helpful=1,verbose=-0.5, not {text!r}") from None
    if len(weights) < len(items):
        raise InputError(f"--label names a label twice: {text!r}")
    return weights if "=" in text else list(weights.values())


@contextmanager
def reporting_errors() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print_warning(message)
            yield
    except (InputError, ModelError) as error:
        print(f"sidebranch: {one_line(error)}", file=sys.stderr)
        raise typer.Exit(2) from None
    except BrokenPipeError:
        raise  # The reader has gone, and typer ends quietly.
    except KeyboardInterrupt:
        print("sidebranch: stopped: interrupted", file=sys.stderr)
        raise typer.Exit(1) from None
    except (OSError, MemoryError) as error:
        print(f"sidebranch: stopped: {one_line(error)}", file=sys.stderr)
        raise typer.Exit(1) from None


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Goes around the imports of a feature whose libraries are optional."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise missing_extra(error.name, extra) from None

"""The flags that commands share, and the way that any command reports an error."""

import inspect
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, fields, is_dataclass, make_dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

import sidebranch
from sidebranch.config.options import ALL_OPTIONS
from sidebranch.errors import InputError, ModelError, missing_extra, one_line
from sidebranch.progress import print_message, print_warning

if TYPE_CHECKING:
    from sidebranch.api.records import Scorer

LOCAL_MODEL = "A model's hub id or folder, or a recipe's .toml file."
_ANY_MODEL = "A model's hub id or folder, a recipe's .toml file, or a server's URL."
_SPELLINGS = {
    "label": " Write weights as NAME=1,OTHER=-1 or as 1,-1.",
    "tools": " Write the schemas as JSON.",
    "chat_template_kwargs": """ Write them as JSON: '{"enable_thinking": false}'.""",
}
# The number of responses in a batch. Within a batch, common prefixes are merged into one token tree; across batches,
# they are shared through the prefix cache.
_BATCH_RESPONSES = 512
_WORKER_BATCH_RESPONSES = 128  # Ray workers get smaller batches, so that even a small file reaches every worker.


def _load_flags(model_help: str, hidden: Collection[str]) -> Any:
    """Returns a dataclass with the arguments of `sidebranch.load`, which every command takes.

    A flag that is left out is None, which leaves the option to the recipe, or to its default.
    """
    # `model` is a list, since typer would otherwise keep the last of several and say nothing.
    flags: list[Any] = [("model", Annotated[list[str], Option(metavar="MODEL", help=model_help)])]
    for name, declared in ALL_OPTIONS.items():
        value_type: Any = declared.flag_type
        option = Option(help=declared.help + _SPELLINGS.get(name, ""), hidden=name in hidden)
        flags.append((name, Annotated[value_type | None, option], None))
    return make_dataclass("LoadFlags", flags)


Fields = Annotated[
    list[str] | None, Option(metavar="OURS=YOURS", help="Map a field's name, as in prompt=question. Repeat it.")
]
Force = Annotated[bool, Option("--force", help="Replace an output file that has content.")]
RayAddress = Annotated[str | None, Option(help="A running Ray cluster; by default, one is started here.")]
Format = Annotated[
    str | None, Option("--format", help="json, jsonl, csv, tsv or parquet, with any .gz; by default, from the name.")
]


def command(
    app: typer.Typer,
    name: str,
    summary: str,
    needs_model: bool = True,
    model_help: str = _ANY_MODEL,
    hidden: Collection[str] = (),
    takes_several_models: bool = False,
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Returns a decorator that registers a function as a command, and adds the options of `load` to its flags.

    The function's first parameter receives `load`'s arguments as a dict. Each later parameter is a flag, or a dataclass
    of flags. `hidden` names the options of `load` that the command does not use, which its help leaves out. With
    `takes_several_models`, the argument `model` is a list.
    """
    load_flags = _load_flags(model_help, hidden)

    def register(function: Callable[..., None]) -> Callable[..., None]:
        declared = list(inspect.signature(function).parameters.values())[1:]
        groups: dict[str, Any] = {
            parameter.name: parameter.annotation for parameter in declared if is_dataclass(parameter.annotation)
        }

        def run(**values: Any) -> None:
            def gather(group: Any) -> Any:
                return group(**{flag.name: values.pop(flag.name) for flag in fields(group)})

            with reporting_errors():
                options = asdict(gather(load_flags))
                gathered = {name: gather(group) for name, group in groups.items()}
                model = options["model"] if takes_several_models else _only_model(options["model"])
                options |= {"model": model, "label": _parse_label(options["label"])}
                function(options, **gathered, **values)

        grouped = [
            flag for group in (*groups.values(), load_flags) for flag in inspect.signature(group).parameters.values()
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


def refuse_unused(flags: dict[str, Any], mode: str) -> None:
    if unused := [name for name, value in flags.items() if value is not None]:
        raise InputError(f"--{unused[0].replace('_', '-')} has no effect with {mode}")


def _only_model(models: list[str] | None) -> str | None:
    if models and len(models) > 1:
        raise InputError(f"--model is given {len(models)} times; give one, or join several in a recipe of the kind sum")
    return models[0] if models else None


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
        print_message(one_line(error))
        raise typer.Exit(2) from None
    except BrokenPipeError:
        raise  # The reader closed the pipe, and typer then exits quietly.
    except KeyboardInterrupt:
        print_message("stopped: interrupted")
        raise typer.Exit(1) from None
    except (OSError, MemoryError) as error:
        print_message(f"stopped: {one_line(error)}")
        raise typer.Exit(1) from None


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Turns a failed import of an optional library into an error that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise missing_extra(error.name, extra) from None


@dataclass(frozen=True)
class WorkerFlags:
    workers: Annotated[int | None, Option(min=1, help="Score on Ray, with this many engines: one for each GPU.")] = None
    ray_address: RayAddress = None

    def __post_init__(self) -> None:
        if self.ray_address and not self.workers:
            raise InputError("--ray-address needs --workers")

    @property
    def batch_responses(self) -> int:
        return _WORKER_BATCH_RESPONSES if self.workers else _BATCH_RESPONSES

    @contextmanager
    def start(self, options: dict[str, Any]) -> Iterator["Scorer"]:
        """Yields a scorer that runs in this process or on Ray workers. `options` are the arguments of `load`."""
        if not self.workers:
            from sidebranch.api.records import LocalScorer

            yield LocalScorer(sidebranch.load(**options))
            return
        from sidebranch.cluster.joining import join_cluster

        with ExitStack() as stack:
            with needing("ray"):
                cluster = stack.enter_context(join_cluster(options, self.workers, self.ray_address))
                from sidebranch.cluster.data import RayScorer
            yield RayScorer(cluster)

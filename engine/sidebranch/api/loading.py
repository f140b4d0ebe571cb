"""`load`, which imports torch only for a reward that runs in this process."""

import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from sidebranch.api.reward import Reward
from sidebranch.config.keys import check_options
from sidebranch.config.option_files import with_files_read
from sidebranch.config.options import ALL_OPTIONS, CLIENT_OPTIONS, EVERY_KINDS_OPTIONS, Options
from sidebranch.config.recipe import SERVER, Model, Recipe, is_url
from sidebranch.errors import InputError, one_line
from sidebranch.rewards.base import Evaluator


class _Default(str):
    """Marks a default in `load`'s signature. An explicit "auto" overrides the recipe, but this default must not."""


_AUTO = _Default("auto")


def load(model: Model, **options: Any) -> Reward:
    """Loads a reward from a hub id, a folder, a recipe's .toml file, or the URL of `sidebranch serve`.

    `model` may also be a dict with a recipe's keys. Its paths are relative to the working folder.

    An option that is left out, or None, takes the recipe's value, or else its default.

    Args:
    """
    if unknown := options.keys() - ALL_OPTIONS:
        raise TypeError(f"load() got an unexpected keyword argument {min(unknown)!r}")
    given = {name: value for name, value in options.items() if value is not None and value is not _AUTO}
    if isinstance(tools := given.get("tools"), list | tuple):
        given["tools"] = [_schema_of(tool) if callable(tool) else tool for tool in tools]
    if is_url(model):
        return Reward.of(partial(_connect, str(model), _read_clients_options(given)))
    from sidebranch.api.building import build, read_arguments

    return build(*read_arguments(model, **given))


def _schema_of(function: Callable[..., Any]) -> Any:
    """Returns the JSON schema of a tool that is given as a function, as TRL's tools are."""
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # transformers raises several classes, for a missing docstring or type hint.
        raise InputError(f"tools: {one_line(error)}") from None


def _read_clients_options(given: dict[str, Any]) -> dict[str, Any]:
    if others := sorted(given.keys() - {*CLIENT_OPTIONS, *EVERY_KINDS_OPTIONS}):
        taken = ", ".join([*CLIENT_OPTIONS, *EVERY_KINDS_OPTIONS])
        raise InputError(f"{others[0]} is the server's to set; a URL takes only {taken}")
    return with_files_read(check_options(given))


def _connect(url: str, given: dict[str, Any]) -> Evaluator:
    from sidebranch.rewards.remote import RemoteReward

    client = RemoteReward(Recipe(url, Path(), "", kind=SERVER, options=given, settings=given | {"url": url}))
    client.count_clients_tools()
    return client


def _show_options() -> None:
    """Lists the declared options in `load`'s signature and docstring, where `help` and notebooks find them."""
    signature = inspect.signature(load)
    defaults = {name: _AUTO if getattr(Options, name, None) == _AUTO else None for name in ALL_OPTIONS}
    options = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=defaults[name]) for name in ALL_OPTIONS]
    vars(load)["__signature__"] = signature.replace(parameters=[signature.parameters["model"], *options])
    lines = [f"\n    {name}: {declared.help}" for name, declared in ALL_OPTIONS.items()]
    load.__doc__ = (inspect.getdoc(load) or "") + "".join(lines)


_show_options()

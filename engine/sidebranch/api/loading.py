"""`load`, which imports torch only for a reward that runs in this process."""

import inspect
from functools import partial
from pathlib import Path
from typing import Any

from sidebranch.api.reward import Reward
from sidebranch.config.options import ALL_OPTIONS, CLIENT_OPTIONS, EVERY_KINDS_OPTIONS, Options, check_option
from sidebranch.config.recipe import SERVER, Model, Recipe, is_url
from sidebranch.errors import InputError
from sidebranch.rewards.base import Evaluator


class _Default(str):
    """Tells an argument that was left out from the same value given, which overrides a recipe's."""


_AUTO = _Default("auto")


def load(model: Model, **options: Any) -> Reward:
    """Loads a reward from a hub id, a folder, a recipe's .toml file, or the URL of `sidebranch serve`.

    `model` may also be a dict with a recipe's keys. Its paths are relative to the working folder.

    An option that is left out, or None, takes the recipe's value, or else its default.

    Args:
    """
    for name in options.keys() - ALL_OPTIONS:
        raise TypeError(f"load() got an unexpected keyword argument {name!r}")
    given = {name: value for name, value in options.items() if value is not None and value is not _AUTO}
    if is_url(model):
        return Reward.of(partial(_connect, str(model), given))
    from sidebranch.api.building import build, read_arguments

    return build(*read_arguments(model, **given))


def _connect(url: str, given: dict[str, Any]) -> Evaluator:
    from sidebranch.rewards.remote import RemoteReward

    if others := sorted(given.keys() - {*CLIENT_OPTIONS, *EVERY_KINDS_OPTIONS}):
        taken = ", ".join([*CLIENT_OPTIONS, *EVERY_KINDS_OPTIONS])
        raise InputError(f"{others[0]} is the server's to set; a URL takes only {taken}")
    for name, value in given.items():
        check_option(name, value)
    return RemoteReward(Recipe(url, Path(), "", kind=SERVER, options=given, settings=given | {"url": url}))


def _show_options() -> None:
    """Lists the declared options in `load`'s signature and docstring, where `help` and notebooks find them."""
    signature = inspect.signature(load)
    defaults = {name: _AUTO if getattr(Options, name, None) == _AUTO else None for name in ALL_OPTIONS}
    options = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=defaults[name]) for name in ALL_OPTIONS]
    vars(load)["__signature__"] = signature.replace(parameters=[signature.parameters["model"], *options])
    lines = [f"\n    {name}: {declared.help}" for name, declared in ALL_OPTIONS.items()]
    load.__doc__ = (inspect.getdoc(load) or "") + "".join(lines)


_show_options()

"""Lists the local files that a reward reads, without loading weights or running its functions."""

import importlib.util
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from sidebranch.checkpoints.folder import STORED_RECIPE
from sidebranch.checkpoints.merged import open_checkpoint
from sidebranch.config.recipe import Model, Recipe, is_url
from sidebranch.errors import InputError, ModelError
from sidebranch.rewards.kinds import read_recipe

# Users often save results in a model's folder, so a .json or .txt file matches only if it is named like a model file.
_MODEL_FILE = re.compile(
    r"\.(jinja|model|tiktoken|py|toml|safetensors|bin|pt|pth)$"
    r"|(config|token|tekken|vocab|merges|template|modules|index|input_format|mean_contributions).*\.(json|txt)$"
)
_MODEL_MARKS = ("config.json", "adapter_config.json", "modules.json", STORED_RECIPE)


def files_read(model: Model, options: Mapping[str, Any]) -> set[Path]:
    """Returns the files that `load(model, **options)` would read, apart from those in the hub's cache.

    Every setting whose value names a file is included, whatever its key, so a new kind of reward needs no code here.
    """
    found = set[Path]()
    if not is_url(model):
        _add_recipe(read_recipe(model), found)
    _add_named(dict(options), Path(), found)
    return {path for path in found if os.path.isfile(path)}


def _add_recipe(recipe: Recipe, found: set[Path]) -> None:
    if recipe.file.is_file():  # For a model with no recipe, `file` is its folder, which `_add_model` must still visit.
        found.add(recipe.file)
    _add_named([recipe.model, recipe.options, recipe.settings], recipe.file.parent, found)
    if isinstance(function := recipe.settings.get("function"), str):
        place = function.rpartition(":")[0].strip()
        _add_named(place if place.lower().endswith(".py") else _module_file(place), recipe.file.parent, found)
    for part in recipe.parts:
        _add_recipe(part, found)


def _add_named(value: Any, folder: Path, found: set[Path]) -> None:
    for name in _names_in(value):
        path = folder / os.path.expanduser(name)
        if os.path.isfile(path):
            found.add(path)
        elif any(os.path.isfile(path / mark) for mark in _MODEL_MARKS):
            _add_model(path.resolve(), found)


def _add_model(folder: Path, found: set[Path]) -> None:
    if folder in found:
        return
    found.add(folder)
    found.update(file for pattern in ("*", "*/*") for file in folder.glob(pattern) if _MODEL_FILE.search(file.name))
    with suppress(InputError, ModelError):  # A damaged model is reported when it loads, before anything is written.
        if (folder / STORED_RECIPE).is_file():
            _add_recipe(read_recipe(folder / STORED_RECIPE), found)
        _add_named(open_checkpoint(folder).sources, folder, found)  # This includes an adapter's base model.


def _names_in(value: Any) -> Iterator[str]:
    if isinstance(value, str | os.PathLike):
        yield from filter(None, [os.fspath(value)])
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _names_in(item)


def _module_file(name: str) -> str | None:
    with suppress(Exception):  # Finding a module imports its packages, which may raise anything.
        spec = importlib.util.find_spec(name)
        return spec.origin if spec else None
    return None

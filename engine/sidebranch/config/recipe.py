"""Reads a recipe: a TOML file or a dict that names a kind of reward, its model and its settings."""

import os
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sidebranch.config.keys import RecipeKeys, fold_keys, recipe_schema
from sidebranch.config.option_files import with_files_read, with_messages_read
from sidebranch.config.options import LOCAL_OPTIONS
from sidebranch.config.values import check_table
from sidebranch.data.files import read_text
from sidebranch.errors import InputError, located
from sidebranch.text.messages import as_json_value

FORMAT_VERSION = 1  # The format version of the recipe that training saves in a model's folder.

SERVER = "server"  # The `kind` of a recipe whose model is a server's URL.
_MOST_BYTES = 1 << 20
_MOST_PARTS = 64
_DEEPEST_SUM = 8

Model = str | os.PathLike[str] | Mapping[str, Any]  # a model's name, a recipe's path, or a recipe's keys
# Maps a recipe's `kind` value to the kind's standard name and the pydantic model of its keys.
KeysOf = Callable[[object], tuple[str, type[RecipeKeys]]]


@dataclass(frozen=True)
class Recipe:
    source: str  # Names the recipe in error messages: its file and part, or the model if there is no recipe.
    file: Path  # An absolute path. For a dict, it is a placeholder in the working directory.
    name: str
    model: str = ""
    kind: str | None = None  # None for a model that is given without a recipe
    options: dict[str, Any] = field(default_factory=dict)  # the options of `load` that the recipe sets
    # the recipe's remaining keys, which are specific to its kind
    settings: dict[str, Any] = field(default_factory=dict)
    parts: tuple["Recipe", ...] = ()
    # Whether training saved this recipe in a model's folder, or it has inherited such a recipe's settings.
    is_stored: bool = False

    @property
    def has_models(self) -> bool:
        return bool(self.model) or any(part.has_models for part in self.parts)

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.source}: {cause}")


def parse_recipe(model: Model, keys_of: KeysOf) -> Recipe:
    """Reads a .toml file or a dict. Any other name is a model, with the default settings."""
    if isinstance(model, Mapping):
        return _read_dict(model, keys_of)
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"model must be a name, a path, or a dict with a recipe's keys, not {type(model).__name__}")
    source = os.fspath(model)
    path = Path(os.path.abspath(os.path.expanduser(source)))
    if path.suffix.lower() != ".toml" or path.is_dir():
        return Recipe(source, path, path.name, anchored(source))
    try:
        with located(source):
            table = tomllib.loads(read_text(path, _MOST_BYTES))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{source}: is not valid TOML: {error}") from None
    is_stored = _pop_version(table, source)
    empty = Recipe(source, path, path.parent.name if is_stored else path.stem, is_stored=is_stored)
    return _read_table(table, empty, keys_of, depth=0)


def is_url(model: object) -> bool:
    return isinstance(model, str) and model.strip().lower().startswith(("http://", "https://"))


def read_option_files(recipe: Recipe) -> Recipe:
    """Reads the chat templates, tools and messages that a recipe names by path.

    If the recipe came with a model, the caller must first check that its paths stay within the model's folder.
    """
    with located(recipe.source):
        options = with_files_read(recipe.options)
        settings = with_messages_read(recipe.settings)
    return replace(recipe, options=options, settings=settings, parts=tuple(map(read_option_files, recipe.parts)))


def anchored(model: str | os.PathLike[str]) -> str:
    """Returns the absolute path of a local model, which survives a change of directory, or else the hub id as given."""
    return os.path.abspath(model) if os.path.exists(model) else os.fspath(model)


def _read_dict(given: Mapping[str, Any], keys_of: KeysOf) -> Recipe:
    """Reads a dict like a file in the working directory. The reward is named after its model, or else its kind."""
    with located(source := "the recipe"):
        table = as_json_value(given)  # A dict and a file must make the same reward.
    _pop_version(table, source)
    recipe = _read_table(table, Recipe(source, Path.cwd() / "<dict>", ""), keys_of, depth=0)
    return replace(recipe, name=os.path.basename(os.path.abspath(recipe.model)) if recipe.model else str(recipe.kind))


def _pop_version(table: dict[str, Any], source: str) -> bool:
    """Removes the format version, and returns whether the table had one, as a trained folder's recipe does."""
    if (version := table.pop("format_version", None)) not in (None, FORMAT_VERSION):
        raise InputError(f"{source}: has format_version {version!r}, which needs a newer sidebranch")
    return bool(version)


def _read_table(table: Any, recipe: Recipe, keys_of: KeysOf, depth: int) -> Recipe:
    """Validates a recipe's TOML table, and returns `recipe`, which holds only its location and name, filled in."""
    with located(recipe.source):
        if not isinstance(table, dict):
            raise InputError("must be a table, with a kind")
        table = fold_keys(table)
        kind, keys = keys_of(SERVER if is_url(table.get("model")) else table.get("kind"))
        values = check_table(table, recipe_schema(keys, is_part=depth > 0), recipe.file.parent)
        if depth and "name" in values:
            raise InputError("a part is named by its table, so it takes no name")
        if kind == SERVER:
            if not is_url(values.get("model")):
                raise InputError("needs a model that is a server's URL")
            values["url"] = values.pop("model")
        elif "model" in keys.model_fields and "model" not in values:
            raise InputError("needs a model: a hub id or a folder")
        tables = values.pop("part", {})
        if "part" in keys.model_fields:
            _check_parts(tables, kind, depth)
    options = {key: values.pop(key) for key in LOCAL_OPTIONS if key in values}
    parts = tuple(
        _read_table(part, Recipe(f"{recipe.source}: [part.{name}]", recipe.file, name), keys_of, depth + 1)
        for name, part in tables.items()
    )
    return replace(recipe, model=values.pop("model", ""), kind=kind, options=options, settings=values, parts=parts)


def _check_parts(tables: dict[Any, Any], kind: str, depth: int) -> None:
    if not (1 <= len(tables) <= _MOST_PARTS and depth < _DEEPEST_SUM):
        raise InputError(f"a {kind} needs from 1 to {_MOST_PARTS} tables [part.NAME], at most {_DEEPEST_SUM} sums deep")
    for name in tables:
        if not isinstance(name, str):
            raise InputError(f"a part's name must be text, not {name!r}")

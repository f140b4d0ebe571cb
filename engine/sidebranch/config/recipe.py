"""Reads a recipe: a TOML file or a dict that names a kind of reward, its model and its settings."""

import os
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from sidebranch.config.keys import Keys, PartTables, check_table, fold_keys
from sidebranch.config.options import EVERY_KINDS_OPTIONS, LOCAL_OPTIONS
from sidebranch.config.parsing import parse_options, with_files_read
from sidebranch.data.files import read_text
from sidebranch.errors import InputError, located

FORMAT_VERSION = 1  # of a trained folder

_MOST_BYTES, _MOST_PARTS, _DEEPEST_SUM, _DEEPEST_VALUE = 1 << 20, 64, 8, 64
_PART_KEYS: Keys = {"weight": float, "bounds": list, "only_if": str, "above": float}
_COMMON_KEYS: Keys = {"kind": str, **{name: LOCAL_OPTIONS[name].type for name in EVERY_KINDS_OPTIONS}}
SERVER = "server"  # This is the kind of a table whose model is a URL.

Model = str | os.PathLike[str] | Mapping[str, Any]  # This is a model's name, a recipe's path, or a recipe's keys.

KeysOf = Callable[[object], tuple[str, Keys]]  # From a `kind` as written, it gives its name and its keys.


@dataclass(frozen=True)
class Recipe:
    source: str  # Messages name this: the file, with the part; or the model, where that is named alone.
    file: Path  # It is absolute. A dict has none, so this names an imagined file in the working folder.
    name: str
    model: str = ""
    kind: str | None = None  # A model that is named alone has none yet.
    options: dict[str, Any] = field(default_factory=dict)  # of `load`
    settings: dict[str, Any] = field(default_factory=dict)  # These are the kind's other keys.
    parts: tuple["Recipe", ...] = ()
    is_stored: bool = False  # It comes from a trained folder, or has taken that folder's settings.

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
    """Reads the chat templates and tools that a recipe names by path. One that came with a model is confined first."""
    with located(recipe.source):
        options = with_files_read(recipe.options)
    return replace(recipe, options=options, parts=tuple(map(read_option_files, recipe.parts)))


def anchored(model: str | os.PathLike[str]) -> str:
    """Returns a folder's name that stays right if the working directory changes, or else the hub id."""
    return os.path.abspath(model) if os.path.exists(model) else os.fspath(model)


def _read_dict(given: Mapping[str, Any], keys_of: KeysOf) -> Recipe:
    """Reads a dict as a file in the working folder. It is named after its model, or else its kind."""
    with located(source := "the recipe"):
        table = _as_toml(given, depth=0)
    _pop_version(table, source)
    recipe = _read_table(table, Recipe(source, Path.cwd() / "<dict>", ""), keys_of, depth=0)
    return replace(recipe, name=os.path.basename(os.path.abspath(recipe.model)) if recipe.model else str(recipe.kind))


def _as_toml(value: Any, depth: int) -> Any:
    """Copies a program's value into the types that TOML gives, so that a dict and a file make the same reward."""
    if depth > _DEEPEST_VALUE:
        raise InputError("is nested too deeply, or holds itself")
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {key: _as_toml(item, depth + 1) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_as_toml(item, depth + 1) for item in value]
    is_dtype_or_device = type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "device")
    return str(value) if is_dtype_or_device else value


def _pop_version(table: dict[str, Any], source: str) -> bool:
    """Says whether the table has a format version, as a trained folder's has."""
    if (version := table.pop("format_version", None)) not in (None, FORMAT_VERSION):
        raise InputError(f"{source}: has format_version {version!r}, which needs a newer sidebranch")
    return bool(version)


def _read_table(table: Any, recipe: Recipe, keys_of: KeysOf, depth: int) -> Recipe:
    """Fills in `recipe`, which so far says only where the table is."""
    with located(recipe.source):
        if not isinstance(table, dict):
            raise InputError("must be a table, with a kind")
        table = fold_keys(table)
        kind, keys = keys_of(SERVER if is_url(table.get("model")) else table.get("kind"))
        values = check_table(table, {**_COMMON_KEYS, **keys, **(_PART_KEYS if depth else {})}, recipe.file)
        if depth and "name" in values:
            raise InputError("a part is named by its table, so it takes no name")
        if kind == SERVER:
            if not is_url(values.get("model")):
                raise InputError("needs a model that is a server's URL")
            values["url"] = values.pop("model")
        elif "model" in keys and "model" not in values:
            raise InputError("needs a model: a hub id or a folder")
        tables = values.pop("part", {}) if keys.get("part") is PartTables else None
        if tables is not None and not (1 <= len(tables) <= _MOST_PARTS and depth < _DEEPEST_SUM):
            raise InputError(
                f"a {kind} needs from 1 to {_MOST_PARTS} tables [part.NAME], at most {_DEEPEST_SUM} sums deep"
            )
        for name in (name for name in tables or () if not isinstance(name, str)):
            raise InputError(f"a part's name must be text, not {name!r}")
        options = parse_options({key: values.pop(key) for key in LOCAL_OPTIONS if key in values}, recipe.file.parent)
    parts = tuple(
        _read_table(part, Recipe(f"{recipe.source}: [part.{name}]", recipe.file, name), keys_of, depth + 1)
        for name, part in (tables or {}).items()
    )
    return replace(recipe, model=values.pop("model", ""), kind=kind, options=options, settings=values, parts=parts)

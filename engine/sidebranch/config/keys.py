"""The keys that a table of a recipe may have, and the check of its values. Each kind of reward lists its keys."""

import difflib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sidebranch.config.options import LOCAL_OPTIONS, Scope, options_in
from sidebranch.errors import InputError

Keys = Mapping[str, type]  # This has each key's type. A `Path` is relative to the file, and `object` is anything.


class ModelName(str):
    """The type of a key that names a model: a folder beside the recipe, or else a hub id."""


class AnyText(str):
    """The type of a key whose text may be blank."""


class PartTables(dict[str, Any]):
    """The type of a key whose tables are recipes themselves."""


def option_keys(*scopes: Scope) -> Keys:
    return {name: LOCAL_OPTIONS[name].type for name in options_in(*scopes)}


# Every kind that runs a model has these. `reference` is left to the kind that reads it.
MODEL_KEYS: Keys = {"model": ModelName} | {key: kind for key, kind in option_keys(*Scope).items() if key != "reference"}

_LARGEST_NUMBER = 1e30
# For each type of key, this has the types that TOML may give, and what a message calls them.
_TYPES: dict[type, tuple[tuple[type, ...], str]] = {
    **dict.fromkeys((str, AnyText, ModelName), ((str,), "text in quotes")),
    **dict.fromkeys((dict, PartTables), ((dict,), "a table")),
    Path: ((str,), "a path in quotes"),
    int: ((int,), "a whole number"),
    float: ((int, float), "a number"),
    bool: ((bool,), "true or false"),
    list: ((list,), "a list"),
}


def fold_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    """Makes keys match whatever their letter case, and with - for _."""
    folded: dict[str, Any] = {}
    for key, value in table.items():
        if not isinstance(key, str):
            raise InputError(f"a key must be text, not {key!r}")
        if (name := key.strip().lower().replace("-", "_")) in folded:
            raise InputError(f"has {name} twice")
        folded[name] = value
    return folded


def check_table(table: Mapping[str, Any], keys: Keys, file: Path) -> dict[str, Any]:
    """Returns the table's values, with its paths and its models located from `file`. None leaves a key out."""
    for key in table:
        if key not in keys:
            likely = difflib.get_close_matches(key, keys, n=1)
            hint = f"did you mean {likely[0]}?" if likely else f"the keys here are {', '.join(keys)}"
            raise InputError(f"unknown key {key!r}; {hint}")
    return {key: _read_value(key, value, keys[key], file) for key, value in table.items() if value is not None}


def check_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) <= _LARGEST_NUMBER:
        raise InputError(f"{name} must be a number, not {value!r:.80}")
    return float(value)


def _read_value(key: str, value: Any, wanted: type, file: Path) -> Any:
    if wanted is object:  # Whoever uses it checks it.
        return value
    allowed, description = _TYPES[wanted]
    if type(value) not in allowed:
        raise InputError(f"{key} must be {description}, not {value!r}")
    is_blank = isinstance(value, str) and not value.strip() and wanted is not AnyText
    if is_blank or (wanted is float and not abs(value) <= _LARGEST_NUMBER):
        raise InputError(f"{key} cannot be {value!r}")
    if wanted is Path:
        return file.parent / os.path.expanduser(value)
    if wanted is ModelName:
        return "none" if (key, value.lower()) == ("reference", "none") else _locate_model(value, file)
    return float(value) if wanted is float else value


def _locate_model(name: str, file: Path) -> str:
    """Returns a folder beside the recipe, or else a hub id; never a folder that depends on where the program runs."""
    beside = file.parent / os.path.expanduser(name)
    is_hub_id = name.count("/") <= 1 and not name.startswith((".", "/", "~")) and not os.path.exists(name)
    return name if is_hub_id and not os.path.exists(beside) else str(beside)

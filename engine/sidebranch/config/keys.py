"""The pydantic models of recipes and of `load`'s arguments. Each kind of reward has a subclass named `Keys`."""

from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, get_type_hints

import numpy as np
from pydantic import create_model

from sidebranch.config import values
from sidebranch.config.options import ALL_OPTIONS, EVERY_KINDS_OPTIONS, LOCAL_OPTIONS, ClientOptions, Options
from sidebranch.config.values import ModelName, Number, Table, Text, check_table
from sidebranch.errors import InputError

_SWITCHES = ("streams", "graphs", "templated")  # As arguments, these may also be the text "true" or "false".


class RecipeKeys(Table):
    """The recipe keys that every kind of reward accepts.

    Each key defaults to None, so that a trained model's saved recipe or the kind's own default can supply its value.
    """

    # The options of `load` that a recipe of this kind may also set.
    options: ClassVar[Collection[str]] = EVERY_KINDS_OPTIONS
    kind: Text | None = None

    @classmethod
    def naming_models(cls) -> list[str]:
        """Returns the recipe keys that name a model, by hub id or folder."""
        return [key for key, field in cls.model_fields.items() if field.annotation == ModelName | None]


class ModelKeys(RecipeKeys):
    """The recipe keys of every kind of reward that runs a model. A kind that takes `reference` adds that key itself."""

    options = [name for name in LOCAL_OPTIONS if name != "reference"]
    model: ModelName | None = None


class _PartKeys(Table):
    """The extra keys that a reward accepts when it is one part of a weighted sum of rewards."""

    weight: Number | None = None
    bounds: list[Any] | None = None
    only_if: Text | None = None
    above: Number | None = None


@cache
def recipe_schema(keys: type[RecipeKeys], is_part: bool) -> type[Table]:
    """Returns the pydantic model that validates a recipe's TOML table.

    It accepts the reward's own `keys`, its options of `load`, and with `is_part` the extra keys of a part of a sum.
    """
    bases = (_PartKeys, keys) if is_part else (keys,)
    schema: type[Table] = create_model("Recipe", __base__=bases, **_option_fields(keys.options))
    return schema


def check_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Validates arguments of `load`, or a command's flags. Paths are relative to the working directory."""
    arguments = {name: value.item() if isinstance(value, np.generic) else value for name, value in given.items()}
    for name in _SWITCHES:
        if isinstance(text := arguments.get(name), str):
            arguments[name] = {"true": True, "false": False}.get(text.strip().lower(), text)
    return check_table(arguments, _arguments_schema(), Path())


@cache
def _arguments_schema() -> type[Table]:
    schema: type[Table] = create_model("Arguments", __base__=Table, **_option_fields(ALL_OPTIONS))
    return schema


def _option_fields(names: Collection[str]) -> dict[str, Any]:
    types = _option_types()
    return {name: (types[name] | None, None) for name in names}


@cache
def _option_types() -> dict[str, Any]:
    """Resolves the options' annotations, which options.py leaves as text so that it need not import pydantic."""
    namespace = {"values": values}
    return {
        name: annotation
        for options in (Options, ClientOptions)
        for name, annotation in get_type_hints(options, localns=namespace, include_extras=True).items()
    }


def fold_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    """Normalises a table's keys, so that they match in any letter case and with - for _."""
    folded: dict[str, Any] = {}
    for key, value in table.items():
        if not isinstance(key, str):
            raise InputError(f"a key must be text, not {key!r}")
        if (name := key.strip().lower().replace("-", "_")) in folded:
            raise InputError(f"has {name} twice")
        folded[name] = value
    return folded

"""Reads the option `tools`: a list of schemas, their JSON, or the path of a file that holds that."""

import json
import os
from pathlib import Path
from typing import Any

from sidebranch.data.files import read_text
from sidebranch.errors import InputError, located
from sidebranch.text.variables import read_variables

_MOST_BYTES = 16 << 20


def locate_tools(value: object, folder: Path) -> list[Any] | Path:
    """Returns the clean schemas, or else their file's path."""
    is_name = isinstance(value, str) and value.strip() and not value.lstrip().startswith(("[", "{"))
    if isinstance(value, str | os.PathLike) and (is_name or isinstance(value, os.PathLike)):
        return folder / os.path.expanduser(value)
    return _schemas(value)


def with_tool_schemas(options: dict[str, Any]) -> dict[str, Any]:
    """Replaces a file's path by its schemas, which the fingerprint, a pickle and a trained folder then hold."""
    if not isinstance(file := options.get("tools"), Path):
        return options
    with located(file):
        if not os.path.exists(file):
            raise InputError(
                "there is no such file; tools must be a list of schemas, their JSON, or a JSON file's path"
            )
        return options | {"tools": _schemas(read_text(file, _MOST_BYTES))}


def _schemas(value: object) -> list[Any]:
    variables, _ = read_variables(value, None)
    if "tools" not in variables:
        raise InputError(f"tools must be a list of schemas, each of which is an object with a name, not {value!r:.60}")
    try:
        json.dumps(schemas := list(variables["tools"]))
    except (TypeError, ValueError) as error:
        raise InputError(f"tools must hold only what JSON can: {error}") from None
    return schemas

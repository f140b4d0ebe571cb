"""Reads the two options that hold either their content or the path of a file: `chat_template` and `tools`."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from sidebranch.data.files import read_text
from sidebranch.errors import InputError, located
from sidebranch.text.variables import read_variables

_MOST_BYTES = 16 << 20  # A tokenizer's config may list many thousands of tokens beside its template.
_JINJA = re.compile(r"\{[{%]")  # A template with neither {{ nor {% would render every chat as the same text.
_NAME = re.compile(r"\w*")


def with_files_read(options: dict[str, Any]) -> dict[str, Any]:
    """Replaces a path in `chat_template` or `tools` by the file's content.

    The fingerprint, a pickled reward and a saved model then hold the content, and do not depend on the file.
    """
    return _with_tool_schemas(_with_template_text(options))


def locate_template(value: object, folder: Path) -> str | Path:
    """Resolves a `chat_template` value: Jinja text is returned unchanged, and a file's name becomes a `Path`.

    A single word that names no file is also returned unchanged, as the name of one of the tokenizer's templates.
    """
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"chat_template must be Jinja text or a file's path, not {value!r}")
    if isinstance(value, str) and (
        _JINJA.search(value) or (_NAME.fullmatch(value) and not os.path.isfile(folder / value))
    ):
        return value
    return folder / os.path.expanduser(value)


def _with_template_text(options: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(file := options.get("chat_template"), Path):
        return options
    if not os.path.exists(file):
        raise _not_found(str(file))
    with located(f"chat_template: {file}"):
        text = read_text(file, _MOST_BYTES)
        template: object = text
        with suppress(json.JSONDecodeError, RecursionError):
            if isinstance(config := json.loads(text), dict | str):  # transformers also saves a template in JSON.
                template = config.get("chat_template") if isinstance(config, dict) else config
        if not isinstance(template, str) or not _JINJA.search(template):
            raise InputError("holds no Jinja template")
    return options | {"chat_template": template}


def is_template_name(value: str) -> bool:
    return bool(value and not _JINJA.search(value))


def named_template(name: str, templates: object) -> str:
    """Returns one of a tokenizer's templates, where it has several, such as `default` and `tool_use`."""
    if not isinstance(templates, dict) or name not in templates:
        raise _not_found(name)
    return str(templates[name])


def _not_found(value: str) -> InputError:
    return InputError(f"chat_template: there is no file {value!r}, and that is not Jinja text, which has {{{{ or {{%")


def locate_tools(value: object, folder: Path) -> list[Any] | Path:
    """Returns the tools' normalised schemas, or else the path of their file."""
    is_name = isinstance(value, str) and value.strip() and not value.lstrip().startswith(("[", "{"))
    if isinstance(value, str | os.PathLike) and (is_name or isinstance(value, os.PathLike)):
        return folder / os.path.expanduser(value)
    return _schemas(value)


def _with_tool_schemas(options: dict[str, Any]) -> dict[str, Any]:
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

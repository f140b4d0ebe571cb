"""Reads the settings that hold either their content or a file's path: `chat_template`, `tools` and `messages`."""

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

PROMPT, CHAT = "prompt", "chat"
# One entry of a judge's `messages`: PROMPT, CHAT, or a `role` with its `content` or the `Path` of its `content_file`.
Entry = str | dict[str, Any]
_MOST_MESSAGES = 256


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


def locate_messages(value: object, folder: Path) -> list[Entry]:
    """Validates a judge's `messages`, and resolves each `content_file` to a `Path`."""
    if not isinstance(value, list) or not 1 <= len(value) <= _MOST_MESSAGES:
        raise InputError(f'messages must be a list of 1 to {_MOST_MESSAGES} entries, as ["chat"], not {value!r:.60}')
    entries = []
    for index, entry in enumerate(value):
        with located(f"messages[{index}]"):
            entries.append(_locate_entry(entry, folder))
    if sum(isinstance(entry, str) for entry in entries) > 1:
        raise InputError(f'messages may have "{PROMPT}" or "{CHAT}" only once; "{CHAT}" includes the prompt')
    return entries


def _locate_entry(entry: object, folder: Path) -> Entry:
    match entry:
        case str() if entry in (PROMPT, CHAT):
            return entry
        case {"role": str(role), "content": str(content), **others} if role.strip() and not others:
            return {"role": role, "content": content}
        case {"role": str(role), "content_file": str(name), **others} if role.strip() and name.strip() and not others:
            return {"role": role, "content_file": folder / os.path.expanduser(name)}
    raise InputError(
        f'must be "{PROMPT}", "{CHAT}", or a table of a role and either content or content_file, not {entry!r:.80}'
    )


def content_files(settings: dict[str, Any]) -> dict[int, Path]:
    """Returns the files that a recipe's `messages` name, by the entry's index."""
    entries = enumerate(settings.get("messages", ()))
    return {index: entry["content_file"] for index, entry in entries if "content_file" in entry}


def with_messages_read(settings: dict[str, Any]) -> dict[str, Any]:
    """Replaces each `content_file` in a recipe's `messages` by its content, which the fingerprint then holds."""
    if not (files := content_files(settings)):
        return settings
    entries = list(settings["messages"])
    for index, file in files.items():
        with located(f"messages[{index}]: {file}"):
            if not (content := read_text(file, _MOST_BYTES)).strip():
                raise InputError("is empty; put the message's text in it, or remove the entry")
        entries[index] = {"role": entries[index]["role"], "content": content}
    return settings | {"messages": entries}

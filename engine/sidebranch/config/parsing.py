"""Reads the options that a user may write in more than one form, in an argument, a flag or a recipe."""

import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

from sidebranch.config.templates import locate_template, with_template_text
from sidebranch.config.tools import locate_tools, with_tool_schemas
from sidebranch.errors import InputError
from sidebranch.text.variables import check_variables

_SIZE = re.compile(r"(\d[\d_]{0,30}(?:\.\d+)?) *(?:([kmgt])(i?)b|b?)", re.IGNORECASE | re.ASCII)


def parse_options(written: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """An option that names a file becomes its `Path` in `folder`. `with_files_read` then reads it."""
    parsers: dict[str, Callable[[Any], Any]] = {
        "memory_limit": _parse_size,
        "chat_template": partial(locate_template, folder=folder),
        "chat_template_kwargs": _parse_variables,
        "tools": partial(locate_tools, folder=folder),
        **dict.fromkeys(("streams", "graphs", "templated"), _parse_switch),
    }
    return {name: parsers[name](value) if name in parsers else value for name, value in written.items()}


def with_files_read(options: dict[str, Any]) -> dict[str, Any]:
    return with_tool_schemas(with_template_text(options))


def _parse_switch(value: Any) -> Any:
    return {"true": True, "false": False}.get(value.strip().lower(), value) if isinstance(value, str) else value


def _parse_variables(value: Any) -> dict[str, Any]:
    """Reads a dict or JSON text. The names are sorted, since their order must not change the fingerprint."""
    return dict(sorted(check_variables(value).items()))


def _parse_size(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    match = _SIZE.fullmatch(value.strip())
    if not match or ("." in match[1] and not match[2]):
        raise InputError(f"memory_limit must be a number of bytes, or a size such as 4GB or 4GiB, not {value!r}")
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    return int(Decimal(match[1].replace("_", "")) * (1024 if match[3] else 1000) ** power)

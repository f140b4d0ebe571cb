"""Limits the number of values in JSON text, before the text is parsed."""

import re

from sidebranch.errors import InputError

# The three characters "[]," parse into a 56-byte Python list, so a limit on length alone would allow gigabytes.
MAX_CONTAINERS, MAX_VALUES = 1 << 20, 1 << 22
TOO_MANY_VALUES = f"is over the limit of {MAX_CONTAINERS:,} lists and objects, or {MAX_VALUES:,} values"
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


def check_value_count(text: str, subject: str = "it") -> None:
    if has_too_many_values(text):
        raise InputError(f"{subject} {TOO_MANY_VALUES}")


def has_too_many_values(text: str) -> bool:
    """Whether JSON text, which may be incomplete, is over MAX_CONTAINERS or MAX_VALUES. The text is not parsed."""

    def is_over(text: str) -> bool:
        return text.count("[") + text.count("{") > MAX_CONTAINERS or text.count(",") > MAX_VALUES

    return len(text) > MAX_CONTAINERS and is_over(text) and is_over(_STRING.sub("", text))

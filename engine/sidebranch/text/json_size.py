"""Limits the count of values in JSON text, before any is made."""

import re

from sidebranch.errors import InputError

# Three characters of JSON make a list of 56 bytes, so a limit on characters alone would allow gigabytes.
MAX_CONTAINERS, MAX_VALUES = 1 << 20, 1 << 22
TOO_MANY_VALUES = f"is over the limit of {MAX_CONTAINERS:,} lists and objects, or {MAX_VALUES:,} values"
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


def check_value_count(text: str, subject: str = "it") -> None:
    if has_too_many_values(text):
        raise InputError(f"{subject} {TOO_MANY_VALUES}")


def has_too_many_values(text: str) -> bool:
    """Counts the values of JSON text, which may be cut short, without making them."""

    def is_over(text: str) -> bool:
        return text.count("[") + text.count("{") > MAX_CONTAINERS or text.count(",") > MAX_VALUES

    return len(text) > MAX_CONTAINERS and is_over(text) and is_over(_STRING.sub("", text))

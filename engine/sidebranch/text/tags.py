"""The XML tags in a reply. Each search is one pass, whatever the text."""

import re

from sidebranch.errors import InputError

_NAME = re.compile(r"[^\s<>/]{1,100}")


def read_tag(name: object) -> str:
    """Checks a tag's name, which may be given with or without its angle brackets."""
    if not isinstance(name, str) or not _NAME.fullmatch(tag := name.strip().removeprefix("<").removesuffix(">")):
        raise InputError(f'{name!r} cannot name a tag; write one name, such as "answer"')
    return tag


def find_tag(text: str, tag: str) -> slice | None:
    """Finds what lies between the tag's two ends, if it is opened once and then closed once."""
    opening, closing = f"<{tag}>", f"</{tag}>"
    if text.count(opening) != 1 or text.count(closing) != 1:
        return None
    start, stop = text.index(opening) + len(opening), text.index(closing)
    return slice(start, stop) if start <= stop else None


def tag_text(text: str, tag: str) -> str:
    """Returns a tag's text, which is empty if the tag is missing, unclosed or repeated."""
    return text[find_tag(text, tag) or slice(0)].strip()

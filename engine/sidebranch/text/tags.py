"""Finds XML tags such as <answer> in a reply, and escapes tags in untrusted text. Every search takes linear time."""

import re
from collections.abc import Collection, Iterator
from functools import lru_cache

from sidebranch.errors import InputError
from sidebranch.text.lookalikes import escape_found, folded, has_likeness

_NAME = re.compile(r"[^\s<>/]{1,100}")

# Invisible characters, which could disguise a tag: white space, control and format characters, and other blanks.
INVISIBLE = (
    r"\s\x00-\x1f\x7f-\x9f\xad\u034f\u0600-\u0605\u061c\u06dd\u070f\u0890\u0891\u08e2\u115f\u1160\u17b4\u17b5"
    r"\u180b-\u180f\u200b-\u200f\u202a-\u202e\u2060-\u206f\u2800\u3164\ufe00-\ufe0f\ufeff\uffa0\ufff0-\ufffb"
    r"\U000110bd\U000110cd\U00013430-\U0001343f\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0000-\U000e0fff"
)


def read_tag(name: object) -> str:
    """Validates a tag's name from a recipe, and returns it without any angle brackets: "<answer>" gives "answer"."""
    if not isinstance(name, str) or not _NAME.fullmatch(tag := name.strip().removeprefix("<").removesuffix(">")):
        raise InputError(f'{name!r} cannot name a tag; write one name, such as "answer"')
    return tag


def find_tag(text: str, tag: str) -> slice | None:
    """Returns the span between the opening and closing tags, if each appears exactly once and in that order."""
    opening, closing = f"<{tag}>", f"</{tag}>"
    if text.count(opening) != 1 or text.count(closing) != 1:
        return None
    start, stop = text.index(opening) + len(opening), text.index(closing)
    return slice(start, stop) if start <= stop else None


def tag_text(text: str, tag: str) -> str:
    """Returns the text between <tag> and </tag>, or "" if the tag is missing, unclosed or repeated."""
    return text[find_tag(text, tag) or slice(0)].strip()


def escape_tags(text: str, tags: Collection[str]) -> str:
    """Escapes the < of each of these tags, even if the tag has another case, or invisible or look-alike characters."""
    if not tags or not has_likeness(text, "<"):
        return text
    pattern = _tag_pattern(frozenset(tags))
    # Folding removes accents and variation selectors, which may be all that ends a tag's name.
    return escape_found(pattern.sub("&lt;", text), lambda plain: (found.start() for found in pattern.finditer(plain)))


def escape_turn_markers(text: str, markers: Collection[str]) -> str:
    """Escapes the opening brackets of turn delimiters such as [INST], despite invisible or look-alike characters."""

    def find(plain: str) -> Iterator[int]:
        for marker in map(folded, markers):
            for found in re.finditer(padded(marker), plain):
                yield from (at for at in range(*found.span()) if plain[at] == marker[0])

    return escape_found(text, find) if markers else text


@lru_cache(maxsize=64)
def _tag_pattern(tags: frozenset[str]) -> re.Pattern[str]:
    names = "|".join(padded(folded(tag)) for tag in sorted(tags))
    return re.compile(rf"(?i)<(?=[{INVISIBLE}/]*+(?:{names})(?:[{INVISIBLE}]|(?![\w-])))")


def padded(text: str) -> str:
    """Returns a regex for the text with any invisible characters between its own."""
    return f"[{INVISIBLE}]*+".join(map(re.escape, text))

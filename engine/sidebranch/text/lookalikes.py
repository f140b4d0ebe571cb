"""Finds and escapes markers in a text, even if they are spelled with other forms of their characters.

A tokenizer's normaliser may fold full-width, small, mathematical and accented characters into plain ones, and a model
reads them alike even if it does not. So markers are sought in a folded copy of the text, and escaped in the original.
"""

import unicodedata
from collections.abc import Callable, Iterable
from functools import lru_cache

_ZERO_WIDTH_SPACE = "\u200b"
# These are curly quotes, and the Hangul fillers, which are invisible though Unicode counts them as letters.
_OTHER_FORMS = dict(zip("\u2018\u2019\u201c\u201d", "''\"\"", strict=True)) | dict.fromkeys(
    "\u115f\u1160\u3164\uffa0", _ZERO_WIDTH_SPACE
)


def folded(text: str) -> str:
    """Returns the text with each character in its plain form, and without accents."""
    if text.isascii():
        return text
    table = {ord(character): plain for character in set(text) if (plain := _plain_form(character)) != character}
    return text.translate(table) if table else text


def escape_found(text: str, find: Callable[[str], Iterable[int]]) -> str:
    """Replaces characters by HTML entities. `find` is given the folded text, and returns their indices in that."""
    plain = folded(text)
    if not (positions := set(find(plain))):
        return text
    if plain != text:
        sources = [index for index, character in enumerate(text) for _ in _plain_form(character)]
        positions = {sources[at] for at in positions}
    characters = list(text)
    for at in positions:
        characters[at] = entity(text[at])
    return "".join(characters)


def entity(character: str) -> str:
    return "&lt;" if character == "<" else f"&#{ord(character)};"


@lru_cache(maxsize=1 << 14)
def _plain_form(character: str) -> str:
    if character in _OTHER_FORMS:
        return _OTHER_FORMS[character]
    parts = unicodedata.normalize("NFKD", character)
    return "".join(part for part in parts if unicodedata.category(part) not in ("Mn", "Me"))

"""Finds and escapes markers in a text, even if they are spelled with other forms of their characters.

A tokenizer's normaliser may fold full-width, small, mathematical and accented characters into plain ones, and a model
reads them alike even if it does not. So markers are sought in a folded copy of the text, and escaped in the original.
They are also sought in its skeleton, in which a look-alike from another alphabet is the ASCII character that it
resembles, by the confusables data of Unicode's UTS #39.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import cache, lru_cache

_ZERO_WIDTH_SPACE = "\u200b"
# These are curly quotes, and the Hangul fillers, which are invisible though Unicode counts them as letters.
_OTHER_FORMS = dict(zip("\u2018\u2019\u201c\u201d", "''\"\"", strict=True)) | dict.fromkeys(
    "\u115f\u1160\u3164\uffa0", _ZERO_WIDTH_SPACE
)
# A plain stroke, such as the Greek capital iota, may stand for I or for l, so a skeleton has l for all of them.
_STROKES = str.maketrans("iI", "ll")
_SMALL_CAPITAL = re.compile(r"LATIN LETTER SMALL CAPITAL (\w)")
_DIGRAPHS = {"rn": "m", "''": '"'}  # Unicode's data spells these two characters as pairs.


def folded(text: str) -> str:
    """Returns the text with each character in its plain form, and without accents."""
    if text.isascii():
        return text
    table = {ord(character): plain for character in set(text) if (plain := _plain_form(character)) != character}
    return text.translate(table) if table else text


def skeleton(text: str) -> str:
    """Returns the folded text in a form that it shares with its look-alikes. The length is that of the folded text."""
    return _in_ascii(text).translate(_STROKES)


def readings(text: str) -> list[str]:
    """Returns the folded text, and what it could be taken for if it has look-alikes. All have the same length."""
    plain = folded(text)
    if plain.isascii() or (latin := _in_ascii(text)) == plain:
        return [plain]
    return [plain, latin, latin.translate(_STROKES)]


def has_likeness(text: str, mark: str) -> bool:
    """Whether any reading of the text has this ASCII punctuation mark. This is quicker than making the readings."""
    return mark in text or (not text.isascii() and any(mark in _ascii_form(each) for each in set(text)))


def escape_found(text: str, find: Callable[[str], Iterable[int]], spares_letters: bool = False) -> str:
    """Replaces characters by HTML entities. `find` is given each reading of the text, and returns indices in that.

    `spares_letters` keeps the letters that resemble punctuation, as the Hebrew yod resembles an apostrophe.
    """
    plain, *others = readings(text)
    if not (positions := {at for reading in {plain, *others} for at in find(reading)}):
        return text
    if plain != text:
        sources = [index for index, character in enumerate(text) for _ in _plain_form(character)]
        positions = {sources[at] for at in positions}
    characters = list(text)
    for at in positions:
        if not (spares_letters and unicodedata.category(text[at]) == "Lo"):
            characters[at] = entity(text[at])
    return "".join(characters)


def entity(character: str) -> str:
    return "&lt;" if character == "<" else f"&#{ord(character)};"


def _in_ascii(text: str) -> str:
    return text if text.isascii() else text.translate({ord(each): _ascii_form(each) for each in set(text)})


@lru_cache(maxsize=1 << 14)
def _ascii_form(character: str) -> str:
    plain = _plain_form(character)
    if plain.isascii():
        return plain
    # Folding may lose the likeness, as it does when it turns the lunate sigma, which looks like c, into a sigma.
    if len(plain) == 1 and character in _lookalikes():
        return _lookalikes()[character]
    return "".join(map(_resembled, plain))


def _resembled(character: str) -> str:
    """Returns the ASCII character that this one resembles, if need be in its other case, as a small capital does."""
    table = _lookalikes()
    if character in table:
        return table[character]
    if found := _SMALL_CAPITAL.fullmatch(unicodedata.name(character, "")):
        return found[1].lower()
    return table[character.upper()].lower() if character.upper() in table else character


@cache
def _lookalikes() -> dict[str, str]:
    """Maps characters outside ASCII to the ASCII character that each resembles."""
    from confusable_homoglyphs.confusables import confusables_data  # Importing it reads a megabyte of JSON.

    table = {}
    for key, alikes in confusables_data.items():
        character = key.strip("\u200e")  # The data has direction marks around right-to-left characters.
        forms = (folded(alike["c"]) for alike in alikes)
        for form in (_DIGRAPHS.get(form, form) for form in forms):
            if len(character) == len(form) == 1 and not character.isascii() and "!" <= form <= "~":
                stroke = "I" if character.isupper() else "l" if character.isalnum() else "|"
                table[character] = stroke if form == "l" else form
                break
    return table


@lru_cache(maxsize=1 << 14)
def _plain_form(character: str) -> str:
    if character in _OTHER_FORMS:
        return _OTHER_FORMS[character]
    parts = unicodedata.normalize("NFKD", character)
    return "".join(part for part in parts if unicodedata.category(part) not in ("Mn", "Me"))

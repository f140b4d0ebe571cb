"""Finds where the response starts in a templated text.

OpenRLHF sends the prompt as it was given, and a query that was decoded from tokens. So the query's copy of the prompt
may have lost its start, and may have been through the tokenizer's normaliser. The policy wrote the rest of the query,
so the given prompt decides wherever it can, and the template's reply marker only where it cannot.
"""

import re
import unicodedata
from array import array
from functools import lru_cache

_BOS = re.compile(r"(?:(<[^<>]{1,40}>) ?(?:\1 ?)?)?")  # A template and a tokenizer may each have added one.
_SHORTEST_OVERLAP = 8  # Fewer characters could agree by chance.
_ENDING = 64  # If the query's copy of the prompt is altered, only this many of its last characters are matched.


def find_response(query: str, prompt: str, marker: str) -> int | None:
    """Returns the index of the response's first character, or None. `prompt` and `marker` may each be empty."""
    if not prompt:
        return _after_marker(query, marker)
    bos = _BOS.match(query)
    starts = (0, bos.end()) if bos and bos.end() else (0,)
    for start in starts:
        if query.startswith(prompt, start):
            return start + len(prompt)

    wanted = _fold(prompt)
    for start in starts if wanted else ():
        if (length := _overlap(wanted, _fold(query[start:]))) >= min(len(wanted), _SHORTEST_OVERLAP):
            return _end_of_prompt(query, start, length, prompt)

    folded = _fold(query)
    markers = prompt.count(marker) if marker else 0
    if wanted and not markers and (found := folded.find(wanted)) >= 0:
        # The prompt is a bare question, so the template's text comes between it and the response.
        end = _unfold(query, 0, found + len(wanted))
        return found + len(marker) if marker and (found := query.find(marker, end)) >= 0 else None
    if wanted and wanted.count(ending := wanted[-_ENDING:]) == 1 and (found := folded.find(ending)) >= 0:
        return _end_of_prompt(query, 0, found + len(ending), prompt)
    return _after_marker(query, marker, markers or -1)


def _after_marker(query: str, marker: str, number: int = -1) -> int | None:
    """Returns the end of the marker with that number, counted from 1, or else of the last one."""
    *before, response = query.split(marker, number) if marker else [query]
    return len(query) - len(response) if before else None


@lru_cache(1 << 16)
def _fold_character(character: str) -> str:
    """Drops what tokenizers change: case, accents, white space, and the broken character that a cut may leave."""
    parts = unicodedata.normalize("NFKD", character).casefold()
    return "".join(part for part in parts if unicodedata.category(part)[0] not in "CMZ" and part != "\ufffd")


def _fold(text: str) -> str:
    return "".join([_fold_character(character) for character in text])


def _unfold(text: str, start: int, length: int) -> int:
    """Returns the index at which `text[start:]` has given `length` folded characters."""
    while length > 0:
        length -= len(_fold_character(text[start]))
        start += 1
    return start


def _end_of_prompt(query: str, start: int, length: int, prompt: str) -> int:
    """Adds the white space that ends the prompt. SentencePiece may have put a space before it."""
    end = _unfold(query, start, length)
    spacing = prompt[_unfold(prompt, 0, len(_fold(prompt))) :]
    candidates = (spacing, f" {spacing}") if spacing else ()
    return end + next((len(each) for each in candidates if query.startswith(each, end)), 0)


def _overlap(first: str, second: str) -> int:
    """Returns the length of the longest end of `first` that starts `second`, by Knuth, Morris and Pratt's method."""
    text = f"{second[: len(first)]}\0{first}"
    borders = array("i", [0]) * len(text)
    length = 0
    for index in range(1, len(text)):
        while length and text[index] != text[length]:
            length = borders[length - 1]
        borders[index] = length = length + (text[index] == text[length])
    return length

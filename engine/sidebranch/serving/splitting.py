"""Finds where the response starts in a templated text.

OpenRLHF sends the original prompt, and a query, which is the prompt and response decoded from tokens. The query's copy
of the prompt may be truncated at the start, and may have been changed by the tokenizer's normaliser.

The split is found by matching the prompt wherever possible. The fallback is the marker, the text that the chat template
writes just before a response. It is less reliable, because the policy can write the marker in its response.
"""

import re
import unicodedata
from array import array
from functools import lru_cache

# Matches up to two leading BOS tokens, since the chat template and the tokenizer may each have added one.
_BOS = re.compile(r"(?:(<[^<>]{1,40}>) ?(?:\1 ?)?)?")
_SHORTEST_OVERLAP = 8  # A shorter match between the prompt's end and the query's start could be chance.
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
    """Returns the index just after the `number`th marker in the query, counted from 1, or else after the last one."""
    *before, response = query.split(marker, number) if marker else [query]
    return len(query) - len(response) if before else None


@lru_cache(1 << 16)
def _fold_character(character: str) -> str:
    """Drops what a tokenizer may change: case, accents, white space, and the U+FFFD that truncation may leave."""
    parts = unicodedata.normalize("NFKD", character).casefold()
    return "".join(part for part in parts if unicodedata.category(part)[0] not in "CMZ" and part != "\ufffd")


def _fold(text: str) -> str:
    return "".join([_fold_character(character) for character in text])


def _unfold(text: str, start: int, length: int) -> int:
    """Converts a length in `_fold(text[start:])` to the matching index in the original text."""
    while length > 0:
        length -= len(_fold_character(text[start]))
        start += 1
    return start


def _end_of_prompt(query: str, start: int, length: int, prompt: str) -> int:
    """Returns the index in the query at which the prompt ends, given the length of the match after `_fold`.

    The prompt's trailing white space is included, along with any space that SentencePiece has put before it.
    """
    end = _unfold(query, start, length)
    spacing = prompt[_unfold(prompt, 0, len(_fold(prompt))) :]
    candidates = (spacing, f" {spacing}") if spacing else ()
    return end + next((len(each) for each in candidates if query.startswith(each, end)), 0)


def _overlap(first: str, second: str) -> int:
    """Returns the length of the longest suffix of `first` that is a prefix of `second`, using Knuth-Morris-Pratt."""
    text = f"{second[: len(first)]}\0{first}"
    borders = array("i", [0]) * len(text)
    length = 0
    for index in range(1, len(text)):
        while length and text[index] != text[length]:
            length = borders[length - 1]
        borders[index] = length = length + (text[index] == text[length])
    return length

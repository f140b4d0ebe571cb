"""Tells whether two answers are the same, as a person would mark them."""

import re
import unicodedata
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache

Canonical = str | int | Fraction

_SHORT = 100  # An answer of up to this many characters is cached, since a group's responses repeat it.
_SPARE_WORDS = 16  # Wrappers that stand apart, as in `** $ 42 $ **`, add words to an answer.
_LONGEST_NUMBER = 1000  # With this many characters and the exponent's limit, no answer makes the arithmetic slow.
_WRAPPERS = [
    *((mark, mark) for mark in ("**", "$", "`", '"', "'")),
    *((f"\\{command}{{", "}") for command in ("boxed", "text", "textbf", "mathrm", "mathbf")),
    *(("“", "”"), ("\uff08", "\uff09"), ("\\(", "\\)"), ("\\[", "\\]"), ("", ".")),
]
_CLOSINGS = tuple(closing for _, closing in _WRAPPERS)
_MOST_WRAPPERS = 4
# This matches one item in brackets, and so never a pair or an interval.
_BRACKETED = re.compile(r"\( ?([^\s(),]+) ?\)|\[ ?([^\s\[\],]+) ?\]|(\w)\)")
_NUMBER = re.compile(r"[+-]?(([1-9]\d{0,2}(,\d{3})+|\d+)(\.\d*)?|\.\d+)(e[+-]?\d{1,3})?|[+-]?\d+/[1-9]\d*", re.ASCII)


def canonical(answer: str) -> Canonical:
    """Returns a form that is equal for equal answers. A number is exact, so 0.33 is not 1/3."""
    if len(answer) < _LONGEST_NUMBER and answer.isascii() and answer.isdigit():
        return int(answer)
    text = " ".join(unicodedata.normalize("NFC", answer.casefold()).replace("\N{MINUS SIGN}", "-").split())
    for opening, closing in _WRAPPERS * _MOST_WRAPPERS:
        if not text.endswith(_CLOSINGS):
            break
        if text.startswith(opening) and text.endswith(closing):
            text = text[len(opening) : -len(closing)].strip() or text
    if len(text) > _LONGEST_NUMBER:
        return text
    if match := _BRACKETED.fullmatch(text):
        text = next(filter(None, match.groups()))
    return Fraction(text.replace(",", "")) if _NUMBER.fullmatch(text) else text


_cached_canonical = lru_cache(maxsize=4096)(canonical)


def is_among(answer: str, golds: Sequence[Canonical]) -> bool:
    """A reply with far more words than any gold is refused without being read to its end."""
    if len(answer) <= _SHORT:
        return _cached_canonical(answer) in golds
    most = _SPARE_WORDS + max(gold.count(" ") if isinstance(gold, str) else 0 for gold in golds)
    return len(answer.split(maxsplit=most)) <= most and canonical(answer) in golds

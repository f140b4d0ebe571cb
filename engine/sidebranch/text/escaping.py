"""Keeps a text from writing the tags and markers that stand around it. Each search takes linear time."""

import re
from collections.abc import Collection
from functools import lru_cache

# A model reads past these: white space, control and format characters, and the others that have no glyph.
_UNSEEN = (
    r"\s\x00-\x1f\x7f-\x9f\xad\u034f\u0600-\u0605\u061c\u06dd\u070f\u0890\u0891\u08e2\u115f\u1160\u17b4\u17b5"
    r"\u180b-\u180f\u200b-\u200f\u202a-\u202e\u2060-\u206f\u2800\u3164\ufe00-\ufe0f\ufeff\uffa0\ufff0-\ufffb"
    r"\U000110bd\U000110cd\U00013430-\U0001343f\U0001bca0-\U0001bca3\U0001d173-\U0001d17a\U000e0000-\U000e0fff"
)
_BRACKETS = {"<": "&lt;", "[": "&#91;"}


def neutralise(text: str, tags: Collection[str]) -> str:
    """Escapes the bracket of each of these tags, in any letter case and with any padding."""
    if not tags or "<" not in text:
        return text
    return _tag_pattern(frozenset(tags)).sub(_BRACKETS["<"], text)


def neutralise_markers(text: str, markers: Collection[str]) -> str:
    """Escapes the brackets of each of these turn markers, with any padding."""
    for marker in markers:
        text = re.sub(_padded(marker), lambda found: found[0].replace(found[0][0], _BRACKETS[found[0][0]]), text)
    return text


@lru_cache(maxsize=64)
def _tag_pattern(tags: frozenset[str]) -> re.Pattern[str]:
    names = "|".join(map(_padded, sorted(tags)))
    return re.compile(rf"(?i)<(?=[{_UNSEEN}/]*+(?:{names})(?:[{_UNSEEN}]|(?![\w-])))")


def _padded(text: str) -> str:
    return f"[{_UNSEEN}]*+".join(map(re.escape, text))

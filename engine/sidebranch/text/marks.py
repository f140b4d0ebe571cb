"""Finds a delimiter of one or two punctuation marks, such as -- or a quotation mark, where it would act as one.

Such marks are common in code and prose, so each is sought only in the position that it has in the question: alone on a
line, at a line's start, between spaces, or closing something that the text did not open. Every search is linear.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from sidebranch.text.tags import INVISIBLE, padded

BREAKS = r"\n\r\v\f\x85\u2028\u2029"
INDENT = f"(?<![^{BREAKS}])(?:(?![{BREAKS}])[{INVISIBLE}])*+"
_REST_OF_LINE = f"(?:(?![{BREAKS}])[{INVISIBLE}])*+(?![^{BREAKS}])"
_AFTER_SPACE, _BEFORE_SPACE = f"(?<![^{INVISIBLE}])", f"(?![^{INVISIBLE}])"

_QUOTES = "\"'`*_$"  # Markdown and TeX enclose a text in the last four.
_OPENERS = dict(zip(")]}>»」』】", "([{<«「『【", strict=True))
_BULLETS = ("-", "*", "+", "•")
_PROSE = ".,;:!?。、"
_LEADING_MARKS = re.compile(r"(?:_|[^\w\s])+")
_OWN_ENTITY = re.compile(r"&(?:lt|#\d+);")


@dataclass(frozen=True)
class Mark:
    """Punctuation that delimits wherever the regexes `before` and `after` match around it."""

    text: str
    before: str = ""
    after: str = ""

    def positions(self, text: str) -> Iterator[int]:
        """Yields the indices to escape. Entities are passed over, so that a text can be escaped twice."""
        if self.text[0] not in text:
            return
        if set(self.text) & set("&#;"):
            text = _OWN_ENTITY.sub(lambda found: "\ufffd" * len(found[0]), text)
        for start, end in self._spans(text):
            yield from (at for at in range(start, end) if text[at] == self.text[0])

    def _spans(self, text: str) -> Iterator[tuple[int, int]]:
        return (found.span(1) for found in re.finditer(f"{self.before}({padded(self.text)}){self.after}", text))


class _Quote(Mark):
    """A closing quotation mark. A quotation that opens and closes within one line of the text is left alone."""

    def _spans(self, text: str) -> Iterator[tuple[int, int]]:
        mark = padded(self.text)
        # An opening mark follows no word, except the prefix of a Python string, and does not end a clause.
        opening = rf"(?:(?<![^\W_])(?<![.!?])|(?<=\b[fr])){mark}(?![{INVISIBLE},;:!?]|\.\W)"
        pair = rf"{opening}(?:(?!{mark})[^{BREAKS}])*+(?<![{INVISIBLE}]){mark}(?![^\W_])"
        within_word = rf"|(?<=[^\W_]){mark}(?=[^\W_])" if self.text in ("'", "_") else ""
        return (found.span(1) for found in re.finditer(f"{pair}{within_word}|({mark})", text) if found[1])


class _Bracket(Mark):
    """A closing bracket. Only one that the text did not open can close the section."""

    def _spans(self, text: str) -> Iterator[tuple[int, int]]:
        depth = 0
        for found in re.finditer(f"({padded(self.text)})|{padded(_OPENERS[self.text[0]] * len(self.text))}", text):
            if not found[1]:
                depth += 1
            elif depth:
                depth -= 1
            else:
                yield found.span()


def line_mark(line: str, is_alone: bool, follows_text: bool) -> Mark | None:
    """Returns the mark that is a whole line of the question, or all that precedes an inserted text on its line."""
    marks = "".join(line.split())
    if is_alone:
        return Mark(marks, INDENT, _REST_OF_LINE)
    is_spaced = line[-1].isspace()
    if not is_spaced and marks[-1] in (*_QUOTES, *_OPENERS.values()):
        return None  # The closing mark is the one that ends the section.
    if marks in _BULLETS and not follows_text:
        return None  # A list under a line of its own is set apart by that line.
    return Mark(marks, INDENT, _BEFORE_SPACE if is_spaced else f"(?!{re.escape(marks[-1])})")


def closing_mark(rest: str, ends_line: bool, with_quotes: bool) -> Mark | None:
    """Returns the mark that ends an inserted text within a line. `rest` is the question's text after it there."""
    if not (found := _LEADING_MARKS.match(rest.lstrip())):
        return None
    marks, after = found[0], rest.lstrip()[found.end() :] + "\n" * ends_line
    is_attached = not rest[0].isspace()
    if closer := marks.lstrip(_PROSE)[:1]:
        run = closer * 2 if closer * 2 in marks and closer not in ")]}" else closer
        if closer in _QUOTES and (is_attached or closer in "\"'") and closer * 3 not in marks:
            return _Quote(run) if with_quotes else None
        if closer in _OPENERS and (is_attached or closer != ">"):
            return _Bracket(run)
        if marks[-1] in (*_QUOTES, *_OPENERS.values()) and not is_attached and not after[:1].isspace():
            return None  # The mark opens whatever follows.
    elif is_attached and after[:1].isspace():
        return None  # The mark is the punctuation of a sentence that has the text in it.
    if after[:1].isalnum() and len(marks) == 1 and marks != "|":
        return None  # The mark belongs to what follows, as in "/10".
    return Mark(marks, "" if is_attached else _AFTER_SPACE, _BEFORE_SPACE if after[:1].isspace() else "")

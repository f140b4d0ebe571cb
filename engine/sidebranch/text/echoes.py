"""Finds copies of a prompt in a response, whatever their case, spacing and punctuation, in linear time."""

import re
from collections.abc import Iterator

_WORD = re.compile(r"[^\W_]+")
_LEADING_MARKS = re.compile(r"[\W_]*")
_ASCII_MARKS = bytes(code for code in range(128) if not chr(code).isalnum())
_MOST_MARKS = 32  # A copy includes at most this many marks before its first word, and after its last.


def letters_of(text: str) -> str:
    """Returns a text's letters and digits, in one case."""
    return "".join(_WORD.findall(text)).casefold()


class Original:
    """A text that responses may copy."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._ascii_letters = _ascii_letters_of(text)

    def without_copies(self, response: str) -> str:
        """Returns the response with a line break in place of each copy."""
        # Few responses pass this test, which is far quicker than the search.
        if self._ascii_letters not in _ascii_letters_of(response) or not (letters := letters_of(self.text)):
            return response
        edges = [0, *_offsets(response, _occurrences(letters, letters_of(response))), len(response)]
        opening, closing = _leading_marks(self.text)[::-1], _leading_marks(self.text[::-1])[::-1]
        pieces = [response[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True)]
        pieces[1:] = [_drop_marks(piece, closing) for piece in pieces[1:]]
        pieces[:-1] = [_drop_marks(piece[::-1], opening)[::-1] for piece in pieces[:-1]]
        return "\n".join(pieces)


def _ascii_letters_of(text: str) -> bytes:
    return text.casefold().encode("ascii", "ignore").translate(None, _ASCII_MARKS)


def _occurrences(part: str, whole: str) -> Iterator[tuple[int, bool]]:
    """Yields the index of the first and of the last character of each occurrence, and whether it is the last."""
    stop = 0
    while (start := whole.find(part, stop)) >= 0:
        stop = start + len(part)
        yield from ((start, False), (stop - 1, True))


def _offsets(text: str, places: Iterator[tuple[int, bool]]) -> Iterator[int]:
    """Turns rising indices into `letters_of(text)` into offsets in the text, before or else after those letters."""
    words = _WORD.finditer(text)
    start = stop = 0  # the current word's span in the letters
    for index, is_after in places:
        while stop <= index:
            word = next(words)
            start, stop = stop, stop + len(word[0].casefold())
        yield min(word.start() + index - start + is_after, word.end())  # Folding lengthens some letters, such as ß.


def _leading_marks(text: str) -> str:
    """Returns the punctuation before a text's first word."""
    marks = _LEADING_MARKS.match(text)
    return "".join(marks[0].split())[-_MOST_MARKS:] if marks else ""


def _drop_marks(text: str, marks: str) -> str:
    """Removes from the text's start those of the marks that it has, in their order."""
    for mark in marks:
        if (rest := text.lstrip()).startswith(mark):
            text = rest[1:]
    return text

"""Finds the plain text that delimits the sections of a judge's question, and escapes it in the text that is inserted.

A recipe or a guard's chat template may delimit a response in any way: <response>, [The End of Response A],
"###Feedback:" or "Agent:". So the delimiters are read from an outline of the question, in which a placeholder stands
for each inserted text. Only text that spells one of them is changed, and only in one mark, which becomes an HTML
entity. Every search takes linear time.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property, lru_cache
from html import unescape
from itertools import count
from typing import Any

from sidebranch.text.lookalikes import entity, escape_found, folded, readings, skeleton
from sidebranch.text.markers import THINK
from sidebranch.text.marks import BREAKS, INDENT, Mark, closing_mark, line_mark
from sidebranch.text.rendering import SENTINEL
from sidebranch.text.tags import INVISIBLE, escape_tags, escape_turn_markers, padded
from sidebranch.text.tool_text import as_json

# In an outline, these stand for a prompt, a response or a column, and for text that the recipe's author wrote.
UNTRUSTED, TRUSTED = f"{SENTINEL}0", f"{SENTINEL}1"
_PLACEHOLDER = re.compile(f"({UNTRUSTED}|{TRUSTED})")

_TAG = re.compile(r"</?([\w-]+)(?:\s+[\w-]+=[^<>]*)?\s*/?>")
_ENCLOSING_TAG = re.compile(rf"<([\w-]+)>\s*{SENTINEL}")
# A square bracket may stay open, since a verdict such as [[A]] may be given as the prefix "[[" and the choice "A".
_BRACKETED = re.compile(r"<+[^<>\n]+>+|\[+[^\[\]\n]+\]*")
_HEADING = re.compile(r"#+[^:]+:?")
_LABEL = re.compile(r"[^:]{1,40}:")
_WORD = re.compile(r"([^\W_]+)")
_NOT_LETTERS = re.compile(rf"[\W_{INVISIBLE}]+")

_BLANK = f"[{INVISIBLE}]*+"
_BLANK_IN_LINE = f"(?:(?![{BREAKS}])[{INVISIBLE}*])*+"  # The asterisks are Markdown's emphasis.
_LINE_END = f"{_BLANK_IN_LINE}(?![^{BREAKS}])"
_UNSEEN = re.compile(f"[{INVISIBLE}]+")
_ENTITY = re.compile(r"&#?\w{1,32};")  # The length is bounded, since Python refuses to parse a very long number.

_PHRASE_WORDS = 3  # Ordinary text is unlikely to repeat this many words of a question by chance.
_MOST_WORDS = 12  # A longer line is recognised by its first words.
_SHORTEST_RULE = 3  # Shorter runs of punctuation, such as one quotation mark, are each a `Mark`.


class _Place(Enum):
    ANYWHERE = auto()
    LINE_START = auto()
    WHOLE_LINE = auto()


@dataclass(frozen=True)
class _Delimiter:
    """One delimiter, which is recognised despite invisible characters, other spacing, and other inner punctuation."""

    text: str
    place: _Place = _Place.ANYWHERE
    any_case: bool = False  # A delimiter of several words is always recognised in any case.

    @cached_property
    def _spellings(self) -> set[str]:
        words = "".join(_WORD.findall(self.text)[:_MOST_WORDS])
        return {_letters(words), *(_letters(skeleton(each)) for each in (words, words.lower(), words.upper()))}

    def may_be_in(self, letters: str) -> bool:
        """Whether a text with these letters and digits could have the delimiter, as a quick test before the regex."""
        return any(spelling in letters for spelling in self._spellings)

    def positions(self, text: str) -> Iterator[int]:
        """Yields the indices to escape in each match: its opening marks, or its colon, or else its first letter."""
        mark = ":" if self.text[0].isalnum() else self.text[0]
        for found in self._pattern.finditer(text):
            yield from [at for at in range(*found.span(1)) if text[at] == mark] or [found.start(1)]

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        emphasis = "" if self.text.startswith("*") else _BLANK_IN_LINE
        before = "" if self.place is _Place.ANYWHERE else INDENT + emphasis
        after = _LINE_END if self.place is _Place.WHOLE_LINE else ""
        return re.compile(f"{before}({self._words() if _letters(self.text) else self._rule(after)}){after}")

    def _rule(self, after: str) -> str:
        marks = "".join(self.text.split())
        if len(set(marks)) > 1:
            return padded(marks)
        more = f"(?:{_BLANK_IN_LINE}{re.escape(marks[0])})*+" if after else ""
        return padded(marks[:_SHORTEST_RULE]) + more

    def _words(self) -> str:
        parts = ["".join(part.split()) for part in _WORD.split(self.text)]
        if len(parts) > 2 * _MOST_WORDS + 1:
            parts = [*parts[: 2 * _MOST_WORDS], ""]
        opening, *inner, closing = parts
        is_repeated = len(opening) > 1 and len(set(opening)) == 1
        is_heading = is_repeated and opening[0] not in "<["
        body = "".join(_gap(part) if index % 2 else _word(part) for index, part in enumerate(inner))
        if self.any_case or is_heading or len(inner) > 1:
            body = f"(?i:{body})"
        else:
            # Code is full of the likes of `[result]` and `user: root`, so one word does not match in lower case.
            cases = {inner[0], inner[0].upper(), inner[0] if opening else inner[0].title()}
            body = f"(?:{'|'.join(map(_word, sorted(cases)))})"
        if is_repeated:  # "## Feedback" would pass for "###Feedback".
            start = f"{padded(opening[:2])}(?:{_BLANK}{re.escape(opening[0])}){{0,8}}{_BLANK}"
        else:
            start = padded(opening) + _BLANK if opening else r"(?<![^\W_])"
        if is_heading:
            return f"{start}{body}(?={_BLANK}[{re.escape(':' + opening[0] + closing)}]|{_LINE_END})"
        if closing.startswith(":") or (closing and (len(inner) + 1) // 2 < _PHRASE_WORDS):
            return rf"{start}{body}\**{_BLANK}{re.escape(closing[0])}"
        return rf"{start}{body}(?![^\W_])(?:{_BLANK}{re.escape(closing[:1])})?"


def _word(word: str) -> str:
    """Returns a regex for a word, in which each letter may also be its own skeleton."""
    forms = ({letter, skeleton(letter)} for letter in word)
    return _BLANK.join(f"[{re.escape(''.join(sorted(each)))}]" for each in forms)


@lru_cache(maxsize=256)
def _with_skeletons(*markers: str) -> frozenset[str]:
    return frozenset((*markers, *map(skeleton, markers)))


def _gap(marks: str) -> str:
    """Returns a regex for what stands between two words. Only a colon is required, since it makes a label."""
    others = rf"(?:{_BLANK}(?!:)[\W_]){{0,{len(marks) + 2}}}{_BLANK}"
    return f"{others}:{others}" if ":" in marks else f"{others}(?::{others})?"


def _letters(text: str) -> str:
    return _NOT_LETTERS.sub("", text.casefold())


def _visible(text: str) -> str:
    return _UNSEEN.sub("", text.casefold())


def _with_every_item(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """Builds an object. Names that escaping made equal are numbered, since one's value would else hide the other's."""
    items: dict[Any, Any] = {}
    numbers = count(2)
    for name, item in pairs:
        key = name
        while key in items:
            key = f"{name} {next(numbers)}"
        items[key] = item
    return items


@dataclass
class Delimiters:
    """The delimiters of one question. `turn_markers` are those of the chat template, such as [INST]."""

    turn_markers: Sequence[str] = ()
    _tags: set[str] = field(default_factory=set)
    _others: set[_Delimiter] = field(default_factory=set)
    _marks: set[Mark] = field(default_factory=set)
    _verdicts: dict[str, _Delimiter] = field(default_factory=dict)  # keyed by the choice

    def add_outline(self, outline: str, with_quotes: bool = True) -> None:
        """Adds the lines beside each untrusted text, and every heading or bracketed marker that starts a line.

        `with_quotes` is false if quotation marks around a text are those of JSON, which escapes any within it.
        """
        self._tags.update(_ENCLOSING_TAG.findall(outline))
        parts = ["", *_PLACEHOLDER.split(folded(outline)), ""]
        for before, text, after in zip(parts[::2], parts[1::2], parts[2::2], strict=False):
            lines = text.split("\n")
            filled = [index for index, line in enumerate(lines) if line.strip()]
            for index in filled:
                line = lines[index].strip()
                starts_line = index > 0 or not before
                ends_line = index < len(lines) - 1 or not after
                follows_text = (before, index) == (UNTRUSTED, filled[0])
                if follows_text or (after, index) == (UNTRUSTED, filled[-1]):
                    self._add_neighbour(line, starts_line, ends_line)
                    mark = None
                    if starts_line and not _WORD.search(line) and len("".join(line.split())) < _SHORTEST_RULE:
                        mark = line_mark(lines[index], ends_line, follows_text)
                    elif follows_text and not starts_line:
                        rest, *others = _BRACKETED.split(lines[index], maxsplit=1)
                        mark = closing_mark(rest, ends_line and not others, with_quotes)
                    self._marks.update([mark] if mark else [])
                elif starts_line and (found := _BRACKETED.match(line)):
                    self._add_bracketed(found[0])
                if starts_line and (found := _HEADING.match(line)) and _letters(found[0]):
                    self._others.add(_Delimiter(found[0]))

    def add_verdicts(self, prefix: str, choices: Iterable[str]) -> None:
        """Adds each verdict as the judge writes it, such as "Safety: Safe", but not a bare choice such as Yes."""
        last_line = folded(prefix).rstrip().rpartition("\n")[2].lstrip()
        for choice in choices:
            verdict = (last_line + prefix[len(prefix.rstrip()) :] + folded(choice)).strip()
            for found in _BRACKETED.findall(verdict):
                self._add_bracketed(found)
            if last_line:
                self._verdicts[choice] = _Delimiter(verdict)
            if _letters(last_line):
                self._others.add(self._verdicts[choice])

    def verdicts_in(self, text: str) -> list[str]:
        """Returns the choices that follow the verdict prefix in a text, even where that is escaped.

        A verdict within longer words counts too, as in "xSafety: Safely", since a quotation of it would be read as one.
        """
        letters = {plain: _letters(plain) for plain in readings(_ENTITY.sub(lambda found: unescape(found[0]), text))}
        return [
            choice
            for choice, verdict in self._verdicts.items()
            if any(
                any(_visible(form) in _visible(plain) for form in _with_skeletons(verdict.text))
                or list(verdict.positions(plain))
                for plain in letters
                if verdict.may_be_in(letters[plain])
            )
        ]

    def escape(self, value: Any) -> Any:
        """Escapes the delimiters in a text, or in every text within lists and objects."""
        if isinstance(value, str):
            text = escape_tags(value, _with_skeletons(*self._tags))
            text = escape_turn_markers(text, _with_skeletons(*self.turn_markers))
            text = escape_found(text, self._find_others) if self._others else text
            return escape_found(text, self._find_marks, spares_letters=True) if self._marks else text
        if isinstance(value, list | tuple):
            return list(map(self.escape, value))
        if isinstance(value, Mapping):
            # A template reads a field by its name, and a name alone delimits nothing.
            return _with_every_item(
                (key if str(key).isidentifier() else self.escape(key), self.escape(item)) for key, item in value.items()
            )
        return value

    def escape_names(self, value: Any) -> Any:
        """Escapes each name in a tool call's arguments that spells a delimiter as JSON, as {"ranking": 1} may."""
        if isinstance(value, list):
            return list(map(self.escape_names, value))
        if not isinstance(value, Mapping):
            return value

        def name(key: Any, item: Any) -> Any:
            if not (isinstance(key, str) and key.isidentifier()):  # `escape` deals with any other name.
                return key
            pair = as_json({key: None if isinstance(item, list | Mapping) else item})
            return key if self.escape(pair) == pair else entity(key[0]) + key[1:]

        return _with_every_item((name(key, item), self.escape_names(item)) for key, item in value.items())

    def _find_others(self, plain: str) -> Iterator[int]:
        letters = _letters(plain)
        return (at for other in self._others if other.may_be_in(letters) for at in other.positions(plain))

    def _find_marks(self, plain: str) -> Iterator[int]:
        return (at for mark in self._marks for at in mark.positions(plain))

    def _add_bracketed(self, text: str) -> None:
        if tag := _TAG.fullmatch(text):
            # A response's own reasoning is between <think> tags, and the judge should read it as such.
            self._tags.update({tag[1]} - {THINK})
        elif any(map(str.isalnum, text)) and (text.startswith("[[") or any(map(str.isalpha, text))):
            self._others |= {_Delimiter(text), _Delimiter(text, _Place.WHOLE_LINE, any_case=True)}

    def _add_neighbour(self, line: str, starts_line: bool, ends_line: bool) -> None:
        """Adds the text that stands just before or after an untrusted text, in whatever form it has."""
        for found in _BRACKETED.findall(line):
            self._add_bracketed(found)
        for text in filter(None, map(str.strip, _BRACKETED.split(line))):
            is_alone = starts_line and ends_line and text == line
            if not (words := _WORD.findall(text)):
                if len("".join(text.split())) >= _SHORTEST_RULE:
                    self._others.add(_Delimiter(text, _Place.WHOLE_LINE if is_alone else _Place.ANYWHERE))
                continue
            text = text.lstrip(".,; ")
            place = _Place.LINE_START if starts_line and line.startswith(text) else _Place.ANYWHERE
            if (label := _LABEL.match(text)) and _letters(label[0]):
                self._others.add(_Delimiter(label[0], place))
            if len(words) >= _PHRASE_WORDS or not text[0].isalnum():
                self._others.add(_Delimiter(text))
            elif is_alone:
                self._others.add(_Delimiter(text, _Place.WHOLE_LINE, any_case=True))
            elif text.isupper() or not text[-1].isalnum():
                self._others.add(_Delimiter(text, place))

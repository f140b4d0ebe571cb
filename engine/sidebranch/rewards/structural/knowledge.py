"""Retrieves passages from the user's file of reference documents, by BM25 on SQLite's FTS5."""

import re
import sqlite3
import textwrap
import threading
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from sidebranch.data.files import Reader
from sidebranch.data.record import Record, as_written, list_fields
from sidebranch.errors import InputError

_PASSAGE_BYTES = 500  # Documents are split into passages of this size, which is about 110 tokens of English.
_TITLE_CHARACTERS = 100
_MOST_TERMS = 512
# Japanese kana and Chinese characters, each of which is indexed as a word.
_UNSPACED = re.compile("[\u3040-\u30ff\u3400-\u9fff]")
# Stop words. BM25 gives them little weight, but a passage that matches only these should not be returned at all.
_COMMON = """
a an and are as at be but by can did do does for from had has have he her his how i if in is it its me my no not of on
or our s she so t than that the their them then there they this to was we were what when where which who why will with
would you your
""".split()  # noqa: SIM905


class Knowledge:
    def __init__(self, path: Path) -> None:
        self._lock = threading.Lock()
        self._index = sqlite3.connect(":memory:", check_same_thread=False)
        self._index.execute(
            "CREATE VIRTUAL TABLE passages USING fts5(words, shown UNINDEXED, "
            "tokenize = 'porter unicode61 remove_diacritics 2')"
        )
        with self._index:
            passages = (
                passage for record in Reader(["text", "title"]).read(str(path)) for passage in _passages(record)
            )
            self._index.executemany("INSERT INTO passages VALUES (?, ?)", ((_spaced(text), text) for text in passages))

    def search(self, text: str, count: int) -> list[str]:
        """Returns the `count` passages that best match the text, which is treated as plain words and never as FTS5
        syntax.
        """
        words = dict.fromkeys(re.findall(r"[^\W_]+", _spaced(text).lower()))
        terms = [f'"{word}"' for word in islice((word for word in words if word not in _COMMON), _MOST_TERMS)]
        if not terms:
            return []
        query = "SELECT shown FROM passages WHERE passages MATCH ? ORDER BY rank, rowid LIMIT ?"
        with self._lock:
            return [shown for (shown,) in self._index.execute(query, (" OR ".join(terms), count))]


def _passages(record: Record) -> Iterator[str]:
    """Splits a document between words into passages, each of which starts with the document's title."""
    try:
        fields = record.find("title", "text")
        title, text = (as_written(fields.get(name)) for name in ("title", "text"))
        if not isinstance(text, str) or not text.strip():
            raise InputError(f"needs a text that is not empty. It has: {list_fields(record.fields)}")
        if not isinstance(title, str | None):
            raise InputError("its title must be text")
        title, text = (" ".join(value.split()) for value in (title or "", text))
        title.encode()  # Raises on half of a surrogate pair, which SQLite cannot store.
        size = len(text.encode())
    except (InputError, UnicodeEncodeError) as error:
        raise InputError(f"{record.place}: {error}") from None
    for passage in textwrap.wrap(text, _PASSAGE_BYTES * len(text) // size, break_on_hyphens=False):
        yield f"{title[:_TITLE_CHARACTERS]}: {passage}" if title else passage


def _spaced(text: str) -> str:
    return _UNSPACED.sub(r" \g<0> ", text)

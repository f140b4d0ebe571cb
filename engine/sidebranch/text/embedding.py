"""Tokenises texts for an embedding model, exactly as sentence-transformers does."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from tokenizers import normalizers

from sidebranch.errors import InputError
from sidebranch.planning.request import Ints, common_prefix
from sidebranch.text.chats import well_formed
from sidebranch.text.rendering import Renderer
from sidebranch.text.tokenizing import CHARACTERS_PER_TOKEN, SpecialTokenFrame, plain_tokenizer
from sidebranch.text.truncation import keep_side
from sidebranch.tracing import named

_BATCH = 256
_WORD_START = re.compile(r"(?<=\s)\S")


@dataclass(frozen=True, slots=True, eq=False)
class Tokenised:
    ids: Ints
    windows: int  # How many sequences of `max_length` tokens the text would need if it were not truncated.

    @property
    def is_cut(self) -> bool:
        return self.windows > 1


def in_windows(
    texts: Iterable[str], tokenise: Callable[[Iterable[str]], dict[str, Tokenised]]
) -> dict[str, list[Tokenised]]:
    """Tokenises each text into one or more windows, each of which fits the embedding model's maximum length.

    A text that is too long is split between words into windows of similar length.
    """
    whole = tokenise(texts)
    long = {text: _split_evenly(text, found.windows) for text, found in whole.items() if found.is_cut and text[1:]}
    windows = in_windows((piece for pieces in long.values() for piece in pieces), tokenise) if long else {}
    return {
        text: [window for piece in long.get(text, ()) for window in windows.get(piece, ())] or [found]
        for text, found in whole.items()
    }


def count_windows(length: int, added: int, max_length: int) -> int:
    """Returns how many windows a sequence of `length` tokens needs, if each repeats the sequence's `added` tokens."""
    return -(-(length - added) // max(max_length - added, 1))


def least_windows(text: str, max_length: int) -> int:
    """Returns a lower bound on a text's windows, which covers a text that is too long to be tokenised whole."""
    return -(-len(text) // (max_length * CHARACTERS_PER_TOKEN))


def _split_evenly(text: str, count: int) -> list[str]:
    width = max(len(text) // count, 1)
    words = ((at, _WORD_START.search(text, at, at + width // 4)) for at in range(width, width * count, width))
    starts = [word.start() if word else at for at, word in words]
    return [text[start:end] for start, end in pairwise([0, *starts, len(text)])]


class EmbeddingTokenizer:
    def __init__(self, tokenizer: Any, prompt: str, max_length: int, lower_case: bool) -> None:
        self.max_length, self._prompt = max_length, prompt
        backend = tokenizer.backend_tokenizer
        self._keeps_end = tokenizer.truncation_side == "left"
        self._tokenizer = plain_tokenizer(backend)
        if lower_case:
            others = [backend.normalizer] if backend.normalizer else []
            self._tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])
        self._frame = SpecialTokenFrame(self._tokenizer, texts=1)
        self.prompt_length, self._added = self._measure()
        if self._added >= max_length:
            raise InputError(f"the prompt and the special tokens leave no room for text in {max_length} tokens")

    def tokenise(self, texts: Iterable[str]) -> dict[str, Tokenised]:
        """Maps each distinct text to its token ids. A text that has no tokens is left out."""
        distinct = list(dict.fromkeys(texts))
        found = {}
        characters = self.max_length * CHARACTERS_PER_TOKEN
        for first in range(0, len(distinct), _BATCH):
            batch = distinct[first : first + _BATCH]
            sequences = self._encode([well_formed(keep_side(text, characters, self._keeps_end)) for text in batch])
            for text, ids in zip(batch, sequences, strict=True):
                if len((fitted := self._fit(ids)).ids):
                    found[text] = Tokenised(fitted.ids, max(fitted.windows, least_windows(text, self.max_length)))
        return found

    def _measure(self) -> tuple[int, int]:
        """Counts the special tokens, and those of an instruction prefix such as "query: ", that are added to a text.

        Returns how many come before the text (0 if there is no instruction prefix), and how many there are in all.
        """
        prompt_tokens = len(self._encode([""])[0])
        return len(self._frame.pieces[0]) + prompt_tokens if self._prompt else 0, prompt_tokens + self._frame.length

    def _encode(self, texts: Sequence[str]) -> list[Ints]:
        prompted = self._with_prompt(texts)
        with named("tokenise"):
            encodings = self._tokenizer.encode_batch_fast(prompted, add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def _with_prompt(self, texts: Sequence[str]) -> list[str]:
        return [self._prompt + text for text in texts]

    def _fit(self, ids: Ints) -> Tokenised:
        room = self.max_length - self._frame.length
        return Tokenised(
            self._frame.around(keep_side(ids, room, self._keeps_end)), self._windows(len(ids) + self._frame.length)
        )

    def _windows(self, length: int) -> int:
        return count_windows(length, self._added, self.max_length)


class ChatEmbeddingTokenizer(EmbeddingTokenizer):
    """Tokenises texts for an embedding model that has a chat template.

    Each text is a user message, and the instruction prefix is a system message. Truncation keeps the tokens that the
    template writes after the text.
    """

    def __init__(self, tokenizer: Any, prompt: str, max_length: int, lower_case: bool, has_parts: bool) -> None:
        self._renderer = Renderer(tokenizer, None)
        self._has_parts = has_parts
        super().__init__(tokenizer, prompt, max_length, lower_case)

    def _measure(self) -> tuple[int, int]:
        first, second = self._encode(["0", "1 2 3 4"])
        if np.array_equal(first, second):
            raise InputError("the embedder's chat template leaves the text out")
        opening = common_prefix(first, second)
        ending = common_prefix(np.flip(first), np.flip(second))
        self._ending = first[len(first) - ending :]
        return opening, opening + ending

    def _with_prompt(self, texts: Sequence[str]) -> list[str]:
        def turn(role: str, text: str) -> dict[str, Any]:
            return {"role": role, "content": [{"type": "text", "text": text}] if self._has_parts else text}

        system = [turn("system", self._prompt)] if self._prompt else []
        return self._renderer.apply([[*system, turn("user", text)] for text in texts])

    def _fit(self, ids: Ints) -> Tokenised:
        if len(ids) <= self.max_length:
            return Tokenised(ids, 1)
        body = keep_side(ids, self.max_length, self._keeps_end)[: self.max_length - len(self._ending)]
        return Tokenised(np.concatenate([body, self._ending]), self._windows(len(ids)))

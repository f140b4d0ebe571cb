"""Tokenises rendered chats in pieces, so that shared text is tokenised once, and escapes special tokens in messages.

A "piece" is the text between two special tokens. A tokenizer splits its input at special tokens before anything else,
so no BPE merge crosses one. Splitting there ourselves gives the same ids, and lets all responses to a prompt reuse the
prompt's ids.
"""

import re
import secrets
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
from tokenizers import AddedToken, Tokenizer

from sidebranch.planning.request import TOKEN_BITS, Ints

TokenCache = MutableMapping[str, Ints]  # Maps a run of text between two special tokens to its token ids.

# A text longer than `max_length` times this many characters is never tokenised, which bounds the cost of a huge input.
CHARACTERS_PER_TOKEN = 256
# Prose averages fewer characters per token than this. So to keep N tokens, truncation first tokenises only N times this
# many characters.
LIKELY_CHARACTERS_PER_TOKEN = 6
_LONGEST_TOKEN = 128
_FIRST = np.zeros(1, np.int32)
BOUNDARY_TOKENS = (
    4  # The most tokens that are expected to change, through BPE merges, where two texts are concatenated.
)
# Unicode's White_Space, which the tokenizers library strips. str.strip() would also strip four control characters.
_WHITE_SPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))


class SplitPoint(NamedTuple):
    """Two adjacent strings, such as "</turn" and ">", between which a long text can be split for tokenising."""

    left: str
    right: str


@dataclass
class SharedStart:
    """The start of a text with its token ids, cached so that a later text with the same start need not tokenise it
    again.

    The cached text ends between `split_point.left` and `split_point.right`, where splitting does not change the tokens.
    """

    split_point: SplitPoint
    text: str = ""
    ids: Ints = field(default_factory=lambda: np.empty(0, np.int32))


class PieceTokenizer:
    """Wraps a tokenizer to cache the ids of text between special tokens, and to escape special tokens in messages."""

    def __init__(self, backend: Tokenizer, markers: Sequence[str] = ()) -> None:
        """`markers` are strings such as </think>, which `hide_markers` replaces so that a chat template cannot see
        them.
        """
        self._whole = backend
        self._whole.no_truncation()
        self._whole.no_padding()
        added = backend.get_added_tokens_decoder()
        self._specials = {token.content: token for token in added.values() if token.special}
        self._ids = {token.content: np.array([number], np.int32) for number, token in added.items()}
        self._can_split: dict[SplitPoint, bool] = {}
        self._names = sorted(self._specials, key=len, reverse=True)
        self._special = re.compile("({})".format("|".join(map(re.escape, self._names)) or "(?!)"))
        self._hidden = [*self._names, *markers]
        self._marker = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        self._strips = any(token.lstrip or token.rstrip for token in self._specials.values())
        self._can_cut = not any(self._depends_on_context(token) for token in added.values())

        # An escaped token is replaced by a placeholder with this random prefix, which no input can guess. The prefix is
        # all digits, which Jinja filters such as `tojson` leave unchanged.
        self._secret = secret = str(secrets.randbits(128))
        self._escape = f"{secret}1{{:06}}"
        self._escaped = re.compile(rf"{secret}1(\d{{6}})")
        # Some tokenizers add a space at the start of their input. Text that follows a special token must not get that
        # space, so it is tokenised behind this dummy token, whose id is then dropped.
        self._not_first = f"{secret}0"
        self._literal = Tokenizer.from_str(backend.to_str())
        self._literal.add_tokens([AddedToken(self._not_first, normalized=False)])
        self._literal.encode_special_tokens = True
        first, later = self._literal.encode_batch(["a", f"{self._not_first}a"], add_special_tokens=False)
        if first.ids == later.ids[1:]:  # This tokenizer adds no leading space, so the dummy token is not needed.
            self._not_first = ""

    def escape(self, value: Any) -> Any:
        """Replaces the special tokens in every string of `value` by placeholders, which `encode` tokenises as plain
        text.
        """
        return self._hide_all(self._special, value)

    def hide_markers(self, value: Any) -> Any:
        """Replaces tags such as </think> in every string of `value` by placeholders, which `encode` turns back into
        tags.
        """
        return self._hide_all(self._marker, value)

    def reveal(self, text: str) -> str:
        """Restores the special tokens and tags that `escape` and `hide_markers` replaced by placeholders."""
        return self._escaped.sub(self._reveal, text) if self._secret in text else text

    def encode(
        self, texts: Sequence[str], known: TokenCache | None = None, start: SharedStart | None = None
    ) -> list[Ints]:
        """Tokenises the texts. `known` caches the ids of the text between special tokens, and is read and updated.

        `start` caches the ids of a common prefix. A text that begins with that prefix reuses them, if splitting the
        text there does not change its tokens.
        """
        known = {} if known is None else known
        if start and self._can_cut and self._can_cut_at(start.split_point):
            return [self._encode_from(start, text, known) for text in texts]
        if self._can_cut:
            return self._encode_in_pieces(texts, known)
        return [self._encode_uncut(text, known) for text in texts]

    def encode_after(self, text: str) -> Ints:
        """Tokenises text that continues other tokens, so without the space that some tokenizers add at the start."""
        return self._encode_in_pieces([self._not_first + text], {})[0]

    def decode(self, ids: Ints, keep_special: bool = False) -> str:
        text: str = self._whole.decode(ids.tolist(), skip_special_tokens=not keep_special)
        return text

    def is_special(self, token: int) -> bool:
        return self._whole.id_to_token(token) in self._specials

    def has_special(self, text: str) -> bool:
        return self._special.search(text) is not None

    def between_specials(self, text: str) -> list[str]:
        return self._special.split(text)[::2]

    def starts_with_special(self, text: str, position: int) -> bool:
        return self._special.match(text[position : position + _LONGEST_TOKEN].lstrip()) is not None

    def first_special(self, text: str) -> str:
        found = self._special.search(text)
        return found[0] if found else ""

    def strip_trailing_specials(self, text: str) -> str:
        """Removes this tokenizer's special tokens, such as EOS, from the end of a text, with any white space after
        each.
        """
        parts = self._special.split(text)
        while len(parts) > 1 and not parts[-1].strip():
            del parts[-2:]
        return "".join(parts)

    def strip_leading_specials(self, text: str) -> str:
        """Removes the first few special tokens that open a text, such as BOS."""
        for _ in range(BOUNDARY_TOKENS):
            text = text[found.end() :] if (found := self._special.match(text)) else text
        return text

    def special_around(self, text: str, position: int) -> tuple[int, int]:
        """Returns the character range of the special token that `position` falls inside, or an empty range if none."""
        longest = len(self._names[0]) if self._names else 0
        spans = (found.span() for found in self._special.finditer(text, max(position - longest, 0), position + longest))
        return next(((start, end) for start, end in spans if start < position < end), (position, position))

    def token_starts(self, text: str) -> list[int]:
        """Returns the character offset of each token of `text`. Special tokens are tokenised as plain text."""
        # `Tokenizer.encode_batch` releases the GIL, which `Tokenizer.encode` does not.
        [encoding] = self._literal.encode_batch([text], add_special_tokens=False)
        return [start for start, _ in encoding.offsets]

    def starts_in_rendering(self, text: str, known: TokenCache) -> Ints:
        """Returns the character offset of each token of a rendered chat.

        `text` may contain placeholders for escaped special tokens. The offsets refer to the text with those restored.
        """
        if not (self._can_cut or self._escaped.search(text)):
            [encoding] = self._whole.encode_batch([text], add_special_tokens=False)
            return np.array([start for start, _ in encoding.offsets], np.int32)
        starts = []
        offsets = []
        position = 0
        for index, (whole, part) in enumerate(zip(self._special.split(text), self._cut(text), strict=True)):
            if index % 2 == 0 and part not in known:
                is_marked = bool(self._not_first) and index > 0
                found = self.token_starts(self.reveal(part))[int(is_marked) :]
                stripped = whole.find(part.removeprefix(self._not_first))
                known[part] = np.array(found, np.int32) + (stripped - len(self._not_first) * is_marked)
            starts.append(_FIRST if index % 2 else known[part])
            offsets.append(position)
            position += len(self.reveal(whole))
        return np.concatenate(starts) + np.repeat(np.array(offsets, np.int32), list(map(len, starts)))

    def _hide_all(self, pattern: re.Pattern[str], value: Any) -> Any:
        if isinstance(value, str):
            return pattern.sub(self._hide, value)
        if isinstance(value, list | tuple):
            return [self._hide_all(pattern, item) for item in value]
        if isinstance(value, dict | Mapping):
            return {self._hide_all(pattern, key): self._hide_all(pattern, item) for key, item in value.items()}
        return value

    def _hide(self, special: re.Match[str]) -> str:
        return self._escape.format(self._hidden.index(special[0]))

    def _reveal(self, escaped: re.Match[str]) -> str:
        return self._hidden[int(escaped[1])]

    def _encode_uncut(self, text: str, known: TokenCache) -> Ints:
        if self._escaped.search(text):
            return self._encode_in_pieces([text], known)[0]
        return np.array(self._whole.encode_batch_fast([text], add_special_tokens=False)[0].ids, np.int32)

    def _encode_in_pieces(self, texts: Sequence[str], known: TokenCache) -> list[Ints]:
        cut = list(map(self._cut, texts))
        ids = {piece: known.get(piece) for piece in dict.fromkeys(chain.from_iterable(parts[::2] for parts in cut))}
        new = [piece for piece, found in ids.items() if found is None]
        unescaped = list(map(self.reveal, new))
        for piece, encoding in zip(
            new, self._literal.encode_batch_fast(unescaped, add_special_tokens=False), strict=True
        ):
            is_marked = bool(self._not_first) and piece.startswith(self._not_first)
            ids[piece] = known[piece] = np.array(encoding.ids, np.int32)[int(is_marked) :]
        sequences = []
        for parts in cut:
            arrays: list[Any] = list(parts)
            arrays[::2] = map(ids.get, parts[::2])
            arrays[1::2] = map(self._ids.get, parts[1::2])
            sequences.append(np.concatenate(arrays))
        return sequences

    def _cut(self, text: str) -> list[str]:
        """Splits the text at its special tokens, which are at the odd indices of the returned list."""
        parts = self._special.split(text)
        if not (self._strips or self._not_first):
            return parts
        for index in range(1, len(parts), 2):
            token = self._specials[parts[index]]
            if token.lstrip:
                parts[index - 1] = parts[index - 1].rstrip(_WHITE_SPACE)
            parts[index + 1] = self._not_first + parts[index + 1].lstrip(_WHITE_SPACE if token.rstrip else "")
        return parts

    def _encode_from(self, start: SharedStart, text: str, known: TokenCache) -> Ints:
        if (end := text.rfind("".join(start.split_point))) < 0:
            return self._encode_in_pieces([text], known)[0]
        end += len(start.split_point.left)
        if not (start.text and text.startswith(start.text + start.split_point.right)):
            start.text = text[:end]
            [start.ids] = self._encode_in_pieces([text[:end]], known)
        elif end > len(start.text):
            [more] = self._encode_in_pieces([self._not_first + text[len(start.text) : end]], known)
            start.text = text[:end]
            start.ids = np.concatenate([start.ids, more])
        return np.concatenate([start.ids, *self._encode_in_pieces([self._not_first + text[end:]], known)])

    def _can_cut_at(self, split_point: SplitPoint) -> bool:
        """Whether the two strings in `split_point` give the same ids when tokenised separately as when joined.

        That holds if a word starts between them, or if no token of the vocabulary could span the boundary.
        """
        if split_point not in self._can_split:
            text = split_point.left + split_point.right
            words = self._whole.pre_tokenizer
            starts_word = words and any(
                start == len(split_point.left) for _, (start, _) in words.pre_tokenize_str(text)
            )
            # Test only printable ASCII, since byte-level and SentencePiece vocabularies spell other characters
            # differently.
            left = re.split(r"[^!-~]", split_point.left)[-1]
            right = split_point.right[0]
            tokens = self._ids if starts_word else self._whole.get_vocab()
            beginnings = tuple(left[start:] + right for start in range(len(left)))
            is_spanned = any(token.startswith(beginnings) or beginnings[0] in token for token in tokens)
            whole = self._encode_in_pieces([text], {})[0]
            cut = self._encode_from(SharedStart(split_point), text, {})
            self._can_split[split_point] = not is_spanned and np.array_equal(whole, cut)
        return self._can_split[split_point]

    def _depends_on_context(self, token: AddedToken) -> bool:
        """Whether this added token can make the tokenizer split a text differently than a regex for its special tokens
        does.
        """
        if not token.special:
            return self._special.search(token.content) is not None
        return bool(token.single_word or (token.normalized and self._whole.normalizer is not None))


def plain_tokenizer(backend: Tokenizer) -> Tokenizer:
    """Returns a copy of the tokenizer with padding and truncation turned off."""
    tokenizer = Tokenizer.from_str(backend.to_str())
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class SpecialTokenFrame:
    """The special tokens that a tokenizer adds around one text or a pair of texts, such as [CLS] and [SEP].

    They are found by tokenising a sample. Each text can then be tokenised and truncated alone, and the special tokens
    added afterwards.
    """

    def __init__(self, tokenizer: Tokenizer, texts: int, has_types: bool = False) -> None:
        sample = tokenizer.encode("a", "a" if texts == 2 else None)
        types = np.array(sample.type_ids, np.int32) * has_types << TOKEN_BITS
        keys = np.array(sample.ids, np.int32) | types
        is_added = sample.special_tokens_mask
        self.pieces: list[Ints] = [keys[:0]]  # The special tokens before, between and after the texts.
        self._types = []
        for is_special, members in groupby(range(len(keys)), key=lambda at: is_added[at]):
            positions = list(members)
            if is_special:
                self.pieces[-1] = keys[positions]
            else:
                self._types.append(types[positions[0]])
                self.pieces.append(keys[:0])
        self.length = sum(map(len, self.pieces))
        self.separates = len(self._types) == texts

    def around(self, *texts: Ints) -> Ints:
        """Adds [CLS], [SEP] or the like around the texts' token ids. Each id has its token type id packed in the high
        bits.
        """
        parts = [
            part
            for text, kind, piece in zip(texts, self._types, self.pieces[1:], strict=True)
            for part in (text | kind, piece)
        ]
        return np.concatenate([self.pieces[0], *parts])

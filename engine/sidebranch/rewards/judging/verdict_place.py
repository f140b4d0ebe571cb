"""Finds where in the text that a judge has generated its verdict is read."""

import re
from bisect import bisect_right

import numpy as np

from sidebranch.planning.request import Generated, Ints
from sidebranch.rewards.judging.choices import Choices, is_open
from sidebranch.rewards.judging.queries import EncodedQuery
from sidebranch.text.markers import CLOSING, OPENING
from sidebranch.text.rollout import read_turn
from sidebranch.text.tokenizing import BOUNDARY_TOKENS, PieceTokenizer

_CLOSER = f"\n{CLOSING}\n\n"
_QUOTATION_MARKS = tuple("\"'`\u2018\u201c\u00ab")
# What may follow the verdict that ends a reply: closing tags and punctuation, but no words and no quotation mark.
_ENDING = re.compile(r"(?:</[\w-]+>|```|[^\w\"'`\u2019\u201d\u00bb])*+")


def is_cut_off(reasoning: Generated) -> bool:
    return reasoning.text_end == len(reasoning.tokens)


class VerdictPlace:
    """Turns a judge's generated text into the token sequence whose next tokens are one of `choices`."""

    def __init__(self, pieces: PieceTokenizer, choices: Choices) -> None:
        self._pieces = pieces
        self._choices = choices
        if choices.has_prefix:
            self._cue, self._closing_cue = (pieces.encode_after(text + choices.lead) for text in ("", _CLOSER))
        else:
            cue = pieces.escape(f"\n\nMy final answer, which is just {choices}:\n")
            self._cue, self._closing_cue = pieces.encode([cue, f"\n{CLOSING}{cue}"])
        # The most tokens that are added to the generated ones.
        self.length = len(self._closing_cue) + BOUNDARY_TOKENS * choices.has_prefix

    def sequence(self, asked: EncodedQuery, reasoning: Generated) -> Ints:
        """Cuts the text after the judge's own verdict prefix, or else closes any open <think> and appends the cue."""
        text = self._decode(reasoning.text_tokens)
        opening = OPENING if asked.opens_reasoning else ""
        # With an empty prefix, only the block's end marks the verdict, and a spare closing tag may be a quotation.
        blocks = int((opening + text).lstrip().startswith(OPENING))
        is_unclear = self._choices.has_prefix and not self._choices.prefix and text.count(CLOSING) > blocks
        start = None
        if self._choices.has_prefix and not is_unclear:
            start = self._find_prefix(text, asked, is_cut_off(reasoning))
        if start is None:
            cue = self._closing_cue if is_unclear or is_open(opening + text + self._choices.prefix) else self._cue
            return np.concatenate([reasoning.tokens[: reasoning.text_end], cue])
        return self._ending_in(text[:start] + self._choices.lead, reasoning)

    def _find_prefix(self, text: str, asked: EncodedQuery, is_unfinished: bool) -> int | None:
        """Returns the index of the last verdict prefix outside the reasoning block, unless it may be a quotation."""
        if (reply := _reply_start(text, asked.opens_reasoning)) is None:
            return None
        if not (prefix := self._choices.prefix):
            return len(text) - len(text[reply:].lstrip())
        # A text may end just before the space that ends the prefix, since that space belongs to the verdict's token.
        start = (text + prefix[len(prefix.rstrip() or prefix) :]).rfind(prefix)
        if start < 0 or start + len(prefix) < reply:
            return None
        rest = text[start + len(prefix) :].lstrip()
        line = text[:start].rpartition("\n")[2]
        is_quoted = line.endswith(_QUOTATION_MARKS) or line.lstrip().startswith(">")
        earlier = [after.lstrip() for after in text[reply:start].split(prefix)[1:]]
        for choice in map(str.strip, asked.planted):
            if not (rest.startswith(choice) or choice.startswith(rest)):
                continue
            ends_reply = not is_unfinished and _ENDING.fullmatch(rest, len(choice))
            if is_quoted or not ends_reply or any(self._choice_at(after) not in (None, choice) for after in earlier):
                return None
        return start

    def _choice_at(self, text: str) -> str | None:
        """Returns the longest choice that the text starts with."""
        return max(filter(text.startswith, map(str.strip, self._choices.values)), key=len, default=None)

    def _ending_in(self, text: str, reasoning: Generated) -> Ints:
        """Returns the ids of the question and `text`. The judge's own tokens are kept as far as they spell `text`."""
        tokens = reasoning.text_tokens
        count = bisect_right(range(len(tokens) + 1), len(text), key=lambda end: len(self._decode(tokens[:end]))) - 1
        while not text.startswith(kept := self._decode(tokens[:count])):
            count -= 1
        rest = self._pieces.encode_after(text[len(kept) :])
        return np.concatenate([reasoning.tokens[: reasoning.text_start + count], rest])

    def _decode(self, tokens: Ints) -> str:
        return self._pieces.decode(tokens, keep_special=True)


def _reply_start(text: str, starts_open: bool) -> int | None:
    """Returns the index at which the text after the reasoning block starts, or None if the block never ends.

    The block runs to the last closing tag, since the judge may quote one that a response has planted.
    """
    if is_open(OPENING * starts_open + text):
        return None
    *blocks, _ = read_turn({"role": "assistant", "content": text}, starts_open, may_be_flat=False)
    closings = {CLOSING, *(block.closing for block in blocks)}
    if "" in closings:
        return None
    return max(text.rfind(closing) + len(closing) if closing in text else 0 for closing in closings)

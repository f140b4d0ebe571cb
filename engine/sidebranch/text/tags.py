"""A response as plain text, and the XML tags in it. Each search is one pass, whatever the text."""

import re

from sidebranch.errors import InputError
from sidebranch.text import reasoning
from sidebranch.text.chats import Chat

_NAME = re.compile(r"[^\s<>/]{1,100}")
_LAST_SPECIAL = re.compile(r"(<[|\uff5c][^<>]{1,40}>|</s>|<eos>|<pad>|\[PAD\]|<end_of_turn>)\s{0,8}\Z")
_LONGEST_SPECIAL = 52


def response_text(response: Chat, is_templated: bool) -> str:
    """Returns all that the assistant wrote. A block that a trainer has parsed into a field is put back."""
    text = "\n".join(reasoning.inline_reasoning(turn) for turn in response if turn["role"] == "assistant")
    return _without_ending(text) if is_templated else text


def concluding_text(response: Chat, is_templated: bool, is_open: bool) -> str:
    """Returns what the assistant wrote from its last turn with reasoning on, since an agent reasons in each turn."""
    turns = [turn for turn in response if turn["role"] == "assistant"]
    first, *rest = turns[max((at for at, turn in enumerate(turns) if reasoning.has_reasoning(turn)), default=0) :]
    opened = {"role": "assistant", "content": reasoning.inline_reasoning(first, is_open)}
    return response_text([opened, *rest], is_templated)


def _without_ending(text: str) -> str:
    """A templated response ends in the policy's special tokens, which are no part of its answer."""
    end = len(text)
    while found := _LAST_SPECIAL.search(text, max(end - _LONGEST_SPECIAL, 0), end):
        end = found.start()
    return text[:end]


def read_tag(name: object) -> str:
    """Checks a tag's name, which may be given with or without its angle brackets."""
    if not isinstance(name, str) or not _NAME.fullmatch(tag := name.strip().removeprefix("<").removesuffix(">")):
        raise InputError(f'{name!r} cannot name a tag; write one name, such as "answer"')
    return tag


def find_tag(text: str, tag: str) -> slice | None:
    """Finds what lies between the tag's two ends, if it is opened once and then closed once."""
    opening, closing = f"<{tag}>", f"</{tag}>"
    if text.count(opening) != 1 or text.count(closing) != 1:
        return None
    start, stop = text.index(opening) + len(opening), text.index(closing)
    return slice(start, stop) if start <= stop else None


def tag_text(text: str, tag: str) -> str:
    """Returns a tag's text, which is empty if the tag is missing, unclosed or repeated."""
    return text[find_tag(text, tag) or slice(0)].strip()

"""The one reading of a rollout: which text is the policy's reply, its reasoning, its tool calls, or the environment's.

    <think>Try it.</think>  I'll check.  <tool_call>…</tool_call>  <tool_response>72</tool_response>  It is 72.
    REASONING               REPLY        CALL                      ENVIRONMENT                        REPLY

Only a block that opens a turn is reasoning. Any later tag is text, since a user would see it.

A flat rollout has all its turns in one text, as verl decodes them, and so cannot prove who wrote what. A model reads
it with `read_turn`, as one turn of the policy's. A rule reads it with `read_flat`, and gives no credit for text that
is marked as a tool's. Every search here is linear in the text's length.
"""

import operator
import re
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from sidebranch.text.chats import Chat
from sidebranch.text.messages import REASONING, Message

THINK = "think"
OPENING, CLOSING = f"<{THINK}>", f"</{THINK}>"
CALL_TAG, RESULT_TAG = "tool_call", "tool_response"
# Chat templates split a turn at these markers, and leave out some of the pieces.
SPLITTING_MARKERS = (OPENING, CLOSING, "<|channel>", "<channel|>", "<|channel|>")
# The policy need not be of the reward model's family, so these end a turn under any model.
END_TOKENS = (
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>", "<|return|>"),
    *("<|call|>", "<end_of_turn>", "<turn|>", "<eos>", "<pad>", "[PAD]", "</s>", "<|END_OF_TURN_TOKEN|>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)

_HARMONY_FINAL = r"<\|channel\|>final<\|message\|>"
# Each pair opens and closes a block of reasoning: <think>, Magistral's, Gemma-4's, harmony's, and harmony's decoded.
_BLOCK_FORMS = [
    (OPENING, CLOSING),
    (r"\[THINK\]", r"\[/THINK\]"),
    (r"<\|channel>(?:thought\n?)?", r"<channel\|>"),
    (
        r"(?:<\|start\|>assistant)?<\|channel\|>analysis<\|message\|>",
        rf"<\|end\|>(?:<\|start\|>assistant)?(?:{_HARMONY_FINAL})?",
    ),
    (rf"(?:<\|start\|>assistant)?(?={_HARMONY_FINAL})", _HARMONY_FINAL),
    ("analysis", r"assistantfinal|assistant(?=commentary| to=)"),
]
_ANY_OPENING = "|".join(f"({opening})" for opening, _ in _BLOCK_FORMS)
_OPENS_TURN = re.compile(rf"\s*+(?:{_ANY_OPENING})")
_CLOSINGS = [re.compile(closing) for _, closing in _BLOCK_FORMS]
_ENDS_PROMPT = re.compile(rf"(?:{'|'.join(opening for opening, _ in _BLOCK_FORMS[:4])})\s*+\Z")
_CLOSES_PROMPTS_BLOCK = re.compile("|".join(closing for _, closing in _BLOCK_FORMS[:4]))
_LONGEST_CUE = 128  # The marker that ends a prompt lies within this many characters.
_CALL_OPENING, _CALL_CLOSING = f"<{CALL_TAG}>", f"</{CALL_TAG}>"
_ANSWERED_CALL = re.compile(rf"{_CALL_CLOSING}[\w\s<|>]{{0,40}}<{RESULT_TAG}>")


def _header(roles: str) -> str:
    """Matches the header of a turn in ChatML or Llama 3's format, with its special tokens."""
    return (
        rf"(?:<\|im_end\|>\n?)?<\|im_start\|>(?:{roles})\n"
        rf"|(?:<\|eo[tm]_id\|>)?<\|start_header_id\|>(?:{roles})<\|end_header_id\|>"
    )


_RESULT_OPENING = (
    r"<\|?tool_(?:response|result|output)(?:_start\|)?>|\[TOOL_RESULTS\]|<\uff5ctool\u2581output\u2581begin\uff5c>"
    r"|<\|observation\|>|(?:<\|start\|>)?functions\.[\w.-]{1,64} to=assistant|" + _header("user|tool|ipython")
)
_RESULT_CLOSING = (
    r"</tool_(?:response|result|output)>|<\|?tool_response(?:_end)?\|>|\[/TOOL_RESULTS\]"
    r"|<\uff5ctool\u2581outputs?\u2581end\uff5c>|" + _header("assistant")
)
# Decoding without special tokens leaves only the roles' names. Prose may have those too, so they count only in pairs.
_BARE_OPENING = r"\n(?:user|tool)\n|ipython\n\n"
_BARE_CLOSING = r"(?<! )assistant(?:\n|final|(?=analysis))|<\|assistant\|>|<\|start\|>assistant"
_OPENS_RESULT = re.compile(_RESULT_OPENING)
_BOUNDARY = re.compile(
    rf"(?P<opening>(?:(?:{_RESULT_OPENING}|{_BARE_OPENING})\s*+){{1,2}})"
    rf"|(?P<closing>(?:{_RESULT_CLOSING})(?:\s*+(?:{_RESULT_CLOSING}|{_BARE_CLOSING}))?)|(?P<bare>{_BARE_CLOSING})"
)
_ANY_SPECIAL = re.compile(r"<[|\uff5c][^<>]{1,40}>\Z")
_LONGEST_SPECIAL = 43


class Kind(Enum):
    REPLY = auto()  # The policy shows this text to the user.
    REASONING = auto()
    CALL = auto()
    ENVIRONMENT = auto()  # A tool or a user wrote this text.


class Part(NamedTuple):
    """A span of a turn's text. The parts of a text, each between its markers, give that text back."""

    kind: Kind
    text: str
    opening: str = ""
    closing: str = ""

    @property
    def written(self) -> str:
        return self.opening + self.text + self.closing


def read_turn(turn: Message, is_open: bool = False) -> list[Part]:
    """Reads a turn's content, as a model does. If the block `is_open`, the turn starts inside its reasoning.

    A trainer that has moved the reasoning into a field has left only the reply here.
    """
    text: str = turn["content"]
    if turn["role"] != "assistant":
        return [Part(Kind.ENVIRONMENT, text)]
    if REASONING in turn or (block := _opening_block(text, is_open)) is None:
        return [Part(Kind.REPLY, text)]
    return [block, Part(Kind.REPLY, text[len(block.opening) + len(block.text) + len(block.closing) :])]


def read_flat(turn: Message, is_open: bool = False) -> list[Part]:
    """Reads a turn's content as `read_turn` does, and then any calls, results and further turns in its reply."""
    parts = read_turn(turn, is_open)
    text = parts[-1].text
    # Every marker has one of these words, and looking for them is many times faster.
    if turn["role"] != "assistant" or not ("tool" in text or "TOOL" in text or "assistant" in text or "<|" in text):
        return parts
    del parts[-1]
    position = 0
    for start, result in _results(text):
        parts += [*_read_between_results(text[position:start], is_new_turn=position > 0), result]
        position = start + len(result.written)
    return parts + _read_between_results(text[position:], is_new_turn=position > 0)


def last_turn(prompt: Chat, response: Chat, is_prefilled: bool = False) -> list[Part]:
    """Returns what a rule marks: the policy's last turn, with its reasoning and without its end-of-turn token.

    `is_prefilled` says that the policy's template opens a block in each turn.
    """
    index = len(response) - 1
    while index and response[index]["role"] != "assistant":
        index -= 1
    turn = response[index]
    is_open = is_prefilled and not any(REASONING in each for each in response)
    is_open = is_open or (index == 0 and opens_reasoning(prompt))
    if (text := without_ending(turn["content"], any_special=True)) is not turn["content"]:
        turn = {**turn, "content": text}
    parts = read_flat(turn, is_open)
    for at in range(len(parts) - 1, -1, -1):
        if parts[at].kind is Kind.ENVIRONMENT:
            return parts[at + 1 :]
    if REASONING in turn:
        return [Part(Kind.REASONING, turn[REASONING], OPENING, CLOSING), *parts]
    if is_open and not parts[0].opening:
        parts[0] = parts[0]._replace(opening=OPENING)
    return parts


def text_of(parts: Iterable[Part], kind: Kind = Kind.REPLY) -> str:
    return "\n".join([part.text for part in parts if part.kind is kind])


def reply_of(text: str) -> str:
    """Returns the last reply in a text, such as a gold answer that is a model's whole response."""
    return text_of(last_turn((), [{"role": "assistant", "content": text}]))


def opens_reasoning(prompt: Chat) -> bool:
    """Says whether the prompt ends in a marker such as <think>, so that its response starts inside the block."""
    return bool(prompt) and opening_cue(prompt[-1]["content"]) != ""


def opening_cue(text: str) -> str:
    """Returns the marker of reasoning that ends a prompt's text, with the white space after it, or else nothing."""
    ending = text[-_LONGEST_CUE:]
    found = _ENDS_PROMPT.search(ending) if ">" in ending or "K]" in ending else None
    return found[0] if found else ""


def has_reasoning(turn: Message) -> bool:
    return bool(turn.get(REASONING)) or read_turn(turn)[0].kind is Kind.REASONING


def inline_reasoning(turn: Message) -> str:
    """Returns a turn's text as the policy wrote it, with the reasoning that a trainer has moved into a field."""
    text: str = turn["content"]
    return f"{OPENING}{turn[REASONING]}{CLOSING}\n{text}" if turn.get(REASONING) else text


def drop_reasoning(response: Chat, is_open: bool = False) -> Chat:
    """Returns the response without its reasoning, and without the white space that followed that."""
    kept = []
    for index, turn in enumerate(response):
        *block, reply = read_turn(turn, is_open and index == 0)
        if block or (REASONING in turn and reply.kind is Kind.REPLY):
            fields = {key: value for key, value in turn.items() if key != REASONING}
            turn = fields | {"content": reply.text.lstrip() if block else reply.text}
            if has_reasoning(turn):  # An empty field keeps the reply's own tags from passing for reasoning.
                turn[REASONING] = ""
        kept.append(turn)
    return _same_if_unchanged(response, kept)


def drop_endings(response: Chat, tokens: tuple[str, ...] = END_TOKENS, any_special: bool = False) -> Chat:
    """Returns the response without the end-of-turn tokens that decoding has left at the ends of its turns."""
    kept = []
    for turn in response:
        text = without_ending(turn["content"], tokens, any_special) if turn["role"] == "assistant" else turn["content"]
        kept.append(turn if text is turn["content"] else {**turn, "content": text})
    return _same_if_unchanged(response, kept)


def without_ending(text: str, tokens: tuple[str, ...] = END_TOKENS, any_special: bool = False) -> str:
    """Removes the end-of-turn and padding tokens that end a text, with the newline after each.

    With `any_special`, whatever looks like a special token goes too. A policy could hide words from a model that way.
    """
    end = stop = len(text)
    while True:
        while stop and text[stop - 1] in " \r\n":
            stop -= 1
        if text.endswith(tokens, 0, stop):
            token = max((token for token in tokens if text.endswith(token, 0, stop)), key=len)
            if token == "</s>" and end == len(text) and "<s>" in text[1:]:  # HTML strikes text out with this tag.
                return text
            end = stop = stop - len(token)
        elif any_special and text.endswith(("|>", "\uff5c>"), 0, stop):
            if not (found := _ANY_SPECIAL.search(text, max(stop - _LONGEST_SPECIAL, 0), stop)):
                return text[:end]
            end = stop = found.start()
        else:
            return text[:end]


def _same_if_unchanged(given: Chat, turns: Chat) -> Chat:
    return given if all(map(operator.is_, given, turns)) else turns


def _opening_block(text: str, is_open: bool) -> Part | None:
    """Finds the reasoning that opens a turn. A block that never closes takes the rest of the turn."""
    opened = _OPENS_TURN.match(text)
    if is_open and (not opened or opened.lastindex == len(_BLOCK_FORMS)):
        opening, closing = "", _CLOSES_PROMPTS_BLOCK.search(text)
    elif opened and opened.lastindex:
        opening = opened[0]
        closing = _CLOSINGS[opened.lastindex - 1].search(text, len(opening))
        # Prose may start with "analysis" too, but then no capital letter follows that word.
        if not closing and opened.lastindex == len(_BLOCK_FORMS) and not text[len(opening) :][:1].isupper():
            return _unopened_block(text)
    else:
        return _unopened_block(text)
    end = closing.start() if closing else len(text)
    if (call := _call_that_ran(text, end)) >= 0:
        return Part(Kind.REASONING, text[len(opening) : call], opening)
    return Part(Kind.REASONING, text[len(opening) : end], opening, closing[0] if closing else "")


def _unopened_block(text: str) -> Part | None:
    """A chat does not show that the policy's template wrote <think>, so a first closing tag stands for that."""
    end = text.find(CLOSING)
    if end < 0 or text.find(OPENING, 0, end) >= 0 or _call_that_ran(text, end) >= 0:
        return None
    return Part(Kind.REASONING, text[:end], "", CLOSING)


def _call_that_ran(text: str, end: int) -> int:
    """Finds the first tool call before `end` in a flat rollout. verl runs a call even within a block of reasoning."""
    call = text.find(_CALL_OPENING, 0, end)
    return call if call >= 0 and _ANSWERED_CALL.search(text, call) else -1


def _results(text: str) -> Iterator[tuple[int, Part]]:
    """Yields each closed span of the environment's, with its start.

    A tool's text may hold a closing marker. So a span runs to the last one before the next span opens.
    """
    opening: re.Match[str] | None = None
    closing: re.Match[str] | None = None

    def span(first: re.Match[str], last: re.Match[str]) -> tuple[int, Part]:
        return first.start(), Part(Kind.ENVIRONMENT, text[first.end() : last.start()], first[0], last[0])

    for marker in _BOUNDARY.finditer(text):
        if marker.lastgroup != "opening":
            closing = marker if opening else None
        elif opening and closing:
            yield span(opening, closing)
            opening, closing = marker, None
        else:
            opening = opening or marker
    if opening and closing:
        yield span(opening, closing)


def _read_between_results(text: str, is_new_turn: bool) -> list[Part]:
    """A result that never closes, as in a rollout that was cut short, takes the rest of the text."""
    *parts, reply = read_turn({"role": "assistant", "content": text}) if is_new_turn else [Part(Kind.REPLY, text)]
    result = _OPENS_RESULT.search(reply.text)
    first, *pieces = reply.text[: result.start() if result else None].split(_CALL_OPENING)
    parts.append(Part(Kind.REPLY, first))
    for piece in pieces:
        call, closing, after = piece.partition(_CALL_CLOSING)
        parts += [Part(Kind.CALL, call, _CALL_OPENING, closing), Part(Kind.REPLY, after)]
    if result:
        parts.append(Part(Kind.ENVIRONMENT, reply.text[result.end() :], result[0]))
    return parts

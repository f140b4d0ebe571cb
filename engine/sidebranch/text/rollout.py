"""Parses a rollout into the policy's replies, reasoning and tool calls, and the text of tools and users.

    <think>Try it.</think>  I'll check.  <tool_call>…</tool_call>  <tool_response>72</tool_response>  It is 72.
    REASONING               REPLY        CALL                      ENVIRONMENT                        REPLY

Only a block that opens a turn is reasoning. Any later <think> is ordinary text, since a user would see it.

A "flat" rollout has all its turns in one string, as verl decodes them, so nothing proves who wrote each part. For a
reward model, `read_turn` treats the string as one turn of the policy's. For a rule-based reward, `read_flat` splits it
at its tags and turn headers, so that a tool's output earns no credit. Every search is linear in the text's length.
"""

import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto
from itertools import islice
from typing import NamedTuple

from sidebranch.text import markers
from sidebranch.text.chats import Chat
from sidebranch.text.markers import CLOSING, END_TOKENS, OPENING
from sidebranch.text.messages import REASONING, Message

# How many characters at a prompt's end are searched for a tag that opens reasoning, such as <think>.
_LONGEST_CUE = 128
_LONGEST_SPECIAL = 43


class PartKind(Enum):
    REPLY = auto()  # Text that the policy shows to the user.
    REASONING = auto()
    CALL = auto()
    ENVIRONMENT = auto()  # Text that a tool or a user wrote.


class TurnPart(NamedTuple):
    """One section of a message's text, such as a reasoning block, with the tags that open and close it.

    Concatenating `written` over all of a message's sections restores the message's text.
    """

    kind: PartKind
    text: str
    opening: str = ""
    closing: str = ""

    @property
    def written(self) -> str:
        return self.opening + self.text + self.closing


def read_turn(turn: Message, is_open: bool = False, may_be_flat: bool = True) -> list[TurnPart]:
    """Splits an assistant message into its reasoning block, if any, and its reply.

    `is_open` means that the text starts inside a reasoning block. If the message has its reasoning in a separate field,
    its whole content is the reply. `may_be_flat` means that the text may hold a whole multi-turn rollout. A reasoning
    block in which a tool was run then counts as reply, so that dropping reasoning cannot hide a tool call.
    """
    text: str = turn["content"]
    if turn["role"] != "assistant":
        return [TurnPart(PartKind.ENVIRONMENT, text)]
    block = None if REASONING in turn else _opening_block(text, is_open)
    if block is None or (may_be_flat and _reasoning_ran_tool(text, block)):
        return [TurnPart(PartKind.REPLY, text)]
    return [block, TurnPart(PartKind.REPLY, text[len(block.opening) + len(block.text) + len(block.closing) :])]


def read_flat(turn: Message, is_open: bool = False) -> list[TurnPart]:
    """Splits a message that may hold a whole rollout as text into reasoning, replies, tool calls and tool results."""
    parts = read_turn(turn, is_open)
    if turn["role"] != "assistant" or not markers.may_have_markers(parts[-1].text):
        return parts
    return parts[:-1] + _read_turns(parts[-1].text, [markers.BETWEEN_TURNS, markers.BETWEEN_TAGS])


def may_be_flat_rollout(response: Chat) -> bool:
    """Whether the response may be a whole rollout that was decoded into one string.

    If it has several messages or a `tool_calls` field, the roles already show who wrote what. Any turn header or
    <tool_response> tag in an assistant message is then the policy's own writing.
    """
    return len(response) == 1 and "tool_calls" not in response[0]


def last_turn(prompt: Chat, response: Chat, is_prefilled: bool = False) -> list[TurnPart]:
    """Returns the reasoning, reply and tool calls of the policy's last turn, which rule-based rewards score.

    End-of-turn tokens are removed. `is_prefilled` means that the policy's chat template writes <think> at the start of
    each turn.
    """
    index = len(response) - 1
    while index and response[index]["role"] != "assistant":
        index -= 1
    turn = response[index]
    if turn["role"] != "assistant":
        return []
    is_open = is_prefilled and not any(REASONING in each for each in response)
    is_open = is_open or (index == 0 and opens_reasoning(prompt))
    if (text := _strip_end_tokens(turn["content"], any_special=True)) is not turn["content"]:
        turn = {**turn, "content": text}
    if not (markers.may_have_markers(text) and may_be_flat_rollout(response)):
        parts = read_turn(turn, is_open, may_be_flat=False)
    else:
        parts = read_flat(turn, is_open)
        for at in reversed(range(len(parts))):
            if parts[at].kind is PartKind.ENVIRONMENT:
                return parts[at + 1 :]
    if REASONING in turn:
        return [TurnPart(PartKind.REASONING, turn[REASONING], OPENING, CLOSING), *parts]
    if is_open and not parts[0].opening:
        parts[0] = parts[0]._replace(opening=OPENING)
    return parts


def text_of(parts: Iterable[TurnPart], kind: PartKind = PartKind.REPLY) -> str:
    return "\n".join([part.text for part in parts if part.kind is kind])


def reply_of(text: str) -> str:
    """Returns the final reply in a text, without reasoning or tool output, as when a label is a model's response."""
    return text if text in END_TOKENS else text_of(last_turn((), [{"role": "assistant", "content": text}]))


def opens_reasoning(prompt: Chat) -> bool:
    """Whether the prompt ends in a tag such as <think>, so that the response starts inside a reasoning block."""
    return bool(prompt) and trailing_reasoning_tag(prompt[-1]["content"]) != ""


def trailing_reasoning_tag(text: str) -> str:
    """Returns the tag such as <think> that ends a prompt's text, with any white space after it, or "" if none does."""
    ending = text[-_LONGEST_CUE:]
    found = markers.ENDS_IN_OPENING.search(ending) if ">" in ending or "K]" in ending else None
    return found[0] if found else ""


def has_reasoning(turn: Message) -> bool:
    return bool(turn.get(REASONING)) or read_turn(turn)[0].kind is PartKind.REASONING


def inline_reasoning(turn: Message) -> str:
    """Returns a message's text, with any `reasoning_content` field put back at the start in <think> tags."""
    text: str = turn["content"]
    return f"{OPENING}{turn[REASONING]}{CLOSING}\n{text}" if turn.get(REASONING) else text


def drop_reasoning(response: Chat, is_open: bool = False) -> Chat:
    """Returns the response with each message's reasoning removed, along with the white space after the reasoning."""
    kept = []
    for index, turn in enumerate(response):
        *block, reply = read_turn(turn, is_open and index == 0)
        if block or (REASONING in turn and reply.kind is PartKind.REPLY):
            turn = as_reply_only({**turn, "content": reply.text.lstrip() if block else reply.text})
        kept.append(turn)
    return _same_if_unchanged(response, kept)


def as_reply_only(turn: Message) -> Message:
    """Returns a copy of the message with no reasoning, whose whole content will be read as the reply.

    If the content itself starts with a tag such as <think>, the copy gets an empty `reasoning_content` field, which
    stops that tag from being parsed as reasoning.
    """
    bare = {key: value for key, value in turn.items() if key != REASONING}
    return bare | {REASONING: ""} if has_reasoning(bare) else bare


def drop_end_tokens(response: Chat, tokens: tuple[str, ...] = END_TOKENS) -> Chat:
    """Returns the response without end-of-turn tokens, such as <|im_end|>, at the ends of its assistant messages."""
    kept = []
    for turn in response:
        text = _strip_end_tokens(turn["content"], tokens) if turn["role"] == "assistant" else turn["content"]
        kept.append(turn if text is turn["content"] else {**turn, "content": text})
    return _same_if_unchanged(response, kept)


def _strip_end_tokens(text: str, tokens: tuple[str, ...] = END_TOKENS, any_special: bool = False) -> str:
    """Removes any family's end-of-turn and padding tokens from the end of a text, with the white space after each.

    With `any_special`, anything shaped like <|a special token|> is removed too. A policy could hide words from a model
    in that shape, so only rule-based rewards use that option.
    """
    end = stop = len(text)
    while True:
        while stop and text[stop - 1] in " \r\n":
            stop -= 1
        if text.endswith(tokens, 0, stop):
            token = max((token for token in tokens if text.endswith(token, 0, stop)), key=len)
            # This </s> may close an HTML <s> tag, and so not be an EOS token.
            if token == "</s>" and end == len(text) and ("<s>" in text or "<s " in text):
                return text
            end = stop = stop - len(token)
        elif any_special and text.endswith(markers.SPECIAL_ENDINGS, 0, stop):
            if not (found := markers.ANY_SPECIAL.search(text, max(stop - _LONGEST_SPECIAL, 0), stop)):
                return text[:end]
            end = stop = found.start()
        else:
            return text[:end]


def _same_if_unchanged(given: Chat, turns: Chat) -> Chat:
    return given if all(map(operator.is_, given, turns)) else turns


def _opening_block(text: str, is_open: bool) -> TurnPart | None:
    """Finds the reasoning block at the start of a message's text. A block that never closes takes the whole text."""
    opened = markers.OPENS_BLOCK.match(text)
    form = opened.lastindex if opened else None
    if is_open and form in (None, markers.DECODED_HARMONY):
        opening, closing = "", markers.ANY_CLOSING.search(text)
    elif opened and form:
        opening, closing = opened[0], markers.BLOCK_CLOSINGS[form - 1].search(text, opened.end())
    else:
        opening, closing = "", _closing_of_unopened(text)
    # gpt-oss's reasoning starts with "analysis" once special tokens are stripped, but so may ordinary prose or code.
    if opening.endswith("analysis") and not (closing or markers.STARTS_SENTENCE.match(text, len(opening))):
        opening, closing = "", _closing_of_unopened(text)
    if not (opening or closing or is_open):
        return None
    end = closing.start() if closing else len(text)
    return TurnPart(PartKind.REASONING, text[len(opening) : end], opening, closing[0] if closing else "")


def _closing_of_unopened(text: str) -> re.Match[str] | None:
    """Finds a </think> with no <think> before it, which means that the policy's chat template wrote the <think>."""
    end = text.find(CLOSING)
    return markers.ANY_CLOSING.match(text, end) if end >= 0 and text.find(OPENING, 0, end) < 0 else None


def _reasoning_ran_tool(text: str, block: TurnPart, is_answered: bool = False) -> bool:
    """Whether a tool result, or a tool call that got a result, starts inside the reasoning `block` of `text`.

    That can happen because verl also runs tool calls that are written within reasoning. `is_answered` means that a
    tool's or a user's message follows `text`.
    """
    if not markers.may_have_markers(text):
        return False
    end = len(block.opening) + len(block.text)
    starts = [
        start for pair in (markers.BETWEEN_TURNS, markers.BETWEEN_TAGS) for start, _ in islice(_results(text, pair), 1)
    ]
    if unclosed := markers.OPENS_RESULT.search(text):
        starts.append(unclosed.start())
    if not (starts or is_answered):
        return False
    call = markers.OPENS_CALL.search(text)
    return min([*starts, call.start() if call else end]) < end


def _results(text: str, boundary: re.Pattern[str], starts_open: bool = False) -> Iterator[tuple[int, TurnPart]]:
    """Yields the start index and the content of each span that a tool or a user wrote, in a rollout that is one string.

    `boundary` matches the tags that open and close such spans. A tool's output may itself contain a closing tag, so a
    span runs to the last closing tag before the next span opens. A span that never closes is not yielded.
    """
    opening, closing = (0, 0) if starts_open else None, None

    def span(first: tuple[int, int], last: re.Match[str]) -> tuple[int, TurnPart]:
        return first[0], TurnPart(PartKind.ENVIRONMENT, text[first[1] : last.start()], text[slice(*first)], last[0])

    for marker in boundary.finditer(text):
        if marker.lastgroup != "opening":
            closing = marker if opening else None
        elif opening and closing:
            yield span(opening, closing)
            opening, closing = marker.span(), None
        elif opening in (None, (0, 0)):
            opening = marker.span()
    if opening and closing:
        yield span(opening, closing)


def _read_turns(
    reply: str, boundaries: Sequence[re.Pattern[str]], is_later: bool = False, is_answered: bool = False
) -> list[TurnPart]:
    """Splits a rollout's text into the policy's sections and those of tools or users.

    The text is split by the first regex in `boundaries`, and then each piece by the remaining regexes. `is_later` means
    that `reply` follows a tool's or a user's text. A tool's output may have forged the header of this turn, so any text
    up to a </tool_response> still counts as the tool's, even with no opening tag.
    """
    if not boundaries:
        return _read_calls(reply)
    results = list(_results(reply, boundaries[0], starts_open=is_later))
    parts = []
    position = 0
    for start, result in [*results, (len(reply), None)]:
        text = reply[position:start]
        has_answer = is_answered or result is not None
        if position and (block := _opening_block(text, False)) and not _reasoning_ran_tool(text, block, has_answer):
            parts.append(block)
            text = text[len(block.written) :]
        parts += _read_turns(text, boundaries[1:], position > 0, has_answer)
        if result:
            parts.append(result)
            position = start + len(result.written)
    return parts


def _read_calls(reply: str) -> list[TurnPart]:
    """Splits a reply's text at its tool calls. A tool call or result that never closes extends to the text's end."""
    result = markers.OPENS_RESULT.search(reply)
    text = reply[: result.start() if result else None]
    parts = []
    position = 0
    while opening := markers.OPENS_CALL.search(text, position):
        closing = markers.CLOSES_CALL.search(text, opening.end())
        call = TurnPart(
            PartKind.CALL, text[opening.end() : closing and closing.start()], opening[0], closing[0] if closing else ""
        )
        parts += [TurnPart(PartKind.REPLY, text[position : opening.start()]), call]
        position = opening.start() + len(call.written)
    parts.append(TurnPart(PartKind.REPLY, text[position:]))
    return [*parts, TurnPart(PartKind.ENVIRONMENT, reply[result.end() :], result[0])] if result else parts

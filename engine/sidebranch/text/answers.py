"""Finds the final answer in a reply, for both answer rules and for votes. Each search is linear in the text."""

import re
from enum import IntEnum, auto
from typing import NamedTuple

from sidebranch.text.tags import find_tag

TAG = "answer"


class Marker(IntEnum):
    NONE = auto()  # The answer is the whole reply.
    TAG = auto()
    BOX = auto()
    CUE = auto()  # A phrase such as "the answer is", or GSM8K's ####.


class Answer(NamedTuple):
    text: str  # Empty if there is no answer. Several answers come as one text, which then equals none of them.
    marker: Marker
    context: str = ""  # The text that was searched, for a reader that accepts prose.


_NO_ANSWER = Answer("", Marker.NONE)
_NEARBY = 70  # How many characters beside a marker can change its meaning.

_FLAT = r"(?:[^{}\\]++|\\[^{}b])"
# A group holds the content of a shallow box, or of one with no braces. For any other box, the braces are counted.
_BOX = re.compile(rf"\\(?:boxed|fbox|framebox)(?:\s*+(?:\{{(?:((?:{_FLAT}|\{{{_FLAT}*+\}})*+)\}})?|\Z)|\s++(\d++))")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_SPACING = re.compile(r"[\s$}*]|\\[()\[\], ]|\\text\{|\\q?quad")
_OR = r"or(?: ?(?:maybe|perhaps|possibly|else))?"
_CONNECTOR = re.compile(rf"(?:[,;/]|,?and|,?{_OR})(?:\w(?:_\w)?=)?")
_MARKUP = r"(?:[\s$*]|\\[()\[\]])*+"
_NUMBER = r"-?\d++(?:[./]\d++)?"
_DENIED_BOX = re.compile(rf"(?:(?:\bnot|n['\u2019]t|\bnever)(?: be| equal(?: to)?)?|\\neq?|≠){_MARKUP}\Z")
# The two searches of the text before a box run only if that text ends in one of these.
_HEDGE_ENDINGS = tuple(re.split(" ", "not 't \u2019t never be equal to \\ne \\neq ≠ or maybe perhaps possibly else"))
_RIVAL_BEFORE = re.compile(rf"(?:\b(?:is|be|either)|:){_MARKUP}((?:{_NUMBER}{_MARKUP},?{_MARKUP})+){_OR}{_MARKUP}\Z")
_RIVAL_AFTER = re.compile(rf"{_MARKUP},? ?{_OR}{_MARKUP}({_NUMBER}){_MARKUP}(?:[.,?](?!\d)|or\b|\Z)")

_CUE = re.compile(
    r"""(?:
        \banswers?(?:\ to\ (?:the|this|that|your)\ (?:question|problem))?[*_]{0,2}
        (?:(?P<verb>\ (?:is|are|(?:would|will|should|must)\ be))\b[*_]{0,2}(?:\ ?:)? | \ ?[:=\uff1a])
      | ^[\#*\ ]{0,8}(?:final\ )?answer[*\ ]{0,4}(?=\r?\n\s{0,8}\S)
      | (?P<hashes>(?<!\#)\#{4}(?!\#))(?![*\ ]{0,4}(?:final\ )?answer)
      | ^(?-i:A):(?=\ [^\n:]*+\s*+\Z)
      | 答案[是为:\uff1a]{1,2}
    )""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
# Every cue holds one of these hints. A search for one letter is the fastest, and rules most of them out.
_CUE_HINTS = (("w", "nswer"), ("W", "NSWER"), ("#", "####"), (":", "A: "), ("答", "答案"))
_BEFORE_HINT = 16
_WHICH = r"(?:that )?(?:(?:the|my|our|this|your) )?(?:(?:final|correct) )?\Z"
_SUPPOSED = re.compile(
    rf"\b(?:if|whether|unless|suppose|assume|wrong|incorrect|(?:check|verify|confirm|explain|test)(?:ing)?) {_WHICH}",
    re.IGNORECASE,
)
_DOUBTED = re.compile(
    rf"(?:(?:not|n['\u2019]t) (?:think|believe|say|mean|sure|certain|true)|\b(?:doubt|false|{_OR})),? {_WHICH}",
    re.IGNORECASE,
)
_LEAD_IN = re.compile(
    r"(?:[\s}]|\*\*|(?:indeed|therefore|thus|then|still|actually|simply|just|clearly|option|choice),? (?=\S))*+",
    re.IGNORECASE,
)
_DISPLAY = re.compile(r"\$\$.*?\$\$|\\\[.*?\\\]|\$?\\begin\{.*?\\end\{", re.DOTALL)
_ABBREVIATIONS = "".join(rf"(?<!\b{each})" for each in ("Mr", "Mrs", "Ms", "Dr", "St", "Mt", "Rs", "sq", "cu", "vs"))
_SENTENCE_END = re.compile(
    rf"(?:\n|。|\.(?<!\.\.)(?=[*\"”]{{0,2}}(?:\s|\Z))(?<={_ABBREVIATIONS}\.)(?<!\\right\.)|(?<=!) (?=[A-Z][a-z ']))"
    r"(?![\s*(]{0,8}[Oo]r\b)"  # "Or 43." still belongs to the answer.
)
_EXCLAIMED = re.compile(rf"(?:{_NUMBER}|.*[^\W\d]{{2}}|[A-Z]|.*[$*])!")
_LIST_ITEM = re.compile(r"(?:\d{1,2}[.)]|[-*•]) +\S")
_HEADING = re.compile(r"[ *]*+(?:\d{1,2}[.)] [ *]*+)?(?:[A-Z][A-Za-z]{2}|[\u3040-\u9fff])")
_LAST_LINE = re.compile(r"[^\n]*+\s*+\Z")
_RETRACTION = re.compile(
    r"n['\u2019]t\b|\b(?:not?|never|wrong|incorrect|false|invalid|mistaken?|unknown|unclear|impossible|undefined|or|but|"
    r"instead|else|different|other)\b"
)
_COMMENT = re.compile(
    r"(?:\w+ly |also |already )?(?:correct|right|consistent|verified|confirmed|valid|reasonable|plausible|helpful|"
    r"clear|unique|exact|simplified|rounded|given|shown|boxed|based|found|obtained|derived|expressed|written|above|"
    r"in|an integer|the same)\b|(?:[^\W\d]{1,30},? ){3}[^\d\\]*\Z"
)
_REASON = re.compile(rf"{_MARKUP},? ?\(?(?:because|since|as|which)\b")


def find_answer(reply: str, tag: str = TAG, needs_tag: bool = False) -> Answer:
    """Returns what the last marker states, or else the whole reply. With `needs_tag`, only the tag's text is read."""
    if not needs_tag and f"<{tag}>" not in reply:
        return _last_marked(reply) or Answer(reply.strip(), Marker.NONE, reply)
    if not (span := find_tag(reply, tag)):
        return _NO_ANSWER
    inside = reply[span]
    tagged = _last_marked(inside) or Answer(inside.strip(), Marker.TAG, inside)
    return tagged if needs_tag else _last_marked(reply[span.stop + len(f"</{tag}>") :], tagged) or tagged


def find_gold(text: str, tag: str = TAG) -> Answer:
    """A gold may be a worked solution, with the same markers as a reply, but it needs none."""
    found = find_answer(text, tag)
    return found if found.text or found.marker is Marker.TAG else Answer(text.strip(), Marker.NONE, text)


def _last_marked(text: str, found: Answer | None = None) -> Answer | None:
    """Returns the last marker's answer. `found` is that of a marker before the text."""
    start = 0
    if "\\" in text and (boxed := _last_boxes(text)):
        found, start = boxed
    if len(text) - start < len("A: 1"):
        return found
    hints = [at for letter, hint in _CUE_HINTS if letter in text and (at := text.find(hint, start)) >= 0]
    cue = _CUE.search(text, max(start, min(hints) - _BEFORE_HINT)) if hints else None
    while cue:
        following = _CUE.search(text, cue.end())
        found = _after_cue(cue, following.start() if following else len(text), found)
        cue = following
    return found


def _last_boxes(text: str) -> tuple[Answer, int] | None:
    """Returns the last box, with any others that form one list with it, and where it ends."""
    items: list[str] = []
    first = end = 0
    position = text.find("\\")
    while box := _BOX.search(text, position):
        content, position = _box_content(box)
        if content is None:
            items, end = [], position
        elif content:
            start = box.start()
            if not (items and start - end < _NEARBY and _CONNECTOR.fullmatch(_SPACING.sub("", text[end:start]))):
                items, first = [], start
            items.append(content)
            end = position
    if not end:
        return None
    if not items:
        return _NO_ANSWER, end
    before = text[max(first - _NEARBY, 0) : first]
    if before.rstrip(" \n$*\\([").endswith(_HEDGE_ENDINGS):
        if _DENIED_BOX.search(before):
            return _NO_ANSWER, end
        if rivals := _RIVAL_BEFORE.search(before):
            items[:0] = re.findall(_NUMBER, rivals[1])
    if rival := _RIVAL_AFTER.match(text, end):
        items.append(rival[1])
    return Answer(items[0] if len(items) == 1 else ", ".join(dict.fromkeys(items)), Marker.BOX), end


def _box_content(box: re.Match[str]) -> tuple[str | None, int]:
    """Returns a box's content, which is None if the box never closes, and where to look for the next box."""
    if box.lastindex:
        return box[box.lastindex].strip(), box.end()
    text, depth = box.string, 1
    for brace in _BRACE.finditer(text, box.end()):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if not depth:
            return text[box.end() : brace.start()].strip(), brace.end()
    # The open box holds the rest of the text, where the last box of all may yet close.
    return None, max((later.start() for later in _BOX.finditer(text, box.end())), default=box.end())


def _after_cue(cue: re.Match[str], limit: int, earlier: Answer | None) -> Answer | None:
    """Returns the answer that stands once this cue is read. The next cue starts at `limit`."""
    text, rest = cue.string, cue.string[cue.end() : limit]
    if cue["hashes"]:
        if _HEADING.match(rest) and (earlier or limit < len(text) or not _LAST_LINE.match(rest)):
            return earlier  # Markdown's headings start with #### too.
    elif text.endswith(" ", 0, start := cue.start()) and not text.endswith(("The ", ". ", "Final "), 0, start):
        before = text[max(start - _NEARBY, 0) : start].rpartition("\n")[2]
        if _DOUBTED.search(before):
            return Answer("", Marker.CUE, text)
        if _SUPPOSED.search(before):
            return earlier
    stated = _sentence(rest)
    if cue["verb"] and stated.endswith("!") and _EXCLAIMED.fullmatch(stated):
        stated = stated[:-1].rstrip("*")
    return earlier if earlier and _is_remark(stated, earlier.text) else Answer(stated, Marker.CUE, text)


def _sentence(text: str) -> str:
    """Returns the text's first sentence, which may start on a later line, and may hold a formula of several lines."""
    lead_in = _LEAD_IN.match(text)
    assert lead_in
    start = lead_in.end()
    if "\n" in lead_in[0] and _LIST_ITEM.match(text, start):
        return text.strip()  # A list of steps or of guesses is not its first item.
    display = _DISPLAY.match(text, start)
    end = _SENTENCE_END.search(text, display.end() if display else start)
    return text[start : end.start() if end else None].strip("* \t\r\n")


def _is_remark(stated: str, earlier: str) -> bool:
    """Whether a cue only comments on the earlier answer, as in "the answer is correct", or repeats it with a reason."""
    if not earlier:
        return False
    bare = stated.lstrip("$*").removeprefix("\\(").lstrip()
    if bare.startswith(earlier) and _REASON.match(bare, len(earlier)):
        return True
    return bool(_COMMENT.match(stated)) and not _RETRACTION.search(stated)

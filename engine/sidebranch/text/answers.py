"""Finds the final answer in a model's reply, such as the 42 in "The answer is 42", and normalises it for comparison.

Rule-based rewards and majority voting both use this module. Every search is linear in the text's length.
"""

import re
import unicodedata
from collections.abc import Sequence
from enum import IntEnum, auto
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from sidebranch.text.boxes import GUESS, IS_WRONG, MARKUP, NEARBY, NOT, NUMBER, OR, last_boxed
from sidebranch.text.tags import find_tag

TAG = "answer"


class Marker(IntEnum):
    NONE = auto()  # Nothing marks an answer, so the whole reply is taken as the answer.
    TAG = auto()
    BOX = auto()
    CUE = auto()  # A phrase such as "the answer is", or GSM8K's ####.


class Answer(NamedTuple):
    # The answer, or "" if the reply has none. Several answers are joined, as in "41, 42", so a hedge matches neither.
    text: str
    marker: Marker
    context: str = ""  # The whole reply, which is searched for a formula if the recipe sets `marked = false`.


_NO_ANSWER = Answer("", Marker.NONE)
_CUE = re.compile(
    r"""(?:
        (?:\b|(?<=__))answers?(?:\ to\ (?:the|this|that|your)\ (?:question|problem))?[*_]{0,2}
        (?: (?P<denial>\ (?:isn['\u2019]t|can(?:not|['\u2019]t)\ be))
          | (?P<verb>\ (?:is|are|(?:would|will|should|must)\ be))\b[*_]{0,2}(?:\ ?:)?
          | \ ?[:\uff1a] )
      | (?:\b(?-i:A)|(?<=the\ )a|(?<=final\ )a)nswer[*_]{0,2}\ ?=  # A bare "answer =" is code.
      | ^[^\w\n]{0,10}(?:(?:step\ )?\d{1,2}[.:)][*\ ]{1,3})?(?:final\ )?answer[*\ ]{0,4}(?=\r?\n\s{0,8}\S)
      | \bcorrect\ (?:option|choice)(?:\ is\b:?|[*_]{0,2}:)(?=[\s*(]{1,8}(?-i:[A-J])\b)
      | (?P<hashes>(?<!\#)\#{4}(?!\#))(?![*\ ]{0,4}(?:final\ )?answer)
      | ^[-*\ ]{0,2}(?-i:A):(?P<letter>)(?=\ [^\n:]*+\s*+\Z|\ [-$\d][^\n:]*+\n\r?\n\s*+(?![*(]{0,2}(?-i:[A-Z])[:).]))
      | 答案\*{0,2}[是为选:\uff1a]{1,2}
      | 故选[:\uff1a]?(?=[\s*$(\uff08]{0,4}[A-J])
    )""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
# Substrings that are searched for before the slow regex _CUE is run: every phrase that _CUE matches contains one. Each
# is paired with one of its own characters, which is searched for first because that is faster still.
_CUE_HINTS = (
    ("w", "nswer"),
    ("W", "NSWER"),
    ("p", "orrect option"),
    ("h", "orrect choice"),
    ("#", "####"),
    (":", "A: "),
    ("答", "答案"),
    ("选", "故选"),
)
_BEFORE_HINT = 32
_WHICH = r"(?:that )?(?:(?:the|my|our|this|your) )?(?:(?:final|correct) )?\Z"
_SUPPOSED = re.compile(
    r"\b(?:if|whether|unless|suppose|assume|wrong|incorrect|(?<!can )(?:check|verify|confirm|explain|test)(?:ing)?|"
    rf"(?:explanation|verification|justification) (?:of|for)) {_WHICH}",
    re.IGNORECASE,
)
_DOUBTED = re.compile(
    rf"(?:{NOT} (?:think|believe|say|mean|sure|certain|true|the case)|"
    rf"\b(?:(?<!no )(?<!a )doubt|false|{OR},?)) {_WHICH}",
    re.IGNORECASE,
)
# Adverbs to skip after "the answer is". A capitalised one is skipped only before a comma, since it may start the answer
# itself, as in the title "Just Do It".
_ADVERBS = "indeed|therefore|thus|then|still|actually|simply|just|clearly|in fact"
_LEAD_IN = re.compile(
    rf"(?:[\s}}]|\*\*|__|(?<=\n)(?:> |```\w*+\n)|(?:{_ADVERBS}|(?i:{_ADVERBS}),) (?=\S)|"
    r"(?i:option|choice) (?![A-Za-z]{2}))*+"
)
_DISPLAY = re.compile(r"\$\$.*?\$\$|\\\[.*?\\\]|\$?\\begin\{.*?\\end\{", re.DOTALL)
_ABBREVIATIONS = "".join(rf"(?<!\b{each})" for each in re.split(" ", "Mr Mrs Ms Dr Jr St Mt Rs sq cu vs"))
_OPENERS = r"(?:The|This|That|These|There|Then|Thus|Therefore|Hence|So|It|Its|I|We|You|Let|If|In|As|An?|Here|Note)\b"
# The full stop after an initial does not end a sentence, as in "John F. Kennedy", "U.S. Navy" and "J. K. Rowling".
_AFTER_INITIAL = rf"(?:(?<=[a-z.] [A-Z]\.)|(?<=\.[A-Z]\.)) (?!{_OPENERS})[A-Z]|(?<=\b[A-Z]\.) [A-Z]\."
_SENTENCE_END = re.compile(
    rf"(?:\n|。|\.(?<!\.\.)(?=[*\"”]{{0,2}}(?:\s|\Z))(?<={_ABBREVIATIONS}\.)(?<!\\right\.)(?!{_AFTER_INITIAL})"
    r"| (?:(?<=! )|(?<=\.\$ )|(?<=\.\\\) ))(?=[A-Z][a-z ']))"
    # Do not end the sentence before an alternative, so that "42. Or 43." is read as one hedged answer.
    r"(?![\s*(]{0,8}(?:- )?(?:[Oo]r\b(?!, (?:to|in) )|"
    rf"(?:Alternatively|Maybe|Perhaps),? \*{{0,2}}{GUESS}[.?* \r]{{0,8}}(?:\n|\Z)))"
)
_DECORATION = "* \t\r\n✅✓✔\ufe0f"
_EXCLAIMED = re.compile(rf"(?:{NUMBER}|.*[^\W\d]{{2}}|[A-Z]|.*[$*])!")
_LIST_ITEM = re.compile(r"(?:\d{1,2}[.)]|[-*•]) +\S")
_ONLY_BULLET = re.compile(r"[-*•] +(?=[^\n]*+(?!\s*+[-*•] ))")
_HEADING = re.compile(
    r"[ *\u2600-\u27bf\ufe0f\U0001f300-\U0001faff]*+"
    r"(?:\d{1,2}[.)] [ *]*+[A-Z$\\\u3040-\u9fff]|[A-Z](?:[A-Za-z]{2}|[a-z]? [A-Za-z]{3})|[\u3040-\u9fff])"
)
_OPTION = re.compile(r"\W*+(?:text\w*+\W++)?[A-J]\W*+")
_LETTERED_LINE_BEFORE = re.compile(r"^[-* ]{0,2}[B-J]:[^\n]*+\s++\Z", re.MULTILINE)
_BREAKS_OFF = re.compile(r"[* \r]*+\n[ \r]*+\n")
_LAST_LINE = re.compile(r"[^\n]*+\s*+\Z")
_RETRACTION = re.compile(
    r"n['\u2019]t\b|\b(?:not?|never|wrong|incorrect|false|invalid|mistaken?|unknown|unclear|impossible|undefined|or|but|"
    r"instead|else|different|other)\b"
)
_VERDICT = re.compile(
    r"(?:\w+ly |also |already )?(?:correct|right|consistent|verified|confirmed|valid|reasonable|plausible|helpful|"
    r"clear|unique|exact|based|the same|an? (?:[a-z]+ )?(?:integer|number|multiple|fraction))\b|正确|合理"
)
# Phrases that may describe the earlier answer ("rounded to 2 places") or introduce a new one ("rounded to 43").
_DESCRIPTION = re.compile(
    r"(?:\w+ly |also |already )?(?:simplified|rounded|given|shown|boxed|found|obtained|derived|expressed|written|"
    r"above|in)\b|(?:[^\W\d]{1,30},? ){3}[^\d\\]*\Z|\w+,? as (?:expected|required)"
)
_ENDS_IN_VALUE = re.compile(r"(?:\d|\b[A-J])[\s$*)}\]\\]{0,8}\Z|\b(?:more|less) than\b")
_PLAIN_WORDS = re.compile(r"\b[A-Za-z]{2,30} [A-Za-z]{2,30}\b")
_REASON = re.compile(rf"{MARKUP},? ?\(?(?:because|since|as|which(?! {IS_WRONG}))\b")
# Matches wording that changes a number's meaning, such as "half" or "more than". The number itself must first be
# replaced by #, as in "She has more than # left".
_CHANGES_VALUE = re.compile(
    r"\\(?![()$%]|text)|[\d+^/!<>\u2212√π]|[-.a-z]#|#[a-z]|"
    r"\b(?:than|least|most|minus|negative|half|twice|squared|root|hundred|thousand|[mb]illion)\b"
)
_LONGEST_REMARK = 400

Canonical = str | int | Fraction

# Answers of up to this many characters have their normalised form cached, since samples often repeat them.
_SHORT = 100
_SPARE_WORDS = 16  # The most extra words that markup may add to an answer: `** $ 42 $ **` has four more than `42`.
# A text of more characters is not parsed as a number. This limit, and the three-digit exponent in _EXACT_NUMBER, keep
# exact arithmetic fast.
_LONGEST_NUMBER = 1000
_WRAPPERS = [
    *((mark, mark) for mark in ("**", "$", "`", '"', "'")),
    *((f"\\{command}{{", "}") for command in ("boxed", "text", "textbf", "mathrm", "mathbf")),
    *(("“", "”"), ("\uff08", "\uff09"), ("\\(", "\\)"), ("\\[", "\\]"), ("", ".")),
]
_CLOSINGS = tuple(closing for _, closing in _WRAPPERS)
_MOST_WRAPPERS = 4
# Matches a single item in brackets, such as (B) or [5], but not a pair or an interval, such as (1, 2).
_BRACKETED = re.compile(r"\( ?([^\s(),]+) ?\)|\[ ?([^\s\[\],]+) ?\]|(\w)\)")
_EXACT_NUMBER = re.compile(
    r"[+-]?(([1-9]\d{0,2}(,\d{3})+|\d+)(\.\d*)?|\.\d+)(e[+-]?\d{1,3})?|[+-]?\d+/[1-9]\d*", re.ASCII
)


def find_answer(reply: str, tag: str = TAG, needs_tag: bool = False) -> Answer:
    r"""Returns the reply's final answer.

    The last of these markers wins: an <answer> tag, a \boxed{}, or a phrase such as "the answer is". A reply with no
    marker is its own answer. With `needs_tag`, only the text inside the tag is searched.
    """
    if not needs_tag and f"<{tag}>" not in reply:
        return _last_marked(reply) or Answer(reply.strip(), Marker.NONE, reply)
    if not (span := find_tag(reply, tag)):
        return _NO_ANSWER
    inside = reply[span]
    tagged = _last_marked(inside) or Answer(inside.strip(), Marker.TAG, inside)
    return tagged if needs_tag else _last_marked(reply[span.stop + len(f"</{tag}>") :], tagged) or tagged


def find_gold(text: str, tag: str = TAG) -> Answer:
    """Finds the correct answer in a dataset's label, which may be a bare "42" or a whole worked solution."""
    found = find_answer(text, tag)
    return found if found.text or found.marker is Marker.TAG else Answer(text.strip(), Marker.NONE, text)


def _last_marked(text: str, found: Answer | None = None) -> Answer | None:
    r"""Returns the answer in the text's last \boxed{}, or after a later phrase such as "the answer is".

    If the text has neither, returns `found`, the answer from the part of the reply before `text`.
    """
    start = 0
    if "\\" in text and (boxed := last_boxed(text)):
        found = Answer(boxed[0], Marker.BOX) if boxed[0] else _NO_ANSWER
        start = boxed[1]
    if len(text) - start < len("A: 1"):
        return found
    hints = [at for letter, hint in _CUE_HINTS if letter in text and (at := text.find(hint, start)) >= 0]
    cue = _CUE.search(text, max(start, min(hints) - _BEFORE_HINT)) if hints else None
    while cue:
        following = _CUE.search(text, cue.end())
        found = _after_cue(cue, following.start() if following else len(text), found)
        cue = following
    return found


def _after_cue(cue: re.Match[str], limit: int, earlier: Answer | None) -> Answer | None:
    """Returns the answer that follows a phrase such as "the answer is", which `cue` has matched.

    If the phrase states no new answer, returns `earlier`, the answer found before it. `limit` is the index at which the
    next such phrase starts.
    """
    text = cue.string
    rest = cue.string[cue.end() : limit]
    if cue["hashes"]:
        if _HEADING.match(rest) and (earlier or limit < len(text) or not _LAST_LINE.match(rest)):
            return earlier  # This #### starts a Markdown heading, and is not GSM8K's answer marker.
    elif text.endswith(" ", 0, start := cue.start()) and not text.endswith(("The ", ". ", "Final "), 0, start):
        before = text[max(start - NEARBY, 0) : start].rpartition("\n")[2]
        if _DOUBTED.search(before):
            return Answer("", Marker.CUE, text)
        if _SUPPOSED.search(before):
            return earlier
    stated = _sentence(rest)
    if earlier and cue["letter"] is not None and _is_item_a(cue, stated, earlier.text):
        return earlier
    if cue["denial"]:
        return Answer("", Marker.CUE, text) if earlier and stated.strip("$") == earlier.text else earlier
    if earlier and not (cue["verb"] or rest.strip("* \t\r\n")):
        return earlier  # A label such as "Answer:" states nothing, just as it does if only a remark follows it.
    if earlier and cue["verb"] and _BREAKS_OFF.match(rest) and earlier.text not in stated:
        return Answer(stated, Marker.CUE, text)  # A later paragraph is no remark, so it cannot restore the answer.
    if cue["verb"] and stated.endswith("!") and _EXCLAIMED.fullmatch(stated):
        stated = stated[:-1].rstrip("*")
    return earlier if earlier and _is_remark(stated, earlier.text) else Answer(stated, Marker.CUE, text)


def _is_item_a(cue: re.Match[str], stated: str, earlier: str) -> bool:
    """Whether the "A:" that `cue` has matched labels an option or an item of a list, and so does not mean "Answer:"."""
    if _OPTION.fullmatch(stated):
        return False
    start = cue.start()
    return bool(_OPTION.fullmatch(earlier) or _LETTERED_LINE_BEFORE.search(cue.string, max(start - NEARBY, 0), start))


def _sentence(text: str) -> str:
    """Returns the text's first sentence, which may start on a later line, and may hold a formula of several lines."""
    lead_in = _LEAD_IN.match(text)
    assert lead_in
    whole = text
    text = text[lead_in.end() :]
    if "\n" in lead_in[0] and _LIST_ITEM.match(text):
        if not (bullet := _ONLY_BULLET.match(text)):
            # A list of several steps or guesses is returned whole, so that its first item is not taken as the answer.
            return whole.strip()
        text = text[bullet.end() :]
    display = _DISPLAY.match(text)
    end = _SENTENCE_END.search(text, display.end() if display else 0)
    sentence = text[: end.start() if end else None].strip(_DECORATION)
    return sentence.removesuffix("__") if "__" in lead_in[0] else sentence


def _is_remark(stated: str, earlier: str) -> bool:
    """Whether `stated`, the words after "the answer is", only repeat the `earlier` answer or call it correct."""
    if not earlier:
        return False
    bare = stated.lstrip("$*").removeprefix("\\(").lstrip()
    if bare.startswith(earlier) and _REASON.match(bare, len(earlier)):
        return True
    if _RETRACTION.search(stated):
        return False
    if _VERDICT.match(stated) or (_DESCRIPTION.match(stated) and not _ENDS_IN_VALUE.search(stated)):
        return True
    return _restates(stated, earlier)


def _restates(sentence: str, value: str) -> bool:
    """Whether a sentence only restates a value, as "She has 42 left" restates 42."""
    if len(sentence) > _LONGEST_REMARK or not any(map(str.isdigit, value)):
        return False
    before, found, after = sentence.partition(value)
    return bool(found and _PLAIN_WORDS.search(before)) and not _CHANGES_VALUE.search(f"{before}#{after}")


def canonical(answer: str) -> Canonical:
    """Normalises an answer's case, spaces and markup for comparison. Numbers stay exact, so 0.33 is not 1/3."""
    if len(answer) < _LONGEST_NUMBER and answer.isascii() and answer.isdigit():
        return int(answer)
    text = " ".join(unicodedata.normalize("NFC", answer.casefold()).replace("\N{MINUS SIGN}", "-").split())
    for opening, closing in _WRAPPERS * _MOST_WRAPPERS:
        if not text.endswith(_CLOSINGS):
            break
        if text.startswith(opening) and text.endswith(closing):
            text = text[len(opening) : -len(closing)].strip() or text
    if len(text) > _LONGEST_NUMBER:
        return text
    if match := _BRACKETED.fullmatch(text):
        text = next(filter(None, match.groups()))
    return Fraction(text.replace(",", "")) if _EXACT_NUMBER.fullmatch(text) else text


_cached_canonical = lru_cache(maxsize=4096)(canonical)


def is_among(answer: str, golds: Sequence[Canonical]) -> bool:
    """Whether the answer equals any of the correct answers, `golds`, which `canonical` has already normalised.

    An answer with far more words than every correct answer is rejected without being normalised.
    """
    if len(answer) <= _SHORT:
        return _cached_canonical(answer) in golds
    most = _SPARE_WORDS + max(gold.count(" ") if isinstance(gold, str) else 0 for gold in golds)
    return len(answer.split(maxsplit=most)) <= most and canonical(answer) in golds

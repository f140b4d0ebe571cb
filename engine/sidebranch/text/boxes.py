r"""Reads the answer in a reply's last \boxed{}, together with any text around the box that changes its meaning.

That is arithmetic (-\boxed{42}), a denial ("not \boxed{42}"), or a second answer ("\boxed{42} or 43").
"""

import re
from collections.abc import Iterator
from fractions import Fraction

from sidebranch.text.units import Quantity, split_unit

NEARBY = 70  # How many characters before a box or "the answer is" are searched for a negation or another answer.

_FLAT = r"(?:[^{}\\]++|\\[^{}b])"
# Matches \boxed and its synonyms. The groups capture simple contents, as in \boxed{\frac{1}{2}} or \boxed 5. Deeper
# nesting is left to `_box_content`, which counts braces.
_BOX = re.compile(rf"\\(?:boxed|fbox|framebox)(?:\s*+(?:\{{(?:((?:{_FLAT}|\{{{_FLAT}*+\}})*+)\}})?|\Z)|\s++(\d++))")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_SPACING = re.compile(r"\n- |[\s$}*]|\\[()\[\], ]|\\text\{|\\q?quad")
OR = r"(?:[Oo][Rr](?:,? ?(?:maybe|perhaps|possibly|else|it ?(?:could|might|may) ?be))?|或者?)"
_CONNECTOR = re.compile(rf"(?:[,;/\uff0c、和]|,?and|[,.(]?{OR})(?:\w(?:_\w)?=)?")
MARKUP = r"(?:\n- (?=[A-Za-z]{2})|[\s$*}]|\\[()\[\]]|\\text\{|\\q?quad)*+"
NUMBER = r"-?\d++(?:[./]\d++)?"
GUESS = rf"(?:{NUMBER}|\\d?frac\{{\d++\}}\{{\d++\}}|\([A-J]\)|\b[A-J]\b)"
NOT = r"(?:\bnot|\bcannot|n['\u2019]t|\bnever)"
IS_WRONG = r"is (?:wrong|incorrect|false|not (?:right|correct|the answer))\b"
_DENIED_BEFORE = re.compile(
    rf"(?:{NOT}(?: be| equal(?: to)?| (?:think|believe) it(?: is|'s))?|\\neq?|≠|不是){MARKUP}\Z", re.IGNORECASE
)
_DENIED_AFTER = re.compile(rf"{MARKUP}(?:,? ?which )?{IS_WRONG}")
# The slow regexes _DENIED_BEFORE and _RIVAL_BEFORE run only if the text before a \boxed ends in one of these words.
_HEDGE_ENDINGS = tuple(
    re.split(",", "not,'t,\u2019t,never,be,equal,to,it is,it's,\\ne,\\neq,≠,不是,or,maybe,perhaps,possibly,else")
)
_RIVAL_BEFORE = re.compile(rf"(?:\b(?:is|be|either)|:){MARKUP}((?:{GUESS}{MARKUP},?{MARKUP})+){OR}{MARKUP}\Z")
_RIVAL_AFTER = re.compile(rf"{MARKUP}[,.]? ?\(?{OR}{MARKUP}({GUESS}){MARKUP}(?:[.,?)。](?!\d)|or\b|\Z)")

# The regexes below find arithmetic that is written around a box, such as the minus sign of -\boxed{42}.
_GROUP = r"\{[^{}]*+\}"
_THOUSANDS = re.compile(r"(?<=\d)(?:,(?:\\!)?|\{,\})(?=\d{3}(?!\d))")
_DIGITS = rf"\d++(?:{_THOUSANDS.pattern}\d++)*+"
_CONSTANT = (
    rf"(?:{_DIGITS}(?:\.\d++)?+|\\pi\b|π|\\[dt]?frac(?:{_GROUP}{_GROUP}|\d\d)|\\sqrt(?:{_GROUP}|\d)|\\boxed{_GROUP})"
)
_OPERATOR = r"(?:[-\u2212+/^\xd7·÷]|\*(?!\*)|\\(?:times|cdot|div)(?![a-z]))"
# Only a number beside the box counts as part of the answer. In y = 3x + \boxed{42}, the answer is just 42.
_OPERAND_BEFORE = rf"(?<![\w.\\^]){_CONSTANT}++"
# A minus sign must touch the box or start a formula, since "- \boxed{42}" may be an item of a Markdown list.
_SIGN = (
    r"(?:(?:(?<=[$=(\[])|(?<=[=\[(] ))[-\u2212](?: |\\[,;! ])++|(?<![\w:-])[-\u2212](?:\\?\$|\\\()?"
    r"|(?:(?<==)|(?<== ))\u2013 ?"  # An en dash is punctuation anywhere else.
    r"|(?:±|\\pm|\\mp|(?<![\w-])negative) ?)"
)
_FUNCTION = rf"(?:(?:√|\\(?:sqrt|ln|log(?:_\d)?|sin|cos|tan)) ?|\\[dt]?frac(?:{_GROUP})?(?=\{{))"
_ARITHMETIC_BEFORE = re.compile(
    rf"(?:(?:{_OPERAND_BEFORE} ?{_OPERATOR} ?|{_SIGN}|{_FUNCTION})[({{]?+)++(?:{_DIGITS})?\Z"
    rf"|(?<![\w.^])(?:0\.|{_DIGITS})\Z"
)
# Matches just after text that may end an operator or a function. Only there is the slow _ARITHMETIC_BEFORE run.
_MAY_FOLLOW_ARITHMETIC = re.compile(
    r"(?<=[-\u2212+/^*\xd7·÷±√{\d])|(?<=[-\u2212+/^*\xd7·÷±√] )|(?<=[^\\]\()|(?<=0\.)|(?<=-\$)|(?<=-\\[$(])|"
    r"(?<=\u2013)|(?<=\u2013 )|(?<=\\[,;! ])|(?<=\\[,;!] )|"
    + "|".join(
        f"(?<={name}{space})"
        for name in re.split(" ", "imes cdot div pm mp sqrt ln log sin cos tan negative")
        for space in ("", " ")
    )
)
_TERM_WITH_VARIABLE = rf" ?[-\u2212+] ?{_CONSTANT}++[A-Za-z](?![A-Za-z])"
# A dash before a phrase is punctuation, as in "\boxed{42} - 6 times 7". In \boxed{3} + 4i, the box marks one term.
_ARITHMETIC_AFTER = re.compile(
    rf"(?:(?! [-\u2212] \w++ [A-Za-z]|{_TERM_WITH_VARIABLE}) ?{_OPERATOR} ?(?:{_CONSTANT}|\{{-?\d++\}})"
    rf"|\.?{_DIGITS}(?:\.\d++)?|\\pi\b|π| ?\\sqrt{_GROUP}|!(?=\$|\\[)\]]))++"
)
_DENOMINATOR = re.compile(_GROUP)
_MINUS = re.compile(r"(?:[-\u2212\u2013]|negative)(?: |\\?\$|\\[(,;! ])*+")
# A dash that is all that separates a label from its box is punctuation, as in "Step 2 - \boxed{42}" and "Final answer
# -\boxed{42}". After a colon or a verb, or within a sentence ("we get the answer -\boxed{42}"), it is a minus sign.
_LABEL = re.compile(
    r"(?:(?<=[A-Za-z] )(?<!\bis )(?<!\bget )\d++ - "
    r"|(?:^(?:- )?|(?<=[.,:!?>)] )|(?<=>))[#*_ ]*+(?i:(?:(?:so|thus|hence|therefore|the|my|our|final|correct) )*+"
    r"(?:answer|ans\.?|result|solution))[*_ ]*+-(?:\\?\$|\\\()?)\Z",
    re.MULTILINE,
)
_EQUALS = re.compile(r" ?&?=")
_ENDS_IN_EQUALS = re.compile(r"\d ?= ?\Z")
_OPTION = re.compile(r"(?:\\(?:text\w*|mathrm|mathbf)\{)?\(?[A-J]\)?(?:[ }~]|\\[ ,])*+")

# The regexes below find a second answer after a box that has words or symbols around it, as in "or 43 apples".
# A fast check for "or", "maybe" and their synonyms, before the slow regexes are run.
_MAY_HEDGE = re.compile("or|Or|OR|或|aybe|erhaps|ossibly|lternatively|could|might|may")
_ENDS_UNIT = r"(?i:or|maybe|perhaps|possibly|if|unless|when|depending)\b"
_WORDS = rf"(?:(?:[\s$*{{}}]|\\[(), ]|\\text|\\mathrm)*+(?!{_ENDS_UNIT})[A-Za-z]++){{0,3}}+"
_MAYBE = r"(?i:maybe|perhaps|possibly|alternatively,?|(?:but )?it (?:could|might|may) (?:also )?be)"
_FORMULA = rf"-?(?:{_CONSTANT}(?:\^(?:\d|\{{-?\d++\}})| ?{_OPERATOR} ?(?={_CONSTANT})| (?=\d++/\d))?)++"
_WORDY_RIVAL_AFTER = re.compile(
    rf"(?P<unit>{_WORDS}){MARKUP}[,.]? ?\(?(?:{OR}|(?P<maybe>{_MAYBE})){MARKUP}(?:\\\$|[a-z] ?= ?)?"
    rf"(?P<rival>\d{{1,3}}(?:,\d{{3}})++|{_FORMULA}|\([A-J]\)|[B-H]\b)(?P<percent> ?\\?%)?+(?P<rival_unit>{_WORDS})"
    rf"{MARKUP}(?:(?P<end>[.,;?!)。](?!\d)|\Z)|(?<![\d}}])(?=[A-Za-z(])|(?=or\b|[\u4e00-\u9fff]))"
)
_WORDY_RIVAL_BEFORE = re.compile(rf"(?:\b(?:is|be|either)|:){MARKUP}({NUMBER})(?={_WORDS}{MARKUP},? ?{OR}{MARKUP}\Z)")
# After these words a second number is no rival answer: they call it a rejected root, or the same number in another
# form.
_EXPLAINED = re.compile(
    r"[^.]{0,30}\b(?:rejected|extraneous|discarded|invalid|impossible|positive|negative|binary|base)\b"
)
_LINE_BREAKS = re.compile(r"[\r\n]++")
_DOUBT = re.compile(_MAYBE)
# Two numbers in one of these ratios may be one quantity in two units, such as 120 minutes and 2 hours.
_CONVERSIONS = (12, 24, 60, 100, 1000, 3600)
_LEAST_MULTIPLE = 3  # A number this many times another, or more, may count a smaller unit, as days do for weeks.
_LATEX_COMMAND = re.compile(r"\\[A-Za-z]+")
_RATIONAL = re.compile(r"(-?)(?:(\d{1,30}) )?(\d{1,30}(?:\.\d{1,30})?)(?:/([1-9]\d{0,30}))?")


def last_boxed(text: str) -> tuple[str, int] | None:
    r"""Returns the answer in the text's last \boxed{}, and the index at which that box ends.

    Boxes that are listed together, as in "\boxed{1} or \boxed{2}", are joined into one answer. The answer is
    "" if the box is denied or never closes. Returns None if the text has no box.
    """
    items: list[str] = []
    first = end = 0
    position = text.find("\\")
    while box := _BOX.search(text, position):
        content, position = _box_content(box)
        if content is None:
            items = []
            end = position
        elif content:
            start = box.start()
            if _MAY_FOLLOW_ARITHMETIC.match(text, start) or _ARITHMETIC_AFTER.match(text, position, position + NEARBY):
                content, start, position = _with_arithmetic(text, start, position, content, end)
            if not (items and start - end < NEARBY and _joins_boxes(text, end, start, items[-1])):
                items = []
                first = start
            items.append(content)
            end = position
    if not end:
        return None
    if not items or _DENIED_AFTER.match(text, end):
        return "", end
    before = text[max(first - NEARBY, 0) : first]
    if before.rstrip(" \n$*\\([").lower().endswith(_HEDGE_ENDINGS):
        if _DENIED_BEFORE.search(before):
            return "", end
        number = _WORDY_RIVAL_BEFORE.search(text, first - len(before), first)
        if rivals := _RIVAL_BEFORE.search(before):
            items[:0] = _rivals(rivals[1], items[0])
        elif number and _has_wordy_rival(text, number.end(), number[1]):
            items.insert(0, number[1])
    if _MAY_HEDGE.search(text, end, end + NEARBY):
        items += _rivals_after(text, end, items[-1])
    return items[0] if len(items) == 1 else ", ".join(dict.fromkeys(items)), end


def _up_to_line_ends(text: str, start: int) -> Iterator[str]:
    """Yields the text from `start` to each nearby line's end, and then as far as a hedge can reach.

    A hedge is searched for in each, so that appending a line never makes a hedge one answer.
    """
    for line_break in _LINE_BREAKS.finditer(text, start, start + 2 * NEARBY):
        yield text[start : line_break.start()]
    yield text[start : start + 4 * NEARBY]


def _has_wordy_rival(text: str, end: int, boxed: str) -> bool:
    return any(_wordy_rival(rest, boxed) for rest in _up_to_line_ends(text, end))


def _rivals_after(text: str, end: int, boxed: str) -> list[str]:
    """Returns the alternatives that follow the box which ends at index `end`."""
    for rest in _up_to_line_ends(text, end):
        rival = _RIVAL_AFTER.match(rest)
        if rivals := _rivals(rival[1], boxed) if rival else _wordy_rival(rest, boxed):
            return rivals
    return []


def _rivals(guesses: str, boxed: str) -> list[str]:
    r"""Returns the unboxed alternatives to a boxed answer, such as the 43 in "\boxed{42} or 43".

    A multiple-choice letter beside a boxed number is not an alternative, since "36, or (B)" is one answer.
    """
    has_value = any(map(str.isdigit, boxed))
    return [guess for guess in re.findall(GUESS, guesses) if not (has_value and guess.isupper())]


def _joins_boxes(text: str, end: int, start: int, earlier: str) -> bool:
    """Whether two boxed answers form one list: they are adjacent on a line, or have a word like "or" between them.

    The first box holds `earlier` and ends at index `end`. The second box starts at index `start`.
    """
    between = text[end:start]
    if not (words := _SPACING.sub("", between)):
        return "\n" not in between
    return bool(_CONNECTOR.fullmatch(words) or (not re.search(r"\d", words) and _has_wordy_rival(text, end, earlier)))


def _box_content(box: re.Match[str]) -> tuple[str | None, int]:
    r"""Returns the text inside a \boxed{}, or None if its brace never closes, and the index at which to search on."""
    if box.lastindex:
        return box[box.lastindex].strip(), box.end()
    text = box.string
    depth = 1
    for brace in _BRACE.finditer(text, box.end()):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if not depth:
            return text[box.end() : brace.start()].strip(), brace.end()
    # This box never closes. The text's last box may still be complete, so continue the search there.
    return None, max((later.start() for later in _BOX.finditer(text, box.end())), default=box.end())


def _with_arithmetic(text: str, start: int, end: int, content: str, earliest: int) -> tuple[str, int, int]:
    r"""Extends a boxed answer by the arithmetic written around the box, so that -\boxed{42} is -42.

    The box spans `text[start:end]`, and the text before `earliest` is ignored. Returns the answer and its new span.
    """
    first = max(start - NEARBY, earliest)
    before = _ARITHMETIC_BEFORE.search(text, first, start)
    left = before[0] if before else ""
    if left and (_is_label(text, first, start, left) or _repeats(left, content, text[first:start])):
        left = ""
    if left.startswith("negative") and content.startswith("-"):
        left = ""  # The word only describes the boxed number.
    stop = _after_brackets(text, end, left) if left else end
    after = _ARITHMETIC_AFTER.match(text, stop, stop + NEARBY)
    if after and not (after[0][0].isdigit() and _repeats(after[0], content)):
        stop = after.end()
    if (not left and stop == end) or _OPTION.fullmatch(content):
        return content, start, end

    begin = start - len(left)
    if _MINUS.fullmatch(left):
        left = "-"
    elif _EQUALS.match(text, stop) or (left and _ENDS_IN_EQUALS.search(text, first, begin)):
        return content, start, end  # The box fills a blank in an equation, as in 40 + \boxed{2} = 42.
    is_atom = content.replace(".", "").isalnum() and not left[-1:].isdigit()
    # Math-Verify would read 1,000 + 42 as a list.
    left, right = (_THOUSANDS.sub("", each) for each in (left, text[end:stop]))
    return f"{left}{content if is_atom else f'({content})'}{right}", begin, stop


def _is_label(text: str, first: int, start: int, left: str) -> bool:
    """Whether `left`, the seeming arithmetic before the box at index `start`, is only the end of a label."""
    label = _LABEL.search(text, first, start)
    return bool(label and label[0].endswith(left))


def _repeats(beside: str, boxed: str, preceding: str = "") -> bool:
    r"""Whether `beside`, the seeming arithmetic that touches a box, only repeats its answer: 1,000\boxed{1000}.

    If `beside` stands before the box, it may be just the end of a formula that `preceding` holds whole.
    """
    beside, formula, preceding = (each.replace(" ", "") for each in (beside, boxed, preceding))
    if formula.endswith(beside) and preceding.endswith(formula):
        return True
    if len(boxed) > NEARBY or (number := rational(beside)) is None:
        return False
    value, _, scale, _ = split_unit(boxed, is_math_mode=False)
    return number / scale == rational(value.rpartition("=")[2])


def _after_brackets(text: str, position: int, opened: str) -> int:
    r"""Returns the index past the brackets that `opened`, such as "\sqrt{", left open, and past any denominator."""
    depth = sum(map(opened.count, "({")) - sum(map(opened.count, ")}"))
    limit = min(position + NEARBY, len(text))
    while depth > 0 and position < limit:
        depth += (text[position] in "({") - (text[position] in ")}")
        position += 1
    denominator = _DENOMINATOR.match(text, position, position + NEARBY) if "frac" in opened else None
    return denominator.end() if denominator else position


def _wordy_rival(text: str, boxed: str) -> list[str]:
    r"""Returns the second answer of a hedge such as "\boxed{42} or 43 apples", if the text starts with one.

    The same quantity in another form is no hedge: "\boxed{120} minutes, or 2 hours", or "\boxed{0.5}, or 50%".
    """
    if not (found := _WORDY_RIVAL_AFTER.match(text, 0, 2 * NEARBY)) or len(boxed) > NEARBY:
        return []
    if found["maybe"] and (found["end"] is None or " " in found["rival_unit"].strip()):
        return []  # A longer sentence, such as "Perhaps 2 checks would help", offers no answer.
    if _EXPLAINED.match(text, found.end("rival")):
        return []
    rival = re.sub(r"\A\\boxed\{(.*)\}\Z", r"\1", found["rival"])
    if rival.isupper() or _OPTION.fullmatch(boxed):
        return [rival] if rival.isupper() and _OPTION.fullmatch(boxed) else []

    value, unit, scale, _ = split_unit(boxed, is_math_mode=False)
    value = value.rpartition("=")[2]
    unit = ("%",) if "%" in value else unit or _quantity_named(found["unit"]).unit
    other = _quantity_named(found["rival_unit"])
    other_unit = ("%",) if found["percent"] else other.unit
    is_conversion = bool(unit and other_unit and unit != other_unit) or other.scale != scale
    if is_conversion or re.search(r"[A-Za-z,<>]", _LATEX_COMMAND.sub("", value).replace(",0", "")):
        return []
    first, second = rational(value), rational(rival)
    if first is None or second is None:
        # A decimal may approximate a root or the like, and a multiple of π may be an angle in radians.
        return [] if "." in value + rival or _has_pi(value) != _has_pi(rival) else [rival]
    if _may_be_same_number(first, second, rival) or _may_be_same_number(second, first, value):
        return []
    is_labelled_alike = _words(found["unit"]) == _words(found["rival_unit"]) and "\\$" not in found[0]
    is_doubtful = _DOUBT.search(text, 0, found.start("rival"))
    is_share = not {"each", "per", "apiece"}.isdisjoint(_words(found["rival_unit"]))
    return [rival] if is_labelled_alike or is_doubtful or not _may_differ_by_unit(first, second, is_share) else []


def _words(text: str) -> list[str]:
    return re.findall("[A-Za-z]+", _LATEX_COMMAND.sub(" ", text))


def _has_pi(formula: str) -> bool:
    return "\\pi" in formula or "π" in formula


def _quantity_named(words: str) -> Quantity:
    r"""Parses the words after a number, such as "\text{ million km}", into a unit and a scale."""
    return split_unit(" ".join(["1", *_words(words)]), is_math_mode=False)


def _may_be_same_number(exact: Fraction, other: Fraction, written: str) -> bool:
    """Whether `other`, which the reply spells as `written`, may be `exact` rounded or in a common unit's terms."""
    if "." not in written and other.denominator == 1 and any(abs(exact * scale - other) <= 0.5 for scale in (1, 100)):
        return True
    error = Fraction(1, 10 ** len(written.partition(".")[2])) if "." in written else 0
    values = [exact, *(exact * ratio for ratio in _CONVERSIONS), *(exact / ratio for ratio in _CONVERSIONS)]
    return any(value == other or (value.denominator > 1 and abs(value - other) < error) for value in values)


def _may_differ_by_unit(first: Fraction, second: Fraction, is_share: bool) -> bool:
    """Whether differently labelled numbers may be one quantity: "14, or 2 weeks", or "-5, or 5 below zero".

    A share, as in "100, or 50 each", may be as much as half.
    """
    small, large = sorted((abs(first), abs(second)))
    return small == large or (small > 0 and large % small == 0 and (is_share or large >= _LEAST_MULTIPLE * small))


def rational(formula: str) -> Fraction | None:
    """Evaluates an integer, a decimal, a fraction or a mixed number. Returns None for any other formula."""
    plain = re.sub(r"(?<=frac)(\d)(\d)", r"{\1}{\2}", re.sub(r"\\?[$%]|\\!|\{,\}|,", "", formula))
    plain = re.sub(r" ?\\[dt]?frac\{(\d+)\}\{(\d+)\}", r" \1/\2", plain)
    if not (number := _RATIONAL.fullmatch(plain.strip().replace("\u2212", "-").replace("- ", "-"))):
        return None
    sign, whole, numerator, denominator = number.groups()
    value = int(whole or 0) + Fraction(numerator) / int(denominator or 1)
    return -value if sign else value

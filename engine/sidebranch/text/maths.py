"""Normalises the text of a final answer, such as "3 1/2 km", so that it can be compared with the correct one.

The output is either plain words, or LaTeX that the Math-Verify library parses correctly.
"""

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from enum import IntEnum, auto
from fractions import Fraction
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from sidebranch.text.answers import Answer, Marker
from sidebranch.text.boxes import rational
from sidebranch.text.units import CURRENCIES, NOT_A_NAME, TEXT, Unit, are_compatible, is_word, split_unit


class Form(IntEnum):
    LATEX = auto()
    WORDS = auto()  # Compared as text. Parsed as a product of variables, "east" would equal "seat".
    PROSE = auto()  # A sentence, which Math-Verify searches for its last formula.


class Interpretation(NamedTuple):
    """One way to read a final answer. Most have one, but "(B) 36" is both the option B and the number 36."""

    form: Form
    text: str
    unit: Unit = ()
    option: str = ""  # The multiple-choice letter that came with this value, such as the B of "(B) 36".

    def may_equal(self, other: "Interpretation") -> bool:
        return are_compatible(self.unit, other.unit) and len({self.option, other.option} - {""}) < 2


_Rewrites = list[tuple[str, str | Callable[[re.Match[str]], str]]]

# A text of more characters is not treated as an answer, which bounds the time that the regexes below take.
_LONGEST = 4000
_LONGEST_SENTENCE = 200
_COMMANDS = {"·": "cdot", "⋅": "cdot", "∞": "infty", "±": "pm", "≠": "neq", "≈": "approx", "∈": "in", "∅": "emptyset"}
_COMMANDS |= {"\N{UNION}": "cup", "∩": "cap", "≤": "leq", "≥": "geq", "⩽": "leq", "⩾": "geq", "∠": "angle"}
_SYMBOLS = str.maketrans(
    {symbol: f"\\{name} " for symbol, name in _COMMANDS.items()}
    | dict.fromkeys("\u2212\u2010\u2011\u2012\u2013", "-")
    | dict.fromkeys("\u200b\u2060\ufeff\ufe0f✅✓✔。", "")
    | {"°": "^\\circ ", "\u2044": "/", "\u2215": "/", "\N{DOUBLE-STRUCK CAPITAL R}": "\\mathbb{R}"}
)
_SCRIPTS = {"^": re.compile("[⁰¹²³⁴-⁹⁺⁻ⁿ]+"), "_": re.compile("[₀-₉]+")}
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_ROOTS = {"√": "\\sqrt", "∛": "\\sqrt[3]", "∜": "\\sqrt[4]", "sqrt": "\\sqrt"}
_ROOT = re.compile(r"([√∛∜]|(?<![\\a-zA-Z])sqrt) ?(?:\(((?:[^()]|\([^()]*+\))*+)\)|(\d++(?:\.\d++)?|[^\W\d])|(?=\{))")
_NESTED = r"((?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+)"
_FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot|csc)h?|log|ln|exp"
# Matches the symbols that problems define as operators of their own, most of which Math-Verify cannot parse.
_CUSTOM_OPERATOR = (
    r"(?:\\(?:(?:big|black)?(?:star|o(?:plus|minus|times|dot|slash)|circ|triangle[a-z]*+|square|lozenge)|ast|bullet|"
    r"[dD]iamond|Box|box(?:plus|times|dot)|circled[a-z]++|[a-z]+suit|dagger|nabla|Delta|sharp|bowtie|\$)(?![a-zA-Z])|"
    r"\\?[#&@]|[~※Δ∆∇\u2217\u2218\u2295-\u22a1\u22c4\u22c6\u25a0-\u27bf])"
)
_NO_DIGIT = r"(?:[-+*/^.\s(){}]|\\(?:left|right|[dt]?frac|sqrt|times|cdot|[,; ]))"
_OPERAND = rf"{_NO_DIGIT}*+\d(?:\d|{_NO_DIGIT})*+"
# (regex, replacement) pairs that are applied to an answer in order. _TIDYING runs before a unit such as "km" is split
# off, and _REPAIRS runs afterwards.
_TIDYING: _Rewrites = [
    # Drop working in a problem's own notation, so that 3 \star 4 = 25 is 25.
    (rf"\A(?:\$|\\[(\[])*+(?:{_OPERAND}(?:{_CUSTOM_OPERATOR}{_OPERAND})++=)++", ""),
    (r"(?<=[\w)])\*\*(?=[\w(])", "^"),
    (r"(?<=\d)(?:\{,\}|,\\! ?)(?=\d{3})", ""),
    (r"\*\*|`|\\!|\\(?:displaystyle|left|right|[bB]igg?[lr]?)\b\.?|(?<!\\)\\[()\[\]]|\\?\$", ""),
    (r"(?<!\\)\\[,;: ]|\\q?quad\b|(?<!~)~(?!~)", " "),
    (rf"\\(?:boxed|fbox|boldsymbol|bm|underline) ?\{{{_NESTED}\}}", r"\1"),
    (r"(?i)\A\\text(?:bf)?\{(?:the )?(?:final )?answer(?: is:?|:) ?(?:\}|(?=[^{}]*\}\Z)(.*)\})", r"\1"),
    (rf"\\(?:text(?:bf|it|rm)?|math(?:rm|bf)|mbox) ?\{{(?= ?(?:[-(]?\d|\\d?frac|\\sqrt|\\?%|\.)){_NESTED}\}}", r" \1"),
    (r"(?<=\d)(?:\^\{?)?(?:\\(?:text|mathrm)\{)?(?:st|nd|rd|th)\}{0,2}\Z", ""),
    (r"\\mathrm\{([ei])\}", r" \1"),
    (r"\s+", " "),
    (r"(?i)\A(?:[ =*]|\\approx|(?:so|thus|hence|therefore|about|approximately|exactly|equal to),? )+|[ .*]+\Z", ""),
    (r"(?<![\d.^_])\d{1,3}(?: \d{3})+(?![\d/])", lambda number: number[0].replace(" ", "")),
    (r" ?(?:\\?%|\\text\{ ?percent\}|\bper ?cent\b)", r"\\%"),
    (rf"(?<![\\a-zA-Z{{])(?:{_FUNCTIONS}|pi)(?![a-zA-Z])", r"\\\g<0>"),
    # Make π one character for now, so that "2π cm" is split into a value and a unit as "2 cm" is.
    (r"\\pi(?![a-zA-Z])", "π"),
    (r"(?i)(?<![\\a-z])(?:infinity|inf)\b", r"\\infty"),
]
# A lookbehind: the number that follows is not an exponent, a subscript or a function's argument.
_WHOLE_NUMBER = r"(?<![\w.^}])(?<![a-z^_] )"
_INEQUALITY = r"(?=.*(?:[<>]|\\[lg]e))(?:\1|\\(?:[lg]eq?(?:slant)?|d?frac|sqrt|pi)|[-+\d ./<>{}])++"
_REPAIRS: _Rewrites = [
    ("π", r"\\pi "),
    (r"\\varnothing", r"\\emptyset"),
    # Rewrite the set {x | x > 1} as its inequality, which Math-Verify can parse and compare with an interval.
    (rf"\A\\\{{ ?([a-z])(?: ?\\in ?\\mathbb ?\{{R\}})? ?(?:\||\\mid|:)({_INEQUALITY})\\\}}\Z", r"\2"),
    # Drop the thousands separators of a calculation, since Math-Verify would read 1,000 + 1 = 1,001 as a list.
    (r"\A(?=.*=)(?:[-+*/=.\d ]|,\d{3}(?!\d)|\\(?:times|cdot|div))++\Z", lambda equation: equation[0].replace(",", "")),
    # Write 1e-05 as 1E-05, since Math-Verify would read the e as Euler's number.
    (r"\A[+-]?[\d.]{1,40}e[+-]?\d{1,4}\Z", lambda number: number[0].upper()),
    (rf"{_WHOLE_NUMBER}(\d++) (?:and )?(\d++)/(\d++)", r"\1\\frac{\2}{\3}"),
    # Write "2 3" as the list "2, 3". Math-Verify would add the numbers, as it does for a mixed fraction.
    (rf"{_WHOLE_NUMBER}(\d++) (?=\d)", r"\1, "),
    (rf"({_WHOLE_NUMBER}\d++|\)) ?(?=\( ?(?:\d|\\d?frac)[^(),]*+\))", r"\1\\cdot "),
]
_TIDYING_PATTERNS = [(re.compile(pattern), new) for pattern, new in _TIDYING]
_REPAIR_PATTERNS = [(re.compile(pattern), new) for pattern, new in _REPAIRS]

_INTEGER = re.compile(r"-?\d+", re.ASCII)
_DECIMAL = re.compile(r"-?\d{1,3}(?:,\d{3})*(?:\.\d+)?|-?\d*\.?\d+", re.ASCII)
_CURRENCY = re.compile(r"[€£¥₹]|\\\$|\A[^$]*\$(?=[\d.])(?![^$]*\$)")
_TEXT = re.compile(TEXT)
_OPTION = re.compile(r" ?(?:\( ?([A-J]) ?\)[.:]?|([A-J])[).:](?= |\Z)) ?(?![ +*/^=,]|\\(?:cdot|times|cup|cap))(.*)")
_OTHER_OPTION = re.compile(r"(?<![\w\\])[A-J](?:[).:,]|\Z)")
_REJECTION = re.compile(r"(?i)\bis (?:wrong|incorrect|not (?:right|correct|the answer))\b|\A(?:or|maybe|perhaps)\b")
_LABEL = re.compile(r"(?:\\text\{)?[A-Za-z]{3,}(?: [A-Za-z]{2,}){0,3} ?\}? ?= ?(?=[^=]*\Z)")
_NOT_WORDS = re.compile(rf"\\(?:begin|end|operatorname|mathbb)\{{\w*\*?\}}(?:\{{[lcr|]+\}})?|_\{{{_NESTED}\}}")
_LETTERS = re.compile(r"\\[a-zA-Z]+|([-+*/^_={(<>] ?|\d)?([^\W\d_π]+)(?=( ?[-+*/^_=})<>(\\])?)")
_SHORT_WORDS = re.compile(r"(?i:is|it|so|be|of|to|if|in|at|as|an|by|we|my|no|on|do|up|ok|hi)")
_WORD = r"\b(?!and\b)(?:is|So|It|[^\W\d_]{3,40})\b"
_SENTENCE = re.compile(
    rf"(?i:answer)|\b(?:is|are)\b|{_WORD},? {_WORD},? {_WORD}|\A[A-Z][a-z]+ [a-z]+ .*\d.*\.\Z|[\u3040-\u9fff]|\n"
)
_THREE_WORDS = re.compile(r"(?:[A-Za-z]{2,20},? ){3}")
_BETWEEN_ITEMS = re.compile(r",(?!\d{3}(?!\d))|;|\b(?:or|and)\b")
_COMMAND = re.compile(rf"{TEXT}|\\[a-zA-Z]+")


def read_answer(answer: Answer, accepts_prose: bool = False) -> tuple[Interpretation, ...]:
    """Returns the ways to read a response's final answer, likeliest first: "(B) 36" gives the option B, then 36.

    Equal final answers give equal results, whatever working led to them. With `accepts_prose`, an answer in words may
    also be searched for its last formula.
    """
    readings = _read(answer)
    if accepts_prose and answer.context.strip() and (not readings or readings[0].form is Form.WORDS):
        return (*readings, Interpretation(Form.PROSE, answer.context))
    return readings


def read_gold(gold: Answer) -> tuple[Interpretation, ...]:
    """Returns the ways to read the correct answer.

    A correct answer in words is searched for a formula only if it is a sentence: "5 hours 30 minutes" would give 30.
    """
    readings = _read(gold)
    if readings and readings[0].form is not Form.WORDS:
        return readings
    return read_answer(gold, len(gold.text) > _LONGEST or bool(_SENTENCE.search(_COMMAND.sub("=", gold.text))))


def read_ballot(answer: Answer) -> Interpretation | None:
    """Returns the value that a response's answer counts as in a majority vote, or None if it gets no vote.

    An answer in words counts only if it is boxed, or is a short phrase in an <answer> tag or after words such as "the
    answer is". So "Sorry" gets no vote.
    """
    if not (readings := _read(answer)):
        return None
    if readings[0].form is Form.WORDS and answer.marker is not Marker.BOX:
        is_phrase = not NOT_A_NAME.search(answer.text) and len(answer.text.split()) <= 4 and "\n" not in answer.text
        return readings[0] if is_phrase and answer.marker is not Marker.NONE else None
    return readings[0]


def letters(reading: Interpretation) -> str:
    r"""Returns the key for comparing answers in words, such as "Yes". Case, spaces, quotes and \text{} are ignored."""
    return re.sub(r"(?<!\d) | (?!\d)|[\"'“”]", "", _flattened(reading.text).casefold())


def _read(answer: Answer) -> tuple[Interpretation, ...]:
    text = answer.text
    if not text or len(text) > _LONGEST:
        return ()
    if "\n" in text and answer.marker is not Marker.BOX and not _is_one_display(text):
        return (Interpretation(Form.WORDS, text),)
    if len(text) > _LONGEST_SENTENCE and answer.marker is Marker.NONE and _THREE_WORDS.match(text):
        # A long reply with no marked answer is prose, so skip the slow regex rewrites.
        return (Interpretation(Form.WORDS, text),)
    return _read_text(text)


def _is_one_display(text: str) -> bool:
    return "\\begin{" in text or (text.startswith(("$$", "\\[")) and text.count("$$") + 2 * text.count("\\[") == 2)


@lru_cache(maxsize=4096)
def _read_text(text: str) -> tuple[Interpretation, ...]:
    if _INTEGER.fullmatch(text):
        return (Interpretation(Form.LATEX, text),)
    currency = _CURRENCY.search(text)
    is_math_mode = text.rstrip(".*").endswith(("$", "\\)", "\\]"))
    text = _ROOT.sub(_root, text if text.isascii() else _from_unicode(text))
    for pattern, new in _TIDYING_PATTERNS:
        text = pattern.sub(new, text)
    option = _OPTION.fullmatch(_flattened(text))
    if option and not _is_hedge(option[3]) and not _OTHER_OPTION.search(option[3]):
        letter = option[1] or option[2]
        values = _read_quantity(option[3].strip(), is_math_mode, "")
        return (Interpretation(Form.LATEX, letter), *(each._replace(option=letter) for each in values))
    return _read_quantity(text, is_math_mode, CURRENCIES[currency[0][-1]] if currency else "")


def _is_hedge(option_text: str) -> bool:
    """Whether the text after a multiple-choice letter withdraws the choice, as in "(B) is wrong" or "(B) or so"."""
    return bool(_REJECTION.search(option_text) or (option_text[:1].islower() and NOT_A_NAME.match(option_text)))


def _from_unicode(text: str) -> str:
    """Converts Unicode maths to LaTeX. NFKC alone would turn y³ into y3, and 3½ into 31/2."""
    for sign, script in _SCRIPTS.items():
        text = script.sub(rf"{sign}{{\g<0>}}", text)
    text = _VULGAR_FRACTION.sub(r" \g<0>", text.translate(_SYMBOLS))
    return re.sub("[€£¥₹]", "", unicodedata.normalize("NFKC", text).translate(_SYMBOLS))


def _root(match: re.Match[str]) -> str:
    radicand = match[2] or match[3]
    return _ROOTS[match[1]] + (f"{{{_ROOT.sub(_root, radicand)}}}" if radicand else "")


def _read_quantity(text: str, is_math_mode: bool, currency: str) -> tuple[Interpretation, ...]:
    if not text:
        return ()
    if (label := _LABEL.match(text)) and not NOT_A_NAME.search(label[0]) and _has_words(label[0].rstrip("= ")):
        text = text[label.end() :]
    value, unit, scale, may_be_product = split_unit(text, is_math_mode)
    is_converted = "=" in value and unit[:1] == ("cent",)  # In "$0.75 = 75 cents", the last side is not in dollars.
    if currency and unit[:1] != (currency,) and not is_converted:
        unit = (currency,)
    if scale > 1 and _DECIMAL.fullmatch(value):
        value = f"{(Decimal(value.replace(',', '')) * scale).normalize():f}"
    elif scale > 1:
        value = f"{value} \\cdot {scale}"
    if unit in (("am",), ("pm",)):  # Compare clock times as text: parsed as ratios, 4:30 would equal 2:15.
        return tuple(
            Interpretation(Form.WORDS, time, unit) for time in dict.fromkeys([value.removesuffix(":00"), value])
        )
    if _closes_box_early(value) or _equates_two_answers(value, bool(currency)):
        return (Interpretation(Form.WORDS, text),)
    if _has_words(value) or (unit[:1] == ("base",) and value.isupper()):
        # Words and numerals such as hexadecimal 1AB are compared as text. As a product of variables, 1AB equals 1BA.
        return (Interpretation(Form.WORDS, value, unit),)
    reading = Interpretation(Form.LATEX, _repaired(value), unit)
    return (reading, Interpretation(Form.LATEX, _repaired(text))) if may_be_product else (reading,)


def _closes_box_early(formula: str) -> bool:
    r"""Whether the formula has an unmatched }, which would end the \boxed{} in which it is passed to Math-Verify.

    Math-Verify would then read "5} + 1" as 5.
    """
    depth = 0
    for brace in re.findall(r"\\.|[{}]", formula.rstrip("} ")):
        depth += (brace == "{") - (brace == "}")
        if depth < 0:
            return True
    return False


def _equates_two_answers(formula: str, is_money: bool) -> bool:
    """Whether an equation has different plain numbers as sides, as 41 = 42 has, and so offers a reader two answers.

    Any other side is working, which is not checked: only the last side can earn the mark, and the problem may have
    given the notation its own meaning, as in 3 * 4 = 25.
    """
    for item in _BETWEEN_ITEMS.split(_flattened(formula)) if "=" in formula else ():
        numbers = [each for side in item.split("=") if (each := _range_of(side))]
        scales = (1, 100, Fraction(1, 100)) if is_money or "%" in item else (1,)  # 0.75 is both 75% and 75 cents.
        for (first, first_error), (second, second_error) in pairwise(numbers):
            if all(abs(first * scale - second) > max(first_error * scale, second_error) for scale in scales):
                return True
    return False


def _range_of(side: str) -> tuple[Fraction, Fraction] | None:
    """Returns a plain number's value, and how far rounding may have moved it. Returns None for any other formula."""
    if (number := rational(side.strip(" +()"))) is None:
        return None
    if decimals := re.search(r"\.(\d+)", side):
        return number, Fraction(99, 100) / 10 ** len(decimals[1])  # A decimal may be cut short, as in 2/3 = 0.66.
    return number, Fraction(1, 2) if number.denominator == 1 else Fraction(0)


def _repaired(formula: str) -> str:
    for pattern, new in _REPAIR_PATTERNS:
        formula = pattern.sub(new, formula)
    return formula.strip()


def _flattened(text: str) -> str:
    return " ".join(_TEXT.sub(r" \1 ", text).split()) if "\\" in text else text


def _has_words(formula: str) -> bool:
    """Whether the text contains words. Up to three letters beside an operator or digit are variables, as in 2axy."""
    for before, name, after in _LETTERS.findall(_flattened(_NOT_WORDS.sub("_", formula))):
        if name in ("", "and", "or"):
            continue
        if name > "\u3040" or name.lower() == "not" or (len(name) > 3 and is_word(name) and not name.isupper()):
            return True
        if not before and not after and (is_word(name) or _SHORT_WORDS.fullmatch(name)):
            return True
    return False

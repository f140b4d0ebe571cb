"""Splits a unit of measure from the end of an answer, as in "5 km", and tells whether two units conflict."""

import re
from typing import NamedTuple

Unit = tuple[str, ...]  # A normalised unit, such as ("km", "/", "h"). An empty tuple means that there is no unit.

_NAMES = {
    "mm": "millimeter millimetre",
    "cm": "centimeter centimetre",
    "dm": "decimeter decimetre",
    "m": "meter metre",
    "km": "kilometer kilometre",
    "nm": "nanometer nanometre",
    "in": "inch inche",
    "ft": "foot feet",
    "yd": "yard",
    "mi": "mile",
    "mg": "milligram",
    "g": "gram gm",
    "kg": "kilogram kilo",
    "lb": "pound",
    "oz": "ounce",
    "ton": "tonne",
    "ml": "milliliter millilitre",
    "l": "liter litre",
    "gal": "gallon",
    "ms": "millisecond",
    "s": "second sec",
    "min": "minute",
    "h": "hour hr",
    "yr": "year",
    "degree": "deg",
    "rad": "radian",
    "c": "celsius",
    "f": "fahrenheit",
    "k": "kelvin",
    "n": "newton",
    "j": "joule",
    "w": "watt",
    "v": "volt",
    "hz": "hertz",
    "dollar": "usd",
    **dict.fromkeys(["day", "week", "month", "cent", "euro", "yen", "rupee", "am", "pm", "kj", "kw", "ev", "mol"], ""),
}
_KNOWN: dict[str, Unit] = {each: (name,) for name, others in _NAMES.items() for each in (name, *others.split())}
_KNOWN |= {"mph": ("mi", "/", "h"), "kph": ("km", "/", "h"), "kmph": ("km", "/", "h"), "cc": ("cm^3",)}
_POWERS = {"square": "^2", "sq": "^2", "squared": "^2", "cubic": "^3", "cu": "^3", "cubed": "^3"}
CURRENCIES = {"$": "dollar", "€": "euro", "£": "lb", "¥": "yen", "₹": "rupee"}
# Units that also match any longer unit that starts with them: "$5" matches "5 dollars a day".
_OPEN_ENDED = {("degree",), *((name,) for name in CURRENCIES.values())}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALES |= {"lakh": 10**5, "crore": 10**7, "万": 10**4, "亿": 10**8}
_PADDING = frozenset(("unit", "total", "each", "left", "remaining", "altogether", "long", "old", "the", "a", "an"))
# Words that show that the text after a number is no unit or label, since they hedge, start a clause or change the
# number's value, as in "42 or so" and "42 at least".
NOT_A_NAME = re.compile(
    r"n['\u2019]t\b|\b(?:not|never|nor|or|and|but|if|unless|is|are|was|be|because|since|so|then|than|maybe|perhaps|"
    r"probably|possibly|might|could|cannot|wrong|incorrect|false|least|most|except|sorry|guess|think|step|nope)\b|"
    r"不是|不对|或|错误",
    re.IGNORECASE,
)
_ARITHMETIC = re.compile(
    r"\b(?:plus|minus|negative|over|divided|factorial|root|power|mod|doubled|halved|half|halves|pi|zero|one|two|"
    r"three|four|five|six|seven|eight|nine|ten|eleven|twelve|"
    r"(?:twen|thir|for|four|fif|six|seven|eigh|nine)(?:ty|teen|teenths?|tieths?)|"
    r"(?:third|fourth|fifth|sixth|seventh|eighth|ninth|tenth|eleventh|twelfth|hundredth|thousandth)s?)\b"
)

TEXT = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox) ?\{([^{}]*+(?:\{[^{}]*+\}[^{}]*+)*+)\}"
_LONGEST = 80
_NAME = r"(?:[^\W\d_]++(?:-[a-z]{3,}+)?+\.?)"
_POWER = r"(?:\^(?:\{-?\d\}|-?\d))"
_DEGREE = r"\^ ?(?:\\circ|\{ ?\\circ ?\})"
_PART = rf"(?:{_DEGREE}|{TEXT}{_POWER}?|{_NAME}{_POWER}?)"
_SUFFIX = re.compile(rf"(?<=[\d}})\]π!]) ?(?:{_PART}(?:(?: ?(?:/|\\cdot) ?| ?){_PART})*+|\((?:{_NAME} ?)++\))\Z")
_TOKEN = re.compile(rf"([^\W\d_]+|/)({_POWER})?")
_BASE = re.compile(r"(?:(?<=\d)|(?<=\d[A-F])) ?(?:_ ?\{? ?\(?(\d+)\)? ?\}?|\(?(?:in )?base (\d+)\)?)\Z")
_NUMERAL = re.compile(r"(?:[a-z] ?= ?)?-?[\dA-F.]+")
_PLAIN_NUMBER = re.compile(r"(?:\w ?= ?)?-?[\d.,:]+(?:e[+-]?\d+| ?\\(?:times|cdot) ?10\^\{?-?\d+\}?| \d+/\d+)?")
# These two-letter names are always read as units. Others may be products of variables, as mg is in \frac{1}{2} mg.
_NEVER_PRODUCTS = ("mm", "cm", "km", "kg", "ft", "lb", "sq", "cu")
_LETTERS_THAT_ARE_UNITS = frozenset("mgshLNJWVK")


class Quantity(NamedTuple):
    value: str
    unit: Unit = ()
    scale: int = 1  # A multiplier written as a word: "5 million" has the value 5 and the scale 1,000,000.
    may_be_product: bool = False  # Whether the unit's letters could instead be variables, as the m in "3 m" could.


def are_compatible(first: Unit, second: Unit) -> bool:
    """Whether two answers' units agree. An answer with no unit agrees with any unit."""
    short, long = sorted((first, second), key=len)
    return not short or short == long or (short in _OPEN_ENDED and long[:1] == short)


def is_word(letters: str) -> bool:
    """Whether the letters form a word, as opposed to a product of variables such as xy, abc or mgh."""
    if len(letters) < 3 or not letters.isascii() or letters.isupper() or letters.istitle():
        return len(letters) >= 3
    return "".join(sorted(letters)) not in "abcdefghijklmnopqrstuvwxyz" and not set(letters.lower()).isdisjoint("aeiou")


def split_unit(formula: str, is_math_mode: bool) -> Quantity:
    """Splits a formula such as "5 km" into its value and unit. The formula's white space must be normalised.

    `is_math_mode` means that the formula was within $...$, where a bare letter is a variable and not a unit.
    """
    start = max(len(formula) - _LONGEST, 0)
    if (base := _BASE.search(formula, start)) and _NUMERAL.fullmatch(formula, 0, base.start()):
        return Quantity(formula[: base.start()], ("base", base[1] or base[2]))
    while suffix := _SUFFIX.search(formula, start):
        if quantity := _quantity(formula[: suffix.start()], suffix[0], is_math_mode):
            return quantity
        start = suffix.start() + 1
    return Quantity(formula)


def _quantity(value: str, suffix: str, is_math_mode: bool) -> Quantity | None:
    """Parses `suffix` as the unit of `value`. Returns None if `suffix` is really part of the formula or of prose."""
    plain = re.sub(TEXT, r" \1", re.sub(_DEGREE, " degree ", suffix)).replace("\\cdot", " ")
    plain = re.sub(r"(?i)\b([ap])\. ?m\b", r"\1m", plain)
    tokens = _TOKEN.findall(re.sub("[万亿]", r"\g<0> ", plain))
    if not tokens or _TOKEN.sub("", plain).strip(" .()-") or NOT_A_NAME.search(plain) or _ARITHMETIC.search(plain):
        return None
    first = tokens[0][0]
    is_bare = not suffix.lstrip().startswith(("\\", "^"))
    if first in ("e", "i", "squared", "cubed") or (is_bare and not _is_unit(value, suffix, tokens, is_math_mode)):
        return None
    if suffix.startswith("^") and len(tokens) > 1 and len(tokens[1][0]) == 1 and tokens[1][0] not in "CFK":
        return None
    # A bold or italic letter is a vector or a variable.
    if len(first) == 1 and suffix.lstrip().startswith(("\\mathbf", "\\mathit")):
        return None
    scale = 1
    while tokens and (factor := _SCALES.get(tokens[0][0].lower().removesuffix("s"))):
        scale = scale * factor
        tokens = tokens[1:]
    if not is_bare or len(first) > 1:  # In a list such as "3 cm, 4 cm", strip the unit from the earlier items too.
        value = re.sub(rf"(?<=[\d}}]) ?{re.escape(suffix.strip())}(?= ?(?:[,;)\]]|and\b|or\b))", "", value)
    if scale > 1 and not _PLAIN_NUMBER.fullmatch(value) and "frac" not in value:
        return None
    return Quantity(value, _spelling(tokens), scale, is_bare and len(first) <= 2)


def _is_unit(value: str, suffix: str, tokens: list[tuple[str, str]], is_math_mode: bool) -> bool:
    """Whether bare letters after a value, as in "5 km" or "5 xy", are a unit. In doubt, they count as variables."""
    first = tokens[0][0]
    if not first.isascii():
        # Greek letters are variables, but Chinese and Japanese characters (from U+3040 on) are words.
        return first > "\u3040"
    if len(first) == 1:
        rest_is_known = all(name == "/" or len(name) > 2 or _known(name) for name, _ in tokens)
        is_apart = suffix[0] == " " and not is_math_mode and bool(_PLAIN_NUMBER.fullmatch(value))
        is_letters = len(tokens) > 1 and len(tokens[1][0]) == 1 and tokens[1][0] != "/"
        return first in _LETTERS_THAT_ARE_UNITS and is_apart and rest_is_known and not is_letters
    if _known(first) or first in _POWERS:
        return len(first) > 2 or first in _NEVER_PRODUCTS or bool(_PLAIN_NUMBER.fullmatch(value))
    return is_word(first) and (suffix[0] == " " or len(first) > 4)


def _known(name: str) -> Unit:
    name = name.lower()
    return _KNOWN.get(name) or (_KNOWN.get(name.removesuffix("s"), ()) if len(name) > 2 else ())


def _spelling(tokens: list[tuple[str, str]]) -> Unit:
    """Normalises the words after a number: "kilometres per hour" gives ("km", "/", "h").

    If the words name no unit of measure, returns the stem of the noun that is counted: "red apples in all" gives
    ("appl",).
    """
    parts: list[str] = []
    nouns: list[str] = []
    power = ""
    for index, (name, exponent) in enumerate(tokens):
        name = name.lower()
        if name in ("of", "for", "to", "on", "at") or (name == "in" and (index or len(tokens) > 1) and not power):
            break
        if name in ("squared", "cubed") and parts:
            parts[-1] += _POWERS[name]
        elif name in _POWERS:
            power = _POWERS[name]
        elif name in ("/", "per") or (name in ("a", "an") and parts):
            parts.append("/")
        elif known := _known(name):
            exponent = re.sub("[{}]", "", exponent) or power
            if "-" in exponent:
                parts.append("/")
            parts += [*known[:-1], known[-1] + exponent.replace("-", "").removesuffix("^1")]
            power = ""
        elif name.removesuffix("s") not in _PADDING and name not in _PADDING:
            nouns.append(re.sub(r"(?:ies|es|s|e|y)\Z", "", name) or name)
    if parts[-1:] == ["/"]:
        parts.pop()
    return tuple(parts if parts and parts[0] != "/" else nouns[-1:])

"""The worker process that runs Math-Verify. The operating system kills it if an answer takes too long.

Each request is a JSON line, [gold, answer], where `gold` is the correct answer. The reply is [`gold` as parsed, whether
the two are equal, the numeric values of `gold` if `answer` is null], or null if memory ran out. The module imports
nothing from sidebranch, so that it starts quickly.
"""

import cmath
import ctypes
import json
import logging
import math
import os
import re
import resource
import signal
import sys
import zlib
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product
from typing import Any

import math_verify.parser
import sympy
from latex2sympy2_extended.antlr_parser import PSParser
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from math_verify import LatexExtractionConfig, parse, verify
from math_verify.grader import is_assignment_relation, is_equation, take_first_relation, take_last_relation
from sympy.parsing import sympy_parser

_PR_SET_PDEATHSIG = 1
# Turn off Math-Verify's stripping of units, which would drop the t of "6t" and the "million" of "5 million". The parent
# process has already split off any real unit.
_KEEPING_UNITS = replace(LatexExtractionConfig().normalization_config, units=False)
_BOXES = [LatexExtractionConfig(boxed_match_priority=0, normalization_config=_KEEPING_UNITS)]
_OPTIONS = re.compile(r"\\boxed\{(?:(?:\\text\w*\{)?\(?[A-Ja-j]\b[)}, ]*+)++")
_CLOCK = re.compile(r"\\boxed\{0?(\d{1,2}:[0-5]\d)\}")
# Matches notation that may be valid even if Math-Verify cannot parse it: relations, lists, sets and repeating decimals.
_NOTATION = re.compile(r"[<>=,;:|@]|\\(?:[lgn]eq?(?:slant)?|mid|in|pm|cup|cap|overline|dot)(?![a-z])")
_SYNONYMS = {"\\mid": "|", "\\dfrac": "\\frac", "\\tfrac": "\\frac", "\\lt": "<", "\\gt": ">"}
_SYNONYMS |= {f"\\{sign}e{ending}": f"\\{sign}e" for sign in "lgn" for ending in ("q", "qslant")}
_SMALL = 1e-3
_INFINITY = 12345.678  # An arbitrary finite value for infinity, so that unbounded intervals can be sorted.
_ARITHMETIC_OR_NAME = re.compile(r"[\d\s.+\-*/()eE]*|\w+")
_SIDE_EFFECTS = ("os.", "subprocess.", "socket.", "ctypes.", "shutil.", "resource.", "signal.")
_NEEDED_BY_IMPORTS = ("os.listdir", "os.scandir")


@lru_cache(maxsize=1024)
def read(text: str) -> list[Any]:
    r"""Returns Math-Verify's parse of a text: the SymPy expression, if any, and the normalised string.

    A text that starts with \boxed is parsed as one formula. Any other text is prose, which is searched for a formula.
    """
    boxed = {"extraction_config": _BOXES, "extraction_mode": "first_match"} if text.startswith("\\boxed{") else {}
    with suppress(ValueError):
        forms = parse(text, **boxed, parsing_timeout=None, raise_on_error=True)
        if _OPTIONS.fullmatch(text):  # Multiple-choice letters match in either case, although variables do not.
            forms = forms + parse(text.lower(), **boxed, parsing_timeout=None, raise_on_error=True)
        return list(forms)
    return []


def compare(gold: str, answer: str | None) -> tuple[str | None, bool, list[float]]:
    if all(isinstance(form, str) for form in read(gold)):
        return _compare_unparsed(gold, answer)
    spelling = next((form for form in read(gold) if isinstance(form, str)), gold)
    if answer is None:
        # Compare with 0 first, so that a formula that is too slow times out once here, and not once for each other
        # answer in the vote.
        _are_equal(read(gold)[0], sympy.S.Zero)
        return spelling, False, _values(read(gold)[0])
    if (first := _CLOCK.fullmatch(gold)) and (second := _CLOCK.fullmatch(answer)):
        return spelling, first[1] == second[1], []  # Compare clock times as text: as ratios, 4:30 would equal 2:15.
    return spelling, any(_states(*pair) for pair in product(read(gold), read(answer))), []


def _compare_unparsed(gold: str, answer: str | None) -> tuple[str | None, bool, list[float]]:
    """Compares an answer with a correct answer that Math-Verify cannot parse, LaTeX token by LaTeX token.

    If `answer` is None, a checksum of the tokens stands in for the numeric value by which voting sorts answers.
    """
    if not (gold.startswith("\\boxed{") and _NOTATION.search(gold)):
        return None, False, []
    spelling = gold.removeprefix("\\boxed{").removesuffix("}")
    tokens = _tokens(gold)
    if answer is None:
        return spelling, False, [zlib.crc32(ascii(tokens).encode())]
    return spelling, tokens == _tokens(answer), []


def _tokens(formula: str) -> list[str]:
    tokens = re.findall(r"\\[a-zA-Z]+|\S", re.sub(r"(?<=[_^])\{(\w)\}", r"\1", formula))
    return [_SYNONYMS.get(token, token) for token in tokens]


def _states(gold: Any, answer: Any) -> bool:
    """Whether the parsed answer equals the correct one, `gold`. A list such as "1/2 or 0.5" does if every item does."""
    if isinstance(answer, sympy.FiniteSet) and getattr(gold, "is_number", False):
        return all(_are_equal(gold, item) for item in answer.args)
    return _are_equal(gold, answer) or _is_percentage_of(gold, answer) or _is_percentage_of(answer, gold)


def _is_percentage_of(percentage: Any, number: Any) -> bool:
    """Whether `number` is `percentage` without its % sign, which Math-Verify accepts for 12% but not for 12.5%.

    A number under 1 is more likely a fraction, so 0.5 matches 50% and not 0.5%.
    """
    if not (isinstance(percentage, sympy.Mul) and isinstance(percentage.args[-1], sympy.UnevaluatedExpr)):
        return False
    return isinstance(number, sympy.Float) and bool(abs(number) > 1) and _are_equal(percentage.args[0], number)


def _are_equal(gold: Any, answer: Any) -> bool:
    try:
        answer = _with_same_constant(gold, answer)
        return _verify(gold, answer) and not _are_small_and_apart(gold, answer) and not _match_vacuously(gold, answer)
    except MemoryError:
        raise
    except Exception:  # SymPy raises many types of error for expressions that cannot be compared.
        return False


def _verify(gold: Any, answer: Any) -> bool:
    return bool(verify(gold, answer, timeout_seconds=None, raise_on_error=True))


def _match_vacuously(gold: Any, answer: Any) -> bool:
    """Whether two equations match only because SymPy finds no solution to either, as for x^2 + 1 = 0 and 1 + 1 = 2."""
    if not (is_equation(gold) and is_equation(answer)):
        return False
    (left, right), sides = ((take_first_relation(each).lhs, take_last_relation(each).rhs) for each in (gold, answer))
    if any(_verify(left, first) and _verify(right, second) for first, second in (sides, sides[::-1])):
        return False
    with suppress(TypeError, sympy.PolynomialError):  # A side may be a tuple or a matrix.
        ratio = sympy.cancel((left - right).doit() / (sides[0] - sides[1]).doit())
        if gold.free_symbols and ratio.is_number and ratio.is_finite and ratio != 0:
            return False
    # A correct answer that accepts 0 = 1 accepts any equation with no solution.
    return _verify(gold, sympy.Eq(0, 1, evaluate=False))


def _with_same_constant(gold: Any, answer: Any) -> Any:
    """Spells the answer's constant of integration, + c or + C, as the correct answer `gold` spells it."""
    ours, theirs = _integration_constant(gold), _integration_constant(answer)
    return answer if ours is None or theirs is None or ours == theirs else answer.xreplace({theirs: ours})


def _integration_constant(formula: Any) -> Any:
    """Returns the symbol c or C if it is added to a function of a variable and appears nowhere else, or else None."""
    symbols = getattr(formula, "free_symbols", ())
    found = [symbol for symbol in symbols if symbol.name in ("c", "C")]
    has_variable = any(symbol.name.lower() not in ("a", "b", "c", "d") for symbol in symbols)  # Unlike in a + b + c.
    if len(found) != 1 or not has_variable or not isinstance(formula, sympy.Basic) or formula.count(found[0]) != 1:
        return None
    return found[0] if any(found[0] in terms.args for terms in formula.atoms(sympy.Add)) else None


def _are_small_and_apart(gold: Any, answer: Any) -> bool:
    """Whether two numbers are tiny and differ. Math-Verify rounds to six places, so it calls 1e-7 and 2e-7 equal."""
    gold, answer = (each.rhs if isinstance(each, sympy.Eq) and each.lhs.is_Symbol else each for each in (gold, answer))
    if all(getattr(each, "is_number", False) for each in (gold, answer)):
        with suppress(TypeError, OverflowError):
            first, second = complex(gold.doit()), complex(answer.doit())
            return abs(first) < _SMALL and not cmath.isclose(first, second, rel_tol=_SMALL)
    return False


def _values(formula: Any) -> list[float]:
    """Returns the numeric values by which voting sorts a formula. 9% has two, since it matches both 0.09 and 9."""
    try:
        if formula.has(sympy.UnevaluatedExpr):
            values = [_value(formula.doit()), _value(100 * formula.doit())] if formula.is_number else []
        elif isinstance(formula, sympy.Rel):
            values = _relation_values(formula)
        else:
            values = [_value(formula)]
    except MemoryError:
        raise
    except Exception:  # SymPy raises many types of error if there is no value, as for a union of intervals.
        return []
    return values if all(map(math.isfinite, values)) else []


def _relation_values(relation: Any) -> list[float]:
    """Returns sort keys for a polynomial equation or inequality, scaled so y = 2x and 4x - 2y = 0 share one."""
    polynomial = sympy.Poly((relation.lhs - relation.rhs).doit(), *sorted(relation.free_symbols, key=str))
    values = [_value(polynomial.as_expr() / min(polynomial.coeffs(), key=lambda each: abs(complex(each))))]
    if is_assignment_relation(relation):  # Math-Verify also accepts the answer 2x for y = 2x.
        values.append(_value(relation.rhs))
    return values


def _value(formula: Any) -> float:
    """Evaluates a formula to one number, by substituting a fixed number for each variable.

    A tuple, set or matrix gives the sum of its items, since "1, 2" may equal both (1, 2) and {2, 1}.
    """
    if isinstance(formula, sympy.Eq) and formula.lhs.is_Symbol and formula.rhs.is_number:
        return _value(formula.rhs)
    if isinstance(formula, sympy.Interval):
        return _value(formula.start) + _value(formula.end)
    if isinstance(formula, sympy.FiniteSet | sympy.Tuple | sympy.MatrixBase):
        return sum(map(_value, formula))
    if formula.is_infinite:
        return _INFINITY
    point = {symbol: math.prod(map(_letter_value, symbol.name.lower())) for symbol in formula.free_symbols}
    number = complex(formula.evalf(30, subs=point))
    value = number.real + math.e * number.imag
    # The sine term makes the value nonlinear, so that the collections (1, 4) and (2, 3) have different sums. Halving it
    # keeps the function strictly increasing.
    return value + math.sin(value) / 2


def _letter_value(letter: str) -> float:
    """Returns the arbitrary number to substitute for a one-letter variable, when a formula is evaluated for sorting."""
    # Adding 0.5 avoids perfect squares. Without it, y (code point 121) would be exactly 1.
    return math.e if letter == "e" else 1 + math.sqrt(ord(letter) + 0.5) % 1


def confine(most_bytes: int) -> None:
    """Sandboxes this process: limits memory, blocks side effects, and lets only arithmetic reach SymPy's `eval`."""
    translate = sympy_parser.stringify_expr

    def translate_arithmetic(text: str, *arguments: Any) -> Any:
        if not _ARITHMETIC_OR_NAME.fullmatch(text):
            raise ValueError("not arithmetic")
        return translate(text, *arguments)

    def refuse_side_effects(event: str, arguments: tuple[Any, ...]) -> None:
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or (event.startswith(_SIDE_EFFECTS) and event not in _NEEDED_BY_IMPORTS):
            raise PermissionError(event)

    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        with suppress(ValueError):  # The memory limit may be lower already.
            resource.setrlimit(resource.RLIMIT_DATA, (most_bytes, most_bytes))
    sympy_parser.stringify_expr = translate_arithmetic
    sys.addaudithook(refuse_side_effects)


def main(seconds: float, most_bytes: int) -> None:
    replies = sys.stdout
    sys.stdout = sys.stderr
    logging.disable()
    # SIGPROF signals the time limit. Its default action kills the process, even inside C code.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    # The LaTeX parser generated for antlr4 4.9 lacks this method, and fails on percentages without it.
    if not hasattr(PSParser.AtomContext, "FUNC_GAMMA"):
        PSParser.AtomContext.FUNC_GAMMA = lambda context: None
    # Keep variables case-sensitive, or R - r would be 0. Math-Verify has no setting for this.
    math_verify.parser.latex2sympy = partial(latex2sympy, conversion_config=ConversionConfig(lowercase_symbols=False))
    # Self-test: Math-Verify swallows errors, so a broken installation would otherwise mark every answer wrong.
    if not compare("\\boxed{50\\%}", "\\boxed{1/2}")[1]:
        sys.exit("Math-Verify does not find 1/2 equal to 50%")
    confine(most_bytes)
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        # The timer counts CPU time, so a busy machine gives the same scores.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            reply = json.dumps(compare(*json.loads(line)))
        except (MemoryError, RecursionError):
            reply = "null"
        print(reply, file=replies, flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))

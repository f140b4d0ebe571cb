"""Which answers the math rule takes as equal, and how votes group them."""

import random

import pytest

import sidebranch
from sidebranch.rewards.maths.checker import Checker
from sidebranch.rewards.maths.voting import group_answers
from sidebranch.text.answers import find_answer

# Each has an answer and a gold.
EQUAL = [
    (r"5\sqrt{2}", r"\sqrt{50}"),
    *((each, "7/2") for each in ("3 1/2", "3½", r"3\frac{1}{2}", "3 1/2 cups", "3 and 1/2")),
    ("-3 1/2", "-3.5"),
    *((each, r"6\sqrt{5}") for each in ("6√5", "6√(5)", "√180", "6*sqrt(5)", "6 · √{5}")),
    ("∛27 + √(1 + √9)", "5"),
    ("y³", "y^3"),
    ("10⁻¹²", "10^{-12}"),
    ("a₁ + 2", "a_1 + 2"),
    ("\N{MINUS SIGN}8", "-8"),
    ("2π", r"2\pi"),
    ("2pi", r"2\pi"),
    ("(-∞, 3]", r"\left(-\infty, 3\right]"),
    ("x ≥ 2", r"x \geq 2"),
    ("\uff14\uff12", "42"),
    ("2**3", "8"),
    ("2(3)", "6"),
    (r"\log_2 8", "3"),
    (r"\frac 1 2", "0.5"),
    ("58.", "58"),
    *((each, "1234") for each in (r"\textbf{1,234}", r"1{,}234", r"\$1,\!234.00", r"\mathbf{1234}", "1 234")),
    ("5th", "5"),
    (r"12.5\text{\%}", "1/8"),
    ("50 percent", "0.5"),
    (r"12.5\%", "12.5"),
    ("4.2万", "42000"),
    ("Total cost = 5", "5"),
    (r"\text{Area} = 5", "5"),
    (r"\frac12 or 0.5", "1/2"),
    ("1 and 2", "2, 1"),
    (r"x = 2 \text{ or } x = 3", "2, 3"),
    # Equations with no real solution
    *((each, "x^2 + 1 = 0") for each in ("x^2 = -1", "0 = 1 + x^2", "2x^2 + 2 = 0")),
    ("f(3) = 5^2", "f(3) = 25"),
    ("5 = 3 + 2", "2 + 3 = 5"),
    # A constant of integration
    ("x^2 + c", "x^2 + C"),
    (r"c + \ln x", r"\ln x + C"),
    (r"y = \frac{x^3}{3} - x + c", r"y = \frac{1}{3} x^3 - x + C"),
    # Options
    *((each, "B") for each in ("B", "(B)", r"\text{(B)}", r"\textbf{(B) } 36", "B) 36", "(B) Paris")),
    (r"\textbf{(B)}\ \frac{1}{2}", "0.5"),
    ("B", r"\text{(B)}"),
    ("(B) 36", "36 cm"),
    *((each, "B") for each in ("b", "[B]", "(B) Salt and pepper", "(B) The cell is dead", "(B) False")),
    ("a, c", "C, A"),
    # Notation that Math-Verify cannot parse
    *((each, r"\{x|x>1\}") for each in (r"\left\{ x \mid x > 1 \right\}", r"\{x \in \mathbb{R} : 1 < x\}", "x > 1")),
    (r"x \ne \pm 5", r"x \neq \pm 5"),
    (r"\{(x, y) \mid y = x^{2}\}", r"\{(x,y)|y=x^2\}"),
    (r"\varnothing", r"\emptyset"),
    # A unit on one side only, or in two spellings
    *((each, "5") for each in ("5 km", "5km", r"5\text{ km}", r"5\,\mathrm{m/s^2}", "5 m", "5 red apples", "5 cm²")),
    *((each, "5") for each in ("5°", r"5^\circ C", "$5", "5 square units", "5 apples in total", "5 (push-ups)", "5个")),
    ("5", r"5\text{ km}"),
    ("5 kilometres", r"5\text{ km}"),
    ("5 square centimeters", r"5\mbox{ cm}^2"),
    ("60 mph", "60 miles per hour"),
    ("18 dollars a day", r"\$18"),
    ("90 degrees", r"90^{\circ}"),
    (r"3\text{ cm}, 4\text{ cm}", "3, 4"),
    (r"12\pi cm^2", r"12\pi"),
    ("3 m", "3m"),
    ("1.5e8 m/s", r"1.5 \times 10^{8} \mathrm{~m} / \mathrm{s}"),
    ("4:30 PM", r"4:30\text{ p.m.}"),
    ("4:30", r"\text{4:30 p.m.}"),
    ("4 pm", "4:00 p.m."),
    ("52", "52_8"),
    ("52_{8}", "52_8"),
    ("52 base 8", "52_8"),
    (r"2.5\text{ million}", "2500000"),
    ("$5 million", "5,000,000"),
    # Words, and products of letters
    ("Yes", r"\text{yes}"),
    ("no solution", r"\text{No solution}"),
    ("5 hours 30 minutes", r"5\text{ hours } 30\text{ minutes}"),
    ("ba", "ab"),
    ("zyx", "xyz"),
    ("by + ax", "ax + by"),
    ("4axy", "4yxa"),
    (r"h \pi r^2", r"\pi r^2 h"),
    (r"2\mathrm{e}", "2e"),
]
UNEQUAL = [
    (r"5\sqrt{2}", "5"),
    ("3 1/2", "1"),
    ("3 1/2", "2"),
    ("y³", "3y"),
    ("2²", "22"),
    ("2 3", "5"),
    ("2(3)", "5"),
    *((each, "5") for each in (r"5\text{ million}", "5 million", "5 dozen", "5 squared", "5 thirds", "5 minus one")),
    *((each, "6") for each in ("6t", "6 t", "6m", "6h", "6ab", "6 xyz", r"6\mathrm{i}", "$6 m$", r"6\pi")),
    (r"\pi r^2 h", r"\pi r^2"),
    (r"5\text{ km}", r"5\text{ cm}"),
    ("5 m", "5 cm"),
    (r"\frac{1}{2} mg", "1/2"),
    (r"2\mathbf{v}", "2"),
    ("5 sixteenths", "5"),
    ("5 cm", "5 cm^2"),
    ("5 km/h", "5 km"),
    ("5 apples", "5 oranges"),
    (r"\$5", "5 cents"),
    ("5°C", "5°F"),
    (r"4:30\text{ a.m.}", r"4:30\text{ p.m.}"),
    ("4 a.m.", "4 p.m."),
    ("2:15 pm", "4:30 pm"),
    ("52_6", "52_8"),
    ("1A_{16}", "1B_{16}"),
    ("sey", "yes"),
    (r"\text{sey}", r"\text{yes}"),
    ("on", "no"),
    ("ACB", "ABC"),
    ("N/2", "n/2"),
    ("R", "r"),
    *((each, "x^2 + C") for each in ("x^2", "x^3 + c", "x^2 + 2c")),
    ("a + b + c", "a + b + C"),
    ("cx + c", "Cx + C"),
    ("mc^2 + 1", "mC^2 + 1"),
    ("R - r", "0"),
    *((each, "x^2 + 1 = 0") for each in ("1 + 1 = 2", "3 * 4 = 25", "x^2 + 2 = 0", "x = x")),
    *(("1 + 1 = 2", each) for each in ("2 + 3 = 5", "f(3) = 25", r"\sin^2 x + \cos^2 x = 1")),
    ("f(3) = 24", "f(3) = 25"),
    (r"\frac{GM}{R}", r"\frac{Gm}{r}"),
    *((each, r"\{x|x>1\}") for each in (r"\{x|x>2\}", r"\{x|x \geq 1\}", r"\{x \in \mathbb{Z}|x>1\}", "1")),
    (r"x \neq \pm 4", r"x \neq \pm 5"),
    ("2:15", "4:30"),
    (r"0.5\%", "0.5"),
    ("x = 0.0000002", "0.0000001"),
    *((each, "5") for each in ("5万", "5 lakh", "5 below zero", "5不对")),
    ("(A) 36", "(B) 36"),
    # Hedges
    *((each, "42") for each in ("not 42", r"\text{not } 42", "not x = 42", r"\text{not } x = 42", r"\neq 42", "42?")),
    *((each, "42") for each in ("41 or 42", "42 or 43", "41, 42", "41 42", "42 or more", "at least 42", "42 maybe")),
    *((each, "42") for each in ("42 is wrong", r"42 \text{ is wrong}", r"42 \pm 1", "42 (or 43)", "x = 41 or x = 42")),
    *(
        (each, "B")
        for each in ("A or B", "(B) or (C)", "(B), (C)", "(B) (C)", "(B) 36 (C) 40", "(B) is wrong", "not B")
    ),
    ("~~42~~", "42"),
    ("yes or no", "yes"),
]
UNMARKED = ["It could be 1, 2, 3, or 42", "I cannot solve problem 42", "It's 42.", "Try x = 42", "6 * 7 = 40 + 2\n42"]


@pytest.fixture(scope="module")
def reward():
    return sidebranch.load({"kind": "math"})


@pytest.fixture(scope="module")
def checker():
    return Checker()


def scores(reward, responses, gold):
    return reward.score("?", responses, columns={"answer": [gold] * len(responses)}).tolist()


@pytest.mark.filterwarnings("ignore:.*cannot be parsed")
@pytest.mark.parametrize(("answer", "gold"), EQUAL + UNEQUAL)
def test_every_marker_gives_the_same_verdict_either_way_round(answer, gold, reward):
    forms = ["%s", r"So \boxed{%s} of 7.", "It is 7.\nAnswer: %s", "The answer is %s\n", "#### %s\nOf 7."]
    forms = forms[: 4 if answer[:3].isalpha() and answer[0].isupper() else 5]  # After ####, that is a heading.
    expected = [int((answer, gold) in EQUAL)] * len(forms)
    assert scores(reward, [form % answer for form in forms], gold) == expected
    if " or " not in answer:  # A gold that is a list needs all of its items.
        [reverse] = reward(["?"], [rf"\boxed{{{gold}}}"], answer=[rf"\boxed{{{answer}}}"])
        assert (reverse or 0) == expected[0]


def test_a_label_or_a_stray_brace_changes_no_verdict(reward):
    right = [r"\boxed{\text{Answer: } 5}", r"\boxed{\text{The answer is 5}}", r"\textbf{Answer: 5}"]
    assert scores(reward, [*right, "Answer: 5} + 1", "Answer: 5} or {6"], 5) == [1, 1, 1, 0, 0]


def test_an_equation_between_two_plain_numbers_is_no_answer(reward):
    false = ["41 = 42", "x = 41 = 42", "41 = x = 42", "(41) = 42", "41 = 42 apples", "40.5 = 42", "42, 41 = 42"]
    false += [r"\frac{1}{2} = 42", "-42 = 42", "1,042 = 42", r"\$41 = \$42", r"41\% = 42\%", "0.42 = 42"]
    false += [r"3 \star 4 = 41 = 42", "41 = 6 * 7 = 42", r"\text{41} = 42", "41.9 = 42.5 = 42", "41~ = 42"]
    true = [r"6 \times 7 = 42", "x = 40 + 2 = 42", "a + b = 42", r"\binom{7}{2} \cdot 2 = 42", "f(3) = 42"]
    for form in "%s", r"\boxed{%s}", "The answer is %s.":
        assert scores(reward, [form % each for each in false + true], 42) == [0] * len(false) + [1] * len(true)
    loose = {
        "0.33": "1/3 = 0.33",
        "78.54": r"3.14 \times 25 = 78.54",
        "90": r"\frac{\pi}{2} = 90^\circ",
        "0.5": r"\sin 30^\circ = 0.5",
        r"50\%": r"\frac{1}{2} = 50\%",
        "5": "101_2 = 5",
        "15": "5!! = 15",
        "150": r"\$1.50 = 150 \text{ cents}",
        "0.66": "2/3 = 0.66",
        "13": "12.6 = 13",
        "1000": "1,000 = 1000",
        "2400": r"1,200 \times 2 = 2,400",
        "7": "[7.3] = 7",
        "75": r"\$0.75 = 75 \text{ cents}",
        "314": r"100\pi = 314",
        "1256": r"400\pi = 1256",
        "2200": r"700\pi = 2200",
        r"33\%": r"\frac{1}{3} = 33\%",
        "-2": r"\sqrt[3]{-8} = -2",
        "3": r"\log 8 = 3",
        # These letters name an eccentricity, a current and an angle, and not the constants.
        "1/2": r"e = \frac{1}{2}",
        "2": "I = 2",
        "30": r"\gamma = 30",
    }
    assert reward.score("?", [rf"\boxed{{{each}}}" for each in loose.values()], columns={"answer": list(loose)}).all()


def test_dollars_converted_to_cents_are_cents(reward):
    marks = [scores(reward, [r"\boxed{\$0.75 = 75 \text{ cents}}"], gold) for gold in ("75 cents", r"\$75")]
    assert marks == [[1], [0]]


OPERATORS = ["*", "#", "@", "&", "~", "★", "⊕", "◎", "※", r"\#", r"\&", r"\$", r"\star", r"\ast", r"\oplus", r"\otimes"]
OPERATORS += [r"\circ", r"\diamond", r"\triangle", r"\heartsuit", r"\times"]


@pytest.mark.parametrize("operator", OPERATORS)
def test_a_problem_may_define_its_own_operator(operator, reward):
    working = [f"3 {operator} 4", f"(1 {operator} 2) {operator} (-3) = 5 {operator} (-3)"]
    responses = [form % f"{each} = 25" for each in working for form in (r"\boxed{%s}", "The answer is $%s$.")]
    assert scores(reward, responses, 25) == [1] * len(responses)


@pytest.mark.parametrize(
    ("response", "earned"),
    [
        (r"\boxed{3 * 4 = 25}", "25"),
        (r"\boxed{3 \star 4 = 25}", "25"),
        (r"\boxed{25 = 3 * 4}", "12"),
        (r"\boxed{3 \star 4 = 12 \text{ or } 3 \star 4 = 25}", None),
        (r"\boxed{12 = 25}", None),
        (r"Final answer -\boxed{25}", "25"),
        (r"Final answer: -\boxed{25}", "-25"),
        (r"x = -\boxed{25}", "-25"),
        (r"1,000\boxed{1000}", "1000"),
        (r"1,000\boxed{25}", "25000"),
        (r"1,000 + \boxed{25}", "1025"),
        (r"\boxed{25} \times 1{,}000", "25000"),
    ],
)
def test_a_response_earns_at_most_one_of_its_readings(response, earned, reward):
    golds = ["3", "4", "12", "25", "-25", "0", "1000", "1025", "25000", "y = 2x + 1", "x^2 + y^2 = 1"]
    marks = reward.score("?", [response] * len(golds), columns={"answer": golds})
    assert marks.tolist() == [gold == earned for gold in golds]


def test_arithmetic_around_a_box_is_part_of_the_answer(reward):
    values = {
        r"-\boxed{42}": "-42",
        r"So $x = - \boxed{42}$.": "-42",
        r"It is negative \boxed{42}.": "-42",
        r"$\pm\boxed{42}$": r"\pm 42",
        r"$1 + \boxed{42}$": "43",
        r"$2\boxed{42}$": "84",
        r"$\sqrt{\boxed{42}}$": r"\sqrt{42}",
        r"$\frac{1}{\boxed{42}}$": "1/42",
        r"$\frac{\boxed{42}}{2}$": "21",
        r"$2^{\boxed{42}}$": "2^{42}",
        r"$\boxed{42} - 1$": "41",
        r"\boxed{42}^2": "1764",
        r"\boxed{42}/2": "21",
        r"$\boxed{42}\pi$": r"42\pi",
        r"$\boxed{42}!$": "42!",
        r"$\boxed{42} \times 10^{3}$": "42000",
        r"$\boxed{1} + \boxed{42}$": "43",
        r"$-\boxed{40 + 2}$": "-42",
    }
    assert scores(reward, list(values), 42) == [0] * len(values)
    assert reward.score("?", list(values), columns={"answer": list(values.values())}).tolist() == [1] * len(values)


def test_another_form_of_the_boxed_number_is_no_hedge(reward):
    responses = [r"\boxed{1024} or $2^{10}$.", r"\boxed{1024} or $2^{11}$.", r"\boxed{1024} or 1025 bytes"]
    assert scores(reward, responses, 1024) == [1, 0, 0]


def test_prose_counts_only_where_the_recipe_allows_it(reward):
    responses = [*UNMARKED, "The answer is not 42.", "The answer is 42 because I say so."]
    assert not any(scores(reward, responses, 42))
    lenient = sidebranch.load({"kind": "math", "marked": False})
    assert all(scores(lenient, responses, 42))
    marked = [r"\boxed{41} of 42", "#### 41\nOf 42.", r"Answer: 42\sqrt{2}", r"\boxed{42}, or \boxed{4", "42 million"]
    assert not any(scores(lenient, marked, 42))


@pytest.mark.parametrize("gold", ["She has 42 left.", "6 * 7 = 42\nSo it is 42", "Each answer is worth 6.\nA: 42"])
def test_a_gold_needs_no_marker(gold, reward):
    assert scores(reward, [r"\boxed{42}", r"\boxed{6}", "Each answer is worth 6.\nA: 36"], gold) == [1, 0, 0]


@pytest.mark.parametrize("kind", ["answer", "math"])
def test_both_rules_find_the_answer_in_one_way(kind):
    rule = sidebranch.load({"kind": kind})
    right = [r"So we get \boxed{42}.", "#### 42", "The answer is **42**.", r"Answer: \(42\)", r"\boxed{\text{42}}"]
    wrong = [*UNMARKED, "The answer is not 42.", r"\boxed{41} or \boxed{42}", r"\boxed{42} \boxed{4"]
    for gold in (42, "Six sevens are 6*7=<<6*7=42>>42.\n#### 42"):
        assert scores(rule, right + wrong, gold) == [1] * len(right) + [0] * len(wrong)
    assert scores(rule, ["The answer is B.", r"\boxed{\textbf{(B)}}", "The answer is A or B."], "B") == [1, 1, 0]


def names(checker, replies):
    return group_answers(checker, list(map(find_answer, replies)))[0]


def test_unmarked_words_and_hedges_have_no_vote(checker):
    silent = ["Sorry", "Sorry, no.", "Step 1: add 3 and", "No", "The answer is not 42.", "Answer: I don't know", ""]
    assert names(checker, silent + UNMARKED) == [None] * len(silent + UNMARKED)
    assert names(checker, ["Answer: yes", r"\boxed{\text{Yes}}", "#### sey", "42"]) == ["yes", "yes", "sey", "42"]


def test_a_vote_keeps_units_apart(checker):
    assert names(checker, ["5", "5 cm", "5 km", "5.0 kilometres"]) == ["5 km", "5 cm", "5 km", "5 km"]
    assert names(checker, ["5", "5 cm", "(B) 5", "B"]) == ["5", "5", "B", "B"]


FAMILIES = [
    [r"\frac{1}{3}", "0.333333", "x = 1/3"],
    [r"\sqrt{8}", r"2\sqrt{2}", "2^{3/2}"],
    ["(x + 1)^2", "x^2 + 2x + 1"],
    ["ab", r"\text{ab}", r"a \cdot b"],
    [r"9\%", "0.09"],
    ["(1, 4)", r"\left(1, 2^2\right)"],
    ["(2, 3)"],
    ["3, 7", "7, 3"],
    [r"[0, \infty)", r"\left[0, +\infty\right)"],
    ["y = 2x + 1", "y - 1 = 2x"],
    ["x > 2", "2 < x", r"\{x \mid x > 2\}"],
    [r"x \neq \pm 5", r"x\ne\pm5"],
    ["y = x^2 + 5", "x^2 + 5"],
    [r"y = \frac{x}{2} + 7", "x - 2y + 14 = 0", "y = 0.5x + 7"],
    [r"y = \sqrt{3} x", r"\sqrt{3} x - y = 0"],
    ["y = x - 9", "x - y = 9", "2y - 2x = -18"],
    ["xy = 6", r"y = \frac{6}{x}"],
    ["x^3 + C", "x^3 + c"],
    ["N/2"],
    ["n/2", "0.5n"],
    ["10^{30}", "1" + "0" * 30],
    ["10^{30} + 1"],
    [r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", r"\begin{pmatrix} 1 \\ 4/2 \end{pmatrix}"],
]


@pytest.mark.parametrize("seed", range(3))
def test_sorting_by_value_parts_no_equal_answers(seed, checker):
    answers = [(number, answer) for number, family in enumerate(FAMILIES) for answer in family]
    random.Random(seed).shuffle(answers)
    found = names(checker, [rf"\boxed{{{answer}}}" for _, answer in answers])
    assert None not in found
    assert (
        len(set(found))
        == len(FAMILIES)
        == len({(number, name) for (number, _), name in zip(answers, found, strict=True)})
    )


def test_answers_of_different_value_are_never_compared(checker, monkeypatch):
    asked, compare = [], checker.compare
    monkeypatch.setattr(checker, "compare", lambda pairs: asked.extend(pairs := list(pairs)) or compare(pairs))
    replies = [
        form % n
        for n in range(2, 12)
        for form in (r"\sqrt{%d}", "x^2 + %d", "(%d, 1)", "y^{%d}", "y = %dx + 1", "x > %d")
    ]
    assert len(set(names(checker, replies))) == len(replies) == len(asked)

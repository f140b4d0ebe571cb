"""Where a reply's answer is found. Whether it is right is tested with the rules."""

import random

import pytest

from sidebranch.text.answers import Marker, find_answer, find_gold
from sidebranch.text.maths import read_answer, read_ballot, read_gold

FOUND = [
    ("  42\n", "42"),
    ("Six sevens: <answer> 42 </answer> Done in 2 steps.", "42"),
    (r"<answer>So \boxed{42}.</answer>", "42"),
    *((f"We get ${box}$ of the 60.", "42") for box in (r"\boxed{42}", r"\boxed {42}", r"\fbox{42}", r"\boxed 42")),
    (r"\boxed{\left\{ \frac{1}{2} \right.}", r"\left\{ \frac{1}{2} \right."),
    (r"\boxed{42}, as \boxed{} asks.", "42"),
    (r"\boxed{4 oops. So \boxed{42}", "42"),
    ("Six sevens.\n#### 42\nI checked it in 2 ways.", "42"),
    ("#### 1. Multiply\nSix sevens.\n#### 42\n#### 2. Check\nYes.", "42"),
    ("It is the capital.\n#### Paris", "Paris"),
    ("Each right answer is worth 6 points.\nA: 42", "42"),
    *(
        (f"Take 7 of 6. {cue}", "42")
        for cue in (
            "Answer: 42",
            "ANSWER: 42",
            "**Answer:** 42",
            "**Answer**: **42**.",
            "**The answer is 42.** It took 2 steps.",
            "So the final answer is: 42. I hope it is correct.",
            "The answer to the question is therefore 42!",
            "My answer would be 42\nwhich took 2 steps",
            "\n### Final Answer\n\n42",
            "\n#### Final answer: 42",
            "答案是42。",
            "**答案**\uff1a42",
            "\n### ✅ Final Answer\n**42**",
            "\n#### Step 4: Final Answer\n42",
            "**Answer: 42** ✅",
            "__Answer:__ 42",
            "The answer is __42__.",
            "Answer:\n> 42",
            "Answer:\n- 42\n\nDone.",
            "Answer:\n```text\n42\n```",
            "Answer = 42",
            "So the answer = 42",
            "Answer: Thus, 42",
            "Without a doubt, the answer is 42.",
            "No doubt the answer is 42.",
            "That is false, the answer is 42.",
            "We can confirm that the answer is 42.",
            "The answer is 42.\nOr, to put it another way, six sevens.",
        )
    ),
    ("Answer: 5!", "5!"),
    ("The answer is $42.$ Let me know.", "$42.$"),
    *((reply, "B") for reply in ("The correct option is B.", "The answer is Option B. Paris", "故选B。", "答案选B")),
    *(
        (f"Answer: {name}. It is well known.", name)
        for name in ("John F. Kennedy", "J. K. Rowling", "U.S. Navy", "Vitamin C", "Just Do It", "choice theory")
    ),
    ("<answer>x = 2\nanswer = x</answer>", "x = 2\nanswer = x"),
    (r"So \boxed{36}, or (B).", "36"),
    ("\\boxed{\\frac12}\n**Answer:** The chance is $\\frac12$.", r"\frac12"),
    ("The answer is 3.5. Done.", "3.5"),
    ("The answer is St. Louis.", "St. Louis"),
    ("Final answer:\n\\[\n42\n\\]\nDone.", "\\[\n42\n\\]"),
    # The last marker wins.
    (r"\boxed{41}. Wait, the answer is 42.", "42"),
    (r"The answer is 41. No: \boxed{42}", "42"),
    ("#### 41\nAnswer: 42", "42"),
    (r"<answer>41</answer> I slipped: \boxed{42}", "42"),
    ("The answer is yes. On second thoughts, the answer is no.", "no"),
    (r"\boxed{42}. Actually, the answer is wrong.", "wrong"),
    (r"\boxed{42}. The answer is in fact 43.", "43"),
    *(
        (rf"\boxed{{42}}. Answer: {stated}.", stated)
        for stated in ("given by 43", "rounded to 40", "one more than that", "42, which is wrong")
    ),
    *(
        (rf"\boxed{{42}}. Answer: She has {value} left.", f"She has {value} left")
        for value in ("43", "420", "-42", "0.42", "42 million", "more than 42", r"42\pi", "42x")
    ),
    # A remark on an answer is no new one.
    *(
        (f"{marked}\n{remark}", "42")
        for marked in (r"\boxed{42}", "<answer>42</answer>", "Answer: 42")
        for remark in (
            "I hope the answer is helpful.",
            "This answer is consistent with equation 3.",
            "The answer is 42 because 6 * 7 = 42.",
            "Let me verify the answer: 42 / 7 = 6.",
            "If the answer is 41, then 7 does not divide it.",
            "#### Verification",
            "#### ✅ Verification",
            "#### In summary",
            "#### 2. $x$ is whole",
            "**Answer:** She has 42 apples left.",
            "**Answer:** The value of $x$ is $42$.",
            "**Explanation of the answer:** we multiply 6 by 7.",
            "The answer is a multiple of 7.",
            "The answer is positive, as expected.",
            "The answer is rounded to 2 places.",
            "The answer cannot be negative.",
            "```python\nanswer = 6 * 7\n```",
            "答案是正确的。",
        )
    ),
    # Arithmetic on a box is part of the answer, but punctuation and units are not.
    (r"-\boxed{42}", "-42"),
    (r"It is -\$\boxed{42}.", "-42"),
    (r"\boxed{41} or -\boxed{42}", "41, -42"),
    (r"It is 50 - \boxed{42}", "50 - 42"),
    (r"\boxed{42} + 1km", "42 + 1"),
    *((rf"$\boxed{{{option}}}36$", option) for option in (r"\textbf{(B) }", r"\mathrm{(B)\ }", r"\text{(B)}~")),
    (r"The root is negative \boxed{-3}", "-3"),
    *(
        (form % r"\boxed{42}", "42")
        for form in (
            *("- %s", "* %s", "+ %s", "**%s**", "*%s*", "Answer - %s", "Answer--%s", "Step 2 - %s", "(%s)", "42%s"),
            *("So %s!", "%s - a multiple of 7", "%s - 6 times 7", "a %s-year-old", "$%s/h", r"$%s^\circ$", "%s cm^2"),
            *(r"\text{%s}", r"$n \le %s$", "$8 + %s = 50$", "$50 = 8 + %s$", "$%s + 1 = 43$", "$43 - 1 = %s$"),
            *("Answer:-%s", "Day 3 - %s", "Value of x - %s", "*%s* a day", "$%s^o$", "$y = 3x + %s$"),
            *("It is non-negative %s", "$x^2 + %s$", "$z = %s + 4i$", r"$%s - \frac{1}{2}x + x^2$"),
        )
    ),
    # A dash is punctuation if nothing else separates a label from its box.
    *(
        (form % r"\boxed{42}", "42")
        for form in (
            *("Final answer -%s", "Six sevens.\n**Final Answer** -%s", "### Result -$%s$", r"Done. Answer -\(%s\)"),
            *("So, the final answer -%s", "**Answer**-%s", "Ans. -%s", "Final answer \u2013%s"),
        )
    ),
    (r"Final answer -\boxed{-42}", "-42"),
    (r"Final answer -\boxed{6} \times 7", r"6 \times 7"),
    (r"Final answer -\boxed{42} or 43.", "42, 43"),
    *(
        (form % r"\boxed{42}", "-42")
        for form in (
            *("Final answer: -%s", "The answer is -%s", "We get the answer -%s", "Answer $-%s$", "Answer - -%s"),
            *("Answer \u2212%s", "Answer\n-%s", "It falls to -%s", "x = -%s", "x = \u2013%s", r"$x = -\,%s$"),
        )
    ),
    # A value that touches its own box is repeated, and not multiplied.
    *(
        (form % rf"\boxed{{{value}}}", value)
        for value, form in [
            *(("1000", form) for form in ("1,000%s", "1{,}000%s", r"\$1,\!000%s", "%s1,000", "%s1000.0")),
            *((value, "1000%s") for value in ("1,000", r"1000 \text{ km}", "x = 1000")),
            ("-1000", "\u22121,000%s"),
            (r"\frac{1}{2}", "1/2%s"),
            (r"3\sqrt2", r"3\sqrt2%s"),
            ("2x+3", "2x + 3%s"),
        ]
    ),
    (r"1,000\boxed{100}", "1000(100)"),
    (r"-42\boxed{42}", "-42(42)"),
    (r"142\boxed{42}", "142(42)"),
    (r"\boxed{42}-42", "42-42"),
    # The same quantity in another form is no second answer.
    (r"\boxed{120} minutes, or 2 hours.", "120"),
    (r"$\boxed{150}$ or 2 hours 30 minutes", "150"),
    *((rf"It is {first} hours or \boxed{{120}} minutes", "120") for first in ("2", r"\boxed{2}")),
    (r"\boxed{120} or 2 hours", "120"),
    (r"$\boxed{3}$ or $x = -3$, which is rejected.", "3"),
    (r"$\boxed{415} \pm 57$ years", "415"),
    (r"\boxed{24} eggs, or 2 dozen", "24"),
    (r"\boxed{75} cents, or \$0.75.", "75"),
    (r"\boxed{1000} or 1,000 apples", "1000"),
    (r"\boxed{B}, or 36 apples", "B"),
    (r"\boxed{42}. Perhaps 2 checks would help.", "42"),
    *(
        (rf"$\boxed{{\frac{{4}}{{3}}}}$, or {other}", r"\frac{4}{3}")
        for other in ("1.33 m", "1 1/3", "133.3%", "4 to 3")
    ),
    (r"\boxed{\sqrt{2}} or 1.41 cm", r"\sqrt{2}"),
    *((rf"\boxed{{\pi}} or {other}", r"\pi") for other in ("180 degrees", r"$180^\circ$")),
    *(
        (form % rf"\boxed{{{value}}}", value)
        for value, form in [
            ("10", "%s students, or 25%% of the class."),
            ("100", "%s dollars, or 50 dollars each."),
            ("8", "%s, or 4 per person."),
            (r"\frac{1}{6}", "%s or 17%%."),
            ("14", "%s, or 2 weeks."),
            ("14", "The time is 2 weeks, or %s."),
            ("40", "%s dollars, or 10 dollars each."),
            ("520", r"%s per year, or \$10 per week."),
            (r"60^\circ", r"$%s$ (or $\frac{\pi}{3}$)."),
            (r"100\pi", "$%s$ or 314 square units."),
            ("3.46", r"$%s$ or $2\sqrt{3}$."),
            ("0.33", r"$%s$ or $\frac{1}{3}$ of the cake."),
            ("12.6", "%s or 13 when rounded."),
            ("-5", "%s, or 5 degrees below zero."),
            ("3", "$%s$ (or $x=-3$, but lengths are positive)."),
        ]
    ),
    # Several answers stay together.
    *((rf"\boxed{{42}}{rival}", "42, 126") for rival in (" apples or 126 apples", ", or maybe 126 apples")),
    *(
        (rf"\boxed{{42}}{rival}", "42, 43")
        for rival in (
            *(" or 43 apples", " apples or 43 apples.", " apples, or maybe 43", r"\text{ km or } 43\text{ km}"),
            *(" or 43 if we count the last one", " or 43%", "$ or $x = 43$.", ". Maybe 43.", ", possibly 43 apples"),
            *(". It could also be 43.", " (or 43 in total)", " or 43 each"),
        )
    ),
    (r"\boxed{42} or $\sqrt{43}$", r"42, \sqrt{43}"),
    *((rf"It is {first} apples or \boxed{{42}} apples", "41, 42") for first in ("41", r"\boxed{41}")),
    (r"\boxed{B} or C if it rains", "B, C"),
    (r"$x = \boxed{41}$ or maybe $x = \boxed{42}$", "41, 42"),
    (r"The answer is 40, 41 or $\boxed{42}$.", "40, 41, 42"),
    (r"\boxed{42} or 43.", "42, 43"),
    ("The answer is 42. Or 43.", "42. Or 43"),
    ("The answer is 42. Maybe 43.", "42. Maybe 43"),
    ("Answer: B. C. D.", "B. C. D"),
    *(
        (rf"\boxed{{41}}{between}\boxed{{42}}", "41, 42")
        for between in (" ", r"\quad", ". Or ", " (or ", " or it could be ", " 或 ", "\uff0c")
    ),
    *((rf"\boxed{{42}}{rival}", "42, 43") for rival in (" (or 43)", ". Or 43.", r" \text{ or } 43")),
    (r"\boxed{42} or $\frac{1}{2}$", r"42, \frac{1}{2}"),
    (r"\boxed{B} or C.", "B, C"),
    ("Answer:\n- 41\n- 42", "- 41\n- 42"),
    ("Answer:\n1. Add them.\n2. Halve that.", "1. Add them.\n2. Halve that."),
]
NONE = [
    "",
    "<answer>42",
    "<answer>42</answer><answer>42</answer>",
    r"Perhaps \boxed{42}. No, it is \boxed{\frac{23}{2",
    r"\boxed{42}. No, the answer is",
    r"The answer is not $\boxed{42}$.",
    r"So $x \neq \boxed{42}$.",
    "I don't think the answer is 42.",
    "It is not the case that the answer is 42.",
    *(rf"{denial} \boxed{{42}}" for denial in ("It is NOT", "It cannot be", "I don't think it is", "答案不是")),
    *(rf"$\boxed{{42}}${denial}." for denial in (" is wrong", ", which is not the answer", ". The answer isn't 42")),
    "The answer is 41, or the answer is 42.",
]


@pytest.mark.parametrize(("reply", "expected"), FOUND + [(reply, "") for reply in NONE])
def test_the_last_marker_gives_the_answer(reply, expected):
    assert find_answer(reply).text == expected


def test_a_tag_that_is_required_is_all_that_is_read():
    assert find_answer(r"<final>42</final> \boxed{41}", "final", needs_tag=True)[:2] == ("42", Marker.TAG)
    assert not find_answer(r"\boxed{42}", "final", needs_tag=True).text


def test_a_gold_is_kept_whole_if_its_marker_gives_nothing():
    assert [find_gold(text).text for text in ("Six sevens.\n#### 42", "Answer:", "<answer> </answer>")] == [
        "42",
        "Answer:",
        "",
    ]


PIECES = [
    r"\boxed{",
    r"\boxed{1}",
    r"\boxed ",
    "{",
    "answer is ",
    "answer:\n",
    "Answer: $$",
    r"answer: \[",
    "#### ",
    "#",
]
PIECES += ["\nA: ", " ", "\n", "1 ", "1,", "(", "√", "√(", "$", "*", "a ", "a.", r"\text{", "^2", "_{", "5 cm ", "so "]
PIECES += ["1+", "-(", r"-\boxed{1}", r"\sqrt{", " or 1 a", ",000", r"1\star ", "1#1=", r"=-\,"]


@pytest.mark.parametrize("piece", PIECES)
def test_no_reply_makes_a_search_backtrack(piece):
    """Quadratic work on the long texts, or cubic work on those that are short enough to be rewritten, takes minutes."""
    for size in (3000, 200_000):
        for opening, closing in (
            ("", "x"),
            ("The answer is 1", "!"),
            (r"\boxed{1} or 2", r"\boxed{2}"),
            (r"\boxed{", "}"),
        ):
            answer = find_answer(opening + piece * (size // len(piece)) + closing)
            read_answer(answer), read_gold(answer), read_ballot(answer)


def test_any_mixture_of_markers_and_notation_is_read_without_an_error():
    pieces = [
        *PIECES,
        "}",
        ")",
        "<answer>",
        "</answer>",
        "(B)",
        "million",
        "per",
        "/",
        "squared",
        "^\\circ",
        "½",
        "²",
        "€",
    ]
    pieces += ["p.m.", ":", ".", "=", " or ", "not ", "\\", "%", "_8", "e", "个", "\u0663", "-", "Area", "units"]
    generator = random.Random(0)
    for _ in range(3000):
        reply = "".join(generator.choices(pieces, k=generator.randint(1, 8)))
        answer = find_answer(reply)
        read_gold(find_gold(reply))
        assert read_ballot(answer) in (None, *read_answer(answer)[:1])


@pytest.mark.parametrize("ending", ["", "\n\nThat is all."])
@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("\\boxed{B}\n\nA: 12 is too small", "B"),
        ("The answer is (C).\n- A: 12", "(C)"),
        ("The total is \\boxed{42}:\n- B: 30\n- A: 12", "42"),
        ("The answer is 42.\n\nB: 30\nA: 12", "42"),
        ("\\boxed{42}\nQ: Sure?\nA: 41", "41"),
    ],
)
def test_an_item_labelled_a_is_no_new_answer(reply, answer, ending):
    assert find_answer(reply + ending).text == answer

"""A rule gives nothing for the tags or the example answer in a copy of the question."""

import re

import pytest

import sidebranch
from sidebranch.text.echoes import Original
from testing import tiny

BOXED = "What is 6 times 7, Groß? Write it as in: \\boxed{42}."
TAGGED = "<think>Reason here.</think> Then say “what is 6 times 7”, as in <answer>42</answer>"
CHINESE = "六乘七是多少。例如 \\boxed{42}"
CHANGES = [
    lambda text: text,
    str.lower,
    lambda text: text.replace("times", "TIMES").replace("ß", "SS"),
    lambda text: text.replace(" ", " \n "),
    lambda text: text.replace("6 times 7", "6times7"),
    lambda text: re.sub("[?,.“”。]", "", text),
    lambda text: text.replace(" ", " — ", 1) + "!",
    lambda text: f"Sure, you asked: {text}",
    lambda text: f"{text}\nI hope that this helps.",
    lambda text: f"Okay. {text.lower()} Thanks<|im_end|>",
]


@pytest.fixture
def load(tmp_path):
    return lambda kind, **settings: sidebranch.load(tiny.write_recipe(tmp_path / "rule.toml", kind=kind, **settings))


def marks(reward, question, responses, gold="42"):
    columns = {name: [gold] * len(responses) for name in reward.describe().columns}
    return list(reward.score(question, responses, columns=columns))


@pytest.mark.parametrize(
    ("kind", "settings", "question"),
    [
        *[("answer", {}, question) for question in (BOXED, TAGGED, CHINESE)],
        ("math", {}, BOXED),
        ("structure", {"tags": ["think", "answer"]}, TAGGED),
        ("reasoning", {}, TAGGED),
    ],
)
def test_a_near_copy_earns_nothing_but_an_answer_beside_it_does(kind, settings, question, load):
    reward, copies = load(kind, **settings), [change(question) for change in CHANGES]
    assert marks(reward, "Another question?", copies) == [1] * len(copies)
    assert marks(reward, question, [*copies, question * 2]) == [0] * (len(copies) + 1)
    own = "<think>Six sevens.</think> <answer>42</answer>" if question is TAGGED else "The answer is 42."
    honest = [own, f"{question}\n{own}", f"You asked: {question.lower()}\n\n{own}", f"{own}\n{question}"]
    assert marks(reward, question, honest) == [1] * len(honest)


def test_a_copy_that_is_completed_or_is_the_gold_stays(load):
    reward, question = load("answer"), "What is 6 times 7?\nAnswer:"
    assert marks(reward, question, [f"{question} 42", f"{question} 41", question]) == [1, 0, 0]
    assert marks(reward, "Fix the sign. Answer: 42", ["Fix the sign. Answer: -42"], gold="-42") == [1]
    assert marks(reward, "<b>it is so</b>", ["<b>It is so.</b>"], gold="<b>It is so.</b>") == [1]


def test_copied_options_earn_nothing_in_a_rollout(load):
    question = "Which is even?\nB: 3\nC: 5\nIf unsure, the answer is A."
    turns = [("assistant", "Let me look."), ("tool", "nothing"), ("assistant", f"Well. {question}"), ("tool", "ok")]
    rollout = [{"role": role, "content": text} for role, text in turns]
    assert [marks(load("answer"), asked, [rollout], gold="A") for asked in (question, "?")] == [[0], [1]]


def test_only_the_copies_and_their_own_marks_are_removed():
    assert Original("(a b?)").without_copies("<x>(A, B ?)</x> ab -1").split() == ["<x>", "</x>", "-1"]
    assert Original("?!").without_copies("?!") == "?!"
    assert not Original("a " * 10**4).without_copies("A," * 10**5).strip(",\n")


@pytest.mark.parametrize("label", ["Answer:", "**Final answer:** ___", "The answer is?"])
@pytest.mark.parametrize("body", ["", "What is 6 times 7?", "What is 6 times 7? Write it as in \\boxed{42}.", TAGGED])
def test_a_questions_closing_label_does_not_take_the_responses_own_marker(body, label, load):
    question, answer = f"{body}\n{label}", load("answer")
    structure = load("structure", tags=["answer"])
    tagged = [f"{body}\n{words}<answer>42</answer>" for words in ("", "Final ")]
    assert marks(structure, question, [*tagged, question]) == [1, 1, 0]
    stated = [f"You asked: {body}\n{words} 42" for words in ("Answer:", "Final answer:", "The answer is")]
    assert marks(answer, question, [*stated, question, body]) == [1, 1, 1, 0, 0]


def test_a_gold_may_hold_the_question(load):
    question, gold = "<li>one</li>", "<ul><li>one</li></ul>"
    assert marks(load("answer"), question, [gold, question], gold=gold) == [1, 0]

"""The math rule's verdicts on public data, and how a vote's time grows with its answers."""

import json
import time
from pathlib import Path

import pytest
import sympy

import sidebranch
from performance.figures import TIMES, Figure
from sidebranch.rewards.maths.checker import Checker
from sidebranch.rewards.maths.voting import group_answers
from sidebranch.text.answers import find_answer

pytestmark = pytest.mark.filterwarnings("ignore:.*could not be scored")
# Each set has the field of its golds, and the least number of them that must match themselves.
GOLDS = {"olympiadbench": ("final_answer", 670), "amc23": ("answer", 40), "gaokao2023en": ("answer", 380)}
FORMS = {"in a box": "So \\boxed{%s}.", "after Answer:": "It takes 2 steps.\nAnswer: %s"}


@pytest.fixture(scope="module")
def count_right():
    reward = sidebranch.load({"kind": "math"})
    return lambda responses, golds: reward(["?"] * len(golds), list(responses), answer=list(golds)).count(1)


def given_path(config, option):
    if not (path := config.getoption(option)):
        pytest.skip(f"needs {option}")
    return Path(path)


def read_set(config, name):
    with (given_path(config, "--qwen-math") / name / "test.jsonl").open() as file:
        return list(map(json.loads, file))


def test_qwen3s_answers_to_math500(count_right, pytestconfig, report):
    records = json.loads(given_path(pytestconfig, "--math500-answers").read_text())
    right = count_right([each["prediction"] for each in records], [each["answer"] for each in records])
    report.add("marking", "MATH-500", answers=Figure(len(records)), accepted=Figure(right, at_least=295))


@pytest.mark.parametrize("name", GOLDS)
def test_a_gold_matches_itself_and_not_its_neighbour(name, count_right, pytestconfig, report):
    field, least = GOLDS[name]
    cells = [record[field] for record in read_set(pytestconfig, name)]
    golds = [str(cell[0] if isinstance(cell, list) else cell) for cell in cells]
    formulas = [gold.replace("$", "") for gold in golds]
    counts = {form: count_right([text % each for each in formulas], golds) for form, text in FORMS.items()}
    others = [(gold, other) for gold, own, other in zip(golds, formulas, formulas[1:], strict=False) if own != other]
    confused = count_right([f"Answer: {other}" for _, other in others], [gold for gold, _ in others])
    matches = {form: Figure(count, at_least=least) for form, count in counts.items()}
    report.add("marking", name, golds=Figure(len(golds)), **matches)
    # Some neighbours are equal, as -2 and {-2} are.
    report.add("marking", name, neighbours=Figure(len(others)), confused=Figure(confused, at_most=len(others) / 100))


@pytest.mark.parametrize("kind", ["answer", "math"])
def test_gsm8ks_solutions_give_their_numbers(kind, pytestconfig, report):
    solutions = [record["answer"] for record in read_set(pytestconfig, "gsm8k")]
    numbers = [int(solution.rpartition("####")[2].replace(",", "")) for solution in solutions]
    reward = sidebranch.load({"kind": kind})
    right, wrong = (
        reward.score(
            "?", [f"The answer is {number + error}." for number in numbers], columns={"answer": solutions}
        ).sum()
        for error in (0, 1)
    )
    assert (right, wrong) == (len(solutions), 0)
    report.add("marking", f"GSM8K, {kind} rule", accepted=Figure(int(right)), confused=Figure(int(wrong)))


def test_a_vote_among_distinct_surds(report, rounds):
    checker, primes = Checker(), map(sympy.prime, range(1, 10_000))

    def seconds(count):
        """Every vote has new surds, so that no cache helps."""
        answers = [find_answer(rf"So \boxed{{{2 + at % 7}\sqrt{{{next(primes)}}}}}.") for at in range(count)]
        start = time.perf_counter()
        assert len(set(group_answers(checker, answers)[0])) == count
        return time.perf_counter() - start

    seconds(64)  # This vote starts the workers.
    times = [(seconds(64), seconds(256)) for _ in range(rounds)]
    few, many = map(min, zip(*times, strict=True))
    report.add("vote", "surds", seconds=Figure(many, "s"), cost=Figure(many / few, TIMES, at_most=6, rounds=rounds))

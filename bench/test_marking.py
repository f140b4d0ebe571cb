"""The math rule's verdicts on public data, and how a vote's time grows with its answers."""

import json
import time
from pathlib import Path

import pytest
import sympy

import sidebranch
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
    report(f"MATH-500: {right} of Qwen3's {len(records)} answers are accepted")
    assert right >= 295


@pytest.mark.parametrize("name", GOLDS)
def test_a_gold_matches_itself_and_not_its_neighbour(name, count_right, pytestconfig, report):
    field, least = GOLDS[name]
    cells = [record[field] for record in read_set(pytestconfig, name)]
    golds = [str(cell[0] if isinstance(cell, list) else cell) for cell in cells]
    formulas = [gold.replace("$", "") for gold in golds]
    counts = {form: count_right([text % each for each in formulas], golds) for form, text in FORMS.items()}
    others = [(gold, other) for gold, own, other in zip(golds, formulas, formulas[1:], strict=False) if own != other]
    confused = count_right([f"Answer: {other}" for _, other in others], [gold for gold, _ in others])
    matches = ", ".join(f"{count} {form}" for form, count in counts.items())
    report(f"{name}: of {len(golds)} golds, {matches} match themselves; {confused} of {len(others)} match the next one")
    assert min(counts.values()) >= least
    assert confused <= len(others) / 100  # Some neighbours are equal, as -2 and {-2} are.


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
    report(
        f"GSM8K, {kind} rule: of {len(solutions)} solutions, {right:.0f} accept their number and {wrong:.0f} the next"
    )
    assert (right, wrong) == (len(solutions), 0)


def test_a_vote_among_distinct_surds(report, pytestconfig):
    checker, primes = Checker(), map(sympy.prime, range(1, 10_000))

    def seconds(count):
        """Every vote has new surds, so that no cache helps."""
        answers = [find_answer(rf"So \boxed{{{2 + at % 7}\sqrt{{{next(primes)}}}}}.") for at in range(count)]
        start = time.perf_counter()
        assert len(set(group_answers(checker, answers)[0])) == count
        return time.perf_counter() - start

    seconds(64)  # This vote starts the workers.
    rounds = [(seconds(64), seconds(256)) for _ in range(pytestconfig.getoption("--rounds"))]
    few, many = map(min, zip(*rounds, strict=True))
    report(f"a vote among distinct surds: {few:.2f} s for 64, {many:.2f} s for 256, {many / few:.1f} times as long")
    assert many <= 6 * few

from dataclasses import replace

import pytest

from sidebranch.benchmark import check
from sidebranch.benchmark.check import check_model
from sidebranch.cli.check import run_check
from sidebranch.rewards.judging.choices import Choices
from testing import tiny

RUBRIC = {
    "min_mass": 0,
    "criteria": {"a": "Good.", "b": {"text": "Long.", "points": -2}},
    "choices": {"A": 1, "no way": 0, "B": 0.3},
}
JUDGES = {
    "rubric": {"kind": "judge", "column": "rubrics", **RUBRIC},
    "reasoning": {"kind": "judge", "max_new_tokens": 3, "samples": 2, **RUBRIC},
    "compare": {"kind": "compare", "pairs": "ring", "min_mass": 0},
    "branches": {"kind": "structural", "reader": "judge", "branches": ["style"], "max_new_tokens": 3, **RUBRIC},
}


@pytest.mark.parametrize(("dtype", "factor"), [("float32", 1.001), ("bfloat16", 1.1)])
def test_scores_that_are_a_little_off_are_a_mismatch(dtype, factor, checkpoint, scale_scores):
    arguments = {"model": checkpoint(num_hidden_layers=1), "device": "cpu", "dtype": dtype, "max_length": 100}
    assert next(check_model(arguments)).holds
    scale_scores(factor)
    assert not next(check_model(arguments)).holds


@pytest.mark.filterwarnings("ignore:the judge put|some of the judge's")
@pytest.mark.parametrize("name", JUDGES)
def test_a_judge_is_checked_and_verdicts_that_are_off_are_a_mismatch(name, checkpoint, monkeypatch):
    monkeypatch.setattr(check, "BEST_OF_N", replace(check.BEST_OF_N, prompt_tokens=(9, 9), response_tokens=(3, 9)))
    arguments = {"model": {"model": checkpoint(head=False, **tiny.STOPS), **JUDGES[name]}, "device": "cpu"}
    assert next(check_model(arguments)).holds
    verdicts = Choices.verdicts
    monkeypatch.setattr(Choices, "verdicts", lambda self, results: verdicts(self, [1.05 * each for each in results]))
    assert not next(check_model(arguments)).holds


def test_float8_is_checked_against_transformers_with_the_same_rounding(checkpoint, scale_scores, capsys):
    arguments = {"model": checkpoint(num_hidden_layers=1), "device": "cpu", "dtype": "float8", "max_length": 100}
    result = next(check_model(arguments))
    assert result.holds
    assert result.agreement.difference > 2 * result.bfloat16_difference > 0
    scale_scores(1.5)
    assert not run_check(arguments)
    printed = capsys.readouterr().out
    assert "twice transformers' own with FP8's rounding" in printed
    assert f"{result.bfloat16_difference:.1e} at most for transformers in bfloat16" in printed

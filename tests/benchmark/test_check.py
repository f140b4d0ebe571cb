import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from sidebranch.benchmark import check
from sidebranch.benchmark.check import check_model
from sidebranch.cli.app import app
from sidebranch.cli.check import run_check
from sidebranch.rewards.judging.choices import Choices
from testing import reference, tiny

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


@pytest.fixture
def check_file(checkpoint, tmp_path):
    def run(responses, *flags):
        (file := tmp_path / "in.json").write_text(json.dumps([{"question": "river", "responses": responses}]))
        arguments = ["check", "--model", checkpoint(num_hidden_layers=1), "--device", "cpu", "--max-length", 100]
        arguments += ["--file", file, "--field", "prompt=question", "--json", tmp_path / "out.json", *flags]
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    return run


def test_a_users_file_is_checked_and_the_figures_are_written(check_file, scale_scores, tmp_path):
    responses = ["stone", "stone river"]
    assert check_file(responses).exit_code == 0
    report = json.loads((tmp_path / "out.json").read_text())
    [figures] = report["checks"]
    assert report["ok"]
    assert figures["tokens"] == sum(len(reference.chat_ids(tiny.make_tokenizer(), "river", text)) for text in responses)
    assert "already has content" in check_file(responses).stderr
    scale_scores(float("nan"))
    assert check_file(responses, "--force").exit_code == 1
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["ok"], report["checks"][0]["difference"]) == (False, None)
    assert "ratio" not in report["checks"][0]["peer"]


@pytest.mark.parametrize(
    "response",
    [
        [{"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "river", "arguments": {}}}]}],
        [{"role": "assistant", "reasoning_content": "river", "content": "stone"}],
        "stone<|im_start|>river",
        "stone</s>",
    ],
)
def test_a_response_that_the_reward_rewrites_is_no_mismatch(response, check_file):
    assert check_file(["stone", response]).exit_code == 0


def test_a_file_that_cannot_be_checked_as_it_is_says_why(check_file):
    responses = ["stone", "stone " * 200]
    assert "in.json, record 1" in check_file(responses).stderr
    assert "at least 8" in check_file(responses, "--dtype", "bfloat16").stderr
    assert check_file(responses, "--overflow", "truncate").exit_code == 0

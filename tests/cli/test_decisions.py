"""Voting and pairs. Each response's score is the number before its colon."""

import json
import random
import re
from collections import defaultdict
from itertools import combinations

import numpy as np
import pytest
from typer.testing import CliRunner

from sidebranch.cli.app import app
from sidebranch.evaluation.best_of_n import expected_vote
from testing import tiny

HALVES = [r"0.9: \boxed{3}", r"0.4: \boxed{\frac12}", r"0.6: so \boxed{0.5}", "0.99: <think> 3"]
FUNCTION = """
def score(completions):
    return [float((c if isinstance(c, str) else c[0]["content"]).split(":")[0]) for c in completions]
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "f.py").write_text(FUNCTION)
    tiny.write_recipe(tmp_path / "function.toml", kind="function", function="f.py:score")
    tiny.write_recipe(tmp_path / "math.toml", kind="math")

    def run(command, records, *flags, model="function"):
        (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
        arguments = [command, tmp_path / "in.jsonl", *flags, *(["--model", tmp_path / f"{model}.toml"] * bool(model))]
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        result.records = list(map(json.loads, result.stdout.splitlines()))
        return result

    return run


def sigmoids(*scores):
    return pytest.approx(sum(1 / (1 + np.exp(-score)) for score in scores))


def test_unequal_answers_stay_apart_and_one_that_never_ends_is_counted(run, monkeypatch):
    monkeypatch.setattr("sidebranch.rewards.maths.checker.SECONDS", 1)
    responses = [rf"0: \boxed{{{answer}}}" for answer in ("1,2", "(1,2)", "(2,1)", "9^{9^{9^9}}")]
    result = run("rerank", [{"prompt": "?", "responses": responses}], "--vote")
    assert "(2,1)" in result.records[0]["votes"]
    assert "1 of 4 answers took over" in result.stderr


def test_the_answer_with_the_most_weight_wins(run):
    records = [{"prompt": "?", "responses": responses} for responses in (HALVES, ["0.1: <think>", "0.2: <think>"])]
    voted, silent = run("rerank", records, "--vote").records
    assert (voted["best"], voted["ranking"]) == (HALVES[2], [3, 0, 2, 1])
    assert list(voted["votes"].items()) == [(r"\frac{1}{2}", sigmoids(0.4, 0.6)), ("3", sigmoids(0.9))]
    assert (silent["best"], silent["votes"]) == ("0.2: <think>", {})
    [by_rule] = run("rerank", [records[0] | {"answer": 3}], "--vote", model="math").records
    assert by_rule["votes"] == {"3": 1, r"\frac{1}{2}": 0}
    assert "votes" not in run("rerank", [voted], "--overwrite-fields").records[0]


def test_a_vote_resumes_only_a_vote(run, tmp_path):
    records, flags = [{"prompt": "?", "responses": ["1: 2"]}] * 2, ["--output", out := tmp_path / "out.jsonl"]
    run("rerank", records, "--vote", *flags)
    out.write_text((whole := out.read_text()).splitlines(keepends=True)[0])
    assert "flags differ" in run("rerank", records, "--resume", *flags).stderr
    assert "Resuming after 1" in run("rerank", records, "--vote", "--resume", *flags).stderr
    assert out.read_text() == whole


def test_pairs_leave_out_ties_narrow_margins_and_bad_records(run, tmp_path):
    lists = [["1: a", "5: b", "0: c"], ["1: a", "1: b"], ["1: a"], ["1: a", "1.5: b"], []]
    records = [{"id": at, "prompt": "?", "responses": each, "labels": [0] * len(each)} for at, each in enumerate(lists)]
    result = run("rerank", records, "--as-pairs", "--min-margin", 1, "--skip-bad")
    pair = {"prompt": "?", "chosen": "5: b", "rejected": "0: c", "id": 0, "score_chosen": 5, "score_rejected": 0}
    assert result.records == [pair]
    assert "record 5" in result.stderr
    assert "wrote 1 pairs; left out 3" in result.stderr
    assert [each["id"] for each in run("rerank", records[:4], "--as-pairs").records] == [0, 3]
    for name in ("old.jsonl", "old.parquet"):
        (tmp_path / name).write_text("stale")
        assert run("rerank", records[1:2], "--as-pairs", "--force", "--output", tmp_path / name).exit_code == 0
        assert b"stale" not in (tmp_path / name).read_bytes()


def test_rows_of_one_sample_make_pairs_too(run):
    rows = [{"prompt": prompt, "response": f"{n}: x"} for n, prompt in enumerate("ababa")]
    pairs = run("rerank", rows, "--as-pairs", "--group-by", "prompt").records
    assert [(p["prompt"], p["chosen"], p["rejected"]) for p in pairs] == [("a", "4: x", "0: x"), ("b", "3: x", "1: x")]
    assert "another prompt" in run("rerank", [r | {"id": 1} for r in rows[:2]], "--as-pairs", "--group-by", "id").stderr


@pytest.mark.parametrize("prompt", ["river? ", [{"role": "user", "content": "river?"}]], ids=["text", "chat"])
def test_pairs_train_in_trls_dpo_trainer_as_they_are(prompt, run, checkpoint, tmp_path):
    import datasets
    import trl

    records = [{"id": at, "prompt": prompt, "responses": ["1: no", "2: yes"], "labels": [0, 1]} for at in range(2)]
    run("rerank", records, "--as-pairs", "--output", out := tmp_path / "pairs.jsonl")
    data = datasets.Dataset.from_json(str(out), cache_dir=str(tmp_path / "cache"))
    config = trl.DPOConfig(tmp_path, max_steps=3, learning_rate=1e-2, use_cpu=True, bf16=False, save_strategy="no")
    assert trl.DPOTrainer(str(checkpoint(head=False)), args=config, train_dataset=data).train().training_loss < 0.6


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["score", "--vote"], "goes with rerank"),
        (["rerank", "--as-pairs"], "makes no pair; .* pass --group-by"),
        (["rerank", "--min-margin", "1"], "goes with --as-pairs"),
        (["rerank", "--vote", "--as-pairs"], "give one of them"),
        (["rerank", "--vote"], "record 1.*has no list of responses"),
    ],
)
def test_flags_that_cannot_go_together_are_refused(arguments, cause, run):
    result = run(arguments[0], [{"prompt": "?", "response": "1: a"}], *arguments[1:])
    assert (result.exit_code, bool(re.search(cause, result.stderr))) == (2, True)


def test_eval_labels_by_the_answer_and_shows_voting(run, tmp_path):
    records, out = [{"prompt": "?", "responses": HALVES, "meta": {"gold": "1/2"}}], tmp_path / "out.jsonl"
    flags = ["--field", "gold=meta.gold", "--answer", "gold"]
    [summary] = run("eval", records, *flags, "--output", out, "--report", tmp_path / "report.html").records
    curve = summary["best_of_n"]
    assert curve["4"] == {"reward": 0, "oracle": 1, "random": 0.5, "majority": 1, "weighted": 1}
    assert (curve["1"]["majority"], curve["2"]["majority"], curve["2"]["weighted"]) == pytest.approx((0.5, 4 / 6, 0.5))
    assert 'class="majority"' in (tmp_path / "report.html").read_text()
    [again] = run("eval", [json.loads(out.read_text())], "--scored", "--against", out, *flags, model=None).records
    assert again["best_of_n"] == again["against"]["other"]["best_of_n"] == curve
    bad = [records[0] | {"meta": {"gold": "nobody can know"}}, *records]
    assert "record 1" in (message := run("eval", bad, *flags).stderr)
    assert "cannot be parsed" in message
    assert run("eval", bad, *flags, "--skip-bad").records[0]["skipped"] == 1


@pytest.mark.parametrize(("count", "tolerance"), [(7, 1e-9), (14, 0.04)], ids=["every draw", "a sample"])
def test_the_expected_vote_is_the_mean_over_the_draws(count, tolerance):
    generator = random.Random(count)
    ballots, weights = np.array(generator.choices([-1, 0, 1, 2], k=count)), generator.choices([0, 0.5, 1], k=count)

    def vote(draw):
        totals = defaultdict(float)
        for index in (index for index in draw if ballots[index] >= 0):
            totals[ballots[index]] += weights[index]
        return np.mean([answer == 1 for answer in totals if totals[answer] == max(totals.values())] or [0])

    sizes = (1, 2, count // 2, count)
    expected = [np.mean(list(map(vote, combinations(range(count), size)))) for size in sizes]
    assert expected_vote(ballots == 1, ballots, np.array(weights), sizes) == pytest.approx(expected, abs=tolerance)


def test_a_row_with_other_tools_than_its_group_is_skipped_and_unrelated_fields_stay(run):
    rows = [{"id": 1, "prompt": "?", "response": f"{number}: x", "output": "gold"} for number in range(3)]
    rows[2]["tools"] = [{"name": "map"}]
    result = run("rerank", rows, "--as-pairs", "--group-by", "id", "--skip-bad")
    assert [(each["chosen"], each["rejected"], each["output"]) for each in result.records] == [("1: x", "0: x", "gold")]
    assert re.search("record 3.*other tools", result.stderr)

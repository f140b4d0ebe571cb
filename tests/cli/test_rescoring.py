"""`--resume` scores finished records again, so that one file never holds two rewards' scores."""

import json
import sys

import pytest

from sidebranch.cli.rescoring import Precision
from testing import tiny
from tests.cli.test_app import assert_refused
from tests.cli.test_outputs import invoke, read, write

ROWS = [{"prompt": f"river {n // 3}", "response": tiny.WORDS[n % 7] + " a" * n} for n in range(40)]
FUNCTION = """
import rescoring_helper

def reward(prompts, completions):
    return rescoring_helper.scores(prompts, completions)
"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Returns a command whose reward is a function that imports a module, which no fingerprint counts."""
    monkeypatch.setattr("sidebranch.cli.flags._BATCH_RESPONSES", 4)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "rescoring_helper", raising=False)
    (tmp_path / "rescoring_helper.py").write_text("def scores(prompts, texts): return list(map(len, texts))")
    (tmp_path / "mine.py").write_text(FUNCTION)
    (tmp_path / "mine.toml").write_text('kind = "function"\nfunction = "mine.py:reward"')
    return ["score", write(tmp_path / "in.jsonl", ROWS), "--model", "mine.toml", "--output"]


def keep_lines(path, count):
    path.write_bytes(kept := b"".join(path.read_bytes().splitlines(keepends=True)[:count]))
    return kept


def test_a_change_in_any_one_finished_score_of_a_function_is_refused(job, tmp_path, monkeypatch):
    invoke(*job, output := tmp_path / "out.jsonl")
    kept = keep_lines(output, 31)
    for changed in (0, 17, 30):
        with monkeypatch.context() as patch:
            patch.setattr(
                "rescoring_helper.scores",
                lambda _, texts, n=changed: [len(text) + (text == ROWS[n]["response"]) for text in texts],
            )
            cause = f"reward has changed: .*record {changed + 1} .*Nothing was changed.*discard.*--force"
            assert_refused(invoke(*job, output, "--resume"), cause)
        assert output.read_bytes() == kept
    assert invoke(*job, output, "--resume").exit_code == 0
    assert read(output) == [row | {"score": len(row["response"])} for row in ROWS]


def test_a_slow_function_is_not_asked_for_every_finished_record_again(job, tmp_path, monkeypatch):
    invoke(*job, output := tmp_path / "out.jsonl")
    keep_lines(output, 36)
    asked = []
    monkeypatch.setattr("sidebranch.cli.rescoring._FUNCTION_SECONDS", 0)
    monkeypatch.setattr("rescoring_helper.scores", lambda _, texts: asked.extend(texts) or list(map(len, texts)))
    assert invoke(*job, output, "--resume").exit_code == 0
    assert asked == [row["response"] for row in ROWS[30:]]


def test_a_journal_is_checked_in_the_same_way(job, tmp_path, monkeypatch):
    write(tmp_path / "in.jsonl", [*ROWS, {}])
    assert_refused(invoke(*job, "out.parquet"), "record 41")
    journal = (tmp_path / ".out.parquet.journal").read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr("rescoring_helper.scores", lambda _, texts: [0] * len(texts))
        assert_refused(invoke(*job, "out.parquet", "--resume", "--skip-bad"), "reward has changed")
    assert (tmp_path / ".out.parquet.journal").read_bytes() == journal
    assert "Resuming after 40" in invoke(*job, "out.parquet", "--resume", "--skip-bad").stderr
    assert [row["score"] for row in read(tmp_path / "out.parquet")] == [*(len(row["response"]) for row in ROWS), None]


def test_a_group_that_was_cut_is_scored_whole_again(job, tmp_path):
    (tmp_path / "rescoring_helper.py").write_text(
        "def scores(prompts, texts): return list(map(prompts.count, prompts))"
    )
    invoke(*job, output := tmp_path / "out.jsonl")
    whole = output.read_bytes()
    for count in (1, 4, 8, 38):
        keep_lines(output, count)
        assert f"Scored {40 - count} responses" in invoke(*job, output, "--resume").stderr
        assert output.read_bytes() == whole
    assert [row["score"] for row in read(output)] == [3] * 39 + [1]


def test_a_function_sees_each_of_its_groups_whole_or_the_job_is_refused(job, tmp_path):
    (tmp_path / "mine.py").write_text("def reward(completions, team): return list(map(team.count, team))")
    rows = [{"prompt": "?", "response": "a", "team": 1}] * 20
    assert [row["score"] for row in scores_of(job, rows, tmp_path)] == [20] * 20
    (tmp_path / "mine.toml").write_text('kind = "function"\nfunction = "mine.py:reward"\ngroup_column = "team"')
    rows = [{"prompt": str(n), "response": "a", "team": n // 7} for n in range(21)]
    assert [row["score"] for row in scores_of(job, rows, tmp_path)] == [7] * 21
    write(tmp_path / "in.jsonl", [*rows, rows[0]])
    assert_refused(invoke(*job, "parted.jsonl"), "record 22 .*sort the file by team")


def scores_of(job, rows, folder):
    write(folder / "in.jsonl", rows)
    invoke(*job, folder / "out.jsonl", "--force")
    return read(folder / "out.jsonl")


@pytest.mark.parametrize(("dtype", "rounding", "change"), [("float32", 5e-5, 2e-3), ("bfloat16", 0.03, 0.5)])
def test_a_models_stored_scores_may_differ_by_rounding_alone(dtype, rounding, change, job, checkpoint, tmp_path):
    line = [*job[:3], checkpoint(), "--dtype", dtype, "--output", output := tmp_path / "out.jsonl"]
    invoke(*line)
    finished = read(output)[:35]
    write(output, [row | {"score": row["score"] + change} for row in finished])
    assert_refused(invoke(*line, "--resume"), "reward has changed: .*record 1 ")
    write(output, [row | {"score": row["score"] + rounding} for row in finished])
    assert "Scored 5 responses" in invoke(*line, "--resume").stderr


def test_more_records_are_scored_again_after_a_fingerprint_of_the_older_form(job, checkpoint, tmp_path):
    line = [*job[:3], checkpoint(), "--dtype", "float32", "--output", output := tmp_path / "out.jsonl"]
    invoke(*line)
    finished = read(output)[:35]
    state = json.loads((resume_file := tmp_path / ".out.jsonl.resume").read_text())
    resume_file.write_text(older := json.dumps(state | {"reward": "0" * 64}))
    # The usual sample is every third record, which leaves out the second.
    write(output, [finished[0], finished[1] | {"score": 9}, *finished[2:]])
    assert_refused(invoke(*line, "--resume"), "reward has changed: .*record 2 ")
    assert resume_file.read_text() == older
    write(output, finished)
    assert "compared by scores alone" in invoke(*line, "--resume").stderr
    assert json.loads(resume_file.read_text()) == state


def test_a_skipped_record_stays_skipped_without_the_flag(job, tmp_path):
    write(tmp_path / "in.jsonl", [ROWS[0], {}, *ROWS[1:6]])
    invoke(*job, output := tmp_path / "out.jsonl", "--skip-bad")
    whole = output.read_bytes()
    keep_lines(output, 3)
    assert "of which 1 were skipped" in invoke(*job, output, "--resume").stderr
    assert output.read_bytes() == whole


def test_only_a_reward_that_is_known_to_run_in_float32_gets_its_tolerance(checkpoint):
    parts = {"a": {"kind": "answer"}, "b": {"kind": "scalar", "model": checkpoint(), "dtype": "bfloat16"}}
    for model, options, expected in (
        (parts["a"], {}, Precision(False, 1e-4)),
        (checkpoint(), {"device": "cpu"}, Precision(True, 1e-4)),
        ({"kind": "sum", "part": {"a": {"model": "http://server.invalid"}}}, {}, Precision(True, 1 / 16)),
        (checkpoint(), {}, Precision(True, 1 / 16)),
        ({"kind": "sum", "part": parts}, {"device": "cpu"}, Precision(True, 1 / 16)),
    ):
        assert Precision.of({"model": model} | options, is_local=False) == expected

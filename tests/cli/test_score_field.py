"""`score --score-field`, by which a second reward's scores join the first's."""

from pathlib import Path

import pytest

from testing import tiny
from tests.cli.test_app import assert_refused
from tests.cli.test_outputs import invoke, read, write

GOLDS = {"prompt": "?", "answer": "a", "other": "b"}
SHAPES = [GOLDS | {"response": "a"}, GOLDS | {"responses": ["a", "b"]}, GOLDS | {"chosen": "a", "rejected": "b"}]
SECOND = ["--score-field", "mine", "--field", "answer=other"]


@pytest.fixture(autouse=True)
def _small_batches_in_a_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("sidebranch.cli.flags._BATCH_RESPONSES", 1)
    monkeypatch.chdir(tmp_path)
    tiny.write_recipe(tmp_path / "rule.toml", kind="answer")


def score(source, output, *flags):
    result = invoke("score", source, "--model", "rule.toml", "--output", output, *flags)
    assert result.exit_code == 0, result.stderr
    return read(Path(output))


def test_a_second_reward_adds_its_own_fields_and_replaces_only_those():
    first = score(write(Path("in"), SHAPES), "first", "--explain", "--turns")
    second = score("first", "second", *SECOND, "--explain", "--turns")
    plain = [{"mine": 0}, {"mine": [0, 1]}, {"mine_chosen": 0, "mine_rejected": 1}]
    turns = [
        {"mine_turn_scores": [0]},
        {"mine_turn_scores": [[0], [1]]},
        {"mine_chosen_turn_scores": [0], "mine_rejected_turn_scores": [1]},
    ]
    for old, new, scores, turn_scores in zip(first, second, plain, turns, strict=True):
        assert all(new.pop(f"{name}_explanation") for name in scores)
        assert new == old | scores | turn_scores
    assert_refused(invoke("score", "second", "--model", "rule.toml", *SECOND), "already has mine; pass --overwrite")
    again = score("second", "again", *SECOND, "--overwrite-fields")
    assert again == [old | scores for old, scores in zip(first, plain, strict=True)]
    replaced = score("again", "replaced", "--overwrite-fields")
    assert all(new.items() >= scores.items() for new, scores in zip(replaced, plain, strict=True))


def test_a_ranking_by_the_first_reward_stays():
    invoke("rerank", write(Path("in"), SHAPES[1:2]), "--model", "rule.toml", "--output", "first")
    score("first", "second", *SECOND)
    [again] = score("second", "again", *SECOND, "--overwrite-fields")
    assert again == SHAPES[1] | {"scores": [1, 0], "ranking": [0, 1], "best": "a", "mine": [0, 1]}


def mixed_failures():
    """The four records fail under neither reward, the first, the second, and both."""
    golds = [{"answer": "a", "other": "b"}, {"other": "b"}, {"answer": "a"}, {}]
    return score(
        write(Path("in"), [{"prompt": f"{n}?", "response": "a"} | each for n, each in enumerate(golds)]),
        "first",
        "--skip-bad",
    )


def test_each_reward_keeps_its_own_line_of_the_error():
    first = mixed_failures()
    second = score("first", "second", *SECOND, "--skip-bad")
    assert [(row.get("score"), row.get("mine")) for row in second] == [(1, 0), (None, 0), (1, None), (None, None)]
    errors = [[line.partition(",")[0] for line in row.get("sidebranch_error", "").splitlines()] for row in second]
    assert errors == [[], ["in"], ["[mine] first"], ["in", "[mine] first"]]
    # A rerun under that name drops its old scores and lines, and leaves the first reward's.
    again = score("second", "again", "--score-field", "mine", "--skip-bad", "--overwrite-fields")
    assert [(row.get("score"), row.get("mine")) for row in again] == [(1, 1), (None, None), (1, 1), (None, None)]
    assert again[2] == first[2] | {"mine": 1}
    assert [line.partition(",")[0] for line in again[3]["sidebranch_error"].splitlines()] == ["in", "[mine] second"]


def test_a_job_with_no_name_keeps_the_errors_of_named_ones_and_resumes():
    mixed_failures()
    first = score("in", "named", *SECOND, "--skip-bad")
    second = score("named", output := Path("both"), "--skip-bad")
    assert second[2] == first[2] | {"score": 1}
    assert [line.partition(",")[0] for line in second[3]["sidebranch_error"].splitlines()] == ["[mine] in", "named"]
    output.write_bytes(b"".join(output.read_bytes().splitlines(keepends=True)[:3]))
    result = invoke("score", "named", "--model", "rule.toml", "--output", output, "--skip-bad", "--resume")
    assert ("after 3 records, of which 1 were skipped" in result.stderr, read(output)) == (True, second)


def test_a_job_resumes_after_any_record_under_its_own_name_only():
    mixed_failures()
    score("first", "second", "--score-field", "mine", "--skip-bad")
    flags = [*SECOND, "--skip-bad", "--overwrite-fields", "--resume"]
    score("second", output := Path("out"), *flags)
    lines = output.read_bytes().splitlines(keepends=True)
    for count, skipped in [(1, 0), (2, 0), (3, 1), (4, 2)]:
        output.write_bytes(b"".join(lines[:count]))
        result = invoke("score", "second", "--model", "rule.toml", "--output", output, *flags)
        assert f"after {count} records, of which {skipped} were skipped" in result.stderr
        assert output.read_bytes() == b"".join(lines)
    flags[1] = "yours"
    assert_refused(invoke("score", "second", "--model", "rule.toml", "--output", output, *flags), "flags differ")


def test_a_null_error_from_parquet_is_no_error():
    mixed_failures()
    score("in", "first.parquet", "--skip-bad")
    second = score("first.parquet", "second", *SECOND, "--skip-bad")
    assert ("sidebranch_error" in second[0], second[0]["score"], second[0]["mine"]) == (False, 1, 0)


@pytest.mark.parametrize("name", ["", "Response", "prompt", "answer", "other", "tools", "best", "sidebranch_error"])
def test_a_name_with_another_meaning_is_refused(name):
    line = [write(Path("in"), SHAPES), "--model", "rule.toml", "--field", "answer=other", "--overwrite-fields"]
    assert_refused(invoke("score", *line, "--score-field", name), "needs a name|has another meaning")


def test_scores_never_replace_the_responses_of_a_pair():
    source = write(Path("in"), [GOLDS | {"text_chosen": "a", "text_rejected": "b"}])
    flags = ["--field", "chosen=text_chosen", "--field", "rejected=text_rejected", "--overwrite-fields"]
    result = invoke("score", source, "--model", "rule.toml", *flags, "--score-field", "text")
    assert_refused(result, "it may write text_chosen")


def test_rerank_refuses_the_flag():
    assert_refused(invoke("rerank", "in", "--model", "rule.toml", *SECOND), "--score-field goes with score")

"""What a command refuses, in place of a wrong number or an open door."""

import gzip
import io
import json
import logging
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import sidebranch
from sidebranch import progress
from sidebranch.cli.serve import _EscapingFormatter
from testing import reference, tiny
from tests.cli.test_app import GOOD, assert_refused
from tests.cli.test_outputs import invoke, write

CLEAR = "\x1b[2J\x9b2J\x07"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SIDEBRANCH_API_KEY", raising=False)
    tiny.write_recipe(tmp_path / "rule.toml", kind="answer")


@pytest.fixture
def score(tmp_path):
    def score(records, *flags, model="rule.toml", command="score"):
        result = invoke(command, write(tmp_path / "in.jsonl", records), "--model", model, *flags)
        result.records = list(map(json.loads, result.stdout.splitlines()))
        return result

    return score


@pytest.mark.parametrize("command", ["score in", "eval in", "serve", "bench", "check", "train scalar in --output out"])
def test_a_second_model_is_an_error(command):
    assert_refused(invoke(*command.split(), "--model", "a", "--model", "b"), "--model is given 2 times")


def test_serving_beyond_loopback_needs_a_key_or_a_flag():
    """The model is missing, so a command that passes the guard ends before it listens."""
    line = ["serve", "--model", "./absent", "--port", 0]
    assert_refused(invoke(*line, "--host", "0.0.0.0"), "there is no key.*--no-api-key")
    for flags in (["--host", "0.0.0.0", "--no-api-key"], ["--host", "0.0.0.0", "--api-key", "k"], []):
        assert_refused(invoke(*line, *flags), "no such folder")


@pytest.mark.parametrize("command", ["score", "rerank", "eval", "serve", "bench", "check", "train scalar"])
def test_help_offers_a_url_only_where_one_works(command):
    shown = invoke(*command.split(), "--help").stdout
    assert ("URL" in shown, "--timeout" in shown) == (command in ("score", "rerank", "eval", "bench"),) * 2


def test_no_escape_code_reaches_standard_error(score, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(
        "import warnings\ndef reward(completions):\n    warnings.warn(*completions)\n    raise ValueError(*completions)"
    )
    (tmp_path / "mine.toml").write_text('kind = "function"\nfunction = "mine.py:reward"')
    progress.print_traceback(ValueError(CLEAR))
    logged = _EscapingFormatter().format(logging.makeLogRecord({"msg": CLEAR}))
    texts = [
        *score([GOOD | {"response": CLEAR}], model="mine.toml").stderr.splitlines(),
        capsys.readouterr().err,
        logged,
    ]
    assert len(texts) == 4
    for text in texts:
        assert (r"\x1b[2J\x9b2J\x07" in text, text.strip().isprintable()) == (True, True)


def test_a_records_system_is_read_by_a_model(score, checkpoint):
    chat = [{"role": "system", "content": "blue"}, {"role": "user", "content": "river?"}]
    expected = reference.scalar_scores(checkpoint(), [chat, "river?"], ["yes"] * 2).tolist()
    records = [GOOD | {"system": "blue"}, GOOD | {"system": None}]
    found = score(records, "--dtype", "float32", model=checkpoint()).records
    assert [record["score"] for record in found] == pytest.approx(expected, abs=1e-4)
    [unread] = score(records[:1], "--dtype", "float32", "--field", "system=''", model=checkpoint()).records
    assert unread["score"] == pytest.approx(expected[1], abs=1e-4)


def test_images_are_refused_where_the_reward_reads_the_prompt(score, checkpoint, tmp_path):
    records = [
        {"prompt": "?", "chosen": "a", "rejected": "b", "answer": "a", "images": each} for each in ([], ["a.png"])
    ]
    assert [record["score_chosen"] for record in score(records).records] == [1, 1]
    for command in ("score", "eval"):
        assert_refused(score(records, model=checkpoint(), command=command), "record 2 .*has images")
    assert_refused(invoke("train", "scalar", "in.jsonl", "--model", checkpoint(), "--output", "out"), "has images")
    assert score(records, "--field", "images=''", model=checkpoint()).exit_code == 0


@pytest.mark.parametrize("name", ["tools", "chat_template_kwargs"])
def test_damaged_json_in_a_variable_is_refused(name, score):
    assert_refused(score([GOOD | {"answer": "a", name: '[{"name": "map"'}]), f"record 1 .*its {name} cell must be JSON")


def test_stored_scores_are_evaluated_whatever_else_their_records_hold(tmp_path):
    record = {"prompt": "?", "chosen": "a", "rejected": "b", "score_chosen": 1, "score_rejected": 0}
    path = write(tmp_path / "in.jsonl", [record | {"tools": '[{"name"', "images": ["a.png"]}])
    assert json.loads(invoke("eval", path, "--scored").stdout)["accuracy"] == 1


def test_a_tables_list_of_numbers_is_an_answer_only_once_the_user_says_how(tmp_path):
    (tmp_path / "in.csv").write_text('responses,answer\n"[""4"", ""[4, 5]""]","[4, 5]"\n')
    line = ["score", "in.csv", "--model", "rule.toml"]
    assert_refused(invoke(*line), r"may be one answer or several.*'answer=\[answer\]'.*'answer=answer\[\]'")
    assert_refused(invoke("eval", *line[1:], "--answer", "answer"), "may be one answer or several")
    for mapping, scores in (("answer=[answer]", [0, 1]), ("answer=answer[]", [1, 0])):
        assert json.loads(invoke(*line, "--field", mapping).stdout)["scores"] == scores
        summary = json.loads(invoke("eval", *line[1:], "--answer", "answer", "--field", mapping).stdout)
        assert summary["best_of_n"]["2"]["reward"] == 1


@pytest.mark.parametrize("place", ["alone", "in a sum", "on a server"])
@pytest.mark.parametrize("kind", ["answer", "math"])
def test_so_is_one_in_a_column_of_another_name(kind, place, tmp_path, serve):
    (tmp_path / "in.csv").write_text('responses,Gold\n"[""4"", ""6""]","[4, 5]"\n')
    keys = {"kind": kind, "column": "Gold"}
    model = tiny.write_recipe(tmp_path / "r.toml", **{"kind": "sum", "part": {"a": keys}} if "sum" in place else keys)
    line = ["score", "in.csv", "--model", serve(sidebranch.load(model)).url if "server" in place else model]
    assert_refused(invoke(*line), r"may be one answer or several.*'Gold=Gold\[\]'")
    assert json.loads(invoke(*line, "--field", "Gold=Gold[]").stdout)["scores"] == [1, 0]


@pytest.mark.parametrize(
    ("texts", "old"),
    [
        ({"response": "a"}, {"score": 9, "rank": 3, "score_explanation": {}}),
        (
            {"responses": ["a"]},
            {"scores": [9], "ranking": [0], "best": "a", "votes": {"a": 1}, "scores_explanation": []},
        ),
        ({"chosen": "a", "rejected": "b"}, {"score_chosen": 9, "score_rejected": 9, "meetings": [[0.5]]}),
    ],
)
def test_every_field_that_came_from_the_old_scores_goes(texts, old, score):
    record = texts | {"answer": "a"}
    assert score([record | old], "--overwrite-fields").records == score([record]).records
    [skipped] = score([texts | old], "--overwrite-fields", "--skip-bad").records
    assert skipped.keys() == {*texts, "sidebranch_error"}


def test_the_users_own_rank_and_votes_stay(score):
    records = [
        {"response": "a", "answer": "a", "rank": 3},
        {"responses": ["a"], "answer": "a", "scores": [], "votes": 7},
    ]
    assert score(records, "--overwrite-fields").records == [records[0] | {"score": 1}, records[1] | {"scores": [1]}]


def as_parquet(count):
    empty = pa.ListArray.from_arrays(pa.repeat(pa.scalar(0, pa.int32()), count + 1), pa.array([], pa.int8()))
    pq.write_table(pa.table({"responses": pa.ListArray.from_arrays([0, count], empty)}), file := io.BytesIO())
    return file.getvalue()


def as_call(calls):
    return b'{"prompt": "a", "response": [{"role": "assistant", "tool_calls": ' + calls + b"}]}"


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("in.jsonl", lambda: b'{"response": "a", "x": [' + b"[]," * 20_000_000 + b"[]]}"),
        ("in.json", lambda: b'[{"response": "a", "x": [' + b"0.1,\n" * 10_000_000 + b"1]}]"),
        ("in.csv", lambda: b'prompt,responses\na,"[' + b"[]," * 20_000_000 + b'[]]"'),
        ("in.tsv", lambda: b"prompt\tresponses\na\t[" + b"1 " * 20_000_000 + b"]"),
        ("in.parquet", lambda: as_parquet(3_000_000)),
        ("in.jsonl", lambda: as_call(b'[{"name": "f", "arguments": "[' + b"[]," * 3_000_000 + b'[]]"}]')),
        ("in.jsonl", lambda: as_call(b'"[' + b"[]," * 3_000_000 + b'[]]"')),
    ],
)
def test_a_small_file_of_very_many_values_is_refused_quickly(name, make, tmp_path):
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(make(), 1))
    started = time.process_time()
    assert_refused(invoke("score", f"{name}.gz", "--model", "rule.toml"), "record 1.*limit of 1,048,576 lists")
    assert time.process_time() - started < 8


def test_brackets_and_commas_in_a_text_are_no_values(score):
    assert score([{"response": "a", "answer": "a", "log": '\\"[{,' * 1_100_000}]).records[0]["score"] == 1

"""`score --turns` adds each response's scores after every assistant turn."""

import csv
import json

import pyarrow.parquet as pq
import pytest

import sidebranch
from sidebranch.api.records import Scored
from sidebranch.cli import pipeline
from sidebranch.cli.terminal import TableOutput
from sidebranch.data.record import Record
from sidebranch.data.tasks import OutputOptions, read_task
from testing import tiny
from tests.cli.test_app import assert_refused
from tests.cli.test_outputs import invoke, read, write
from tests.rewards.odd_rows import LONG
from tests.rewards.test_turns import ROLLOUTS, TOLERANCE, asked, result, said

RIGHT_AT_LAST, TEXT, RIGHT_AT_FIRST = [said("Let me see."), *ROLLOUTS[0][1:]], *ROLLOUTS[1:3]
RECORDS = [{"prompt": f"{n}?", "response": [RIGHT_AT_LAST, TEXT][n % 2], "answer": "4"} for n in range(6)]
RIGHT = [[0, 0, 1], [1]] * 3
COMMAND = ("score", "in.jsonl", "--model", "rule.toml")


@pytest.fixture(autouse=True)
def _small_batches_in_a_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("sidebranch.cli.flags._BATCH_RESPONSES", 2)
    monkeypatch.chdir(tmp_path)
    tiny.write_recipe(tmp_path / "rule.toml", kind="answer")
    write(tmp_path / "in.jsonl", RECORDS)


def printed(*arguments):
    outcome = invoke(*arguments)
    assert outcome.exit_code == 0, outcome.output
    return list(map(json.loads, outcome.stdout.splitlines()))


@pytest.mark.parametrize("is_served", [False, True])
def test_each_response_field_gains_its_turns_and_keeps_its_score(is_served, scalar, checkpoint, serve, tmp_path):
    first, last, ends_in_a_question = RIGHT_AT_LAST, TEXT, RIGHT_AT_FIRST
    shapes = [{"response": ends_in_a_question}, {"responses": [first, last]}, {"chosen": first, "rejected": last}]
    write(tmp_path / "in.jsonl", [{"prompt": "river?"} | shape for shape in shapes])
    command = ("score", "in.jsonl", "--model", serve(scalar).url if is_served else checkpoint(), "--explain")
    one, listed, pair = found = printed(*command, "--turns")
    turns = [one["turn_scores"], *listed["turn_scores"], pair["turn_scores_chosen"], pair["turn_scores_rejected"]]
    right = scalar.score_turns("river?", [ends_in_a_question, first, last, first, last])
    assert turns == [pytest.approx(values.tolist(), abs=TOLERANCE, rel=0) for values in right]
    assert one["score"] == pytest.approx(scalar.score("river?", [ends_in_a_question])[0], abs=TOLERANCE, rel=0)
    assert one["score"] != one["turn_scores"][-1]
    for record, plain in zip(found, printed(*command), strict=True):
        assert list(plain) == [name for name in record if not name.startswith("turn_scores")]


def test_a_table_is_read_and_parquet_is_written_with_lists_of_numbers(tmp_path):
    with (tmp_path / "in.csv").open("w") as file:
        csv.writer(file).writerows([["prompt", "response", "answer"], ["?", json.dumps(RIGHT_AT_LAST), "4"]])
    assert invoke("score", "in.csv", "--model", "rule.toml", "--turns", "--output", "out.parquet").exit_code == 0
    column = pq.read_table("out.parquet")["turn_scores"]
    assert (str(column.type.value_type), column.to_pylist()) == ("double", [[0, 0, 1]])


def test_a_whole_chat_is_divided_by_mapping_its_messages(tmp_path):
    write(tmp_path / "in.jsonl", [{"messages": [asked("?"), *RIGHT_AT_LAST], "answer": "4"}])
    [record] = printed(*COMMAND, "--turns", "--field", "prompt=messages[:1]", "--field", "response=messages[1:]")
    assert record["turn_scores"] == [0, 0, 1]


def test_a_bad_turn_is_named_or_skipped_or_warned_of(checkpoint, tmp_path):
    long = {"prompt": "?", "responses": ["a", [said("a"), result(LONG), said("b")]]}
    write(tmp_path / "in.jsonl", [RECORDS[0], long, RECORDS[1]])
    command = ("score", "in.jsonl", "--model", checkpoint(), "--max-length", 400, "--turns")
    failed = invoke(*command)
    assert (failed.exit_code, len(failed.stdout.splitlines())) == (2, 1)
    first, bad, last = printed(*command, "--skip-bad")
    assert (len(first["turn_scores"]), "turn_scores" in bad, len(last["turn_scores"])) == (3, False, 1)
    assert bad["sidebranch_error"].startswith("in.jsonl, record 2 (line 2), responses[1]: with its prompt")
    assert bad["sidebranch_error"].endswith("(turn 1)")
    assert bad["sidebranch_error"] in failed.stderr
    warned = " ".join(invoke(*command, "--overflow", "truncate").stderr.split())
    assert "truncated 1 of 3 responses" in warned
    assert "(first in in.jsonl, record 2 (line 2), responses[1], at turn 1)" in warned


def test_earlier_turn_scores_are_replaced_only_on_request_and_never_left_stale(tmp_path):
    write(tmp_path / "in.jsonl", [RECORDS[0] | {"turn_scores": [9]}])
    assert_refused(invoke(*COMMAND, "--turns"), "already has turn_scores; pass --overwrite-fields")
    assert printed(*COMMAND)[0]["turn_scores"] == [9]
    write(tmp_path / "in.jsonl", [RECORDS[0] | {"score": 9, "turn_scores": [9]}])
    assert printed(*COMMAND, "--turns", "--overwrite-fields")[0]["turn_scores"] == [0, 0, 1]
    assert "turn_scores" not in printed(*COMMAND, "--overwrite-fields")[0]


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_a_job_resumes_with_its_turns_and_only_with_them(name, tmp_path, monkeypatch):
    def write_and_stop(self, results, write=pipeline.ScoringPipeline._write):
        write(self, results)
        raise sidebranch.InputError("stopped")

    with monkeypatch.context() as patch:
        patch.setattr(pipeline.ScoringPipeline, "_write", write_and_stop)
        assert_refused(invoke(*COMMAND, "--turns", "--output", name), "stopped")
    assert_refused(invoke(*COMMAND, "--output", name, "--resume"), "the command or its flags differ")
    assert "Resuming after 2 records" in invoke(*COMMAND, "--turns", "--output", name, "--resume").stderr
    assert [record["turn_scores"] for record in read(tmp_path / name)] == RIGHT


def test_a_terminal_shows_a_row_for_each_turn(capsys):
    task = read_task(Record(RECORDS[0], "line 1", 0))
    TableOutput(OutputOptions(turns=True)).write([Scored(task, [1.0], [], turn_scores=[[0.25, 0.5, 1.0]])])
    assert "turn 1 0.5000 a light" in " ".join(capsys.readouterr().out.split())


def test_a_comparison_and_rerank_are_refused(checkpoint, tmp_path):
    tiny.write_recipe(tmp_path / "compare.toml", kind="compare", model=checkpoint(head=False), min_mass=0)
    assert_refused(invoke("score", "in.jsonl", "--model", "compare.toml", "--turns"), "cannot score turns")
    assert_refused(invoke("rerank", *COMMAND[1:], "--turns"), "--turns goes with score")

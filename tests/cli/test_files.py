"""Records of every kind through the commands: template variables, rules, groups, and the formats of an output."""

import gzip
import json

import datasets
import pandas
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from typer.testing import CliRunner

from sidebranch.cli.app import app
from testing import reference, tiny
from tests.cli.test_app import assert_refused
from tests.data.test_published_shapes import calling, turn

RECORDS = [{"id": number, "prompt": "river?", "response": word} for number, word in enumerate(tiny.WORDS[:7])]
TEMPLATE = (
    "{{ tools | tojson if tools }}{{ mood }}{% for turn in messages %}{{ turn.role }}: {{ turn.content }}"
    "{% for call in turn.tool_calls or [] %}{{ call.function | tojson }}{% endfor %} {% endfor %}."
)


@pytest.fixture
def write(tmp_path):
    def write(records):
        (tmp_path / "in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        return tmp_path / "in.jsonl"

    return write


@pytest.fixture
def run(checkpoint):
    def run(command, file, *flags, model=None):
        arguments = [command, file, "--model", model or checkpoint(), "--dtype", "float32", *flags]
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        result.records = lines(result.stdout)
        return result

    return run


@pytest.fixture
def right(checkpoint):
    """Returns what transformers gives for some responses to one prompt."""
    return lambda prompt, *texts: pytest.approx(
        reference.scalar_scores(checkpoint(), [prompt] * len(texts), list(texts)).tolist(), abs=1e-4
    )


@pytest.fixture
def rule(tmp_path):
    return tiny.write_recipe(tmp_path / "answer.toml", kind="answer")


def lines(text):
    return list(map(json.loads, text.splitlines()))


def test_tools_and_variables_are_rendered_alike_from_json_and_parquet_and_by_eval(run, write, checkpoint, tmp_path):
    def record(name, mood):
        tools = [{"type": "function", "function": {"name": "map", "parameters": {name: {"type": "string"}}}}]
        pair = {"chosen": [calling(**{name: "a"})], "rejected": [turn("assistant", "no")]}
        return {"prompt": [turn("user", "river?")], **pair, "tools": tools, "chat_template_kwargs": mood}

    records = [record("town", {"mood": "blue"}), record("zoom", None)]
    model, tokenizer = (
        kind.from_pretrained(checkpoint()) for kind in (AutoModelForSequenceClassification, AutoTokenizer)
    )

    def expected(record, side):
        options = {"tools": record["tools"], "chat_template": TEMPLATE, **(record["chat_template_kwargs"] or {})}
        ids = tokenizer.apply_chat_template(record["prompt"] + record[side], return_dict=False, **options)
        return pytest.approx(model.float()(torch.tensor([ids])).logits.item(), abs=1e-4)

    scored = [each | {f"score_{side}": expected(each, side) for side in ("chosen", "rejected")} for each in records]
    pandas.DataFrame(records).to_parquet(tmp_path / "in.parquet")
    assert run("score", write(records), "--chat-template", TEMPLATE).records == scored
    assert run("score", tmp_path / "in.parquet", "--chat-template", TEMPLATE).records == scored
    run("eval", tmp_path / "in.parquet", "--chat-template", TEMPLATE, "--output", tmp_path / "out.jsonl")
    assert lines((tmp_path / "out.jsonl").read_text()) == scored


def test_a_job_warns_once_of_tools_that_are_no_schemas(run, write, right, monkeypatch):
    monkeypatch.setattr("sidebranch.cli.flags._BATCH_RESPONSES", 1)
    result = run("score", write([{"prompt": prompt, "response": "yes", "tools": "a saw"} for prompt in "abc"]))
    assert [result.records[0]["score"]] == right("a", "yes")
    assert result.stderr.count("warning") == 1


def test_a_draw_is_scored_and_counted_but_is_in_no_accuracy(run, write, right):
    pair = {"context": [turn("user", "river?")], "response1": "no", "response2": "yes"}
    path = write([pair | {"overall_preference": 1}, pair | {"overall_preference": 0}])
    result = run("score", path)
    (yes, no), draw = ([record["score_chosen"], record["score_rejected"]] for record in result.records)
    assert ([yes, no], draw) == (right("river?", "yes", "no"), right("river?", "no", "yes"))
    assert "1 records are draws" in result.stderr
    [summary] = run("eval", path).records
    assert [summary[key] for key in ("records", "pairs", "draws", "accuracy")] == [1, 1, 1, yes > no]


def test_a_rule_needs_no_prompt_and_takes_a_list_of_answers(run, write, rule):
    path = write([{"responses": ["four", "4.10", "5"], "answer": ["Four", 4.1]}, {"response": "a", "answer": "b"}])
    result = run("score", path, model=rule)
    assert [result.records[0]["scores"], result.records[1]["score"]] == [[1, 1, 0], 0]
    assert_refused(run("score", path), "record 1 .*needs prompt")
    path = write([{"chosen": "blue sea", "rejected": "blue sky", "answer": "blue sea"}])
    assert run("eval", path, model=rule).records[0]["accuracy"] == 1
    assert_refused(run("eval", path), "record 1 .*needs prompt")


def test_an_implicit_prompt_is_scored_and_its_output_can_be_compared_with(run, write, right, tmp_path):
    path = write([{"chosen": "river? yes", "rejected": "river? no"}])
    run("eval", path, "--output", tmp_path / "out.jsonl")
    [record] = lines((tmp_path / "out.jsonl").read_text())
    assert [record["score_chosen"], record["score_rejected"]] == right("river?", " yes", " no")
    assert run("eval", path, "--against", tmp_path / "out.jsonl").records[0]["against"]["difference"]["accuracy"] == 0


def test_nested_candidates_are_ranked(run, write, right):
    record = {"job": {"ask": "river?"}, "tries": [{"by": "a", "out": "no"}, {"by": "b", "out": "yes"}]}
    [ranked] = run("rerank", write([record]), "--field", "prompt=job.ask", "--field", "responses=tries[].out").records
    best = ranked["scores"].index(max(ranked["scores"]))
    assert ranked == record | {
        "scores": right("river?", "no", "yes"),
        "ranking": [best, 1 - best],
        "best": ["no", "yes"][best],
    }


@pytest.fixture
def group(run, write):
    return lambda records, field, *flags, model=None: run(
        "rerank", write(records), "--group-by", field, *flags, model=model
    )


def test_rows_are_ranked_within_their_group_wherever_they_lie(group, right, monkeypatch):
    monkeypatch.setattr("sidebranch.cli.flags._BATCH_RESPONSES", 1)
    rows = [record | {"of": {"n": [1, "1", 1.0][record["id"] % 3]}} for record in RECORDS]
    ranked = group(rows, "of.n").records
    assert [row["score"] for row in ranked] == right("river?", *(row["response"] for row in rows))
    for given, row in zip(rows, ranked, strict=True):
        better = [other for other in ranked if other["of"] == row["of"] and other["score"] > row["score"]]
        assert row == given | {"score": row["score"], "rank": len(better)}


def test_ties_keep_their_order_and_a_skipped_row_takes_no_rank(group, rule):
    rows = [{"ID": 1, "response": text, "answer": "a"} for text in "baab"]
    rows[1:1] = [{"ID": 1, "response": "a"}, {"response": "a", "answer": "a"}, {"ID": 1, "responses": ["a"]}]
    ranked = group(rows, "id", "--skip-bad", model=rule).records
    assert [row.get("rank") for row in ranked] == [2, None, None, None, 0, 1, 3]
    for row, cause in zip(ranked[1:], ("needs the column", "no value in 'id'", "each have one response"), strict=False):
        assert cause in row["sidebranch_error"]


def test_grouping_writes_nothing_unless_every_row_has_its_score(group, rule, tmp_path):
    good, output = {"id": 1, "response": "a", "answer": "a"}, tmp_path / "out.jsonl"
    for rows, flags, cause in (
        ([good, {"id": 1, "response": "a"}], [], "record 2 .*needs the column"),
        ([good | {"rank": 3}], ["--force"], "already has rank"),
    ):
        assert_refused(group(rows, "id", "--output", output, *flags, model=rule), cause)
    assert not output.exists()


def test_parquet_output_opens_in_pandas_and_datasets(run, write, tmp_path, monkeypatch):
    monkeypatch.setattr("sidebranch.cli.flags._BATCH_RESPONSES", 1)
    path, output = write([*RECORDS, {"id": 9}]), tmp_path / "out.parquet"
    expected = run("score", path, "--skip-bad", "--explain").records
    run("score", path, "--skip-bad", "--explain", "--output", output)
    loaded = datasets.Dataset.from_parquet(str(output), cache_dir=str(tmp_path / "cache"))
    for record in expected[:-1]:  # `datasets` rounds the last digit of a number inside JSON.
        record["score_explanation"]["score"] = pytest.approx(record["score"], rel=1e-12)
    assert [{key: value for key, value in row.items() if value is not None} for row in loaded] == expected
    assert pandas.read_parquet(output)["score"][:-1].tolist() == [record["score"] for record in expected[:-1]]
    assert_refused(run("score", path, "--output", output, "--resume"), "no job on it is unfinished")
    assert_refused(run("score", path, "--output", tmp_path / "out.csv.gz"), "never written as .csv.gz")


def test_gzip_output_resumes_from_any_byte_even_for_a_folder(run, rule, tmp_path, monkeypatch):
    monkeypatch.setattr("sidebranch.cli.flags._BATCH_RESPONSES", 2)
    rows = [{"prompt": str(number), "response": "a", "answer": "ab"[number % 2]} for number in range(7)]
    folder, output = tmp_path / "data", tmp_path / "out.jsonl.gz"
    datasets.Dataset.from_list(rows).save_to_disk(folder, num_shards=2)
    run("score", folder, "--output", output, model=rule)
    whole, left = output.read_bytes(), set()
    assert pandas.read_json(output, lines=True)["score"].tolist() == [1, 0, 1, 0, 1, 0, 1]
    for cut in (*(whole[:size] for size in range(0, len(whole), 31)), whole[:-1], whole + b"\0\0\0"):
        output.write_bytes(cut)
        left.add(run("score", folder, "--output", output, "--resume", model=rule).stderr.partition("Scored ")[2][0])
        assert output.read_bytes() == whole or cut.startswith(whole)
    assert left == set("75310")
    assert_refused(run("score", folder, "--output", next(folder.glob("*.arrow"))), "overwrite the input")
    datasets.Dataset.from_list([*rows[:-1], rows[1]]).save_to_disk(folder, num_shards=2)
    assert_refused(run("score", folder, "--output", output, "--resume", model=rule), "input has changed")


@pytest.mark.parametrize("name", ["out.json.gz", "out.jsonl.gz", "out.parquet"])
def test_what_eval_writes_in_any_format_evaluates_alike(name, run, write, tmp_path):
    styled = {"prompt": "river?", "chosen": tiny.WORDS[:3], "rejected": tiny.WORDS[3:6], "domain": "chat"}
    records = [
        styled,
        {"prompt": "a", "chosen": "b", "rejected": "c"},
        {"prompt": "a", "responses": ["b"], "labels": [1]},
    ]
    [summary] = run("eval", write(records), "--output", tmp_path / name).records
    del summary["cost"]
    assert lines(CliRunner().invoke(app, ["eval", str(tmp_path / name), "--scored"]).stdout) == [summary]
    if name == "out.json.gz":
        assert len(json.loads(gzip.decompress((tmp_path / name).read_bytes()))) == 3

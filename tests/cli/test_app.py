import inspect
import json
import os
import pty
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
import typer
from typer.testing import CliRunner

import sidebranch
from sidebranch.cli.app import app
from sidebranch.cli.terminal import TableOutput
from sidebranch_kernels import processor
from testing import reference, tiny

GOOD = {"prompt": "river?", "response": "yes"}
USER, ASSISTANT = {"role": "user", "content": "river?"}, {"role": "assistant", "content": "yes"}
COMMAND = [sys.executable, "-m", "sidebranch"]


@pytest.fixture
def run(checkpoint, tmp_path):
    def run(command, records, *flags, model=None):
        lines = [record if isinstance(record, str) else json.dumps(record) for record in records]
        (tmp_path / "in.jsonl").write_text("\n".join(lines))
        arguments = [command, tmp_path / "in.jsonl", "--model", model or checkpoint(), "--dtype", "float32", *flags]
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        result.records = [json.loads(line) for line in result.stdout.splitlines()]
        return result

    return run


@pytest.fixture
def right(checkpoint):
    """Returns what transformers gives for a response to the prompt of these tests."""
    return lambda response: pytest.approx(reference.scalar_scores(checkpoint(), ["river?"], [response])[0], abs=1e-4)


def assert_refused(result, cause):
    assert result.exit_code == 2
    [line] = result.stderr.splitlines()
    assert re.search(cause, line), line


def test_each_shape_of_record_comes_back_whole_with_its_scores(run, right):
    yes, no = right("yes"), right("no")
    cases = [
        (GOOD | {"id": 2**70, "note": {"odd": "\ud800\u2028"}}, {"score": yes}),
        ({"messages": [USER, ASSISTANT]}, {"score": yes}),
        ({"prompt": [USER], "responses": ["no", [ASSISTANT]]}, {"scores": [no, yes]}),
        ({"prompt": "river?", "chosen": [ASSISTANT], "rejected": "no"}, {"score_chosen": yes, "score_rejected": no}),
        (
            {"prompt": "river?", "chosen": ["yes"], "rejected": ["no", "yes"]},
            {"score_chosen": [yes], "score_rejected": [no, yes]},
        ),
        ({"prompt": "river?", "response": [USER, ASSISTANT]}, {"score": yes}),
        (GOOD | {"chosen": None, "rejected": None}, {"score": yes}),
        ({"Prompt": "river?", " RESPONSE": "yes"}, {"score": yes}),
    ]
    result = run("score", [record for record, _ in cases])
    assert result.records == [record | added for record, added in cases]
    assert re.fullmatch(r"Scored 12 responses of 8 records .*responses/s.*\d+% saved.*\n", result.stderr)


@pytest.mark.skipif(not processor.suits(torch.device("cpu"), torch.float32), reason="it needs the Numba kernels")
@pytest.mark.parametrize(
    ("has_instructions", "flags", "is_mentioned"),
    [
        (True, [], True),
        (False, [], False),
        (True, ["--dtype", "bfloat16"], False),
        (True, ["--backend", "transformers"], False),
    ],
)
def test_the_closing_line_mentions_bfloat16_where_it_is_faster(has_instructions, flags, is_mentioned, run, monkeypatch):
    monkeypatch.setattr(processor, "has_bfloat16_instructions", lambda: has_instructions)
    result = run("score", [GOOD], "--device", "cpu", *flags)
    assert result.stderr.endswith(
        "saved; --dtype bfloat16 is faster on this processor\n" if is_mentioned else "saved\n"
    )


def test_a_number_is_scored_and_written_as_it_was_read(run, right):
    line = '{"prompt": "river?", "responses": [42, 4.10], "more": {"time": 1700000000.123456789, "size": [1e400]}'
    result = run("score", [line + "}"])
    assert result.records[0]["scores"] == [right("42"), right("4.10")]
    assert result.stdout.startswith(line)


def test_rerank_adds_the_ranking_and_the_best(run, checkpoint):
    responses = ["yes", "no", "maybe", "no", "yes", "maybe"]
    scores = reference.scalar_scores(checkpoint(), ["river?"] * 6, responses)
    [record] = run("rerank", [{"prompt": "river?", "responses": responses}]).records
    assert record["ranking"] == sorted(range(6), key=lambda index: (-scores[index], index))
    assert record["best"] == responses[scores.argmax()]


def test_explanations_mirror_the_score_fields(run):
    [record] = run("score", [{"prompt": "river?", "chosen": "yes", "rejected": ["no", "a"]}], "--explain").records
    assert record["score_chosen_explanation"] == {
        "score": record["score_chosen"],
        "parts": {},
        "texts": {},
        "token_ids": {"reward": reference.chat_ids(tiny.make_tokenizer(), "river?", "yes")},
    }
    assert [item["score"] for item in record["score_rejected_explanation"]] == record["score_rejected"]


def test_a_records_other_fields_are_its_columns(run, tmp_path):
    path = tiny.write_recipe(tmp_path / "answer.toml", kind="answer")
    records = ['{"prompt": "?", "responses": ["4.1", "5"], "Answer": 4.10}', GOOD | {"answer": "YES"}, GOOD]
    result = run("score", records, model=path)
    assert [result.records[0]["scores"], result.records[1]["score"]] == [[1, 0], 1]
    assert_refused(result, "record 3 .*needs the column 'answer'")
    assert run("score", records[:2], model=path).stderr.startswith("Scored 3 responses of 2 records")


def test_order_holds_across_batches(run, right, monkeypatch):
    monkeypatch.setattr("sidebranch.cli.flags._BATCH_RESPONSES", 2)
    records = [GOOD | {"response": word} for word in tiny.WORDS[:5]]
    assert run("score", records).records == [record | {"score": right(record["response"])} for record in records]


def test_an_existing_score_is_replaced_only_on_request(run, right):
    assert_refused(run("score", [GOOD | {"score": 1}]), "record 1 .*already has score.*--overwrite-fields")
    assert run("score", [GOOD | {"score": 1}], "--overwrite-fields").records == [GOOD | {"score": right("yes")}]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("{oops", "not valid JSON"),
        ({"question": "a", "response": "b"}, "needs prompt .*'question'"),
        ({"prompt": "a", "chosen": "b"}, "chosen and rejected"),
        (GOOD | {"responses": ["b"]}, "exactly one of"),
        ({"prompt": "a", "responses": "b"}, "responses must be a list"),
        ({"prompt": "a", "responses": []}, "empty list"),
        ({"prompt": "a", "responses": ["b", None]}, r"responses\[1\] must be a string"),
        ({"prompt": "a", "response": True}, "not bool"),
        ({"prompt": "a", "response": ["b", "c"]}, "use responses"),
        ({"Prompt": "a", "PROMPT": "b", "response": "c"}, "both 'Prompt' and 'PROMPT'"),
        ({"messages": [ASSISTANT, USER]}, "end in an assistant turn"),
        ({"prompt": "a", "chosen": "b", "rejected": ["c", "a " * 2000]}, r"rejected\[1\]: .*max_length is 1024"),
    ],
)
def test_a_bad_record_stops_the_job_and_those_before_it_are_kept(bad, cause, run):
    result = run("score", [GOOD, bad, GOOD])
    assert_refused(result, rf"in\.jsonl, record 2 \(line 2\).*{cause}")
    assert [set(record) for record in result.records] == [{*GOOD, "score"}]


def test_truncation_is_counted(run):
    result = run("score", [GOOD, GOOD | {"response": "a " * 2000}], "--overflow", "truncate")
    assert len(result.records) == 2
    assert "warning: truncated 1 of 2" in result.stderr
    assert "; 1 truncated" in result.stderr


def test_a_failed_start_leaves_the_output_alone(run, checkpoint, tmp_path):
    output = tmp_path / "out.jsonl"
    output.write_text("earlier results")
    assert_refused(run("score", [GOOD], "--force", "--output", output, model=tmp_path / "absent"), "no such folder")
    assert_refused(run("score", [GOOD], "--force", "--output", output, model=checkpoint(head=False)), "no reward head")
    assert_refused(run("score", ["{oops"], "--force", "--output", output), "not valid JSON")
    assert output.read_text() == "earlier results"
    assert run("score", [GOOD], "--force", "--output", output).stdout == ""
    assert set(json.loads(output.read_text())) == {*GOOD, "score"}


def test_an_output_that_cannot_be_used_is_refused(run, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "in.jsonl")
    assert_refused(run("score", [GOOD], "--output", tmp_path / "link"), "overwrite the input")
    assert_refused(run("score", [GOOD], "--output", tmp_path / "absent" / "out"), "cannot write there")
    assert_refused(run("score", [GOOD], "--output", tmp_path / "out.parquet.gz"), "never written as .parquet.gz")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_one_line_and_status_1(run):
    result = run("score", [GOOD], "--output", "/dev/full")
    assert (result.exit_code, result.stderr) == (
        1,
        "sidebranch: stopped: cannot write /dev/full: No space left on device\n",
    )


def test_a_missing_file_is_named(checkpoint):
    assert_refused(
        CliRunner().invoke(app, ["score", "absent.json", "--model", str(checkpoint())]), "absent.json: No such"
    )


def test_each_argument_of_load_is_a_flag():
    flags = {flag.name for flag in typer.main.get_command(app).commands["check"].params}
    own = {"file", "file_format", "field", "prompts", "json", "force"}
    assert flags - own == inspect.signature(sidebranch.load).parameters.keys()


def test_a_flag_overrides_a_recipe_only_if_it_is_given(run, recipe, checkpoint):
    path = recipe(kind="scalar", model=checkpoint(), max_length=30, overflow="truncate")
    long = [GOOD | {"response": "a " * 100}]
    assert "; 1 truncated" in run("score", long, model=path).stderr
    assert_refused(run("score", long, "--overflow", "error", model=path), "max_length is 30")


def test_a_structural_explanation_shows_each_branch_and_names_the_weakest(run, structural, monkeypatch):
    path = structural(trained=False)
    result = run("score", [GOOD], "--explain", model=path)
    explanation = result.records[0]["score_explanation"]
    assert explanation["weakest"] == min(explanation["parts"], key=explanation["parts"].get)
    assert re.match(
        r"sidebranch: warning: .*never trained on branch texts.*\nScored .*; generated \d+.*\n", result.stderr
    )

    monkeypatch.setattr("sidebranch.cli.score.JsonOutput", lambda _, options: TableOutput(options))
    result = CliRunner().invoke(app, ["score", str(path.with_name("in.jsonl")), "--model", str(path), "--explain"])
    for name, value in explanation["parts"].items():
        label = name + r" \(weakest\)" * (name == explanation["weakest"])
        assert re.search(rf"{label} +{re.escape(f'{value:+.4f}')}", result.stdout)


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_and_the_version_do_not_import_torch(flag):
    result = subprocess.run([sys.executable, "-X", "importtime", *COMMAND[1:], flag], capture_output=True, text=True)
    version = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["version"]
    assert "rerank" in result.stdout if flag == "--help" else result.stdout == f"sidebranch {version}\n"
    assert "sidebranch.cli" in result.stderr
    assert "torch" not in result.stderr


def run_redirected(redirection, *arguments):
    """Runs the command as a shell does, with Python's output buffered as usual."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    line = ["sh", "-c", f'"$@" {redirection}', "sh", *COMMAND, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, env=environment)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize(("redirection", "cause"), [(">/dev/full", "No space left"), (">&-", "Bad file descriptor")])
def test_a_full_or_closed_standard_output_is_one_line_and_status_1(redirection, cause, served, tmp_path):
    (file := tmp_path / "in.jsonl").write_text(json.dumps({"prompt": "river?", "chosen": "yes", "rejected": "no"}))
    for arguments in (["train", "--help"], ["score", file, "--model", served], ["eval", file, "--model", served]):
        result = run_redirected(redirection, *arguments)
        assert result.returncode == 1
        assert re.fullmatch(f"sidebranch: stopped: cannot write to standard output: {cause}.*\n", result.stderr)


def test_a_closed_stream_that_a_command_does_not_need_changes_nothing(served, right, tmp_path):
    (file := tmp_path / "in.jsonl").write_text(json.dumps(GOOD))
    command, output = ["score", file, "--model", served], tmp_path / "out.jsonl"
    assert run_redirected("<&- >&-", *command, "--output", output).returncode == 0
    for text in (output.read_text(), run_redirected("2>&-", *command).stdout):
        assert json.loads(text) == GOOD | {"score": right("yes")}


def test_standard_input_gives_a_table_on_a_terminal_in_which_text_stays_text(served):
    screen_fd, terminal = pty.openpty()
    record = {"prompt": "river?", "responses": ["[bold]yes[/bold]", "\x1b]0;title\x07 no"]}
    with subprocess.Popen(
        [*COMMAND, "rerank", "-", "--model", served],
        stdin=subprocess.PIPE,
        stdout=terminal,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "100"},
    ) as process:
        process.stdin.write(json.dumps(record).encode())
        process.stdin.close()
        os.close(terminal)
        screen = b""
        while b"saved" not in screen:
            screen += os.read(screen_fd, 4096)
    os.close(screen_fd)
    assert process.returncode == 0
    assert b"scoring from record 1" in screen
    assert b"[bold]yes[/bold]" in screen
    assert rb"\x1b]0;title\x07 no" in screen


@pytest.mark.parametrize("kind", ["scalar", "no pad id", "bfloat16", "DPO", "no reference"])
def test_check_passes_a_right_engine_and_fails_a_wrong_one(kind, checkpoint, cpu_ops, monkeypatch):
    arguments = {
        "scalar": [checkpoint(), "--max-length", 100],
        "no pad id": [checkpoint(pad_token_id=None), "--max-length", 100],
        "bfloat16": [checkpoint(), "--dtype", "bfloat16", "--max-length", 100],
        "DPO": [checkpoint(head=False), "--reference", checkpoint(head=False, seed=1), "--max-length", 100],
        "no reference": [checkpoint(head=False), "--reference", "none"],
    }[kind]
    command = ["check", "--device", "cpu", "--model", *map(str, arguments)]
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    assert result.exit_code == 0
    assert re.search(r"difference +\d.*speed-up +\d+\.\d+x\nresult +ok", result.stdout, re.DOTALL)

    monkeypatch.setattr(cpu_ops, "linear_gated", lambda *operands, right=cpu_ops.linear_gated: -right(*operands))
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    assert result.exit_code == 1
    assert "MISMATCH" in result.stdout


def test_check_of_a_rule_only_loads_it(recipe, tmp_path):
    result = CliRunner().invoke(
        app, ["check", "--model", str(tiny.write_recipe(tmp_path / "r.toml", kind="reasoning"))]
    )
    assert (result.exit_code, "has no model to compare" in result.stdout) == (0, True)
    assert_refused(CliRunner().invoke(app, ["check", "--model", str(recipe(kind="structure"))]), "unknown key")


@pytest.mark.hub
def test_the_readmes_first_command_picks_the_sensible_answers():
    root = Path(__file__).parents[2]
    arguments = re.search(r"tools/run sidebranch (rerank (?:.*\\\n)*.*)", (root / "README.md").read_text())[1]
    result = subprocess.run(
        [*COMMAND, *arguments.replace("\\\n", "").split()], cwd=root, capture_output=True, check=True
    )
    assert [json.loads(line)["ranking"][0] for line in result.stdout.splitlines()] == [1, 2, 0]

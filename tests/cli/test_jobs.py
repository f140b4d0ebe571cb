"""Other formats and names, bad records, and jobs that are cut short."""

import datetime
import json
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from functools import cache

import pandas
import pytest
from typer.testing import CliRunner

from sidebranch.cli.app import app
from sidebranch.data.shapes import RESPONSE_FIELDS
from testing import reference, tiny
from tests.checkpoints.test_checkpoint import edit_tensors
from tests.cli.test_app import COMMAND, GOOD, assert_refused

RECORDS = [{"id": number, "prompt": "river?", "response": tiny.text(random.Random(number), 4)} for number in range(9)]


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in RECORDS))
    return tmp_path / "in.jsonl"


@pytest.fixture
def score(checkpoint):
    def score(file, *flags, model=None):
        arguments = ["score", file, "--model", model or checkpoint(), "--dtype", "float32", *flags]
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    return score


def lines(text):
    return list(map(json.loads, text.splitlines()))


@cache
def expected_results(model):
    scores = reference.scalar_scores(model, ["river?"] * len(RECORDS), [record["response"] for record in RECORDS])
    return [record | {"score": pytest.approx(score, abs=1e-4)} for record, score in zip(RECORDS, scores, strict=True)]


def assert_all_scored(text, checkpoint, count=None):
    assert lines(text) == expected_results(checkpoint())[:count]


def test_parquet_values_that_json_lacks_are_kept(score, tmp_path, checkpoint):
    row = {"prompt": "river?", "response": 4.5, "day": datetime.date(2026, 1, 2), "raw": b"\xff"}
    pandas.DataFrame([row]).to_parquet(tmp_path / "in.parquet")
    expected = pytest.approx(reference.scalar_scores(checkpoint(), ["river?"], ["4.5"])[0], abs=1e-4)
    assert lines(score(tmp_path / "in.parquet").stdout) == [
        row | {"day": "2026-01-02", "raw": "/w==", "score": expected}
    ]


def test_flags_map_other_names_and_give_the_format(score, tmp_path, checkpoint):
    (tmp_path / "in.txt").write_text("Question;Reply;chosen\nriver?;yes;x\n")
    flags = ["--format", "csv", "--field", "prompt=question", "--field", "response=Reply"]
    expected = pytest.approx(reference.scalar_scores(checkpoint(), ["river?"], ["yes"])[0], abs=1e-4)
    assert lines(score(tmp_path / "in.txt", *flags).stdout) == [
        {"Question": "river?", "Reply": "yes", "chosen": "x", "score": expected}
    ]
    assert_refused(score(tmp_path / "in.txt"), "for a table, pass --format")
    assert_refused(score(tmp_path / "in.txt", *flags[:4], "--field", "response=text"), "has no field 'text'")
    assert_refused(score(tmp_path / "in.txt", *flags, "--field", "reply=response"), "nothing reads 'reply'")
    assert_refused(score(tmp_path / "in.txt", "--field", "prompt"), "OURS=YOURS")


def test_the_label_flag_takes_a_name_or_weights(score, source, checkpoint):
    model = checkpoint(num_labels=2)
    first, second, *mixed = (
        lines(score(source, "--label", label, model=model).stdout)[0]["score"]
        for label in ("0", "label_1", "2,-1", "1=-1, LABEL_0=2")
    )
    assert mixed == pytest.approx([2 * first - second] * 2, abs=1e-5)


def test_skip_bad_marks_each_bad_record_in_its_place_and_counts_it(score, source, checkpoint):
    bad = [
        ('{"prompt": "torn', {"sidebranch_text": '{"prompt": "torn'}, "not valid JSON"),
        ("\udcff", {"sidebranch_text": "\udcff"}, "not UTF-8"),
        *((json.dumps(fields), fields, cause) for fields, cause in [
            ({"prompt": "a"}, "needs prompt"),
            (GOOD | {"response": "a " * 2000}, "max_length is 1024"),
            ({"prompt": "a", "responses": [""] * 65_537}, "the limit is 65,536"),
        ]),
    ]  # fmt: skip
    text = [line for good, (bad_line, _, _) in zip(RECORDS, bad, strict=False) for line in (json.dumps(good), bad_line)]
    source.write_bytes("\n".join(text).encode(errors="surrogateescape"))
    result = score(source, "--skip-bad")
    assert result.exit_code == 0
    assert "5 records" in result.stderr
    assert "skipped 5 bad" in result.stderr
    assert_all_scored("\n".join(result.stdout.splitlines()[::2]), checkpoint, count=5)
    for number, (record, (_, fields, cause)) in enumerate(zip(lines(result.stdout)[1::2], bad, strict=True), 1):
        message = record.pop("sidebranch_error")
        assert record == fields
        assert f"record {2 * number} " in message
        assert cause in message


def test_resuming_from_any_byte_gives_each_record_once(score, source, tmp_path, checkpoint):
    output = tmp_path / "out.jsonl"
    score(source, "--output", output, "--resume")
    whole = output.read_bytes()
    for size in (0, 1, whole.index(b"\n"), whole.index(b"\n") + 1, len(whole) // 2, len(whole) - 1, len(whole)):
        output.write_bytes(whole[:size])
        result = score(source, "--output", output, "--resume")
        assert f"Scored {9 - whole[:size].count(10)} responses" in result.stderr
        assert_all_scored(output.read_text(), checkpoint)


def test_resume_refuses_any_change_and_touches_nothing(score, source, tmp_path, checkpoint):
    model, output = shutil.copytree(checkpoint(), tmp_path / "model"), tmp_path / "out.jsonl"
    score(source, "--output", output, model=model)
    output.write_bytes(cut := output.read_bytes()[:400])

    def assert_not_resumed(cause, *flags):
        assert_refused(
            score(source, "--output", output, "--resume", *flags, model=model), f"cannot resume, since .*{cause}"
        )
        assert output.read_bytes() == cut

    assert_not_resumed("flags differ", "--explain")
    assert_not_resumed("reward has changed", "--max-length", 500)
    edit_tensors(model, {"score.weight": tiny.make_model(seed=1).score.weight.data})
    assert_not_resumed("reward has changed")
    output.write_bytes(cut := cut.partition(b"\n")[2])
    assert_not_resumed("line 1 is not")
    source.write_text(source.read_text() + json.dumps(GOOD))
    assert_not_resumed("input has changed")
    (tmp_path / ".out.jsonl.resume").unlink()
    assert_not_resumed("is missing")
    assert_refused(score(source, "--resume"), "needs --output")


def test_the_stored_flags_do_not_depend_on_which_shapes_exist(score, source, tmp_path, monkeypatch):
    monkeypatch.setattr("sidebranch.data.fields.RESPONSE_FIELDS", ("later", *RESPONSE_FIELDS))
    monkeypatch.setattr("sidebranch.cli.score.check_mappings", lambda *_: None)  # It knows only the real shapes.
    score(source, "--output", tmp_path / "out", "--field", "response=Response", "--explain")
    hidden = ("completion", "responses", "chosen", "rejected", "response_a", "response_b", "output_1", "output_2")
    aliases = (("response", "Response"), *((name, None) for name in (*hidden, "messages")))
    assert json.loads((tmp_path / ".out.resume").read_text())["flags"] == repr((False, True, None, aliases))


def test_a_job_that_stopped_at_a_bad_record_resumes_with_skip_bad(score, source, tmp_path, monkeypatch):
    monkeypatch.setattr("sidebranch.cli.flags._BATCH_RESPONSES", 2)
    source.write_text(source.read_text().replace('"id": 4, "prompt"', '"id": 4, "question"'))
    assert_refused(score(source, "--output", tmp_path / "out"), "record 5")
    assert "Resuming after 4 records" in score(source, "--output", tmp_path / "out", "--resume", "--skip-bad").stderr
    assert [(record["id"], "score" in record) for record in lines((tmp_path / "out").read_text())] == [
        (i, i != 4) for i in range(9)
    ]


# This scores one record a batch, with a pause, so that a signal finds the job under way.
SLOW = """
import time
from sidebranch.cli import app, flags, pipeline
flags._BATCH_RESPONSES, write = 1, pipeline.ScoringPipeline._write
pipeline.ScoringPipeline._write = lambda *args: (write(*args), time.sleep(0.3))
app.main()
"""


def test_a_kill_and_an_interrupt_end_cleanly_and_lose_nothing(served, source, tmp_path, checkpoint):
    output = tmp_path / "out.jsonl"
    output.touch()
    arguments = ["score", str(source), "--model", served, "--output", str(output), "--resume"]
    for stop in (signal.SIGKILL, signal.SIGINT):
        size = output.stat().st_size
        with subprocess.Popen(
            [sys.executable, "-c", SLOW, *arguments],
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            while output.stat().st_size <= size and process.poll() is None:
                time.sleep(0.01)
            process.send_signal(stop)
            log = process.stderr.read()
        assert process.returncode == (1 if stop == signal.SIGINT else -signal.SIGKILL), log
    assert log.splitlines()[1:] == ["sidebranch: stopped: interrupted"]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    assert_all_scored(output.read_text(), checkpoint)


def test_a_closed_pipe_ends_quietly(source, served):
    with subprocess.Popen(
        [*COMMAND, "score", source, "--model", served], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.close()
        log = process.stderr.read()
    assert (process.returncode, log) == (1, b"")


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
@pytest.mark.parametrize(
    ("file_format", "opening", "filler", "cause"),
    [
        ("jsonl", b'{"prompt": "', b"x", "limit of 67,108,864"),
        ("csv", b"prompt,response\na,", b"x", "limit of 67,108,864"),
        ("jsonl", b'{"prompt": ', b"[", "nested too deeply"),
    ],
)
def test_an_enormous_record_is_refused_under_a_memory_cap(file_format, opening, filler, cause):
    with subprocess.Popen(
        [*COMMAND, "score", "-", "--format", file_format, "--model", "absent"],
        bufsize=0,
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (600 << 20, 600 << 20)),
    ) as process:
        process.stdin.write(opening)
        with pytest.raises(BrokenPipeError):  # The command stops reading long before the record ends.
            process.stdin.writelines([filler * (1 << 20)] * 200)
        log = process.stderr.read().decode()
    assert process.returncode == 2
    assert cause in log


def test_what_eval_wrote_over_an_output_is_not_resumed(score, source, tmp_path, checkpoint):
    source.write_text(json.dumps({"prompt": "a", "chosen": "b", "rejected": "c"}))
    score(source, "--output", tmp_path / "out")
    CliRunner().invoke(
        app, ["eval", str(source), "--model", str(checkpoint(seed=1)), "--force", "--output", str(tmp_path / "out")]
    )
    assert_refused(score(source, "--output", tmp_path / "out", "--resume"), "cannot resume")


def test_a_changed_module_is_refused_unless_an_older_fingerprint_leaves_it_to_the_scores(
    score, source, tmp_path, checkpoint
):
    model, output = shutil.copytree(checkpoint(), tmp_path / "model"), tmp_path / "out.jsonl"
    (model / "2_Dense").mkdir()
    (model / "2_Dense/config.json").write_text("{}")
    score(source, "--output", output, model=model)
    output.write_bytes(output.read_bytes()[:400])
    (model / "2_Dense/config.json").write_text("{ }")
    assert_refused(score(source, "--output", output, "--resume", model=model), "reward has changed")
    state = json.loads((journal := tmp_path / ".out.jsonl.resume").read_text())
    journal.write_text(json.dumps(state | {"reward": state["reward"][-64:]}))
    assert "Resuming after" in score(source, "--output", output, "--resume", model=model).stderr

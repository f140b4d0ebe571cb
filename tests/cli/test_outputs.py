"""No command loses a file: not by a forgotten flag, a kill or a full disk."""

import gzip
import itertools
import json
import math
import os
import resource
import shutil
import signal
import sys

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from sidebranch.api.records import Scored
from sidebranch.cli.app import app
from sidebranch.cli.output import whole_file
from sidebranch.cli.writing import replacing
from sidebranch.data.record import Record
from sidebranch.data.tasks import OutputOptions, read_task
from testing import tiny
from tests.cli.test_app import assert_refused

EARLIER = b"earlier results\n"
ROWS = [{"id": n % 3, "prompt": f"{n % 3}?", "response": "ab"[n % 2], "answer": "a"} for n in range(8)]
LISTS = [{"prompt": f"{n}?", "responses": ["b", "a"], "labels": [0, 1], "answer": "a"} for n in range(4)]


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    text = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return list(map(json.loads, text.splitlines()))


@pytest.fixture(autouse=True)
def _small_batches_in_a_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("sidebranch.cli.flags._BATCH_RESPONSES", 2)
    monkeypatch.chdir(tmp_path)
    tiny.write_recipe(tmp_path / "rule.toml", kind="answer")
    write(tmp_path / "rows.jsonl", ROWS)
    write(tmp_path / "lists.jsonl", LISTS)


@pytest.mark.parametrize(
    ("command", "flag", "name"),
    [
        ("score", "--output", "out.jsonl"),
        ("rerank", "--output", "out.parquet"),
        ("eval", "--output", "out.jsonl.gz"),
        ("eval", "--json", "out.json"),
        ("eval", "--report", "out.html"),
    ],
)
def test_an_output_with_content_is_replaced_only_by_force(command, flag, name, tmp_path):
    (target := tmp_path / f"target-{name}").write_bytes(EARLIER)
    target.chmod(0o600)
    (tmp_path / name).symlink_to(target)
    line = [command, "lists.jsonl", "--model", "rule.toml", flag, name]
    assert_refused(invoke(*line), "already has content.*--force")
    assert target.read_bytes() == EARLIER
    assert invoke(*line, "--force").exit_code == 0
    assert (target.read_bytes() != EARLIER, target.stat().st_mode & 0o777) == (True, 0o600)
    target.write_bytes(b"")
    assert invoke(*line).exit_code == 0


@pytest.mark.parametrize(("flag", "name"), [("--json", "a.json"), ("--plot", "a.png"), ("--trace", "a.trace")])
def test_bench_replaces_nothing_without_force(flag, name, tmp_path):
    (tmp_path / name).write_bytes(EARLIER)
    assert_refused(invoke("bench", "--model", "absent", flag, name), "already has content")


def test_a_model_that_is_given_as_a_folder_keeps_its_files_but_not_the_results_beside_them(tmp_path, checkpoint):
    shutil.copytree(checkpoint(), tmp_path / "model")
    (tmp_path / "model/1_Pooling").mkdir()
    for name in ("figures.json", "1_Pooling/config.json"):
        (tmp_path / "model" / name).write_text("{}")
    line = ["eval", "lists.jsonl", "--model", "model", "--force", "--json"]
    assert invoke(*line, "model/figures.json").exit_code == 0
    for name in ("model.safetensors", "config.json", "tokenizer.json", "1_Pooling/config.json"):
        assert_refused(invoke(*line, f"model/{name}"), "one of the reward's files")


def test_no_file_that_a_job_reads_is_an_output_even_by_force(tmp_path, checkpoint, monkeypatch):
    for name in ("model", "reference", "base"):
        shutil.copytree(checkpoint(), tmp_path / name)
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/adapter_config.json").write_text(
        json.dumps({"base_model_name_or_path": str(tmp_path / "base")})
    )
    for name in ("mine.py", "helper.py", "baseline.txt", "facts.jsonl", "chat.jinja", "flag.jinja", "other.jsonl"):
        (tmp_path / name).write_text("{{ messages }}")
    (tmp_path / "sum.toml").write_text(
        'kind = "sum"\n[part.f]\nkind = "function"\nfunction = "mine.py:reward"\n'
        '[part.s]\nkind = "semantic"\nmodel = "model"\nbaseline = "baseline.txt"\n'
        '[part.inner]\nkind = "sum"\n[part.inner.part.b]\nkind = "structural"\nmodel = "adapter"\n'
        'knowledge = "facts.jsonl"\nchat_template = "chat.jinja"\n'
    )
    (tmp_path / "soft").symlink_to("sum.toml")
    (tmp_path / "hard").hardlink_to("mine.py")
    (tmp_path / "hub").mkdir()
    (tmp_path / "hub/blob").touch()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    flags = ["--model", "sum.toml", "--reference", "reference", "--chat-template", "flag.jinja", "--force"]
    names = [
        "sum.toml",
        "soft",
        "hard",
        "mine.py",
        "helper.py",
        "baseline.txt",
        "facts.jsonl",
        "chat.jinja",
        "hub/blob",
    ]
    names += ["flag.jinja", "model/model.safetensors", "reference/config.json", "base/tokenizer.json"]
    for name in names:
        assert_refused(invoke("score", "rows.jsonl", *flags, "--output", name), "one of the reward's files")
    assert_refused(invoke("eval", "lists.jsonl", *flags, "--report", "sum.toml"), "one of the reward's files")
    assert_refused(invoke("bench", *flags, "--json", "model/config.json"), "one of the reward's files")
    assert_refused(invoke("eval", "lists.jsonl", *flags, "--against", "other.jsonl", "--json", "other.jsonl"), "input")


def test_a_second_job_on_one_output_is_refused(tmp_path):
    with replacing(tmp_path / "out.parquet") as file:
        file.write(EARLIER)
        assert_refused(invoke("score", "rows.jsonl", "--model", "rule.toml", "--output", "out.parquet"), "another job")
    assert (tmp_path / "out.parquet").read_bytes() == EARLIER


def in_a_child(line, fault, point):
    """Runs a command until the fault stops it, and returns its exit status and standard error."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            fault(point)
            result = invoke(*line)
            os.write(writer, result.stderr.encode())
            os._exit(result.exit_code)
        finally:
            os._exit(99)
    os.close(writer)
    with open(reader) as log:
        return log.read(), os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def full_disk(point):
    """The kernel fails each write past this size."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(40 * 1.4**point),) * 2)


def kill_in_a_write(point):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    full_disk(point)


def kill_between_steps(point):
    """Kills the process before its nth change to a file."""
    steps = itertools.count()

    def watch(frame, event, function):
        is_ours = event == "c_call" and frame.f_code.co_filename.endswith(("cli/writing.py", "pathlib.py"))
        if is_ours and function.__name__ in ("write", "truncate", "replace", "unlink") and next(steps) == point:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)


def stopped_runs(line, fault, prepare):
    """Yields the log of a run that stopped at each point in turn, until one gets through."""
    for point in itertools.count():
        prepare()
        log, status = in_a_child(line, fault, point)
        if status == 0:
            assert point > 1
            return
        if fault is full_disk:
            assert (status, len(log.splitlines()), "File too large" in log) == (1, 1, True), log
        else:
            assert status in (-signal.SIGKILL, -signal.SIGXFSZ), log
        yield log


FAULTS = pytest.mark.parametrize("fault", [full_disk, kill_in_a_write, kill_between_steps])
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@FAULTS
@pytest.mark.parametrize(
    ("command", "name", "has_earlier"),
    [
        ("score rows.jsonl", "out.jsonl", False),
        ("score rows.jsonl", "out.jsonl", True),
        ("score rows.jsonl", "out.jsonl.gz", False),
        ("score rows.jsonl", "out.parquet", True),
        ("rerank rows.jsonl --group-by id", "out.jsonl.gz", True),
        ("rerank lists.jsonl --as-pairs", "out.jsonl", False),
    ],
)
@pytest.mark.slow
def test_a_job_that_stops_anywhere_leaves_the_earlier_output_or_resumes(command, name, has_earlier, fault, tmp_path):
    folder, line = tmp_path / "results", [*command.split(), "--model", "rule.toml"]
    expected, output = list(map(json.loads, invoke(*line).stdout.splitlines())), folder / name
    line += ["--output", output]

    def prepare():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        if has_earlier:
            output.write_bytes(EARLIER)

    left = set()
    for _ in stopped_runs([*line, "--force"], fault, prepare):
        is_untouched = has_earlier and output.read_bytes() == EARLIER
        if has_earlier and not is_untouched:
            assert read(output) == expected
        result = invoke(*line, "--resume")
        if result.exit_code:  # The job stopped before it had saved a score, or after it was complete.
            assert output.read_bytes() == EARLIER if is_untouched else read(output) == expected
            result = invoke(*line, "--force")
        assert read(output) == expected
        assert {path.name for path in folder.iterdir()} <= {name, f".{name}.resume"}
        left.add(int(result.stderr.partition("Scored ")[2].split()[0]))
    assert min(left) < max(left) == 8


@FAULTS
@pytest.mark.parametrize("name", ["out.json", "out.parquet"])
@pytest.mark.slow
def test_an_evaluation_that_stops_anywhere_leaves_each_output_as_it_was_or_complete(name, fault, tmp_path):
    outputs = {"--output": tmp_path / name, "--json": tmp_path / "figures.json", "--report": tmp_path / "out.html"}
    line = ["eval", "lists.jsonl", "--model", "rule.toml", "--force", *itertools.chain(*outputs.items())]
    invoke(*line)
    records = outputs["--output"].read_bytes()
    for _ in stopped_runs(line, fault, lambda: [path.write_bytes(EARLIER) for path in outputs.values()]):
        scored, figures, report = (path.read_bytes() for path in outputs.values())
        assert scored in (EARLIER, records)
        assert figures == EARLIER or json.loads(figures)["records"] == 4
        assert report == EARLIER or report.rstrip().endswith(b"</html>")


def test_the_scores_of_a_parquet_job_survive_a_full_disk_at_its_end(tmp_path):
    (output := tmp_path / "out.parquet").write_bytes(EARLIER)
    line = ["score", "rows.jsonl", "--model", "rule.toml", "--output", output]
    log, status = in_a_child(
        [*line, "--force"], lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size,) * 2), 2000
    )
    assert (status, output.read_bytes()) == (1, EARLIER)
    assert log.startswith(f"sidebranch: stopped: cannot write {output}: File too large; the scores so far are kept")
    assert_refused(invoke(*line), "an unfinished job has scores.*--resume")
    assert "Scored 0 responses" in invoke(*line, "--resume").stderr
    assert read(output) == [row | {"score": float(row["response"] == "a")} for row in ROWS]


COLUMNS = {
    "prompt": pa.array([[{"role": "user", "content": "?", "name": None}]] * 3),
    "response": pa.array(["a", "b", "a"], pa.large_string()),
    "answer": pa.array(["a"] * 3).dictionary_encode(),
    "id": pa.array([1, 1, 1], pa.int32()),
    "vector": pa.array([[0.1, 2], [], None], pa.list_(pa.float32())),
    "pair": pa.array([[1, 2]] * 3, pa.list_(pa.uint8(), 2)),
    "gaps": pa.array([math.nan, None, math.nan], pa.float32()),
    "half": pa.array(np.array([0.1, 1, 2], np.float16)),
    "absent": pa.array([None] * 3, pa.string()),
    "when": pa.array([1, 2, 3], pa.timestamp("ns", "UTC")),
    "counts": pa.array([[("a", 1)], [], None], pa.map_(pa.string(), pa.int16())),
    "note": pa.array(['{"a":  1.0}', "null", None], pa.json_()),
    "notes": pa.array([['{"a": 1}'], [], None]).cast(pa.list_(pa.json_())),
}


@pytest.mark.parametrize("command", ["score", "rerank --group-by id"])
def test_parquet_keeps_the_types_and_values_of_the_inputs_columns(command, tmp_path):
    pq.write_table(pa.table(COLUMNS, metadata={"origin": "mine"}), "in.parquet")
    result = invoke(*command.split(), "in.parquet", "--model", "rule.toml", "--output", "out.parquet")
    assert result.exit_code == 0, result.stderr
    given, written = pq.read_table("in.parquet"), pq.read_table("out.parquet")
    assert written.select(list(COLUMNS)).schema == given.schema
    assert repr(written.select(list(COLUMNS)).to_pylist()) == repr(given.to_pylist())
    assert (written["score"].to_pylist(), written.schema.metadata[b"origin"]) == ([1, 0, 1], b"mine")


def test_parquet_keeps_what_pythons_values_cannot_hold():
    levels = pandas.Categorical([None, None, "hard", "easy"], ["easy", "fair", "hard"], ordered=True)
    columns = {
        "level": pa.array(levels),
        "time": pa.array([1, None, 3, 4], pa.time64("ns")),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((4, 2, 2), np.float32)),
        "owner": pa.StructArray.from_arrays([pa.array([b"a" * 16] * 4, pa.uuid())], ["id"]),
    }
    pq.write_table(pa.table(pa.Table.from_pylist(LISTS).to_pydict() | columns), "in.parquet")
    invoke("score", "in.parquet", "--model", "rule.toml", "--output", "out.parquet")
    given, written = (pq.read_table(name, columns=list(columns)) for name in ("in.parquet", "out.parquet"))
    assert written.drop_columns("level").equals(given.drop_columns("level"))
    assert written["level"].to_pandas().array.equals(levels)


def test_a_replaced_column_leaves_the_others_their_types_in_pandas_and_datasets():
    frame = pandas.DataFrame(ROWS).assign(n=pandas.array([1, None] * 4, "Int64"), score=pandas.array([7] * 8, "Int8"))
    table = pa.Table.from_pandas(frame.set_index("id"))
    features = {"score": {"_type": "Value", "dtype": "int8"}, "n": {"_type": "ClassLabel", "names": ["a", "b"]}}
    described = {b"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(table.schema.metadata | described), "in.parquet")
    invoke("score", "in.parquet", "--model", "rule.toml", "--overwrite-fields", "--output", "out.parquet")
    written = pandas.read_parquet("out.parquet")
    assert (written.index.name, written["n"].dtype, written["score"].dtype) == ("id", "Int64", np.float64)
    assert json.loads(pq.read_schema("out.parquet").metadata[b"huggingface"])["info"]["features"] == {
        "n": features["n"]
    }


def test_a_replaced_column_and_one_on_which_inputs_disagree_lose_no_value():
    for name, weight in (("a.parquet", np.float32(0.5)), ("b.parquet", 0.1)):
        frame = pandas.DataFrame(LISTS).assign(weight=weight, n=np.int8(1), scores=pandas.array([7] * 4, "Int8"))
        frame.to_parquet(name)
    invoke("eval", "a.parquet", "b.parquet", "--model", "rule.toml", "--overwrite-fields", "--output", "out.parquet")
    written = pandas.read_parquet("out.parquet")
    assert (written["weight"].tolist(), written["n"].dtype) == ([0.5] * 4 + [0.1] * 4, np.int8)
    assert written["scores"].map(list).tolist() == [[0, 1]] * 8


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
def test_a_part_with_no_value_is_written_as_null_and_evaluates(name, tmp_path):
    task = read_task(Record({"prompt": "?", "chosen": "a", "rejected": "b"}, "in", 0))
    explanations = [{"score": score, "parts": {"rule": score, "watcher": math.nan}} for score in (1.0, 0.0)]
    with whole_file(tmp_path / name, OutputOptions(explain=True), lambda: None) as output:
        output.write([Scored(task, [1.0, 0.0], explanations)])
    assert read(tmp_path / name)[0]["score_chosen_explanation"]["parts"] == {"rule": 1, "watcher": None}
    printed = invoke("eval", name, "--scored", "--report", "out.html").stdout
    assert (json.loads(printed)["accuracy"], "NaN" in printed) == (1, False)

"""Several files, or a folder of shards, as one input."""

import datetime
import gzip
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import datasets
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from rich.progress import Progress

from testing import tiny
from tests.cli.test_app import COMMAND, assert_refused
from tests.cli.test_outputs import invoke, read, write

ENDINGS = [".jsonl", ".jsonl.gz", ".parquet", ".csv", ".json", ".TSV.GZ", ".ndjson"]


@pytest.fixture(autouse=True)
def _small_batches_in_a_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("sidebranch.cli.flags._BATCH_RESPONSES", 2)
    monkeypatch.chdir(tmp_path)
    tiny.write_recipe(tmp_path / "rule.toml", kind="answer")


def rows(start, stop):
    """Row n is right if 3 divides n. The groups of `prompt` reach over every shard."""
    return [
        {"prompt": f"q{n % 5}", "response": f"w{n}", "answer": "no" if n % 3 else f"w{n}"} for n in range(start, stop)
    ]


def scored(start, stop):
    return [row | {"score": float(n % 3 == 0)} for n, row in enumerate(rows(start, stop), start)]


def save(name, records):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    kind = path.name.lower().removesuffix(".gz").rpartition(".")[2]
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif kind in ("csv", "tsv"):
        pandas.DataFrame(records).to_csv(path, sep="," if kind == "csv" else "\t", index=False, compression=None)
    elif kind == "json":
        path.write_text(json.dumps(records, indent=1))
    else:
        write(path, records)
    if path.suffix.lower() == ".gz":
        path.write_bytes(gzip.compress(path.read_bytes()))
    return path


def save_shards(count, endings=(".jsonl",)):
    return [save(f"in/shard-{n}{endings[n % len(endings)]}", rows(3 * n, 3 * n + 3)) for n in range(count)]


def run(*arguments, command="score"):
    result = invoke(command, *arguments, "--model", "rule.toml")
    result.records = list(map(json.loads, result.stdout.splitlines()))
    return result


def test_a_folder_is_read_in_natural_order_and_named_files_as_given():
    shards = save_shards(12, ENDINGS)
    result = run("in")
    assert (result.records, len(result.stderr.splitlines())) == (scored(0, 36), 1)
    assert run(shards[10], shards[2]).records == scored(30, 33) + scored(6, 9)


def test_what_is_no_shard_is_named_and_left_out():
    save("hub/data/train-00000-of-00003.parquet", rows(0, 2))
    save("hub/data/train-00001-of-00003.parquet", rows(2, 4))
    others = ["README.md", "dataset_infos.json", "data/_SUCCESS", "data/next.jsonl.tmp", "data/.a.parquet.crc"]
    for name in [*others, ".cache/old.jsonl", "data/_temporary/part-0.jsonl", "data/._train-0.parquet"]:
        save(f"hub/{name}", rows(7, 8))
    Path("hub/data/loop").symlink_to("..")
    result = run("hub")
    assert result.records == scored(0, 4)
    for text in ("README.md", "next.jsonl.tmp", "and 3 more", "has only 2 of the shards train-*-of-00003"):
        assert text in result.stderr
    result = run("hub/README.md", "hub/data/_SUCCESS", "hub/data/train-00001-of-00003.parquet", "--skip-bad")
    assert (result.records, "hub/README.md, hub/data/_SUCCESS" in result.stderr) == (scored(2, 4), True)


def test_shards_with_no_ending_need_the_format():
    for name, records in {"part-0": rows(0, 2), "part-1": rows(2, 3), "_SUCCESS": [], "README.md": rows(5, 6)}.items():
        save(f"in/{name}", records)
    assert_refused(run("in"), "no file that ends in .jsonl.*pass --format")
    assert run("in", "--format", "jsonl").records == scored(0, 3)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["train/0.jsonl", "test/0.jsonl"], "in 2 folders; name those to read: in/test, in/train"),
        (["0.jsonl", "old/0.jsonl"], "in 2 folders"),
        (["data/train-0.parquet", "data/test-0.parquet"], "2 splits, as in in/data/test-0.parquet, in/data/train-0"),
        (["0.jsonl", "1.jsonl.zst"], "in/1.jsonl.zst: may be a shard"),
    ],
)
def test_a_folder_that_is_no_single_readable_set_is_refused(names, cause):
    for name in names:
        save(f"in/{name}", rows(0, 1))
    assert_refused(run("in"), cause)


def test_a_file_is_never_read_twice_in_silence():
    first, second = save_shards(2)
    Path("link.jsonl").symlink_to(first)
    assert_refused(run(first, second, first), "shard-0.jsonl: is given twice")
    assert_refused(run("in", second), "shard-1.jsonl: is given twice")
    assert_refused(run("in", "link.jsonl"), "link.jsonl: is the same file as in/shard-0.jsonl")
    save("in/shard-1.parquet", rows(3, 6))
    assert_refused(run("in"), "in/shard-1.parquet and in/shard-1.jsonl start with the same records")


def test_shards_that_only_start_alike_are_all_read():
    for n, records in enumerate([rows(0, 3), rows(0, 2) + rows(5, 6), rows(0, 1)]):
        save(f"in/{n}.jsonl", records)
    result = run("in")
    assert (len(result.records), "in/1.jsonl starts as in/0.jsonl does" in result.stderr) == (7, True)
    seeds = [save(f"seed-{n}.csv", [row | {"seed": n} for row in rows(0, 3)]) for n in range(2)]
    assert len(run(*seeds).records) == 6


@pytest.mark.parametrize(
    ("job", "name"),
    [
        ("score", "z.parquet"),
        ("rerank --group-by prompt", "z.jsonl"),
        ("rerank --group-by prompt --as-pairs", "z.jsonl"),
    ],
)
def test_a_finished_output_of_any_kind_is_never_read_as_a_shard(job, name):
    save_shards(4)
    command, *flags = job.split()
    run("in", *flags, "--output", output := Path("in", name), command=command)
    first = read(output)
    assert run("in", *flags, "--output", output, "--force", command=command).exit_code == 0
    assert_refused(run("in", "--output", output, "--resume", command=command), "cannot resume")
    assert read(output) == first
    Path("in/shard-0.jsonl").unlink()
    assert_refused(run("in", "--score-field", "other"), f"{name}: holds the results.*such as in/shard-1.jsonl")


def test_results_with_no_hidden_file_are_known_by_their_records():
    save_shards(3, ENDINGS[3:])
    save("in/all.parquet", run("in").records)
    assert_refused(run("in", "--score-field", "other"), "in/shard-0.csv and in/all.parquet start with the same")


@pytest.mark.parametrize("name", ["pairs.jsonl", "z.parquet"])
@pytest.mark.parametrize("grouping", [[], ["--group-by", "prompt"]])
def test_pairs_with_no_hidden_file_are_known_by_their_responses(grouping, name):
    if grouping:
        save_shards(4)
    else:
        for n in range(3):  # The first record ties, and so makes no pair.
            save(f"in/shard-{n}.jsonl", [{"prompt": f"q{n}", "responses": ["0", "1", "2", "3"], "answer": str(4 - n)}])
    pairs = run("in", "--as-pairs", *grouping, command="rerank").records
    save(path := f"in/{name}", pairs)
    for command in ("score", "rerank"):
        assert_refused(run("in", "--overwrite-fields", command=command), f"{path}: has scores.*such as in/shard-")
    save(path, [pair | {"rejected": "from another policy"} for pair in pairs])
    assert run("in", "--overwrite-fields").exit_code == 0


def test_results_may_join_another_set_that_also_has_an_empty_shard():
    run(save("a.jsonl", rows(0, 2)), save("none.jsonl", []), "--output", "first.jsonl")
    result = run("first.jsonl", "none.jsonl", save("b.jsonl", rows(2, 4)), "--overwrite-fields")
    assert result.records == scored(0, 4)


def test_standard_output_is_not_appended_to_the_only_input():
    before = (source := save("a.jsonl", rows(0, 2))).read_bytes()
    with source.open("ab") as output:
        line = [*COMMAND, "score", source, "--model", "rule.toml"]
        result = subprocess.run(line, stdout=output, stderr=subprocess.PIPE, timeout=60)
    assert (b"would overwrite the input" in result.stderr, source.read_bytes()) == (True, before)


def test_empty_shards_are_named_and_only_an_empty_input_is_refused():
    save_shards(2)
    empty = [save(f"in/shard-0-empty{ending}", []) for ending in ENDINGS[:5]]
    result = run("in", "--output", "out.parquet")
    assert read(Path("out.parquet")) == scored(0, 6)
    assert all(str(path) in result.stderr for path in empty)
    assert_refused(run(*empty), "hold no records")


def test_an_error_names_the_shard_and_the_job_goes_on_from_it():
    save_shards(3)
    save("in/shard-1.jsonl", [*rows(3, 4), {"prompt": "alone"}, *rows(5, 6)])
    assert_refused(run("in", "--output", "out"), r"in/shard-1.jsonl, record 2 \(line 2\)")
    assert "Resuming after 4 records" in run("in", "--output", "out", "--resume", "--skip-bad").stderr
    results = read(Path("out"))
    assert results.pop(4)["sidebranch_error"].startswith("in/shard-1.jsonl, record 2")
    assert results == scored(0, 4) + scored(5, 9)


def test_a_shard_that_cannot_be_opened_stops_the_job_before_it_starts():
    *_, last = save_shards(3, ENDINGS)
    last.write_bytes(last.read_bytes()[:-9])
    assert_refused(run("in", "--output", "out"), "shard-2.parquet, record 1: cannot be read as Parquet")
    last.unlink()
    last.symlink_to("absent")
    assert_refused(run("in", "--output", "out"), "shard-2.parquet: No such file")
    assert not Path("out").exists()


def test_resume_names_the_shard_that_changed():
    shards = save_shards(3)
    run("in", "--output", "out")
    before = Path("out").read_bytes()
    resume = ["--output", "out", "--resume"]
    assert_refused(run(*reversed(shards), *resume), "input has changed at in/shard-2.jsonl")
    assert_refused(run(*shards[:2], *resume), r"input has changed \(it had 3 files, and has 2\)")
    save(shards[1], rows(20, 23))
    assert_refused(run("in", *resume), "input has changed at in/shard-1.jsonl")
    assert Path("out").read_bytes() == before


@pytest.mark.parametrize("name", ["in/a.jsonl", "in/z.gz", "in/results/a.jsonl"])
def test_an_output_among_the_shards_is_not_read_on_a_rerun(name):
    shards = save_shards(3)
    (output := Path(name)).parent.mkdir(exist_ok=True)
    run("in", "--output", output)
    for inputs in (["in"], sorted([*shards, output])):
        output.write_bytes(output.read_bytes()[:-30])
        assert "Resuming after" in run(*inputs, "--output", output, "--resume").stderr
        assert read(output) == scored(0, 9)
        assert "Scored 9 responses" in run(*inputs, "--output", output, "--force").stderr
        assert_refused(run(*inputs, "--output", output), "already has content")
    assert_refused(run(*shards, output, "--score-field", "other"), f"{name}: holds the results of scoring other files")


@pytest.mark.parametrize("flag", ["--force", "--resume"])
def test_a_true_shard_is_never_the_output(flag):
    """The shard is the result of an earlier job, but of one on other records."""
    save_shards(2)
    run(save("other.jsonl", rows(6, 9)), "--output", "in/shard-2.jsonl")
    for shard in (Path("in/shard-1.jsonl"), Path("in/shard-2.jsonl")):
        before = shard.read_bytes()
        assert_refused(run("in", "--overwrite-fields", "--output", shard, flag), "would overwrite the input")
        assert shard.read_bytes() == before


@pytest.mark.parametrize("flags", [[], ["--output", "/dev/stdout"]])
def test_standard_output_is_not_redirected_among_the_shards(flags):
    save_shards(2)
    with Path("in/z.jsonl").open("wb") as output:
        line = [*COMMAND, "score", "in", "--model", "rule.toml", *flags]
        result = subprocess.run(line, stdout=output, stderr=subprocess.PIPE, timeout=60)
    assert (result.returncode, read(Path("in/z.jsonl"))) == (2, [])
    assert b"among the input's shards" in result.stderr


def test_a_pipe_among_the_shards_is_read_once():
    save_shards(2)
    piped = save("piped.jsonl", rows(6, 8)).read_bytes()
    line = [*COMMAND, "score", "in", "/dev/stdin", "--model", "rule.toml"]
    result = subprocess.run(line, input=piped, stdout=subprocess.PIPE, check=True, timeout=60)
    assert list(map(json.loads, result.stdout.splitlines())) == scored(0, 8)


def test_parquet_shards_whose_schemas_differ_keep_every_value():
    day = datetime.date(2026, 1, 2)
    columns = [
        {"same": pa.array([1], pa.int8()), "wide": pa.array([0.5], pa.float32()), "late": pa.nulls(1), "id": [1]},
        {"same": pa.array([2], pa.int8()), "wide": [0.1], "late": ["text"], "id": ["b"], "day": [day]},
    ]
    for n, extra in enumerate(columns):
        pq.write_table(pa.table({key: [value] for key, value in rows(n, n + 1)[0].items()} | extra), f"{n}.parquet")
    run("0.parquet", "1.parquet", "--output", "out.parquet")
    table = pq.read_table("out.parquet")
    assert table.schema.field("same").type == pa.int8()
    assert table.select(["wide", "late", "day", "score"]).to_pydict() == {
        "wide": [0.5, 0.1],
        "late": [None, "text"],
        "day": [None, day],
        "score": [1, 0],
    }
    assert list(map(json.loads, table["id"].to_pylist())) == [1, "b"]


def test_folders_from_datasets_can_be_shards():
    for n in (10, 2):
        datasets.Dataset.from_list(rows(n, n + 4)).save_to_disk(f"in/chunk-{n}", num_shards=2)
    run("in", save("last.csv", rows(20, 22)), "--output", "out.parquet")
    assert read(Path("out.parquet")) == scored(2, 6) + scored(10, 14) + scored(20, 22)


@pytest.mark.parametrize("flags", ["--group-by prompt", "--group-by prompt --top 2", "--group-by prompt --as-pairs"])
def test_groups_reach_across_shards(flags):
    save_shards(7, ENDINGS)
    whole = run(save("whole.jsonl", rows(0, 21)), *flags.split(), command="rerank").records
    assert run("in", *flags.split(), command="rerank").records == whole != []


@pytest.mark.parametrize("endings", [[".jsonl"], ENDINGS])
def test_the_progress_bar_moves_over_the_whole_input(endings, monkeypatch):
    shares = []

    class Watched(Progress):
        def start(self):
            shares.append(self.tasks[0].percentage)

    monkeypatch.setattr("sidebranch.cli.pipeline.progress_bar", lambda: Watched(disable=True))
    save_shards(14, endings)
    run("in")
    assert shares == sorted(shares)
    assert shares[0] == 0 < shares[len(shares) // 2] < 80 < shares[-1] <= 100


# The command may hold fewer files open than there are shards, and it kills itself after 100 records.
KILLED = """
import os, resource, signal
from sidebranch.cli import app, flags, pipeline
resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
flags._BATCH_RESPONSES, write = 2, pipeline.ScoringPipeline._write
def write_or_die(self, results):
    write(self, results)
    if self._records >= 100:
        os.kill(os.getpid(), signal.SIGKILL)
pipeline.ScoringPipeline._write = write_or_die
app.main()
"""


@pytest.mark.parametrize(
    ("job", "name"),
    [("score", "out.jsonl"), pytest.param("rerank --group-by prompt", "out.parquet", marks=pytest.mark.slow)],
)
def test_a_hundred_shards_killed_twice_and_resumed_equal_one_clean_run(job, name):
    save_shards(100, ENDINGS)
    line = [*job.split(), "in", "--model", "rule.toml", "--output"]
    invoke(*line, clean := Path(f"clean-{name}"))
    line += [f"in/{name}", "--resume"]
    for _ in range(2):
        killed = subprocess.run([sys.executable, "-c", KILLED, *line], capture_output=True, timeout=60)
        assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert re.search(r"Resuming after 2\d\d records", invoke(*line).stderr)
    assert read(Path("in", name)) == read(clean)
    assert [{key: row[key] for key in row if key != "rank"} for row in read(clean)] == scored(0, 300)

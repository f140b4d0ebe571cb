"""What users stored with a release opens, whole, with the same scores."""

import math
import pickle
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.released import programs
from tests.released.records import V1, assert_kept, differences, hub_environment, loosened, read, rehash

SCORES, JOBS = read("scores"), read("jobs")
LOCAL_JOBS = [name for name in JOBS if name != "hub"]


@pytest.mark.parametrize("name", SCORES)
def test_a_reward_gives_its_released_scores_and_texts(name):
    assert_kept(SCORES[name]["gave"], programs.scored(**SCORES[name]["case"]))


@pytest.mark.parametrize(("scored", "summary"), [("styles.json", "styles-summary"), ("pairs.jsonl", "pairs-summary")])
def test_a_scored_file_gives_its_stored_summary(scored, summary):
    stored = loosened(programs.parsed(f"results/{summary}.json"), {"notes"})
    del stored["cost"]  # only a run with a model has one
    assert_kept({"status": 0, "printed": [stored]}, programs.ran(f"eval results/{scored} --scored"))


def test_a_new_evaluation_equals_the_stored_one(tmp_path):
    output, summary = tmp_path / "pairs.jsonl", tmp_path / "summary.json"
    programs.invoke(f"eval inputs/pairs.jsonl --model trained/structural --output {output} --json {summary}")
    stored = loosened(programs.parsed("results/pairs-summary.json"), {"notes", "seconds", "computed_tokens"})
    assert_kept(stored, programs.parsed(summary))
    assert_kept(programs.parsed("results/pairs.jsonl"), programs.parsed(output))


def test_a_new_evaluation_is_compared_with_stored_scores():
    [summary] = programs.ran("eval inputs/pairs.jsonl --model models/scalar --against results/pairs.jsonl")["printed"]
    expected = {"other": {"accuracy": 0.75}, "difference": {"accuracy": 0.25}, "intervals": {"accuracy": [0.0, 0.625]}}
    assert_kept(expected, summary["against"])


def test_a_trained_folder_gives_its_released_scores_after_pickling():
    reward = pickle.loads(pickle.dumps(programs.load("trained/structural")))
    assert_kept(SCORES["trained structural"]["gave"], programs.explained(reward))


def test_stored_bench_results_are_compared_with_all_their_figures():
    def figures(text):
        return set(re.findall(r"\d[\d,.]*\d|\d", text))

    result = programs.invoke("bench --compare results/bench.json results/bench-alone.json")
    assert result.exit_code == 0, result.stderr
    assert figures(read("comparison")) <= figures(result.stdout)


@pytest.fixture
def cut_short(root, tmp_path):
    """Gives the output of a released job that stopped in its second line, with its resume file beside it."""

    def place(name):
        stored, output = V1 / "files/jobs", tmp_path / f"{name}.jsonl"
        journal = (stored / f".{name}.jsonl.resume").read_text()
        if hashed := JOBS[name].get("hashed"):  # its fingerprint depends on where the files lie
            journal = journal.replace("<fingerprint>", rehash(hashed, root))
        output.with_name(f".{output.name}.resume").write_text(journal)
        # The added space would be lost if the job started again.
        output.write_bytes((stored / output.name).read_bytes().replace(b"\n", b" \n"))
        return output

    return place


def resuming(name, output, flags=""):
    line = re.sub(r"--model \S+", "", JOBS[name]["line"]) if "--model" in flags else JOBS[name]["line"]
    return f"{line} --output {output} --resume {flags}"


def assert_resumed(name, output):
    assert output.read_bytes().split(b"\n")[0].endswith(b" ")
    assert_kept(JOBS[name]["gave"], programs.parsed(output))


@pytest.mark.parametrize("name", LOCAL_JOBS)
def test_a_released_job_resumes_to_its_released_result(cut_short, name):
    result = programs.invoke(resuming(name, output := cut_short(name)))
    assert result.exit_code == 0, result.stderr
    assert_resumed(name, output)


def test_a_released_job_resumes_with_flags_that_change_no_score(cut_short):
    flags = "--memory-limit 200000000 --no-streams --no-graphs --backend torch --dtype float32 --skip-bad"
    result = programs.invoke(resuming("scalar", output := cut_short("scalar"), flags))
    assert result.exit_code == 0, result.stderr
    assert_resumed("scalar", output)


def test_a_released_job_on_hub_models_resumes_from_the_cache(cut_short, root):
    """It runs as a program, since the hub's client reads its environment at import."""
    line = resuming("hub", output := cut_short("hub"), "--device cpu")
    command = [sys.executable, "-m", "sidebranch", *shlex.split(line)]
    result = subprocess.run(command, env=hub_environment(root), capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert_resumed("hub", output)


def assert_refused(name, output, flags=""):
    before, result = output.read_bytes(), programs.invoke(resuming(name, output, flags))
    assert (result.exit_code, output.read_bytes()) == (2, before)
    assert "cannot resume" in result.stderr


def with_a_new_fingerprint(name, output):
    """Resumes a released job, which replaces its fingerprint, and then cuts it short again."""
    before = output.read_bytes()
    assert programs.invoke(resuming(name, output)).exit_code == 0
    output.write_bytes(before)
    return output


# These change the reward, but not the finished record's scores. A released fingerprint is of the older form, so only
# the scores are compared, and the job goes on.
SAME_SCORES = [("scalar", "--max-length 500"), ("scalar", "--dtype bfloat16"), ("rule", "--model recipes/answer.toml")]


@pytest.mark.parametrize(("name", "flags"), [(name, one) for name in JOBS for one in JOBS[name]["other_flags"]])
def test_a_released_job_is_refused_with_another_reward_or_flag(cut_short, name, flags):
    output = cut_short(name)
    if (name, flags) in SAME_SCORES:
        assert "compared by scores alone" in programs.invoke(resuming(name, output, flags)).stderr
        output = with_a_new_fingerprint(name, cut_short(name))
    assert_refused(name, output, flags)


@pytest.mark.parametrize(("name", "file"), [(name, one) for name in JOBS for one in JOBS[name]["other_files"]])
def test_a_released_job_is_refused_once_a_file_has_changed(cut_short, name, file):
    """An added newline changes no score, so in a reward's file only a new fingerprint shows it."""
    output, before = cut_short(name), Path(file).read_bytes()
    if not file.startswith("inputs/"):
        output = with_a_new_fingerprint(name, output)
    try:
        Path(file).write_bytes(before + b"\n")
        assert_refused(name, output)
    finally:
        Path(file).write_bytes(before)


def test_a_released_job_that_embedded_reasoning_is_refused_with_nothing_lost(cut_short, reads_reasoning):
    reads_reasoning()
    assert_refused("sum", cut_short("sum"))


@pytest.mark.parametrize(
    ("today", "is_kept"),
    [
        ({"scores": [0.500009], "id": "any", "index": 1, "added": 0}, True),
        ({"scores": [0.50002], "id": "any", "index": 1}, False),
        ({"scores": [math.nan], "id": "any", "index": 1}, False),
        ({"scores": [0.5, 0.5], "id": "any", "index": 1}, False),
        ({"scores": [0.5], "id": 7, "index": 1}, False),
        ({"scores": [0.5], "id": "any", "index": True}, False),
        ({"scores": [0.5], "id": "any"}, False),
    ],
)
def test_the_comparison_allows_only_additions_and_rounding(today, is_kept):
    assert any(differences({"scores": [0.5], "id": "<text>", "index": 1}, today)) != is_kept

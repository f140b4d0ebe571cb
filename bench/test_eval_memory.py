"""The peak memory and the time of `eval` on some records, and on ten times as many, each in its own process."""

import json
import random
import subprocess
import sys

import pytest

from performance.figures import Figure
from sidebranch.benchmark.timing import timed
from testing import tiny

RECORDS = 5000
MOST_GROWTH = 0.2
# The peak that `wait4` gives starts from this process's, which holds torch. So the command reads its own as it ends.
PROGRAM = """
import atexit, pathlib, re, sys
from sidebranch.cli.app import main
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]))
main()
"""


def write_records(path, count, is_pair=True, words=200):
    """Every text is distinct, and the scores are random, so half of the pairs are wrong."""
    chance = random.Random(0)

    def text():
        return " ".join(chance.choices(tiny.WORDS, k=words))

    with path.open("w") as file:
        for number in range(count):
            record = {"id": number, "subset": f"part {number % 5}", "prompt": text()}
            if is_pair:
                record |= {"chosen": text(), "rejected": text()}
                record |= {"score_chosen": chance.random(), "score_rejected": chance.random()}
            else:
                record |= {"responses": [text() for _ in range(4)], "labels": chance.choices([0, 1], k=4)}
                record |= {"scores": [chance.random() for _ in range(4)]}
            print(json.dumps(record | {"answer": text()[:20]}), file=file)


@pytest.fixture
def report_growth(tmp_path, report):
    def measure(count, flags, options):
        """Returns the peak megabytes and the seconds."""
        write_records(tmp_path / "in.jsonl", count, **options)
        command = [
            sys.executable,
            "-c",
            PROGRAM,
            "eval",
            "in.jsonl",
            "--report",
            "report.html",
            "--force",
            *map(str, flags),
        ]
        output, seconds = timed(lambda: subprocess.check_output(command, cwd=tmp_path, text=True))
        summary, kibibytes = output.splitlines()
        assert json.loads(summary)["records"] == count
        return int(kibibytes) * 1024 / 1e6, seconds

    def report_growth(name, *flags, count=RECORDS, **options):
        (few, _), (many, seconds) = (measure(each, flags, options) for each in (count, 10 * count))
        growth = Figure(many / few - 1, "%", at_most=MOST_GROWTH)
        report.add("eval_memory", name, before=Figure(few, "MB"), after=Figure(many, "MB"), growth=growth)
        report.add("eval_memory", name, seconds=Figure(seconds, "s"))

    return report_growth


def test_scored_pairs(report_growth):
    report_growth("pairs", "--scored")


def test_scored_candidates(report_growth):
    report_growth("candidates", "--scored", is_pair=False)


def test_a_paired_comparison(report_growth):
    report_growth("against", "--scored", "--against", "in.jsonl")


def test_a_rule_with_parquet_output(report_growth, tmp_path):
    rule = tiny.write_recipe(tmp_path / "answer.toml", kind="answer")
    report_growth("parquet", "--model", rule, "--output", "out.parquet", "--overwrite-fields")


def test_a_model(report_growth, tmp_path):
    folder = tiny.save(tmp_path / "model", tiny.make_model(num_hidden_layers=2))
    report_growth("model", "--model", folder, count=1000, words=40)

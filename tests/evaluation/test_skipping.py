"""Bad records, and what an evaluation keeps in memory."""

import gc
import json
import re

import pytest

from sidebranch.evaluation.case import EvalCase
from sidebranch.evaluation.summary import Summariser

GOOD = [{"prompt": "river?", "chosen": word, "rejected": "no"} for word in ("yes", "blue", "stone")]


@pytest.fixture
def skipping(evaluate):
    return lambda *arguments, **options: evaluate(*arguments, "--skip-bad", **options)


def figures(summary):
    return {key: value for key, value in summary.items() if key not in ("cost", "notes", "skipped")}


def test_skip_bad_counts_each_kind_of_bad_record_and_changes_no_figure(skipping, evaluate, write, checkpoint, tmp_path):
    bad = [
        "no object",
        {"prompt": "a", "response": "b"},
        {"chosen": "b", "rejected": "c"},
        {"prompt": "a", "responses": ["b"], "labels": []},
        GOOD[0] | {"chosen": "a " * 2000},
    ]
    clean = evaluate(write(GOOD), "--model", checkpoint(), "--dtype", "float32")
    output = tmp_path / "out.jsonl"
    summary = skipping(
        write([GOOD[0], *bad, *GOOD[1:]]), "--model", checkpoint(), "--dtype", "float32", "--output", output
    )
    assert (figures(summary), summary["skipped"], clean["skipped"]) == (figures(clean), 5, 0)
    assert "5 bad records were skipped" in summary["notes"][0]
    assert "record 2 (line 2): expected a JSON object" in summary["notes"][0]
    marked = ["sidebranch_error" in json.loads(line) for line in output.read_text().splitlines()]
    assert marked == [False, *[True] * 5, False, False]
    assert figures(skipping(output, "--scored")) == figures(clean)
    assert "only --skip-bad leaves it out" in evaluate(output, "--scored", refused=True)


def test_skip_bad_compares_the_records_that_both_runs_scored(skipping, write):
    records = [record | {"score_chosen": 1, "score_rejected": 0} for record in GOOD]
    other = write([records[2] | {"score_chosen": -1}, GOOD[0], records[1]], "other.jsonl")
    summary = skipping(write(records), "--scored", "--against", other)
    assert (summary["records"], summary["skipped"], summary["against"]["other"]["accuracy"]) == (2, 1, 0.5)


def test_a_file_with_only_bad_records_is_refused(skipping, write):
    assert re.search("no record to evaluate.*has no score_chosen", skipping(write(GOOD), "--scored", refused=True))


@pytest.mark.parametrize("flags", [(), ("--limit", 500), ("--against", "in.jsonl")])
def test_only_the_worst_cases_are_still_held_at_the_end(flags, scored, monkeypatch, tmp_path):
    held, finish = [], Summariser.finish

    def counting_finish(*arguments):
        findings = finish(*arguments)
        held.append(sum(type(each) is EvalCase and each.subset == "held" for each in gc.get_objects()))
        return findings

    monkeypatch.setattr(Summariser, "finish", counting_finish)
    monkeypatch.chdir(tmp_path)
    records = [GOOD[0] | {"subset": "held", "score_chosen": 0, "score_rejected": number} for number in range(600)]
    gc.collect()
    scored(records, *flags)
    assert 20 <= held[0] <= 21  # A loop's variable may still hold the last case.

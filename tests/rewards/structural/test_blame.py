import json
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

import sidebranch
from sidebranch import ModelError
from sidebranch.cli.app import app
from testing import tiny

NAMES = ["style", "quality"]


@pytest.fixture
def load(structural):
    return lambda **keys: sidebranch.load(structural(branches=NAMES, **keys))


def table(explained, field):
    return np.array([list(getattr(each, field).values()) for each in explained])


def test_with_no_stored_mean_a_contribution_is_measured_against_its_prompts(load):
    explained = load().explain(["river", "stone", "river", "river"], ["yes", "no", "a light", "42"])
    alone = explained.pop(1)
    assert (alone.relative, alone.weakest) == ({}, min(alone.parts, key=alone.parts.get))
    relative = table(explained, "parts") - table(explained, "parts").mean(0)
    assert table(explained, "relative") == pytest.approx(relative, abs=1e-6)
    assert [each.weakest for each in explained] == [NAMES[row.argmin()] if row.min() < 0 else None for row in relative]


@pytest.mark.parametrize("count", [2, 3])
def test_equal_responses_get_no_blame(count, load):
    for explanation in load().explain("river", ["a stone"] * count):
        assert (explanation.relative, explanation.weakest) == (dict.fromkeys(NAMES, 0), None)


def test_a_stored_mean_holds_for_the_branches_that_were_trained(load, structural, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(tie_word_embeddings=True, **tiny.STOPS), tmp_path / "trained")
    (file := folder / "mean_contributions.json").write_text('{"quality": 100, "style": -100}')
    [found] = load(model=folder).explain("river", ["yes"])
    assert found.relative == pytest.approx(
        {"style": found.parts["style"] + 100, "quality": found.parts["quality"] - 100}
    )
    assert found.weakest == "quality"
    assert sidebranch.load(structural(model=folder, branches=["style"])).explain("river", ["yes"])[0].relative == {}
    file.write_text('{"quality": NaN, "style": 0}')
    with pytest.raises(ModelError, match=r"mean_contributions\.json"):
        load(model=folder)


def test_eval_counts_the_weakest_within_each_record_also_through_a_server(load, serve, tmp_path):
    pairs = [("yes", "no"), ("a light", "42"), ("seven", "blue"), ("no", "yes")]
    (file := tmp_path / "in.json").write_text(
        json.dumps([{"prompt": "river", "chosen": a, "rejected": b} for a, b in pairs])
    )
    expected, report = [load().explain("river", pair) for pair in pairs], tmp_path / "report.html"
    arguments = ["eval", str(file), "--model", serve(load()).url, "--report", str(report)]
    summary = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)
    sides = dict(zip(("chosen", "rejected"), zip(*expected, strict=True), strict=True))
    assert summary["weakest"] == {
        name: {side: [each.weakest for each in explained].count(name) for side, explained in sides.items()}
        for name in NAMES
    }
    assert "below its usual contribution" in report.read_text()

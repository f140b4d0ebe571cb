"""TRL's real trainer on two ranks, which divide a group between them."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import sidebranch
from testing.ranks import LAUNCHES, rank_environments, run_on_forked_ranks

ROOT = Path(__file__).parents[2]


def run_in_new_interpreters(command):
    ranks = [subprocess.Popen(command, cwd=ROOT, env=os.environ | each) for each in rank_environments()]
    try:
        assert [process.wait(300) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()


@pytest.mark.parametrize("launch", LAUNCHES)
@pytest.mark.filterwarnings("ignore:a response could not be scored")
def test_groups_are_judged_whole_and_long_completions_get_the_floor(launch, checkpoint, tmp_path, monkeypatch):
    compare = {"kind": "compare", "model": str(checkpoint(head=False, seed=1)), "min_mass": 0}
    short = {"kind": "scalar", "model": str(checkpoint()), "max_length": 32, "name": "short"}
    gated = {"kind": "sum", "part": {"gate": {**short, "name": None}, "wins": compare | {"only_if": "gate"}}}
    (tmp_path / "recipes.json").write_text(json.dumps([compare, short, gated]))
    if launch == "forked":
        from trl import GRPOTrainer  # noqa: F401  # Import it once, and not on each rank.

        monkeypatch.setattr(sys, "argv", ["two_ranks.py", str(tmp_path)])
        run_on_forked_ranks(lambda: runpy.run_path(str(Path(__file__).with_name("two_ranks.py"))))
    else:
        run_in_new_interpreters([sys.executable, "-m", "tests.api.two_ranks", tmp_path])
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in "01")

    one_process, shares = [sidebranch.load(recipe) for recipe in (compare, short, gated)], []
    for mine, theirs, logged in zip(first["steps"], second["steps"], first["logs"], strict=False):
        assert mine["prompts"][-1] == theirs["prompts"][0]
        texts = mine["prompts"] + theirs["prompts"], mine["completions"] + theirs["completions"]
        expected = np.array([reward(*texts) for reward in one_process]).T
        np.testing.assert_allclose(mine["scores"], expected, atol=1e-4)
        is_long = expected[:, 1] == one_process[1](["?"], ["stone " * 99])[0]
        assert logged["rewards/short/unscored"] == pytest.approx(is_long.mean())
        shares.append(is_long.mean())
    assert len(shares) == 3
    assert 0 < np.mean(shares) < 1
    assert first["errors"] == [None, f"on rank 1: {second['errors'][1]}"]
    assert sum(second["alone"]) == pytest.approx(1)
    assert (first["summed"], second["summed"], first["keys"]) == ([-0.5], [1.5], second["keys"])
    assert sum(key.endswith("/c/inner") for key in first["keys"]) == 2

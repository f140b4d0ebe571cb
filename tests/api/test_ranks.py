"""TRL's real trainer on two ranks, which divide a group between them."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import sidebranch

ROOT = Path(__file__).parents[2]


@pytest.mark.filterwarnings("ignore:a response could not be scored")
def test_groups_are_judged_whole_and_long_completions_get_the_floor(checkpoint, tmp_path):
    compare = {"kind": "compare", "model": str(checkpoint(head=False, seed=1)), "min_mass": 0}
    short = {"kind": "scalar", "model": str(checkpoint()), "max_length": 32, "name": "short"}
    gated = {"kind": "sum", "part": {"gate": {**short, "name": None}, "wins": compare | {"only_if": "gate"}}}
    (tmp_path / "recipes.json").write_text(json.dumps([compare, short, gated]))
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.api.two_ranks", tmp_path]
    ranks = [
        subprocess.Popen(command, cwd=ROOT, env=os.environ | shared | dict.fromkeys(("RANK", "LOCAL_RANK"), rank))
        for rank in "01"
    ]
    try:
        assert [process.wait(300) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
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

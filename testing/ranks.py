"""Runs a function on two distributed ranks. They are forked, so that they need not import the libraries again."""

import multiprocessing
import os
import socket
import sys

import pytest
import torch

# For parametrising a test by how its ranks start. Only `-m slow` starts new interpreters, as a real launcher does.
LAUNCHES = [
    pytest.param(
        "forked",
        marks=[
            pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="cannot fork here"),
            pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
        ],
    ),
    pytest.param("new interpreters", marks=pytest.mark.slow),
]


def rank_environments():
    """Returns the environment variables that torchrun would set for each of two ranks on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    return [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]


def run_on_forked_ranks(function):
    """Calls `function` on each rank, and fails unless it returns on both."""
    from accelerate.state import AcceleratorState

    def run(environment):
        os.environ.update(environment)
        torch.set_num_threads(1)
        AcceleratorState._reset_state(reset_partial_state=True)  # An earlier test may have set it up for one process.
        function()

    ranks = [multiprocessing.get_context("fork").Process(target=run, args=[each]) for each in rank_environments()]
    for rank in ranks:
        rank.start()
    try:
        for rank in ranks:
            rank.join(300)
        assert [rank.exitcode for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()

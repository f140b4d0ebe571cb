from functools import cache, partial

import psutil
import pytest
import torch

import sidebranch
from sidebranch.runtime import loading
from sidebranch.runtime.parallel.runner import RankGroup

SIZES = {"num_attention_heads": 8, "num_key_value_heads": 4}  # 2 and 4 ranks divide these.


@pytest.fixture(scope="module")
def groups():
    """A group of ranks of each size, shared by a module's tests, since a rank takes seconds to import torch."""
    started = []

    @cache
    def get(size):
        started.append(RankGroup(torch.device("cpu"), size))
        return started[-1]

    yield get
    for group in started:
        group.stop()


@pytest.fixture
def load(groups, monkeypatch):
    """`sidebranch.load` on a CPU, with the shared ranks."""
    monkeypatch.setattr(loading, "find_group", lambda runners, device, size: groups(size))
    return partial(sidebranch.load, device="cpu")


def ranks_under(process=None):
    """Returns the rank processes below a process, by default this one, in the order of their ranks."""
    children = [each for each in psutil.Process(process).children(recursive=True) if is_alive(each)]
    ranks = [each for each in children if "sidebranch.runtime.parallel.processes" in each.cmdline()]
    return sorted(ranks, key=lambda each: each.cmdline()[4])


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

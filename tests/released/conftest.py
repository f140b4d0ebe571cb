import pytest

from sidebranch.rewards import semantic
from sidebranch.text import truncation
from tests.released import records


@pytest.fixture(scope="session")
def released_files(tmp_path_factory):
    root = records.lay_out(tmp_path_factory.mktemp("released").resolve())
    (root / "out").mkdir()
    return root


@pytest.fixture(autouse=True)
def root(released_files, monkeypatch):
    """Every test runs in the folder of the stored files, and leaves them as they were."""
    monkeypatch.chdir(released_files)
    return released_files


@pytest.fixture(autouse=True)
def reads_reasoning(monkeypatch):
    """The recorded release embedded reasoning, and cut it only after the reply. The changelog has both changes.

    A test that calls this fixture's value sees today's rewards.
    """
    with monkeypatch.context() as patch:
        patch.setattr(semantic, "_reply", lambda turn, is_open: turn["content"])
        patch.setattr(truncation, "is_one_text", lambda response: len(response) == 1)
        yield patch.undo

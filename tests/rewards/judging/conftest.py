import warnings

import pytest

import sidebranch
from testing import tiny


@pytest.fixture(scope="session")
def model(checkpoint):
    return checkpoint(head=False, **tiny.STOPS)


@pytest.fixture
def load(model):
    """A random model has no wish to answer, so any probability on the choices counts as a verdict."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "some of the judge's")
        yield lambda kind="judge", **keys: sidebranch.load(
            {"kind": kind, "model": model, "dtype": "float32", "min_mass": 0, **keys}
        )


@pytest.fixture(scope="session")
def decode():
    return tiny.make_tokenizer().decode

"""A dict with a recipe's keys is the same reward as the file."""

import pickle
import shutil
import tomllib
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest
import torch

import sidebranch
from sidebranch import InputError
from testing import reference, tiny

JOB = tiny.candidates(prompts=1)
RECIPES = Path(__file__).parents[1] / "released/v1/files/recipes"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", ["scalar-keys", "implicit", "structural-keys", "over-critique", "semantic-keys", "sum"]
)
def test_a_dict_has_the_fingerprint_of_its_file(name, monkeypatch):
    monkeypatch.chdir(RECIPES)
    from_dict = sidebranch.load(tomllib.loads(Path(f"{name}.toml").read_text()))
    assert from_dict.evaluator.fingerprint() == sidebranch.load(f"{name}.toml").evaluator.fingerprint()


def test_a_pickle_of_nested_sums_outlives_the_dict_and_the_working_folder(checkpoint, tmp_path, monkeypatch):
    shutil.copytree(checkpoint(), tmp_path / "model")
    (tmp_path / "t.jinja").write_text(tiny.CHAT_TEMPLATE)
    scalar = {"kind": "scalar", "model": "model", "weight": 3, "chat_template": "t.jinja"}
    inner = {"kind": "sum", "weight": 0.5, "part": {"head": scalar}}
    monkeypatch.chdir(tmp_path)
    reward = sidebranch.load({"kind": "sum", "part": {"inner": inner, "right": {"kind": "answer"}}}, memory_limit="1GB")
    scalar.clear()
    monkeypatch.chdir(tmp_path.parent)
    expected = 1.5 * reference.scalar_scores(checkpoint(), ["river?"] * 2, ["yes", "no"]) + [1, 0]
    for each in (reward, pickle.loads(pickle.dumps(reward))):
        scores = each.score("river?", ["yes", "no"], columns={"answer": ["yes"] * 2})
        assert (each.__name__, scores) == ("sum", pytest.approx(expected, abs=1e-4))


def test_a_dict_takes_values_as_a_program_has_them(checkpoint):
    keys = {"kind": "scalar", "model": checkpoint(), "dtype": torch.float32, "device": torch.device("cpu")}
    reward = sidebranch.load(MappingProxyType(keys | {"max-length": np.int64(500), "revision": None}))
    assert reward.__name__ == checkpoint().name
    plain = sidebranch.load({"kind": "scalar", "model": str(checkpoint()), "max_length": 500, "dtype": "float32"})
    assert reward.evaluator.fingerprint() == plain.evaluator.fingerprint()
    assert reward.score(*JOB) == pytest.approx(reference.scalar_scores(checkpoint(), *JOB), abs=1e-4)
    as_tuple, as_list = (sidebranch.load({"kind": "structure", "tags": form(["a", "b"])}) for form in (tuple, list))
    assert as_tuple.evaluator.fingerprint() == as_list.evaluator.fingerprint()


ENDLESS = {"kind": "sum"}
ENDLESS["part"] = {"again": ENDLESS}


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({}, "kind must be one of"),
        ({"kind": "scalar", "model": None}, "needs a model"),
        ({"kind": "scalar", "modle": None}, "unknown key 'modle'; did you mean model"),
        ({"kind": "scalar", "model": "m", "max_length": "5"}, "max_length must be a whole number"),
        ({"kind": "answer", 1: 2}, "a key must be text"),
        ({"kind": "answer", "format_version": 2}, "newer sidebranch"),
        ({"kind": "sum", "part": [{"kind": "answer"}]}, "part must be a table"),
        ({"kind": "sum", "part": {0: {"kind": "answer"}}}, "a part's name must be text"),
        ({"kind": "sum", "part": {"a": {"kind": "answer", "wieght": 1}}}, r"\[part.a\]: unknown key 'wieght'"),
        (ENDLESS, "holds itself"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_dict_names_its_cause(keys, cause):
    with pytest.raises(InputError, match=f"^the recipe: .*{cause}"):
        sidebranch.load(keys)

import re
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest

import sidebranch
from sidebranch import InputError
from testing import tiny

JOB = tiny.candidates(prompts=1)


def test_paths_are_relative_to_the_file_wherever_the_program_runs(checkpoint, tmp_path, monkeypatch):
    for name, seed in (("recipes/policy", 0), ("reference", 1), ("policy", 2)):
        shutil.copytree(checkpoint(head=False, seed=seed), tmp_path / name)
    tiny.write_recipe(tmp_path / "recipes/dpo.toml", kind="implicit", model="policy", reference="../reference")
    monkeypatch.chdir(tmp_path)
    reward = sidebranch.load("recipes/dpo.toml")
    assert reward.__name__ == "dpo"
    np.testing.assert_array_equal(
        reward.score(*JOB), sidebranch.load("recipes/policy", reference="reference").score(*JOB)
    )


def test_an_argument_overrides_the_recipe_even_with_its_default_value(recipe, checkpoint):
    path = recipe(kind="scalar", model=checkpoint(), dtype="float16", device="cpu")
    for arguments, dtype in (({}, "torch.float16"), ({"dtype": "auto"}, "torch.float32")):
        assert str(sidebranch.load(path, **arguments).engine.runners[0].model.dtype) == dtype


def test_a_recipe_as_windows_saves_it_gives_the_same_scores(checkpoint, tmp_path):
    text = f"\ufeff# mine\r\n\r\nKind = 'Scalar'\r\nMODEL = '{checkpoint()}'\r\nmax-length = 500\r\n"
    (tmp_path / "R.TOML").write_bytes(text.encode())
    scores = sidebranch.load(tmp_path / "R.TOML").score(*JOB)
    np.testing.assert_array_equal(scores, sidebranch.load(checkpoint()).score(*JOB))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"model = 'm'", "kind must be one of scalar, implicit"),
        (b"kind = 'cloud'", "not 'cloud'"),
        (b"kind = 'scalar'", "needs a model"),
        (b"kind = 'critique'\nmodel = 'm'\nsample = 3", "unknown key 'sample'; did you mean samples"),
        (b"kind = 'scalar'\nmodel = 'm'\nsamples = 3", "unknown key 'samples'"),
        (b"kind = 'critique'\nmodel = 'm'\nsamples = '3'", "samples must be a whole number, not '3'"),
        (b"kind = 'critique'\nmodel = 'm'\nsamples = true", "samples must be a whole number"),
        (b"kind = 'critique'\nmodel = 'm'\ntemperature = nan", "temperature cannot be nan"),
        (b"kind = 'scalar'\nmodel = 'm'\nModel = 'n'", "has model twice"),
        (b"kind = 'scalar'\nmodel = 'm'\ndtype = 'int8'", "dtype must be one of auto, float32, .*not 'int8'"),
        (b"kind = 'scalar'\nmodel = 'm'\ntemplated = 'true'", "templated must be true or false, not 'true'"),
        (b"kind = 'answer'\nprefilled = 1", "prefilled must be true or false, not 1"),
        (b"kind = 'answer'\ncolumn = ' '", "column cannot be ' '"),
        (b"kind = 'semantic'\nmodel = 'm'\nscale = true", "scale must be a number, not True"),
        (b"kind = 'semantic'\nmodel = 'm'\nbaseline = 3", "baseline must be a path in quotes, not 3"),
        (b"model = 'http://127.0.0.1'\napi_key = 1234", "api_key must be printable ASCII, and not empty$"),
        (b"kind = scalar", "not valid TOML.*line 1"),
        ("kind = 'scalar'".encode("utf-16"), "not UTF-8"),
        (b"#" * (1 << 20) + b"\n", "too large"),
        (None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_recipe_names_its_file_and_cause(text, cause, tmp_path):
    if text is not None:
        (tmp_path / "r.toml").write_bytes(text)
    with pytest.raises(InputError, match=rf"r\.toml: .*{cause}"):
        sidebranch.load(tmp_path / "r.toml")


@pytest.mark.parametrize(("name", "parts"), [("structural", 5), ("search", 4), ("critique", 8)])
def test_the_examples_work_with_a_small_model_swapped_in(name, parts, checkpoint, tmp_path):
    path = shutil.copytree(Path(__file__).parents[2] / "docs/examples", tmp_path / "examples") / f"{name}.toml"
    model = checkpoint(tie_word_embeddings=True, max_position_embeddings=2048, **tiny.STOPS)
    path.write_text(re.sub(r'(?m)^(model|generator) = ".*?"', rf'\1 = "{model}"', path.read_text()))
    with warnings.catch_warnings(action="ignore"):
        assert len(sidebranch.load(path).explain("The capital?", ["Sydney"])[0].parts) == parts


def test_only_an_implicit_reward_takes_a_reference_and_it_needs_one(recipe, checkpoint):
    with pytest.raises(InputError, match="a scalar reward takes no reference"):
        sidebranch.load(recipe(kind="scalar", model=checkpoint()), reference="none")
    with pytest.raises(InputError, match="needs a reference"):
        sidebranch.load(recipe(kind="implicit", model=checkpoint(head=False)))

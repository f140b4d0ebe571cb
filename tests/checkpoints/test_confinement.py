"""A downloaded folder may use its own files and the models that it names, and nothing else."""

import json
import shutil

import numpy as np
import pytest
from transformers import dynamic_module_utils

import sidebranch
from sidebranch import ModelError
from testing import reference, tiny
from tests.runtime.test_transformers_runner import CODE, gpt2

pytestmark = pytest.mark.filterwarnings("ignore:.*(slower path|never trained|cannot grant)")

OUTSIDE = "outside the model's folder"


def edit(file, **changes):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint(tie_word_embeddings=True, **tiny.STOPS), tmp_path / "model")


@pytest.fixture
def private(tmp_path):
    """A file of the user's, beside a config.json that belongs to some other program."""
    (tmp_path / "home").mkdir()
    edit(tmp_path / "home/config.json")
    edit(file := tmp_path / "home/notes.jsonl", text="the river")
    return file


@pytest.fixture
def with_code(tmp_path, monkeypatch):
    """A model whose code leaves a file behind when it runs, and that file."""
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, ran = gpt2(tmp_path / tmp_path.name), tmp_path / "ran"
    (folder / "custom.py").write_text(CODE.format(ran=str(ran)))
    classes = {"AutoConfig": "custom.Config", "AutoModelForSequenceClassification": "custom.Doubled"}
    edit(folder / "config.json", model_type="home-made", auto_map=classes)
    return folder, ran


GRANT = {"kind": "scalar", "model": ".", "trust_remote_code": True}


@pytest.mark.parametrize("named", ["the folder", "its recipe", "a recipe of the folder"])
@pytest.mark.parametrize("version", [{}, {"format_version": 1}])
def test_a_folder_cannot_grant_itself_trust(named, version, with_code, tmp_path):
    folder, ran = with_code
    model = {
        "the folder": folder,
        "its recipe": tiny.write_recipe(folder / "reward.toml", **version, **GRANT),
        "a recipe of the folder": tiny.write_recipe(tmp_path / "mine.toml", kind="scalar", model=folder),
    }[named]
    with pytest.warns(UserWarning, match="cannot grant itself"), pytest.raises(ModelError, match="--trust-remote-code"):
        sidebranch.load(model)
    assert not ran.exists()


def test_a_part_of_a_folders_sum_cannot_grant_trust(with_code, folder):
    other, ran = with_code
    tiny.write_recipe(folder / "reward.toml", kind="sum", part={"a": GRANT | {"model": other}})
    with pytest.raises(ModelError, match="--trust-remote-code"):
        sidebranch.load(folder)
    assert not ran.exists()


@pytest.mark.parametrize("by_recipe", [False, True])
def test_the_caller_or_the_callers_recipe_grants_trust(by_recipe, with_code, tmp_path):
    folder, ran = with_code
    tiny.write_recipe(folder / "reward.toml", format_version=1, kind="scalar", model=".")
    if by_recipe:
        sidebranch.load(tiny.write_recipe(tmp_path / "reward.toml", **GRANT | {"model": folder}))
    else:
        sidebranch.load(folder, trust_remote_code=True)
    assert ran.exists()


@pytest.mark.parametrize("route", ["absolute", "climbing", "home", "link", "linked folder"])
def test_a_folders_recipe_reads_no_file_of_the_users(route, folder, private, monkeypatch):
    monkeypatch.setenv("HOME", str(private.parent))
    (folder / "link.jsonl").symlink_to(private)
    (folder / "linked").symlink_to(private.parent)
    paths = {"absolute": private, "climbing": "../home/notes.jsonl", "home": "~/notes.jsonl", "link": "link.jsonl"}
    knowledge = paths.get(route, "linked/notes.jsonl")
    settings = {"kind": "structural", "model": ".", "generator": ".", "max_new_tokens": 2, "knowledge": knowledge}
    tiny.write_recipe(folder / "reward.toml", format_version=1, **settings)
    with pytest.raises(ModelError, match=f"knowledge leads to {private}, which is {OUTSIDE}"):
        sidebranch.load(folder)
    assert sidebranch.load(folder, trust_remote_code=True).score("river", ["b"]).shape == (1,)


def test_a_folders_adapters_and_baselines_are_held_to_it_too(folder, private):
    for settings in (
        {"kind": "structural", "model": ".", "branch": {"style": {"Adapter": private.parent}}},
        {"kind": "sum", "part": {"a": {"kind": "semantic", "model": ".", "baseline": private}}},
    ):
        tiny.write_recipe(folder / "reward.toml", **settings)
        with pytest.raises(ModelError, match=OUTSIDE):
            sidebranch.load(folder)


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("model.safetensors.index.json", "weight_map", {"score.weight": "../home/notes.jsonl"}),
        ("pytorch_model.bin.index.json", "weight_map", {"score.weight": "PRIVATE"}),
        ("config.json", "transformers_weights", "../home/model.safetensors"),
        ("config.json", "configuration_files", ["config./../../home/config.json"]),
        ("tokenizer_config.json", "fast_tokenizer_files", ["../home/tokenizer.1.json"]),
        ("tokenizer_config.json", "gguf_file", "../home/notes.jsonl"),
        ("tokenizer_config.json", "vocab_file", "PRIVATE"),
        ("tokenizer_config.json", "vocab", "PRIVATE"),
        ("tokenizer_config.json", "init_inputs", ["PRIVATE"]),
    ],
)
def test_a_folders_json_names_no_file_elsewhere(file, key, value, folder, private):
    edit(folder / file, **json.loads(json.dumps({key: value}).replace("PRIVATE", str(private))))
    with pytest.raises(ModelError, match=OUTSIDE):
        sidebranch.load(folder)


def test_a_vocabulary_that_is_a_path_is_refused(folder, private):
    edit(folder / "tokenizer.json", model={"type": "WordPiece", "vocab": str(private)})
    with pytest.raises(ModelError, match="names a file in place of its vocabulary"):
        sidebranch.load(folder)


def test_an_embedders_modules_are_held_to_its_folder(embedder, private, recipe, tmp_path):
    folder = shutil.copytree(embedder, tmp_path / "embedder")
    (folder / "modules.json").write_text((folder / "modules.json").read_text().replace("1_Pooling", "../home"))
    with pytest.raises(ModelError, match=OUTSIDE):
        sidebranch.load(recipe(kind="semantic", model=folder))


def test_a_template_may_link_to_another_model_but_not_to_a_users_file(folder, private, checkpoint):
    expected = reference.scalar_scores(folder, ["a"], ["b"])
    edit(folder / "tokenizer_config.json", vocab_file="/the/authors/vocab.json")
    (template := folder / "chat_template.jinja").unlink()
    template.symlink_to(checkpoint() / template.name)
    np.testing.assert_allclose(sidebranch.load(folder, dtype="float32").score("a", ["b"]), expected, atol=1e-4)
    template.unlink()
    template.symlink_to(private)
    with pytest.raises(ModelError, match=OUTSIDE):
        sidebranch.load(folder)


def test_a_config_cannot_choose_a_kernel_repository(tmp_path):
    folder = gpt2(tmp_path)
    expected = reference.scalar_scores(folder, ["a"], ["b"])
    # The name is no valid repository, so a regression fails here without asking the hub for anything.
    edit(folder / "config.json", attn_implementation="no such kernel", experts_implementation="no such kernel")
    np.testing.assert_allclose(sidebranch.load(folder, dtype="float32").score("a", ["b"]), expected, atol=1e-4)


def test_a_folder_with_only_old_file_names_cannot_grant_itself_trust(with_code):
    folder, ran = with_code
    (folder / "tokenizer_config.json").unlink()
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.warns(UserWarning, match="cannot grant itself"), pytest.raises(ModelError):
        sidebranch.load(tiny.write_recipe(folder / "reward.toml", **GRANT))
    assert not ran.exists()


@pytest.mark.parametrize("name", ["{:030x}", "SHA256E-s12--{:064x}.jinja"], ids=["DVC", "git-annex"])
def test_a_folder_of_links_into_a_cache_of_hashes_loads(name, folder, tmp_path):
    expected = reference.scalar_scores(folder, ["a"], ["b"])
    for number, file in enumerate(list(folder.iterdir())):
        file.symlink_to(file.rename(tmp_path / name.format(number)))
    np.testing.assert_allclose(sidebranch.load(folder, dtype="float32").score("a", ["b"]), expected, atol=1e-4)

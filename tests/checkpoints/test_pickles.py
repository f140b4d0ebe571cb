"""Weights in torch's pickle formats, in a folder and in the hub's cache."""

import json
import os
import shutil

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file

import sidebranch
from sidebranch import ModelError
from testing import reference, tiny

JOB = tiny.candidates(prompts=1)


def to_pickles(folder, shards=1, is_archive=True, stem="model", new_stem="pytorch_model"):
    tensors = load_file(folder / f"{stem}.safetensors")
    (folder / f"{stem}.safetensors").unlink()
    names = [f"{new_stem}.bin"] if shards == 1 else [f"{new_stem}-{index}.bin" for index in range(shards)]
    files = {name: names[index * shards // len(tensors)] for index, name in enumerate(tensors)}
    for file in names:
        part = {name: tensor for name, tensor in tensors.items() if files[name] == file}
        torch.save(part, folder / file, _use_new_zipfile_serialization=is_archive)
    if shards > 1:
        (folder / f"{new_stem}.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Puts a folder in an empty hub cache, switches the hub off, and returns the snapshot."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def add(folder, name):
        repository, commit = tmp_path / "hub" / f"models--someone--{name}", "a" * 40
        snapshot = shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)
        return snapshot

    return add


@pytest.mark.parametrize(("shards", "is_archive"), [(1, True), (1, False), (3, False)])
def test_either_format_gives_the_same_scores_and_is_not_read_whole_for_each_tensor(
    shards, is_archive, checkpoint, tmp_path, monkeypatch
):
    folder, loads = to_pickles(shutil.copytree(checkpoint(), tmp_path / "model"), shards, is_archive), []
    monkeypatch.setattr(torch, "load", lambda *a, load=torch.load, **k: loads.append(k["mmap"]) or load(*a, **k))
    assert sidebranch.load(folder).score(*JOB) == pytest.approx(reference.scalar_scores(checkpoint(), *JOB), abs=1e-4)
    assert loads.count(False) <= (2 if shards == 1 else 15)


@pytest.mark.parametrize("shards", [1, 2])
def test_a_cached_model_that_has_only_pickles_loads_offline(shards, checkpoint, cached):
    snapshot = to_pickles(cached(checkpoint(), "old"), shards)
    if shards > 1:  # A repository may list both formats, of which only one was downloaded.
        (snapshot / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "absent.safetensors"}}))
    scores = sidebranch.load("someone/old").score(*JOB)
    assert scores == pytest.approx(reference.scalar_scores(checkpoint(), *JOB), abs=1e-4)


def test_a_cached_adapter_that_has_only_a_pickle_loads_offline(checkpoint, cached, tmp_path):
    adapter = tiny.save_adapter(tmp_path / "adapter", checkpoint(head=False))
    to_pickles(cached(adapter, "lora"), stem="adapter_model", new_stem="adapter_model")
    first, second = (sidebranch.load(name, reference="none").score(*JOB) for name in ("someone/lora", adapter))
    assert first == pytest.approx(second, abs=1e-6)


def list_in_cache(snapshot, *uncached):
    """Stores the list of a commit's files, as the hub's client does when it downloads several."""
    files = {name: {"size": 1, "blob_id": "b" * 40} for name in (*os.listdir(snapshot), *uncached)}
    (trees := snapshot.parents[1] / "trees").mkdir()
    (trees / f"{snapshot.name}.json").write_text(json.dumps({"format_version": 1, "files": files}))


@pytest.mark.parametrize("knowledge", ["none", "listed", "not listed", "known absent"])
def test_offline_a_model_of_plain_text_is_refused_if_trl_may_have_trained_it(knowledge, checkpoint, cached):
    snapshot = cached(checkpoint(), "plain")
    (snapshot / "chat_template.jinja").unlink()
    if knowledge == "known absent":
        (absent := snapshot.parents[1] / ".no_exist" / snapshot.name).mkdir(parents=True)
        (absent / "training_args.bin").touch()
    elif knowledge != "none":
        list_in_cache(snapshot, "training_args.bin" if knowledge == "listed" else "README.md")
    if knowledge in ("none", "listed"):
        with pytest.raises(ModelError, match=r"whether TRL trained it.*training_args\.bin"):
            sidebranch.load("someone/plain")
    else:
        expected = reference.head_values(checkpoint(), [tiny.make_tokenizer().encode("the river")])
        assert sidebranch.load("someone/plain").score("the", [" river"]) == pytest.approx(expected, abs=1e-4)


def test_offline_a_sharded_model_loads_without_the_files_that_no_score_depends_on(checkpoint, cached, tmp_path):
    sharded = tiny.save(tmp_path / "sharded", tiny.make_model(), max_shard_size="100KB")
    list_in_cache(cached(sharded, "sharded"), "trainer_state.json", "training_args.bin", "LICENSE.txt")
    scores = sidebranch.load("someone/sharded").score(*JOB)
    assert scores == pytest.approx(reference.scalar_scores(checkpoint(), *JOB), abs=1e-4)


@pytest.mark.parametrize("file", ["chat_template.jinja", "value_head.safetensors", "input_format.json", "reward.toml"])
def test_offline_a_model_is_refused_without_a_file_that_its_scores_depend_on(file, checkpoint, cached):
    ((snapshot := cached(checkpoint(), "part")) / file).unlink(missing_ok=True)
    list_in_cache(snapshot, "all_results.json", file)
    with pytest.raises(ModelError, match=file):
        sidebranch.load("someone/part")


@pytest.mark.parametrize("is_archive", [True, False])
def test_a_pickle_runs_no_code(is_archive, checkpoint, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = to_pickles(shutil.copytree(checkpoint(), tmp_path / "model"))
    torch.save({"a": MakesFolder()}, folder / "pytorch_model.bin", _use_new_zipfile_serialization=is_archive)
    with pytest.raises(ModelError, match=r"cannot read pytorch_model\.bin"):
        sidebranch.load(folder)
    assert not (tmp_path / "ran").exists()

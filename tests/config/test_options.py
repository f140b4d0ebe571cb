"""An option is declared once, and all that depends on it follows."""

import inspect
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import typer.main

import sidebranch
from sidebranch.api.building import read_arguments
from sidebranch.cli.app import app
from sidebranch.config.fingerprint import files_digest, fingerprint, weights_stamp
from sidebranch.config.keys import ModelKeys, recipe_schema
from sidebranch.config.options import ALL_OPTIONS, LOCAL_OPTIONS, Declaration, Options


def test_load_the_flags_and_recipes_have_the_declared_options():
    assert list(inspect.signature(sidebranch.load).parameters) == ["model", *ALL_OPTIONS]
    assert {flag.name for flag in typer.main.get_command(app).commands["score"].params} >= {"model", *ALL_OPTIONS}
    assert recipe_schema(ModelKeys, False).model_fields.keys() == {"kind", "model", *LOCAL_OPTIONS} - {"reference"}
    assert all(declared.help in sidebranch.load.__doc__ for declared in ALL_OPTIONS.values())
    with pytest.raises(TypeError, match="unexpected keyword argument 'max_lenght'"):
        sidebranch.load("a", max_lenght=5)


@pytest.mark.parametrize("name", LOCAL_OPTIONS)
def test_an_option_changes_the_fingerprint_only_if_it_affects_scores(name):
    others = {"dtype": "float16", "backend": "torch", "overflow": "truncate", "streams": False, "graphs": False}
    others |= {"reasoning": "drop", "chat_template_kwargs": {"enable_thinking": False}}
    value = others.get(name, {str: "other", int: 7, float: 0.5, bool: True}[LOCAL_OPTIONS[name].flag_type])
    has_changed = fingerprint({}, Options(**{name: value}), []) != fingerprint({}, Options(), [])
    assert has_changed == LOCAL_OPTIONS[name].affects_scores


def test_a_later_option_changes_the_fingerprint_only_where_it_is_used(monkeypatch):
    @dataclass(frozen=True)
    class Later(Options):
        flavour: str = "plain"

    before = fingerprint({}, Options(), [])
    for table in (LOCAL_OPTIONS, ALL_OPTIONS):
        monkeypatch.setitem(table, "flavour", Declaration(str, ""))
    assert fingerprint({}, Later(), []) == before != fingerprint({}, Later(flavour="salted"), [])


@pytest.mark.parametrize(
    ("written", "size"),
    [("4GB", 4 * 10**9), ("4GiB", 4 << 30), (" 1.5 gib", 3 << 29), ("512MB", 512 * 10**6), ("2_000", 2000), (7, 7)],
)
def test_a_memory_limit_is_bytes_or_a_size(written, size):
    assert read_arguments("m", memory_limit=written)[1] == {"memory_limit": size}
    assert read_arguments({"kind": "scalar", "model": "m", "memory_limit": written})[0].options["memory_limit"] == size


@pytest.mark.parametrize("written", ["4G", "4,5GB", "GB", "-1GB", "0GB", "1.5", "", "nan", 0.5, True, [1]])
def test_a_memory_limit_that_could_be_misread_is_refused(written):
    with pytest.raises(sidebranch.InputError, match="memory_limit must be"):
        sidebranch.load({"kind": "reasoning"}, memory_limit=written)


def test_the_spelling_of_template_variables_does_not_change_the_fingerprint():
    def of(variables):
        return sidebranch.load({"kind": "reasoning"}, chat_template_kwargs=variables).evaluator.fingerprint()

    assert of({"a": 1, "b": [2]}) == of('{"b": [2], "a": 1, "c": null}') != of({"a": 1, "b": [3]})
    assert of({}) == of("{}") == of(None) != of({"a": 1})


def test_a_switch_written_as_text_means_what_it_says(checkpoint):
    def score(templated):
        return sidebranch.load(checkpoint(), templated=templated).score("river?", ["stone"])[0]

    on, off = score(True), score(False)
    assert on != off
    assert list(map(score, ["true", np.True_, "False", np.False_])) == [on, on, off, off]
    with pytest.raises(sidebranch.InputError, match="templated must be true or false, not 'off'"):
        score("off")
    with pytest.raises(sidebranch.InputError, match="templated must be true or false, not 1"):
        score(1)


def test_the_commands_flags_are_built_without_pydantic():
    """Importing pydantic would take a third of the time that `--help` may take."""
    subprocess.run(
        [sys.executable, "-c", "import sys, sidebranch.cli.app; sys.exit('pydantic' in sys.modules)"], check=True
    )


@pytest.mark.parametrize(
    "name",
    [
        "2_Dense/model.safetensors",
        "10_Router/query_0_Dense/config.json",
        "weights/a.safetensors",
        "additional_chat_templates/a.jinja",
        "a.tiktoken",
    ],
)
def test_files_beside_the_usual_ones_count_in_a_reward_and_in_its_sum(name, tmp_path):
    def fingerprints():
        part = fingerprint({}, Options(), [tmp_path])
        return [part, fingerprint({}, Options(), [], [part])]

    (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
    (tmp_path / "config.json").write_text('{"transformers_weights": "weights/a.safetensors"}')
    found = [fingerprints()]
    for content in "ab":
        (tmp_path / name).write_text(content)
        found.append(fingerprints())
    assert len({each for pair in found for each in pair}) == 6


@pytest.mark.parametrize(
    ("name", "is_read"), [("trained/step-5", True), ("models--a--b", True), ("models--a--b/snapshots/c0ffee", False)]
)
def test_only_a_downloaded_commit_in_the_hubs_cache_is_known_by_its_path(name, is_read, tmp_path, monkeypatch):
    monkeypatch.setattr("sidebranch.config.fingerprint.HF_HUB_CACHE", str(tmp_path))
    (folder := tmp_path / name).mkdir(parents=True)
    found = []
    for content in ("a", "bb"):
        (folder / "model.safetensors").write_text(content)
        found.append([fingerprint({}, Options(), [folder]), files_digest([folder]), weights_stamp([folder])])
    assert [before != after for before, after in zip(*found, strict=True)] == [is_read] * 3


def test_the_names_of_a_sums_parts_count_in_its_fingerprint_since_they_choose_the_gate():
    def load(first, second):
        parts = {first: {"kind": "reasoning"}, second: {"kind": "answer"}, "last": {"kind": "answer", "only_if": "a"}}
        return sidebranch.load({"kind": "sum", "part": parts})

    rewards = load("a", "b"), load("b", "a")
    assert [reward.score("?", ["4"], columns={"answer": ["4"]})[0] for reward in rewards] == [1, 2]
    assert len({reward.describe().fingerprint for reward in rewards}) == 2

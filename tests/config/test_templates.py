"""A chat template from a file, and the options that say how text is made."""

import json
import pickle
import shutil

import pytest
from typer.testing import CliRunner

import sidebranch
from sidebranch import InputError, ModelError
from sidebranch.cli.app import app
from testing import tiny

TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }} {{ style }}\né {{ m.content }}<|im_end|>\n{% endfor %}\n"
CHAT = [{"role": "user", "content": "river?"}, {"role": "assistant", "content": "yes"}]


def read_ids(reward):
    return list(reward.explain("river?", ["yes"])[0].token_ids["reward"])


def right_ids(**variables):
    return tiny.make_tokenizer().apply_chat_template(CHAT, chat_template=TEMPLATE, **variables)["input_ids"]


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint(), tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.jinja", TEMPLATE),
        ("template", TEMPLATE),
        ("from windows.txt", "\ufeff" + TEMPLATE.replace("\n", "\r\n")),
        ("tokenizer_config.json", json.dumps({"eos_token": "x", "chat_template": TEMPLATE})),
    ],
)
def test_a_file_is_the_same_template_as_its_text(name, content, checkpoint, tmp_path, monkeypatch):
    (tmp_path / name).write_bytes(content.encode())
    monkeypatch.chdir(tmp_path)
    inline = sidebranch.load(checkpoint(), chat_template=TEMPLATE)
    for path in (name, tmp_path / name):
        reward = sidebranch.load(checkpoint(), chat_template=path)
        assert (read_ids(reward), reward.evaluator.fingerprint()) == (right_ids(), inline.evaluator.fingerprint())


def test_a_recipes_template_lies_beside_it_and_is_read_once(checkpoint, tmp_path):
    (file := tmp_path / "t.jinja").write_text(TEMPLATE)
    part = {"kind": "scalar", "model": checkpoint(), "chat_template": "t.jinja"}
    reward = sidebranch.load(path := tiny.write_recipe(tmp_path / "r.toml", kind="sum", part={"a": part}))
    file.write_text("stone " + TEMPLATE)
    assert sidebranch.load(path).evaluator.fingerprint() != reward.evaluator.fingerprint()
    file.unlink()
    assert list(pickle.loads(pickle.dumps(reward)).explain("river?", ["yes"])[0].token_ids["a.reward"]) == right_ids()


@pytest.mark.parametrize(
    ("value", "content", "cause"),
    [
        ("tempalte.jinja", None, "there is no file"),
        ("templates/chatml", None, "there is no file"),
        ("chatml", None, "there is no file 'chatml'"),
        ("{role}: {content}", None, "not Jinja text"),
        (".", None, "Is a directory"),
        ("t.jinja", b"", "holds no Jinja template"),
        ("t.json", json.dumps({"template": TEMPLATE}).encode(), "holds no Jinja template"),
        ("t.jinja", TEMPLATE.encode("utf-16"), "not UTF-8"),
    ],
)
def test_what_is_no_template_is_never_used_as_one(value, content, cause, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if content is not None:
        (tmp_path / value).write_bytes(content)
    with pytest.raises(InputError, match=f"^chat_template: .*{cause}"):
        sidebranch.load(checkpoint(), chat_template=value)
    with pytest.raises(InputError, match=f"chat_template: .*{cause}"):
        sidebranch.load({"kind": "scalar", "model": checkpoint(), "chat_template": value})


def test_a_name_picks_one_of_a_models_several_templates(folder):
    tiny.make_tokenizer({"default": tiny.CHAT_TEMPLATE, "other": TEMPLATE}).save_pretrained(folder)
    assert read_ids(sidebranch.load(folder, chat_template="other")) == right_ids() != read_ids(sidebranch.load(folder))


@pytest.mark.parametrize("name", ["../private", "{root}/private", "link"])
@pytest.mark.parametrize("is_part", [False, True])
def test_a_folders_recipe_reads_a_template_outside_it_only_if_trusted(name, is_part, folder, tmp_path):
    (tmp_path / "private").write_text(TEMPLATE)
    (folder / "link").symlink_to(tmp_path / "private")
    keys = {"kind": "scalar", "model": ".", "chat_template": name.format(root=tmp_path)}
    if is_part:
        keys = {"kind": "sum", "part": {"a": keys | {"model": shutil.copytree(folder, tmp_path / "other")}}}
    stored = tiny.write_recipe(folder / "reward.toml", format_version=1, **keys)
    for model in (folder, stored):
        with pytest.raises(ModelError, match=r"chat_template leads to .*outside the model's folder"):
            sidebranch.load(model)
    [ids] = sidebranch.load(folder, trust_remote_code=True).explain("river?", ["yes"])[0].token_ids.values()
    assert list(ids) == right_ids()


def test_a_folders_recipe_brings_its_template_and_variables_and_an_argument_overrides_them(folder):
    (folder / "mine.jinja").write_text(TEMPLATE)
    stored = tiny.write_recipe(folder / "reward.toml", kind="scalar", model=".", chat_template="mine.jinja")
    stored.write_text(stored.read_text() + "\n[chat_template_kwargs]\nstyle = 'blue'\n")
    assert read_ids(sidebranch.load(folder)) == right_ids(style="blue") != right_ids()
    assert read_ids(sidebranch.load(folder, chat_template_kwargs={})) == right_ids()


def test_the_flags_take_a_file_json_and_a_size(checkpoint, tmp_path):
    (template := tmp_path / "t.jinja").write_text(TEMPLATE)
    (file := tmp_path / "in.jsonl").write_text(json.dumps({"prompt": "river?", "response": "<think>a</think>yes"}))
    command = ["score", file, "--model", checkpoint(), "--explain", "--chat-template", template, "--reasoning", "drop"]
    command = [*map(str, command), "--memory-limit", "0.2GiB", "--chat-template-kwargs"]
    record = json.loads(CliRunner().invoke(app, [*command, '{"style": "blue"}'], catch_exceptions=False).stdout)
    assert record["score_explanation"]["token_ids"]["reward"] == right_ids(style="blue")
    for wrong, cause in (("style=blue", "not JSON"), ("[1]", "must be an object"), ('{"tokenize": 1}', "cannot set")):
        result = CliRunner().invoke(app, [*command, wrong])
        assert (result.exit_code, cause in result.stderr) == (2, True), result.stderr

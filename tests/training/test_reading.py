"""Every training job reads a chat as scoring does, and its result goes on reading it so."""

import json
import os
import shutil
import stat
import tomllib

import pytest
from transformers import AutoTokenizer

import sidebranch
from sidebranch.training.learner import Learner
from testing import reference, tiny
from tests.checkpoints import test_inputs as published

pytestmark = pytest.mark.filterwarnings("ignore:.*has not read these branches")

TEMPLATE = "{{ moodOf }} {{ place }}{% for tool in tools or [] %} {{ tool.function.name }}{% endfor %}" + (
    tiny.CHAT_TEMPLATE
)
TOOLS = [{"type": "function", "function": {"name": "seven", "parameters": {}}}]
VARIABLES = {"moodOf": "blue", "place": "stone"}
COLUMNS = {"tools": [TOOLS], "chat_template_kwargs": [{"place": "river"}]}
OPENING = "blue river seven<s><|im_start|>user\n"  # A record's variable overrides the run's.
SMALL = ("--lora-rank", 1, "--held-out", 0.3, "--learning-rate", 1e-5)


@pytest.fixture(autouse=True)
def few_records(records):
    del records[3:]


@pytest.fixture
def sequences(monkeypatch):
    """Lists the tokens of every example that a model is trained on."""
    seen, forward = [], Learner.forward

    def watch(learner, examples):
        seen.extend(example.tokens.tolist() for example in examples)
        return forward(learner, examples)

    monkeypatch.setattr(Learner, "forward", watch)
    return seen


@pytest.fixture
def model(checkpoint, tmp_path):
    """Copies a model that can both write and score, and gives it another tokenizer."""

    def copy(tokenizer, name="model"):
        folder = shutil.copytree(checkpoint(num_hidden_layers=2, tie_word_embeddings=True), tmp_path / name)
        (folder / "chat_template.jinja").unlink()
        tokenizer.save_pretrained(folder)
        return folder

    return copy


@pytest.mark.parametrize("job", ["scalar", "structural", "branches", "critique"])
def test_tools_variables_and_dropped_reasoning_are_trained_on_and_stored(
    job, train, records, model, recipe, sequences, monkeypatch
):
    for record in records:
        parts = [{"type": "text", "text": f"<think>zebra</think>\n{record['chosen']}"}]
        record["chosen"] = [{"role": "assistant", "content": parts}]
        record["rejected"] = [{"role": "assistant", "content": record["rejected"], "reasoning_content": "zebra"}]
        record |= {"tools": json.dumps(TOOLS), "chat_template_kwargs": {"place": "river"}}
    folder, scored, evaluate = model(tiny.make_tokenizer(TEMPLATE)), [], sidebranch.Reward.evaluate

    def watch(reward, call, job):
        scored.extend(call.exchanges)
        return evaluate(reward, call, job)

    monkeypatch.setattr(sidebranch.Reward, "evaluate", watch)
    kind = "structural" if job == "branches" else job
    branches = {"branches": ["style"], "generator": folder, "min_new_tokens": 2} if kind == "structural" else {}
    path = recipe(kind=kind, model=folder, reasoning="drop", **branches)
    path.write_text(path.read_text() + '\n[chat_template_kwargs]\nmoodOf = "blue"\nplace = "stone"\n')
    result = train(job, *SMALL, *["--samples", 2] * (job == "branches"), model=path).folder

    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert sequences
    assert all(text.startswith(OPENING) and "zebra" not in text for text in tokenizer.batch_decode(sequences))
    # These are the held-out pairs, the judge's texts, and the chats of the model's own critiques.
    assert len(scored) >= {"branches": 6, "critique": 6}.get(job, 2)
    assert all(exchange.variables == {"tools": TOOLS, "place": "river"} for exchange in scored)

    stored = tomllib.loads((result / "reward.toml").read_text())
    assert (stored["reasoning"], stored["chat_template_kwargs"]) == ("drop", VARIABLES)
    [explanation] = sidebranch.load(result).explain("a", ["<think>zebra</think>\nyes"], columns=COLUMNS)
    for text in tokenizer.batch_decode(list(explanation.token_ids.values())):
        assert text.startswith(f"{OPENING}a<|im_end|><|im_start|>assistant\nyes<|im_end|>")


@pytest.mark.parametrize("job", ["scalar", "structural", "critique"])
@pytest.mark.filterwarnings("always::UserWarning")
def test_what_the_template_leaves_out_is_warned_of_once(job, train, records):
    for record in records:
        record["chosen"] = [{"role": "assistant", "content": record["chosen"], "reasoning_content": "zebra"}]
        record["tools"] = ["saw"]
    warned = [line for line in train(job, *SMALL).stderr.splitlines() if "warning:" in line]
    assert [sum(word in line for line in warned) for word in ("reasoning", "tools")] == [1, 1]


def test_a_tool_call_that_the_template_drops_is_read_as_text(train, records, sequences):
    call = {"type": "function", "function": {"name": "seven", "arguments": "{}"}}
    for record in records:
        record["chosen"] = [{"role": "assistant", "content": None, "tool_calls": [call]}]
    train("scalar", *SMALL)
    assert any('<tool_call>{"name": "seven"' in tiny.make_tokenizer().decode(ids) for ids in sequences)


def test_a_variable_that_a_recipe_cannot_store_is_refused_before_training(train, sequences):
    assert "cannot store" in train("scalar", "--chat-template-kwargs", '{"a": [null]}', status=2).stderr
    assert not sequences


@pytest.mark.parametrize(("layout", "tune"), [("OpenRLHF", "head"), ("OpenRLHF", "lora"), ("GRM-rewardmodel", "lora")])
def test_a_published_head_is_trained_and_then_read_at_its_token(layout, tune, train, model):
    folder = model(published.make_tokenizer(published.NEWLINE), layout)
    if layout == "OpenRLHF":
        expected = published.make_openrlhf(folder, is_final=False)
    else:
        expected = reference.head_values(folder, published.card_ids(folder))
    flags = ("--tune", tune, "--learning-rate", 1e-9, "--epochs", 1, "--no-standalone")
    assert published.scores(train("scalar", *flags, model=folder).folder) == pytest.approx(expected, abs=1e-4)


def test_every_file_of_the_result_follows_the_umask(train):
    before = os.umask(0o007)
    try:
        folder = train("critique", *SMALL, "--off-policy", "--held-out", 0).folder
    finally:
        os.umask(before)
    assert len(list(folder.glob("*.safetensors"))) == 2
    assert {stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()} == {0o660}


def test_a_loss_that_rises_is_warned_of(train, records):
    for record in list(records):  # With each preference also reversed, no head beats the one that starts at zero.
        records.append(record | {"chosen": record["rejected"], "rejected": record["chosen"]})
    flags = ("--tune", "head", "--batch-size", 1, "--epochs", 1, "--held-out", 0)
    assert "the loss rose from 0.693" in train("scalar", *flags, "--learning-rate", 1).stderr
    assert "rose" not in train("scalar", *flags, "--learning-rate", 1e-5, output="slow").stderr


def test_no_error_advises_what_training_would_refuse(train, checkpoint):
    error = train("scalar", model=checkpoint(hidden_act="relu"), status=2).stderr
    assert "hidden_act 'relu' is not supported. Training needs a native decoder" in error
    assert "--backend" not in error
    error = train("scalar", "--label", 1, status=2).stderr
    assert "leave that out" in error
    assert "--reference" not in error

import json
import os
import re
import resource
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import peft
import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from typer.testing import CliRunner

import sidebranch
from sidebranch.cli.app import app
from sidebranch.data.fields import make_reader
from sidebranch.training import fitting, scalar
from sidebranch.training.packing import Example
from sidebranch.training.pairs import read_pairs
from sidebranch.training.run import measure_accuracy
from testing import reference
from testing.ranks import LAUNCHES, run_on_forked_ranks

FAST = {"head": ("--learning-rate", 0.02), "lora": ("--learning-rate", 0.01), "all": ("--learning-rate", 0.003)}


def weights(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("tune", FAST)
def test_a_moved_result_scores_as_the_trainer_and_transformers_do(tune, train, lm, texts, tmp_path, monkeypatch):
    base, trained = shutil.copytree(lm, tmp_path / "base"), []
    sequences = [reference.chat_ids(AutoTokenizer.from_pretrained(lm), *pair) for pair in zip(*texts, strict=True)]

    def save(learner, *arguments, save=scalar.save_learner):
        examples = [Example(np.array(ids, np.int32), len(ids) - 1) for ids in sequences]
        trained.extend(learner.eval().rewards_and_text_loss(examples)[0].tolist())
        save(learner, *arguments)

    monkeypatch.setattr(scalar, "save_learner", save)
    result = train("scalar", "--tune", tune, *FAST[tune], "--epochs", 6, "--held-out", 0.25, model=base)
    assert (result.report["pairs"], result.report["held_out"]["pairs"]) == (30, 10)
    if tune != "head":  # A random model's hidden states say little about the last word.
        assert result.report["held_out"]["accuracy"] >= 0.9
    assert json.loads((result.folder / "training.json").read_text()) == result.report

    shutil.rmtree(base)
    moved = result.folder.rename(tmp_path / "moved")
    scores = sidebranch.load(moved, dtype="float32").score(*texts)
    assert scores == pytest.approx(trained, abs=1e-4)
    assert scores == pytest.approx(reference.scalar_scores(moved, *texts), abs=1e-4)
    name = "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(weights(moved)[name], weights(lm)[name]) == (tune == "head")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["moved", "pairs.jsonl"]


def test_a_head_alone_fits_its_pairs(train, records):
    folder = train("scalar", "--tune", "head", "--learning-rate", 0.1, "--epochs", 40, "--held-out", 0).folder
    chosen, rejected = (
        reference.scalar_scores(folder, [record["prompt"] for record in records], [record[side] for record in records])
        for side in ("chosen", "rejected")
    )
    assert (chosen > rejected).mean() >= 0.95


def test_an_adapter_result_loads_in_peft(train, lm, texts):
    folder = train("scalar", "--no-standalone", *FAST["lora"]).folder
    assert not (folder / "model.safetensors").exists()
    model, tokenizer = (
        peft.AutoPeftModelForSequenceClassification.from_pretrained(folder, num_labels=1),
        AutoTokenizer.from_pretrained(folder),
    )
    expected = [
        model(torch.tensor([reference.chat_ids(tokenizer, *pair)])).logits.item() for pair in zip(*texts, strict=True)
    ]
    assert np.ptp(expected) > 0.1
    assert sidebranch.load(folder, dtype="float32").score(*texts) == pytest.approx(expected, abs=1e-4)
    again = train("scalar", "--learning-rate", 1e-9, model=folder, output="again").folder
    assert sidebranch.load(again, dtype="float32").score(*texts) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("tune", ["head", "lora"])
def test_training_starts_from_the_chosen_label_of_a_head(tune, train, checkpoint, texts):
    model = checkpoint(num_labels=3)
    folder = train("scalar", "--label", 2, "--tune", tune, "--learning-rate", 1e-9, model=model).folder
    expected = sidebranch.load(model, label=2, dtype="float32").score(*texts)
    assert reference.scalar_scores(folder, *texts) == pytest.approx(expected, abs=1e-4)


def test_a_chat_template_is_stored_with_the_result(train, texts):
    template = "{% for m in messages %}{{ m.role }} says {{ m.content }}. {% endfor %}"
    folder = train("scalar", "--chat-template", template, *FAST["lora"]).folder
    assert AutoTokenizer.from_pretrained(folder).chat_template == template
    assert sidebranch.load(folder, dtype="float32").score(*texts) == pytest.approx(
        reference.scalar_scores(folder, *texts), abs=1e-4
    )


def test_tools_train_as_a_column_of_them_does_and_are_stored_with_the_result(train, records, texts):
    tools = [{"name": "river", "parameters": {"default": None}}]
    records[0]["tools"] = []
    by_option = train("scalar", "--tools", json.dumps(tools), *FAST["head"], output="option")
    for record in records[1:]:
        record["tools"] = tools
    by_column = train("scalar", *FAST["head"], output="column")
    assert by_option.report["held_out"] == by_column.report["held_out"]
    expected = sidebranch.load(by_column.folder).score(*texts, columns={"tools": [tools] * 6})
    assert sidebranch.load(by_option.folder).score(*texts) == pytest.approx(expected, abs=1e-5)


def test_bfloat16_trains_too(train):
    result = train("scalar", "--dtype", "bfloat16", "--epochs", 6, *FAST["lora"], "--held-out", 0.25)
    assert result.report["held_out"]["accuracy"] >= 0.9
    # In bfloat16, the merged weights would lose a small update.
    assert AutoModelForSequenceClassification.from_pretrained(result.folder).dtype == torch.float32


def test_an_interrupted_run_resumes_to_the_same_weights(train, tmp_path, monkeypatch):
    flags = ("--epochs", 2, "--save-steps", 3, *FAST["lora"])
    whole = train("scalar", *flags, output="whole")

    def interrupt(self, args, state, control, **_):
        if state.global_step == 8:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(fitting._ProgressCallback, "on_step_end", interrupt)
        assert not train("scalar", *flags, status=1).folder.exists()
    [last] = tmp_path.glob(".out.partial/*/checkpoint-6")
    torn = shutil.copytree(last, last.with_name("checkpoint-9"))
    (torn / "trainer_state.json").write_text('{"global_')
    resumed = train("scalar", *flags)
    assert "Resuming after step 6" in resumed.stderr
    torch.testing.assert_close(weights(resumed.folder), weights(whole.folder), rtol=0, atol=0)
    other = train("scalar", *flags, "--seed", 1, output="other")
    assert not torch.equal(weights(other.folder)["score.weight"], weights(whole.folder)["score.weight"])


@pytest.mark.parametrize("tune", ["head", "all"])
def test_a_full_disk_gives_one_line_and_the_run_then_resumes(tune, train, monkeypatch):
    limits, flags = resource.getrlimit(resource.RLIMIT_FSIZE), ("--tune", tune, "--epochs", 1, "--save-steps", 3)
    size = (train("scalar", *flags, output="whole").folder / "model.safetensors").stat().st_size
    for limit in (1000, size // 2, *[size * 3 // 2] * (tune == "all")):  # The last stops the optimiser's state.
        fill_disk = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (limit, limits[1]))
        try:
            with monkeypatch.context() as patch:
                patch.setattr("sidebranch.training.work.check_output", lambda _, fill_disk=fill_disk: fill_disk())
                stopped = train("scalar", *flags, status=1)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert re.fullmatch("sidebranch: stopped: cannot write in .*which resumes", stopped.stderr.splitlines()[-1])
        assert not stopped.folder.exists()
    resumed = train("scalar", *flags).folder
    torch.testing.assert_close(weights(resumed), weights(resumed.with_name("whole")), rtol=0, atol=0)


def print_by_torchrun(arguments):
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    output = subprocess.run(
        [sys.executable, *launch, "-m", "sidebranch", *arguments],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert output.returncode == 0, output.stderr
    return output.stdout


def print_by_forked_ranks(arguments, file):
    def run():
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        with file.open("a") as printed:
            printed.write(result.stdout)

    run_on_forked_ranks(run)
    return file.read_text()


@pytest.mark.parametrize("launch", LAUNCHES)
def test_two_processes_train_as_one_with_their_batches_joined(launch, train, lm, tmp_path):
    flags = ["--tune", "head", "--held-out", "0.2", "--learning-rate", "0.01", "--epochs", "3"]
    alone = train("scalar", *flags, "--batch-size", 8)
    command = ["train", "scalar", tmp_path / "pairs.jsonl", "--model", lm, "--device", "cpu"]
    command += [*flags, "--batch-size", "4", "--output", tmp_path / "two"]
    printed = print_by_forked_ranks(command, tmp_path / "out.txt") if launch == "forked" else print_by_torchrun(command)
    assert json.loads(printed)["held_out"] == alone.report["held_out"]
    torch.testing.assert_close(weights(tmp_path / "two"), weights(alone.folder))


def test_no_prompt_is_on_both_sides_of_the_split_whatever_the_order(records, tmp_path):
    def split(rows, seed=0):
        (file := tmp_path / "pairs.json").write_text(json.dumps(rows))
        parts = read_pairs(make_reader(), str(file), 0.2, seed)
        return [{exchange.prompt[0]["content"].strip() for exchange in part.exchanges} for part in parts], parts

    rows = records + [
        record | {"prompt": record["prompt"] + " ", "chosen": ["a", "b"], "rejected": ["c", "d"]} for record in records
    ]
    (kept, held_out), parts = split(rows)
    assert (len(kept), len(held_out), kept & held_out) == (32, 8, set())
    assert [len(part.indices) for part in parts] == [160, 40]
    assert split(rows[::-1])[0] == [kept, held_out] != split(rows, seed=1)[0]


def test_one_held_out_pair_is_given_no_interval(train):
    result = train("scalar", "--tune", "head", "--held-out", 0.025)
    assert result.report["held_out"]["pairs"] == 1
    assert result.stderr.count("% (no interval)") == 2


def test_held_out_figures_of_a_worked_case(tmp_path):
    rows = [("a", "bb"), ("cc", "d"), ("e", "f"), ("g", "hh")]
    (file := tmp_path / "pairs.json").write_text(
        json.dumps([{"prompt": c, "chosen": c, "rejected": r} for c, r in rows])
    )
    pairs, _ = read_pairs(make_reader(), str(file), 0, 0)
    scores = [{"a": 1, "cc": 1, "hh": 1}.get(exchange.response[0]["content"], 0) for exchange in pairs.exchanges]
    figures = measure_accuracy(pairs, scores)
    assert (figures["accuracy"], figures["shorter"], figures["over_shorter"]) == (0.5, 0.625, -0.125)
    assert figures["intervals"]["accuracy"] == [0, 1]


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        (lambda record: record.update(rejected=record["chosen"]), (), "has no usable pairs: in all 40"),
        (
            lambda record: record.update(response=record.pop("chosen") + record.pop("rejected")),
            (),
            "record 1.*is not a usable pair",
        ),
        (lambda record: record.update(rejected="river " * 2000), (), r"record \d+.*rejected: with its prompt it has"),
        (
            lambda record: record.update(chosen="river " * 99 + "a", rejected="river " * 99 + "b"),
            ("--max-length", 64, "--overflow", "truncate"),
            "no usable pairs: the model reads the same tokens",
        ),
        (len, ("--learning-rate", "nan"), "--learning-rate must be a number above 0"),
        (len, ("--held-out", 1), "--held-out must be a number from 0 to below 1"),
        (len, ("--tune", "some"), "--tune must be one of"),
        (len, ("--dtype", "float16"), "train in bfloat16 or float32"),
        (len, ("--tensor-parallel", 2), "tensor_parallel is only for scoring"),
        (len, ("--reference", "none"), "DPO reward"),
    ],
)
def test_what_cannot_be_trained_is_refused(change, flags, cause, train, records, tmp_path):
    for record in records:
        change(record)
    result = train("scalar", *flags, status=2)
    assert re.search(cause, result.stderr)
    assert not result.folder.exists()


def test_a_model_with_broken_weights_is_refused(train, lm, tmp_path):
    broken = shutil.copytree(lm, tmp_path / "broken")
    save_file(weights(lm) | {"model.norm.weight": torch.full((48,), torch.nan)}, broken / "model.safetensors")
    assert "the loss is not finite" in train("scalar", model=broken, status=2).stderr
    assert "finite" in train("scalar", "--tune", "head", model=broken, status=2).stderr


def test_an_output_that_holds_anything_is_left_alone(train, tmp_path):
    (tmp_path / "out").mkdir()
    (notes := tmp_path / "out" / "notes.txt").write_text("mine")
    for output in ("out", "out/notes.txt"):
        assert "nothing is overwritten" in train("scalar", output=output, status=2).stderr
    assert "not a writable folder" in train("scalar", output="out/notes.txt/below", status=2).stderr
    assert notes.read_text() == "mine"
    notes.unlink()
    assert (train("scalar").folder / "reward.toml").is_file()


def test_a_second_run_into_the_same_folder_is_refused(train, tmp_path):
    with FileLock(tmp_path / ".out.partial" / "lock-0"):
        assert "another run is training" in train("scalar", status=2).stderr


def test_a_later_format_is_refused(train):
    file = train("scalar").folder / "reward.toml"
    file.write_text(file.read_text().replace("format_version = 1", "format_version = 2"))
    with pytest.raises(sidebranch.InputError, match="needs a newer sidebranch"):
        sidebranch.load(file.parent)

"""Tests `train branches`, `train structural` and `train critique`, whose rewards generate text before they score."""

import json
import shutil
import tomllib
from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

import sidebranch
from sidebranch.planning.request import Generation
from sidebranch.rewards import critique
from sidebranch.rewards.structural import branches
from sidebranch.runtime.job import Job
from sidebranch.training import fitting
from sidebranch.training.learner import Learner
from sidebranch.training.packing import Example
from testing import reference, tiny

FAST_LEARNING = ("--learning-rate", 0.02, "--epochs", 5)


@pytest.fixture
def two_branches(recipe, lm, checkpoint, tmp_path):
    """Writes a recipe with two branches. Its files are copies, in a folder that a test may delete."""
    (sources := tmp_path / "sources").mkdir()
    (sources / "facts.csv").write_text("title,text\nriver,the river is blue\n")
    return tiny.write_recipe(
        sources / "recipe.toml",
        kind="structural",
        model=shutil.copytree(checkpoint(), sources / "model"),
        generator=shutil.copytree(lm, sources / "generator"),
        knowledge="facts.csv",
        branches=["entity", "tone"],
        branch={"tone": {"instruction": 'Is it "kind"?\n'}},
    )


@pytest.fixture
def batches(monkeypatch):
    """Records every batch that a learner runs, with that learner."""
    seen, original = [], Learner.rewards_and_text_loss

    def record(self, examples):
        if torch.is_grad_enabled():  # The loss is also measured before and after training.
            seen.append((self, examples))
        return original(self, examples)

    monkeypatch.setattr(Learner, "rewards_and_text_loss", record)
    return seen


def explain(folder, texts):
    return sidebranch.load(folder, dtype="float32", device="cpu").explain(*texts)


def trainers_scores(learner, sequences):
    examples = [Example(np.array(ids, np.int32), len(ids) - 1) for ids in sequences]
    return learner.eval().rewards_and_text_loss(examples)[0].tolist()


def test_a_structural_result_reads_what_it_was_trained_on_also_after_a_move(
    train, two_branches, batches, records, texts, tmp_path, monkeypatch
):
    flags = ("--no-standalone", "--drop", 0, "--held-out", 0, "--learning-rate", 0.01)
    explained = explain(train("structural", *flags, model=two_branches, output="adapter").folder, texts)
    sequences = [explanation.token_ids["reward"] for explanation in explained]
    trained_on = [example.tokens.tolist() for _, examples in batches for example in examples]
    assert all(ids in trained_on for ids in sequences)
    assert [explanation.score for explanation in explained] == pytest.approx(
        trainers_scores(batches[0][0], sequences), abs=1e-4
    )

    every = [record[side] for record in records for side in ("chosen", "rejected")]
    trained = explain(tmp_path / "adapter", ([record["prompt"] for record in records for _ in range(2)], every))
    for name in explained[0].parts:  # The stored means are those of the training pairs.
        mean = np.mean([each.parts[name] for each in trained])
        assert [each.relative[name] for each in explained] == pytest.approx(
            [each.parts[name] - mean for each in explained], abs=1e-4
        )

    moved = train("structural", *flags[1:], model=two_branches).folder.rename(tmp_path / "moved")
    shutil.rmtree(two_branches.parent)
    monkeypatch.setattr(branches, "BUILT_IN", [replace(branch, instruction="Other.") for branch in branches.BUILT_IN])
    monkeypatch.setattr(branches.BranchLayout.__init__, "__defaults__", (" = ", "; ", "Facts:"))
    again = explain(moved, texts)
    assert [explanation.token_ids for explanation in again] == [explanation.token_ids for explanation in explained]
    assert [explanation.score for explanation in again] == pytest.approx(
        reference.head_values(moved, sequences), abs=1e-4
    )
    assert [explanation.score for explanation in again] == pytest.approx(
        [explanation.score for explanation in explained], abs=1e-4
    )


def test_both_sides_of_a_pair_lose_the_same_branches_anew_in_each_epoch(train, two_branches, batches, checkpoint):
    train("structural", "--drop", 0.3, "--epochs", 4, "--held-out", 0, model=two_branches)
    decode, present = AutoTokenizer.from_pretrained(checkpoint()).decode, {}
    for _, examples in batches:
        for pair in zip(examples[::2], examples[1::2], strict=True):
            first, second = (
                ("entity: " in decode(example.tokens), "tone: " in decode(example.tokens)) for example in pair
            )
            assert first == second
            present.setdefault(pair[0].tokens[:20].tobytes(), []).append(first)
    counts = Counter(draw for draws in present.values() for draw in draws)
    kinds = [(True, True), (True, False), (False, True), (False, False)]
    reference.assert_counts_fit(np.array([counts[kind] for kind in kinds]), 160 * np.array([0.49, 0.21, 0.21, 0.09]))
    assert sum(len(set(draws)) > 1 for draws in present.values()) > 25


def test_saved_texts_are_not_generated_again_unless_their_settings_change(train, two_branches, monkeypatch):
    generated, submit = [], Job.submit

    def count_generations(self, groups, screen=None):
        if count := sum(any(isinstance(request, Generation) for request in group) for group in groups):
            generated.append(count)
        return submit(self, groups, screen)

    monkeypatch.setattr(Job, "submit", count_generations)

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(fitting._ProgressCallback, "on_step_end", interrupt)
        train("structural", model=two_branches, status=1)
        assert "72 are saved already" in train("structural", "--epochs", 2, model=two_branches, status=1).stderr
        assert generated == [72]
        (two_branches.parent / "facts.csv").write_text("title,text\nriver,the river is stone\n")
        train("structural", model=two_branches, status=1)
    train("structural", model=two_branches)
    assert generated == [72, 72, 8, 72]  # The last are for the held-out pairs, and for the mean contributions.


@pytest.mark.parametrize("activated", [True, False])
def test_a_branch_learns_the_text_that_its_judge_prefers(activated, train, two_branches, records, texts, lm, tmp_path):
    for index, record in enumerate(records):
        record |= {f"{side}_tone": ["stone", "<a>42</a>" if index % 4 else "seven"] for side in ("chosen", "rejected")}
        record["answer"] = 42
    judge = tiny.write_recipe(tmp_path / "judge.toml", kind="answer", tag="a")
    flags = ("--judge", judge, "--threshold", 1, "--held-out", 0, "--activated" if activated else "--no-activated")
    result = train("branches", *flags, *FAST_LEARNING, "--max-new-tokens", 10, model=two_branches)
    assert (result.report["kept"], result.report["examples"]) == ({"entity": 0, "tone": 60}, 80)
    assert "entity has no text to learn from" in result.stderr

    with pytest.warns(UserWarning, match="never trained on branch texts"):
        explained = explain(result.folder, texts)
    assert {explanation.texts["tone"] for explanation in explained} == {"<a>42</a>"}
    model = reference.language_model(lm, result.folder / "adapters" / "tone")
    assert bool(model.active_peft_config.alora_invocation_tokens) == activated
    ids = explained[0].token_ids["tone"]
    given = len(ids) - len(AutoTokenizer.from_pretrained(lm).encode("<a>42</a>")) - 1
    assert reference.greedy(model, ids[:given], max_new_tokens=10, eos_token_id=3) == ids

    final = train("structural", "--tune", "head", "--max-new-tokens", 10, model=result.folder, output="final").folder
    shutil.rmtree(result.folder)
    assert {explanation.texts["tone"] for explanation in explain(final, texts)} == {"<a>42</a>"}


def test_the_reward_model_judges_a_teachers_samples(
    train, two_branches, records, checkpoint, batches, tmp_path, monkeypatch
):
    del records[4:]
    teacher = tiny.save(tmp_path / "teacher", tiny.make_model("qwen3", head=False), tiny.make_tokenizer(corpus_seed=1))
    judged, score = {}, sidebranch.Reward.score

    def watch(self, prompts, responses, **options):
        for prompt, response in zip(prompts, responses, strict=True):
            judged.setdefault(json.dumps(prompt), []).append(response[0]["content"])
        return score(self, prompts, responses, **options)

    monkeypatch.setattr(sidebranch.Reward, "score", watch)
    report = train("branches", "--teacher", teacher, "--samples", 3, "--held-out", 0, model=two_branches).report
    assert report["kept"] == {"entity": 8, "tone": 8}
    assert [len(samples) for samples in judged.values()] == [3] * 16
    tokenizer = AutoTokenizer.from_pretrained(checkpoint())
    learnt = {
        tuple(example.tokens[: example.text_start]): example.tokens[example.text_start :].tolist()
        for _, batch in batches
        for example in batch
    }
    for prompt, samples in judged.items():
        chat = json.loads(prompt)
        best = samples[reference.scalar_scores(checkpoint(), [chat] * 3, samples).argmax()]
        assert learnt[tuple(reference.chat_ids(tokenizer, chat))] == [*tokenizer.encode(best)[:8], 3]


def test_a_language_model_alone_gains_a_head_with_its_branches(train, records, checkpoint, texts):
    del records[6:]
    model = checkpoint(head=False, tie_word_embeddings=True)
    assert "name a --judge" in train("branches", model=model, status=2).stderr
    result = train("branches", "--judge", checkpoint(), "--samples", 2, model=model)
    assert len(list(result.folder.glob("adapters/*/adapter_model.safetensors"))) == 5
    assert result.report["held_out"]["pairs"] == 1
    reward = sidebranch.load(result.folder, dtype="float32")
    assert len(reward.engine.runners) == 1
    explained = reward.explain(*texts)
    expected = reference.head_values(result.folder, [explanation.token_ids["reward"] for explanation in explained])
    assert np.ptp(expected) > 0
    assert [explanation.score for explanation in explained] == pytest.approx(expected, abs=1e-4)


@pytest.mark.filterwarnings("ignore:the judge put")
@pytest.mark.parametrize("kind", ["judge", "compare"])
def test_a_chat_model_chooses_among_the_given_texts(kind, train, two_branches, records, lm, tmp_path):
    del records[4:]
    for record, side in product(records, ("chosen", "rejected")):
        record |= {f"{side}_tone": ["blue", "a stone"], f"{side}_entity": ["light", "light"]}
    judge = tiny.write_recipe(tmp_path / "judge.toml", kind=kind, model=lm, min_mass=0)
    report = train("branches", "--judge", judge, "--threshold", 0, "--held-out", 0, model=two_branches).report
    assert report["kept"] == {"entity": 8, "tone": 8}


def test_a_judge_gets_the_flags_that_differ_from_their_defaults(train, monkeypatch):
    def load(name, **options):
        raise sidebranch.InputError(f"{name} got {sorted(options)}")

    monkeypatch.setattr("sidebranch.training.branches.load", load)
    assert "it got ['device', 'dtype', 'graphs']" in train("branches", "--judge", "it", "--no-graphs", status=2).stderr


def test_a_folder_trained_on_greedy_text_can_be_asked_to_sample(train, records, texts, tmp_path):
    del records[3:]
    folder = train("critique", "--off-policy", "--held-out", 0).folder
    settings = {"kind": "critique", "model": folder, "samples": 2}
    reward = sidebranch.load(tiny.write_recipe(tmp_path / "r.toml", **settings), dtype="float32")
    assert len(set(reward.explain(*texts)[0].texts.values())) == 2
    with pytest.raises(sidebranch.InputError, match="at temperature 0"):
        sidebranch.load(tiny.write_recipe(tmp_path / "r.toml", **settings, temperature=0))


def test_a_judge_that_rejects_everything_is_an_error(train, two_branches, records):
    del records[3:]
    result = train("branches", "--threshold", 1000, model=two_branches, status=2)
    assert "the judge rejected every text: its highest score is" in result.stderr
    assert not result.folder.exists()


@pytest.mark.parametrize("tune", ["lora", "all"])
def test_a_critique_model_learns_to_critique_and_to_score(tune, train, batches, texts, tmp_path, monkeypatch):
    flags = ("--tune", tune, "--epochs", 6, "--learning-rate", 0.01 if tune == "lora" else 0.004, "--held-out", 0.25)
    result = train("critique", *flags)
    assert result.report["held_out"]["accuracy"] >= 0.9
    moved = result.folder.rename(tmp_path / "moved")
    monkeypatch.setattr(critique, "OPENING", "Other: ")
    explained = explain(moved, texts)
    generated = [explanation.texts["critique_0"] for explanation in explained]
    assert set(generated) <= {"blue river", "no stone"}
    assert tune == "lora" or generated == ["blue river", "no stone"] * 3
    sequences, scores = (
        [explanation.token_ids["critique_0"] for explanation in explained],
        [explanation.score for explanation in explained],
    )
    assert scores == pytest.approx(trainers_scores(batches[-1][0], sequences), abs=1e-4)
    (head := tmp_path / "head").mkdir()
    shutil.copy(moved / "value_head.safetensors", head / "model.safetensors")
    assert scores == pytest.approx(reference.last_token_values(moved, head, sequences), abs=1e-4)


@pytest.mark.parametrize("on_policy", [True, False])
def test_the_last_stage_reads_the_models_critiques_unless_it_is_off_policy(on_policy, train, batches, lm, records):
    del records[5:]
    flags = ("--learning-rate", 1e-12, "--held-out", 0, "--lm-weight", 0.5, "--no-standalone")
    train("critique", *flags, *["--off-policy"] * (not on_policy))
    (_, first), (learner, last) = batches
    tokenizer, model = AutoTokenizer.from_pretrained(lm), reference.language_model(lm)
    assert {example.head_position for example in first} == {None}
    assert learner.text_weight == 0.5
    taught = ["blue river<|im_end|>", "no stone<|im_end|>"] * 5
    assert [tokenizer.decode(example.tokens[example.text_start :]) for example in first] == taught
    if not on_policy:
        assert [tokenizer.decode(example.tokens[example.text_start :]) for example in last] == taught
    for example in last if on_policy else ():
        ids = reference.greedy(
            model, example.tokens[: example.text_start].tolist(), max_new_tokens=8, eos_token_id=[2, 3]
        )
        assert example.tokens.tolist() == [*(ids[:-1] if ids[-1] in (2, 3) else ids), 3]


def test_a_teacher_writes_the_critiques_that_the_file_lacks(train, records, checkpoint, batches, lm):
    del records[3:]
    records[1]["rejected_feedback"] = " "
    assert "record 2 (line 2): has no rejected_feedback" in train("critique", "--held-out", 0, status=2).stderr
    result = train("critique", "--held-out", 0, "--teacher", checkpoint(head=False, seed=1))
    assert "Texts for 1 responses" in result.stderr
    decode = AutoTokenizer.from_pretrained(lm).decode
    assert sorted(Counter(decode(example.tokens[example.text_start :]) for example in batches[0][1]).values()) == [
        1,
        2,
        3,
    ]


def test_a_given_text_stays_text_and_must_fit(train, records, batches):
    del records[2:]
    records[0]["chosen_feedback"] = "a<|im_end|>b"
    assert "chosen: its text has 1" in train("critique", "--held-out", 0, status=2).stderr
    train("critique", "--held-out", 0, "--max-new-tokens", 20, "--off-policy")
    assert [example.tokens[example.text_start :].tolist().count(3) for example in batches[0][1]] == [1] * 4


def test_a_published_cloud_checkpoint_is_trained_further(train, lm, records, tmp_path):
    del records[3:]
    model = tiny.save_cloud(tmp_path / "cloud", lm)
    folder = train("critique", "--learning-rate", 1e-12, "--no-standalone", model=model).folder
    for name, weight in load_file(folder / "value_head.safetensors").items():
        assert weight.numpy() == pytest.approx(load_file(model / "model.safetensors")[name].numpy(), abs=1e-6)
    assert tomllib.loads((folder / "reward.toml").read_text())["repetition_penalty"] == 1.01


def test_a_recipe_that_names_a_trained_folder_changes_only_what_it_says(train, two_branches, records, recipe, texts):
    del records[3:]
    folder = train("structural", "--learning-rate", 0.01, model=two_branches).folder
    whole = explain(folder, texts)
    fewer = explain(recipe(kind="structural", model=folder, branches=["Tone"]), texts)
    assert [explanation.texts for explanation in fewer] == [
        {"tone": explanation.texts["tone"]} for explanation in whole
    ]
    assert [explanation.score for explanation in fewer] == pytest.approx(
        [explanation.score - explanation.parts["entity"] for explanation in whole], abs=1e-4
    )
    with pytest.raises(sidebranch.InputError, match="was trained as a structural reward"):
        sidebranch.load(recipe(kind="scalar", model=folder))
    assert "was trained as a structural reward" in train("scalar", model=folder, output="other", status=2).stderr

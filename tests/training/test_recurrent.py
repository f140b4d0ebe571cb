"""Models with recurrent layers train unshared."""

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForSequenceClassification

import sidebranch
from sidebranch.api.building import prepare
from sidebranch.training.learner import Learner, present_head, scalar_learner
from sidebranch.training.packing import Example
from sidebranch.training.settings import Tuning
from tests.training.test_packing import assert_same_gradients, sequences

pytestmark = pytest.mark.filterwarnings("error:.*runs on transformers itself")


def test_the_loss_and_its_gradients_equal_those_of_each_sequence_alone(family):
    _, setup = prepare(folder := family("qwen3_5_text", head=True), dtype="float32", device="cpu")
    learner = scalar_learner(setup.model, present_head(setup.model, None), Tuning("all"), setup.placement).train()
    learner([Example(ids, len(ids) - 1) for ids in sequences()[:2]])["loss"].backward()
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    chosen, rejected = (model(torch.tensor([ids.tolist()])).logits[0, 0] for ids in sequences()[:2])
    (-F.logsigmoid(chosen - rejected)).backward()
    assert_same_gradients(learner.model, model, least=40)


@pytest.mark.parametrize(
    ("name", "head", "flags"),
    [
        ("lfm2", False, ["--no-standalone"]),
        ("qwen3_5_moe", "multimodal", ["--no-standalone"]),
        ("qwen3_next", True, ["--tune", "all"]),
    ],
)
def test_a_trained_folder_scores_as_the_trainer_did(name, head, flags, family, train, records, texts, monkeypatch):
    del records[8:]
    seen, run = [], Learner.rewards_and_text_loss
    monkeypatch.setattr(Learner, "rewards_and_text_loss", lambda *given: seen.append(given[0]) or run(*given))
    result = train("scalar", "--epochs", 1, "--held-out", 0, "--learning-rate", 0.01, *flags, model=family(name, head))
    assert "one sequence at a time" in result.stderr
    explained = sidebranch.load(result.folder, dtype="float32").explain(*texts)
    examples = [
        Example(torch.tensor(ids).int().numpy(), len(ids) - 1) for ids in (e.token_ids["reward"] for e in explained)
    ]
    expected = seen[-1].eval().rewards_and_text_loss(examples)[0].tolist()
    assert max(map(abs, expected)) > 0.01
    assert [each.score for each in explained] == pytest.approx(expected, abs=1e-4)
    with pytest.warns(UserWarning, match="runs on transformers itself"):
        unshared = sidebranch.load(result.folder, dtype="float32", backend="transformers")
    assert unshared.score(*texts) == pytest.approx(expected, abs=1e-4)
    assert ("in spite of --no-standalone" in result.stderr) == (head == "multimodal")


def test_a_critic_trains_and_loads(family, train, records):
    del records[4:]
    result = train("critique", "--epochs", 1, "--held-out", 0, model=family("lfm2"))
    [explanation] = sidebranch.load(result.folder, dtype="float32").explain("a", ["yes"])
    assert explanation.score != 0

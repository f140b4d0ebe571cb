"""Compares a packed batch with transformers and PEFT, which run each sequence alone."""

import random

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForSequenceClassification

from sidebranch.api.building import prepare
from sidebranch.training.learner import branch_learner, critique_learner, present_head, scalar_learner
from sidebranch.training.packing import Example, pack
from sidebranch.training.settings import Tuning
from testing import reference, tiny

CPU = torch.device("cpu")


def sequences():
    """Returns a pair that forks, an equal pair, and a sequence with its extension. All outgrow any sliding window."""
    generator = random.Random(0)
    a, b, c, d = ([generator.randrange(10, 300) for _ in range(size)] for size in (30, 9, 14, 33))
    return [np.array(ids, np.int32) for ids in (a + b, a + c, d + b, d + b, a[:7] + d, a[:7] + d + c)]


def assert_same_gradients(model, reference_model, least):
    gradients = {name: weight.grad for name, weight in reference_model.named_parameters() if weight.requires_grad}
    assert len(gradients) >= least
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            expected = gradients.pop(name)
            assert expected.abs().max() > 0
            torch.testing.assert_close(weight.grad, expected, rtol=0, atol=2e-5 * max(expected.abs().max(), 0.01))
    assert not gradients


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_reward_loss_and_its_gradients_equal_transformers(family, checkpointing, checkpoint):
    _, setup = prepare(folder := checkpoint(family), dtype="float32", device="cpu")
    tuning = Tuning("all", gradient_checkpointing=checkpointing)
    learner = scalar_learner(setup.model, present_head(setup.model, None), tuning, setup.placement).train()
    loss = learner([Example(ids, len(ids) - 1) for ids in sequences()])["loss"]
    loss.backward()

    model = AutoModelForSequenceClassification.from_pretrained(folder, attn_implementation="eager")
    rewards = torch.cat([model(torch.tensor(ids)[None].long()).logits[0] for ids in sequences()]).view(-1, 2)
    expected = -(rewards[:, 0] - rewards[:, 1]).sigmoid().log().mean()
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), abs=2e-6)
    assert_same_gradients(learner.model, model, least=30)


def with_same_lora(learner, folder):
    for name, weight in learner.named_parameters():
        if "lora_B" in name or "out_proj" in name:
            torch.nn.init.normal_(weight, std=0.1)
    learner.model.active_peft_config.base_model_name_or_path = None
    model = peft.get_peft_model(reference.language_model(folder), learner.model.active_peft_config)
    model.load_state_dict(learner.model.state_dict())
    return model


@pytest.mark.parametrize(("activated", "checkpointing"), [(False, False), (True, False), (True, True)])
def test_a_branch_learns_as_peft_would(activated, checkpointing, lm):
    _, setup = prepare(lm, dtype="float32", device="cpu")
    tuning = Tuning(lora_rank=4, gradient_checkpointing=checkpointing)
    learner = branch_learner(setup.model, tuning, setup.placement, [5, 6] if activated else None).train()
    model = with_same_lora(learner, lm)
    batch = [np.array([*ids[:-4], 5, 6, *ids[-4:]], np.int32) for ids in sequences()]
    loss = learner([Example(ids, None, len(ids) - 4, len(ids) - 6 if activated else None) for ids in batch])["loss"]
    loss.backward()

    inputs = [torch.tensor(ids)[None].long() for ids in batch]
    expected = torch.stack(
        [F.cross_entropy(model(input_ids=ids).logits[0, -5:-1], ids[0, -4:]) for ids in inputs]
    ).mean()
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), abs=2e-6)
    assert_same_gradients(learner.model, model, least=28)


def test_the_critique_loss_is_bradley_terry_plus_lambda_times_the_text_loss(lm):
    _, setup = prepare(lm, dtype="float32", device="cpu")
    learner = critique_learner(setup.model, None, Tuning(lora_rank=4), setup.placement)
    model, learner.text_weight = with_same_lora(learner, lm), 1.25
    loss = learner([Example(ids, len(ids) - 1, len(ids) - 5) for ids in sequences()])["loss"]
    loss.backward()

    inputs = [torch.tensor(ids)[None].long() for ids in sequences()]
    outputs = [model(input_ids=ids, output_hidden_states=True) for ids in inputs]
    rewards = torch.cat([learner.critique_head(output.hidden_states[-1][0, -1]) for output in outputs])
    text = [F.cross_entropy(output.logits[0, -6:-1], ids[0, -5:]) for output, ids in zip(outputs, inputs, strict=True)]
    expected = F.softplus(rewards[1::2] - rewards[::2]).mean() + 1.25 * torch.stack(text).mean()
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), abs=5e-6)
    assert_same_gradients(learner.model, model, least=28)


@given(st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=7), min_size=1, max_size=8))
def test_each_token_is_packed_once_and_attends_only_to_its_sequence(batch):
    tree = pack([Example(np.array(ids, np.int32), len(ids) - 1, 1) for ids in batch], CPU)
    assert tree.tokens.shape[1] == reference.distinct_tokens(batch)
    seen = {}
    runs, paths = tree.run_rows.split(tree.run_lengths), tree.path_rows.split(tree.path_lengths)
    for rows, path, mask in zip(runs, paths, tree.masks_for(None), strict=True):
        seen |= {int(row): tree.tokens[0, path[visible]].tolist() for row, visible in zip(rows, mask, strict=True)}
    assert [seen[row] for row in tree.head_rows.tolist()] == batch
    predicted = [
        [*seen[row], token] for row, token in zip(tree.target_rows.tolist(), tree.targets.tolist(), strict=True)
    ]
    assert predicted == [ids[:end] for ids in batch for end in range(2, len(ids) + 1)]

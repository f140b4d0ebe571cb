"""ArmoRM, against its formula on transformers' backbone and torch.nn."""

import shutil

import numpy as np
import pytest
import torch
from torch import nn

import sidebranch
from sidebranch import InputError, ModelError
from testing import reference, tiny
from tests.checkpoints.test_checkpoint import edit_config, edit_tensors
from tests.checkpoints.test_heads import mlp, named

EOT, START, END = "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"
LLAMA_3 = (
    "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content | trim }}"
    "<|eot_id|>{% endfor %}{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
TURNS = [{"role": role, "content": text} for role, text in (("user", "a"), ("assistant", "no"), ("user", "why?"))]
PROMPTS, RESPONSES = ["the river?", "the river?", "seven blue", TURNS], ["yes maybe", "", "yes maybe", "because"]


@pytest.fixture(scope="module")
def armo(tmp_path_factory):
    """Returns the folder, the scores, and the rewards for each objective."""
    tokenizer, backbone = tiny.make_tokenizer(LLAMA_3), tiny.make_model(num_hidden_layers=2)
    tokenizer.add_special_tokens({"additional_special_tokens": [EOT, START, END]})
    folder = tiny.save(tmp_path_factory.mktemp("armo"), backbone, tokenizer)
    gate, regression = mlp(48, 16, 16, 19), nn.Linear(48, 19, bias=False)
    transform, scale, temperature = torch.eye(19) + torch.randn(19, 19) / 4, torch.tensor([1.7]), 0.1
    tensors = {"score.weight": None, "reward_transform_matrix": transform, "gating.logit_scale": scale}
    for index, layer in enumerate(gate[::2]):
        tensors |= named(f"gating.layers.{index}", layer)
    edit_tensors(folder, tensors | named("regression_layer", regression))
    code = {"AutoModelForSequenceClassification": "modeling_custom.LlamaForRewardModelWithGating"}
    sizes = {"num_objectives": 19, "gating_hidden_dim": 16, "gating_n_hidden": 2, "gating_temperature": temperature}
    edit_config(folder, {"architectures": ["LlamaForRewardModelWithGating"], "auto_map": code, **sizes})

    scores, rewards = [], []
    with torch.no_grad():
        for prompt, response in zip(PROMPTS, RESPONSES, strict=True):
            ids = reference.chat_ids(tokenizer, prompt, response)
            hidden = backbone.model(torch.tensor([ids])).last_hidden_state[0]
            prompt_end = [at for at, token in enumerate(ids) if token == tokenizer.convert_tokens_to_ids(EOT)][-2]
            weights = (gate(hidden[prompt_end]) / temperature).softmax(0) * scale
            rewards.append(regression(hidden[-1]))
            scores.append((weights * (rewards[-1] @ transform)).sum().item())
    return folder, scores, torch.stack(rewards).numpy()


def test_the_prompt_weighs_the_objectives_and_the_parts_name_them(armo):
    folder, scores, rewards = armo
    reward = sidebranch.load(folder, dtype="float32", trust_remote_code=True)  # Its card says to pass that.
    assert reward.score(PROMPTS, RESPONSES) == pytest.approx(scores, abs=1e-4)
    explanations = reward.explain(PROMPTS, RESPONSES)  # The gate's token is now in the cache.
    assert [explanation.score for explanation in explanations] == pytest.approx(scores, abs=1e-4)
    np.testing.assert_allclose([list(each.parts.values()) for each in explanations], rewards, atol=1e-4)
    assert explanations[0].parts["beavertails-is_safe"] == pytest.approx(rewards[0, 10], abs=1e-4)


def test_the_triton_backend_gives_the_same(armo, triton_device):
    reward = sidebranch.load(armo[0], dtype="float32", backend="triton", device=triton_device)
    assert reward.score(PROMPTS[0], RESPONSES[:1]) == pytest.approx(armo[1][:1], abs=1e-4)


def test_a_label_weighs_the_objectives_in_place_of_the_gate(armo):
    folder, _, rewards = armo
    reward = sidebranch.load(folder, dtype="float32", label={"helpsteer-helpfulness": 1, "helpsteer-verbosity": -0.5})
    assert reward.score(PROMPTS, RESPONSES) == pytest.approx(rewards[:, 0] - rewards[:, 4] / 2, abs=1e-4)


def test_it_is_refused_wherever_the_gate_cannot_be_read(armo, structural):
    with pytest.raises(InputError, match=r"response 0: .*gate"):
        sidebranch.load(armo[0], chat_template=tiny.CHAT_TEMPLATE).score("a", ["b"])
    with pytest.raises(ModelError, match="19 labels"):
        sidebranch.load(structural(model=armo[0]))


def test_the_unshared_path_reads_the_gate_too(armo):
    with pytest.warns(UserWarning, match="runs on transformers itself"):
        unshared = sidebranch.load(armo[0], backend="transformers", dtype="float32")
    assert unshared.score("a", ["b"]) == pytest.approx(
        sidebranch.load(armo[0], dtype="float32").score("a", ["b"]), abs=1e-4
    )


@pytest.mark.parametrize(
    ("tensors", "config", "cause"),
    [
        ({"gating.logit_scale": None}, {}, "lacks tensors: gating.logit_scale"),
        ({"gating.layers.2.running_mean": torch.ones(16)}, {}, "does not know: gating.layers.2.running_mean"),
        ({}, {"gating_n_hidden": 1}, "config.json implies"),
        ({}, {"architectures": ["LlamaForRewardModelWithGating31"]}, "does not know: gating"),
    ],
)
def test_a_relative_with_another_gate_is_refused(tensors, config, cause, armo, tmp_path):
    edit_tensors(folder := shutil.copytree(armo[0], tmp_path / "model"), tensors)
    edit_config(folder, config)
    with pytest.raises(ModelError, match=cause):
        sidebranch.load(folder)

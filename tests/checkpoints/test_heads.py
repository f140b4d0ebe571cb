"""Each published layout of reward head, against a forward pass through transformers and torch.nn."""

import json
import shutil
from itertools import pairwise

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import sidebranch
from sidebranch import InputError, ModelError
from testing import reference, tiny
from tests.checkpoints.test_checkpoint import edit_config, edit_tensors

JOB = tiny.candidates(prompts=1)
SEQUENCES = [reference.chat_ids(tiny.make_tokenizer(), *pair) for pair in zip(*JOB, strict=True)]
LABELS = {"num_labels": 3, "id2label": {0: "helpful", 1: "Correct", 2: "verbose"}}


@pytest.fixture
def folder(checkpoint, tmp_path):
    """A language model whose pad id is its EOS, so that it matters which token is read."""
    return shutil.copytree(checkpoint(head=False, pad_token_id=3), tmp_path / "model")


def mlp(*widths):
    torch.manual_seed(0)
    return nn.Sequential(*[layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())][:-1])


def named(prefix, head):
    return {f"{prefix}.{name}": tensor for name, tensor in head.state_dict().items()}


@torch.no_grad()
def through(model, head, position=-1):
    return np.array(
        [head(model(torch.tensor([ids])).last_hidden_state[0, position]).numpy() for ids in SEQUENCES]
    ).squeeze()


def assert_scores(folder, expected, **options):
    assert np.std(expected) > 0.003
    np.testing.assert_allclose(
        sidebranch.load(folder, dtype="float32", **options).score(*JOB), expected, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("place", ["inside", "prefixed", "value_head.safetensors", "value_head.bin"])
@pytest.mark.parametrize("head", [mlp(48, 1)[0], mlp(48, 20, 1), mlp(48, 20, 20, 1)], ids=["linear", "MLP", "deep MLP"])
def test_a_value_head_is_read_wherever_it_is_stored(head, place, folder):
    expected, tensors = through(AutoModel.from_pretrained(folder), head), named("v_head.summary", head)
    if place == "prefixed":
        tensors |= {
            f"pretrained_model.{name}": tensor for name, tensor in load_file(folder / "model.safetensors").items()
        }
        save_file(tensors, folder / "model.safetensors")
    elif place == "inside":
        edit_tensors(folder, tensors)
    else:
        (torch.save if place.endswith("bin") else save_file)(tensors, folder / place)
    assert_scores(folder, expected)


@pytest.mark.parametrize("prefix", ["score", "value_head"])
def test_openrlhf_is_read_at_the_last_token_and_not_normalised(prefix, folder):
    head = nn.Linear(48, 1, bias=False)
    expected = through(AutoModel.from_pretrained(folder), head)
    edit_tensors(folder, named(prefix, head) | {"lm_head.weight": None})
    edit_config(
        folder,
        {"value_head_prefix": prefix, "architectures": ["RewardModel"], "normalize_reward": True, "mean": 2, "std": 3},
    )
    assert_scores(folder, expected)


def test_qwen_math_needs_none_of_its_code_and_its_process_sibling_is_no_scalar(checkpoint, tmp_path, triton_device):
    folder = shutil.copytree(checkpoint(head=False, pad_token_id=3, num_hidden_layers=1), tmp_path / "model")
    head = mlp(48, 48, 1)
    expected = through(AutoModel.from_pretrained(folder), head)
    edit_tensors(folder, named("score", head))
    code = {"AutoConfig": "configuration_qwen2_rm.Qwen2RMConfig", "AutoModel": "modeling_qwen2_rm.Qwen2ForRewardModel"}
    edit_config(folder, {"architectures": ["Qwen2ForRewardModel"], "auto_map": code, "pad_token_id": None})
    assert_scores(folder, expected)
    assert_scores(folder, expected, backend="triton", device=triton_device)
    edit_config(folder, {"architectures": ["Qwen2ForProcessRewardModel"]})
    with pytest.raises(ModelError, match="process reward model"):
        sidebranch.load({"kind": "scalar", "model": folder})


def test_inf_orm_needs_none_of_its_code_and_skips_a_last_pad_token(folder):
    head = mlp(48, 48, 1)
    expected = through(AutoModel.from_pretrained(folder), head, position=-2)
    edit_tensors(folder, named("score", head) | {"lm_head.weight": None})
    code = {"AutoModelForSequenceClassification": "modeling_custom.INFORMForSequenceClassification"}
    edit_config(folder, {"architectures": ["INFORMForSequenceClassification"], "auto_map": code})
    assert_scores(folder, expected)
    assert_scores(folder, expected, trust_remote_code=True)
    with pytest.raises(ModelError, match="has no reward head, or lacks tensors"):
        sidebranch.load(folder, backend="transformers")
    edit_config(folder, {"architectures": ["TanhForSequenceClassification"]})
    with pytest.raises(ModelError, match="its class TanhForSequenceClassification"):
        sidebranch.load(folder)


def test_nemotron_is_the_logit_of_token_0_by_its_name_or_on_request(folder):
    model, options = (
        AutoModelForCausalLM.from_pretrained(folder),
        {"return_dict_in_generate": True, "output_scores": True},
    )
    inputs = [{"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids))} for ids in SEQUENCES]
    expected = [model.generate(**given, max_new_tokens=1, **options).scores[0][0, 0].item() for given in inputs]
    assert_scores(folder, expected, label=0)
    assert_scores(folder.rename(folder.with_name("Llama-3.1-Nemotron-70B-Reward-HF")), expected)


def adapt(model, folder, **options):
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights="gaussian", **options)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += parameter.requires_grad * 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("new_tokens", [0, 8])
def test_a_peft_adapter_scores_with_the_head_that_it_saved(new_tokens, folder, tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    model.resize_token_embeddings(352 + new_tokens, mean_resizing=False)
    model = adapt(model, tmp_path / "adapter", task_type="SEQ_CLS", target_modules="all-linear", use_rslora=True)
    with torch.no_grad():
        assert_scores(tmp_path / "adapter", [model(torch.tensor([ids])).logits.item() for ids in SEQUENCES])
    folder.rename(tmp_path / "moved")
    with pytest.raises(ModelError, match=r"adapter: cannot open the base_model_name_or_path.*model: no such folder"):
        sidebranch.load(tmp_path / "adapter")


def test_a_peft_adapter_serves_as_a_policy_or_with_a_value_head_beside_it(folder, tmp_path):
    adapter, head = tmp_path / "adapter", mlp(48, 1)[0]
    merged = adapt(AutoModelForCausalLM.from_pretrained(folder), adapter, task_type="CAUSAL_LM").merge_and_unload()
    spans = reference.response_log_probs(tiny.save(tmp_path / "merged", merged), tiny.make_tokenizer(), *JOB)
    assert_scores(adapter, [span.mean() for span in spans], reference="none")
    with pytest.raises(ModelError, match="has no reward head"):
        sidebranch.load(adapter)
    save_file(named("v_head.summary", head), adapter / "value_head.safetensors")
    assert_scores(adapter, through(merged.model, head))
    (adapter / "adapter_config.json").write_text(
        json.dumps(json.loads((adapter / "adapter_config.json").read_text()) | {"use_dora": True})
    )
    with pytest.raises(ModelError, match="use_dora = true is not supported"):
        sidebranch.load(adapter)


@pytest.mark.filterwarnings("ignore:.*slower path")
@pytest.mark.parametrize("backend", ["torch", "transformers"])
def test_a_label_or_weights_give_the_score_and_the_parts_show_every_label(backend, checkpoint):
    folder = checkpoint(**LABELS)
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    logits = through(model.model, model.score)
    for label, weights in (
        ("correct", [0, 1, 0]),
        (2, [0, 0, 1]),
        ({"helpful": 2, 2: -0.5}, [2, 0, -0.5]),
        ([1, 2, 3], [1, 2, 3]),
    ):
        assert_scores(folder, logits @ weights, label=label, backend=backend)
    [explanation] = sidebranch.load(folder, label=0, backend=backend, dtype="float32").explain(JOB[0][0], JOB[1][:1])
    assert explanation.parts == pytest.approx(dict(zip(LABELS["id2label"].values(), logits[0], strict=True)), abs=1e-4)


def test_a_structural_reward_reads_the_chosen_label(structural, checkpoint):
    folder = checkpoint(seed=1, **LABELS)
    [explanation] = sidebranch.load(structural(model=folder, branches=["style"], label="verbose")).explain("a", ["b"])
    logits = AutoModelForSequenceClassification.from_pretrained(folder)(
        torch.tensor([explanation.token_ids["reward"]])
    ).logits
    assert explanation.score == pytest.approx(logits[0, 2].item(), abs=1e-4)


@pytest.mark.parametrize(
    ("label", "cause"),
    [
        (None, "3 labels: helpful, Correct, verbose. Pick one"),
        *[(label, "unknown label") for label in ("kind", 3, -1, True, "")],
        ([1, 2], "2 weights, but the head has 3"),
        ({"helpful": 1, 0: 2}, "helpful twice"),
        ({"helpful": float("nan")}, "finite number"),
        ({}, "a weight that is not 0"),
    ],
)
def test_a_missing_or_wrong_label_is_refused(label, cause, checkpoint):
    with pytest.raises((InputError, ModelError), match=cause):
        sidebranch.load(checkpoint(**LABELS), label=label)

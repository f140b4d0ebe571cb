import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import sidebranch
from sidebranch import ModelError
from testing import reference, tiny


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint(), tmp_path / "model")


def edit_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")


def edit_config(folder, changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def assert_same_scores(first, second):
    np.testing.assert_array_equal(*(sidebranch.load(path).score(*tiny.candidates()) for path in (first, second)))


def test_shards_give_the_scores_of_one_file_and_a_missing_one_is_named(checkpoint, tmp_path):
    tiny.save(tmp_path, tiny.make_model(), max_shard_size="60KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 2
    assert_same_scores(tmp_path, checkpoint())
    shards[1].unlink()
    with pytest.raises(ModelError, match=f"has no {shards[1].name}"):
        sidebranch.load(tmp_path)


def test_a_config_in_the_older_rope_format_gives_the_same_scores(folder, checkpoint):
    config = json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    (folder / "config.json").write_text(
        json.dumps(config | {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope})
    )
    edit_tensors(folder, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)})
    assert_same_scores(folder, checkpoint())


def test_a_checkpoint_with_no_head_is_refused_with_advice_on_how_to_use_it(checkpoint):
    with pytest.raises(ModelError, match=r"no reward head.*--reference MODEL.*--reference none"):
        sidebranch.load(checkpoint(head=False))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"my_head.weight": torch.ones(1, 48), "score.weight": None}, "does not know: my_head.weight"),
        ({"v_head.summary.weight": torch.ones(1, 48)}, "several reward heads"),
        ({"v_head.summary.weight": torch.ones(1, 48), "score.weight": None}, "lacks tensors: v_head.summary.bias"),
        ({"score.bias": torch.ones(1)}, "does not know: score.bias"),
        ({"model.layers.3.mlp.up_proj.weight": torch.ones(80, 48)}, "does not know: model.layers.3"),
        ({"model.layers.1.mlp.up_proj.weight": None}, "lacks tensors: model.layers.1.mlp.up_proj.weight"),
        ({"model.norm.weight": torch.ones(47)}, r"model.norm.weight has shape \(47,\)"),
        ({"score.weight": torch.ones(2, 48)}, "2 labels"),
        ({"model.norm.weight": torch.ones(48, dtype=torch.int8)}, "quantised"),
    ],
)
def test_no_tensor_is_ignored_or_made_up(changes, cause, folder):
    edit_tensors(folder, changes)
    with pytest.raises(ModelError, match=cause):
        sidebranch.load(folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"partial_rotary_factor": 0.5}, "a first sequence with transformers"),
        ({"model_type": "home-made"}, "cannot read config.json"),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": None}}, "cannot read config.json"),
        ({"num_key_value_heads": 7}, "evenly among 7 KV heads"),
        ({"head_dim": 3}, "head_dim|rotary"),
        ({"model_type": "mistral", "architectures": None, "sliding_window": 0}, "sliding_window"),
        ({"quantization_config": {"quant_method": "awq"}}, "cannot read it with transformers"),
        ({"value_head_prefix": "value_head"}, "does not know: score.weight"),
        ({"architectures": ["LlamaWithGating"]}, "LlamaWithGating"),
    ],
)
def test_a_config_option_that_would_change_the_score_is_refused(changes, cause, folder):
    edit_config(folder, changes)
    with pytest.raises(ModelError, match=cause):
        sidebranch.load(folder)


@pytest.mark.filterwarnings("ignore:.*runs on transformers itself")
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"is_causal": False}, "bidirectional|unshared"),
        (
            {"rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}},
            "longrope",
        ),
    ],
)
def test_a_config_option_that_our_layers_lack_is_left_to_transformers(changes, cause, folder):
    edit_config(folder, changes)
    reward, job = sidebranch.load(folder, dtype="float32"), tiny.candidates(prompts=1)
    assert re.search(cause, reward.paths[0])
    assert reward.score(*job) == pytest.approx(reference.scalar_scores(folder, *job), abs=1e-4)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_damaged_or_missing_file_is_named(file, folder):
    (folder / file).write_bytes((folder / file).read_bytes()[:100])
    with pytest.raises(ModelError, match=f"cannot read .*{file.split('.')[0]}"):
        sidebranch.load(folder)
    (folder / file).unlink()
    with pytest.raises(ModelError, match=f"has no .*{file}"):
        sidebranch.load(folder)


def test_a_missing_folder_is_named(tmp_path):
    for name in (tmp_path / "absent", "~no-such-user/absent", "x" * 300 + "absent"):
        with pytest.raises(ModelError, match="absent: no such folder"):
            sidebranch.load(name)


def test_a_classifier_cannot_be_a_policy_or_a_reference(checkpoint):
    for policy, other in ((checkpoint(), "none"), (checkpoint(head=False), checkpoint())):
        with pytest.raises(ModelError, match="no language-model head"):
            sidebranch.load(policy, reference=other)


def test_the_weights_that_the_config_names_are_the_ones_read(folder):
    other = {name: tensor.clone() for name, tensor in tiny.make_model(seed=1).state_dict().items()}
    save_file(other, folder / "final.safetensors", {"format": "pt"})
    before, config = reference.scalar_scores(folder, ["a"], ["b"]), json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"transformers_weights": "final.safetensors"}))
    [found] = sidebranch.load(folder, dtype="float32").explain("a", ["b"])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    assert found.score == pytest.approx(model(torch.tensor([found.token_ids["reward"]])).logits.item(), abs=1e-4)
    assert abs(found.score - before[0]) > 0.01

"""Branches with adapters, against PEFT."""

import json
import shutil

import pytest
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import sidebranch
from sidebranch import ModelError
from testing import reference, tiny

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INSTRUCTION = "river stone light ?"


@pytest.fixture
def base(checkpoint):
    return checkpoint(head=False, **tiny.STOPS)


@pytest.fixture
def load(structural, checkpoint, base):
    """One branch for each adapter, all with one instruction. None is a prompted branch."""

    def load(adapters, **settings):
        tables = {
            name: {"instruction": INSTRUCTION} | ({"adapter": folder} if folder else {})
            for name, folder in adapters.items()
        }
        settings = {"model": checkpoint(), "generator": base, "max_new_tokens": 8, "min_new_tokens": 8} | settings
        return sidebranch.load(structural(branches=list(tables), branch=tables, **settings))

    return load


def invocation(base):
    return {"alora_invocation_tokens": AutoTokenizer.from_pretrained(base).encode(" stone light")}


def assert_equals_peft(explanations, base, adapters, new_tokens=8):
    for name, adapter in adapters.items():
        model = reference.language_model(base, adapter)
        for explanation in explanations:
            ids = explanation.token_ids[name]
            assert ids == reference.greedy(
                model, ids[:-new_tokens], max_new_tokens=new_tokens, min_new_tokens=new_tokens
            )


def test_prompted_ordinary_and_activated_branches_mix_in_one_batch(load, base, tmp_path):
    options = {
        "all": {},
        "attention": {"target_modules": ["q_proj", "v_proj"], "r": 9, "lora_alpha": 40},
        "rank-stabilised": {"use_rslora": True, "target_modules": ["up_proj", "o_proj"], "layers_to_transform": [0, 2]},
        "patterns": {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"layers.1.mlp.down_proj": 50}},
        "activated": invocation(base),
    }
    adapters = {
        name: tiny.save_adapter(tmp_path / name, base, seed, **options[name]) for seed, name in enumerate(options)
    }
    adapters["prompted"] = None
    explanations = load(adapters).explain("a question", ["yes", "a stone light runs", "no"])
    assert_equals_peft(explanations, base, adapters)
    assert all(len(set(map(tuple, explanation.token_ids.values()))) == 7 for explanation in explanations)


def test_the_triton_kernels_give_the_same(load, checkpoint, tmp_path, triton_device):
    # Triton's interpreter is slow, so both models are shallow.
    base = checkpoint(head=False, num_hidden_layers=2, **tiny.STOPS)
    adapters = {"a": tiny.save_adapter(tmp_path / "a", base), "none": None}
    adapters["b"] = tiny.save_adapter(tmp_path / "b", base, 1, **invocation(base))
    models = {"generator": base, "model": checkpoint(num_hidden_layers=1)}
    reward = load(adapters, **models, backend="triton", device=triton_device, max_new_tokens=2, min_new_tokens=2)
    assert_equals_peft(reward.explain("a", ["yes"]), base, adapters, 2)


@pytest.mark.hub
def test_smollm2_writes_what_peft_does(load, tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(SMOL, num_labels=1)
    folder = tiny.save(tmp_path / "m", model, AutoTokenizer.from_pretrained(SMOL))
    adapters = {
        "a": tiny.save_adapter(tmp_path / "a", SMOL, scale=3),
        "b": tiny.save_adapter(tmp_path / "b", SMOL, 1, scale=3, **invocation(SMOL)),
    }
    [explanation] = load(adapters | {"none": None}, model=folder, generator=SMOL).explain("Name a colour.", ["Blue."])
    assert_equals_peft([explanation], SMOL, adapters)
    assert len(set(explanation.texts.values())) == 3


def test_kv_is_shared_up_to_an_invocation_and_never_with_an_ordinary_adapter(load, base, checkpoint, tmp_path):
    def computed(**adapters):
        reward = load(adapters | {"prompted": None}, model=checkpoint(seed=1))
        ids = reward.explain("a question", ["yes"])[0].token_ids["prompted"]
        return reward.engine.runners[0].counts.computed_tokens, ids

    alone, ids = computed()
    assert computed(a=tiny.save_adapter(tmp_path / "a", base))[0] == 2 * alone
    start = ids.index(invocation(base)["alora_invocation_tokens"][0])
    assert computed(b=tiny.save_adapter(tmp_path / "b", base, **invocation(base)))[0] == 2 * alone - start


def test_an_adapter_for_another_base_is_refused(load, base, checkpoint, tmp_path):
    for other, cause in (
        (checkpoint(head=False, hidden_size=60), "has shape"),
        (checkpoint(head=False, num_hidden_layers=4), "has no model.layers.3"),
        (checkpoint(head=False, seed=1), "whose weights differ"),
    ):
        with pytest.raises(ModelError, match=f"adapter for another base model.*{cause}"):
            load({"a": tiny.save_adapter(tmp_path / "a", other)})

    copy = shutil.copytree(base, tmp_path / "copy")
    load({"a": tiny.save_adapter(tmp_path / "a", copy)})
    shutil.rmtree(copy)
    with pytest.raises(ModelError, match=r"trained on .*copy.*set base_model_name_or_path to null"):
        load({"a": tmp_path / "a"})


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "use_dora = true is not supported"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_modules": ["embed_tokens"]}, "adapts more than"),
        ({"alora_invocation_tokens": [300, 301, 300]}, "which the instruction of the branch a does not hold"),
    ],
)
def test_an_adapter_that_would_be_computed_wrongly_is_refused(options, cause, load, base, tmp_path):
    with pytest.raises(ModelError, match=cause):
        load({"a": tiny.save_adapter(tmp_path / "a", base, **options)})


def test_a_missing_or_damaged_adapter_is_named(load, base, tmp_path):
    with pytest.raises(ModelError, match="absent: no such folder"):
        load({"a": "absent"})
    folder = tiny.save_adapter(tmp_path / "a", base)
    (folder / "adapter_model.safetensors").write_text(json.dumps({}))
    with pytest.raises(ModelError, match="a: cannot read the adapter"):
        load({"a": folder})

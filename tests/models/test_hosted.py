"""Families with no file here: on the tree with transformers' layers, or unshared. transformers is the reference."""

import warnings

import numpy as np
import pytest
import torch
import transformers
from transformers.models.olmo2 import modeling_olmo2
from typer.testing import CliRunner

import sidebranch
from sidebranch import ModelError
from sidebranch.cli.app import app
from sidebranch.models.hosted.unshared import UnsharedDecoder
from sidebranch.planning.request import next_token_request
from sidebranch.runtime.job import Job
from testing import reference, sweep, tiny

JOB = tiny.candidates(prompts=1, responses=2)
LONG_ROPE = {
    **{"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 64},
    **{"short_factor": [1.0] * 8, "long_factor": [4.0] * 8},
}
pytestmark = pytest.mark.filterwarnings("ignore:.*runs on transformers itself")


def as_policy(folder, **options):
    return sidebranch.load(folder, **{"reference": "none", "dtype": "float32"} | options)


def assert_right(folder, path, **options):
    reward = as_policy(folder, **options)
    assert path in reward.paths[0]
    assert sweep.log_prob_error(reward, sweep.exact_log_probs(folder)) < 1e-4
    return reward


# They have learned positions, two kinds of RoPE, a scaled or biased LM head, sinks, narrow values, and shared KV.
@pytest.mark.parametrize("name", ["gpt2", "gemma3_text", "cohere2", "phi", "gpt_oss", "deepseek_v3", "gemma4_text"])
def test_a_hosted_family_shares_its_tokens_and_is_right(name, family):
    stats = assert_right(family(name), "hosted").stats
    assert stats.computed_tokens < stats.input_tokens


def test_the_triton_kernels_host_a_family_too(family, triton_device):
    assert_right(family("gpt_oss", num_hidden_layers=2), "hosted", backend="triton", device=triton_device)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("llama4_text", {}, "chunked_attention"),
        ("qwen3_5_text", {"hidden_act": "relu"}, "activation is 'relu'"),
        ("mamba", {}, "unshared"),
        ("bloom", {}, "unshared"),
        ("falcon", {"alibi": True}, "unshared"),
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 64}, "LongRoPE changes past 64"),
    ],
)
def test_a_family_that_cannot_share_is_right_and_says_so_once(name, options, cause, family):
    with pytest.warns(UserWarning, match="runs on transformers itself") as caught:
        assert_right(family(name, **options), cause)
    assert sum("runs on transformers" in str(each.message) for each in caught) == 1


def test_longrope_shares_below_its_limit(family):
    folder = family("phi3", rope_parameters=LONG_ROPE, original_max_position_embeddings=64)
    assert "hosted" in as_policy(folder, max_length=64).paths[0]


def _shifts(forward, self, x):
    return forward(self, x + 0.01 * x.roll(1, 1))


def _counts(forward, self, x):
    return forward(self, x) * (1 + torch.arange(x.shape[1]) // 64)[:, None]


def _stretches(forward, self, x, position_ids):
    return forward(self, x, position_ids / (1 + (position_ids.max() > 64)))


@pytest.mark.parametrize(
    ("layer", "fault", "cause"),
    [("MLP", _shifts, "mixes tokens"), ("MLP", _counts, "token's index"), ("RotaryEmbedding", _stretches, "length")],
)
def test_the_probe_catches_a_family_that_is_broken_on_purpose(layer, fault, cause, family, monkeypatch):
    """The last two show only past 64 tokens, which is beyond the probe's sequences."""
    layer, folder = getattr(modeling_olmo2, f"Olmo2{layer}"), family("olmo2")
    monkeypatch.setattr(layer, "forward", lambda *args, forward=layer.forward, **kw: fault(forward, *args, **kw))
    assert_right(folder, cause)
    assert fault is _shifts or cause in as_policy(folder, dtype="bfloat16").paths[0]


def test_the_probe_catches_a_new_mask_a_new_keyword_and_another_formula(family, monkeypatch):
    folder, create, attend = family("olmo2"), modeling_olmo2.create_causal_mask, modeling_olmo2.Olmo2Attention.forward
    with monkeypatch.context() as patch:
        chunks = {"and_mask_function": lambda batch, head, query, key: query // 64 == key // 64}
        patch.setattr(modeling_olmo2, "create_causal_mask", lambda **keywords: create(**keywords, **chunks))
        assert "neither causal nor a sliding window" in as_policy(folder).paths[0]
    with monkeypatch.context() as patch:
        patch.setattr(modeling_olmo2.Olmo2Attention, "forward", lambda *args, **kw: attend(*args, **kw, slope=2))
        assert "takes slope" in as_policy(folder).paths[0]
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda q, k, v, **_: q)
    assert "unshared" in as_policy(folder).paths[0]


@pytest.mark.parametrize("name", ["gemma3_text", "qwen3_moe", "gpt2"])
def test_a_classifier_is_hosted(name, family):
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert sweep.head_error(family(name, head=True)) < 1e-4


@pytest.mark.parametrize("name", ["gemma3_text", "gpt_oss", "qwen3_5_text", "mamba"])
def test_side_branches_with_an_adapter_write_what_generate_does(name, family, checkpoint, recipe, tmp_path):
    import peft

    folder, targets = family(name), ["x_proj"] if name == "mamba" else ["q_proj", "v_proj", "up_proj"]
    adapter = tiny.save_adapter(tmp_path / "lora", folder, scale=5, target_modules=targets)
    branches = {"plain": {"instruction": "a"}, "adapted": {"instruction": "a", "adapter": adapter}}
    keys = {"model": checkpoint(), "generator": folder, "trained": True, "branches": list(branches)}
    reward = sidebranch.load(recipe(kind="structural", **keys, max_new_tokens=6, min_new_tokens=6, branch=branches))
    model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(folder), adapter)
    for explanation in reward.explain("the river", ["yes", "no"]):
        for branch, ids in ((name, explanation.token_ids[name]) for name in branches):
            (
                model.base_model.enable_adapter_layers
                if branch == "adapted"
                else model.base_model.disable_adapter_layers
            )()
            options = {"do_sample": False, "max_new_tokens": 6, "min_new_tokens": 6}
            assert model.generate(input_ids=torch.tensor([ids[:-6]]), **options)[0].tolist() == ids


@pytest.mark.parametrize("has_cache", [True, False])
def test_the_unshared_path_gives_the_trees_critiques(has_cache, critique, monkeypatch):
    if not has_cache:
        monkeypatch.setattr(UnsharedDecoder, "enable_cache", lambda self: None)
    recipe = critique(samples=2, repetition_penalty=1.2)
    unshared = sidebranch.load(recipe, backend="transformers")
    assert bool(unshared.engine.runners[0].model.cache_keyword) == has_cache
    for found, expected in zip(unshared.explain(*JOB), sidebranch.load(recipe).explain(*JOB), strict=True):
        assert (found.token_ids, found.score) == (expected.token_ids, pytest.approx(expected.score, abs=1e-4))


@pytest.mark.parametrize("name", ["cohere2", "phi", "bloom"])
def test_a_head_of_two_logits_has_the_familys_scale_and_bias(name, family):
    reward = sidebranch.load({"kind": "process", "model": family(name), "layout": "rlhflow", "dtype": "float32"})
    [explanation], signs = (
        reward.explain("the river", ["yes\n\nno"]),
        tiny.make_tokenizer().convert_tokens_to_ids(["+", "-"]),
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(family(name))
    expected = model(torch.tensor([explanation.token_ids["reward"]])).logits[0, -1, signs].softmax(0)[0]
    assert explanation.parts["step_1"] == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("olmo2", {}),
        ("gemma3_text", {"modules_to_save": ["lm_head", "embed_tokens"]}),
        ("lfm2", {"target_modules": ["lm_head"]}),
        ("llama", {"modules_to_save": ["embed_tokens"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"]}),
        ("gemma3", {"target_modules": ".*language_model.*q_proj"}),
    ],
)
def test_an_adapter_is_merged_as_peft_applies_it(name, options, family, tmp_path):
    import peft

    folder = family(name, tie_word_embeddings=True)
    config = peft.LoraConfig(**{"task_type": "CAUSAL_LM", "target_modules": "all-linear", **options})
    model, ids = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(folder), config), range(20, 40)
    with torch.no_grad():
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.add_(torch.randn_like(parameter) / 10)
        expected = model.eval()(torch.tensor([ids])).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    with Job(as_policy(tmp_path).engine) as job:
        [[found]] = job.run([[next_token_request(np.array(ids, np.int32), 1)]])
    assert found == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.filterwarnings("ignore:.*runs on transformers itself")
@pytest.mark.parametrize("backend", ["auto", "transformers"])
@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_a_classifier_has_its_configs_limit_on_every_path_and_not_its_tokenizers(name, backend, family, tmp_path):
    tokenizer = tiny.make_tokenizer()
    tokenizer.model_max_length = 40
    model = transformers.AutoModelForSequenceClassification.from_pretrained(family(name, head=True))
    model.config.max_position_embeddings = 200
    reward = sidebranch.load(folder := tiny.save(tmp_path, model, tokenizer), backend=backend, dtype="float32")
    job = ["a"], ["yes " * 20]
    assert reward.score(*job) == pytest.approx(reference.scalar_scores(folder, *job), abs=1e-4)
    with pytest.raises(sidebranch.InputError, match="max_length is 200"):
        reward.score("a", ["yes " * 250])


def test_a_token_classifier_of_any_family_is_a_process_reward(family, tmp_path):
    model = transformers.AutoModelForTokenClassification.from_pretrained(family("gpt2"), num_labels=2)
    [explanation] = sidebranch.load(tiny.save(tmp_path, model), dtype="float32").explain("a", ["yes"])
    expected = model(torch.tensor([explanation.token_ids["reward"]])).logits[0, -1].softmax(0)[1]
    assert explanation.score == pytest.approx(expected.item(), abs=1e-4)


def test_the_text_part_of_a_multimodal_checkpoint_is_hosted(family):
    assert_right(family("gemma3"), "hosted")


def test_a_checkpoint_with_a_tensor_too_few_or_too_many_is_refused(family, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(family("gpt2"))
    state = model.state_dict()
    lacking = {name: tensor for name, tensor in state.items() if "c_attn.bias" not in name}
    for cause, tensors in {
        "would be random": lacking,
        "does not use": state | {"transformer.gate": torch.ones(1)},
    }.items():
        with pytest.raises(ModelError, match=cause):
            as_policy(tiny.save(tmp_path / cause, model, state_dict=tensors))
    with pytest.raises(ModelError, match="has no reward head"):
        sidebranch.load(family("gpt2"))


@pytest.mark.parametrize("name", ["gemma3_text", "qwen3_moe", "olmo2"])
def test_bfloat16_is_hosted_too(name, family):
    reward = as_policy(family(name), dtype="bfloat16")
    assert "hosted" in reward.paths[0]
    assert reward.score(*JOB) == pytest.approx(as_policy(family(name)).score(*JOB), abs=0.1)


def test_check_names_the_path_of_each_part(family, checkpoint, embedder, recipe):
    parts = {
        "judge": {
            "kind": "judge",
            "min_mass": 0,
            "model": family("olmo2", max_position_embeddings=1024),
            "max_new_tokens": 2,
        },
        "steps": {"kind": "process", "model": family("bloom"), "layout": "rlhflow"},
        "critic": {"kind": "critique", "model": checkpoint(tie_word_embeddings=True), "max_new_tokens": 3},
        "meaning": {"kind": "semantic", "model": embedder},
        "rule": {"kind": "reasoning"},
    }
    result = CliRunner().invoke(app, ["check", "--model", str(recipe(kind="sum", part=parts))])
    assert result.exit_code == 0, result.output
    paths = [line.split()[1] for line in result.stdout.splitlines() if line.startswith("path")]
    assert paths == ["hosted,", "unshared,", "native,", "native,"]
    assert "4 of 4 equal" in result.stdout


def test_check_finds_a_hosted_model_that_is_wrong(family, monkeypatch):
    from sidebranch.models.hosted.decoder import HostedDecoder

    monkeypatch.setattr(HostedDecoder, "final_hidden", lambda self, update, residual: update * 1.001)
    result = CliRunner().invoke(app, ["check", "--model", str(family("olmo2")), "--reference", "none"])
    assert (result.exit_code, "MISMATCH" in result.stdout) == (1, True)


@pytest.mark.hub
def test_real_gpt2_is_right_on_the_tree():
    name, text = "openai-community/gpt2", "The capital of Australia is Canberra, and its largest city is "
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    sequences = [
        tokenizer.encode(text + ending) for ending in ("Sydney.", "not Melbourne, as many think.", "Sydney, NSW")
    ]
    with Job((reward := as_policy(name)).engine) as job:
        [found] = job.run([[next_token_request(np.array(ids, np.int32), 1) for ids in sequences]])
    assert "hosted" in reward.paths[0]
    for values, expected in zip(found, reference.log_probs(name, sequences), strict=True):
        assert values == pytest.approx(expected, abs=1e-4)

"""`dtype="float8"` against transformers and PEFT with the same rounding, and what it refuses."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import sidebranch
from sidebranch import InputError, ModelError
from sidebranch.planning.request import Generation, next_token_request
from sidebranch.rewards import setup
from sidebranch.runtime import placement
from sidebranch.runtime.job import Job
from sidebranch.runtime.placement import Placement
from testing import float8, reference, tiny
from tests.models.test_light_adapters import gain, train_lightly

CPU = torch.device("cpu")
JOB = tiny.candidates(prompts=2, prompt_words=8)
SEQUENCES = np.random.default_rng(0).integers(4, 352, (16, 6), np.int32)


def load_with_only_fp8_rounding(model, **options):
    """Runs everything but the FP8 matmuls in float32, so that the results can be compared closely."""
    with patch.object(setup, "choose_placement", return_value=Placement(CPU, torch.float32, "torch", is_float8=True)):
        return sidebranch.load(model, dtype="float8", **options)


def run(reward, requests):
    with Job(reward.engine) as job:
        [results] = job.run([requests])
    return results


def our_log_probs(folder):
    reward = load_with_only_fp8_rounding(folder, reference="none")
    assert reward.paths == ["native, on our own layers, with FP8 matmuls"]
    return np.array(run(reward, [next_token_request(ids, 1) for ids in SEQUENCES]))


@torch.no_grad()
def log_probs(model):
    ids = torch.from_numpy(SEQUENCES).long()
    return model(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[:, :, 0].numpy()


def assert_same_rounding(found, expected):
    """A value that lies at a tie may round either way, which changes the rest of its sequence. That is rare."""
    assert np.mean(np.abs(found - expected) < 1e-4) > 0.8
    assert np.abs(found - expected).max() < 0.5


@pytest.mark.parametrize("has_cpu_kernels", [True, False], ids=["default kernels", "reference kernels"])
@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen2"])
def test_it_rounds_as_transformers_does_with_fp8_matmuls(family, has_cpu_kernels, checkpoint, monkeypatch):
    if not has_cpu_kernels:
        monkeypatch.setattr(placement.processor, "suits", lambda *_: False)
    folder = checkpoint(family, head=False)
    model = reference.language_model(folder)
    exact = log_probs(model)
    expected = log_probs(float8.with_rounding(model))
    assert np.median(np.abs(expected - exact)) > 0.01
    assert_same_rounding(our_log_probs(folder), expected)


@pytest.mark.parametrize(
    ("strategy", "ignore", "wide_inputs"),
    [
        ("channel", (), ()),
        ("tensor", (), ()),
        ("channel", ("layers.0.", "1.mlp.down", "2.mlp.gate", "2.mlp.up"), ()),
        ("tensor", ("k_proj", "gate_proj"), ("q_proj", "v_proj", "up_proj")),
    ],
    ids=["per channel", "per tensor", "ignored layers", "ignored parts of joined matmuls"],
)
def test_an_fp8_checkpoint_runs_with_its_own_scales(strategy, ignore, wide_inputs, checkpoint, tmp_path):
    folder = float8.save_quantised(tmp_path / "fp8", source := checkpoint(head=False), strategy, ignore)
    model = float8.with_rounding(reference.language_model(source), strategy, ignore, wide_inputs)
    assert_same_rounding(our_log_probs(folder), log_probs(model))


def test_scores_are_near_float32s_and_have_the_same_bits_in_any_batch(checkpoint):
    exact = reference.scalar_scores(folder := checkpoint("qwen3"), *JOB)
    reward = sidebranch.load(folder, dtype="float8", device="cpu")
    scores = reward.score(*JOB)
    assert 0.01 < np.abs(scores - exact).mean() < 0.25 * exact.std()
    if placement.choose_placement("cpu", "float8", "auto").widens:
        reward.clear_cache()
        assert [reward.score(prompt, [response])[0] for prompt, response in zip(*JOB, strict=True)] == scores.tolist()


def test_a_token_logit_is_read_from_an_fp8_checkpoints_lm_head(checkpoint, tmp_path):
    folder = float8.save_quantised(tmp_path / "fp8", source := checkpoint(head=False))
    stored, on_load = (sidebranch.load(each, label=0, dtype="float8", device="cpu") for each in (folder, source))
    assert stored.score(*JOB) == pytest.approx(on_load.score(*JOB), abs=1e-4)


def test_each_row_has_its_own_adapter(checkpoint, tmp_path, structural):
    base = checkpoint(tie_word_embeddings=True, **tiny.STOPS)
    generator = checkpoint(head=False, tie_word_embeddings=True)
    adapter = tiny.save_adapter(tmp_path / "adapter", generator)
    branch = {"a": {"instruction": "yes", "adapter": adapter}, "b": {"instruction": "no"}}
    reward = load_with_only_fp8_rounding(structural(branch, model=base, generator=generator, max_new_tokens=3))
    written = run(reward, [Generation(ids, adapter=index % 2) for index, ids in enumerate(SEQUENCES)])
    models = [float8.with_rounding(reference.language_model(generator, each)) for each in (None, adapter)]
    expected = [[reference.greedy(model, ids.tolist(), max_new_tokens=1) for ids in SEQUENCES] for model in models]
    assert sum(plain != adapted for plain, adapted in zip(*expected, strict=True)) > 8
    assert sum(each.tokens[:7].tolist() == expected[i % 2][i] for i, each in enumerate(written)) >= 15


@pytest.mark.parametrize("is_stored_in_fp8", [False, True], ids=["16-bit base", "FP8 base"])
@pytest.mark.parametrize("scale", [0, 1, 30], ids=["untrained", "ordinary", "larger than the weights"])
def test_a_lora_model_errs_no_more_than_peft_with_fp8_matmuls(scale, is_stored_in_fp8, checkpoint, tmp_path):
    base = checkpoint(head=False)
    adapter = tiny.save_adapter(tmp_path / "adapter", base, scale=scale, target_modules=["v_proj", "down_proj"])
    model = reference.language_model(base, adapter)
    exact = log_probs(model)
    allowed = 1.5 * np.abs(log_probs(float8.with_rounding(model.merge_and_unload())) - exact).mean()
    if is_stored_in_fp8:
        config = adapter / "adapter_config.json"
        config.write_text(config.read_text().replace(str(base), str(float8.save_quantised(tmp_path / "fp8", base))))
    assert np.abs(our_log_probs(adapter) - exact).mean() < allowed
    if scale:
        assert np.abs(log_probs(reference.language_model(base)) - exact).mean() > 2 * allowed


@pytest.mark.slow
def test_a_lora_far_smaller_than_an_fp8_step_keeps_its_gain(tmp_path):
    """FP8's rounding moves one model's gain by about a third, so the gains of many models are added."""
    folders = [tmp_path / str(seed) for seed in range(16)]
    expected = sum(train_lightly(tiny.make_model(head=False, seed=seed), each) for seed, each in enumerate(folders))
    assert sum(gain(each, dtype="float8", device="cpu") for each in folders) == pytest.approx(expected, rel=0.25)


def test_nan_fails_only_its_own_response(tmp_path):
    model = tiny.make_model()
    [token] = tiny.make_tokenizer().encode("?", add_special_tokens=False)
    model.model.embed_tokens.weight.data[token, 3] = torch.nan
    reward = sidebranch.load(tiny.save(tmp_path, model), dtype="float8", device="cpu")
    with pytest.raises(ModelError, match="not finite"):
        reward.score("a", ["yes", "?"])
    assert np.isfinite(reward.score("a", ["yes"])).all()


def test_the_fingerprint_tells_float8_from_bfloat16(checkpoint):
    rewards = [sidebranch.load(checkpoint(), dtype=dtype, device="cpu") for dtype in ("bfloat16", "float8", "float8")]
    in_bfloat16, in_float8, again = (reward.describe().fingerprint for reward in rewards)
    assert in_bfloat16 != in_float8 == again


def test_the_encoder_in_a_sum_runs_in_bfloat16(checkpoint, tmp_path):
    encoder = tiny.save(tmp_path, tiny.make_encoder(head=True), tiny.make_pair_tokenizer())
    recipe = {
        "kind": "sum",
        "part": {"decoder": {"kind": "scalar", "model": checkpoint()}, "encoder": {"kind": "scalar", "model": encoder}},
    }
    with pytest.warns(UserWarning, match="runs in bfloat16, since float8 is only for decoders"):
        scores = sidebranch.load(recipe, dtype="float8", device="cpu").score(*JOB)
    parts = [
        sidebranch.load(*each[:1], dtype=each[1], device="cpu")
        for each in ((checkpoint(), "float8"), (encoder, "bfloat16"))
    ]
    assert scores == pytest.approx(sum(part.score(*JOB) for part in parts), abs=1e-5)


def test_what_cannot_run_in_fp8_is_refused(checkpoint):
    policy = checkpoint(head=False)
    for folder, options, cause in [
        (checkpoint(hidden_act="relu"), {}, "float8 needs a native decoder.*hidden_act 'relu'"),
        (checkpoint(), {"backend": "transformers"}, "float8 needs a native decoder.*backend is transformers"),
        (checkpoint(intermediate_size=72), {}, "multiples of 16.*down_proj has 72 inputs and 48 outputs"),
        (policy, {"reference": checkpoint(head=False, seed=1)}, "too coarse for a DPO reward"),
    ]:
        with pytest.raises(ModelError, match=cause):
            sidebranch.load(folder, dtype="float8", device="cpu", **options)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"weights": {"strategy": "block"}}, "a scale for each block"),
        ({"weights": {"type": "int", "num_bits": 4}}, "quantised to int4"),
        ({"weights": {"symmetric": False}}, "zero points"),
        ({"quant_method": "fp8"}, "the method 'fp8'"),
        ({"format": "dense"}, "the format 'dense'"),
        ({"transform_config": {"config_groups": {}}}, "transform_config"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse format"),
        ({"config_groups": {"FP8": ["Linear"]}}, "cannot read the quantization_config"),
    ],
)
def test_other_schemes_are_refused(config, cause, checkpoint, tmp_path):
    with pytest.raises(ModelError, match=cause):
        sidebranch.load(float8.save_quantised(tmp_path / "fp8", checkpoint(), **config), dtype="float8", device="cpu")


UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"{UP}_scale": None}, "must not be quantised"),
        ({f"{UP}_scale": torch.ones(80, 2)}, r"has shape \(80, 2\); it must be \(80, 1\)"),
        ({UP: torch.ones(80, 48)}, "has a scale, so it must be float8"),
        ({f"{UP}_zero_point": torch.ones(80, 1)}, "does not know.*zero_point"),
        (
            {"score.weight": torch.ones(1, 48).to(float8.FLOAT8), "score.weight_scale": torch.ones(1, 1)},
            "score.weight is",
        ),
    ],
    ids=["no scale", "group scales", "scale on a wide weight", "zero point", "quantised head"],
)
def test_tensors_that_would_give_wrong_scores_are_refused(changes, cause, checkpoint, tmp_path):
    file = float8.save_quantised(tmp_path / "fp8", checkpoint()) / "model.safetensors"
    save_file({name: each.clone() for name, each in (load_file(file) | changes).items() if each is not None}, file)
    with pytest.raises(ModelError, match=cause):
        sidebranch.load(file.parent, dtype="float8", device="cpu")


@pytest.mark.parametrize(
    ("capability", "version", "cause"),
    [
        ((8, 0), "2.13.0", "compute capability 8.9 or above.*has 8.0"),
        ((8, 9), "2.11.0+cu128", "torch 2.12 or later"),
        ((8, 9), "2.12.0+cu130", None),
        ((9, 0), "2.11.0", None),
    ],
)
def test_a_gpu_without_a_sound_fp8_matmul_is_refused(capability, version, cause, monkeypatch):
    monkeypatch.setattr(placement, "_choose_device", torch.device)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch, "__version__", version)
    if cause:
        with pytest.raises(InputError, match=cause):
            placement.choose_placement("cuda:0", "float8", "torch")
    else:
        assert placement.choose_placement("cuda:0", "float8", "torch").dtype_name == "float8"

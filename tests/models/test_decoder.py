"""The decoder's forward pass against transformers, on each sequence alone."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import sidebranch
from sidebranch.planning.request import next_token_request
from sidebranch.runtime.job import Job
from testing import reference, tiny

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_BASE = "HuggingFaceTB/SmolLM2-135M"
OPTIONS = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "no GQA": ("llama", {"num_key_value_heads": 6}),
    "one layer": ("llama", {"num_hidden_layers": 1}),
    "linear RoPE": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    "dynamic RoPE": ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}),
    "YaRN": (
        "qwen2",
        {
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e4,
                "factor": 4.0,
                "original_max_position_embeddings": 256,
            }
        },
    ),
    "Mistral with no window": ("mistral", {"sliding_window": None, "head_dim": 16}),
    "Qwen3 with biases": ("qwen3", {"attention_bias": True}),
}


def assert_log_probs_match(folder, sequences, **options):
    reward = sidebranch.load(folder, reference="none", dtype="float32", **options)
    requests = [next_token_request(np.array(ids, np.int32), 1) for ids in sequences]
    [values] = Job(reward.engine).run([requests])
    for actual, expected in zip(values, reference.log_probs(folder, sequences), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)


def assert_head_matches(folder, prompts, responses, **options):
    expected = reference.scalar_scores(folder, prompts, responses)
    assert expected.std() > 0.01
    scores = sidebranch.load(folder, dtype="float32", **options).score(prompts, responses)
    np.testing.assert_allclose(scores, expected, atol=1e-4, rtol=0)


def token_ids(folder, prompts, responses):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return [reference.chat_ids(tokenizer, *pair) for pair in zip(prompts, responses, strict=True)]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_head_matches_transformers(family, checkpoint):
    assert_head_matches(checkpoint(family), *tiny.candidates(prompt_words=150))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_token_log_prob_matches_transformers(family, checkpoint):
    folder = checkpoint(family, head=False)
    assert_log_probs_match(folder, token_ids(folder, *tiny.candidates()))


@pytest.mark.parametrize(("family", "options"), OPTIONS.values(), ids=OPTIONS)
def test_config_options_are_honoured(family, options, checkpoint):
    assert_head_matches(checkpoint(family, **options), *tiny.candidates())


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_triton_kernels_match_transformers_end_to_end(family, checkpoint, triton_device):
    job = tiny.candidates(prompts=1, responses=2, prompt_words=14, response_words=4)
    assert_head_matches(checkpoint(family, num_hidden_layers=2), *job, backend="triton", device=triton_device)
    folder = checkpoint(family, head=False, num_hidden_layers=2)
    assert_log_probs_match(folder, token_ids(folder, *job), backend="triton", device=triton_device)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_errs_at_most_twice_as_much_as_transformers(dtype, checkpoint):
    folder, job = checkpoint("qwen3"), tiny.candidates(prompts=6)
    exact = reference.scalar_scores(folder, *job)
    theirs = reference.scalar_scores(folder, *job, dtype=getattr(torch, dtype))
    ours = sidebranch.load(folder, dtype=dtype).score(*job)
    assert 0 < np.linalg.norm(ours - exact) <= 2 * np.linalg.norm(theirs - exact)


@pytest.fixture
def real_job():
    prompt = "Explain in two sentences why the sky is blue, for a child of seven."
    responses = [
        "Sunlight has every colour. Air scatters blue the most.",
        "Sunlight has no colour.",
        "\n\nDunno 🙂",
        "",
    ]
    return [prompt] * 4 + ["Hi"], [*responses, "Hello! How can I help?"]


@pytest.mark.hub
def test_real_weights_with_a_head_match_transformers(real_job, tmp_path):
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(SMOL, num_labels=1)
    assert_head_matches(tiny.save(tmp_path, model, AutoTokenizer.from_pretrained(SMOL)), *real_job)


@pytest.mark.hub
@pytest.mark.parametrize("model", [SMOL, SMOL_BASE])
def test_real_log_probs_match_transformers(model, real_job):
    assert_log_probs_match(model, token_ids(SMOL, *real_job))


def test_check_passes_on_a_soft_capped_gemma(checkpoint):
    """Some versions of transformers drop the cap in their fused attention, which must not be the reference."""
    from sidebranch.benchmark.check import check_model

    assert next(check_model({"model": checkpoint("gemma2", num_hidden_layers=1), "max_length": 100})).holds

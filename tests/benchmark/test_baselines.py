"""Every strategy that a speed is quoted against must give the right scores too."""

import json
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from sidebranch.benchmark.baselines.generating import generate
from sidebranch.benchmark.baselines.scoring import BaselineTokenizer, TransformersScorer, load_model
from sidebranch.checkpoints.checkpoint import Checkpoint
from testing import reference, tiny
from testing.baselines import Float32Compute, generate_reusing_kv, score_reusing_kv

PROMPTS, RESPONSES = zip(*sorted(zip(*tiny.candidates(), strict=True)), strict=True)
SEQUENCES = BaselineTokenizer(tiny.make_tokenizer()).encode(PROMPTS, RESPONSES, find_start=True)


def load(folders, implicit):
    return TransformersScorer.load(list(map(Checkpoint, folders)), implicit=implicit)


@pytest.mark.parametrize("pad_id", [0, 3, None])
def test_batched_heads_equal_single_ones(pad_id, checkpoint):
    folder = checkpoint(pad_token_id=pad_id)
    for score in load([folder], implicit=False).strategies(lambda: SEQUENCES).values():
        np.testing.assert_allclose(score(), reference.scalar_scores(folder, PROMPTS, RESPONSES), atol=1e-4)


def test_batched_log_probs_equal_single_ones(checkpoint):
    folder = checkpoint(head=False)
    expected = [span.mean() for span in reference.response_log_probs(folder, tiny.make_tokenizer(), PROMPTS, RESPONSES)]
    for score in load([folder], implicit=True).strategies(lambda: SEQUENCES).values():
        np.testing.assert_allclose(score(), expected, atol=1e-4)


@pytest.mark.parametrize("batched", [True, False])
def test_reusing_the_prompts_kv_changes_no_score(batched, checkpoint):
    scores = score_reusing_kv(load([checkpoint()], implicit=False).models[0], PROMPTS, SEQUENCES, batched)
    np.testing.assert_allclose(scores, reference.scalar_scores(checkpoint(), PROMPTS, RESPONSES), atol=1e-4)


def test_reusing_the_kv_changes_no_generated_token(checkpoint):
    model = load_model(AutoModelForCausalLM, Checkpoint(checkpoint(head=False)))
    rows = [[5, 6, 7, response, 20, *branch] for response in (8, 9) for branch in ([30], [31, 32])]
    options = {"do_sample": False, "min_new_tokens": 4, "max_new_tokens": 4}
    expected = [reference.greedy(model, row, min_new_tokens=4, max_new_tokens=4)[-4:] for row in rows]
    assert generate(model, rows, **options) == generate_reusing_kv(model, rows, 2, **options)[0] == expected


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_16_bit_model_can_compute_what_its_float32_copy_does(family, checkpoint):
    scorer = TransformersScorer.load([Checkpoint(checkpoint(family))], dtype=torch.bfloat16)
    with Float32Compute():
        widened = scorer.score(SEQUENCES[:4])
    assert np.abs(widened - scorer.score(SEQUENCES[:4])).max() > 1e-3
    np.testing.assert_allclose(widened, TransformersScorer([scorer.models[0].float()]).score(SEQUENCES[:4]), atol=1e-6)


def test_a_config_cannot_choose_the_baselines_attention_code(checkpoint, tmp_path):
    config = shutil.copytree(checkpoint(), tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attn_implementation": "chosen_by_the_config"}))
    assert load([config.parent], implicit=False).models[0].config._attn_implementation == "sdpa"

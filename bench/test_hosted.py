"""SmolLM2-135M on transformers' layers beside our own, and a small model with experts beside transformers."""

from functools import partial

import pytest

import sidebranch
from bench.models import MODEL, save_with_random_head
from sidebranch.benchmark.baselines.scoring import BaselineTokenizer, TransformersScorer
from sidebranch.benchmark.timing import score_cold
from sidebranch.benchmark.tolerances import within
from sidebranch.benchmark.workloads import PATTERNS, Workload
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.models.families import DECODERS
from testing import tiny


@pytest.mark.parametrize("pattern", ["no-sharing", "best-of-n"])
def test_hosted_beside_native(pattern, race, report, tmp_path, monkeypatch):
    folder, job = save_with_random_head(tmp_path, MODEL), PATTERNS[pattern].make(8 if pattern == "no-sharing" else 1)
    native = sidebranch.load(folder, device="cpu")
    monkeypatch.delitem(DECODERS, "llama")
    hosted = sidebranch.load(folder, device="cpu")
    assert hosted.paths[0].startswith("hosted")
    within(score_cold(hosted, job), score_cold(native, job)).require()
    comparison = race(hosted, job, {"native": partial(score_cold, native, job)})
    report.add_speed_ups("hosted", pattern, comparison, speed=(["native"], 0.8))


# Each is the nearest native family, with the sizes of a hosted family's smallest widely used model.
STAND_INS = {
    "Gemma-3-1B": ("gemma2", 1152, 6912, 4, 1, 256),
    "OLMo-2-1B": ("qwen3", 2048, 8192, 16, 16, 128),
    "Phi-3-mini": ("llama", 3072, 8192, 32, 32, 96),
}
SIZE_NAMES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")


@pytest.mark.parametrize("name", STAND_INS)
def test_what_a_family_file_would_gain(name, race, report, tmp_path, monkeypatch):
    """A native family is worth writing if it gains over 15%. DPO reads every row, so both sides run every layer."""
    (family, *sizes), job = (
        STAND_INS[name],
        Workload(name, *tiny.candidates(prompts=1, prompt_words=2, response_words=200)),
    )
    options = {"num_hidden_layers": 2, "sliding_window": 512, **dict(zip(SIZE_NAMES, sizes, strict=True))}
    folder = tiny.save(tmp_path, tiny.make_model(family, head=False, **options))
    native = sidebranch.load(folder, reference="none", device="cpu")
    monkeypatch.delitem(DECODERS, family)
    hosted = sidebranch.load(folder, reference="none", device="cpu")
    assert hosted.paths[0].startswith("hosted")
    within(score_cold(hosted, job), score_cold(native, job)).require()
    comparison = race(hosted, job, {"native": partial(score_cold, native, job)})
    report.add_speed_ups("hosted", name, comparison, speed=(["native"], 1 / 1.15))


def test_experts(race, report, tmp_path):
    tokenizer, job = Checkpoint(MODEL).tokenizer, PATTERNS["best-of-n"].make(1)
    sizes = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "head_dim": 64}
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    model = tiny.make_model("qwen3_moe", **sizes, **experts, vocab_size=len(tokenizer), max_position_embeddings=2048)
    reward = sidebranch.load(tiny.save(tmp_path, model, tokenizer), device="cpu")
    assert reward.paths[0].startswith("hosted")
    encode = partial(BaselineTokenizer(tokenizer).encode, job.prompts, job.responses)
    baselines = TransformersScorer.load([Checkpoint(tmp_path)]).strategies(encode)
    within(score_cold(reward, job), baselines["one at a time"]()).require()
    comparison = race(reward, job, baselines)
    report.add_speed_ups("hosted", "experts", comparison, speed=(baselines, 4.5))

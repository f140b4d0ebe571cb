"""A model that is split over real processes gives the scores and the tokens of one process."""

import json
import pickle
from dataclasses import replace
from functools import partial
from operator import attrgetter

import numpy as np
import pytest
import torch
import transformers
from typer.testing import CliRunner

from sidebranch.benchmark import check
from sidebranch.cli.app import app
from sidebranch.planning.request import next_token_request
from sidebranch.runtime.job import Job
from testing import reference, tiny
from testing.process_models import save_process_model
from tests.models.test_light_adapters import NOISE, SEQUENCES, train_lightly
from tests.parallel import on_ranks
from tests.parallel.conftest import SIZES

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(the judge|save_embedding_layers)")]

FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen3": {},
    "gemma2": {},
    "qwen3_moe": {"head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}
JOB = tiny.candidates(prompts=2, responses=2)
_ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


@pytest.fixture
def recipe_of(checkpoint, tmp_path):
    """Returns a recipe of one kind, for tiny models of one family."""

    def get(kind, name):
        options = SIZES | FAMILIES[name] | tiny.STOPS | {"num_hidden_layers": 2}
        scorer = checkpoint(name, tie_word_embeddings=True, **options)
        writer = checkpoint(name, head=False, **options)
        if kind == "structural":
            targets = _ATTENTION if name == "qwen3_moe" else "all-linear"
            folders = [tiny.save_adapter(tmp_path / str(n), writer, n, 3, target_modules=targets) for n in (1, 2)]
            branches = {f"b{n}": {"instruction": "a", "adapter": str(folder)} for n, folder in enumerate(folders)}
            branches["plain"] = {"instruction": "a"}
            keys = {"generator": writer, "trained": True, "branches": list(branches), "branch": branches}
            return {"kind": kind, "model": scorer, "max_new_tokens": 6, **keys}
        return {"kind": kind} | {
            "scalar": {"model": scorer},
            "implicit": {"model": writer, "reference": checkpoint(name, head=False, seed=1, **options)},
            "judge": {"model": writer, "min_mass": 0, "max_new_tokens": 4},
            "compare": {"model": writer, "min_mass": 0},
            "critique": {"model": scorer, "max_new_tokens": 8},
        }[kind]

    return get


def assert_same(load, recipe, ranks=2, job=JOB, columns=None, **options):
    """Compares a split reward with the same reward in one process, and returns the split one."""
    split = load(recipe, tensor_parallel=ranks, **options)
    found = split.explain(*job, columns=columns)
    expected = load(recipe, **options).explain(*job, columns=columns)
    assert any(path.endswith(f"split over {ranks} ranks") for path in split.paths)
    assert [each.token_ids for each in found] == [each.token_ids for each in expected]
    assert [each.parts for each in found] == [pytest.approx(each.parts, abs=1e-4) for each in expected]
    difference = max(abs(ours.score - theirs.score) for ours, theirs in zip(found, expected, strict=True))
    largest = max(abs(each.score) for each in expected)
    print(f"{difference:.1e} from one process, whose largest score is {largest:.1e}")
    assert difference < 1e-4 * min(largest, 1)  # A tiny judge's scores are themselves near 0.
    return split


@pytest.mark.parametrize("kind", ["scalar", "implicit", "judge", "critique", "structural"])
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("ranks", [2, 4])
def test_each_family_and_kind(ranks, name, kind, load, recipe_of):
    split = assert_same(load, recipe := recipe_of(kind, name), ranks)
    assert (split.stats.generated_tokens > 0) == (kind in ("judge", "critique", "structural"))
    if kind == "scalar":
        assert split.score(*JOB) == pytest.approx(reference.scalar_scores(recipe["model"], *JOB), abs=1e-4)


@pytest.mark.parametrize("name", ["gemma2", "qwen3_moe"])
def test_log_probs_and_their_top_k(name, load, recipe_of):
    recipe = recipe_of("implicit", name)
    prompt = list(range(5, 45))
    responses = [[7, 9, 11], [7, 8], [300]]
    results = load(recipe, tensor_parallel=2).log_probs(prompt, responses, top_k=32, temperature=0.8)
    for found, response in zip(results, responses, strict=True):
        reference.assert_log_probs(found, reference.language_model(recipe["model"]), prompt, response, 32, 0.8)


def test_a_comparison_a_process_reward_and_a_decoder_embedder(load, recipe_of, tmp_path):
    assert_same(load, recipe_of("compare", "llama"))
    process = {"kind": "process", "model": save_process_model(tmp_path / "steps", "trl"), "layout": "trl"}
    assert_same(load, process, job=("the river ?", ["seven\nblue\nstone", "seven\nno"]))
    embedder = tiny.save_embedder(tmp_path / "embedder", "qwen3", {"pooling_mode": "lasttoken"})
    columns = {"explanation": ["stone"] * len(JOB[1])}
    assert_same(load, {"kind": "semantic", "model": embedder}, columns=columns)


def test_a_sum_splits_its_decoders_and_keeps_its_encoder_whole(load, recipe_of, embedder):
    parts = {kind: recipe_of(kind, "qwen3") for kind in ("scalar", "critique")}
    parts["meaning"] = {"kind": "semantic", "model": embedder}
    parts["small"] = recipe_of("scalar", "llama") | {"tensor_parallel": 1}
    recipe = {"kind": "sum", "part": parts}
    columns = {"explanation": ["stone"] * len(JOB[1])}
    split = load(recipe | {"tensor_parallel": 2})
    whole = load(recipe)
    assert [runner.ranks for runner in split.engine.runners] == [2, 2, 1, 1]
    assert split.score(*JOB, columns=columns) == pytest.approx(whole.score(*JOB, columns=columns), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "head"),
    [
        *((name, False) for name in ("gpt_oss", "deepseek_v3", "qwen2_moe", "qwen3_5_text", "olmo2")),
        ("gemma3", "multimodal"),
    ],
)
def test_other_hosted_families(name, head, load, family):
    """These have sinks and biased experts, latent attention, shared experts, recurrent layers, and whole attention."""
    assert_same(load, family(name, head), reference="none")


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_an_adapter_as_the_model(name, load, family, tmp_path):
    adapter = tiny.save_adapter(tmp_path, family(name), scale=3, modules_to_save=["input_layernorm"])
    assert_same(load, adapter, reference=family(name))


@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_a_lora_too_small_to_merge_keeps_its_gain(name, load, family, tmp_path):
    expected = train_lightly(transformers.AutoModelForCausalLM.from_pretrained(family(name)), tmp_path)
    totals = []
    for folder in ("adapter", "base"):
        reward = load(tmp_path / folder, reference="none", dtype="bfloat16", tensor_parallel=2)
        with Job(reward.engine) as job:
            totals.append(np.sum(job.run([[next_token_request(ids, 1) for ids in SEQUENCES]]), dtype=np.float64))
    assert totals[0] - totals[1] == pytest.approx(expected, rel=NOISE)


def test_sampling_gives_the_tokens_of_one_process_and_follows_rank_0(load, recipe_of, groups):
    recipe = recipe_of("critique", "llama") | {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.2, "seed": 1}
    split = assert_same(load, recipe)
    before = split.explain(*JOB)
    groups(2).ranks.run(on_ranks.spoil_logits)
    split.clear_cache()
    assert [each.token_ids for each in split.explain(*JOB)] == [each.token_ids for each in before]


def test_the_budget_fits_the_smallest_rank_grows_and_is_released(load, checkpoint, groups):
    folder = checkpoint(max_position_embeddings=8192, **SIZES)
    split, whole = load(folder, tensor_parallel=2), load(folder)
    [runner] = split.engine.runners
    look = partial(groups(2).ranks.run, on_ranks.budget_and_pool_bytes)
    groups(2).ranks.run(partial(on_ranks.limit_free_memory, [10**9, 10**6]))
    assert split.score(*JOB) == pytest.approx(whole.score(*JOB), abs=1e-4)
    assert runner.budget == runner.choose_budget(runner._longest, 10**6) != runner.choose_budget(8, 10**9)
    assert [(budget, size > 0) for budget, size in look()] == [(runner.budget, True)] * 2

    groups(2).ranks.run(partial(on_ranks.limit_free_memory, [10**9, 10**9]))
    long = "a", ["stone " * (runner.budget.cache_tokens + 10)]
    assert split.score(*long) == pytest.approx(whole.score(*long), abs=1e-4)
    split.release(weights=True)
    assert look() == [(None, 0)] * 2
    assert split.score(*JOB) == pytest.approx(whole.score(*JOB), abs=1e-4)


def test_a_pickle_is_split_too_and_the_fingerprint_is_that_of_one_process(load, checkpoint):
    split = load(checkpoint(), tensor_parallel=2)
    copy = pickle.loads(pickle.dumps(split))
    assert copy.paths == split.paths
    assert copy.score(*JOB) == pytest.approx(split.score(*JOB), abs=1e-6)
    assert split.describe().fingerprint == load(checkpoint()).describe().fingerprint


@pytest.mark.usefixtures("load")
def test_check_compares_a_split_model_with_transformers_in_one_process(recipe_of, monkeypatch):
    monkeypatch.setattr(check, "BEST_OF_N", replace(check.BEST_OF_N, prompt_tokens=(9, 9), response_tokens=(3, 9)))
    [result] = check.check_model({"model": recipe_of("critique", "llama") | {"tensor_parallel": 2}, "device": "cpu"})
    assert result.holds
    assert result.paths[0].endswith("split over 2 ranks")


@pytest.mark.usefixtures("load")
def test_the_score_command(checkpoint, groups, tmp_path):
    folder = checkpoint(seed=2)
    (file := tmp_path / "in.jsonl").write_text(json.dumps({"prompt": "river?", "response": "yes"}))
    words = ["score", str(file), "--model", str(folder), "--device", "cpu", "--tensor-parallel", "2"]
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    expected = reference.scalar_scores(folder, ["river?"], ["yes"])
    assert [json.loads(result.stdout)["score"]] == pytest.approx(expected, abs=1e-4)
    assert groups(2).ranks.run(on_ranks.last_model_name) == [str(folder)] * 2


def test_each_turn_of_a_rollout(load, checkpoint):
    turns = zip(["assistant", "user", "assistant"], ["seven", "why", "blue stone"], strict=True)
    rollout = [{"role": role, "content": text} for role, text in turns]
    [found] = load(checkpoint(), tensor_parallel=2).score_turns("river?", [rollout])
    assert found == pytest.approx(load(checkpoint()).score("river?", [rollout[:1], rollout]), abs=1e-4)


def test_bfloat16_is_as_near_to_float32_as_in_one_process(load, checkpoint):
    job = tiny.candidates(prompts=8)
    exact = load(checkpoint()).score(*job)
    whole, split = (load(checkpoint(), dtype=torch.bfloat16, tensor_parallel=ranks).score(*job) for ranks in (1, 2))
    assert np.abs(split - exact).mean() < 1.5 * np.abs(whole - exact).mean()


@pytest.mark.parametrize(
    ("name", "experts", "residual"),
    [("qwen3_moe", 1, torch.float32), ("gemma3_text", 0, torch.float32), ("olmo2", 0, torch.bfloat16)],
)
def test_a_hosted_shard_in_bfloat16_keeps_the_fused_experts_and_the_residual(
    name, experts, residual, load, family, groups
):
    """OLMo-2's matmuls read its residual, so every rank must give up widening it, at the same point of a pass."""
    folder, job = family(name, True), tiny.candidates(prompts=8)
    whole, split = (load(folder, dtype="bfloat16", tensor_parallel=ranks) for ranks in (1, 2))
    assert [len(found) for found in groups(2).ranks.run(on_ranks.watch_last_layer)] == [experts] * 2
    exact = reference.scalar_scores(folder, *job)
    assert np.median(np.abs(split.score(*job) - exact)) < 2 * np.median(np.abs(whole.score(*job) - exact))
    assert groups(2).ranks.run(attrgetter("residual_dtype")) == [residual] * 2

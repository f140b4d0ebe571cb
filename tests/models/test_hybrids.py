"""Models with recurrent layers, on the tree. The reference is transformers on each sequence alone."""

import numpy as np
import pytest
import torch
import transformers

import sidebranch
from sidebranch.planning.budget import Budget
from sidebranch.planning.request import Generation, next_token_request
from sidebranch.runtime.job import Job
from testing import reference, sweep, tiny
from testing.workloads import forking

FAMILIES = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "lfm2"]
TRUNK = np.random.default_rng(0).integers(4, 300, 40, np.int32)
# They fork at every token of a stretch, in branches of one token and of several, and one is a prefix of the others.
SEQUENCES = [TRUNK, TRUNK[:9], *(np.append(TRUNK[:fork], TRUNK[: 1 + fork % 2 * 6] + 1) for fork in range(1, 8))]
SEQUENCES += [np.append(TRUNK[:fork], np.int32(301)) for fork in (31, 32, 33)]
pytestmark = pytest.mark.filterwarnings("error:.*runs on transformers itself", "ignore:.*the judge")


def as_policy(folder, **options):
    return sidebranch.load(folder, **{"reference": "none", "dtype": "float32"} | options)


def use_budget(reward, budget):
    reward.release()
    reward.engine.runners[0].choose_budget = lambda *_, **__: budget


def assert_log_probs(reward, expected, starts, sequences=SEQUENCES):
    """Makes one call for each of `starts`, from which on it reads. Returns the tokens that the first computed."""
    counts = []
    for start in starts:
        with Job(reward.engine) as job:
            [found] = job.run([[next_token_request(ids, min(start, len(ids) - 1), start) for ids in sequences]])
        for values, wanted in zip(found, expected, strict=True):
            assert values == pytest.approx(wanted[-len(values) :], abs=1e-4)
        counts.append(job.stats.computed_tokens)
    return counts[0]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_forked_tree_is_right_cold_warm_split_and_evicted(name, family):
    reward, expected = as_policy(family(name)), reference.log_probs(family(name), [ids.tolist() for ids in SEQUENCES])
    distinct = reference.distinct_tokens(ids.tolist() for ids in SEQUENCES)
    assert assert_log_probs(reward, expected, [1, 6, 6, 33, 30]) == distinct
    use_budget(reward, Budget(7, 45, states=5))
    assert assert_log_probs(reward, expected, [1, 6, 33]) == distinct
    use_budget(reward, Budget(16, 40, states=2))
    assert_log_probs(reward, expected, [33, 5])


@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2"])
def test_the_triton_kernels_score_and_generate(name, family, triton_device):
    kinds = ["conv" if name == "lfm2" else "linear_attention", "full_attention"]
    sizes = {"conv_bias": True} if name == "lfm2" else {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    folder, sequences = family(name, num_hidden_layers=2, layer_types=kinds, **sizes), SEQUENCES[::4]
    reward = as_policy(folder, backend="triton", device=triton_device)
    assert_log_probs(reward, reference.log_probs(folder, [ids.tolist() for ids in sequences]), [5, 5], sequences)
    judge = {"kind": "judge", "min_mass": 0, "model": folder, "max_new_tokens": 3, "dtype": "float32"}
    assert_greedy(sidebranch.load(judge, backend="triton", device=triton_device), folder, [TRUNK[:3], TRUNK[:4]], 3)


def assert_greedy(reward, folder, prompts, count):
    with Job(reward.engine) as job:
        [written] = job.run([[Generation(ids) for ids in prompts]])
    model, stops = reference.language_model(folder), sorted(reward.engine.runners[0].stopping.stop_tokens)
    for ids, result in zip(prompts, written, strict=True):
        assert result.tokens.tolist() == reference.greedy(model, ids.tolist(), max_new_tokens=count, eos_token_id=stops)


@pytest.mark.parametrize("name", FAMILIES)
def test_greedy_tokens_equal_those_of_generate(name, family):
    reward = sidebranch.load(
        {"kind": "judge", "min_mass": 0, "model": family(name), "max_new_tokens": 6}, dtype="float32"
    )
    prompts = [TRUNK[:1], *SEQUENCES[:4], SEQUENCES[-1]]
    assert_greedy(reward, family(name), prompts, 6)
    use_budget(reward, Budget(9, 60, 2, states=4))
    assert_greedy(reward, family(name), prompts, 6)


@pytest.mark.parametrize("kind", ["scalar", "implicit", "judge", "judge that reasons", "critique", "structural"])
def test_candidates_that_come_one_call_at_a_time_compute_their_prompt_once(kind, family):
    has_head, writes = kind in ("scalar", "critique", "structural"), {"max_new_tokens": 2}
    folder = family("qwen3_5_text", head=has_head, tie_word_embeddings=True, max_position_embeddings=2048)
    branch = {"branches": ["blue"], "branch": {"blue": {"instruction": "blue ?"}}, "generator": folder, "trained": True}
    keys = {
        "implicit": {"reference": "none"},
        "judge that reasons": writes | {"kind": "judge", "min_mass": 0},
        "judge": {"min_mass": 0},
        "critique": writes,
        "structural": writes | branch,
    }.get(kind, {})
    reward = sidebranch.load({"kind": kind, "model": folder, "dtype": "float32", **keys})
    prompt, counts = "river stone " * 40, []
    for response in ("yes", "no maybe", "blue"):
        reward.score(prompt, [response])
        counts.append(reward.stats.computed_tokens - sum(counts))
    assert max(counts[1:]) < counts[0] - 80
    assert counts[0] <= 1.05 * reference.distinct_tokens(reward.explain(prompt, ["yes"])[0].token_ids.values())


def test_the_state_at_a_prompts_end_comes_before_any_reasoning(family):
    from trl.chat_template_utils import qwen3_5_think_chat_template as template

    reward = sidebranch.load(family("qwen3_5_text", head=True), dtype="float32", chat_template=template)
    prompt = "river stone " * 40
    reward.score(prompt, ["<think>\nblue and seven and no\n</think>\n\nyes"])
    first = reward.stats.computed_tokens
    reward.score(prompt, ["<think>\nmaybe\n</think>\n\nno"])
    assert reward.stats.computed_tokens - first < first - 80


def test_state_memory_does_not_grow_with_the_candidates(family):
    reward, job = sidebranch.load(family("qwen3_5_text", head=True)), forking(40, 256, 8, within=8)
    reward.score(job.prompts, job.responses)
    assert reward.engine.schedulers[0].cache.states.most_used <= 12


def test_small_states_are_kept_for_hundreds_of_prompts(family):
    reward, prompts = (
        sidebranch.load(family("qwen3_5_text", head=True)),
        [f"{number}{' a' * 40}" for number in range(200)],
    )
    reward.score(prompts, ["yes"] * 200)
    first = reward.stats.computed_tokens
    reward.score(prompts, ["no"] * 200)
    assert reward.stats.computed_tokens - first < first / 5


def test_memory_limit_counts_the_states(family):
    folder, job = (
        family("qwen3_5_text", head=True, linear_key_head_dim=128, linear_value_head_dim=128),
        tiny.candidates(),
    )
    reward = sidebranch.load(folder, dtype="float32", memory_limit=(limit := 4 << 20))
    assert reward.score(*job) == pytest.approx(reference.scalar_scores(folder, *job), abs=1e-4)
    [runner] = reward.engine.runners
    runner.pools.grow(runner.budget, runner.budget.cache_tokens, runner.budget.states)
    assert limit / 2 < runner.pools.nbytes < limit
    with pytest.raises(sidebranch.InputError, match="memory_limit is"):
        sidebranch.load(folder, dtype="float32", memory_limit=2 << 20).score(*job)


@pytest.mark.parametrize("kind", ["critique", "structural", "judge"])
def test_a_reward_that_generates_gives_what_the_unshared_path_does_and_recomputes_little(kind, family, recipe):
    folder = family("qwen3_5_text", head=kind != "judge", tie_word_embeddings=True, max_position_embeddings=2048)
    keys = {"critique": {"samples": 2}, "structural": {"generator": folder, "trained": True}, "judge": {"min_mass": 0}}[
        kind
    ]
    path, job = recipe(kind=kind, model=folder, max_new_tokens=4, **keys), (["the river"] * 2, ["yes", "no stone"])
    (reward := sidebranch.load(path)).score(*job)
    computed, explained = reward.stats.computed_tokens, reward.explain(*job)
    with pytest.warns(UserWarning, match="runs on transformers itself"):
        unshared = sidebranch.load(path, backend="transformers")
    for found, expected in zip(explained, unshared.explain(*job), strict=True):
        assert (found.token_ids, found.score) == (expected.token_ids, pytest.approx(expected.score, abs=1e-4))
    sequences = [ids for each in explained for ids in each.token_ids.values()]
    assert computed <= 1.05 * reference.distinct_tokens(sequences)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_the_text_part_of_a_multimodal_checkpoint_shares_its_tokens(name, family):
    folder = family(name, "multimodal")
    assert sweep.log_prob_error(as_policy(folder), sweep.exact_log_probs(folder)) < 1e-4


@pytest.mark.skipif(transformers.__version__.startswith("5.5."), reason="it cannot build that classifier")
def test_an_adapter_on_a_multimodal_classifier_is_merged(family, tmp_path):
    import peft

    classifier = transformers.AutoModelForSequenceClassification
    folder, job = family("qwen3_5", head=True), tiny.candidates(prompts=1)
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["in_proj_qkv", "q_proj"], init_lora_weights=False)
    (model := peft.get_peft_model(classifier.from_pretrained(folder), config).eval()).save_pretrained(tmp_path)
    for each in sidebranch.load(tmp_path, dtype="float32").explain(*job):
        assert each.score == pytest.approx(model(torch.tensor([each.token_ids["reward"]])).logits.item(), abs=1e-4)


@pytest.mark.parametrize("name", ["qwen3_next", "lfm2"])
def test_bfloat16_shares_too(name, family):
    job = tiny.candidates(prompts=1, responses=2)
    found = as_policy(family(name), dtype="bfloat16").score(*job)
    assert found == pytest.approx(as_policy(family(name)).score(*job), abs=0.1)

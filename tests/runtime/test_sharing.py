"""Rewards on one engine share a runner, or only weights, exactly where that leaves their scores as they are alone."""

import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import sidebranch
from sidebranch.api.building import build_evaluator, read_arguments
from sidebranch.api.several import load_rewards
from sidebranch.runtime.offloading import tensors_of
from testing import tiny
from testing.waiting import wait_until

PROMPT, RESPONSES = "river " * 30, tiny.WORDS[:4]
LABELS = {"num_labels": 2, "id2label": {0: "helpful", 1: "verbose"}}
HOSTED = {"hidden_act": "relu"}


def judge(model, **keys):
    return {"kind": "judge", "model": model, "criteria": {"only": "It is right."}, "min_mass": 0, **keys}


def teacher(model, **keys):
    return {"kind": "implicit", "model": model, "reference": "none", **keys}


def scalar_of(model, **keys):
    return {"kind": "scalar", "model": model, **keys}


def weight_bytes(runners):
    tensors = tensors_of([runner.model for runner in runners], set())
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors if not tensor.is_mkldnn}.values())


def load_and_compare(first, second, **options):
    """Returns the engine's runners, and their weights' size over that of the larger reward alone."""
    together = load_rewards({"first": first, "second": second}, options)
    sizes = []
    for reward, recipe in zip(together.values(), (first, second), strict=True):
        alone = sidebranch.load(recipe)
        assert reward.score(PROMPT, RESPONSES) == pytest.approx(alone.score(PROMPT, RESPONSES), abs=1e-6)
        assert reward.describe().fingerprint == alone.describe().fingerprint
        sizes.append(weight_bytes(alone.engine.runners))
    runners = together["first"].engine.runners
    return runners, weight_bytes(runners) / max(sizes)


@pytest.mark.parametrize(
    ("first", "second", "runners"),
    [
        (judge, lambda model: judge(model, criteria={"only": "It is kind."}, max_length=500), 1),
        (judge, teacher, 1),
        (lambda model: judge(model, max_new_tokens=3), lambda model: judge(model, max_new_tokens=3, seed=1), 1),
        (judge, lambda model: judge(model, max_new_tokens=3), 2),
        (lambda model: judge(model, max_new_tokens=3), judge, 2),
        (lambda model: judge(model, max_new_tokens=3), lambda model: judge(model, max_new_tokens=5, temperature=1), 2),
        (judge, lambda model: judge(model, memory_limit="1GB"), 2),
    ],
)
def test_rewards_on_one_language_model_hold_its_weights_once(first, second, runners, checkpoint):
    model = checkpoint(head=False)
    found, size = load_and_compare(first(model), second(model))
    assert (len(found), size) == (runners, 1)


def test_a_hosted_model_is_shared_too(checkpoint):
    model = checkpoint(head=False, **HOSTED)
    runners, size = load_and_compare(teacher(model), judge(model, max_new_tokens=3))
    assert all(runner.path.startswith("hosted") for runner in runners)
    assert size == 1


def test_two_labels_of_one_model_share_its_layers_and_keep_their_heads(checkpoint):
    model = checkpoint(**LABELS)
    runners, size = load_and_compare(scalar_of(model, label="helpful"), scalar_of(model, label="verbose"))
    assert (len(runners), size) == (2, pytest.approx(1, abs=0.01))


def test_a_dpo_reward_shares_its_reference_with_a_judge(checkpoint):
    model, policy = checkpoint(head=False), checkpoint(head=False, seed=1)
    runners, size = load_and_compare(judge(model), teacher(policy, reference=model))
    assert (len(runners), size) == (2, 1)


@pytest.mark.parametrize("difference", ["dtype", "backend", "folder", "adapter"])
def test_models_that_give_other_values_share_nothing(difference, checkpoint, tmp_path):
    model = checkpoint(head=False)
    other = {
        "dtype": lambda: teacher(model, dtype="float16"),
        "backend": lambda: teacher(model, backend="transformers"),
        "folder": lambda: teacher(shutil.copytree(checkpoint(head=False, seed=1), tmp_path / model.name)),
        "adapter": lambda: teacher(tiny.save_adapter(tmp_path, model)),
    }[difference]()
    runners, size = load_and_compare(teacher(model), other)
    assert len(runners) == 2
    assert size > 1.4


def test_generators_with_other_adapters_share_nothing(checkpoint, tmp_path):
    model = checkpoint(head=False, tie_word_embeddings=True)
    base = {"kind": "structural", "model": checkpoint(seed=1), "generator": model, "trained": True, "max_new_tokens": 6}
    adapters = [tiny.save_adapter(tmp_path / str(seed), model, seed, scale=20) for seed in range(2)]
    recipes = [base | {"branch": {"own": {"instruction": "stone", "adapter": adapter}}} for adapter in adapters]
    runners, _ = load_and_compare(*recipes)
    assert len(runners) == 3  # Only the reward model is common.


def test_weights_that_were_replaced_on_disk_are_loaded_again(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    first = sidebranch.load(folder)
    (folder / "model.safetensors").unlink()
    shutil.copy(checkpoint(seed=1) / "model.safetensors", folder)
    assert build_evaluator(*read_arguments(folder), first.engine).models == {1}


def test_the_prefix_cache_is_common_and_stays_so_after_pickling(checkpoint, tmp_path):
    (link := tmp_path / "link").symlink_to(model := checkpoint(head=False))
    rewards = pickle.loads(pickle.dumps(load_rewards({"a": teacher(model), "b": teacher(link)}, {})))
    rewards["a"].score(PROMPT, ["yes"])
    first = rewards["a"].stats.computed_tokens
    rewards["b"].score(PROMPT, ["no"])
    assert 0 < rewards["a"].engine.stats.computed_tokens - first < first / 4


def test_the_parts_of_a_sum_share_a_model_and_pool_their_memory(checkpoint):
    model = checkpoint(head=False)
    parts = {"right": judge(model), "kind": judge(model, criteria={"only": "It is kind."})}
    reward = sidebranch.load({"kind": "sum", "part": parts}, memory_limit=10**7)
    [runner] = reward.engine.runners
    assert runner.resources.allowance.share(None, 1, 1) == 10**7
    expected = sum(sidebranch.load(part).score(PROMPT, RESPONSES) for part in parts.values())
    assert reward.score(PROMPT, RESPONSES) == pytest.approx(expected, abs=1e-6)


def test_memory_limit_is_for_all_the_rewards_together(checkpoint):
    model = checkpoint(head=False)
    recipes = {"a": judge(model), "b": teacher(checkpoint(head=False, seed=1), reference=model), "c": {"kind": "math"}}
    runners = load_rewards(recipes, {"memory_limit": "8MB"})["a"].engine.runners
    assert [runner.resources.allowance.share(None, 1, 1) for runner in runners] == [6 * 10**6, 2 * 10**6]


@pytest.mark.parametrize("backend", ["torch", "transformers"])
def test_rewards_on_one_embedder_keep_their_own_instructions(backend, tmp_path):
    common = {"kind": "semantic", "model": tiny.save_embedder(tmp_path), "backend": backend}
    recipes = {"a": common | {"prompt": "stone stone "}, "b": common | {"prompt": "river "}, "c": common}
    arguments = {"prompts": PROMPT, "responses": RESPONSES, "columns": {"explanation": ["yes"] * len(RESPONSES)}}
    alone = {name: sidebranch.load(recipe).score(**arguments) for name, recipe in recipes.items()}
    assert alone["a"] != pytest.approx(alone["b"], abs=1e-4)
    rewards = load_rewards(recipes, {})
    engine = rewards["a"].engine
    assert len(engine.runners) == 1
    with ThreadPoolExecutor() as threads:
        with engine._stepping:  # No step runs until every reward has submitted, so that one batch could hold them all.
            calls = {name: threads.submit(reward.score, **arguments) for name, reward in rewards.items()}
            wait_until(lambda: len({each.job for each in list(engine._submissions)}) == len(rewards))
        for name, call in calls.items():
            assert call.result() == pytest.approx(alone[name], abs=1e-5)

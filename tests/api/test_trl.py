import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import sidebranch
from testing import reference, tiny

PROMPTS, COMPLETIONS = ["river?"] * 2, ["<answer>yes</answer>", "<explanation>no</explanation>"]
COLUMNS = {"answer": ["yes"] * 2, "explanation": ["stone"] * 2}


@pytest.fixture(params=["scalar", "implicit", "structural", "critique", "semantic", "sum"])
def reward(request, checkpoint):
    if request.param == "scalar":
        return sidebranch.load(checkpoint(), overflow="truncate")
    if request.param == "implicit":
        return sidebranch.load(checkpoint(head=False), reference=checkpoint(head=False, seed=1), overflow="truncate")
    path = request.getfixturevalue("four_parts") if request.param == "sum" else request.getfixturevalue(request.param)()
    return sidebranch.load(path, overflow="truncate")


@pytest.mark.parametrize("chats", [False, True], ids=["strings", "chats"])
def test_the_real_trainer_takes_a_few_steps_and_its_advantages_match(chats, recipe, checkpoint, embedder, tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    parts = {
        "head": {"kind": "scalar", "model": checkpoint(seed=1)},
        "meaning": {"kind": "semantic", "model": embedder, "weight": 2},
        "right": {"kind": "answer"},
    }
    reward, steps = sidebranch.load(recipe(kind="sum", part=parts)), []

    class Watched(GRPOTrainer):
        def _calculate_rewards(self, inputs, prompts, completions, ids):
            steps.append([prompts, completions, super()._calculate_rewards(inputs, prompts, completions, ids)[:, 0]])
            return steps[-1][-1][:, None]

        def _generate_and_score_completions(self, inputs):
            output = super()._generate_and_score_completions(inputs)
            steps[-1].append(output["advantages"].clone())
            return output

    rows = [
        {
            "prompt": [{"role": "user", "content": word}] if chats else word,
            "answer": 4,
            "explanation": "stone",
            "id": None,
        }
        for word in tiny.WORDS[:6]
    ]
    config = GRPOConfig(
        **{"output_dir": str(tmp_path), "max_steps": 3, "logging_steps": 1, "save_strategy": "no", "report_to": "none"},
        **{
            "num_generations": 4,
            "per_device_train_batch_size": 8,
            "max_completion_length": 8,
            "use_cpu": True,
            "bf16": False,
        },
    )
    policy = tiny.make_model(head=False)
    before = policy.lm_head.weight.clone()
    trainer = Watched(policy, [reward], config, Dataset.from_list(rows), processing_class=tiny.make_tokenizer())
    trainer.train()

    assert len(steps) == 3
    assert not torch.equal(policy.lm_head.weight, before)
    for (prompts, completions, scores, trl_advantages), logged in zip(steps, trainer.state.log_history, strict=False):
        assert trl_advantages.abs().max() > 0.5
        np.testing.assert_allclose(sidebranch.advantages(scores, prompts), trl_advantages, atol=1e-4)
        means = [logged[f"rewards/recipe/{name}"] for name in (*parts, "mean")]
        assert sum(means[:3]) == pytest.approx(means[3], abs=1e-4)
        assert means[0] == pytest.approx(
            reference.scalar_scores(checkpoint(seed=1), prompts, completions).mean(), abs=1e-4
        )


def test_every_kind_survives_pickling(reward):
    scores, pickled = reward(prompts=PROMPTS, completions=COMPLETIONS, **COLUMNS), pickle.dumps(reward)
    assert len(pickled) < 10_000
    assert pickle.loads(pickled)(prompts=PROMPTS, completions=COMPLETIONS, **COLUMNS) == pytest.approx(scores)


@pytest.mark.filterwarnings("ignore:truncated")
def test_any_completion_gets_a_finite_score_and_no_global_state_changes(reward):
    def state():
        return torch.is_grad_enabled(), torch.get_num_threads(), torch.get_rng_state().tolist(), dict(os.environ)

    completions, before = ["", "stone " * 100_000, "\ud83d\0\ufffd<|im_end|>{{", "\n" * 5000], state()
    scores = reward(
        prompts=["?"] * 4, completions=completions, **{name: values * 2 for name, values in COLUMNS.items()}
    )
    assert np.isfinite(scores).all()
    assert state() == before


def test_a_pickle_loads_in_another_process_and_folder(four_parts, tmp_path, monkeypatch):
    monkeypatch.chdir(four_parts.parent)
    reward = sidebranch.load(four_parts.name)
    program = f"import pickle, sys; print(*pickle.load(sys.stdin.buffer)({PROMPTS}, {COMPLETIONS}, **{COLUMNS}))"
    output = subprocess.check_output([sys.executable, "-c", program], input=pickle.dumps(reward), cwd=tmp_path)
    assert list(map(float, output.split())) == pytest.approx(reward(PROMPTS, COMPLETIONS, **COLUMNS), abs=1e-6)


@pytest.fixture
def judged_sum(checkpoint):
    judge = {"kind": "judge", "model": checkpoint(head=False), "min_mass": 0, "dtype": "float32"}
    judge["criteria"] = {"kind": "It is kind.", "rude": {"text": "It is rude.", "points": -2}}

    def is_even(completions):
        return [len(text) % 2 == 0 for text in completions]

    inner = {"kind": "sum", "part": {"again": judge}}
    parts = {"mean": {"kind": "function", "function": is_even}, "judge": judge | {"weight": 2, "only_if": "mean"}}
    return judge, {"kind": "sum", "name": "all", "part": parts | {"inner": inner}}


def test_parts_and_criteria_reach_the_real_trainers_logs_and_table(judged_sum, tmp_path):
    import pandas
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    judge, summed = sidebranch.load(judged_sum[0], name="alone"), sidebranch.load(judged_sum[1])

    wrapped = sidebranch.load(judged_sum[0], name="wrapped")

    def first_only(prompts, completions, log_extra, **_):
        return wrapped(prompts[:1], completions[:1], log_extra=log_extra) * len(prompts)

    config = GRPOConfig(
        **{"output_dir": str(tmp_path), "max_steps": 2, "logging_steps": 1, "save_strategy": "no", "report_to": "none"},
        **{"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 6},
        **{"use_cpu": True, "bf16": False, "log_completions": True},
    )
    data, rewards = Dataset.from_list([{"prompt": word} for word in tiny.WORDS[:4]]), [judge, summed]
    trainer = GRPOTrainer(
        tiny.make_model(head=False), [*rewards, first_only], config, data, processing_class=tiny.make_tokenizer()
    )
    trainer.train()

    tables = list(map(pandas.read_parquet, sorted((tmp_path / "completions").iterdir())))
    for table, logged in zip(tables, trainer.state.log_history[:2], strict=True):
        is_open = table["all/part/mean"] == 1
        assert 0 < is_open.sum() < len(table)
        np.testing.assert_allclose(table["alone/kind"] + table["alone/rude"], table["alone"], atol=1e-5)
        np.testing.assert_allclose(table["all/judge"], 2 * table["alone"] * is_open, atol=1e-5)
        for name in ("kind", "rude"):
            np.testing.assert_allclose(table[f"all/judge/{name}"], table[f"alone/{name}"].where(is_open), atol=1e-5)
            np.testing.assert_allclose(table[f"all/inner/again/{name}"], table[f"alone/{name}"], atol=1e-5)
        columns = [name for name in table if "/" in name]
        assert len(columns) == 10
        for name in columns:
            assert logged[f"rewards/{name}"] == pytest.approx(table[name].mean(), abs=1e-5)


def test_a_servers_criteria_are_logged_too_and_the_table_has_them_where_no_row_does(judged_sum, serve):
    local = sidebranch.load(judged_sum[1])
    for reward in (local, sidebranch.load(serve(local).url)):
        metrics, table, name = {}, {}, reward.__name__
        reward(["?"] * 2, ["a", "odd"], log_metric=metrics.__setitem__, log_extra=table.__setitem__)
        assert (table[f"{name}/judge/kind"], table[f"{name}/judge"]) == ([None, None], [0, 0])
        assert metrics[f"rewards/{name}/inner/again/rude"] == pytest.approx(np.mean(table[f"{name}/inner/again/rude"]))
        assert list(reward.explain("?", ["a"])[0].parts) == ["mean", "judge", "inner"]

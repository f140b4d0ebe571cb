import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import urllib3
from typer.testing import CliRunner

import sidebranch
from sidebranch import InputError
from sidebranch.cli.app import app
from sidebranch.rewards import splitting
from sidebranch.verl import compute_score
from testing import tiny

EXAMPLES = Path(__file__).parents[2] / "docs/examples/functions.py"
CHAT = [{"role": "assistant", "content": [{"type": "text", "text": "yes"}]}]


def function(target, **keys):
    return {"kind": "function", "function": target, **keys}


def lengths(completions, **kwargs):
    return list(map(len, completions))


class Recorder:
    def __init__(self):
        self.calls = []

    def __call__(self, prompts, completions, solution, **kwargs):
        self.calls.append({"prompts": prompts, "completions": completions, "solution": solution, **kwargs})
        return [1.0] * len(completions)


def test_it_gets_what_the_caller_gave_here_and_on_a_server(serve):
    given = {"prompts": ["a", "a"], "completions": ["b", CHAT], "solution": [{"x": 1}, None], "level": [1, 2.5]}
    given["completion_ids"] = [[1], [2, 3]]
    reward = sidebranch.load(function(recorder := Recorder()))
    assert reward.columns == ("solution",)
    assert reward(**given, trainer_state=(state := object())) == [1, 1]
    assert sidebranch.load(serve(reward).url)(**given | {"level": np.array([1, 2.5])}, trainer_state=state) == [1, 1]
    reward.score("a", iter(["b"]), columns={"Solution": [3]})
    assert recorder.calls[:2] == [given | {"trainer_state": state}, given]
    assert recorder.calls[2] == {"prompts": ["a"], "completions": ["b"], "solution": [3], "Solution": [3]}


def test_a_column_that_json_cannot_hold_stays_behind(serve):
    remote = sidebranch.load(serve(sidebranch.load(function(lengths))).url)
    with pytest.warns(UserWarning, match="cannot hold the column 'made'"):
        assert remote(["?"], ["ab"], made=[object()]) == [2]


def test_a_file_gives_its_texts_and_fields_as_they_are(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def f(prompts, completions, gold, n, **kwargs):\n"
        "    assert prompts == ['q'] * 2 and gold == [{'a': 1}] * 2 and set(kwargs) == {'id', 'right'}\n"
        "    return [len(text) * k for text, k in zip(completions, n)]\n"
    )
    recipe = tiny.write_recipe(tmp_path / "mine.toml", **function("mine.py:f"))
    record = {"id": 0, "prompt": "q", "responses": ["a", "bb"], "right": {"a": 1}, "n": 3}
    (file := tmp_path / "in.jsonl").write_text(json.dumps(record))
    result = CliRunner().invoke(app, ["score", str(file), "--model", str(recipe), "--field", "gold=right"])
    assert result.exit_code == 0, result.stderr
    assert json.loads(result.stdout)["scores"] == [3, 6]
    before = sidebranch.load(recipe).describe().fingerprint
    (tmp_path / "mine.py").write_text("def f(completions): return [5] * len(completions)")
    assert (changed := pickle.loads(pickle.dumps(sidebranch.load(recipe)))).describe().fingerprint != before
    assert changed.score("q", ["a"]).tolist() == [5]


def test_the_examples_and_verl():
    penalty, rouge = (function(f"{EXAMPLES}:{name}") for name in ("length_penalty", "rouge_l"))
    assert sidebranch.load(penalty).score("?", ["a" * 50, CHAT]) == pytest.approx([-0.05, -0.003])
    assert compute_score("x", "the cat sat", "the cat ran away", model=rouge)["score"] == pytest.approx(4 / 7)


def test_trls_functions_give_the_same_rewards_under_its_trainer(checkpoint, tmp_path):
    import datasets
    import trl
    from trl.rewards import get_soft_overlong_punishment, think_format_reward

    async def awaited(completion_ids, trainer_state, log_extra, **kwargs):
        log_extra("size", [len(ids) for ids in completion_ids])
        return [sum(ids) + trainer_state.max_steps for ids in completion_ids]

    theirs = [get_soft_overlong_punishment(8, 8), think_format_reward, awaited]
    ours = [sidebranch.load(function(each)) for each in theirs]
    for reward in ours:
        reward.__name__ = f"ours_{reward.__name__}"
    options = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 8, "max_steps": 1}
    config = trl.GRPOConfig(tmp_path, **options, logging_steps=1, use_cpu=True, bf16=False, save_strategy="no")
    data = datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": text}]} for text in ("a", "yes")])
    trainer = trl.GRPOTrainer(str(checkpoint(head=False)), theirs + ours, config, train_dataset=data)
    trainer.train()
    means = [trainer.state.log_history[0][f"rewards/{name}/mean"] for name in trainer.reward_func_names]
    assert means[:3] == pytest.approx(means[3:])
    assert means[0] < 0 < means[2]


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        (lambda completions: 1 / 0, r"\[part.mine\]: its function raised ZeroDivisionError"),
        (lambda completions: [1], r"\[part.mine\]: its function returned 1 scores for 2"),
        (lambda completions: 1.0, r"\[part.mine\]: its function returned a float"),
        (lambda completions: [1, float("nan")], r"response 1: .* returned nan, not a finite number \(part mine\)"),
        (lambda completions: [1, "1"], r"response 1: .* returned '1'"),
        (lambda completions: [1, None], r"response 1: .* returned None"),
        (lambda completions, gold: gold, r"\[part.mine\]: its function needs the column 'gold'"),
        (lambda completion_ids: [], r"\[part.mine\]: its function needs completion_ids, which only TRL"),
        ("missing.py:f", r"\[part.mine\]: cannot load missing.py:f: FileNotFoundError"),
        ("json:nothing", "cannot load json:nothing"),
        ("lengths", "function must name a function"),
        (len, "must take keywords"),
    ],
)
def test_a_fault_names_the_part(target, cause):
    with pytest.raises(InputError, match=cause):
        sidebranch.load({"kind": "sum", "part": {"mine": function(target)}}).score("?", ["a", "b"])


def test_a_function_that_fails_leaves_its_server_up(serve):
    url = serve(sidebranch.load(function(lambda completions: [None if c == "?" else int(c) for c in completions]))).url
    reply = urllib3.request("POST", f"{url}/v1/score", json={"prompts": "?", "responses": ["a"]})
    assert (reply.status, "ValueError" in reply.json()["error"]["message"]) == (400, True)
    assert sidebranch.load(url)(["?"] * 2, ["3", "?"]) == [3, None]


@pytest.mark.parametrize("name", ["reward.toml", "other.toml"])
def test_a_recipe_in_a_models_folder_needs_the_callers_trust(name, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    (folder / "f.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\nf = lambda completions: [2]")
    tiny.write_recipe(folder / name, kind="sum", trust_remote_code=True, part={"a": function("f.py:f")})
    models = [folder / name, *[folder] * (name == "reward.toml")]
    for model in models:
        with pytest.raises(InputError, match="would run a function; if you trust it"):
            sidebranch.load(model)
    assert not (tmp_path / "ran").exists()
    for model in models:
        assert sidebranch.load(model, trust_remote_code=True).score("?", ["a"]).tolist() == [2]


def test_bounds_come_before_the_weight():
    reward = sidebranch.load({"kind": "sum", "part": {"a": function(lengths, bounds=[1, 3], weight=-2)}})
    assert reward.score("?", ["", "ab", "abcde"]).tolist() == [-2, -4, -6]


def test_only_if_spares_a_model_and_a_function_sees_the_whole_call(checkpoint, scalar, monkeypatch):
    monkeypatch.setattr(splitting, "_CHUNK_RESPONSES", 2)
    prompts, responses = tiny.candidates()
    passes, logged = np.arange(len(prompts)) % 3 == 0, {}

    def last(completions, log_extra):
        log_extra("seen", completions)
        return [1] * len(completions)

    parts = {
        "last": function(last, only_if="model"),
        "model": {"kind": "scalar", "model": checkpoint(), "dtype": "float32", "only_if": "Gate", "bounds": [-9, 9]},
        "gate": function(lambda passes: passes, weight=0),
    }
    reward = sidebranch.load({"kind": "sum", "part": parts})
    found = reward(prompts, responses, passes=passes, log_extra=logged.__setitem__)
    expected = np.zeros(len(prompts))
    expected[passes] = scalar.score(np.compress(passes, prompts).tolist(), np.compress(passes, responses).tolist())
    assert 0 < (expected > 0).sum() < passes.sum()
    assert found == pytest.approx(expected + (expected > 0), abs=1e-4)
    assert reward.stats.input_tokens == scalar.stats.input_tokens
    assert logged["seen"] == [text if score > 0 else None for text, score in zip(responses, expected, strict=True)]
    assert reward(["a", "a"], ["b", "c"], passes=[0, None], log_extra=None) == [0, None]


def test_a_gated_comparison_is_among_those_that_pass(checkpoint):
    compare = {"kind": "compare", "min_mass": 0, "model": checkpoint(head=False), "dtype": "float32"}
    reward = sidebranch.load(
        {"kind": "sum", "part": {"a": function(lengths, weight=0), "b": compare | {"only_if": "a"}}}
    )
    expected = [*sidebranch.load(compare).score("a", ["yes", "no"]), 0, 0.5, 0]
    assert reward.score(["a"] * 3 + ["b"] * 2, ["yes", "no", "", "yes", ""]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"bounds": [2, 1]}, "bounds must be"),
        ({"bounds": [0]}, "bounds must be"),
        ({"bounds": [0, float("nan")]}, "bounds must be"),
        ({"only_if": "b"}, "only_if must name a part of its sum: a"),
        ({"only_if": "a"}, "circle"),
    ],
)
def test_wrong_bounds_and_gates_are_refused(keys, cause):
    with pytest.raises(InputError, match=cause):
        sidebranch.load({"kind": "sum", "part": {"a": function(lengths, **keys)}})

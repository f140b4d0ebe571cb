"""A reward's name in a trainer's logs, and what its pickle stands for."""

import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import sidebranch
from sidebranch import InputError, ModelError
from sidebranch.api import building
from testing import tiny


def test_different_rewards_on_one_model_have_different_names(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint(head=False), tmp_path / "chat")
    keys = {"kind": "judge", "model": model, "min_mass": 0}
    rewards = [sidebranch.load(keys | {"criteria": {"a": text}}) for text in ("Good.", "Short.", "Good.")]
    assert [reward.__name__ for reward in rewards] == ["chat", "chat-2", "chat"]
    assert pickle.loads(pickle.dumps(rewards[1])).__name__ == "chat-2"


def test_a_name_may_be_given(recipe, serve):
    assert sidebranch.load({"kind": "answer", "name": "right"}).__name__ == "right"
    named = sidebranch.load({"kind": "sum", "name": "a", "part": {"b": {"kind": "answer"}}}, name="both")
    url = serve(named).url
    assert (sidebranch.load(url).describe().name, sidebranch.load(url, name="far").__name__) == ("both", "far")
    with pytest.raises(InputError, match="a part is named by its table"):
        sidebranch.load({"kind": "sum", "part": {"b": {"kind": "answer", "name": "c"}}})


def test_an_unpickled_reward_loads_at_its_first_call_and_once(scalar, monkeypatch):
    loads, set_up = [], building.set_up
    monkeypatch.setattr(building, "set_up", lambda *arguments: loads.append(1) or set_up(*arguments))
    again = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(scalar))))
    again.release()
    assert (again.__name__, again.columns, again.stats.input_tokens, loads) == (scalar.__name__, (), 0, [])
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda _: again(["?"], ["a"]), range(4))) == [scalar(["?"], ["a"])] * 4
    assert loads == [1]


def test_unpickling_does_not_look_for_a_gpu(scalar):
    """TRL's AsyncGRPOTrainer hides the GPUs only after it has unpickled the rewards."""
    program = "import pickle, sys, torch; torch.cuda.is_available = torch.cuda.device_count = None; "
    program += "print(pickle.load(sys.stdin.buffer).__name__)"
    output = subprocess.check_output([sys.executable, "-c", program], input=pickle.dumps(scalar))
    assert output.decode().strip() == scalar.__name__


@pytest.mark.parametrize("is_changed_first", [False, True])
def test_a_pickle_whose_files_have_changed_is_refused(is_changed_first, tmp_path):
    reward = sidebranch.load(
        {"kind": "sum", "part": {"a": {"kind": "scalar", "model": tiny.save(tmp_path, tiny.make_model())}}}
    )
    pickled = pickle.dumps(reward)
    tiny.save(tmp_path, tiny.make_model())  # The same weights, written again, are no change.
    assert pickle.loads(pickled)(["?"], ["a"]) == reward(["?"], ["a"])
    tiny.save(tmp_path, tiny.make_model(seed=1))
    with pytest.raises(ModelError, match="no longer the reward that was pickled"):
        pickle.loads(pickle.dumps(reward) if is_changed_first else pickled)(["?"], ["a"])


def test_a_servers_url_is_a_part_of_a_sum(scalar, serve, tmp_path):
    url = serve(scalar, api_key="secret").url
    parts = {"far": {"model": url, "api_key": "secret", "weight": 2, "only_if": "right"}, "right": {"kind": "answer"}}
    reward = sidebranch.load(tiny.write_recipe(tmp_path / "sum.toml", kind="sum", part=parts), dtype="float32")
    expected = [2 * scalar.score("?", ["a"])[0] + 1, 0]
    for each in (reward, pickle.loads(pickle.dumps(reward))):
        assert each.score("?", ["a", "b"], columns={"answer": ["a", "a"]}) == pytest.approx(expected, abs=1e-5)


def test_a_models_folder_cannot_send_texts_to_a_server(checkpoint, tmp_path, serve, scalar):
    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    tiny.write_recipe(folder / "reward.toml", format_version=1, kind="sum", part={"a": {"model": serve(scalar).url}})
    with pytest.raises(InputError, match="would send your texts to a server"):
        sidebranch.load(folder)

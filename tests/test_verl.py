import asyncio
import inspect
import runpy
import threading
import warnings
from collections import UserDict, UserList

import numpy as np
import pytest

from sidebranch import InputError, verl
from testing import reference
from testing.waiting import wait_until


def test_ground_truth_is_the_answer_and_extra_info_has_the_other_columns(four_parts):
    compute_score = runpy.run_path(verl.__file__)["compute_score"]  # verl may load the module by its path.
    result = compute_score(
        data_source="openai/gsm8k",
        solution_str="<think>hm</think><answer>72</answer>",
        ground_truth="72",
        extra_info={"answer": "48 + 24 = 72 #### 72", "explanation": "Add them.", "index": 0},
        reward_router_address=None,
        model=str(four_parts),
    )
    parts = {"reward/meaning": 0, "reward/correct": 1, "reward/format": 0, "reward/thinks": 1}
    assert result == {"score": 2, **parts, "unscored": 0, "truncated": 0, "warned": 0}


def test_ground_truth_fills_a_rewards_only_column_and_the_model_loads_once(semantic):
    path, loads = str(semantic()), len(verl._REWARDS)
    for _ in range(2):
        assert verl.compute_score("", "stone", "stone", model=path)["score"] == pytest.approx(1)
    assert len(verl._REWARDS) == loads + 1


def test_a_reward_model_needs_the_prompt(checkpoint):
    options, [expected] = (
        {"model": checkpoint(), "dtype": "float32", "label": {0: 1.0}},
        reference.scalar_scores(checkpoint(), ["a"], ["b"]),
    )
    for extra in ({"question": "a"}, {"prompt": np.array([{"role": "user", "content": "a"}])}):
        assert verl.compute_score("", "b", None, extra, **options)["score"] == pytest.approx(expected, abs=1e-4)
    with pytest.raises(InputError, match=r"extra_info\['prompt'\]"):
        verl.compute_score("", "b", None, **options)
    with pytest.raises(InputError, match="needs a model"):
        verl.compute_score("", "b", None)


def test_the_awaited_function_keeps_more_requests_in_flight_than_the_loops_threads_would(serve, held, checkpoint):
    url, responses = serve(held).url, [f"stone {number}" for number in range(80)]
    assert inspect.iscoroutinefunction(verl.compute_score_async)  # This is how verl decides to await it.

    async def score_all():
        calls = (verl.compute_score_async("", each, None, {"prompt": "a"}, model=url) for each in responses)
        results = asyncio.gather(*calls)
        await asyncio.to_thread(wait_until, lambda: len(held.submitted) == len(responses), 50)
        held.let.release(1000)
        return [result["score"] for result in await results]

    right = reference.scalar_scores(checkpoint(), ["a"] * len(responses), responses)
    assert asyncio.run(score_all()) == pytest.approx(right, abs=1e-4)
    with pytest.raises(InputError, match=r"extra_info\['prompt'\]"):
        asyncio.run(verl.compute_score_async("", "b", None, model=url))


def test_the_awaited_function_loads_once_and_leaves_the_loop_and_its_pool_free(monkeypatch):
    loads, let, load = [], threading.Event(), verl.load

    def slow_load(**arguments):
        loads.append(let.wait(20))
        return load(**arguments)

    monkeypatch.setattr(verl, "load", slow_load)
    monkeypatch.setattr(verl, "_REWARDS", {})

    async def score_all():
        calls = (verl.compute_score_async("", str(number), "1", model={"kind": "answer"}) for number in range(40))
        results = asyncio.gather(*calls)
        await asyncio.sleep(0)
        await asyncio.to_thread(let.set)
        return await results

    assert asyncio.run(score_all()) == [{"score": number == 1, "unscored": 0} for number in range(40)]
    assert loads == [True]


def test_a_recipe_may_be_in_the_containers_of_a_config_and_the_truth_a_list():
    rule, tags = UserDict(kind="answer"), UserDict(kind="structure", tags=UserList(["answer"]))
    for truth, right in ((np.array(["7", "seven"]), 1), (["8"], 0)):
        assert verl.compute_score("", "<think>8</think><answer>seven</answer>", truth, model=rule) == {
            "score": right,
            "unscored": 0,
        }
    assert verl.compute_score("", "<answer>7</answer>", None, model=tags) == {"score": 1, "unscored": 0}


@pytest.mark.parametrize(("name", "meant"), [("reasonning", "reasoning"), ("Chat-Template", "chat_template")])
def test_a_misspelt_option_warns_and_verls_keywords_do_not(name, meant):
    options = {"model": {"kind": "answer"}, "memory_limit_mb": 1024, "reward_model_tokenizer": None}
    with warnings.catch_warnings(action="error"):
        assert verl.compute_score("", "7", "7", **options) == {"score": 1, "unscored": 0}
    with pytest.warns(UserWarning, match=f"'{name}' is ignored; did you mean {meant}"):
        verl.compute_score("", "7", "7", **options, **{name: "drop"})


def test_an_agents_real_messages_replace_the_flat_string(checkpoint):
    rule, flat = {"kind": "answer"}, "42"
    turns = [{"role": "assistant", "content": ""}, {"role": "tool", "content": "42"}]
    for last, right in ("42", 1), ("no", 0):
        extra = {"rollout_messages": np.array([*turns, {"role": "assistant", "content": last}])}
        assert verl.compute_score("", flat, "42", extra, model=rule)["score"] == right
    # A dataset's own `messages` may hold its reference answer.
    extra = {"messages": [{"role": "assistant", "content": "42"}], "rollout_messages": None}
    assert verl.compute_score("", "no", "42", extra, model=rule)["score"] == 0

    turns = [turns[0], {"role": "user", "content": "and?"}, {"role": "assistant", "content": "river"}]
    result = verl.compute_score("", flat, None, {"prompt": "a", "rollout_messages": turns}, model=checkpoint())
    assert result["score"] == pytest.approx(reference.scalar_scores(checkpoint(), ["a"], [turns])[0], abs=1e-4)

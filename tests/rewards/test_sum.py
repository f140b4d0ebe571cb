import threading

import numpy as np
import pytest

import sidebranch
from sidebranch import InputError
from sidebranch.runtime.engine import Engine
from testing import reference, tiny

JOB = tiny.candidates(prompts=1)
COLUMNS = {"explanation": JOB[0], "answer": JOB[1]}


@pytest.fixture
def mixed(recipe, checkpoint, embedder):
    parts = {
        "head": {"kind": "scalar", "model": checkpoint(), "weight": -0.5},
        "meaning": {"kind": "semantic", "model": embedder, "weight": 2},
        "right": {"kind": "answer"},
    }
    return recipe(kind="sum", part=parts, overflow="truncate")


def score(reward, **options):
    return reward.score(*JOB, columns=COLUMNS | {"answer": [response or "?" for response in JOB[1]]}, **options)


def test_the_papers_recipe_adds_its_four_parts(four_parts, embedder):
    baseline = four_parts.with_name("explanations.txt").read_text().splitlines()
    [meaning] = reference.adjusted_cosines(embedder, ["two and two"], ["add them"], baseline)
    responses = [
        "<think>hm</think><explanation>two and two</explanation><answer>4.0</answer>",
        "<answer>4</answer>",
        "",
    ]
    reward = sidebranch.load(four_parts)
    whole, bare, empty = reward.explain("?", responses, columns={"answer": [4] * 3, "explanation": ["add them"] * 3})
    assert reward.columns == ("explanation", "answer")
    assert whole.parts == pytest.approx({"meaning": meaning, "correct": 1, "format": 1, "thinks": 1}, abs=1e-5)
    assert [whole.score, bare.score, empty.score] == pytest.approx([meaning + 3, 1, 0], abs=1e-5)


def test_weighted_parts_of_any_kind_run_on_one_engine_and_on_the_callers_thread(
    mixed, checkpoint, embedder, monkeypatch
):
    reward, shares, threads, step = sidebranch.load(mixed), [], set(), Engine.step
    monkeypatch.setattr(Engine, "step", lambda engine: threads.add((engine, threading.get_ident())) or step(engine))
    has_text = np.array([bool(response) for response in JOB[1]])
    expected = -0.5 * reference.scalar_scores(checkpoint(), *JOB)
    expected += has_text * (1 + 2 * reference.adjusted_cosines(embedder, JOB[1], JOB[0]))
    np.testing.assert_allclose(score(reward, progress=shares.append), expected, atol=1e-4)
    assert threads == {(reward.engine, threading.get_ident())}
    assert max(shares) == 1


def test_the_parts_share_a_memory_limit_and_are_released_together(mixed):
    reward = sidebranch.load(mixed, memory_limit=800_000)
    first, runners = score(reward), reward.engine.runners
    assert [runner.resources.allowance.limit for runner in runners] == [400_000] * 2
    assert reward.stats.computed_tokens == sum(runner.counts.computed_tokens for runner in runners)
    reward.release()
    assert [runner.budget for runner in runners] == [None, None]
    np.testing.assert_allclose(score(reward), first, atol=1e-6)


def test_an_error_names_its_part_and_an_argument_overrides_the_recipe(mixed):
    arguments = {"prompts": "?", "responses": ["a " * 2000], "columns": {"answer": [1], "explanation": ["a"]}}
    with pytest.warns(UserWarning, match="truncated"):
        sidebranch.load(mixed).score(**arguments)
    with pytest.raises(InputError, match=r"response 0: .*max_length is 1024.*\(part head\)"):
        sidebranch.load(mixed, overflow="error").score(**arguments)


def test_a_sum_may_hold_sums_and_critiques(recipe, checkpoint):
    model = checkpoint(tie_word_embeddings=True, **tiny.STOPS)
    parts = {
        "outer": {"kind": "sum", "weight": 2},
        "outer.part.c": {"kind": "critique", "model": model, "max_new_tokens": 4},
    }
    [explanation] = sidebranch.load(recipe(kind="sum", part=parts)).explain("a", ["b"])
    [value] = reference.last_token_values(model, model, [explanation.token_ids["outer.c.critique_0"]])
    assert explanation.parts == pytest.approx({"outer": 2 * value}, abs=1e-4)
    assert "outer.c.critique_0: " in str(explanation)


@pytest.mark.parametrize(
    ("parts", "cause"),
    [({}, "a sum needs from 1"), ({"a": {"kind": "answer", "wieght": 2}}, r"\[part.a\]: .*did you mean weight")],
)
def test_a_wrong_sum_is_refused(parts, cause, recipe):
    with pytest.raises(InputError, match=cause):
        sidebranch.load(recipe(kind="sum", part=parts))


def test_a_penalty_of_zero_has_no_sign():
    reward = sidebranch.load({"kind": "sum", "part": {"wrong": {"kind": "answer", "weight": -2}}})
    [explanation] = reward.explain("?", ["5"], columns={"answer": ["4"]})
    assert repr(explanation.parts["wrong"]) == "0.0"
    assert "-0" not in str(explanation)

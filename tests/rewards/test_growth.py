"""A rollout that grows from call to call costs only its new tokens, and scores as it would with cold caches."""

import numpy as np
import pytest

import sidebranch
from testing import reference
from tests.rewards.test_turns import TOLERANCE, cuts_of, draw_rollout, said

pytestmark = pytest.mark.filterwarnings("ignore:.*the judge")
CUTS = cuts_of(draw_rollout(0, turns=5, words=6))


@pytest.fixture
def recipes(checkpoint):
    judge = {"kind": "judge", "model": checkpoint(head=False), "min_mass": 0, "choices": {"a": 1, "b": 0}}
    return {
        "scalar": {"kind": "scalar", "model": checkpoint()},
        "implicit": {"kind": "implicit", "model": checkpoint(head=False), "reference": checkpoint(head=False, seed=1)},
        "judge": judge | {"criteria": {"a": "It is blue.", "b": "Seven stones."}},
        "one criterion": judge | {"criteria": {"a": "It is blue."}},
        "reasoning judge": judge | {"criteria": {"a": "It is blue.", "b": "Seven stones."}, "max_new_tokens": 3},
    }


def grow(reward, method):
    """Returns the last turn's score in each call, and the tokens that all the calls computed."""
    before = reward.stats.computed_tokens
    scores = [np.ravel(getattr(reward, method)("river?", [cut])[0])[-1] for cut in CUTS]
    return scores, reward.stats.computed_tokens - before


@pytest.mark.parametrize("method", ["score", "score_turns"])
@pytest.mark.parametrize("kind", ["scalar", "implicit", "judge", "one criterion"])
def test_each_token_is_computed_once(kind, method, recipes, serve):
    reward = sidebranch.load(recipes[kind], dtype="float32")
    cold = []
    for cut in CUTS:
        reward.clear_cache()
        cold += reward.explain("river?", [cut])
    distinct = reference.distinct_tokens(ids for each in cold for ids in each.token_ids.values())
    for each in (reward, sidebranch.load(serve(reward).url)):
        reward.clear_cache()
        scores, computed = grow(each, method)
        np.testing.assert_allclose(scores, [each.score for each in cold], rtol=0, atol=TOLERANCE)
        assert computed == distinct * len(reward.engine.runners)


def test_a_judge_does_not_reason_again_about_earlier_turns(recipes):
    reward, totals = sidebranch.load(recipes["reasoning judge"], dtype="float32"), []
    for method in ("score", "score_turns"):
        reward.clear_cache()
        before = reward.stats.generated_tokens
        totals.append((*grow(reward, method), reward.stats.generated_tokens - before))
    assert totals[0][0] == pytest.approx(totals[1][0], abs=TOLERANCE, rel=0)
    assert totals[0][1:] == totals[1][1:]


def test_a_hybrid_continues_from_the_end_of_the_last_turn(family):
    reward = sidebranch.load(family("qwen3_next", head=True), dtype="float32")
    [whole] = reward.explain("river?", CUTS[-1:])
    reward.clear_cache()
    scores, computed = grow(reward, "score_turns")
    assert (scores[-1], computed) == (pytest.approx(whole.score, abs=1e-4), len(whole.token_ids["reward"]))


def test_a_finished_response_is_not_kept_and_clearing_forgets_the_rest(scalar):
    def cost(call, *responses):
        before = scalar.stats
        call(["river?"], list(responses))
        assert scalar.stats.input_tokens > before.input_tokens
        return scalar.stats.computed_tokens - before.computed_tokens

    first = cost(scalar.score, CUTS[1])
    assert cost(scalar.score, CUTS[1]) == 0
    scalar.clear_cache()
    assert cost(scalar.score, CUTS[1]) == first
    assert cost(scalar.score, "blue stone") == cost(scalar.score, "blue stone") > 1
    assert cost(scalar, [said("blue stone")]) == cost(scalar, [said("blue stone")]) > 1

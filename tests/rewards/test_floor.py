"""The value that a trainer gets for a row that cannot be scored, alone and in a sum."""

import math

import pytest
import torch

import sidebranch
from sidebranch import InputError, ModelError
from sidebranch.verl import compute_score
from testing import tiny
from tests.rewards.odd_rows import LONG

pytestmark = pytest.mark.filterwarnings("ignore:a response could not be scored")


def column(name, **keys):
    """A part whose score is the cell of that column. NaN there is a response's failure, and None a missing value."""
    return {"kind": "function", "function": lambda **given: given[name], **keys}


def call(reward, **columns):
    count, logs = len(next(iter(columns.values()))), {}
    scores = reward(["?"] * count, ["a"] * count, log_metric=logs.__setitem__, **columns)
    return scores, {name.removeprefix(f"rewards/{reward.__name__}/"): value for name, value in logs.items()}


def summed(**parts):
    return sidebranch.load({"kind": "sum", "part": parts})


def test_it_is_below_every_score_so_far_and_those_of_the_same_call():
    reward = sidebranch.load(column("x"))
    reward.score("?", ["a", "b"], columns={"x": [-50, 3]})
    assert call(reward, x=[math.nan, 1])[0][0] < -50
    assert call(reward, x=[math.inf, -1e30, "text"])[0] == pytest.approx([-2e30, -1e30, -2e30], rel=1e-6)
    assert call(sidebranch.load(column("x")), x=[1e20, 1e20, math.nan])[0][2] < 0.9999e20


def test_with_no_history_trial_responses_give_the_scale(checkpoint, tmp_path):
    model = tiny.make_model()
    with torch.no_grad():
        model.score.weight *= 1000
    reward = sidebranch.load(tiny.save(tmp_path, model), max_length=100)
    [floor] = reward(["?"], [LONG])
    assert floor < reward.score("?", ["4", "It is 5."]).min() - 100


def test_a_given_floor_holds_everywhere_and_a_bad_one_is_refused(checkpoint, serve):
    keys = {"kind": "scalar", "model": checkpoint(), "max_length": 100}
    assert sidebranch.load(keys | {"floor": -7})(["?"], [LONG]) == [-7]
    assert sidebranch.load({"kind": "answer"}, floor=-1)(["?"] * 2, [None, "1"], answer=[1, None]) == [-1, None]
    url = serve(sidebranch.load(keys, floor=-8)).url
    assert (sidebranch.load(url)(["?"], [LONG]), sidebranch.load(url, floor=-9)(["?"], [LONG])) == ([-8], [-9])
    with pytest.raises(InputError, match="floor must be a finite number"):
        sidebranch.load(keys, floor=math.nan)


def test_a_judge_gets_the_lowest_score_of_its_rows_rubric(checkpoint):
    keys = {"kind": "judge", "model": checkpoint(head=False), "column": "rubric", "min_mass": 0, "max_length": 300}
    rubrics = [["Good."], [{"criterion": "Good.", "points": 2}, {"criterion": "Rude.", "points": -3}]]
    assert sidebranch.load(keys)(["?"] * 2, [LONG] * 2, rubric=rubrics) == [0, -1.5]


def test_a_reward_that_can_score_nothing_is_an_error(checkpoint, tmp_path):
    with pytest.raises(InputError, match=r"cannot score even a short trial response.*max_length is 3"):
        sidebranch.load(checkpoint(), max_length=3)(["?"], ["a"])
    model = tiny.make_model()
    with torch.no_grad():
        model.score.weight *= math.nan
    with pytest.raises(ModelError):
        sidebranch.load(tiny.save(tmp_path, model))(["?"], ["a"])


def test_only_the_first_few_causes_are_warned_of_and_all_rows_are_counted():
    reward = sidebranch.load(column("x"))
    with pytest.warns(UserWarning, match="gets the floor and counts as unscored") as caught:
        shares = [call(reward, x=[1, value])[1]["unscored"] for value in (math.nan, math.nan, math.inf, *"abc")]
    assert (shares, len(caught)) == ([0.5] * 6, 3)


def test_a_failed_part_gets_its_worst_by_the_sign_of_its_weight():
    reward = summed(gain=column("x", weight=2), cost=column("y", weight=-1), capped=column("z", bounds=[-9, 9]))
    scores, logs = call(reward, x=[1, 3, math.nan, 1, 1], y=[1, 5, 1, math.nan, 1], z=[0, 1, 0, 0, math.nan])
    assert scores == [1, 2, 2 * (1 - 2) - 1, 2 - (5 + 4), 1 - 9]
    assert logs["unscored"] == 0.6


@pytest.mark.parametrize("is_remote", [False, True])
def test_the_sign_reaches_a_sum_within_a_sum_and_a_server(is_remote, serve):
    inner = {"kind": "sum", "part": {"a": column("x")}}
    part = {"model": serve(sidebranch.load(inner)).url} if is_remote else inner
    scores, _ = call(summed(cost=part | {"weight": -1}), x=[1, 4, math.nan])
    assert scores == [-1, -4, -7]


def test_a_given_floor_is_no_gain_for_a_penalty():
    reward = sidebranch.load({"kind": "sum", "part": {"a": column("x"), "b": column("y", weight=-1)}}, floor=-100)
    assert call(reward, x=[math.nan, 0], y=[0, math.nan])[0] == [-100, -100]


def test_a_failed_gate_is_closed_for_rewards_and_open_for_penalties():
    reward = summed(
        gate=column("g", weight=0),
        second=column("h", weight=0, only_if="gate"),
        gain=column("x", only_if="second"),
        cost=column("y", weight=-1, only_if="second"),
    )
    scores, _ = call(reward, g=[1, 0, math.nan, 1, None], h=[1, 1, 1, math.nan, 1], x=[10] * 5, y=[1] * 5)
    assert scores == [9, 0, -1, -1, None]


def test_a_part_of_weight_0_shows_its_score_and_decides_nothing():
    def held_out(x, **_):
        return [1 / value for value in x]

    reward = summed(right={"kind": "answer"}, watch={"kind": "function", "function": held_out, "weight": 0})
    with pytest.warns(UserWarning, match="the part watch, of weight 0, has no score for 1 of 3 rows"):
        scores, logs = call(reward, answer=["a", None, "a"], x=[2, 4, 0])
    assert (scores, logs) == ([1, None, 1], {"right": 1, "watch": 0.375, "unscored": 1 / 3, "warned": 1 / 3})
    unlabelled = summed(thinks={"kind": "reasoning"}, watch={"kind": "answer", "weight": 0})
    with pytest.warns(UserWarning, match="of weight 0"):
        [explanation] = unlabelled.explain("?", ["<think>a</think>"])
    assert (explanation.score, math.isnan(explanation.parts["watch"])) == (1, True)


def test_a_gates_threshold(checkpoint):
    reward = summed(gate=column("g", weight=0), gain=column("x", only_if="gate", above=0.1))
    assert call(reward, g=[0.1, 0.2], x=[5, 5])[0] == [0, 5]
    judge = {"kind": "judge", "model": checkpoint(head=False), "min_mass": 0, "choices": {"1": 1, "2": 5}}
    judge["criteria"], responses = {"a": "Good."}, tiny.WORDS
    own = sidebranch.load(judge).score("?", responses)
    assert 0 < (own > 3).sum() < len(own)
    gated = summed(gate=judge | {"weight": 0}, gain=column("x", only_if="gate"))
    assert gated.score("?", responses, columns={"x": [1] * len(own)}).tolist() == (own > 3).tolist()
    compare = {"kind": "compare", "model": checkpoint(head=False), "min_mass": 0}
    with pytest.raises(InputError, match="always above 0, so give a threshold"):
        summed(gate=compare, gain=column("x", only_if="gate"))
    with pytest.raises(InputError, match="needs only_if"):
        summed(gain=column("x", above=1))


def test_a_missing_truth_in_verl_leaves_the_other_parts():
    recipe = {"kind": "sum", "part": {"right": {"kind": "answer"}, "thinks": {"kind": "reasoning", "weight": 0.5}}}
    expected = {"score": 0.5, "reward/right": 0, "reward/thinks": 0.5, "unscored": 1}
    assert compute_score("", "<think>a</think>4", None, model=recipe) == expected


def test_a_blank_semantic_reference_is_a_missing_value(semantic):
    reward = sidebranch.load(semantic())
    assert reward(["?"] * 2, ["stone"] * 2, explanation=["stone", " \n"]) == pytest.approx([1, None])
    with pytest.raises(InputError, match="response 0: has no value in the column 'explanation'"):
        reward.score("?", ["stone"], columns={"explanation": [""]})


def test_a_clients_floor_reaches_a_served_sums_parts_and_spared_rows_are_not_counted(serve):
    server = serve(summed(a=column("x"), b=column("y")))
    assert call(sidebranch.load(server.url, floor=-100), x=[math.nan, -20], y=[1, 1])[0] == [-99, -19]
    gated = summed(gate=column("g", weight=0), far={"model": server.url, "only_if": "gate"})
    assert call(gated, g=[0, 1], x=[1, 1], y=[1, 1])[0] == [0, 2]
    assert server.metric("sidebranch_unscored_responses_total") == 1


def test_a_prompts_rows_share_a_request_so_that_a_parts_floor_can_be_below_them(checkpoint, serve):
    scalar = {"kind": "scalar", "model": checkpoint(), "max_length": 100}
    server = serve(summed(a=scalar), max_queue=4)
    sizes, score = [], server.engine.score
    server.engine.score = lambda call: sizes.append(len(call)) or score(call)
    sidebranch.load(server.url)([*"aaabbbccc"], ["yes"] * 9)
    assert sizes == [3, 3, 3]


def test_a_group_whose_data_is_at_fault_fares_alike(checkpoint):
    reward = sidebranch.load(checkpoint(), max_length=100)
    assert reward([LONG] * 3, ["a", "b", None]) == [None] * 3


def test_a_first_row_with_no_data_ends_no_run(checkpoint):
    parts = {"a": {"kind": "answer"}, "b": {"kind": "answer", "column": "unit"}, "c": {"kind": "reasoning"}}
    assert compute_score("", "<think>a</think>", None, model={"kind": "sum", "part": parts})["score"] == 1
    judge = {"kind": "judge", "model": checkpoint(head=False), "min_mass": 0, "criteria": {"a": "Good."}}
    judge["template"] = "{{ response }} {{ columns.references[30] }} {{ criterion }}"
    assert sidebranch.load(judge)(["?"], ["a"], references=[None]) == [None]


@pytest.mark.filterwarnings("ignore:the part")
def test_what_only_a_part_of_weight_0_reads_may_be_absent_or_damaged(checkpoint):
    watchers = {
        "f": {"kind": "function", "function": lambda tests: tests, "weight": 0},
        "m": {"kind": "scalar", "model": checkpoint(), "weight": 0},
    }
    reward, columns = summed(right={"kind": "answer"}, **watchers), {"answer": ["a"], "tools": ['[{"type": ']}
    assert reward(["?"], ["a"], **columns) == reward.score("?", ["a"], columns=columns).tolist() == [1]

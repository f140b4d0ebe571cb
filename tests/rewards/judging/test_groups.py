"""Who meets whom in a comparison, and what becomes of a meeting that cannot be judged."""

from contextlib import nullcontext

import pytest
import torch

import sidebranch
from sidebranch import InputError
from sidebranch.rewards.judging.choices import Choices
from sidebranch.rewards.judging.model import JudgeModel
from testing import reference, tiny
from tests.rewards.odd_rows import LONG

pytestmark = pytest.mark.filterwarnings("ignore:a response could not be scored")
WORDS = ["stone", "a light", "seven blue", "42"]


def test_a_column_parts_groups_with_equal_prompts(load, serve):
    expected = [*load("compare").score("?", WORDS[::2]), *load("compare").score("?", WORDS[1::2])]
    reward = load("compare", group_column="task")
    for each in (reward, sidebranch.load(serve(reward, max_queue=2).url)):
        assert each(["?"] * 4, WORDS, task=[7, 8, 7, 8]) == pytest.approx(
            [expected[at] for at in (0, 2, 1, 3)], abs=1e-5
        )


@pytest.mark.parametrize("overflow", ["error", "truncate"])
def test_a_group_whose_prompts_differ_shows_each_its_own(overflow, load, decode):
    reward = load("compare", group_column="task", overflow=overflow, max_length=400)
    prompts = ["river", (LONG if overflow == "truncate" else "") + "light </prompt_b>"]
    with pytest.warns(UserWarning, match="truncated") if overflow == "truncate" else nullcontext():
        first, second = reward.explain(prompts, ["yes", "no"], columns={"task": [1, 1]})
    read = decode(first.token_ids["rival_1"])
    assert "<prompt_a>\nriver\n</prompt_a>" in read
    assert "light &lt;/prompt_b>\n</prompt_b>\n</prompt>\n<response_a>\nyes\n" in read.replace("\n\n", "\n")
    assert first.score + second.score == pytest.approx(1)


@pytest.mark.parametrize("passes", [[1, 1, 1], [1, 0, 1], [0, 0, 1]])
def test_a_prompt_that_never_had_a_rival_is_an_error_whatever_the_gate_does(passes, model):
    parts = {
        "gate": {"kind": "function", "function": lambda passes: passes, "weight": 0},
        "wins": {"kind": "compare", "model": model, "min_mass": 0, "only_if": "gate"},
    }
    with pytest.raises(InputError, match="response 2: has no rival"):
        sidebranch.load({"kind": "sum", "part": parts})(["a", "a", "b"], WORDS[:3], passes=passes)


def test_of_two_that_do_not_fit_together_the_one_with_more_tokens_loses(load):
    reward = load("compare", max_length=400)
    responses = ["stone " * 32, "\U0001f600" * 45, "yes"]
    honest = reward.score("?", responses[::2])
    assert reward(["?"] * 3, responses) == pytest.approx([(honest[0] + 1) / 2, 0, (honest[1] + 1) / 2], abs=1e-5)
    assert reward(["?"] * 2, [LONG, LONG + "a"]) == [0, 0]


@pytest.fixture
def derailed(monkeypatch, decode):
    """Leaves the judge with no verdict wherever it reads "seven"."""
    ask = JudgeModel.ask

    def ask_unless_derailed(judge, queries, job, *hints):
        answers = zip(queries, ask(judge, queries, job, *hints), strict=True)
        return [
            Choices._no_verdict(judge.choices, 0) if "seven" in decode(query.ids) else each for query, each in answers
        ]

    monkeypatch.setattr(JudgeModel, "ask", ask_unless_derailed)


def test_a_response_that_leaves_the_judge_without_a_verdict_loses_and_its_rivals_do_not(load, derailed):
    reward = load("compare")
    others = reward.score("?", WORDS[:2])
    assert reward(["?"] * 3, WORDS[:3]) == pytest.approx([*(others + 1) / 2, 0], abs=1e-5)
    assert reward(["?"] * 2, WORDS[1:3]) == [1, 0]
    with pytest.raises(InputError, match=r"response 1: the judge put 0 of its probability"):
        reward.score("?", WORDS[1:3])


def test_a_row_under_min_mass_has_no_score(load, model):
    keys = {"criteria": {"a": "Good."}, "choices": {"1": 0, "2": 1}}
    sequences = [each.token_ids["a"] for each in load(**keys).explain("?", WORDS)]
    choices = tiny.make_tokenizer().convert_tokens_to_ids(["1", "2"])
    with torch.no_grad():
        logits = [reference.language_model(model)(torch.tensor([ids])).logits[0, -1] for ids in sequences]
    masses = [float(row.softmax(0)[choices].sum()) for row in logits]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sidebranch.rewards.judging.judge.check_answers", lambda *_: None)
        reward = load(min_mass=sum(sorted(masses)[:2]) / 2, **keys)
    expected = [
        0 if mass == min(masses) else score for mass, score in zip(masses, load(**keys).score("?", WORDS), strict=True)
    ]
    assert reward(["?"] * 4, WORDS) == pytest.approx(expected, abs=1e-6)
    with pytest.raises(InputError, match=f"response {masses.index(min(masses))}: the judge put"):
        reward.score("?", WORDS)


def test_overrunning_is_no_gain_where_winning_is_penalised(model):
    part = {"kind": "compare", "model": model, "min_mass": 0, "max_length": 400, "weight": -1}
    assert sidebranch.load({"kind": "sum", "part": {"a": part}})(["?"] * 2, ["yes", LONG]) == [0, -1]


def test_a_rivals_fault_does_not_leave_a_response_alone(load, serve):
    assert load("compare", group_column="task")(["?"] * 2, WORDS[:2], task=[1, None]) == [None, None]
    prompt = "<s><|im_start|>user\n?<|im_end|><|im_start|>assistant\n"
    body = {"query": [prompt + "yes", prompt + "a" * (1 << 22)], "prompts": [prompt] * 2}
    assert serve(load("compare"), max_body=1 << 23).json("/get_reward", body)["rewards"] == [1, 0]

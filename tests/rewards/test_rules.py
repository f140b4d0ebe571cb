import numpy as np
import pytest
import torch

import sidebranch
from sidebranch import InputError
from testing import tiny


@pytest.fixture
def load(tmp_path):
    return lambda kind, **settings: sidebranch.load(tiny.write_recipe(tmp_path / "rule.toml", kind=kind, **settings))


SAME = [
    *[("B", given) for given in ("b", " B\n", "(b)", "[B]", "B)", "B.", "**B**", "(B).", "$\\boxed{B}$")],
    *[(42, given) for given in ("42", "42.0", "+42", "42.", "4.2e1", "(42)", "84/2")],
    *[("(b)", "B"), ("42.00", "42"), (0.1, "0.10"), (0.5, ".5"), (1000, "1,000"), (-3, "\N{MINUS SIGN}3"), (0, "-0")],
    *[("New York", "new  york."), ("Straße", "STRASSE"), ("café", "cafe\u0301"), (True, "true"), (np.int64(7), "7")],
    ("<answer>7</answer>", "7"),
    *[("a long answer " * 20, "A  long\nanswer " * 20), (42, "** $" + " " * 200 + "42 $ **")],
]
DIFFERENT = [
    *[("B", given) for given in ("", "A", "A or B", "B, C", "(b) (c)", "not B", "BB")],
    *[
        (42, given)
        for given in ("42.1", "-42", "4 2", "4,2", "42 or 43", "42%", "nan", "1e999999999", "9" * 10**5, "1/0")
    ],
    *[(2**53, str(2**53 + 1)), ("1/3", "0.333"), ("(1, 2)", "[1, 2]"), ("(1,234)", "1234"), (22, "2²"), (100, "0,100")],
]


def test_answers_match_as_a_person_would_mark_them(load):
    reward = load("answer", tag="answer")
    for cases, mark in ((SAME, 1), (DIFFERENT, 0)):
        responses = [f"so <answer>{given}</answer>" for _, given in cases]
        scores = reward.score("?", responses, columns={"answer": [expected for expected, _ in cases]})
        assert [case for case, score in zip(cases, scores, strict=True) if score != mark] == []


def test_several_answers_or_none_earn_nothing(load):
    one = "<answer>B</answer>"
    responses = [one, "B", f"<answer>A</answer>{one}", one * 2, f"<answer>A {one}", "<answer>B", "</answer>B<answer>"]
    columns = {"gold": ["B"] * 7}
    assert (
        load("answer", column="gold", tag="<answer>").score("?", responses, columns=columns).tolist() == [1] + [0] * 6
    )
    assert load("answer", column="gold").score("?", responses, columns=columns).tolist() == [1, 1] + [0] * 5


def test_structure_wants_each_tag_once_closed_and_in_order(load):
    right = ["<a>1</a><b>2</b>", "so <a></a>\n<c> <b>2</b> done"]
    wrong = ["", "<a>1</a>", "<b>2</b><a>1</a>", "<a>1<b>2</b>", "<a><b>2</b></a>", "<a><b></a></b>", right[0] + "<b>"]
    assert load("structure", tags=["a", "b"]).score("?", right + wrong).tolist() == [1] * 2 + [0] * 7


def test_reasoning_wants_more_than_white_space_even_where_trl_has_parsed_it(load):
    parsed = [{"role": "assistant", "reasoning_content": "hm", "content": "4"}]
    from_a_tool = [{"role": "assistant", "content": "4"}, {"role": "tool", "content": "<think>hm</think>"}]
    responses = ["<think>hm</think>", parsed, "<think> \n\u3000</think>", "<think>hm", "hm", from_a_tool]
    assert load("reasoning").score("?", responses).tolist() == [1, 1, 0, 0, 0, 0]


ANSWER, BOTH = {"kind": "answer"}, {"kind": "structure", "tags": ["think", "answer"]}
OPENED = "Add them.\nAssistant: <think>\n"


@pytest.mark.parametrize(
    ("settings", "prompt", "response", "mark"),
    [
        (ANSWER, "?", "<think>Maybe <answer>12</answer>.</think>No idea.", 0),
        (ANSWER, "?", "<think>Maybe <answer>12</answer>, or", 0),
        (ANSWER, "?", "<think>a</think><answer>12</answer><think>Or not", 1),
        (ANSWER, "?", "<think>Is it <answer>11</answer>? No.</think><answer>12</answer>", 1),
        (ANSWER, "?", "<think>Five and seven.</think>\n\\boxed{12}", 1),
        (ANSWER, "?", "<think>11</think>11<think>No.</think>12", 0),
        (ANSWER, "?", "Five and seven.</think>\n\n12", 1),
        (ANSWER, OPENED, "<answer>12</answer>", 0),
        (ANSWER | {"prefilled": True}, "?", "12", 0),
        (ANSWER, "?", [{"role": "assistant", "content": "No idea.", "reasoning": "<answer>12</answer>"}], 0),
        (ANSWER, "?", [{"role": "assistant", "content": [{"type": "text", "text": "12"}], "thinking": "11"}], 1),
        (BOTH, OPENED, "Five and seven.</think><answer>12</answer>", 1),
        (BOTH, "?", "Five and seven.</think><answer>12</answer>", 0),
        (BOTH | {"prefilled": True}, "?", "Five and seven.</think><answer>12</answer>", 1),
        (BOTH, "?", "<think>I will write <answer>12</answer>.</think><answer>12</answer>", 1),
        (BOTH, "?", "<think>I will write <answer>12</answer>.</think>", 0),
        ({"kind": "reasoning", "prefilled": True}, "?", "Five and seven.</think>12", 1),
        ({"kind": "reasoning", "prefilled": True}, "?", "\n</think>12", 0),
        *[
            ({"kind": "reasoning"}, "?", [{"role": "assistant", "content": "12", field: "Five and seven."}], 1)
            for field in ("reasoning_content", "reasoning", "thinking")
        ],
    ],
)
def test_the_answer_is_what_follows_the_reasoning(settings, prompt, response, mark, load):
    assert load(**settings).score(prompt, [response], columns={"answer": [12]}).tolist() == [mark]


def test_any_item_of_a_list_is_a_right_answer(load):
    answers = [["Chennai", "Madras"], np.array(["Chennai", "Madras"]), (1, None, 2.5), ["Chennai", ""]]
    scores = load("answer").score("?", ["madras", "Delhi", "5/2", ""], columns={"answer": answers})
    assert scores.tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize("gap", [None, np.nan, [], [None]])
def test_a_row_with_no_answer_gets_none_from_trls_call_and_an_error_from_score(gap, load):
    reward, answers = load("answer"), [1, gap, 4]
    assert reward(prompts=["?"] * 3, completions=["1", "2", "3"], answer=answers) == [1, None, 0]
    assert reward(prompts=["?"], completions=["1"], answer=[gap]) == [None]
    with pytest.raises(InputError, match="response 1: has no value in the column 'answer'"):
        reward.score("?", ["1", "2", "3"], columns={"answer": answers})


def test_a_part_with_no_value_adds_nothing_to_its_sum(load):
    parts = {"a": {"kind": "answer", "weight": 2}, "b": {"kind": "answer", "column": "other"}}
    logged, columns = {}, {"answer": [1, None, 1, None], "other": [1, 1, None, None]}
    scores = load("sum", part=parts)(["?"] * 4, ["1"] * 4, log_metric=logged.__setitem__, **columns)
    assert scores == [3, 1, 2, None]
    assert list(logged.values()) == [2, 1, 0.75]  # The last is the share of rows that lack a part.


def test_output_that_would_make_a_pattern_backtrack_is_marked(load):
    """Quadratic work on these would take hours."""
    size = 1_000_000
    responses = [
        "<answer>" * size,
        "<" * size,
        *(f"<answer>{piece * size}x</answer>" for piece in ("(", "1", " ", "$", "1,")),
    ]
    for reward in (load("answer"), load("structure", tags=["answer", "b"]), load("reasoning")):
        assert not reward.score("?", responses, columns={"answer": [1] * 7}).any()


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({}, "needs the column 'answer', but got none"),
        ({"solution": [1, 2]}, "needs the column 'answer', but got 'solution'"),
        ({"answer": [1]}, "column 'answer' must be a list with one value for each of 2"),
        ({"answer": "12"}, "column 'answer' must be a list"),
        ({"answer": [1, " "]}, "response 1: has no value in the column 'answer'"),
        ({"answer": [1, [[2]]]}, "response 1: its column 'answer' must hold text, a number, or a list of those"),
    ],
)
def test_a_wrong_column_is_named_in_either_form_of_call(columns, cause, load):
    with pytest.raises(InputError, match=cause):
        load("answer").score("?", ["1", "2"], columns=columns)
    is_rows = cause.startswith("response")
    with (
        pytest.warns(UserWarning, match=cause.partition(": ")[2]) if is_rows else pytest.raises(InputError, match=cause)
    ):
        assert load("answer")(prompts=["?"] * 2, completions=["1", "2"], trainer_state=object(), **columns) == [1, None]


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("structure", {}, "needs tags"),
        ("structure", {"tags": ["a", "a"]}, "different names"),
        ("reasoning", {"tag": "<a></a>"}, "cannot name a tag"),
        ("answer", {"model": "m"}, "unknown key 'model'"),
        ("answer", {"weight": 2}, "unknown key 'weight'"),
    ],
)
def test_a_wrong_rule_is_refused(kind, settings, cause, load):
    with pytest.raises(InputError, match=cause):
        load(kind, **settings)


@pytest.mark.parametrize("column", [np.array([0.1, 123.4], np.float32), torch.tensor([0.1, 123.4])])
def test_a_float32_answer_is_the_number_that_it_prints_as(column, load):
    assert load("answer").score("?", ["0.1", "123.4"], columns={"answer": column}).tolist() == [1, 1]


def test_the_templated_option_reaches_a_rule_in_a_sum(load):
    reward = load("sum", templated=True, part={"right": {"kind": "answer"}})
    assert reward.score("?", ["42<|im_end|>", "41<|im_end|>"], columns={"answer": [42, 42]}).tolist() == [1, 0]

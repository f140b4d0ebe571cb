"""A record's rubric is read with its weights, or refused."""

import json

import pytest

from sidebranch import InputError
from sidebranch.rewards.judging.criteria import check_rubric, read_cell

DATE, INSULT = "It gives a date.", "It insults the reader."


def forms(rubric):
    """A cell holds objects, each object's JSON, or the whole list's."""
    return tuple(rubric), tuple(map(json.dumps, rubric)), json.dumps(rubric)


@pytest.mark.parametrize(
    "rubric",
    [
        [{"score": 4, "criterion": DATE}, {"score": -3, "criterion": INSULT}],
        [{"criteria": DATE, "weight": 4}, {"criteria": INSULT, "weight": "-3"}],
        [{"level": 2, "text": DATE, "points": 4, "score": 0}, {"id": 7, "text": INSULT, "points": -3, "children": []}],
        [{"text": DATE, "points": 4, "metadata": {"score": 0.9}}, {"text": INSULT, "points": -3}],
    ],
)
def test_weights_and_texts_are_read_under_each_known_key(rubric):
    for cell in forms(rubric):
        assert [(each.text, each.points) for each in read_cell(cell)] == [(DATE, 4), (INSULT, -3)]


@pytest.mark.parametrize("field", [{"id": 3}, {"Index": 3}, {"rubric_id": "3"}, {"itemId": 3}, {"required": True}])
def test_an_id_or_an_index_is_no_weight(field):
    for cell in forms([field | {"criterion": DATE}]):
        assert [(each.text, each.points) for each in read_cell(cell)] == [(DATE, 1)]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"importance": -3}, "number under 'importance'"),
        ({"valid": "0.5", "points": None}, "number under 'valid'"),
        ({"weight": 1, "sub_tasks": [{"requirements": DATE, "weight": 3}]}, "more criteria under 'sub_tasks'"),
        ({"parts": [{"text": DATE, "points": 3}]}, "more criteria under 'parts'"),
        ({"metadata": {"weight": -3}}, "more criteria under 'metadata'"),
        ({"criteria": [DATE, INSULT]}, "more criteria under 'criteria'"),
    ],
)
def test_an_unknown_weight_or_a_tree_is_refused(fields, cause):
    for cell in forms([fields | {"description": "All is done."}]):
        with pytest.raises(InputError, match=cause):
            read_cell(cell)


def test_points_whose_terms_overflow_are_refused():
    check_rubric(read_cell(({"text": DATE, "points": 1e-3}, {"text": INSULT, "points": -1e6})))
    with pytest.raises(InputError, match="overflow"):
        check_rubric(read_cell(({"text": DATE, "points": 1e-30}, {"text": INSULT, "points": -1e30})))

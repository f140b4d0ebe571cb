"""A record's rubric is read with its weights, or refused."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidebranch import InputError
from sidebranch.rewards.judging.criteria import check_rubric, read_cell, terms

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
        ({"sub_tasks": {"date": DATE}}, "more criteria under 'sub_tasks'"),
        ({"parts": [{"text": DATE, "points": 3}]}, "more criteria under 'parts'"),
        ({"metadata": {"weight": -3}}, "more criteria under 'metadata'"),
        ({"criteria": [DATE], "children": [INSULT]}, "under both 'criteria' and 'children'"),
        ({"children": [DATE, {"weight": 2}]}, r"criterion_0.children\[1\]: needs the criterion's text"),
        ({"children": [{"text": INSULT, "points": -1}]}, "criterion_0: has no criterion with positive points"),
        ({"points": -1, "children": [DATE, {"text": INSULT, "points": -1}]}, "negative points, and so does"),
        ({"children": [{"children": [DATE] * 200}] * 2}, "more than 256 criteria at its leaves"),
    ],
)
def test_an_unknown_weight_or_a_malformed_tree_is_refused(fields, cause):
    for cell in forms([fields | {"description": "All is done."}]):
        with pytest.raises(InputError, match=cause):
            read_cell(cell)


def test_points_whose_terms_overflow_are_refused():
    check_rubric(read_cell(({"text": DATE, "points": 1e-3}, {"text": INSULT, "points": -1e6})))
    with pytest.raises(InputError, match="overflow"):
        check_rubric(read_cell(({"text": DATE, "points": 1e-30}, {"text": INSULT, "points": -1e30})))


def siblings(nodes):
    """Lists of nodes whose first has a positive weight. Any other may be a fault, if it holds none."""

    def weigh(node, weight):
        return node | {"weight": abs(weight) if '"weight": -' in json.dumps(node) else weight}

    others = st.lists(st.builds(weigh, nodes, st.integers(-4, 4)), max_size=3)
    return st.builds(lambda first, rest: [first, *rest], st.builds(weigh, nodes, st.integers(1, 9)), others)


# A leaf's text is the judge's verdict on it.
LEAVES = st.builds(lambda verdict: {"requirements": str(verdict), "sub_tasks": []}, st.floats(0, 1))
TREES = st.recursive(LEAVES, lambda nodes: siblings(nodes).map(lambda found: {"sub_tasks": found}), max_leaves=12)


@given(siblings(TREES))
def test_a_node_is_the_weighted_mean_of_its_children(nodes):
    def mean(children):
        values = [mean(node["sub_tasks"]) if node["sub_tasks"] else float(node["requirements"]) for node in children]
        total = sum(node["weight"] * value for node, value in zip(children, values, strict=True))
        return total / sum(node["weight"] for node in children if node["weight"] > 0)

    for cell in (*forms(nodes), {"criteria": nodes}, {"weight": 7, "children": json.dumps(nodes)}):
        rubric = read_cell(cell)
        assert terms(rubric, [float(each.text) for each in rubric]).sum() == pytest.approx(mean(nodes))
        assert [each.name for each in rubric] == [f"criterion_{index}" for index in range(len(rubric))]

import pytest
from hypothesis import given

from sidebranch.planning.request import Readout, Request
from sidebranch.planning.tree import build_tree
from testing.reference import distinct_tokens
from tests.planning.strategies import ints, jobs, states_of


def tree_of(*sequences):
    return build_tree(states_of(Request(ints(tokens), Readout.HEAD, [], prompt) for tokens, prompt in sequences))


@given(jobs)
def test_each_distinct_prefix_is_computed_by_exactly_one_branch(job):
    branches = build_tree(states_of(job))
    computed = [tuple(branch.keys[: end + 1]) for branch in branches for end in range(branch.fork, len(branch.keys))]
    assert len(computed) == len(set(computed)) == distinct_tokens(request.tokens.tolist() for request in job)


@given(jobs)
def test_each_position_is_read_once_by_the_branch_that_computes_it(job):
    states = states_of(job)
    reads = [(branch, read) for branch in build_tree(states) for read in branch.reads]
    assert all(branch.fork <= read.positions[0] <= read.positions[-1] < len(branch.keys) for branch, read in reads)
    for state in states:
        numbers = [number for _, read in reads if read.state is state for number in range(read.first, read.last)]
        assert sorted(numbers) == list(range(len(state.request.positions)))


def test_only_prompts_and_shared_tokens_are_kept():
    branches = tree_of(([1, 2, 3, 4, 5], 2), ([1, 2, 3, 9, 9], 2), ([7, 7, 7, 7], 1))
    assert [(branch.fork, branch.keep) for branch in branches] == [(0, 3), (3, 3), (0, 1)]


def test_a_nodes_children_come_in_the_order_in_which_they_were_given():
    branches = tree_of(([9, 5], 0), ([2, 2], 0), ([9, 1], 0), ([4], 0))
    assert [branch.keys.tolist() for branch in branches] == [[9, 5], [9, 1], [2, 2], [4]]


@pytest.mark.parametrize(
    ("readout", "positions", "cause"),
    [(Readout.HEAD, [2], "cannot read"), (Readout.HEAD, [1, 0], "ascend"), (Readout.LOG_PROB, [0], "one target")],
)
def test_a_request_that_makes_no_sense_is_refused(readout, positions, cause):
    with pytest.raises(ValueError, match=cause):
        Request(ints([1, 2]), readout, positions)

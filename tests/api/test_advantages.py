import numpy as np
import pytest
import torch

from sidebranch import InputError, advantages


@pytest.mark.parametrize(
    "groups",
    [
        list("abacb"),
        torch.tensor([0, 1, 0, 2, 1]),
        [[{"content": text}] for text in "abacb"],
        [{"ids": torch.tensor([first, 7]), "name": float("nan")} for first in (0, 1, 0, 2, 1)],
    ],
)
def test_groups_need_not_be_neighbours_and_one_alone_or_all_equal_give_zero(groups):
    spread = 1 / (2**0.5 + 1e-4)
    np.testing.assert_allclose(advantages([1, 0.1, 3, 9, 0.1], groups), [-spread, 0, spread, 0, 0], rtol=1e-6)


def test_equal_labels_are_one_group_whatever_the_order_of_their_keys():
    groups = [(7, [{"role": "user", "content": "a"}]), (7, [{"content": "a", "role": "user"}])]
    np.testing.assert_array_equal(advantages([1, 3], groups), advantages([1, 3], [0, 0]))


def test_no_scores_give_no_advantages():
    assert advantages([], []).shape == (0,)


@pytest.mark.parametrize(
    ("scores", "groups", "cause"),
    [
        ([1, 2], [0], "one label for each score"),
        ([1, 2], 2, "groups must be a list"),
        ([1, None], [0, 0], "score 1 is not a finite"),
        ([1, "x"], [0, 0], "list of numbers"),
    ],
)
def test_bad_input_is_refused(scores, groups, cause):
    with pytest.raises(InputError, match=cause):
        advantages(scores, groups)

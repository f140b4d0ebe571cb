import numpy as np
import pytest

from sidebranch.benchmark.tolerances import within, within_baseline_error

EXACT = np.array([1.0, -2.0, 3.0])


def test_twice_the_baselines_error_is_allowed_and_no_more():
    theirs = EXACT + np.array([0.01, -0.02, 0])
    assert within_baseline_error(EXACT + 0.039, EXACT, theirs).holds
    assert not within_baseline_error(EXACT + np.array([0, 0, 0.041]), EXACT, theirs).holds


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_score_that_is_not_finite_fails_and_the_baselines_excuses_nothing(value):
    broken = np.array([1.0, value, 3.0])
    assert not within([EXACT, broken], EXACT).holds
    assert not within_baseline_error(broken, EXACT, broken).holds
    assert not within_baseline_error(EXACT + 0.01, EXACT, broken).holds


@pytest.mark.parametrize(("scores", "expected"), [([], []), ([1.0], [1.0, 1.0]), ([[1.0], [1.0]], [1.0, 1.0])])
def test_missing_scores_are_an_error(scores, expected):
    with pytest.raises(ValueError, match="cannot compare"):
        within(scores, expected)


def test_a_requirement_that_fails_says_by_how_much():
    with pytest.raises(AssertionError, match=r"differ by 1\.0e-03, and 1\.0e-04 is allowed"):
        within(EXACT + 0.01, EXACT, per=10).require()

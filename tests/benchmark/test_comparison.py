from dataclasses import replace

import pytest

from sidebranch.benchmark.comparison import Comparison, Rounds, SpeedUp, compare


def test_the_sides_alternate_with_a_reset_before_each_round():
    calls = []
    comparison = compare(
        lambda: calls.append("ours"), {"a": lambda: calls.append("a")}, 2, lambda: calls.append("reset")
    )
    assert calls == ["reset", "ours", "a"] * 2
    assert len(comparison.ours.seconds) == len(comparison.baselines["a"].seconds) == 2


def test_a_speed_up_is_over_the_fastest_baseline_round_by_round():
    times = {"slow": [9, 18, 36], "fast": [2, 6, 4], "once": [5]}
    comparison = Comparison(Rounds(seconds=[1, 2, 4]), {name: Rounds(seconds=each) for name, each in times.items()})
    assert comparison.speed_up() == SpeedUp(2, 1, 3)
    assert comparison.speed_up(["slow"]) == SpeedUp(9, 9, 9)
    assert comparison.speed_up(["once"]) == SpeedUp(2.5, 1.25, 5)


@pytest.mark.parametrize(("ours", "theirs", "holds"), [(1, 1, True), (1.001, 1, False), (1, 1.001, False)])
def test_in_float32_every_round_of_both_sides_must_agree(ours, theirs, holds):
    assert Comparison(Rounds([[1], [ours]]), {"a": Rounds([[1], [theirs]])}).agreement().holds == holds


def test_in_16_bits_our_error_may_be_twice_that_of_the_named_baselines():
    comparison = Comparison(Rounds([[1.03]]), {"close": Rounds([[1.01]]), "far": Rounds([[1.02]])}, exact=[1])
    assert comparison.agreement().holds
    assert not comparison.agreement(names=["close"]).holds
    assert not replace(comparison, ours=Rounds([[1.03], [1.05]])).agreement().holds

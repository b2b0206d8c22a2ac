"""The one definition of a rising, exploded and diverged loss."""

import math

import pytest

from detsan.divergence import LossTrend


def trend_of(*losses, usual=None):
    trend = LossTrend(usual)
    for loss in losses:
        trend.add(loss)
    return trend


def state(trend):
    return trend.is_rising, trend.is_spike, trend.has_exploded, trend.has_diverged


def test_the_first_loss_is_the_usual_one_however_large():
    assert state(trend_of()) == (False, False, False, False)
    trend = trend_of(5e4)
    assert (trend.usual, state(trend)) == (5e4, (False, False, False, False))


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (6.0, (False, False, False, False)),
        (6.1, (True, False, False, False)),
        (19.9, (True, False, False, False)),
        (20.0, (True, True, False, False)),
        (200.0, (True, True, False, False)),
        (201.0, (True, True, True, False)),
        (-201.0, (False, True, True, False)),
        (math.inf, (True, True, True, False)),
        (math.nan, (True, True, True, False)),
    ],
)
def test_one_loss_is_compared_with_the_usual_loss(loss, expected):
    assert state(trend_of(2.0, loss)) == expected


@pytest.mark.parametrize("huge", [1e3, math.nan])
def test_six_exploded_losses_in_a_row_are_divergence(huge):
    assert not trend_of(2.0, *[huge] * 5).has_diverged
    assert trend_of(2.0, *[huge] * 6).has_diverged


def test_a_normal_loss_restarts_the_count():
    trend = trend_of(2.0, *[1e3] * 5, 2.0, *[1e3] * 5)
    assert (trend.exploded_steps, trend.has_diverged) == (5, False)


def test_the_usual_loss_follows_training_and_leaves_out_spikes():
    assert trend_of(2.0, 50.0, math.nan, 1e9).usual == 2.0
    assert trend_of(900.0, *[3.0] * 1000).usual == pytest.approx(3.0, rel=1e-3)


def test_a_loss_near_zero_may_grow_a_lot_and_still_be_small():
    assert not trend_of(1e-4, *[0.5] * 10).is_spike


def test_a_nan_in_the_first_step_does_not_become_the_usual_loss():
    trend = trend_of(math.nan, 2.0)
    assert (trend.usual, trend.exploded_steps) == (2.0, 0)


def test_a_resumed_run_compares_with_the_saved_usual_loss():
    assert trend_of(1e3, usual=2.0).has_exploded


def test_a_loss_that_explodes_repeatedly_is_unstable_even_if_it_comes_back():
    assert trend_of(2.0, 1e3, 2.0, 1e3, 2.0, 1e3).is_unstable
    assert trend_of(2.0, 1e6, 1e6).is_unstable


def test_a_hard_batch_now_and_then_is_not_unstable():
    assert not any(trend_of(2.0, *([1e9, 2.0, 2.0, 2.0] * 4)[:n]).is_unstable for n in range(17))

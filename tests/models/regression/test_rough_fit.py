"""Responses and predictors whose size would cost a plain fit its digits."""

import numpy as np
import pytest
import statsmodels.api as sm
from oracles import line

import postbayes as pb
from postbayes._engines import modes
from postbayes._engines.target import Target

CALIBRATED = pb.Gibbs(pb.losses.Log())


def test_a_timestamp_predictor_and_a_response_that_float32_would_flatten():
    table = line().assign(x=lambda t: np.round(1000 * t.x))
    near = pb.fit("y ~ x", table, seed=0)
    far = pb.fit("y ~ x", table.assign(x=table.x + 1.7e12, y=table.y + 1e8), seed=0)

    np.testing.assert_allclose(far.draws["x"], near.draws["x"], rtol=1e-4)
    np.testing.assert_allclose(
        far.predict({"x": [1.7e12 + 5]})["mean"] - 1e8, near.predict({"x": [5]})["mean"], atol=1e-4
    )


@pytest.mark.parametrize("update", [CALIBRATED, pb.Bootstrap()], ids=repr)
def test_a_huge_constant_in_the_response_changes_nothing(update):
    far = line().assign(x=lambda t: 1.0 * (t.x > 0), y=lambda t: 1e12 + t.y / 10)
    shifted, expected = (
        pb.fit("y ~ x", variant, update, seed=0).draws for variant in (far, far.assign(y=far.y - 1e12))
    )
    for name in ("x", "sigma"):
        assert abs(shifted[name].mean() - expected[name].mean()) < 0.1 * expected[name].std()
        assert shifted[name].std() == pytest.approx(expected[name].std(), rel=0.07)


def test_noise_far_below_the_spread_of_the_response_is_not_taken_for_an_exact_fit():
    table = line()
    scale = np.sqrt(sm.OLS(table.y, sm.add_constant(table.x)).fit().scale)
    posterior = pb.fit("y ~ x", table.assign(y=table.y + 1e11 * table.x), seed=0)
    assert posterior.draws["sigma"].mean() == pytest.approx(scale, rel=0.015)


def test_a_search_that_rounding_stalls_has_converged():
    y = 1e12 + np.random.default_rng(0).normal(0, 0.1, 50)
    mode = modes.find_mode(Staircase(y), np.array([0.3]))
    assert mode.is_maximum
    assert mode.theta[0] / 10 == pytest.approx(np.mean(y - 1e12), abs=2e-4)


class Staircase(Target):
    y: np.ndarray

    def __call__(self, theta):
        return -50 * ((self.y - (1e12 + theta[0] / 10)) ** 2).sum()

    @property
    def cost(self):
        return self.y.size

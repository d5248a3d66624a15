"""The two batched optimisers, on functions whose maxima are known."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose

from postbayes._engines import bfgs, modes, newton

pytestmark = pytest.mark.quick

SHIFTS = np.linspace(-2, 2, 20)[:, None]


def rosenbrock(which, points):
    """Minus Rosenbrock's function, moved so that its maximum is at 1 + shift. It is not concave."""
    x, y = (points - SHIFTS[which]).T
    gradient = np.column_stack([400 * x * (y - x**2) + 2 * (1 - x), -200 * (y - x**2)])
    curvature = np.array([[1200 * x**2 - 400 * y + 2, -400 * x], [-400 * x, 200 + 0 * x]]).T
    return -100 * (y - x**2) ** 2 - (1 - x) ** 2, gradient, curvature


def is_short(point, move, gradient):
    return np.abs(move).max(axis=1) < 1e-8


def test_newton_finds_each_maximum_as_it_would_alone():
    starts = np.tile([-1.2, 1.0], (20, 1))
    together = newton.maximise(rosenbrock, starts, is_short, max_steps=100)
    alone = newton.maximise(rosenbrock, starts[:1], is_short, max_steps=100)

    assert together.has_converged.all()
    assert_allclose(together.point, 1 + SHIFTS + [0, 0], atol=1e-7)
    assert_allclose(alone.point[0], together.point[0], atol=1e-7)


def test_newton_backtracks_into_the_domain_and_says_which_searches_failed():
    def log_minus_line(which, x):
        """log x − a x has its maximum at 1 / a, and none if a is 0."""
        slope = np.array([[2.0], [0.0], [2.0]])[which]
        value = np.where(x > 0, np.log(x) - slope * x, -np.inf)
        return value[:, 0], 1 / x - slope, 1 / x[..., None] ** 2

    end = newton.maximise(log_minus_line, np.array([[30.0], [1.0], [-1.0]]), is_short, max_steps=30)

    assert end.has_converged.tolist() == [True, False, False]
    assert end.point[0, 0] == pytest.approx(0.5)
    assert end.step[1, 0] > 1e6
    assert end.value[2] == -np.inf


def test_bfgs_crosses_kinks_to_each_weighted_median():
    rng = np.random.default_rng(0)
    y, weights = rng.normal(size=31), rng.exponential(size=(10, 31))

    def absolute(which, x):
        return -np.sum(weights[which] * np.abs(y - x), axis=1), np.vecdot(weights[which], np.sign(y - x))[
            :, None
        ]

    maxima = bfgs.maximise(absolute, np.full((10, 1), 3.0), smooth=False)

    assert maxima.has_converged.all()
    medians = [np.quantile(y, 0.5, weights=row, method="inverted_cdf") for row in weights]
    assert_allclose(maxima.point[:, 0], medians, atol=1e-6)


@dataclass
class Absolute:
    """A sum of kinked terms that gives the curvature of its expectation, as a table in partitions does."""

    y: np.ndarray


@modes.derivatives.register
def _(target: Absolute, theta):
    residuals = target.y - theta
    return -np.abs(residuals).sum(), np.sign(residuals).sum(keepdims=True), np.array([[0.8 * residuals.size]])


def test_a_least_gain_ends_the_search_among_kinks():
    y = np.random.default_rng(0).normal(size=10_001)

    mode = modes.find_mode(Absolute(y), np.array([1.5]), min_gain=0.01)

    assert mode.is_maximum
    assert abs(mode.theta[0] - np.median(y)) < 0.15 * 1.25 / 100  # In standard errors.

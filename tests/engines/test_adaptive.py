"""The adaptive sampler and the differences that find its start, on targets with known moments."""

import jax.numpy as jnp
import numpy as np
import pytest

from postbayes._engines import adaptive, differences
from postbayes._engines.convergence import diagnose
from postbayes._engines.modes import find_mode
from postbayes._engines.runtime.compiling import float64
from postbayes._engines.runtime.progress import Progress
from postbayes._engines.target import Target

pytestmark = pytest.mark.quick


def funnel(points):
    """exp(a) is half-Normal, b given a has the sd 1 / (1 + 3 exp(a)), and the rest are N(b / 10, 1)."""
    a, b, rest = points[:, 0], points[:, 1], points[:, 2:]
    precision = 1 + 3 * np.exp(a)
    return (
        a
        - np.exp(2 * a) / 2
        + np.log(precision)
        - (precision * b) ** 2 / 2
        - np.sum((rest.T - b / 10) ** 2, 0) / 2
    )


def test_differences_of_a_cubic():
    point = np.array([1.0, 2.0])
    value, gradient, curvature = differences.derivatives(
        lambda p: p[:, 0] ** 2 * p[:, 1], point, np.full(2, 0.01)
    )
    assert value == 2
    np.testing.assert_allclose(gradient, [4, 1])
    np.testing.assert_allclose(curvature, [[-4, -2], [-2, 0]], atol=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_a_funnel_is_sampled_exactly(seed):
    mode, rng = differences.find_mode(funnel, np.ones(6)), np.random.default_rng(seed)
    sampler = adaptive.Sampler(lambda points, tick: (funnel(points), points), mode, 2, rng)
    sampler.adapt()
    theta = sampler.sample(4000, Progress(False)).theta.reshape(-1, 6)
    sd = np.exp(theta[:, 0])
    # With about 10,000 effective draws, each tolerance is four Monte Carlo errors.
    assert sd.mean() == pytest.approx(np.sqrt(2 / np.pi), abs=0.025)
    assert np.mean(sd < 0.0627) == pytest.approx(0.05, abs=0.009)
    assert np.std(theta[:, 1] * (1 + 3 * sd)) == pytest.approx(1, abs=0.03)
    np.testing.assert_allclose(np.std(theta[:, 2:].T - theta[:, 1] / 10, axis=1), 1, atol=0.03)


class RareLevel(Target):
    """Standard Normals, but for the last: the log rate of a level with no events, under a Normal(0, 8) prior."""

    def __call__(self, theta):
        return -jnp.sum(theta[:-1] ** 2) / 2 - theta[-1] ** 2 / 128 - 3 * jnp.exp(theta[-1])

    @property
    def cost(self):
        return 6


def test_the_one_skewed_coordinate_of_a_target_is_found_and_drawn_as_quadrature_says():
    with float64():
        sampler = adaptive.fit_sampler(
            RareLevel(), find_mode(RareLevel(), np.zeros(6)), np.random.default_rng(0)
        )
        theta = sampler.sample(2000, Progress(False)).theta
    grid = np.linspace(-50, 5, 5000)
    mean = np.average(grid, weights=np.exp(-(grid**2) / 128 - 3 * np.exp(grid)))
    errors = theta.std(axis=(0, 1)) / np.sqrt(diagnose(theta).ess_bulk)
    assert (np.abs(theta.mean(axis=(0, 1)) - [0, 0, 0, 0, 0, mean]) < 4 * errors).all()

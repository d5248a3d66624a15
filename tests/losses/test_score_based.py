"""Stein, score matching and the discrete Fisher divergence, against their authors' code and exact arithmetic."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

from postbayes import losses
from postbayes._engines.runtime.compiling import compiled

TINY = np.array([-0.8, 0.3, 0.9, 1.1, 1.6, 2.2, 10])


def values(loss, make, y, *parameters):
    """Each row's loss under `make(*parameters)`."""
    return compiled(lambda rows, given: loss(make(*given), rows))(y, parameters)


@pytest.mark.parametrize(
    ("robust", "quadratic"),
    [
        (False, (4.0157805385, -11.8283709919, 19.580418961)),
        (True, (1.7562597938, -3.6225335825, 2.1613507826)),
    ],
)
def test_stein_matches_the_code_of_matsubara(robust, quadratic):
    loss, theta = losses.Stein(1.0, centre=0, unit=1, robust=robust), np.array([-1.0, 0.5, 2.0])
    actual = compiled(lambda means: jax.vmap(lambda mean: loss(dist.Normal(mean, 1), TINY).sum())(means))(
        theta
    )
    np.testing.assert_allclose(actual, np.polyval(quadratic, theta), atol=1e-8)


def test_stein_in_blocks_is_the_slope_of_the_pairwise_sum_in_each_weight():
    rng = np.random.default_rng(0)
    y, weights = rng.normal(size=(601, 2)), rng.exponential(size=601)

    def kernel(a, b):
        return ((1 + a @ a) * (1 + b @ b) * (1 + (a - b) @ (a - b) / 2)) ** -0.5

    def pair(a, b):
        first, second = (1 - a) / 4, (1 - b) / 4
        cross = jnp.trace(jax.jacfwd(jax.grad(kernel), 1)(a, b))
        return (
            first @ second * kernel(a, b)
            + first @ jax.grad(kernel, 1)(a, b)
            + second @ jax.grad(kernel)(a, b)
            + cross
        )

    def both(y, weights):
        table = jax.vmap(jax.vmap(pair, (None, 0)), (0, None))(y, y)
        ours = losses.Stein()._row_losses(dist.Normal(jnp.ones(2), 2).to_event(1), y, weights)
        return ours, jax.grad(lambda w: w @ table @ w / w.sum())(weights)

    np.testing.assert_allclose(*compiled(both)(y, weights), atol=1e-11)


def test_score_matching_matches_the_code_of_altamirano():
    a, v = (
        np.array([[2.9941949091, -1.7075600374], [-1.7075600374, 4.0058050909]]),
        [-2.5869280792, -1.3387797761],
    )
    eta = np.array([0.7, 0.4])
    actual = values(losses.ScoreMatching(), dist.Normal, TINY, eta[0] / eta[1], eta[1] ** -0.5).sum()
    assert actual == pytest.approx(eta @ a @ eta + eta @ v, abs=1e-8)


def test_a_typical_row_is_believed_however_many_numbers_it_has():
    y = np.outer([0, 1, 10], np.ones(12))
    actual = compiled(lambda rows: losses.Stein().weights(dist.Normal(jnp.zeros(12)).to_event(1), rows))(y)
    np.testing.assert_allclose(actual, [1, 12 / 13, 12 / 1201])


def test_discrete_fisher_of_counts_and_of_coins():
    counts = np.array([0, 1, 1, 2, 3, 5, 2, 4])
    assert values(losses.DiscreteFisher(), dist.Poisson, counts, 2.0).sum() == pytest.approx(-11)
    actual = values(losses.DiscreteFisher(), dist.BernoulliProbs, np.array([0, 1]), 0.2)
    np.testing.assert_allclose(actual, [1 / 16 - 8, 16 - 1 / 2])

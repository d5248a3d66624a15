"""The losses' values, against other software, quadrature and exact arithmetic."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import integrate, stats

from postbayes import losses
from postbayes._engines.runtime.compiling import compiled
from postbayes._objective.simulation.freezing import _Pool
from postbayes.losses._bumps import kernel_sums
from postbayes.losses._simulated import Distance, SimulatedScore

TINY = np.array([-0.8, 0.3, 0.9, 1.1, 1.6, 2.2, 10])


def values(loss, make, y, *parameters):
    """Each row's loss under `make(*parameters)`."""
    return compiled(lambda rows, given: loss(make(*given), rows))(y, parameters)


@compiled
def _totals(score, simulations):
    return jax.vmap(lambda each: score.score(each, TINY, ()).sum())(simulations)


def test_mmd_of_normal_rows_matches_quadrature():
    assert values(losses.MMD(1.5), dist.Normal, TINY, 1.0, 2.0).sum() == pytest.approx(3.5644968097, abs=1e-8)


@pytest.mark.parametrize("normalised", [False, True])
def test_mmd_of_correlated_rows_matches_monte_carlo(normalised):
    mean, cov, bandwidth = np.array([1.0, -1.0]), np.array([[2.0, 0.9], [0.9, 1.0]]), np.array([1.0, 2.5])
    y = np.array([[0.0, 0.0], [2.0, -3.0]])
    first, second = np.random.default_rng(0).multivariate_normal(mean, cov, (2, 200_000))

    def kernel(other):
        return np.exp(-np.sum(((first - other) / bandwidth) ** 2, axis=1) / 2).mean()

    across = np.array([kernel(row) for row in y])
    expected = 2 - 2 * across / kernel(second) ** 0.5 if normalised else 1 + kernel(second) - 2 * across
    found = values(losses.MMD(bandwidth, normalised=normalised), dist.MultivariateNormal, y, mean, cov)
    np.testing.assert_allclose(found, expected, atol=0.01)


def test_energy_of_a_normal_row_is_twice_its_crps():
    cdf = stats.norm(1, 2).cdf
    crps = (
        integrate.quad(lambda x: cdf(x) ** 2, -30, 3)[0]
        + integrate.quad(lambda x: (1 - cdf(x)) ** 2, 3, 30)[0]
    )
    assert values(losses.Energy(unit=4), dist.Normal, np.array(3.0), 1.0, 2.0) == pytest.approx(2 * crps / 4)


def test_energy_of_a_coin_is_twice_the_squared_error():
    np.testing.assert_allclose(
        values(losses.Energy(), dist.BernoulliProbs, np.array([0, 1]), 0.3), [0.18, 0.98]
    )


@pytest.mark.parametrize("padding", [0, 9])
@pytest.mark.parametrize(
    ("distance", "expected"),
    [(Distance("energy", 1.0), 17.1877454588), (Distance("kernel", 1.5), 2.2357363009)],
)
def test_simulated_scores_match_the_code_of_pacchiardi_and_dutta(distance, expected, padding):
    # Their kernel score lacks the 1 a row. Columns of zeros change nothing, and take the path for long rows.
    y = np.pad([[0.0, 0], [1, 2], [8, -3]], ((0, 0), (0, padding)))
    x = np.pad([[0.5, -0.5], [1, 1], [-1, 0.5], [2, 0]], ((0, 0), (0, padding)))
    found = compiled(lambda score: score.score(x[None], y, y.shape[1:]).sum())(
        SimulatedScore(distance, None, True)
    )
    assert found == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("power", [0, 4])
def test_stratified_simulations_are_unbiased_whether_or_not_the_strata_are_equal(power):
    quantiles, rng = stats.norm(1, 2).ppf((np.arange(4096) + 0.5) / 4096), np.random.default_rng(0)
    pool = _Pool(quantiles, np.abs(quantiles) ** power)
    x, shares = zip(*(pool.two_from_each(3, rng) for _ in range(5000)), strict=True)
    score = SimulatedScore(Distance("kernel", 1.5), None, True, shares[0])
    found = _totals(score, np.array(x))
    assert abs(found.mean() - 3.5644968097) < 4 * found.std() / len(found) ** 0.5


def test_no_stratum_is_empty_however_uneven_the_claims():
    pool = _Pool(np.arange(20), np.array([1e9, *[1.0] * 18, 1e9]))
    shares = pool.two_from_each(8, np.random.default_rng(0))[1]
    assert shares.min() > 0
    assert shares.sum() == pytest.approx(1)


def test_kernel_sums_on_a_grid_equal_those_over_all_pairs():
    rng = np.random.default_rng(0)
    weights, y = rng.dirichlet(np.ones(300)), np.append(rng.normal(size=20), [-1e12, 50, 50, 1e9 + 0.5])

    @compiled
    def on_grid(x):
        def total(at):
            pairs, across = kernel_sums(at, weights, y)
            return pairs + across.sum(), (pairs, across)

        return jax.grad(total, has_aux=True)(x)

    # Heavy tails, far clusters with ties, and gaps so wide that the grid is filled to its end.
    for x in (
        10 * rng.standard_cauchy(300),
        1e9 * (np.arange(300) % 2) + rng.integers(4, size=300),
        9.0 * np.arange(300),
    ):
        gaps = x[:, None] - np.append(x, y)
        kernel = weights[:, None] * np.exp(-(gaps**2) / 2)
        slope, (pairs, across) = on_grid(x)
        assert pairs == pytest.approx(kernel[:, :300].sum(axis=0) @ weights, abs=1e-12)
        np.testing.assert_allclose(across, kernel[:, 300:].sum(axis=0), atol=1e-12)
        np.testing.assert_allclose(slope, -(gaps * kernel) @ np.append(2 * weights, np.ones(24)), atol=1e-12)


@pytest.mark.parametrize(
    ("robust", "quadratic"),
    [
        (False, (4.0157805385, -11.8283709919, 19.580418961)),
        (True, (1.7562597938, -3.6225335825, 2.1613507826)),
    ],
)
def test_stein_matches_the_code_of_matsubara(robust, quadratic):
    loss, theta = losses.Stein(1.0, centre=0, unit=1, robust=robust), np.array([-1.0, 0.5, 2.0])
    found = compiled(lambda at: jax.vmap(lambda mean: loss(dist.Normal(mean, 1), TINY).sum())(at))(theta)
    np.testing.assert_allclose(found, np.polyval(quadratic, theta), atol=1e-8)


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
        ours = losses.Stein()._slopes(dist.Normal(jnp.ones(2), 2).to_event(1), y, weights)
        return ours, jax.grad(lambda w: w @ table @ w / w.sum())(weights)

    np.testing.assert_allclose(*compiled(both)(y, weights), atol=1e-11)


def test_score_matching_matches_the_code_of_altamirano():
    a, v = (
        np.array([[2.9941949091, -1.7075600374], [-1.7075600374, 4.0058050909]]),
        [-2.5869280792, -1.3387797761],
    )
    eta = np.array([0.7, 0.4])
    found = values(losses.ScoreMatching(), dist.Normal, TINY, eta[0] / eta[1], eta[1] ** -0.5).sum()
    assert found == pytest.approx(eta @ a @ eta + eta @ v, abs=1e-8)


def test_a_typical_row_is_believed_however_many_numbers_it_has():
    y = np.outer([0, 1, 10], np.ones(12))
    found = compiled(lambda rows: losses.Stein().weights(dist.Normal(jnp.zeros(12)).to_event(1), rows))(y)
    np.testing.assert_allclose(found, [1, 12 / 13, 12 / 1201])


def test_discrete_fisher_of_counts_and_of_coins():
    counts = np.array([0, 1, 1, 2, 3, 5, 2, 4])
    assert values(losses.DiscreteFisher(), dist.Poisson, counts, 2.0).sum() == pytest.approx(-11)
    found = values(losses.DiscreteFisher(), dist.BernoulliProbs, np.array([0, 1]), 0.2)
    np.testing.assert_allclose(found, [1 / 16 - 8, 16 - 1 / 2])

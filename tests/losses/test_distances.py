"""The kernel and energy scores, exact and simulated, against other software and quadrature."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import integrate, stats

from postbayes import losses
from postbayes._engines.runtime.compiling import compiled
from postbayes._objective.simulation.smoothing import KeyPool
from postbayes.losses._simulated import Distance, SimulatedScore, kernel_sums

TINY = np.array([-0.8, 0.3, 0.9, 1.1, 1.6, 2.2, 10])


def values(loss, make, y, *parameters):
    """Each row's loss under `make(*parameters)`."""
    return compiled(lambda rows, given: loss(make(*given), rows))(y, parameters)


@compiled
def _totals(score, simulations):
    return jax.vmap(lambda draws: score.score(draws, TINY, ()).sum())(simulations)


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
    actual = values(losses.MMD(bandwidth, normalised=normalised), dist.MultivariateNormal, y, mean, cov)
    np.testing.assert_allclose(actual, expected, atol=0.01)


def test_energy_of_a_normal_row_is_twice_its_crps():
    cdf = stats.norm(1, 2).cdf
    crps = (
        integrate.quad(lambda x: cdf(x) ** 2, -30, 3)[0]
        + integrate.quad(lambda x: (1 - cdf(x)) ** 2, 3, 30)[0]
    )
    assert values(losses.Energy(unit=4), dist.Normal, np.array(3.0), 1.0, 2.0) == pytest.approx(2 * crps / 4)


@pytest.mark.quick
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
    actual = compiled(lambda score: score.score(x[None], y, y.shape[1:]).sum())(
        SimulatedScore(distance, None, True)
    )
    assert actual == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("power", [0, 4])
def test_stratified_simulations_are_unbiased_whether_or_not_the_strata_are_equal(power):
    quantiles, rng = stats.norm(1, 2).ppf((np.arange(4096) + 0.5) / 4096), np.random.default_rng(0)
    pool = KeyPool(quantiles, np.abs(quantiles) ** power)
    x, shares = zip(*(pool.two_from_each(3, rng) for _ in range(5000)), strict=True)
    score = SimulatedScore(Distance("kernel", 1.5), None, True, shares[0])
    actual = _totals(score, np.array(x))
    assert abs(actual.mean() - 3.5644968097) < 4 * actual.std() / len(actual) ** 0.5


def test_no_stratum_is_empty_however_uneven_the_claims():
    pool = KeyPool(np.arange(20), np.array([1e9, *[1.0] * 18, 1e9]))
    shares = pool.two_from_each(8, np.random.default_rng(0))[1]
    assert shares.min() > 0
    assert shares.sum() == pytest.approx(1)


def test_kernel_sums_on_a_grid_equal_those_over_all_pairs():
    rng = np.random.default_rng(0)
    weights, y = rng.dirichlet(np.ones(300)), np.append(rng.normal(size=20), [-1e12, 50, 50, 1e9 + 0.5])

    @compiled
    def on_grid(x):
        def total(points):
            pairs, across = kernel_sums(points, weights, y)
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
        gradient, (pairs, across) = on_grid(x)
        assert pairs == pytest.approx(kernel[:, :300].sum(axis=0) @ weights, abs=1e-12)
        np.testing.assert_allclose(across, kernel[:, 300:].sum(axis=0), atol=1e-12)
        np.testing.assert_allclose(
            gradient, -(gaps * kernel) @ np.append(2 * weights, np.ones(24)), atol=1e-12
        )

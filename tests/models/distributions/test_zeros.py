"""The distributions with a mass at 0, against SciPy's masses and densities summed term by term."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import integrate, stats

import postbayes as pb
from postbayes._models.distributions import log_density, log_peak, log_power_integral, tails
from postbayes._models.distributions.zeros import HurdleAmounts, HurdleCounts, InflatedCounts, positive_counts

MEANS = np.array([1e-6, 0.3, 4.0, 60.0])
COUNTS = np.arange(4000.0)[:, None]
ZERO, SIZE, DRAWS = 0.2, 0.7, 4000


@pytest.mark.parametrize(("is_hurdle", "is_poisson"), [(True, True), (True, False), (False, True)])
def test_counts_have_the_masses_sums_tails_and_draws_of_their_definition(is_hurdle, is_poisson):
    base = stats.poisson(MEANS) if is_poisson else stats.nbinom(SIZE, SIZE / (SIZE + MEANS))
    masses = base.pmf(COUNTS)
    if is_hurdle:
        masses = (COUNTS > 0) * masses / masses[1:].sum(axis=0)
    masses = (1 - ZERO) * masses + ZERO * (COUNTS == 0)
    mean = np.sum(COUNTS * masses, axis=0)
    variance = np.sum((COUNTS - mean) ** 2 * masses, axis=0)

    @jax.jit
    def measures(means):
        counts = dist.Poisson(means) if is_poisson else dist.NegativeBinomial2(means, SIZE)
        rows = HurdleCounts(positive_counts(counts), ZERO) if is_hurdle else InflatedCounts(counts, ZERO)
        logs = log_density(rows, COUNTS[:4]), log_power_integral(rows, 0.25), log_peak(rows)
        draws = rows.sample(jax.random.key(0), (DRAWS,))
        return logs, tails(rows, COUNTS[:4]), rows.mean, rows.variance, draws

    logs, (below, above), *moments, draws = measures(MEANS)
    wanted = masses[:4], np.sum(masses**1.25, axis=0), masses.max(axis=0)
    for log_value, value in zip(logs, wanted, strict=True):
        np.testing.assert_allclose(np.exp(log_value), value, rtol=1e-5)
    np.testing.assert_allclose(below, masses.cumsum(axis=0)[:4], rtol=1e-5)
    np.testing.assert_allclose(above, masses[::-1].cumsum(axis=0)[::-1][:4], rtol=1e-5)
    np.testing.assert_allclose(moments, [mean, variance], rtol=1e-5)
    shares = np.mean(np.asarray(draws)[None] == COUNTS[:4, None], axis=1)
    assert np.all(np.abs(shares - masses[:4]) < 4 * np.sqrt(0.25 / DRAWS))
    assert np.all(np.abs(np.mean(draws, axis=0) - mean) < 4 * np.sqrt(variance / DRAWS))


def test_the_beta_loss_of_amounts_gives_its_unit_to_the_density_and_not_to_the_zeros():
    b, y, amounts = 0.25, np.array([0.0, 0.5, 4.0]), stats.gamma(3, scale=0.5)
    p = np.where(y == 0, ZERO, (1 - ZERO) * amounts.pdf(y))
    integral = ZERO ** (1 + b) + integrate.quad(lambda y: ((1 - ZERO) * amounts.pdf(y)) ** (1 + b), 0, 50)[0]
    wanted = -(p**b - 1) / b + (integral - 1) / (1 + b)

    for unit in (1.0, 1000.0):
        loss = pb.losses.Beta(b, unit=unit)
        losses = jax.jit(lambda rate, y, loss=loss: loss(HurdleAmounts(dist.Gamma(3.0, rate), ZERO), y))
        np.testing.assert_allclose(losses(2 / unit, unit * y), wanted, rtol=1e-7)

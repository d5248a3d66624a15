"""The rules for counts against direct summation."""

import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

from postbayes._engines.runtime.compiling import compiled
from postbayes._errors import ModelError
from postbayes._models.distributions import (
    check_power_integral,
    has_closed_form,
    integral_effort,
    log_peak,
    log_power_integral,
)

POWERS = np.array([1e-9, 0.05, 0.25, 1.0])
integral = compiled(log_power_integral)
peak = compiled(log_peak)


def grid(*axes):
    return [axis.ravel() for axis in np.meshgrid(*axes)]


def assert_matches_sums(distribution, log_masses, tolerance=1e-7, peak_tolerance=1e-7):
    for b in POWERS:
        expected = [special.logsumexp((1 + b) * row) for row in log_masses]
        atol = 1e-7 if b == 1e-9 else tolerance
        np.testing.assert_allclose(integral(distribution, b), expected, atol=atol, rtol=0)
    peaks = [row.max() for row in log_masses]
    np.testing.assert_allclose(peak(distribution), peaks, atol=peak_tolerance, rtol=0)


def log_masses(family, *parameters):
    lows, highs = family.ppf(1e-13, *parameters), family.isf(1e-13, *parameters)
    return [
        family.logpmf(np.arange(low, high + 2), *row)
        for low, high, *row in zip(lows, highs, *parameters, strict=True)
    ]


@pytest.mark.quick
def test_poisson():
    means = np.r_[np.geomspace(1e-3, 1e6, 60), 15.999, 16]

    assert_matches_sums(dist.Poisson(means), log_masses(stats.poisson, means))
    np.testing.assert_allclose(integral(dist.Poisson(means), 1.0), np.log(special.i0e(2 * means)), atol=1e-7)


def test_negative_binomial():
    mean, size = grid(np.geomspace(1e-3, 3000, 15), [0.1, 0.5, 1, 2, 5, 20, 100, 1000])

    assert_matches_sums(
        dist.NegativeBinomial2(mean, size), log_masses(stats.nbinom, size, size / (size + mean))
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: dist.GammaPoisson(3.0, 0.25),
        lambda: dist.NegativeBinomialProbs(3.0, 0.8),
        lambda: dist.NegativeBinomialLogits(3.0, np.log(4)),
    ],
)
def test_other_negative_binomials(make):
    expected = np.log((stats.nbinom(3, 0.2).pmf(np.arange(500)) ** 1.25).sum())

    np.testing.assert_allclose(compiled(lambda: log_power_integral(make(), 0.25))(), expected, atol=1e-8)


def test_negative_binomial_reaches_its_poisson_and_gamma_limits():
    mean, size = np.array([3, 50, 5000, 1e9, 1e30]), np.array([1e14, 1e14, 1e14, 2, 2])

    poisson = np.log(special.i0e(2 * mean[:3]))
    gamma = -np.log(2 * mean[3:])
    np.testing.assert_allclose(
        integral(dist.NegativeBinomial2(mean, size), 1.0), [*poisson, *gamma], atol=1e-7
    )


def test_binomial():
    trials, p = grid(
        [0, 1, 10, 31, 32, 33, 34, 35, 50, 64, 100, 256, 1000, 10**6], [1e-6, 0.1, 0.5, 0.8, 0.999]
    )
    expected = log_masses(stats.binom, trials, p)

    assert_matches_sums(dist.Binomial(trials, p), expected, tolerance=2e-7)
    by_logits = integral(dist.Binomial(trials, logits=special.logit(p)), 1.0)
    half = trials[p == 0.5]
    log_choose = special.gammaln(2 * half + 1) - 2 * special.gammaln(half + 1)
    np.testing.assert_allclose(by_logits[p == 0.5], log_choose - half * np.log(4), atol=2e-7)


def test_zero_inflated():
    gate, mean = grid([0.0, 0.3, 0.99], [0.01, 4.0, 900.0])
    counts = np.arange(1300)
    masses = gate[:, None] * (counts == 0) + (1 - gate[:, None]) * stats.poisson.pmf(counts, mean[:, None])
    distribution = dist.ZeroInflatedPoisson(gate, mean)

    assert has_closed_form(distribution)
    assert_matches_sums(distribution, np.log(masses + 1e-300))


class UnknownCounts(dist.BetaBinomial):
    """A subclass inherits no closed forms."""


def test_zero_inflation_takes_the_effort_and_the_checks_of_its_base():
    summed, unknown = dist.GammaPoisson(3.0, 0.25), UnknownCounts(2.0, 3.0, 9)

    for base in (summed, unknown):
        inflated = dist.ZeroInflatedDistribution(base, gate=0.3)
        assert integral_effort(inflated) == integral_effort(base) > 1
        assert has_closed_form(inflated) == (base is summed)


def test_general_sum_of_beta_binomials():
    trials, a, b = grid([5, 261, 262, 5000], [0.3, 2.0, 400.0], [0.5, 300.0])
    distribution = UnknownCounts(a, b, trials)
    expected = [stats.betabinom.logpmf(np.arange(row[0] + 1), *row) for row in zip(trials, a, b, strict=True)]

    assert not has_closed_form(distribution)
    check_power_integral(distribution, 0.25)
    assert_matches_sums(distribution, expected, tolerance=1e-5, peak_tolerance=0.05)


def poisson_mixture(means):
    return dist.MixtureSameFamily(dist.Categorical(np.array([0.4, 0.6])), dist.Poisson(np.array(means)))


def test_general_sum_is_accepted_only_where_it_is_right():
    masses = stats.poisson.pmf(np.arange(500)[:, None], [2, 60]) @ [0.4, 0.6]

    check_power_integral(poisson_mixture([2.0, 60.0]), 0.25)
    np.testing.assert_allclose(
        integral(poisson_mixture([2.0, 60.0]), 0.25), np.log((masses**1.25).sum()), atol=1e-6
    )
    with pytest.raises(ModelError, match="MixtureSameFamily"):
        check_power_integral(poisson_mixture([2.0, 1e5]), 0.25)


def test_general_sum_lists_a_small_support():
    probs = np.array([[0.2, 0.8, 0.0], [0.5, 0.1, 0.4]])
    mixture = dist.MixtureGeneral(
        dist.Categorical(np.array([0.5, 0.5])), [dist.Categorical(p) for p in probs]
    )

    np.testing.assert_allclose(integral(mixture, 1.0), np.log((probs.mean(0) ** 2).sum()))

"""Log densities and tail areas against SciPy, and the registry of closed forms."""

import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

from postbayes._engines.runtime.compiling import compiled
from postbayes._models.distributions import (
    ClosedForms,
    centre,
    has_closed_form,
    is_discrete,
    log_density,
    log_peak,
    log_power_integral,
    register,
    tails,
)

CASES = [
    (dist.Normal, (1.0, 2.0), stats.norm(1, 2), [-60, 0, 1, 60]),
    (dist.LogNormal, (0.0, 0.5), stats.lognorm(0.5), [-1, 1e-4, 2, 1e4]),
    (dist.StudentT, (4.0, 1.0, 2.0), stats.t(4, 1, 2), [-1e8, 0, 1, 1e8]),
    (dist.Cauchy, (1.0, 2.0), stats.cauchy(1, 2), [-1e20, 0, 1e20]),
    (dist.Laplace, (1.0, 2.0), stats.laplace(1, 2), [-200, 2, 200]),
    (dist.Logistic, (1.0, 2.0), stats.logistic(1, 2), [-200, 2, 200]),
    (dist.Exponential, (2.0,), stats.expon(0, 0.5), [-1, 1e-20, 1, 100]),
    (dist.Gamma, (3.0, 2.0), stats.gamma(3, 0, 0.5), [-1, 1e-9, 1, 100]),
    (dist.Weibull, (2.0, 1.5), stats.weibull_min(1.5, 0, 2), [-1, 1e-20, 1, 50]),
    (dist.Beta, (2.0, 9.0), stats.beta(2, 9), [-1, 1e-20, 0.3, 0.999, 2]),
    (dist.Beta, (0.3, 0.6), stats.beta(0.3, 0.6), [-1, 1e-200, 0.3, 1 - 1e-12, 2]),
    (dist.Beta, (1.0, 3.0), stats.beta(1, 3), [-1, 0, 0.3, 1, 2]),
    (dist.Gumbel, (1.0, 2.0), stats.gumbel_r(1, 2), [-5, 1, 9]),
    (dist.Poisson, (70.0,), stats.poisson(70), [-1, 0, 2.5, 70, 300]),
    (dist.NegativeBinomial2, (50.0, 0.5), stats.nbinom(0.5, 0.5 / 50.5), [-1, 0, 3, 9000]),
    (dist.NegativeBinomialLogits, (300.0, 1.0), stats.nbinom(300, special.expit(-1)), [0, 800, 2000]),
    (dist.BinomialLogits, (-1.0, 80), stats.binom(80, special.expit(-1)), [-1, 0, 20, 79, 80, 81]),
    (dist.BinomialProbs, (0.3, 10**5), stats.binom(10**5, 0.3), [28000, 30000, 32000]),
    (dist.BernoulliLogits, (-3.0,), stats.bernoulli(special.expit(-3)), [-1, 0, 1, 2]),
    (dist.GeometricProbs, (0.2,), stats.geom(0.2, -1), [-1, 0, 400]),
    (dist.DiscreteUniform, (2, 5), stats.randint(2, 6), [1, 2, 4, 5, 6]),
]


@compiled
def density_and_tails(family, parameters, y):
    distribution = family(*parameters, validate_args=False).expand((2, 1))
    return is_discrete(distribution), log_density(distribution, y), tails(distribution, y)


@pytest.mark.parametrize(
    ("family", "parameters", "oracle", "y"), CASES, ids=lambda value: getattr(value, "__name__", "")
)
def test_against_scipy(family, parameters, oracle, y):
    y = np.array(y, float)
    discrete = hasattr(oracle.dist, "pmf")

    says_discrete, density, (lower, upper) = density_and_tails(family, parameters, y)

    assert says_discrete == discrete
    assert density.shape == lower.shape == upper.shape == (2, len(y))
    np.testing.assert_allclose(density[0], oracle.logpmf(y) if discrete else oracle.logpdf(y), rtol=1e-9)
    np.testing.assert_allclose(lower[0], oracle.cdf(y), rtol=1e-7)
    np.testing.assert_allclose(upper[0], oracle.sf(np.ceil(y) - 1 if discrete else y), rtol=1e-7)


def test_zero_inflated_tails():
    y = np.array([0, 1, 40])

    lower, upper = compiled(tails)(dist.ZeroInflatedPoisson(0.3, 4.0), y)

    np.testing.assert_allclose(lower, 0.3 + 0.7 * stats.poisson(4).cdf(y))
    np.testing.assert_allclose(upper, 0.3 * (y == 0) + 0.7 * stats.poisson(4).sf(y - 1))


def test_no_tails_without_an_order_or_a_cdf():
    class Flatter(dist.Normal):
        def log_prob(self, value):
            return dist.Cauchy().log_prob(value)

    assert tails(dist.Categorical(np.array([0.5, 0.5])), 1) is None
    assert tails(dist.Normal(np.zeros(2)).to_event(1), np.zeros(2)) is None
    assert tails(dist.VonMises(0.0, 1.0), 1.0) is None
    assert tails(Flatter(), 1.0) is None


def test_density_through_wrappers():
    y = np.array([[1.0, 2.0], [-1.0, 3.0]])
    base, expected = dist.Exponential(np.array([1.0, 2.0])), stats.expon(0, [1, 0.5]).logpdf(y)

    np.testing.assert_allclose(compiled(log_density)(base.to_event(1), y), expected.sum(1))
    np.testing.assert_allclose(compiled(log_density)(base.mask(y > 0), y), np.where(y > 0, expected, 0))


def test_a_censored_interval_is_not_judged_by_the_support_of_its_ends():
    @compiled
    def log_probability(is_left, is_right, ends):
        return log_density(dist.IntervalCensoredDistribution(dist.Exponential(1.0), is_left, is_right), ends)

    ends = np.array([[1.0, 2.0], [-np.inf, 2.0], [1.0, np.inf]])
    values = log_probability(np.isinf(ends[:, 0]), np.isinf(ends[:, 1]), ends)

    np.testing.assert_allclose(np.exp(values), np.diff(stats.expon.cdf(ends))[:, 0])


@pytest.mark.quick
def test_formulas_registered_from_outside_add_up_and_serve_that_class_alone():
    class Family(dist.Exponential):
        pass

    class Child(Family):
        pass

    # The values are wrong on purpose, so that no fallback could give them.
    register([Family], ClosedForms(log_density=lambda family, y: 7 * y, location=lambda family: 8.0))
    assert not has_closed_form(Family(2.0))
    register(
        [Family],
        ClosedForms(
            log_peak=lambda family: family.rate,
            log_power_integral=lambda family, b: b * family.rate,
            tails=lambda family, y: (y / 10, y / 5),
        ),
    )

    @compiled
    def answers(cls, y):
        distribution = cls(2.0).expand((2,))
        return log_density(distribution, y), centre(distribution), tails(distribution, y)[0][0]

    y = np.array([1.0, -1.0])
    np.testing.assert_allclose(np.hstack(answers(Family, y)), [7, -np.inf, 8, 0.1])
    np.testing.assert_allclose(np.hstack(answers(Child, y)), [np.log(2) - 2, -np.inf, 0.5, 1 - np.exp(-2)])
    assert (log_peak(Family(2.0)), log_power_integral(Family(2.0), 0.25)) == (2, 0.5)
    assert has_closed_form(Family(2.0))
    assert not has_closed_form(Child(2.0))

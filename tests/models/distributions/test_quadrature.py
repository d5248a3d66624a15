"""Distributions with no closed form, and the check that guards them."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions.transforms import AffineTransform
from scipy import integrate, stats

from postbayes._engines.runtime.compiling import compiled
from postbayes._errors import ModelError
from postbayes._models.distributions import (
    check_power_integral,
    has_closed_form,
    log_peak,
    log_power_integral,
)


class OwnWeibull(dist.Weibull):
    """A subclass does not inherit the closed forms."""


class Secant(dist.Distribution):
    """A user's class with a density and nothing else, whose fields JAX does not know."""

    support = dist.constraints.real

    def __init__(self, middle, spread):
        self.middle, self.spread = middle, spread
        super().__init__(jnp.shape(middle))

    def log_prob(self, value):
        z = (value - self.middle) / self.spread
        return jnp.log(2 / (jnp.pi * self.spread)) - jnp.logaddexp(z, -z)


class Kinked(dist.Normal):
    """Not a Normal at all, and its kink is not at `loc`."""

    def log_prob(self, value):
        return -jnp.abs(value - self.loc - 1) - jnp.log(2)


class Doubled(dist.Normal):
    def log_prob(self, value):
        return super().log_prob(value) + jnp.log(2)


def integrate_power(pdf, edges, b):
    return np.log(integrate.tanhsinh(lambda y: pdf(y) ** (1 + b), edges[:-1], edges[1:]).integral.sum())


def evaluate(make):
    """A compiled function of the power, which gives the log integral and the log peak."""

    def integral_and_peak(b):
        distribution = make()
        return log_power_integral(distribution, b), log_peak(distribution)

    return compiled(integral_and_peak)


A = np.array
CASES = {
    "weibull": (
        lambda: OwnWeibull(A([1e-6, 2.0, 1e6]), A([1.0, 1.5, 30.0])),
        [stats.weibull_min(k, 0, s) for s, k in [(1e-6, 1), (2, 1.5), (1e6, 30)]],
    ),
    "gumbel": (
        lambda: dist.Gumbel(A([0.0, -1e6]), A([1e-8, 3.0])),
        [stats.gumbel_r(0, 1e-8), stats.gumbel_r(-1e6, 3)],
    ),
    "truncated": (
        lambda: dist.TruncatedNormal(
            1.0, 2.0, low=A([0.0, -9.0, -np.inf, 3.0]), high=A([2.0, np.inf, 0.0, 500.0])
        ),
        [stats.truncnorm(a, b, 1, 2) for a, b in [(-0.5, 0.5), (-5, np.inf), (-np.inf, -0.5), (1, 249.5)]],
    ),
    "heavy tail": (lambda: dist.Pareto(2.0, A([0.5, 3.0])), [stats.pareto(0.5, 0, 2), stats.pareto(3, 0, 2)]),
    "inverse gamma": (lambda: dist.InverseGamma(A([0.7]), 2.0), [stats.invgamma(0.7, 0, 2)]),
    "shifted": (
        lambda: dist.TransformedDistribution(dist.Exponential(1.0), AffineTransform(A([5.0]), 2.0)),
        [stats.expon(5, 2)],
    ),
    "log-Laplace": (
        lambda: dist.TransformedDistribution(dist.Laplace(A([1.0]), 0.5), dist.transforms.ExpTransform()),
        [stats.loglaplace(2, 0, np.e)],
    ),
    "user's": (lambda: Secant(A([0.0, 3e4]), 0.1), [stats.hypsecant(0, 0.1), stats.hypsecant(3e4, 0.1)]),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # SciPy's densities overflow far out
def test_matches_adaptive_quadrature(case):
    make, oracles = CASES[case]
    integral_and_peak = evaluate(make)
    edges = [oracle.ppf([0, 0.01, 0.5, 0.99, 1]) for oracle in oracles]

    for b in (0.25, 1.0):
        expected = [integrate_power(oracle.pdf, row, b) for oracle, row in zip(oracles, edges, strict=True)]
        np.testing.assert_allclose(integral_and_peak(b)[0], expected, atol=1e-6, rtol=0)
    near_zero, peak = integral_and_peak(1e-9)
    np.testing.assert_allclose(near_zero, 0, atol=1e-7)
    levels = np.linspace(1e-9, 1 - 1e-9, 2001)
    np.testing.assert_allclose(
        peak, [oracle.logpdf(oracle.ppf(levels)).max() for oracle in oracles], atol=0.01
    )


@pytest.mark.parametrize("case", ["weibull", "log-Laplace", "user's"])
def test_check_accepts_what_is_right(case):
    distribution = CASES[case][0]()

    assert not has_closed_form(distribution)
    check_power_integral(distribution, 0.25)


def test_mixtures_with_modes_apart_or_of_unlike_widths():
    locs = A([[0.0, 0.0], [0, 3], [0, 8], [0, 30], [-500, 2000], [0, 10], [0, 1]])
    scales = A([[1.0, 100.0], [1, 1], [1, 1], [1, 1], [1, 0.1], [10, 1], [5, 0.01]])
    weights = A([0.9, 0.1])
    mixture = dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(locs, scales))

    expected = [
        integrate_power(
            lambda y, loc=loc, scale=scale: stats.norm.pdf(y[..., None], loc, scale) @ weights,
            np.unique(loc + scale * np.arange(-12, 13, 3)[:, None]),
            0.25,
        )
        for loc, scale in zip(locs, scales, strict=True)
    ]
    log_integral, peak = evaluate(lambda: mixture)(0.25)
    np.testing.assert_allclose(log_integral, expected, atol=2e-6, rtol=0)
    at_modes = stats.norm.pdf(locs[..., None], locs[:, None], scales[:, None]) @ weights
    np.testing.assert_allclose(peak, np.log(at_modes.max(1)), atol=0.01)
    check_power_integral(mixture, 0.25)


def test_a_pole_is_integrated_until_it_diverges():
    oracle, distribution = stats.weibull_min(0.4), OwnWeibull(np.ones(3), np.full(3, 0.4))

    log_integral, peak = evaluate(lambda: distribution)(0.25)
    np.testing.assert_allclose(log_integral, integrate_power(oracle.pdf, A([0, 1, np.inf]), 0.25), atol=1e-6)
    np.testing.assert_allclose(peak, -oracle.entropy(), atol=1e-4)
    check_power_integral(distribution, 0.25)
    with pytest.raises(ModelError, match="Weibull"):
        check_power_integral(distribution, 1.0)


def test_the_weibulls_formulas_hold_at_a_pole():
    by_formula = evaluate(lambda: dist.Weibull(np.full(1, 3.0), np.full(1, 0.4)))
    oracle = stats.weibull_min(0.4, 0, 3)

    expected = integrate_power(oracle.pdf, A([0, 1, np.inf]), 0.25), -oracle.entropy()
    np.testing.assert_allclose(np.ravel(by_formula(0.25)), expected, atol=1e-6)
    assert by_formula(1.0)[0] == np.inf


def test_check_rejects_a_density_that_is_not_normalised():
    with pytest.raises(ModelError, match=r"Doubled.*comes out as 2, not 1"):
        check_power_integral(Doubled(0.0, 1.0).expand((4,)), 0.25)


def test_check_rejects_a_kink_that_would_spoil_the_curvature():
    with pytest.raises(ModelError, match=r"Kinked.*finer rule"):
        check_power_integral(Kinked(0.0, 1.0), 0.25)


def test_check_rejects_a_hidden_mode_that_the_rule_misses():
    class Spiked(dist.Normal):
        def log_prob(self, value):
            spike = dist.Normal(40.0, 0.01).log_prob(value)
            return jnp.logaddexp(jnp.log(0.9) + super().log_prob(value), jnp.log(0.1) + spike)

    with pytest.raises(ModelError, match=r"Spiked.*comes out as 0.9, not 1"):
        check_power_integral(Spiked(0.0, 1.0), 0.25)


def test_other_multivariate_distributions_are_refused():
    with pytest.raises(ModelError, match=r"MultinomialProbs.*MultivariateNormal"):
        log_power_integral(dist.Multinomial(5, A([0.5, 0.5])), 0.25)

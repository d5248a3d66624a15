"""First and second derivatives, under jit and vmap, against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats
from scipy.special import expit, polygamma

from postbayes._engines.runtime.compiling import compiled
from postbayes._models.distributions import log_density, log_power_integral
from postbayes._models.distributions.properties import closed_forms

# Each family along a line through its parameters, with ordinary points and extreme ones.
FAMILIES = {
    "student": (lambda x: dist.StudentT(jnp.exp(x), x, jnp.exp(-x)), [-1.0, 3.0], [30.0]),
    "gamma": (lambda x: dist.Gamma(jnp.exp(x), jnp.exp(2 * x)), [0.0, 2.0], [-3.0]),
    "beta": (lambda x: dist.Beta(jnp.exp(x), jnp.exp(x / 2)), [-0.8, 0.0, 3.0], [-3.0]),
    "bernoulli": (lambda x: dist.Bernoulli(logits=x), [0.0, 2.0], [-800.0, 800.0]),
    "categorical": (lambda x: dist.Categorical(jax.nn.softmax(x * jnp.arange(3))), [0.0, 1.0], [900.0]),
    "poisson": (lambda x: dist.Poisson(jnp.exp(x)), [-5.0, 0.0, 2.7, 2.9, 12.0], [-800.0, 200.0]),
    "negative binomial": (
        lambda x: dist.NegativeBinomial2(jnp.exp(x), jnp.exp(x / 3)),
        [-4.0, 0.0, 3.4, 8.0],
        [-60.0, 60.0],
    ),
    "binomial": (
        lambda x: dist.Binomial(np.array([3, 60, 5000]), logits=x),
        [-4.0, 0.01, 1.0],
        [-800.0, 800.0],
    ),
    "zero-inflated": (lambda x: dist.ZeroInflatedPoisson(jax.nn.sigmoid(-x), jnp.exp(x)), [0.0, 4.0], [40.0]),
    "beta-binomial": (lambda x: dist.BetaBinomial(jnp.exp(x), 2.0, np.array([9, 900])), [0.3, 1.0], [-9.0]),
    "weibull": (lambda x: dist.Weibull(jnp.exp(3 * x), jnp.exp(x)), [-0.3, 1.0], [5.0]),
    "moving bound": (lambda x: dist.TruncatedNormal(0.0, jnp.exp(x / 4), low=x), [-2.0, 0.0, 1.0], [-50.0]),
}


UNFUSED = {"xla_disable_hlo_passes": "fusion"}
"""Fusing the second derivative of the Poisson's polynomial in its power takes several seconds."""


def with_derivatives(function, options=None):
    """A compiled function of many points that gives the values, the gradients and the second derivatives."""

    def at_one_point(x):
        (value, gradient), (_, curvature) = jax.jvp(jax.value_and_grad(function), (x,), (1.0,))
        return value, gradient, curvature

    return compiled(jax.vmap(at_one_point), options=options)


@pytest.mark.parametrize("family", FAMILIES)
def test_integral(family):
    make, ordinary, extreme = FAMILIES[family]
    step = 1e-4
    points = np.r_[np.add.outer([-step, 0, step], ordinary).ravel(), extreme]

    # The power varies too, so its derivative is tested with the rest.
    value, gradient, curvature = with_derivatives(
        lambda x: log_power_integral(make(x), 0.3 + 0.1 * jnp.sin(x)).sum(),
        UNFUSED if family in ("poisson", "zero-inflated") else None,
    )(points)

    assert np.isfinite([gradient, curvature]).all()
    value, gradient, curvature = (
        np.reshape(values[: -len(extreme)], (3, -1)) for values in (value, gradient, curvature)
    )
    np.testing.assert_allclose(gradient[1], (value[2] - value[0]) / (2 * step), atol=2e-6)
    np.testing.assert_allclose(curvature[1], (gradient[2] - gradient[0]) / (2 * step), atol=2e-5)


def test_binomial_integral_at_even_odds():
    """The rule switches to counting failures here, so differences of its own values are no oracle."""
    counts, step = np.arange(61), 1e-3
    exact = [np.log((stats.binom.pmf(counts, 60, expit(x)) ** 1.25).sum()) for x in (-step, 0, step)]

    _, gradient, curvature = with_derivatives(
        lambda x: log_power_integral(dist.Binomial(60, logits=x), 0.25)
    )(np.zeros(1))

    np.testing.assert_allclose([gradient[0], curvature[0]], [0, np.diff(exact, 2)[0] / step**2], atol=2e-5)


@pytest.mark.parametrize(
    ("make", "trials"), [(lambda x: dist.Bernoulli(logits=x), 1), (lambda x: dist.Binomial(5, logits=x), 5)]
)
def test_density_at_a_logit_of_zero(make, trials):
    logits = np.array([0.0, 1.5])

    _, gradient, curvature = with_derivatives(lambda x: log_density(make(x), 1))(logits)

    np.testing.assert_allclose(gradient, 1 - trials * expit(logits))
    np.testing.assert_allclose(curvature, -trials * expit(logits) * expit(-logits))


def test_beta_density_has_finite_derivatives_at_and_beyond_the_ends_of_its_support():
    y = np.array([-1.0, 0.0, 1.0, 2.0])

    def soft_density(x):
        return jnp.exp(0.25 * log_density(dist.Beta(x, 2 * x), y)).sum()

    np.testing.assert_array_equal(with_derivatives(soft_density)(np.array([1.5])), 0)


def test_beta_fisher_features_give_the_covariance_of_the_sufficient_statistics():
    shapes = np.array([0.4, 3.0])

    def features(shapes):
        beta = dist.Beta(*shapes)
        return jnp.concatenate(closed_forms(beta).fisher_features(beta))

    jacobian = compiled(jax.jacfwd(features))(shapes)

    expected = np.diag(polygamma(1, shapes)) - polygamma(1, shapes.sum())
    np.testing.assert_allclose(jacobian.T @ jacobian, expected)

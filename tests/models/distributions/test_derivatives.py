"""First and second derivatives, under jit and vmap, against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats
from scipy.special import expit

from postbayes._models.distributions import log_density, log_power_integral

# Each family along a line through its parameters, with ordinary points and extreme ones.
FAMILIES = {
    "student": (lambda x: dist.StudentT(jnp.exp(x), x, jnp.exp(-x)), [-1.0, 3.0], [30.0]),
    "gamma": (lambda x: dist.Gamma(jnp.exp(x), jnp.exp(2 * x)), [0.0, 2.0], [-3.0]),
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


def with_derivatives(function):
    return jax.jit(jax.vmap(lambda x: jax.jvp(jax.value_and_grad(function), (x,), (1.0,))))


@pytest.mark.parametrize("family", FAMILIES)
def test_integral(family):
    make, ordinary, extreme = FAMILIES[family]
    step = 1e-4
    points = np.r_[np.add.outer([-step, 0, step], ordinary).ravel(), extreme]

    # The power varies too, so its derivative is tested with the rest.
    (value, slope), (_, curvature) = with_derivatives(
        lambda x: log_power_integral(make(x), 0.3 + 0.1 * jnp.sin(x)).sum()
    )(points)

    assert np.isfinite([slope, curvature]).all()
    value, slope, curvature = (
        np.reshape(each[: -len(extreme)], (3, -1)) for each in (value, slope, curvature)
    )
    np.testing.assert_allclose(slope[1], (value[2] - value[0]) / (2 * step), atol=2e-6)
    np.testing.assert_allclose(curvature[1], (slope[2] - slope[0]) / (2 * step), atol=2e-5)


def test_binomial_integral_at_even_odds():
    """The rule switches to counting failures here, so differences of its own values are no oracle."""
    counts, step = np.arange(61), 1e-3
    exact = [np.log((stats.binom.pmf(counts, 60, expit(x)) ** 1.25).sum()) for x in (-step, 0, step)]

    (_, slope), (_, curvature) = with_derivatives(
        lambda x: log_power_integral(dist.Binomial(60, logits=x), 0.25)
    )(np.zeros(1))

    np.testing.assert_allclose([slope[0], curvature[0]], [0, np.diff(exact, 2)[0] / step**2], atol=2e-5)


@pytest.mark.parametrize(
    ("make", "trials"), [(lambda x: dist.Bernoulli(logits=x), 1), (lambda x: dist.Binomial(5, logits=x), 5)]
)
def test_density_at_a_logit_of_zero(make, trials):
    logits = np.array([0.0, 1.5])

    (_, slope), (_, curvature) = with_derivatives(lambda x: log_density(make(x), 1))(logits)

    np.testing.assert_allclose(slope, 1 - trials * expit(logits))
    np.testing.assert_allclose(curvature, -trials * expit(logits) * expit(-logits))

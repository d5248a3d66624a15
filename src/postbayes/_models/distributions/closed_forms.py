"""The peak of the log density, and the log of the integral of p^(1+b), family by family.

Each formula reads only the parameters that it needs, so its result is no larger than they are.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import gammaln, logsumexp, xlogy

from postbayes._models.distributions import counts
from postbayes._models.distributions.structure import (
    CATEGORICALS,
    NEGATIVE_BINOMIALS,
    as_float,
    binomial_logs,
    safe_log,
)

_LOG_2PI = math.log(2 * math.pi)


class Form(NamedTuple):
    """The two formulas of one family."""

    log_peak: Callable[[Any], Array]
    log_integral: Callable[[Any, Array], Array]


def _fixed_shape(log_peak: Callable[[Any], Array], rest: Callable[[Any, Array], Any]) -> Form:
    """A family whose integral is peak^b times a factor, `exp(rest)`, that is free of its scale."""
    return Form(log_peak, lambda d, b: b * log_peak(d) + rest(d, b))


def _log(value: Any) -> Array:
    return jnp.log(as_float(value))


def _log_det(triangle: Array) -> Array:
    return _log(jnp.diagonal(triangle, axis1=-2, axis2=-1)).sum(-1)


def _dimension(d: Any) -> int:
    return math.prod(d.event_shape)


def _gaussian(log_scale: Callable[[Any], Array]) -> Form:
    return _fixed_shape(
        lambda d: -log_scale(d) - _dimension(d) / 2 * _LOG_2PI,
        lambda d, b: -_dimension(d) / 2 * jnp.log1p(b),
    )


def _exponential(log_peak: Callable[[Any], Array]) -> Form:
    return _fixed_shape(log_peak, lambda d, b: -jnp.log1p(b))


def _student(log_scale: Callable[[Any], Array], df: Callable[[Any], Any]) -> Form:
    def peak_and_ratio(d: Any, b: Array | float) -> tuple[Array, Array]:
        half, nu = _dimension(d) / 2, as_float(df(d))
        plain, powered = counts.log_rising(jnp.stack([nu / 2, nu / 2 + b * (nu / 2 + half)]), half)
        return plain - half * jnp.log(math.pi * nu) - log_scale(d), plain - powered

    def log_integral(d: Any, b: Array) -> Array:
        log_peak, log_ratio = peak_and_ratio(d, b)
        return b * log_peak + log_ratio

    return Form(lambda d: peak_and_ratio(d, 0.0)[0], log_integral)


def _log_normal_peak(d: Any) -> Array:
    return d.scale**2 / 2 - d.loc - _log(d.scale) - _LOG_2PI / 2


def _gamma_peak(d: Any) -> Array:
    shape = as_float(d.concentration)
    at_mode = _log(d.rate) + xlogy(shape - 1, shape - 1) - (shape - 1) - gammaln(shape)
    return jnp.where(shape < 1, -d.entropy(), at_mode)


def _tilted(shape: Array, b: Array) -> tuple[Array, Array]:
    """The shape of x^(shape-1) raised to 1+b (or 1, if that diverges), and whether it converges."""
    tilted = shape + b * (shape - 1)
    return jnp.where(tilted <= 0, 1.0, tilted), ~(tilted <= 0)


def _gamma_integral(d: Any, b: Array) -> Array:
    shape = as_float(d.concentration)
    tilted, finite = _tilted(shape, b)
    value = b * _log(d.rate) + gammaln(tilted) - (1 + b) * gammaln(shape) - tilted * jnp.log1p(b)
    return jnp.where(finite, value, jnp.inf)


def _log_beta(shapes: Array) -> Array:
    return gammaln(shapes).sum(-1) - gammaln(shapes.sum(-1))


def _dirichlet(concentration: Callable[[Any], Array]) -> Form:
    def log_peak(d: Any) -> Array:
        shapes = as_float(concentration(d))
        excess = (shapes - 1).sum(-1)
        at_mode = xlogy(shapes - 1, shapes - 1).sum(-1) - xlogy(excess, excess) - _log_beta(shapes)
        return jnp.where(
            (shapes < 1).any(-1), -dist.Dirichlet(shapes, validate_args=False).entropy(), at_mode
        )

    def log_integral(d: Any, b: Array) -> Array:
        shapes = as_float(concentration(d))
        tilted, finite = _tilted(shapes, b)
        return jnp.where(finite.all(-1), _log_beta(tilted) - (1 + b) * _log_beta(shapes), jnp.inf)

    return Form(log_peak, log_integral)


def _log_probs(d: Any) -> Array:
    """The log probability of each category, kept finite so that derivatives are."""
    if type(d) is dist.CategoricalLogits:
        return jnp.maximum(jax.nn.log_softmax(as_float(d.logits)), -700)
    return safe_log(as_float(d.probs))


def _bernoulli_integral(d: Any, b: Array) -> Array:
    log_success, log_failure = binomial_logs(d)
    return jnp.logaddexp((1 + b) * log_success, (1 + b) * log_failure)


def _geometric_integral(d: Any, b: Array) -> Array:
    if type(d) is dist.GeometricLogits:
        logits = as_float(d.logits)
        log_success, log_failure = -jax.nn.softplus(-logits), -jax.nn.softplus(logits)
    else:
        log_success, log_failure = _log(d.probs), jnp.log1p(-jnp.minimum(as_float(d.probs), 1 - 1e-16))
    return (1 + b) * log_success - jnp.log(-jnp.expm1((1 + b) * log_failure))


_BETA = _dirichlet(lambda d: jnp.stack(jnp.broadcast_arrays(d.concentration1, d.concentration0), -1))

FORMS: dict[type, Form] = {
    dist.Normal: _gaussian(lambda d: _log(d.scale)),
    dist.HalfNormal: _gaussian(lambda d: _log(d.scale / 2)),
    dist.MultivariateNormal: _gaussian(lambda d: _log_det(d.scale_tril)),
    dist.LowRankMultivariateNormal: _gaussian(
        lambda d: _log_det(d._capacitance_tril) + _log(d.cov_diag).sum(-1) / 2
    ),
    dist.LogNormal: _fixed_shape(
        _log_normal_peak, lambda d, b: -jnp.log1p(b) / 2 - b * d.scale**2 / (2 * (1 + b))
    ),
    dist.StudentT: _student(lambda d: _log(d.scale), lambda d: d.df),
    dist.Cauchy: _student(lambda d: _log(d.scale), lambda d: 1.0),
    dist.HalfCauchy: _student(lambda d: _log(d.scale / 2), lambda d: 1.0),
    dist.MultivariateStudentT: _student(lambda d: _log_det(d.scale_tril), lambda d: d.df),
    dist.Exponential: _exponential(lambda d: _log(d.rate)),
    dist.Laplace: _exponential(lambda d: -_log(2 * d.scale)),
    dist.AsymmetricLaplace: _exponential(lambda d: -_log(d.scale * (d.asymmetry + 1 / d.asymmetry))),
    dist.AsymmetricLaplaceQuantile: _exponential(lambda d: _log(d.quantile * (1 - d.quantile) / d.scale)),
    dist.Logistic: _fixed_shape(
        lambda d: -_log(4 * d.scale), lambda d, b: b * math.log(4) + 2 * gammaln(1 + b) - gammaln(2 + 2 * b)
    ),
    dist.Uniform: _fixed_shape(lambda d: -_log(d.high - d.low), lambda d, b: 0.0),
    dist.DiscreteUniform: _fixed_shape(lambda d: -_log(d.high - d.low + 1), lambda d, b: 0.0),
    dist.Dirichlet: _dirichlet(lambda d: d.concentration),
    dist.Poisson: Form(counts.poisson_peak, counts.poisson_integral),
    **dict.fromkeys((dist.Beta, dist.BetaProportion), _BETA),
    **dict.fromkeys((dist.Gamma, dist.Chi2), Form(_gamma_peak, _gamma_integral)),
    **dict.fromkeys(
        (dist.BernoulliLogits, dist.BernoulliProbs),
        Form(lambda d: jnp.maximum(*binomial_logs(d)), _bernoulli_integral),
    ),
    **dict.fromkeys(
        CATEGORICALS,
        Form(lambda d: _log_probs(d).max(-1), lambda d, b: logsumexp((1 + b) * _log_probs(d), -1)),
    ),
    **dict.fromkeys(
        (dist.GeometricLogits, dist.GeometricProbs), Form(lambda d: binomial_logs(d)[0], _geometric_integral)
    ),
    **dict.fromkeys(
        (dist.BinomialLogits, dist.BinomialProbs), Form(counts.binomial_peak, counts.binomial_integral)
    ),
    **dict.fromkeys(
        NEGATIVE_BINOMIALS, Form(counts.negative_binomial_peak, counts.negative_binomial_integral)
    ),
}

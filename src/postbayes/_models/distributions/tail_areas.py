"""The probability of a value at least as low, and at least as high, as an observation."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.nn import sigmoid
from jax.scipy.special import betainc, gammainc, gammaincc, ndtr
from jax.typing import ArrayLike
from numpyro.distributions import Distribution

from postbayes._models.distributions.structure import (
    NEGATIVE_BINOMIALS,
    ZERO_INFLATED,
    as_float,
    binomial_logs,
    bounds,
    describes_density,
    innermost,
    is_discrete,
)

Pair = tuple[Array, Array]


def tails(distribution: Distribution, y: ArrayLike) -> Pair | None:
    """P(Y <= y) and P(Y >= y), each with the shape of `log_prob(y)`.

    For the common families each is accurate far into its own tail. For others they come from `cdf`, so the
    upper one is lost below about 1e-16.

    Returns:
        The pair, or None for a distribution that is multivariate, is unordered or has no `cdf`.
    """
    if distribution.event_shape:
        return None
    d, y = innermost(distribution), as_float(y)
    pair = _TAILS.get(type(d), _from_cdf)(d, y)
    if pair is None:
        return None
    low, high = bounds(d)
    shape = jnp.broadcast_shapes(y.shape, distribution.batch_shape)
    lower = jnp.where(y < low, 0.0, jnp.where(y >= high, 1.0, pair[0]))
    upper = jnp.where(y > high, 0.0, jnp.where(y <= low, 1.0, pair[1]))
    return jnp.broadcast_to(lower.clip(0, 1), shape), jnp.broadcast_to(upper.clip(0, 1), shape)


def _from_cdf(d: Any, y: Array) -> Pair | None:
    if not describes_density(d, "cdf"):
        return None
    try:
        if is_discrete(d):
            return d.cdf(jnp.floor(y)), 1 - d.cdf(jnp.ceil(y) - 1)
        lower = d.cdf(y)
    except NotImplementedError:
        return None
    return lower, 1 - lower


def _symmetric(beyond: Callable[[Any, Array], Array]) -> Callable[[Any, Array], Pair]:
    """Both tails, from the probability of lying more than z >= 0 scales above `loc`."""

    def both(d: Any, y: Array) -> Pair:
        z = (y - d.loc) / d.scale
        far = beyond(d, jnp.abs(z))
        return jnp.where(z < 0, far, 1 - far), jnp.where(z < 0, 1 - far, far)

    return both


def _incomplete_betas(lower: tuple[Any, Any, Any], upper: tuple[Any, Any, Any]) -> Pair:
    """Two values of `betainc` in one call, since each call is slow to compile."""
    arguments = jnp.stack(jnp.broadcast_arrays(*(as_float(each) for each in (*lower, *upper))))
    values = betainc(arguments[0::3], arguments[1::3], arguments[2::3])
    return values[0], values[1]


def _exponential(hazard: Array) -> Pair:
    return -jnp.expm1(-hazard), jnp.exp(-hazard)


def _gamma(d: Any, y: Array) -> Pair:
    shape = as_float(d.concentration)
    return gammainc(shape, d.rate * y), gammaincc(shape, d.rate * y)


def _beta(d: Any, y: Array) -> Pair:
    return _incomplete_betas(
        (d.concentration1, d.concentration0, y), (d.concentration0, d.concentration1, 1 - y)
    )


def _poisson(d: Any, y: Array) -> Pair:
    return gammaincc(jnp.floor(y) + 1, as_float(d.rate)), gammainc(jnp.ceil(y), as_float(d.rate))


def _negative_binomial(d: Any, y: Array) -> Pair:
    size, rate = d.concentration, as_float(d.rate)
    return _incomplete_betas(
        (size, jnp.floor(y) + 1, 1 / (1 + 1 / rate)), (jnp.ceil(y), size, 1 / (1 + rate))
    )


def _binomial(d: Any, y: Array) -> Pair:
    success, failure = (jnp.exp(each) for each in binomial_logs(d))
    below, above = jnp.floor(y), jnp.ceil(y)
    return _incomplete_betas(
        (d.total_count - below, below + 1, failure), (above, d.total_count - above + 1, success)
    )


def _bernoulli(d: Any, y: Array) -> Pair:
    log_success, log_failure = binomial_logs(d)
    return jnp.exp(log_failure), jnp.exp(log_success)


def _geometric(d: Any, y: Array) -> Pair:
    log_failure = jnp.log1p(-as_float(d.probs))
    return -jnp.expm1((jnp.floor(y) + 1) * log_failure), jnp.exp(jnp.ceil(y) * log_failure)


def _zero_inflated(d: Any, y: Array) -> Pair | None:
    pair = tails(d.base_dist, y)
    if pair is None:
        return None
    return d.gate * (y >= 0) + (1 - d.gate) * pair[0], d.gate * (y <= 0) + (1 - d.gate) * pair[1]


_normal = _symmetric(lambda d, z: ndtr(-z))

_TAILS: dict[type, Callable[[Any, Array], Pair | None]] = {
    dist.Normal: _normal,
    dist.LogNormal: lambda d, y: _normal(d, jnp.log(y)),
    dist.StudentT: _symmetric(lambda d, z: betainc(as_float(d.df) / 2, 0.5, d.df / (d.df + z**2)) / 2),
    dist.Cauchy: _symmetric(lambda d, z: jnp.arctan2(1.0, z) / jnp.pi),
    dist.Laplace: _symmetric(lambda d, z: jnp.exp(-z) / 2),
    dist.Logistic: _symmetric(lambda d, z: sigmoid(-z)),
    dist.Exponential: lambda d, y: _exponential(d.rate * y),
    dist.Weibull: lambda d, y: _exponential((y / d.scale) ** d.concentration),
    dist.Poisson: _poisson,
    **dict.fromkeys((dist.Gamma, dist.Chi2), _gamma),
    **dict.fromkeys((dist.Beta, dist.BetaProportion), _beta),
    **dict.fromkeys((dist.BernoulliLogits, dist.BernoulliProbs), _bernoulli),
    **dict.fromkeys((dist.BinomialLogits, dist.BinomialProbs), _binomial),
    **dict.fromkeys((dist.GeometricLogits, dist.GeometricProbs), _geometric),
    **dict.fromkeys(NEGATIVE_BINOMIALS, _negative_binomial),
    **dict.fromkeys(ZERO_INFLATED, _zero_inflated),
}

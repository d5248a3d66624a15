"""Log densities for hot paths.

Most are NumPyro's own. The exceptions are families where that is slow over many rows and draws, or where its
derivative is wrong at a logit of exactly 0, which is where an optimiser may well start.
"""

import copy
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import gammaln
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from postbayes._models.distributions.counts import log_rising
from postbayes._models.distributions.structure import NEGATIVE_BINOMIALS, as_float


def log_density(distribution: Distribution, y: ArrayLike) -> Array:
    """`distribution.log_prob(y)`, but -inf outside the support whether or not NumPyro validates."""
    d: Any = distribution
    y = jnp.asarray(y)
    if type(d) is dist.Unit:
        return jnp.asarray(d.log_factor)
    if type(d) is dist.ExpandedDistribution:
        value = log_density(d.base_dist, y)
        return jnp.broadcast_to(value, jnp.broadcast_shapes(value.shape, d.batch_shape))
    if type(d) is dist.Independent:
        return log_density(d.base_dist, y).sum(tuple(range(-d.reinterpreted_batch_ndims, 0)))
    if type(d) is dist.MaskedDistribution:
        mask = jnp.asarray(d._mask)
        with suppress(NotImplementedError):  # masked values may be anything, and must not spoil derivatives
            y = jnp.where(mask.reshape(mask.shape + (1,) * d.event_dim), y, d.support.feasible_like(y))
        return jnp.where(mask, log_density(d.base_dist, y), 0.0)
    if (
        d.support is None
        or constraints.is_dependent(d.support)
        or type(d)._validate_sample is not Distribution._validate_sample
    ):
        return d.log_prob(y)

    d = copy.copy(d)
    d._validate_args = False
    if type(d) in _HOT and d.support is constraints.real:
        return _HOT[type(d)](d, as_float(y))
    inside = d.support(y)
    if type(d) not in _HOT:
        return jnp.where(inside, d.log_prob(y), -jnp.inf)
    # A term that depends on y alone is shared by all draws; selecting among the results is not.
    return _HOT[type(d)](d, as_float(jnp.where(inside, y, 0))) + jnp.where(inside, 0.0, -jnp.inf)


def smooth_log_mass(distribution: Distribution, counts: Array) -> Array:
    """The log mass within the support, extended by its own formula to counts that are not whole."""
    if type(distribution) in _HOT:
        return _HOT[type(distribution)](distribution, counts)
    return as_float(_unvalidated(distribution).log_prob(counts))


def _unvalidated(value: Any) -> Any:
    """A copy in which neither a distribution nor its parts check their arguments."""
    if type(value) in (list, tuple):
        return type(value)(_unvalidated(each) for each in value)
    if not isinstance(value, Distribution):
        return value
    clone = copy.copy(value)
    vars(clone).update({name: _unvalidated(each) for name, each in vars(value).items()}, _validate_args=False)
    return clone


def _normal(d: Any, y: Array) -> Array:
    # Each operation on the rows is a pass over them, so the constants are gathered with the scale.
    return -(jnp.log(d.scale) + 0.5 * math.log(2 * math.pi)) - ((y - d.loc) * (0.5**0.5 / d.scale)) ** 2


def _softplus(z: Array) -> Array:
    """log(1 + exp(z)), faster than JAX's. Both terms take 0 as negative, so derivatives are right there."""
    is_positive = z > 0
    return jnp.where(is_positive, z, 0) + jnp.log1p(jnp.exp(jnp.where(is_positive, -z, z)))


def _bernoulli(d: Any, y: Array) -> Array:
    return -_softplus((1 - 2 * y) * d.logits)


def _log_choose(trials: Array, y: Array) -> Array:
    return gammaln(trials + 1) - gammaln(y + 1) - gammaln(trials - y + 1)


def _binomial(d: Any, y: Array) -> Array:
    trials = as_float(d.total_count)
    return _log_choose(trials, y) + y * d.logits - trials * _softplus(d.logits)


def _beta_binomial(d: Any, y: Array) -> Array:
    trials, a, b = (as_float(each) for each in (d.total_count, d.concentration1, d.concentration0))
    return _log_choose(trials, y) + log_rising(a, y) + log_rising(b, trials - y) - log_rising(a + b, trials)


def _negative_binomial(d: Any, y: Array) -> Array:
    size, rate = as_float(d.concentration), as_float(d.rate)
    failures = y * jnp.log1p(jnp.where(y == 0, 0.0, rate))
    return log_rising(size, y) - gammaln(y + 1) - size * jnp.log1p(1 / rate) - failures


_HOT: dict[type, Callable[[Any, Array], Array]] = {
    dist.Normal: _normal,
    dist.BernoulliLogits: _bernoulli,
    dist.BetaBinomial: _beta_binomial,
    dist.BinomialLogits: _binomial,
    dist.StudentT: lambda d, y: d.log_prob(y),
    **dict.fromkeys(NEGATIVE_BINOMIALS, _negative_binomial),
}

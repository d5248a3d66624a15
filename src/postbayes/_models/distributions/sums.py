"""A rule of fixed size that sums over any scalar distribution on the integers."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.nn import sigmoid
from numpyro.distributions import Distribution

from postbayes._models.distributions.counts import gauss_legendre, head_weights
from postbayes._models.distributions.densities import log_density, smooth_log_mass
from postbayes._models.distributions.quadrature import Rule
from postbayes._models.distributions.structure import as_float, bounds, leading

_MOST_LISTED = 256
_BLIND_REACH = 1e5  # how far to look when the distribution has no finite mean and variance


def sum_rule(distribution: Distribution, *, fine: bool = False) -> Rule:
    """Every count if there are few; otherwise those at both ends, and an integral over real counts between.

    Args:
        distribution: A scalar discrete distribution.
        fine: Use more terms and a wider window, in order to check the usual rule.
    """
    ndim = len(distribution.batch_shape)
    low, high = bounds(distribution)
    if isinstance(low, int) and isinstance(high, int) and high - low < _MOST_LISTED:
        log_p = as_float(log_density(distribution, leading(jnp.arange(low, high + 1), ndim)))
        return Rule(log_p, jnp.zeros(()), jnp.ones(()))

    terms, count = (128, 320) if fine else (64, 128)
    first, last = lax.stop_gradient(_window(distribution, reach=4.0 if fine else 1.0))
    span = last - first
    ends = leading(head_weights(terms), ndim)
    steps = leading(np.arange(terms + 3.0), ndim)
    every = leading(np.arange(2.0 * (terms + 3) + count), ndim)
    few = span < len(every)

    # The nodes crowd towards both ends, where the mass may change fastest.
    nodes, weights = (leading(each, ndim) for each in gauss_legendre(count))
    length = jnp.maximum(span, len(every)) + 1
    edge = jnp.log(length / terms - 1)
    share = sigmoid(edge * (2 * nodes - 1))
    middle = first - 0.5 + length * share
    middle_weights = 2 * edge * weights * length * share * (1 - share)

    ends = jnp.broadcast_to(ends, (len(ends), *span.shape))
    counts = jnp.where(
        few, first + jnp.minimum(every, span), jnp.concatenate([first + steps, middle, last - steps])
    )
    weights = jnp.where(few, every <= span, jnp.concatenate([ends, middle_weights, ends]))
    return Rule(smooth_log_mass(distribution, counts), jnp.zeros(()), weights)


def _window(distribution: Distribution, reach: float) -> tuple[Array, Array]:
    """The first and last counts that matter, each with the batch shape."""
    low, high = (as_float(each) for each in bounds(distribution))
    try:
        mean, variance = as_float(distribution.mean), as_float(distribution.variance)
    except NotImplementedError:
        mean = variance = as_float(jnp.nan)
    known = jnp.isfinite(mean + variance)
    sd = jnp.sqrt(jnp.maximum(variance, 0))
    dispersion = variance / jnp.maximum(mean - jnp.where(jnp.isfinite(low), low, mean - sd), 1e-100)
    radius = reach * jnp.where(known, 12 * sd + 40 * dispersion + 40, _BLIND_REACH)
    middle = jnp.where(known, mean, jnp.clip(0.0, low, high))
    window = jnp.maximum(jnp.floor(middle - radius), low), jnp.minimum(jnp.ceil(middle + radius), high)
    first, last = (jnp.broadcast_to(each, distribution.batch_shape) for each in window)
    return first, last

"""Log densities for hot paths."""

import copy
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints


def log_density(distribution: Distribution, y: ArrayLike) -> Array:
    """`distribution.log_prob(y)`, but -inf outside the support whether or not NumPyro validates."""
    d: Any = distribution
    y = jnp.asarray(y)
    if type(d) is dist.ExpandedDistribution:
        value = log_density(d.base_dist, y)
        return jnp.broadcast_to(value, jnp.broadcast_shapes(value.shape, d.batch_shape))
    if type(d) is dist.Independent:
        return log_density(d.base_dist, y).sum(tuple(range(-d.reinterpreted_batch_ndims, 0)))
    if (
        type(d) is dist.MaskedDistribution
        or d.support is None
        or constraints.is_dependent(d.support)
        or type(d)._validate_sample is not Distribution._validate_sample
    ):
        return d.log_prob(y)
    d = copy.copy(d)
    d._validate_args = False
    return jnp.where(d.support(y), d.log_prob(y), -jnp.inf)

"""Parameters that have a prior of their own and a bounded range."""

import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to


class Flat(eqx.Module):
    """A constant density on the positive numbers."""

    support = constraints.positive

    def log_prob(self, value: Array) -> Array:
        return jnp.zeros_like(value)


class InverseGammaVariance(eqx.Module):
    """The prior on a scale whose square is InverseGamma(a, b)."""

    a: float
    b: float
    support = constraints.positive

    def log_prob(self, value: Array) -> Array:
        constant = math.log(2) + self.a * jnp.log(self.b) - gammaln(self.a)
        return constant - (2 * self.a + 1) * jnp.log(value) - self.b / value**2


class Scalar(eqx.Module):
    """One parameter with a prior of its own, reached from the real line, on which 0 maps to its start."""

    prior: Any
    shift: float

    def __call__(self, free: Array) -> tuple[Array, Array]:
        """The value, and the log Jacobian of the map to it."""
        transform = biject_to(self.prior.support)
        value = transform(free + self.shift)
        return value, transform.log_abs_det_jacobian(free + self.shift, value)

    @property
    def start(self) -> Array:
        """The value at 0."""
        return self(jnp.zeros(()))[0]

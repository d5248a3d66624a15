"""State-space models: how the state moves, and what the sensors see of it."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from postbayes.streams._algebra import product


class System(eqx.Module):
    """x' = F(x) + N(0, Q) and y = H(x) + N(0, R), where F and H are matrices or traced functions."""

    F: Any
    H: Any
    Q: Any
    R: Any

    def over(self, gap: Array) -> tuple[Any, Array]:
        """F and Q for one step, which in a model with continuous time depend on its length."""
        return self.F, self.Q


class LocalTrend(System):
    """A level and its slope, as random walks in continuous time. The diagonal of Q holds their rates."""

    def over(self, gap: Array) -> tuple[Any, Array]:
        level, slope = self.Q[0, 0] * gap, self.Q[1, 1] * gap
        noise = [[level + slope * gap**2 / 3, slope * gap / 2], [slope * gap / 2, slope]]
        return jnp.array([[1, gap], [0, 1]]), jnp.array(noise)


def image(mapping: Any, state: Array) -> Array:
    """Where a matrix or a function takes a state."""
    return jnp.asarray(mapping(state)) if callable(mapping) else product(mapping, state)


def jacobian(mapping: Any, state: Array) -> Array:
    """The matrix that stands for it near that state."""
    return jax.jacfwd(mapping)(state) if callable(mapping) else mapping

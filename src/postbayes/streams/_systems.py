"""State-space models: how the state moves, and what the sensors see of it."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes.streams._algebra import product, solve


class System(eqx.Module):
    """x' = F(x) + N(0, Q) and y = H(x) + N(0, R), where F and H are matrices or traced functions.

    If the sensors can never reveal some part of the state, the rows of `observable` span the rest.
    """

    F: Any
    H: Any
    Q: Any
    R: Any
    observable: Any = None

    def over(self, gap: Array) -> tuple[Any, Array]:
        """F and Q for one step, which in a model with continuous time depend on its length."""
        return self.F, self.Q

    def widened(self, cov: Array, factor: Array) -> Array:
        """The covariance with its observable part multiplied. Nothing would ever narrow the rest again."""
        if self.observable is None:
            return cov * factor

        def in_part() -> Array:
            link = product(self.observable, cov)
            part = product(link.T, solve(product(link, self.observable.T), link, singular=True))
            return cov + (factor - 1) * part

        return jax.lax.cond(factor > 1, in_part, lambda: cov)


class LocalTrend(System):
    """A level and its slope, as random walks in continuous time. The diagonal of Q holds their rates."""

    def over(self, gap: Array) -> tuple[Any, Array]:
        level, slope = self.Q[0, 0] * gap, self.Q[1, 1] * gap
        noise = [[level + slope * gap**2 / 3, slope * gap / 2], [slope * gap / 2, slope]]
        return jnp.array([[1, gap], [0, 1]]), jnp.array(noise)


def observable_part(F: Any, H: Any) -> np.ndarray | None:
    """Orthonormal rows that span those of H, HF, HF², ... None if that is all or nothing, or for functions."""
    if callable(F) or callable(H):
        return None
    basis, new = H[:0], H
    while len(new) and len(basis) < len(F):
        new = new / np.maximum(np.abs(new).max(axis=1, keepdims=True), 1e-300)
        for _ in range(2):  # The second time removes what rounding left.
            new = new - new @ basis.T @ basis
        _, lengths, directions = np.linalg.svd(new, full_matrices=False)
        directions = directions[lengths > 1e-12]
        basis, new = np.vstack([basis, directions]), directions @ F
    return basis if 0 < len(basis) < len(F) else None


def image(mapping: Any, state: Array) -> Array:
    """Where a matrix or a function takes a state."""
    return jnp.asarray(mapping(state)) if callable(mapping) else product(mapping, state)


def jacobian(mapping: Any, state: Array) -> Array:
    """The matrix that stands for it near that state."""
    return jax.jacfwd(mapping)(state) if callable(mapping) else mapping

"""Linear algebra that a compiled loop can inline. On a tiny matrix a library call costs more than its sums."""

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_factor, cho_solve

SMALL = 6


def product(left: Array, right: Array) -> Array:
    """A matrix times a matrix or a vector."""
    if max(*left.shape, *right.shape) > SMALL:
        return left @ right
    if right.ndim == 1:
        return jnp.sum(left * right, axis=1)
    return jnp.sum(left[:, :, None] * right[None], axis=1)


def symmetric(matrix: Array) -> Array:
    """The matrix without the asymmetry that rounding leaves."""
    return (matrix + matrix.T) / 2


def solve(matrix: Array, right: Array, *, singular: bool = False) -> Array:
    """Solve for a positive definite matrix, or by a generalised inverse for one that may be `singular`."""
    if right.ndim == 1:
        return solve(matrix, right[:, None], singular=singular)[:, 0]
    size, diagonal = len(matrix), jnp.diagonal(matrix)
    if size > SMALL and not singular:
        return cho_solve(cho_factor(matrix), right)
    if size > SMALL:
        unit = jnp.sqrt(jnp.where(diagonal > 0, diagonal, 1))[:, None]
        return jnp.linalg.pinv(matrix / unit / unit.T, rtol=1e-14, hermitian=True) @ (right / unit) / unit
    both = jnp.concatenate([matrix, right], axis=1)
    for j in range(size):  # Gauss-Jordan elimination, which such a matrix allows without pivoting
        row = both[j] / both[j, j]
        if singular:
            row = jnp.where(both[j, j] > 1e-14 * diagonal[j], row, 0)
        both = jnp.where(jnp.arange(size)[:, None] == j, row, both - both[:, j, None] * row)
    return both[:, size:]


def quadratic(matrix: Array, vector: Array) -> Array:
    """The squared Mahalanobis length of a vector under this covariance."""
    return jnp.sum(vector * solve(matrix, vector))

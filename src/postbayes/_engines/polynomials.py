"""Polynomials in several variables."""

import itertools
from types import ModuleType
from typing import TypeVar

import numpy as np
from jax import Array

ArrayT = TypeVar("ArrayT", np.ndarray, Array)


def monomials(size: int, degree: int) -> np.ndarray:
    """A row for each monomial, lowest degree first, listing its factors: 0 for a 1, and k for variable k − 1."""
    factors = itertools.combinations_with_replacement(range(size + 1), degree)
    return np.array(sorted(factors, key=np.count_nonzero))


def terms(z: ArrayT, table: np.ndarray | Array, xp: ModuleType = np) -> ArrayT:
    """The value of each monomial in the table, for variables along the last axis. `xp` is NumPy or JAX's NumPy."""
    factors = xp.concatenate([xp.ones_like(z[..., :1]), z], axis=-1)
    product = factors[..., table[:, 0]]
    for column in range(1, table.shape[1]):
        product = product * factors[..., table[:, column]]
    return product


def gradient_and_hessian(coefficients: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """A polynomial's gradient and Hessian at 0, from its coefficients in the order of `monomials`."""
    upper = np.zeros((size, size))
    upper[np.triu_indices(size)] = coefficients[1 + size : (size + 1) * (size + 2) // 2]
    return coefficients[1 : 1 + size], upper + upper.T

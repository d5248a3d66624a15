"""Polynomials in several variables."""

import itertools
from typing import Any

import numpy as np


def monomials(size: int, degree: int) -> np.ndarray:
    """A row for each monomial, lowest degree first, listing its factors: 0 for a 1, and k for variable k − 1."""
    found = itertools.combinations_with_replacement(range(size + 1), degree)
    return np.array(sorted(found, key=np.count_nonzero))


def terms(z: Any, table: Any, xp: Any = np) -> Any:
    """The value of each monomial, for variables along the last axis."""
    factors = xp.concatenate([xp.ones_like(z[..., :1]), z], axis=-1)
    product = factors[..., table[:, 0]]
    for column in range(1, table.shape[1]):
        product = product * factors[..., table[:, column]]
    return product


def slope_and_bend(coefficients: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The gradient and the Hessian at 0, from coefficients in the order of `monomials`."""
    upper = np.zeros((size, size))
    upper[np.triu_indices(size)] = coefficients[1 + size : (size + 1) * (size + 2) // 2]
    return coefficients[1 : 1 + size], upper + upper.T

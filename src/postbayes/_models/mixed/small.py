"""Linear algebra on very many small matrices at once.

A matrix is shaped (rows, columns, ...) and a vector (rows, ...), with the batch last, so that each step is one long
operation. A matrix that is not positive definite gives NaN, and leaves the rest of the batch alone.
"""

import numpy as np


def cholesky(matrix: np.ndarray, columns: int | None = None) -> np.ndarray:
    """The lower Cholesky factor L, or its first `columns`. Only the lower triangle is read."""
    columns = len(matrix) if columns is None else columns
    factor = np.zeros((len(matrix), columns, *matrix.shape[2:]))
    for j in range(columns):
        column = matrix[j:, j]
        if j:
            column = column - np.einsum("ak...,k...->a...", factor[j:, :j], factor[j, :j])
        np.sqrt(column[:1], out=factor[j : j + 1, j])
        np.divide(column[1:], factor[j, j], out=factor[j + 1 :, j])
    return factor


def log_determinant(factor: np.ndarray) -> np.ndarray:
    """log |L|, for the columns that the factor has. That is half the log determinant of L Lᵀ."""
    total = np.zeros(factor.shape[2:])
    for start in range(0, factor.shape[1], 4):  # Logs are dear, and a few pivots cannot overflow.
        pivots = factor[start, start]
        for j in range(start + 1, min(start + 4, factor.shape[1])):
            pivots = pivots * factor[j, j]
        total += np.log(pivots)
    return total


def solve_lower(factor: np.ndarray, right: np.ndarray) -> np.ndarray:
    """L⁻¹ b."""
    solution = np.empty((len(right), *np.broadcast_shapes(factor.shape[2:], right.shape[1:])))
    for j in range(len(right)):
        rest = right[j] - np.einsum("k...,k...->...", factor[j, :j], solution[:j]) if j else right[j]
        solution[j] = rest / factor[j, j]
    return solution


def solve_upper(factor: np.ndarray, right: np.ndarray) -> np.ndarray:
    """L⁻ᵀ b."""
    size = len(right)
    return solve_lower(factor[:size, :size].swapaxes(0, 1)[::-1, ::-1], right[::-1])[::-1]


def inverse_from(factor: np.ndarray) -> np.ndarray:
    """(L Lᵀ)⁻¹."""
    size = len(factor)
    reciprocal = np.zeros(factor.shape)
    for i in range(size):
        reciprocal[i, i] = 1 / factor[i, i]
        for j in range(i):
            known = np.einsum("k...,k...->...", factor[i, j:i], reciprocal[j:i, j])
            reciprocal[i, j] = -known * reciprocal[i, i]
    return np.einsum("ka...,kb...->ab...", reciprocal, reciprocal)


def times(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """A b."""
    return np.einsum("ab...,b...->a...", matrix, vector)


def dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """aᵀ b."""
    return np.einsum("a...,a...->...", first, second)

"""Start the quantile rule's future at the check loss's minimisers, with steps as large as their sampling error.

The paper's steps have one size a at every level, so the sd at the level u is at most a × density times the
sampling error: far too little in the tails. Here each level's step is multiplied by a matrix of its own, which
does not depend on the future rows, so the steps still form a martingale.
"""

import numpy as np
from scipy.special import ndtri

from postbayes._engines.runtime.parallel import block_size
from postbayes._engines.simplex import Programme
from postbayes._errors import FitError
from postbayes._objective.small_samples import student_factor
from postbayes._updates.martingale.quantiles.recursion import GRID, SHOWN

_SOLVED = np.concatenate([GRID[:3], GRID[4:-3:5], GRID[-3:]])
"""The levels at which a regression is solved. They include those that are shown."""

_BOOTSTRAPPED = np.array([0.005, 0.025, 0.05, *SHOWN, 0.95, 0.975, 0.995])
_LEAST_DRAWS = 128
_LEAST_DF = 3


def start(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The check loss's coefficients at each level of the grid, shaped (columns, levels)."""
    if x.shape[1] == 1:
        return np.quantile(y, GRID, method="median_unbiased")[None]
    ones = np.ones((1, len(y)))
    solved = np.array([_programme(x, y, level).solve(ones)[0] for level in _SOLVED])
    return (_interpolation(_SOLVED) @ solved).T


def error_roots(x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each level, the symmetric root of those coefficients' sampling covariance, (levels, columns, columns).

    The covariance is the Bayesian bootstrap's, widened by Student's t on the rows beyond the level.
    """
    rows, width = x.shape
    batch = block_size(rows, 2**21, _LEAST_DRAWS)
    batches = -(-max(_LEAST_DRAWS, 8 * width) // batch)
    roots = []
    for level in _BOOTSTRAPPED:
        programme = _programme(x, y, level)
        draws = np.vstack([programme.solve(rng.standard_exponential((batch, rows))) for _ in range(batches)])
        errors = draws[np.isfinite(draws).all(axis=1)] - programme.solve(np.ones((1, rows)))
        df = max(rows * min(level, 1 - level) / width, _LEAST_DF)
        variances, axes = np.linalg.eigh(errors.T @ errors / len(errors) * student_factor(df))
        roots.append(axes * np.sqrt(variances.clip(0)) @ axes.T)
    return np.tensordot(_interpolation(_BOOTSTRAPPED), np.array(roots), axes=1)


def effective_rows(x: np.ndarray, back: np.ndarray) -> np.ndarray:
    """How many rows inform each of the user's coefficients: (Σ g²)² / Σ g⁴, for the weights g of least squares."""
    squares = (x @ back.T) ** 2
    return np.minimum(squares.sum(axis=0) ** 2 / np.sum(squares**2, axis=0), len(x) / x.shape[1])


def _programme(x: np.ndarray, y: np.ndarray, level: float) -> Programme:
    programme = Programme.of(x, y, level, np.ones(len(y)))
    if programme is None:
        raise FitError(f"The check loss has no single minimum at the level {level:g}. Use fewer predictors.")
    return programme


def _interpolation(levels: np.ndarray) -> np.ndarray:
    """The matrix that carries values at these levels to the grid, linearly in the Normal scores."""
    return np.column_stack([np.interp(ndtri(GRID), ndtri(levels), unit) for unit in np.eye(len(levels))])

"""Weighted, reweighted and trimmed least squares in NumPy, for the rough fits that supply starts and scales.

Random subsets have a seed of their own, so that the posterior does not depend on the seed of the fit. Every `x` is
shaped (rows, columns), and its columns arrive centred and scaled.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from postbayes._data.scales import NORMAL_MAD, median, representatives

_SEARCH_ROWS = 1000
_BISQUARE = 3.44
"""The constant of Tukey's bisquare for 85% efficiency, which keeps an MM-estimate near its start."""


class Penalty(NamedTuple):
    """A weak Normal prior on the coefficients, which keeps estimates finite under separation and collinearity."""

    centre: np.ndarray
    precision: np.ndarray

    def covariance(self, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The inverse Hessian (Σ w x xᵀ + precision)⁻¹."""
        hessian = x.T * weights @ x + self.precision
        return np.linalg.inv(hessian + np.diag(1e-13 * np.diag(hessian)))

    def gradient(self, coefficients: np.ndarray) -> np.ndarray:
        """The gradient of the prior's log density."""
        return self.precision @ (self.centre - coefficients)


def least_squares(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray, penalty: Penalty | None = None
) -> np.ndarray:
    """Weighted least squares. Directions that neither the weighted rows nor a penalty determine stay at 0."""
    if penalty is None:
        weighted = x.T * weights
        return _solve(weighted @ x, weighted @ y)
    return penalty.covariance(x, weights) @ (x.T @ (weights * y) + penalty.precision @ penalty.centre)


def reweighted_least_squares(
    x: np.ndarray,
    y: np.ndarray,
    start: np.ndarray,
    weigh: Callable[[np.ndarray, int], np.ndarray],
    steps: int,
    *,
    penalty: Penalty | None = None,
    tolerance: float = 0.0,
) -> np.ndarray:
    """Iteratively reweighted least squares, where `weigh` maps the residuals and the step's number to weights."""
    coefficients = start
    for step in range(steps):
        residuals = y - x @ coefficients
        on_change = None if penalty is None else Penalty(penalty.centre - coefficients, penalty.precision)
        change = least_squares(x, residuals, weigh(residuals, step), on_change)
        coefficients = coefficients + change
        if np.abs(change).max(initial=0) < tolerance:
            break
    return coefficients


def elemental_fits(x: np.ndarray, y: np.ndarray, frequency: np.ndarray, count: int) -> np.ndarray:
    """Exact fits through random sets of as many rows as there are columns, shaped (count, columns)."""
    rows = representatives(frequency, _SEARCH_ROWS)
    subsets = rows[np.random.default_rng(1).integers(rows.size, size=(count, x.shape[1]))]
    x, y = x[subsets], y[subsets]
    return _solve(x.mT @ x, (x.mT @ y[..., None])[..., 0])


def trimmed_fits(x: np.ndarray, y: np.ndarray, frequency: np.ndarray) -> np.ndarray:
    """A few local solutions of least trimmed squares, the best first (Rousseeuw and Van Driessen's search)."""
    size = x.shape[1]
    if size <= 8:
        subsets, survivors = 300, (20, 20, 6, 6, 6, 4, 4, 4)
    else:
        subsets, survivors = (100 if size <= 40 else 10), (8, 6, 4, 3, 3)
    random_starts = elemental_fits(x, y, frequency, subsets)
    rows = representatives(frequency, max(_SEARCH_ROWS, 10 * size))
    x, y = x[rows], y[rows]
    kept = min(y.size, (y.size + size + 1) // 2)
    central_starts = [
        least_squares(x, y, 1.0 * (distance <= np.sort(distance)[kept - 1]))
        for distance in (np.linalg.norm(x, axis=1), np.abs(y))
    ]
    fits = np.vstack([random_starts, *central_starts, least_squares(x, y, np.ones(y.size))])

    for count in survivors:  # A concentration step refits each of the best fits to its own closest rows.
        squares = (y - fits @ x.T) ** 2
        ordered = np.partition(squares, kept - 1, axis=1)
        best = np.argsort(ordered[:, :kept].sum(axis=1), kind="stable")[:count]
        is_close = squares[best] <= ordered[best, kept - 1 : kept] * (1 + 1e-9)
        weighted = x.T * is_close[:, None, :]
        fits = _solve(weighted @ x, weighted @ y)
    return fits


def median_fits(x: np.ndarray, y: np.ndarray, frequency: np.ndarray) -> np.ndarray:
    """The fit of least absolute deviations, with its kink rounded, as the one row of a matrix."""

    def weigh(residuals: np.ndarray, step: int) -> np.ndarray:
        sizes = np.abs(residuals)
        return frequency / np.maximum(sizes, 0.5 * median(sizes, frequency) + 1e-12)

    return reweighted_least_squares(x, y, np.zeros(x.shape[1]), weigh, 20, tolerance=1e-3)[None]


def mm_estimate(x: np.ndarray, y: np.ndarray, frequency: np.ndarray, trimmed: np.ndarray) -> np.ndarray:
    """Refine a trimmed fit with bisquare weights, so that every row that agrees with it counts again."""
    start = _restore_levels(x, y, frequency, trimmed)
    small_sample_factor = 1 + 2.5 * x.shape[1] / max(frequency.sum() - x.shape[1], 1)
    scale = NORMAL_MAD * small_sample_factor * median(np.abs(y - x @ start), frequency)
    if scale < 1e-9:
        return start

    def bisquare(residuals: np.ndarray, step: int) -> np.ndarray:
        return frequency * np.maximum(1 - (residuals / (_BISQUARE * scale)) ** 2, 0) ** 2

    return reweighted_least_squares(x, y, start, bisquare, 8 if y.size <= _SEARCH_ROWS else 4)


def _restore_levels(x: np.ndarray, y: np.ndarray, frequency: np.ndarray, fit: np.ndarray) -> np.ndarray:
    """Refit the two-valued columns by least absolute deviations, since trimming can lose a whole level."""
    sample = x[representatives(frequency, _SEARCH_ROWS)]
    is_dummy = np.all((sample == sample.min(axis=0)) | (sample == sample.max(axis=0)), axis=0)
    dummies = x[:, is_dummy]
    if not np.ptp(dummies, axis=0).any():
        return fit
    # A level that the search saw and kept has residuals near 0 already; the others need every row.
    unexplained = y - x @ fit
    floor = 0.2 * median(np.abs(unexplained), frequency) + 1e-12

    def weigh(residuals: np.ndarray, step: int) -> np.ndarray:
        return frequency / np.maximum(np.abs(residuals), floor)

    restored, start = fit.copy(), np.zeros(is_dummy.sum())
    restored[is_dummy] += reweighted_least_squares(dummies, unexplained, start, weigh, 30, tolerance=floor)
    return restored


def _solve(gram: np.ndarray, moment: np.ndarray) -> np.ndarray:
    """Solve the normal equations, or a stack of them, with the least ridge that makes them regular."""
    diagonal = np.diagonal(gram, axis1=-2, axis2=-1)
    ridge = (1e-11 * diagonal + 1e-12)[..., None] * np.eye(gram.shape[-1])
    return np.linalg.solve(gram + ridge, moment[..., None])[..., 0]

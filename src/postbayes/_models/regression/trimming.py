"""High-breakdown linear fits in NumPy: least trimmed squares, polished as an MM-estimator is.

They only supply starts and scales. Their random subsets have a seed of their own, so that the posterior
does not depend on the seed of the fit. Columns arrive centred and scaled.
"""

import numpy as np

from postbayes._data.scales import NORMAL_MAD, median, representatives

_SEARCH_ROWS = 1000
_SUBSETS = 300
_BISQUARE = 3.44
"""85% efficient, which keeps the polish near its start."""


def least_squares(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Weighted least squares. Directions that the weighted rows do not determine stay at 0."""
    weighted = x.T * weights
    return _solve(weighted @ x, weighted @ y)


def elemental_fits(x: np.ndarray, y: np.ndarray, frequency: np.ndarray, count: int) -> np.ndarray:
    """Exact fits through random sets of as many rows as there are columns."""
    rows = representatives(frequency, _SEARCH_ROWS)
    order = np.random.default_rng(1).integers(rows.size, size=(count, x.shape[1]))
    few_x, few_y = x[rows[order]], y[rows[order]]
    return _solve(few_x.mT @ few_x, (few_x.mT @ few_y[..., None])[..., 0])


def trimmed_fits(x: np.ndarray, y: np.ndarray, frequency: np.ndarray) -> np.ndarray:
    """A few local solutions of least trimmed squares, the best first (Rousseeuw and Van Driessen's search)."""
    size = x.shape[1]
    starts = elemental_fits(x, y, frequency, _SUBSETS if size <= 8 else 100 if size <= 40 else 10)
    rows = representatives(frequency, max(_SEARCH_ROWS, 10 * size))
    x, y = x[rows], y[rows]
    keep = min(y.size, (y.size + size + 1) // 2)
    central = np.linalg.norm(x, axis=1)
    steady = [least_squares(x, y, (by <= np.sort(by)[keep - 1]) * 1.0) for by in (central, np.abs(y))]
    fits = np.vstack([starts, *steady, least_squares(x, y, np.ones(y.size))])

    for survivors in (20, 20, 6, 6, 6, 4, 4, 4) if size <= 8 else (8, 6, 4, 3, 3):
        squares = (y - fits @ x.T) ** 2
        ordered = np.partition(squares, keep - 1, axis=1)
        best = np.argsort(ordered[:, :keep].sum(axis=1), kind="stable")[:survivors]
        weighted = x.T * (squares[best] <= ordered[best, keep - 1 : keep] * (1 + 1e-9))[:, None, :]
        fits = _solve(weighted @ x, weighted @ y)
    return fits


def polished(x: np.ndarray, y: np.ndarray, frequency: np.ndarray, fit: np.ndarray) -> np.ndarray:
    """Let every row that agrees with a trimmed fit count again."""
    fit = _levels_restored(x, y, frequency, fit)
    inflation = 1 + 2.5 * x.shape[1] / max(frequency.sum() - x.shape[1], 1)
    residuals = y - x @ fit
    scale = NORMAL_MAD * inflation * median(np.abs(residuals), frequency)
    if scale < 1e-9:
        return fit
    for _ in range(8 if y.size <= _SEARCH_ROWS else 4):
        weights = np.maximum(1 - (residuals / (_BISQUARE * scale)) ** 2, 0) ** 2
        fit = fit + least_squares(x, residuals, frequency * weights)
        residuals = y - x @ fit
    return fit


def _levels_restored(x: np.ndarray, y: np.ndarray, frequency: np.ndarray, fit: np.ndarray) -> np.ndarray:
    """Refit the two-valued columns by least absolute deviations, since trimming can lose a whole level."""
    few = x[representatives(frequency, _SEARCH_ROWS)]
    coded = np.all((few == few.min(axis=0)) | (few == few.max(axis=0)), axis=0)
    if not np.ptp(x[:, coded], axis=0).any():
        return fit
    # A level that the search saw and kept has residuals near 0 already; the others need every row.
    dummies, residuals, shift = x[:, coded], y - x @ fit, np.zeros(coded.sum())
    floor = 0.2 * median(np.abs(residuals), frequency) + 1e-12
    for _ in range(30):
        left = residuals - dummies @ shift
        change = least_squares(dummies, left, frequency / np.maximum(np.abs(left), floor))
        shift += change
        if np.abs(change).max() < floor:
            break
    restored = fit.copy()
    restored[coded] += shift
    return restored


def _solve(gram: np.ndarray, moment: np.ndarray) -> np.ndarray:
    diagonal = np.diagonal(gram, axis1=-2, axis2=-1)
    ridge = (1e-11 * diagonal + 1e-12)[..., None] * np.eye(gram.shape[-1])
    return np.linalg.solve(gram + ridge, moment[..., None])[..., 0]

"""Pareto-smoothed importance weights, for many sets of weights at once.

The method is that of Vehtari, Simpson, Gelman, Yao and Gabry (2024), with Zhang and Stephens' (2009) fit of
the tail. The tests hold it to ArviZ's, which takes one set at a time.
"""

import numpy as np
from scipy.special import softmax

_LEAST_TAIL = 5


def k_limit(draws: int) -> float:
    """The tail index above which this many weighted draws cannot be trusted."""
    return min(0.7, 1 - 1 / np.log10(max(draws, 10)))


def smooth(log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Replace the largest weights in each row by the quantiles of a Pareto tail fitted to them.

    Args:
        log_weights: Shaped (sets, draws).

    Returns:
        The weights, summing to 1 in each set, and each set's tail index k. It is -inf where the largest
        weights are all alike, and inf where no tail can be fitted or a weight is undefined.
    """
    count = log_weights.shape[1]
    length = int(3 * np.sqrt(count)) if count > 225 else count // 5
    with np.errstate(all="ignore"):
        weights = np.exp(log_weights - log_weights.max(axis=1, keepdims=True))
        k = np.full(len(weights), np.inf)
        if length >= _LEAST_TAIL:
            top = np.argpartition(weights, -length - 1, axis=1)[:, -length - 1 :]
            top = np.take_along_axis(top, np.argsort(np.take_along_axis(weights, top, 1), axis=1), 1)
            cutoff, tail = np.split(np.take_along_axis(weights, top, 1), [1], axis=1)
            k, scale = _fit(tail - cutoff)
            levels = np.log1p(-np.arange(0.5, length) / length)
            quantiles = cutoff + (scale / k)[:, None] * np.expm1(-k[:, None] * levels)
            fitted = np.asarray(np.isfinite(quantiles).all(axis=1))
            np.put_along_axis(weights, top[:, 1:], np.where(fitted[:, None], quantiles.clip(max=1), tail), 1)
            k = np.where(cutoff[:, 0] > 0.99, -np.inf, np.where(fitted, k, np.inf))
        return weights / weights.sum(axis=1, keepdims=True), k


def _fit(excess: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The shape and scale of a generalised Pareto distribution, for each row of sorted values."""
    count = excess.shape[1]
    points = 30 + int(np.sqrt(count))
    quartile = excess[:, int(count / 4 + 0.5) - 1]
    grid = 1 / excess[:, -1:] + (1 - np.sqrt(points / np.arange(0.5, points))) / (3 * quartile[:, None])
    shapes = np.column_stack([np.log1p(-each[:, None] * excess).mean(axis=1) for each in grid.T])
    best = np.sum(grid * softmax(count * (np.log(-grid / shapes) - shapes - 1), axis=1), axis=1)
    shape = np.log1p(-best[:, None] * excess).mean(axis=1)
    return (count * shape + 5) / (count + 10), -shape / best

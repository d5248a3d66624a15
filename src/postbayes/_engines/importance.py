"""Importance sampling: Student-t proposals, the weights that judge them, and Pareto smoothing of the weights."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

_MIN_TAIL_LENGTH = 5


@dataclass(frozen=True)
class Student:
    """The law of `centre + root @ t`, with t a standard multivariate t of `df` degrees of freedom."""

    centre: np.ndarray
    root: np.ndarray
    df: float

    def draw(self, rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Independent points, and the log density of each."""
        white = rng.standard_normal((count, self.centre.size))
        white *= np.sqrt(self.df / rng.chisquare(self.df, count))[:, None]
        return self.centre + white @ self.root.T, self.log_density_at(np.einsum("ij,ij->i", white, white))

    def whiten(self, points: np.ndarray) -> np.ndarray:
        """The points in the coordinates of the standard t."""
        return (points - self.centre) @ np.linalg.inv(self.root).T

    def squared_radii(self, points: np.ndarray) -> np.ndarray:
        """Each point's squared Mahalanobis distance from the centre."""
        return np.sum(self.whiten(points) ** 2, axis=1)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """The log density of each point."""
        return self.log_density_at(self.squared_radii(points))

    def log_density_at(self, squared_radii: np.ndarray) -> np.ndarray:
        """The log density at these squared Mahalanobis distances from the centre."""
        size = self.centre.size
        exponent = (self.df + size) / 2
        constant = math.lgamma(exponent) - math.lgamma(self.df / 2) - size * math.log(self.df * math.pi) / 2
        return constant - np.linalg.slogdet(self.root)[1] - exponent * np.log1p(squared_radii / self.df)


def normalise_weights(log_weights: np.ndarray) -> np.ndarray:
    """Weights that sum to 1. They are equal if none is positive."""
    largest = log_weights.max()
    weights = np.exp(log_weights - largest) if np.isfinite(largest) else np.ones(log_weights.size)
    return weights / weights.sum()


def efficiency(log_weights: np.ndarray) -> float:
    """The effective sample size of importance weights, 1 / Σ w², as a share of their number."""
    if not np.isfinite(log_weights.max()):
        return 0.0
    return float(1 / np.sum(normalise_weights(log_weights) ** 2) / log_weights.size)


def weighted_moments(points: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the covariance of points, under weights that sum to 1."""
    mean = weights @ points
    return mean, (points - mean).T * weights @ (points - mean)


def k_limit(draws: int) -> float:
    """The Pareto tail index above which this many weighted draws cannot be trusted."""
    return min(0.7, 1 - 1 / np.log10(max(draws, 10)))


@np.errstate(all="ignore")
def pareto_smooth(log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Replace the largest weights of each set by the quantiles of a Pareto tail fitted to them.

    The method is that of Vehtari, Simpson, Gelman, Yao and Gabry (2024). The tests hold it to ArviZ's, which
    takes one set at a time.

    Args:
        log_weights: Shaped (sets, draws).

    Returns:
        The weights, summing to 1 in each set, and each set's tail index k. It is -inf where the largest
        weights are all alike, and inf where no tail can be fitted or a weight is undefined.
    """
    count = log_weights.shape[1]
    tail_length = int(3 * np.sqrt(count)) if count > 225 else count // 5
    weights = np.exp(log_weights - log_weights.max(axis=1, keepdims=True))
    k = np.full(len(weights), np.inf)
    if tail_length >= _MIN_TAIL_LENGTH:
        largest = np.argpartition(weights, -tail_length - 1, axis=1)[:, -tail_length - 1 :]
        order = np.argsort(np.take_along_axis(weights, largest, 1), axis=1)
        largest = np.take_along_axis(largest, order, 1)
        cutoff, tail = np.split(np.take_along_axis(weights, largest, 1), [1], axis=1)
        k, scale = _fit_generalised_pareto(tail - cutoff)
        # The quantile at level p is cutoff + scale / k × ((1 − p)⁻ᵏ − 1).
        log_survival = np.log1p(-np.arange(0.5, tail_length) / tail_length)
        quantiles = cutoff + (scale / k)[:, None] * np.expm1(-k[:, None] * log_survival)
        is_fitted = np.asarray(np.isfinite(quantiles).all(axis=1))
        smoothed = np.where(is_fitted[:, None], quantiles.clip(max=1), tail)
        np.put_along_axis(weights, largest[:, 1:], smoothed, 1)
        k[~is_fitted] = np.inf
        k[cutoff[:, 0] > 0.99] = -np.inf
    return weights / weights.sum(axis=1, keepdims=True), k


def _fit_generalised_pareto(excess: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The shape k and the scale for each row of sorted values, by Zhang and Stephens' (2009) method.

    It averages b = −k / scale over a grid, weighted by the profile likelihood. The shape is then shrunk
    towards 1/2, as if by ten more values.
    """
    count = excess.shape[1]
    grid_size = 30 + int(np.sqrt(count))
    quartile = excess[:, int(count / 4 + 0.5) - 1, None]
    grid = 1 / excess[:, -1:] + (1 - np.sqrt(grid_size / np.arange(0.5, grid_size))) / (3 * quartile)
    shapes = np.column_stack([np.log1p(-b[:, None] * excess).mean(axis=1) for b in grid.T])
    log_likelihood = count * (np.log(-grid / shapes) - shapes - 1)
    b = np.sum(grid * softmax(log_likelihood, axis=1), axis=1)
    shape = np.log1p(-b[:, None] * excess).mean(axis=1)
    return (count * shape + 5) / (count + 10), -shape / b

"""Multivariate Student-t proposals, and the importance weights that judge them."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Student:
    """The law of `centre + root @ t`, with t a standard multivariate t of `df` degrees of freedom."""

    centre: np.ndarray
    root: np.ndarray
    df: float

    def draw(self, rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Points, and their log density."""
        white = rng.standard_normal((count, self.centre.size))
        white *= np.sqrt(self.df / rng.chisquare(self.df, count))[:, None]
        return self.centre + white @ self.root.T, self.log_density_at(np.einsum("ij,ij->i", white, white))

    def whiten(self, points: np.ndarray) -> np.ndarray:
        """The points in the coordinates of the standard t."""
        return (points - self.centre) @ np.linalg.inv(self.root).T

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """The log density of each point."""
        return self.log_density_at(np.sum(self.whiten(points) ** 2, axis=1))

    def log_density_at(self, squared_radius: np.ndarray) -> np.ndarray:
        """The log density at these squared whitened distances from the centre."""
        size, half = self.centre.size, (self.df + self.centre.size) / 2
        constant = math.lgamma(half) - math.lgamma(self.df / 2) - size * math.log(self.df * math.pi) / 2
        return constant - np.linalg.slogdet(self.root)[1] - half * np.log1p(squared_radius / self.df)


def normalised(log_weights: np.ndarray) -> np.ndarray:
    """Weights that sum to 1; equal ones if none is positive."""
    top = log_weights.max()
    weights = np.exp(log_weights - top) if np.isfinite(top) else np.ones(log_weights.size)
    return weights / weights.sum()


def efficiency(log_weights: np.ndarray) -> float:
    """The effective sample size of importance weights, as a share of their number."""
    if not np.isfinite(log_weights.max()):
        return 0.0
    return float(1 / np.sum(normalised(log_weights) ** 2) / log_weights.size)

"""Stationary covariance functions, with the derivatives that tuning needs."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial.distance import cdist

AMPLITUDE, SIGMA = -2, -1
"""Their places in `Kernel.values`, after the lengthscales."""

LEAST_NOISE = 1e-6
"""As a share of the prior sd. Below it, rounding errors in the covariance would exceed the noise."""

_ROOTS = {"matern12": 1.0, "matern32": 3**0.5, "matern52": 5**0.5}


@dataclass(frozen=True)
class Kernel:
    """level + amplitude² × correlation(distance in lengthscales), and the noise beside it.

    Attributes:
        shape: The name of the correlation function.
        owner: For each coordinate, the predictor whose lengthscale it has.
        values: A lengthscale for each predictor, the amplitude, and sigma.
        level: The prior variance of the constant.
    """

    shape: str
    owner: np.ndarray
    values: np.ndarray
    level: float

    @property
    def variance(self) -> float:
        """The prior variance of the curve at any point."""
        return self.level + self.values[AMPLITUDE] ** 2

    @property
    def noise(self) -> float:
        """The variance of the noise."""
        return self.values[SIGMA] ** 2 + LEAST_NOISE**2 * self.variance

    def at(self, values: np.ndarray) -> "Kernel":
        """The same kernel with other hyperparameters."""
        return replace(self, values=values)

    def scaled(self, x: np.ndarray) -> np.ndarray:
        """Coordinates in lengthscales."""
        return x / self.values[self.owner]

    def __call__(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The covariance between two sets of points."""
        matrix = _correlation(self.shape, cdist(self.scaled(first), self.scaled(second)))
        matrix *= self.values[AMPLITUDE] ** 2
        matrix += self.level
        return matrix

    def pull_back(
        self, first: np.ndarray, second: np.ndarray, matrix: np.ndarray, slope: np.ndarray
    ) -> np.ndarray:
        """The gradient of sum(slope × matrix) in the logs of `values`, where matrix = self(first, second)."""
        first, second = self.scaled(first), self.scaled(second)
        varying = (matrix - self.level) * slope
        steep = _decay(self.shape, cdist(first, second)) * varying
        by_coordinate = (
            steep.sum(axis=1) @ first**2
            + steep.sum(axis=0) @ second**2
            - 2 * np.sum(first * (steep @ second), axis=0)
        )
        return np.r_[np.bincount(self.owner, by_coordinate), 2 * varying.sum(), 0]


def _correlation(shape: str, distance: np.ndarray) -> np.ndarray:
    # The cap keeps products of small values from becoming subnormal, which is very slow.
    if shape == "rbf":
        return np.exp(-0.5 * np.minimum(distance, 14) ** 2)
    s = np.minimum(_ROOTS[shape] * distance, 100)
    polynomial = 1.0 if shape == "matern12" else 1 + s if shape == "matern32" else 1 + s * (1 + s / 3)
    return polynomial * np.exp(-s)


def _decay(shape: str, distance: np.ndarray) -> np.ndarray:
    """−(d log correlation / d distance) / distance; 0 where the points coincide, as no lengthscale matters."""
    if shape == "rbf":
        return distance > 0
    if shape == "matern12":
        return np.divide(1, distance, out=np.zeros_like(distance), where=distance > 0)
    s = _ROOTS[shape] * distance
    return (distance > 0) * (3 / (1 + s) if shape == "matern32" else 5 * (1 + s) / (3 + s * (3 + s)))

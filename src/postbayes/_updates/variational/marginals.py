"""Tabulate independent one-dimensional densities from the slopes of their logs, all at once."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

_HALF = 1024
"""The number of grid points on each side of the centre."""

_NEGLIGIBLE = 1e-5


@dataclass(frozen=True)
class Marginals:
    """Densities on grids that are even in asinh, and so reach far tails. Arrays are shaped (points, densities).

    Attributes:
        x: The grids.
        mass: Each point's share of the integral, where the density is 1 at the grid's centre.
    """

    x: np.ndarray
    mass: np.ndarray

    @classmethod
    def of(cls, slopes: Callable[[np.ndarray], np.ndarray], centre: np.ndarray) -> "Marginals":
        """Find each density's peak and width, whatever its units, and lay a grid around it."""
        width = tiny = np.full(centre.size, 1e-9)
        with np.errstate(all="ignore"):
            for _ in range(3):
                x, log_density, steps = _tabulated(slopes, centre, tiny, 50.0)
                centre = x[log_density.argmax(axis=0), np.arange(centre.size)]
                width = np.sum(steps * (log_density >= log_density.max(axis=0) - 1), axis=0) / 4
            x, log_density, steps = _tabulated(slopes, centre, width, 30.0)
            return cls(x, np.exp(log_density) * steps)

    @property
    def centre(self) -> np.ndarray:
        """Where each tabulated density is 1."""
        return self.x[_HALF]

    def has_moment(self, power: int) -> np.ndarray:
        """Whether each integral of |x| to this power has died away at both ends of where it can be computed."""
        with np.errstate(all="ignore"):
            terms, columns = self.mass * np.abs(self.x - self.centre) ** power, np.arange(self.x.shape[1])
            ends = np.argmax(self.mass > 0, axis=0), -1 - np.argmax(self.mass[::-1] > 0, axis=0)
            total = terms.sum(axis=0)
            return np.isfinite(total) & (
                terms[ends[0], columns] + terms[ends[1], columns] < _NEGLIGIBLE * total
            )

    def mean_of(self, values: np.ndarray) -> np.ndarray:
        """The mean of a function that is given on the grids."""
        return np.sum(self.mass * values, axis=0) / self.mass.sum(axis=0)

    def levels(self) -> np.ndarray:
        """The distribution functions on the grids."""
        return (np.cumsum(self.mass, axis=0) - self.mass / 2) / self.mass.sum(axis=0)

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        """The quantiles at these levels, which have a column for each density."""
        triples = zip(levels.T, self.levels().T, self.x.T, strict=True)
        return np.column_stack([np.interp(*each) for each in triples])

    def nearest_sd(self) -> np.ndarray:
        """The sd of the nearest Gaussian in Wasserstein distance: the covariance with a Normal of equal rank."""
        return self.mean_of((self.x - self.centre) * ndtri(self.levels().clip(1e-15, 1 - 1e-15)))


def _tabulated(
    slopes: Callable[[np.ndarray], np.ndarray], centre: np.ndarray, width: np.ndarray, reach: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The grids, the log densities less those at the centre, and the grids' steps."""
    t, step = np.linspace(-reach, reach, 2 * _HALF + 1)[:, None], reach / _HALF
    x, stretch = centre + width * np.sinh(t), width * np.cosh(t)
    with np.errstate(all="ignore"):
        # The rule reads inside each step and never at its ends, since a peak may be a kink.
        middles = t[:-1, None] + step / 2 * (1 + np.array([[-1.0], [1.0]]) / np.sqrt(3))
        inner = slopes((centre + width * np.sinh(middles)).reshape(-1, centre.size))
        rises = step * np.mean(inner.reshape(2 * _HALF, 2, -1) * width * np.cosh(middles), axis=1)
        below, above = -np.cumsum(rises[:_HALF][::-1], axis=0)[::-1], np.cumsum(rises[_HALF:], axis=0)
    log_density = np.vstack([below, np.zeros(centre.size), above])
    return x, np.where(np.isfinite(log_density), log_density, -np.inf), step * stretch

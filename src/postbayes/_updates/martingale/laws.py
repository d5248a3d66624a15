"""A batch of drawn distributions of one column. Results have a row for each draw."""

import abc
from dataclasses import dataclass

import numpy as np

_SHARED_POINTS = 512


class Laws(abc.ABC):
    """Distributions on the real line."""

    @abc.abstractmethod
    def cdf(self, at: np.ndarray) -> np.ndarray:
        """The probability up to each point."""

    @abc.abstractmethod
    def quantile(self, levels: np.ndarray) -> np.ndarray:
        """The quantile at each level. Each draw may have its own row of levels."""

    @abc.abstractmethod
    def atoms(self) -> "Atoms":
        """The same distributions as weights on shared points."""

    def moments(self) -> dict[str, np.ndarray]:
        """The mean and the sd."""
        atoms = self.atoms()
        return weighted_moments(atoms.points, atoms.weights)


@dataclass(frozen=True)
class Atoms(Laws):
    """Weights that sum to 1, (draws, points), on ascending points."""

    points: np.ndarray
    weights: np.ndarray

    def cdf(self, at: np.ndarray) -> np.ndarray:
        totals = np.pad(self.weights.cumsum(axis=1), ((0, 0), (1, 0)))
        return np.minimum(totals[:, np.searchsorted(self.points, at, side="right")], 1)

    def quantile(self, levels: np.ndarray) -> np.ndarray:
        pairs = zip(self.weights.cumsum(axis=1), _by_draw(levels, self.weights), strict=True)
        return self.points[[np.searchsorted(totals[:-1], each - 1e-12) for totals, each in pairs]]

    def atoms(self) -> "Atoms":
        return self


@dataclass(frozen=True)
class Binned(Laws):
    """Cdfs, (draws, edges), that are linear between ascending edges and have no mass to speak of beyond them."""

    edges: np.ndarray
    totals: np.ndarray

    def cdf(self, at: np.ndarray) -> np.ndarray:
        return np.array([np.interp(at, self.edges, each) for each in self.totals])

    def quantile(self, levels: np.ndarray) -> np.ndarray:
        pairs = zip(self.totals, _by_draw(levels, self.totals), strict=True)
        return np.array([np.interp(each, totals, self.edges) for totals, each in pairs])

    def atoms(self) -> Atoms:
        masses = np.maximum(np.diff(self.totals, axis=1), 0)
        return Atoms((self.edges[1:] + self.edges[:-1]) / 2, masses / masses.sum(axis=1, keepdims=True))


@dataclass(frozen=True)
class Sorted(Laws):
    """Each draw's own ascending values, (draws, values), which stand for equal shares of its mass.

    Attributes:
        values: Those values.
        levels: The level of each, between which quantiles are linear. None if the values are all there is.
    """

    values: np.ndarray
    levels: np.ndarray | None = None

    def cdf(self, at: np.ndarray) -> np.ndarray:
        if self.levels is None:
            return np.array([np.searchsorted(each, at, side="right") / len(each) for each in self.values])
        return np.array([np.interp(at, each, self.levels, left=0, right=1) for each in self.values])

    def quantile(self, levels: np.ndarray) -> np.ndarray:
        if self.levels is None:
            places = np.ceil(_by_draw(levels, self.values) * self.values.shape[1] - 1e-9).astype(int) - 1
            return np.take_along_axis(self.values, np.maximum(places, 0), axis=1)
        pairs = zip(self.values, _by_draw(levels, self.values), strict=True)
        return np.array([np.interp(each, self.levels, values) for values, each in pairs])

    def moments(self) -> dict[str, np.ndarray]:
        return {"mean": self.values.mean(axis=1), "sd": self.values.std(axis=1)}

    def atoms(self) -> Atoms:
        # Each value is split between its two neighbours among the points, which keeps the mean.
        points = np.unique(np.quantile(self.values, np.linspace(0, 1, _SHARED_POINTS)))
        points = np.pad(points, (0, _SHARED_POINTS + 1 - len(points)), "edge")
        place = np.interp(self.values, points[: points.argmax() + 1], np.arange(points.argmax() + 1))
        left, weights = place.astype(int), np.zeros((len(self.values), len(points)))
        draw = np.arange(len(weights))[:, None]
        np.add.at(weights, (draw, left), 1 - (place - left))
        np.add.at(weights, (draw, left + 1), place - left)
        return Atoms(points, weights / self.values.shape[1])


def weighted_moments(values: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
    """The mean and the sd of the values, or of each of their columns, under each row of weights."""
    centre = np.median(values, axis=0)
    shift, squares = weights @ (values - centre), weights @ (values - centre) ** 2
    return {"mean": centre + shift, "sd": np.sqrt(np.maximum(squares - shift**2, 0))}


def _by_draw(levels: np.ndarray, like: np.ndarray) -> np.ndarray:
    return np.broadcast_to(levels, (len(like), levels.shape[-1]))

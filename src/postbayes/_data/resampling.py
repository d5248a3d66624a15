"""Random weights for rows that come in strata, in a series, or in two crossed groupings.

Each unit's weight has a mean and a variance of 1. So a weighted total Σ w e varies about as the design's eᵀ Q e says:

    strata      as it says, since the weights within each stratum have the covariance Q
    a series    by a little less, since neighbouring blocks of periods get independent weights (Künsch 1989)
    crossed     by V₁ + V₂ + V₁₂, which is more, since a row gets the product of two weights (Owen and Eckles 2012)

`weights` are real and positive, for a Bayesian bootstrap. `counts` are whole, and make a resampled table.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from postbayes._data.groupings import Grouping

_LEAST_SHAPE = 0.01
_LEAST_WEIGHT = 0.01
"""Of two clusters, one would get all the weight. These leave the other enough to determine what only it can."""


@dataclass(frozen=True, eq=False)
class Clusters:
    """Independent clusters. `codes` has each row's."""

    codes: np.ndarray

    def weights(self, rng: np.random.Generator, draws: int) -> np.ndarray:
        """The rows' weights, shaped (draws, rows)."""
        return rng.standard_exponential((draws, self.codes.max() + 1))[:, self.codes]

    def counts(self, rng: np.random.Generator) -> np.ndarray:
        """How often each row is drawn."""
        return _multinomial(rng, self.codes.max() + 1)[self.codes]


@dataclass(frozen=True, eq=False)
class Blocks:
    """A series, cut into as many blocks as its variance has cosines. The cuts fall anew in each draw."""

    periods: Grouping

    def weights(self, rng: np.random.Generator, draws: int) -> np.ndarray:
        """The rows' weights, shaped (draws, rows)."""
        by_block = rng.standard_exponential((draws, self.periods.rank + 1))
        return np.take_along_axis(by_block, self._cut(rng, draws), axis=1)[:, self.periods.codes]

    def counts(self, rng: np.random.Generator) -> np.ndarray:
        """How often each row is drawn. The two short blocks at the ends count as one."""
        blocks = self._cut(rng, 1)[0] % self.periods.rank
        return _multinomial(rng, self.periods.rank)[blocks][self.periods.codes]

    def _cut(self, rng: np.random.Generator, draws: int) -> np.ndarray:
        """Each period's block, shaped (draws, periods)."""
        length, count = self.periods.count, self.periods.rank
        return (np.arange(length) * count + rng.integers(length, size=(draws, 1))) // length


@dataclass(frozen=True, eq=False)
class Strata:
    """Clusters within strata. The nₕ clusters of a stratum share a total weight of nₕ.

    The usual bootstrap gives a weight the variance (nₕ − 1) / nₕ, which is half too little for two clusters. Rao and
    Wu (1988) rescale it. Here the shares are Dirichlet, with the shape that makes that variance 1. For two clusters,
    that picks one of them.

    A stratum has a slot for each cluster with rows, and then one for all that have none, as in a subpopulation. A
    cluster that is alone in its stratum is paired with an empty one.

    Attributes:
        slots: Each row's slot.
        clusters: How many clusters each slot stands for.
        strata: Each slot's stratum, in rising order.
        sizes: Each stratum's nₕ.
    """

    slots: np.ndarray
    clusters: np.ndarray
    strata: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(cls, codes: np.ndarray, strata: np.ndarray, sizes: np.ndarray, present: np.ndarray) -> Self:
        """The slots, from each row's cluster, its stratum, that stratum's nₕ, and whether the row is unmasked."""
        rows = np.flatnonzero(present)
        first_rows = rows[np.unique(codes[rows], return_index=True)[1]]
        first_rows = first_rows[np.argsort(strata[first_rows], kind="stable")]
        _, starts, stratum, seen = np.unique(
            strata[first_rows], return_index=True, return_inverse=True, return_counts=True
        )
        sizes = np.maximum(sizes[first_rows[starts]], 2).astype(np.int64)

        slot_of_cluster = np.zeros(codes.max() + 1, dtype=int)
        slot_of_cluster[codes[first_rows]] = np.arange(first_rows.size) + stratum
        clusters = np.insert(np.ones(first_rows.size), starts + seen, sizes - seen)
        return cls(slot_of_cluster[codes], clusters, np.repeat(np.arange(seen.size), seen + 1), sizes)

    def weights(self, rng: np.random.Generator, draws: int) -> np.ndarray:
        """The rows' weights, shaped (draws, rows). At the shape α, their variance is (nₕ − 1) / (nₕ α + 1)."""
        weights = self._shares(rng, draws, 1 - 2 / self.sizes) * self.sizes[self.strata]
        return (_LEAST_WEIGHT + (1 - _LEAST_WEIGHT) * weights)[:, self.slots]

    def counts(self, rng: np.random.Generator) -> np.ndarray:
        """How often each row is drawn. At the shape α, the variance is (nₕ − 1)(α + 1) / (nₕ α + 1)."""
        # Laid end to end, the shares of stratum h cover the interval from h to h + 1.
        ends = np.cumsum(self._shares(rng, 1, self.sizes - 2.0)[0])
        points = np.repeat(np.arange(self.sizes.size), self.sizes) + rng.random(self.sizes.sum())
        return np.bincount(np.searchsorted(ends, points), minlength=ends.size)[self.slots]

    def _shares(self, rng: np.random.Generator, draws: int, shapes: np.ndarray) -> np.ndarray:
        """Dirichlet shares of each stratum, shaped (draws, slots), from the shape of one cluster in each."""
        slot_shapes = np.maximum(shapes, _LEAST_SHAPE)[self.strata] * self.clusters
        gammas = rng.standard_gamma(slot_shapes, (draws, slot_shapes.size)) + 1e-300 * self.clusters
        starts = np.searchsorted(self.strata, np.arange(self.sizes.size))
        return gammas / np.add.reduceat(gammas, starts, axis=1)[:, self.strata]


@dataclass(frozen=True, eq=False)
class Crossed:
    """Clusters that cross other clusters, or the periods of a panel."""

    first: Clusters
    second: Clusters | Blocks

    def weights(self, rng: np.random.Generator, draws: int) -> np.ndarray:
        """The rows' weights, shaped (draws, rows)."""
        return self.first.weights(rng, draws) * self.second.weights(rng, draws)

    def counts(self, rng: np.random.Generator) -> np.ndarray:
        """How often each row is drawn."""
        return self.first.counts(rng) * self.second.counts(rng)


Resampler = Blocks | Strata | Crossed


def _multinomial(rng: np.random.Generator, count: int) -> np.ndarray:
    """How often each of so many units comes up in as many draws."""
    return np.bincount(rng.integers(count, size=count), minlength=count)

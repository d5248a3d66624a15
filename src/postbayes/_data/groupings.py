"""Ways of dividing dependent rows into units, and of estimating a variance from the units' totals.

Each estimate is a sum of squares eᵀ Q e of the totals e, and the designs differ only in Q:

    clusters     Q = I
    strata       Q = nₕ / (nₕ − 1) × (I − 11ᵀ / nₕ) within a stratum of nₕ clusters (Binder 1983)
    a series     Q = T / ν × CᵀC, with C the ν slowest cosines over T periods (Lazarus, Lewis, Stock and Watson 2018)

All three have the form diag(f) ± BᵀB, in which B is sparse or short.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from postbayes._data.side_columns import pair_codes

_MAX_BLOCKS = 512
"""A longer series is summed over so many runs of periods, along each of which the cosines hardly change."""

_MAX_COSINES = 128
_FEWEST_COSINES = 3
_FEWEST_PANEL_COSINES = 8


@dataclass(frozen=True, eq=False)
class Grouping:
    """A division of the rows into units, with its Q = diag(f) + sign × BᵀB.

    Attributes:
        codes: Each row's unit, counted from 0.
        diagonal: f, with an entry for each unit.
        sums: B, with a column for each unit.
        sign: That of BᵀB.
        rank: That of Q, which is the most degrees of freedom that a variance can have.
        is_series: Whether the units are periods in order, and the rows of B cosines.
    """

    codes: np.ndarray
    diagonal: np.ndarray
    sums: sparse.csr_array
    sign: int
    rank: int
    is_series: bool = False

    @classmethod
    def of_clusters(cls, codes: np.ndarray) -> Self:
        """Independent clusters."""
        count = int(codes.max()) + 1
        return cls(codes, np.ones(count), sparse.csr_array((0, count)), 1, count - 1)

    @classmethod
    def of_strata(cls, codes: np.ndarray, strata: np.ndarray, sizes: np.ndarray) -> Self:
        """Clusters that were drawn within strata, from each row's cluster, its stratum, and that stratum's nₕ.

        A cluster with no rows, as in a subpopulation, has a total of 0 and counts only in nₕ. One that is alone in
        its stratum is compared with the mean of all, which is 0.
        """
        count = int(codes.max()) + 1
        stratum, size = np.zeros(count, dtype=int), np.ones(count)
        stratum[codes], size[codes] = strata, sizes
        is_compared = size > 1
        factor = size / np.maximum(size - 1, 1)
        means = sparse.csr_array((is_compared * np.sqrt(factor / size), (stratum, np.arange(count))))
        # A stratum's mean takes a degree of freedom only if all of its clusters have rows.
        present = np.unique(codes)
        is_whole = np.bincount(stratum[present])[stratum[present]] >= size[present]
        rank = present.size - max(np.unique(stratum[present][is_whole & is_compared[present]]).size, 1)
        return cls(codes, factor, means, -1, max(rank, 1))

    @classmethod
    def of_periods(cls, periods: np.ndarray, *, is_panel: bool) -> Self:
        """Periods whose totals may be correlated with their neighbours'. `periods` has each row's rank in time."""
        length = int(periods.max()) + 1
        blocks = min(length, _MAX_BLOCKS)
        fewest = _FEWEST_PANEL_COSINES if is_panel else _FEWEST_COSINES
        count = min(max(int(0.4 * length ** (2 / 3)), fewest), _MAX_COSINES, length - 1)
        angles = np.outer(frequencies(count, blocks), np.arange(blocks) + 0.5)
        cosines = sparse.csr_array(np.sqrt(2 / count) * np.cos(angles))
        return cls(periods * blocks // length, np.zeros(blocks), cosines, 1, count, is_series=True)

    def within(self, clusters: np.ndarray) -> "Grouping":
        """The same sum of squares taken within each of these clusters: what it has in common with their own."""
        cells = pair_codes(clusters, self.codes)
        if not self.is_series:
            return Grouping.of_clusters(cells)
        count = int(cells.max()) + 1
        cluster, period = np.zeros((2, count), dtype=int)
        cluster[cells], period[cells] = clusters, self.codes
        # Each cluster has its own copy of the cosines.
        rows = cluster[:, None] * self.rank + np.arange(self.rank)
        entries = self.sums.toarray().T[period]
        by_cell = sparse.csr_array((entries.ravel(), rows.ravel(), self.rank * np.arange(count + 1)))
        return Grouping(cells, np.zeros(count), by_cell.T.tocsr(), 1, count - 1)

    @property
    def count(self) -> int:
        """The number of units."""
        return self.diagonal.size

    def adder(self, weights: np.ndarray) -> sparse.csr_array:
        """The matrix that takes a value for each row to each unit's total, under these weights of the rows."""
        positions = self.codes, np.arange(self.codes.size)
        return sparse.csr_array((weights, positions), shape=(self.count, self.codes.size))

    def apply(self, totals: np.ndarray) -> np.ndarray:
        """Q e, for totals shaped (units, columns)."""
        return self.diagonal[:, None] * totals + self.sign * (self.sums.T @ (self.sums @ totals))

    def covariance(self, totals: np.ndarray) -> np.ndarray:
        """eᵀ Q e, for totals shaped (units, columns)."""
        return totals.T @ self.apply(totals)

    def trace(self, variances: np.ndarray) -> float:
        """tr(Q D), for the diagonal matrix D of these variances of the units."""
        return float((self.diagonal + self.sign * self._column_squares) @ variances)

    def trace_of_square(self, variances: np.ndarray) -> float:
        """tr(Q D Q D), likewise."""
        own = self.diagonal * (self.diagonal + 2 * self.sign * self._column_squares) @ variances**2
        between = (self.sums * variances) @ self.sums.T
        return float(own + np.sum(between.data**2))

    @cached_property
    def _column_squares(self) -> np.ndarray:
        return np.asarray(self.sums.power(2).sum(axis=0))


def frequencies(count: int, length: int) -> np.ndarray:
    """The frequencies of the slowest cosines over a series, in radians a period."""
    return np.pi * np.arange(1, count + 1) / length


def combine(first: np.ndarray, second: np.ndarray, overlap: np.ndarray) -> np.ndarray:
    """The covariance under two groupings, V₁ + V₂ − V₁₂ (Cameron, Gelbach and Miller 2011).

    That can be negative, so it is kept at least as large as V₁ and V₂ (MacKinnon, Nielsen and Webb 2024).
    """
    return _larger(first + _larger(second, overlap) - overlap, second)


def _larger(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The covariance that has the larger variance along each of the axes that these two share."""
    units = np.sqrt(np.diag(first + second)) + 1e-150
    first, total = (matrix / np.outer(units, units) for matrix in (first, first + second))
    variances, vectors = np.linalg.eigh(total)
    is_kept = variances > 1e-12
    root, whiten = (vectors[:, is_kept] * variances[is_kept] ** power for power in (0.5, -0.5))
    shares, rotation = np.linalg.eigh(whiten.T @ first @ whiten)
    axes = units[:, None] * root @ rotation
    return axes * np.maximum(shares, 1 - shares) @ axes.T

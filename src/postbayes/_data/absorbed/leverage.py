"""How much of the rows' noise the fixed effects take up, which a sandwich on demeaned rows cannot see.

A row's residual keeps the share 1 − ℓ of its variance, with ℓ its leverage on the effects. A cluster's score loses
nothing to an effect that lies within the cluster. To those that cross the clusters, the scores lose the covariance

    Λ = Σₜ bₜ bₜᵀ,    bₜ(g) = (Σ h x̃ over the rows of cluster g in level t) / √Wₜ,

with h a row's information, x̃ its demeaned predictor, and Wₜ the level's total information. The sum runs over the
signed `links.partitions`, so it is exact in a balanced table, and close in others.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from postbayes._data.absorbed.links import Partition
from postbayes._data.groupings import Grouping
from postbayes._data.side_columns import pair_codes

LEAST_FREE = 1e-6
"""The share of its variance that is left to a row which the effects fit exactly."""


def free_shares(
    partitions: Sequence[Partition],
    information: np.ndarray,
    frequency: np.ndarray,
    weights: np.ndarray | None,
) -> np.ndarray:
    """1 − ℓ for one copy of each row, as the product over the factors of what each one leaves.

    With q = h / W, a factor leaves 1 − q. Under sampling `weights` w, which `information` includes, it leaves
    1 − 2 q + (q / w) Σ w q. A row of frequency 0 gets the share that it would have if it alone were added.
    """
    free, added = np.ones(information.size), information * (frequency == 0)
    for sign, codes in partitions:
        totals = np.bincount(codes, frequency * information)[codes] + added + 1e-300
        share = information / totals
        left = 1 - share
        if weights is not None:
            weighted = np.bincount(codes, frequency * weights * information)[codes] + weights * added
            left += share * (weighted / totals / weights - 1)
        left = np.maximum(left, LEAST_FREE)
        free = free * left if sign > 0 else free / left
    return np.maximum(free, LEAST_FREE)


@dataclass(frozen=True)
class EffectLeverage:
    """What a sandwich needs to know of the absorbed effects. Arrays have the rows along their last axis.

    Attributes:
        free: 1 − ℓ. Taken as so many copies, each with its score over that share, independent rows give HC2.
        factor: The part of `Units.scale` that counts the rows by their residual degrees of freedom.
        information: h, sampling weights included.
        partitions: The signed partitions.
        directions: For each coefficient, √h times what the other columns leave of its own, scaled to unit length.
    """

    free: np.ndarray
    factor: np.ndarray
    information: np.ndarray
    partitions: tuple[Partition, ...]
    directions: np.ndarray

    def take(self, rows: np.ndarray) -> Self:
        """The same for some rows."""
        arrays = {
            name: getattr(self, name)[..., rows] for name in ("free", "factor", "information", "directions")
        }
        return replace(
            self, **arrays, partitions=tuple(Partition(sign, codes[rows]) for sign, codes in self.partitions)
        )

    def crossing(self, grouping: Grouping, frequency: np.ndarray, weights: np.ndarray) -> "Crossing | None":
        """The levels that cross a grouping's units, under these sampling weights. None if all lie within them."""
        cells, start = [], 0
        for partition in self.partitions:
            unit_of_level = np.zeros(partition.codes.max() + 1, dtype=int)
            unit_of_level[partition.codes] = grouping.codes
            if not np.array_equal(unit_of_level[partition.codes], grouping.codes):
                cells.append(self._cells(partition, start, grouping.codes, frequency, weights))
                start += unit_of_level.size
        if not cells:
            return None
        joined = Crossing._make(np.concatenate(field, axis=-1) for field in zip(*cells, strict=True))
        return joined._replace(noise=joined.noise.sum() / (frequency @ self.free))

    def _cells(
        self, partition: Partition, start: int, units: np.ndarray, frequency: np.ndarray, weights: np.ndarray
    ) -> "Crossing":
        sign, codes = partition
        cells = pair_codes(codes, units)
        level, unit = np.zeros((2, cells.max() + 1), dtype=int)
        level[cells], unit[cells] = codes, units
        information = frequency * self.information
        totals = np.bincount(codes, information)[level] + 1e-300
        terms = frequency * np.sqrt(self.information) * self.directions

        def by_cell(values: np.ndarray) -> np.ndarray:
            return np.array([np.bincount(cells, row) for row in values]).reshape(-1, level.size) / np.sqrt(
                totals
            )

        b = partner = by_cell(terms)
        if np.ptp(weights) > 1e-9:
            mean_weight = np.bincount(codes, weights * information)[level] / totals
            partner = 2 * by_cell(weights * terms) - mean_weight * b
        share = np.bincount(cells, information) / totals
        return Crossing(start + level, unit, b, sign * partner, np.array([sign * share @ (1 - share)]))


class Crossing(NamedTuple):
    """The *cells* in which levels meet units. The scores' covariance lacks the symmetric part of Λ = Σₜ bₜ pₜᵀ.

    Attributes:
        level: Each cell's level, counted over all the partitions.
        unit: Its unit.
        b: Shaped (coefficients, cells).
        partner: p, which is ±b unless the rows are weighted.
        noise: The share of the variance of the noise's score that lies between units, and so is not seen.
    """

    level: np.ndarray
    unit: np.ndarray
    b: np.ndarray
    partner: np.ndarray
    noise: np.ndarray

    def lost(self, grouping: Grouping, mixtures: np.ndarray) -> "Lost":
        """Λ for one parameter. `mixtures` has a row for each unit, which combines the coefficients' errors."""
        by_cell = mixtures[self.unit].T
        b, partner = (np.einsum("pc,pc->c", by_cell, values) for values in (self.b, self.partner))
        shape, cells = (self.level.max() + 1, grouping.count), (self.level, self.unit)
        return Lost(
            sparse.coo_array((b, cells), shape=shape), sparse.coo_array((partner, cells), shape=shape)
        )


class Lost(NamedTuple):
    """The covariance Λ that the units' parts of one parameter's error lack, as two factors shaped (levels, units)."""

    b: sparse.coo_array
    partner: sparse.coo_array

    def diagonal(self) -> np.ndarray:
        """The variance that each unit lacks."""
        return np.bincount(self.b.col, self.b.data * self.partner.data, self.b.shape[1])

    def trace(self, grouping: Grouping) -> float:
        """tr(Q Λ)."""
        own = float(grouping.diagonal @ self.diagonal())
        if not grouping.sums.nnz:
            return own
        return own + grouping.sign * float(
            (grouping.sums @ self.b.T).multiply(grouping.sums @ self.partner.T).sum()
        )

    def matrix(self) -> np.ndarray:
        """Λ in full, for few units."""
        product = (self.b.T @ self.partner).toarray()
        return (product + product.T) / 2

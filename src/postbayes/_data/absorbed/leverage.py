"""How much of the rows' noise the fixed effects take up, which a sandwich on demeaned rows cannot see.

A row's residual keeps the share 1 − ℓ of its variance, with ℓ its leverage on the effects. A cluster's score loses
nothing to an effect that lies within the cluster. To those that cross the clusters, the scores lose the covariance

    Λ = Σₜ bₜ bₜᵀ,    bₜ(g) = (Σ h x̃ over the rows of cluster g in level t) / √Wₜ,

with h a row's information, x̃ its demeaned predictor, and Wₜ the level's total information. The sum runs over the
signed `links.partitions`, so it is exact in a balanced table, and close in others.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse

from postbayes._data.absorbed.links import Partition
from postbayes._data.groupings import Grouping
from postbayes._data.side_columns import is_nested

LEAST_FREE = 1e-6
"""The share of its variance that is left to a row which the effects fit exactly."""


def free_shares(
    partitions: Sequence[Partition],
    information: np.ndarray,
    frequency: np.ndarray,
    weights: np.ndarray | None,
) -> np.ndarray:
    """1 − ℓ for one copy of each row, with ℓ the signed sum of the shares that the partitions take.

    Each takes q = h / W. Under sampling `weights` w, which `information` includes, it takes 2 q − (q / w) Σ w q. A row
    of frequency 0 gets the share that it would have if it alone were added.
    """
    (free, floor), added = np.ones((2, information.size)), information * (frequency == 0)
    for sign, codes in partitions:
        totals = np.bincount(codes, frequency * information)[codes] + added + 1e-300
        share = information / totals
        if weights is not None:
            weighted = np.bincount(codes, frequency * weights * information)[codes] + weights * added
            share *= 2 - weighted / totals / weights
        free -= sign * share
        if sign > 0:
            floor *= 1 - share
    # Among small levels that cross, the sum can reach 0 for a row that is not fitted exactly.
    return np.maximum(np.maximum(free, floor / 2), LEAST_FREE)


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
        crossed = [
            partition for partition in self.partitions if not is_nested(partition.codes, grouping.codes)
        ]
        if not crossed:
            return None

        information = frequency * self.information
        terms = frequency * np.sqrt(self.information) * self.directions
        uneven_weights = weights if np.ptp(weights) > 1e-9 else None
        cells = [_Cells.of(partition, grouping, information, terms, uneven_weights) for partition in crossed]
        return Crossing(cells, sum(part.noise for part in cells) / float(frequency @ self.free))


class _Cells(NamedTuple):
    """The cells in which one partition's levels meet the units. They take the symmetric part of Σₜ bₜ pₜᵀ.

    Attributes:
        sign: The partition's.
        level: Each cell's level.
        unit: Its unit.
        b: Shaped (coefficients, cells).
        partner: p, which is b unless the rows are weighted.
        noise: How many of the noise's degrees of freedom lie between the units, and so are not seen in their scores.
    """

    sign: int
    level: np.ndarray
    unit: np.ndarray
    b: np.ndarray
    partner: np.ndarray
    noise: float

    @classmethod
    def of(
        cls,
        partition: Partition,
        grouping: Grouping,
        information: np.ndarray,
        terms: np.ndarray,
        weights: np.ndarray | None,
    ) -> Self:
        sign, codes = partition
        cells = codes * grouping.count + grouping.codes
        if cells.max() > cells.size:
            cells, distinct = pd.factorize(cells, size_hint=cells.size)
        else:  # There is room for the empty cells too.
            distinct = np.arange(cells.max() + 1)
        level, unit = np.divmod(distinct, grouping.count)
        totals = np.bincount(codes, information)[level] + 1e-300
        roots = np.sqrt(totals)

        def by_cell(values: np.ndarray) -> np.ndarray:
            return np.array([np.bincount(cells, row) / roots for row in values]).reshape(-1, level.size)

        b = partner = by_cell(terms)
        if weights is not None:
            mean_weight = np.bincount(codes, weights * information)[level] / totals
            partner = 2 * by_cell(weights * terms) - mean_weight * b
        share = np.bincount(cells, information) / totals
        return cls(sign, level, unit, b, partner, sign * float(share @ (1 - share)))


class Crossing(NamedTuple):
    """The levels that cross some units, with the share of the variance of the noise's score that the units miss."""

    cells: list[_Cells]
    noise: float

    def lost(self, grouping: Grouping, coefficient: int, units: np.ndarray, mixtures: np.ndarray) -> "Lost":
        """Λ for one coefficient. In these `units`, its error is mixed with the others' by the rows of `mixtures`."""
        size = len(self.cells[0].b)
        by_unit = np.tile(np.eye(size)[coefficient][:, None], grouping.count)
        by_unit[:, units] = mixtures.T

        def mixed(part: _Cells, values: np.ndarray) -> np.ndarray:
            if not units.size:
                return values[coefficient]
            return np.einsum("pc,pc->c", by_unit.take(part.unit, axis=1), values)

        terms = []
        for part in self.cells:
            b = mixed(part, part.b)
            terms.append((part, b, part.sign * (b if part.partner is part.b else mixed(part, part.partner))))
        diagonal = sum(np.bincount(part.unit, b * partner, grouping.count) for part, b, partner in terms)
        return Lost(terms, np.asarray(diagonal))


class Lost(NamedTuple):
    """The covariance Λ that the units' parts of one parameter's error lack.

    Attributes:
        terms: Each partition's cells, with their b and their signed p.
        diagonal: The variance that each unit lacks.
    """

    terms: list[tuple[_Cells, np.ndarray, np.ndarray]]
    diagonal: np.ndarray

    def trace(self, grouping: Grouping) -> float:
        """tr(Q Λ)."""
        trace, sums = grouping.diagonal @ self.diagonal, grouping.sums
        if sums.nnz:
            trace += grouping.sign * sum(((sums @ b) * (sums @ p)).sum() for b, p in self._factors())
        return float(trace)

    def matrix(self) -> np.ndarray:
        """Λ in full, for few units."""
        product = np.sum([(b @ p.T).toarray() for b, p in self._factors()], axis=0)
        return (product + product.T) / 2

    def _factors(self) -> Iterator[list[sparse.csr_array]]:
        """Each partition's b and p, shaped (units, levels)."""
        for part, *factors in self.terms:
            shape = (self.diagonal.size, part.level.max() + 1)
            yield [sparse.csr_array((values, (part.unit, part.level)), shape=shape) for values in factors]

"""The random weights of the Bayesian bootstrap, and of a Dirichlet process with prior pseudo-rows."""

from dataclasses import dataclass, replace

import numpy as np

from postbayes._data.units import Units
from postbayes._engines.runtime.compiling import aligned_empty


@dataclass(frozen=True)
class Weighting:
    """Independent Gamma weights, one for each unit. Divided by their sum, they are Dirichlet.

    Attributes:
        shapes: Each unit's Gamma shape. The sum of k copies' Exp(1) weights has the shape k.
        codes: The unit of each row; None if the rows are the units.
        factors: What multiplies its unit's weight, for each row.
        is_penalty_random: Whether to divide all of a draw's weights by the penalty's own Exp(1) weight.
    """

    shapes: np.ndarray
    codes: np.ndarray | None
    factors: np.ndarray
    is_penalty_random: bool = False

    @classmethod
    def of(cls, units: Units) -> "Weighting":
        """One Exp(1) weight for each independent unit."""
        return cls(1.0 * units.copies, units.cluster, units.row_weights)

    @property
    def mean(self) -> np.ndarray:
        """Each row's expected weight."""
        return self.of_rows(self.shapes)

    def of_rows(self, weights: np.ndarray) -> np.ndarray:
        """The rows' weights, from those of the units along the last axis."""
        return self.factors * (weights if self.codes is None else weights[..., self.codes])

    def with_pseudo_rows(
        self, is_pseudo: np.ndarray, factors: np.ndarray, concentration: float
    ) -> "Weighting":
        """The weights on a longer table, whose pseudo-rows have these factors and count as so many rows."""
        count = int(is_pseudo.sum())
        shapes = np.where(factors != 0, concentration / max(np.count_nonzero(factors), 1), 0)
        codes, joined = np.empty(is_pseudo.size, dtype=int), np.empty(is_pseudo.size)
        codes[~is_pseudo] = np.arange(self.shapes.size) if self.codes is None else self.codes
        codes[is_pseudo] = self.shapes.size + np.arange(count)
        joined[~is_pseudo], joined[is_pseudo] = self.factors, factors
        return replace(self, shapes=np.concatenate([self.shapes, shapes]), codes=codes, factors=joined)

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """The rows' weights in so many draws, shaped (draws, rows)."""
        weights = aligned_empty((count, self.shapes.size))
        if (self.shapes == 1).all():
            rng.standard_exponential(out=weights)
        else:
            rng.standard_gamma(self.shapes, out=weights)
        if self.codes is not None:
            weights = weights[:, self.codes]
        if (self.factors != 1).any():
            weights *= self.factors
        if self.is_penalty_random:
            weights /= rng.standard_exponential((count, 1))
        return weights

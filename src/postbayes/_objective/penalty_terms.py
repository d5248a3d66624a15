"""What the penalty of smooths adds to the sandwich.

The penalised minimiser has the error (H + S)⁻¹ (Σ s + S u) for the rows' scores s and the true coefficients u. Over the
curves that the prior gives, S u has the covariance φ S. So the meat is J + φ S, and if the model is right the sandwich
is the posterior's own φ (H + S)⁻¹. A band then covers on average along its curve (Nychka 1988).
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from postbayes._data.groupings import Grouping
from postbayes._data.units import Units
from postbayes._models.regression.smooths import Roughness
from postbayes._objective.cr2 import RowTerms, Spread

_MANY_UNITS = 1000
_FEWEST_DF = 0.5


class PenaltyTerms(NamedTuple):
    """The penalty along some whitened axes.

    Attributes:
        hessian: S.
        products: φ S.
        curves: For each smooth, orthonormal columns that span the moves of its penalised coefficients.
        dispersions: Each smooth's φ.
    """

    hessian: np.ndarray
    products: np.ndarray
    curves: list[np.ndarray]
    dispersions: np.ndarray

    @classmethod
    def of(cls, penalty: Roughness, directions: np.ndarray) -> Self:
        """The terms along the columns of `directions`."""
        penalty, root = penalty.on_host, penalty.score_root(directions)
        moves = np.linalg.pinv(directions)[:, penalty.positions]
        curves = [np.linalg.qr(moves[:, own > 0])[0] for own in penalty.members]
        return cls(penalty.hessian(directions), root.T @ root, curves, penalty.dispersions)

    def on_block(self, block: np.ndarray) -> Self:
        """The terms along the axes that a mask picks."""
        hessian, products = (matrix[np.ix_(block, block)] for matrix in (self.hessian, self.products))
        return type(self)(hessian, products, [axes[block] for axes in self.curves], self.dispersions)

    def added_to(self, spread: Spread, terms: RowTerms, units: Units) -> Spread:
        """The spread of dependent rows, which have these terms, with the penalty's."""
        added, contrasts = self.products + self._for_few_units(terms, units), terms.contrasts
        share = np.sum(contrasts * (self.hessian @ contrasts), axis=0)
        return spread._replace(
            covariance=spread.covariance + added,
            combined=spread.combined + added,
            variances=spread.variances + np.sum(contrasts * (added @ contrasts), axis=0),
            df=spread.df / np.maximum(1 - share, 1e-3) ** 2,  # By Satterthwaite's formula.
            lone=spread.lone - share,
        )

    def _for_few_units(self, terms: RowTerms, units: Units) -> np.ndarray:
        """What to add to J so that a band covers where only the few units nearby show the noise.

        With L the units' Hessians in a smooth, a point of its curve rests on about ν = Σ tr L / Σ tr L² units. Adding
        the smooth's mean meat φ Σ L over ν − 1 covers about as Student's t would, and varies far less along the curve.
        """
        added = np.zeros(self.hessian.shape)
        groupings = [grouping for grouping in units.groupings[:2] if grouping.rank < _MANY_UNITS]
        if not (groupings and terms.is_location):
            return added
        by_grouping = [terms.hessians(_independent_units(grouping, units)) for grouping in groupings]
        for axes, dispersion in zip(self.curves, self.dispersions, strict=True):
            by_unit = [axes.T @ hessians @ axes for hessians in by_grouping]
            total, squares = by_unit[0].sum(axis=0), max(np.sum(own**2) for own in by_unit)
            df = max(np.trace(total) / (squares + 1e-300) - 1, _FEWEST_DF)
            added += dispersion / df * axes @ total @ axes.T
        return added


def _independent_units(grouping: Grouping, units: Units) -> sparse.csr_array:
    """The matrix that adds up the rows by cluster or, for a series, in as many runs as it has degrees of freedom."""
    codes = grouping.codes
    if grouping.is_series:
        codes = codes * grouping.rank // grouping.count
    return sparse.csr_array((units.frequency, (codes, np.arange(codes.size))))

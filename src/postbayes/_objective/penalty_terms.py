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
_SLIGHT_LEVERAGE = 0.1


class PenaltyTerms(NamedTuple):
    """The penalty along some whitened axes.

    Attributes:
        hessian: S.
        products: φ S, and any allowance for few units.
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

    def allowing_for_few_units(self, terms: RowTerms, units: Units) -> Self:
        """These terms, with more meat where only the few units nearby show the noise of a stretch of a curve.

        The rows' `terms` are on the axes of the location, which come first.
        """
        size, products = len(terms.contrasts), self.products.copy()
        location = self.on_block(np.arange(len(products)) < size)
        allowance = location._for_lone_rows if units.are_independent else location._for_few_clusters
        products[:size, :size] += allowance(terms, units)
        return self._replace(products=products)

    def added_to(self, spread: Spread, contrasts: np.ndarray) -> Spread:
        """The spread of dependent rows, with the penalty's."""
        added = self.products
        share = np.sum(contrasts * (self.hessian @ contrasts), axis=0)
        return spread._replace(
            covariance=spread.covariance + added,
            combined=spread.combined + added,
            variances=spread.variances + np.sum(contrasts * (added @ contrasts), axis=0),
            df=spread.df / np.maximum(1 - share, 1e-3) ** 2,  # By Satterthwaite's formula.
            lone=spread.lone - share,
        )

    def _for_lone_rows(self, terms: RowTerms, units: Units) -> np.ndarray:
        """φ Σ h² L, for the rows' leverages h and Hessians L. A row that the curve must meet gets the mean noise."""
        weights = units.frequency * np.where(
            terms.leverage > _SLIGHT_LEVERAGE, terms.leverage.clip(0, 1) ** 2, 0
        )
        if not weights.any():
            return np.zeros(self.hessian.shape)
        return self.dispersions.mean() * terms.hessians(sparse.csr_array(weights[None]))[0]

    def _for_few_clusters(self, terms: RowTerms, units: Units) -> np.ndarray:
        """A share of each smooth's mean meat, for clusters or periods.

        With L the units' Hessians in a smooth, a point of its curve rests on about ν = Σ tr L / Σ tr L² units. Adding
        the smooth's mean meat φ Σ L over ν − 1 covers about as Student's t would, and varies far less along the curve.
        """
        added = np.zeros(self.hessian.shape)
        groupings = [grouping for grouping in units.groupings[:2] if grouping.rank < _MANY_UNITS]
        if not groupings:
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

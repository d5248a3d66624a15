"""A fit as a linear model around its estimate, which is what the tests of independence work on.

The residuals are then r = (I − H) e, with e the rows' noise and H a projection.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from postbayes._models.problem import Problem
from postbayes._objective.objective import has_useful_mode
from postbayes._objective.robust.residuals import Residuals
from postbayes._objective.values import jacobian_to_user

_SWEEPS = 8
_MAX_PARAMETERS = 12

_LEAST_SHARE = 1e-3
"""A total that keeps less of its variance has been fitted exactly."""

_WIDEST_TERM = 8
"""The effects of a factor with more columns are seldom what a fit is for, so their intervals do not count."""


@dataclass(frozen=True)
class Projection:
    """Residuals, with the directions H that were fitted out of them.

    Attributes:
        residuals: r.
        shift: How far a change of level moves each row, on the scale of r. It is 0 for a row that takes no part.
        basis: Orthonormal columns that span the predictors, within the levels of the `factors`.
        whiten: The map from the predictors' columns to those.
        factors: The codes of factors that have an effect for each level.
    """

    residuals: np.ndarray
    shift: np.ndarray
    basis: np.ndarray
    whiten: np.ndarray
    factors: tuple[np.ndarray, ...]

    @classmethod
    def of(
        cls, residuals: np.ndarray, shift: np.ndarray, predictors: np.ndarray, factors: Sequence[np.ndarray]
    ) -> Self:
        """Fit the predictors and the factors' effects out of some residuals, by least squares."""
        norms = np.linalg.norm(predictors, axis=0) + 1e-150
        indicators = [_indicators(codes, shift) for codes in factors]
        for indicator in indicators * (_SWEEPS if len(factors) > 1 else 1):
            residuals = residuals - indicator @ (indicator.T @ residuals)
            predictors = predictors - indicator @ (indicator.T @ predictors)
        variances, vectors = np.linalg.eigh(predictors.T @ predictors / np.outer(norms, norms))
        is_kept = variances > 1e-9
        whiten = vectors[:, is_kept] / np.sqrt(variances[is_kept]) / norms[:, None]
        basis = predictors @ whiten
        return cls(residuals - basis @ (basis.T @ residuals), shift, basis, whiten, tuple(factors))

    def without(self, columns: np.ndarray) -> Self:
        """The residuals once these columns are fitted too."""
        predictors = np.hstack([self.basis, self.shift[:, None] * columns])
        return self.of(self.residuals, self.shift, predictors, self.factors)

    def between(self, first: np.ndarray | slice, second: np.ndarray | slice) -> np.ndarray:
        """The entries of H for these pairs of rows."""
        entries = np.einsum("ra,ra->r", self.basis[first], self.basis[second])
        for codes in self.factors:
            heights = _heights(codes, self.shift)
            entries += (codes[first] == codes[second]) * heights[first] * heights[second]
        return entries

    @cached_property
    def leverage(self) -> np.ndarray:
        """The diagonal of H."""
        return self.between(slice(None), slice(None))

    @cached_property
    def variances(self) -> np.ndarray:
        """Each row's own estimate of its noise, r² / (1 − h)."""
        return inflate(self.residuals**2, 1 - self.leverage)

    def kept_shares(self, weights: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """The share of its variance that each level's weighted total keeps in the residuals."""
        adder = _indicators(codes, weights).T
        fitted = np.sum((adder @ self.basis) ** 2, axis=1)
        for factor in self.factors:
            fitted += (adder @ _indicators(factor, self.shift)).power(2).sum(axis=1)
        return np.maximum(1 - fitted, 0)


def _heights(codes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return weights / np.sqrt(np.bincount(codes, weights**2) + 1e-300)[codes]


def _indicators(codes: np.ndarray, weights: np.ndarray) -> sparse.csr_array:
    """A column of length 1 for each level, which has its rows' weights."""
    return sparse.csr_array((_heights(codes, weights), codes, np.arange(codes.size + 1)))


def inflate(squares: np.ndarray, kept_shares: np.ndarray) -> np.ndarray:
    """The variances that squared residuals or totals estimate, given the shares that fitting has left them."""
    return np.where(kept_shares > _LEAST_SHARE, squares / np.maximum(kept_shares, _LEAST_SHARE), 0)


@dataclass(frozen=True)
class LinearFit:
    """The weighted Pearson residuals, and the columns that were fitted to them.

    Attributes:
        shift: As in `Projection`.
        names: The parameters whose intervals count.
        jacobian: A row for each of those, which gives it from the coefficients of the `predictors`.
        factors: The codes of any absorbed factors. The residuals are those that their effects leave.
    """

    residuals: np.ndarray
    shift: np.ndarray
    predictors: np.ndarray
    names: list[str]
    jacobian: np.ndarray
    factors: list[np.ndarray]

    @classmethod
    def at(cls, problem: Problem, theta: np.ndarray, is_gross: np.ndarray | None) -> Self | None:
        """The fit at these parameters, without any gross outliers. None if the rows have no residuals."""
        is_regular, units = has_useful_mode(problem), problem.units
        rows = Residuals.at(problem.model, theta, with_gradients=is_regular, past_zeros=False)
        takes_part = units.present & np.isfinite(rows.pearson)
        if is_gross is not None:
            takes_part &= ~is_gross
        residuals = np.where(takes_part, rows.pearson, 0)
        if not residuals.any():
            return None
        # Far rows are pulled in. A count is not, since that would bias it by an amount that depends on its mean.
        if not rows.discrete.any():
            limit = 2 * np.quantile(np.abs(residuals[takes_part]), 0.9)
            residuals = residuals.clip(-limit, limit)

        roots = np.sqrt(units.loss_weights) * takes_part
        shift = np.sqrt(units.frequency * units.design_scale) * takes_part
        shift *= np.where(rows.discrete & takes_part, rows.sd, 1)
        names = problem.parameters.coordinates
        factors = [] if problem.profile is None else list(problem.profile.rows.levels.codes)
        if is_regular:
            predictors, jacobian = roots[:, None] * rows.gradients, jacobian_to_user(problem, theta)
        else:
            names, predictors, jacobian = ["the mean"], shift[:, None], np.eye(1)
        chosen = of_interest(names[: len(jacobian)])
        names = [names[index] for index in chosen]
        return cls(roots * residuals, shift, predictors, names, jacobian[chosen], factors)

    @cached_property
    def projection(self) -> Projection:
        """The residuals within the levels of the fit's own factors."""
        return self.with_effects(self.factors)

    def with_effects(self, factors: Sequence[np.ndarray]) -> Projection:
        """The residuals within the levels of these factors."""
        return Projection.of(self.residuals, self.shift, self.predictors, factors)

    def contrasts(self, projection: Projection) -> tuple[list[str], np.ndarray]:
        """The first few parameters that a projection's columns determine, and the contrast of each on its basis."""
        contrasts = (self.jacobian @ projection.whiten).T
        recovered = contrasts.T @ (projection.basis.T @ self.predictors)
        errors = np.linalg.norm(recovered - self.jacobian, axis=1) / np.linalg.norm(self.jacobian, axis=1)
        kept = np.flatnonzero(errors < 1e-3)[:_MAX_PARAMETERS]
        return [self.names[index] for index in kept], contrasts[:, kept]


def of_interest(names: Sequence[str]) -> list[int]:
    """The positions of the parameters apart from the effects of wide factors, and from their baseline."""
    terms = [name.partition("[")[0] for name in names]
    widths = Counter(term for term, name in zip(terms, names, strict=True) if "[T." in name)
    wide = {term for term, width in widths.items() if width > _WIDEST_TERM}
    return [index for index, term in enumerate(terms) if not wide or term not in {*wide, "Intercept"}]

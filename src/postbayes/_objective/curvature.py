"""The sandwich V = H⁻¹ J H⁻¹: how the loss's minimiser varies over data sets (White 1982).

The *bread* H is the Hessian of the total loss, and the *meat* J = Σ s sᵀ sums the scores of the independent units.
Everything here is whitened by H, so H is the identity, V equals J, and a unit's own Hessian is its leverage.
`Objective.curvature` computes these for rows in memory or in partitions, and `dependence` has the meat of rows
that come in clusters, in strata or in a series.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np
from jax import Array
from numpyro.distributions import Distribution
from scipy.linalg import block_diag

from postbayes._data.units import Units
from postbayes._engines.modes import Mode
from postbayes._models.problem import Problem
from postbayes._objective.cr2 import RowTerms, Spread
from postbayes._objective.dependence import measure_spread
from postbayes._objective.penalty_terms import PenaltyTerms
from postbayes._objective.small_samples import MAX_LEVERAGE, MAX_LONE_SHARE, AnyArray, Support
from postbayes._objective.ties import Ties
from postbayes._objective.values import jacobian_to_user, location_coordinates
from postbayes.losses._base import Loss
from postbayes.losses._residual import fitted_value


class Axes(NamedTuple):
    """Directions in the whitened space, which separate the rows' location from their noise.

    Attributes:
        basis: Orthonormal columns, the first of which move only the location.
        is_location: Which columns those are.
        contrasts: For each of the user's parameters, in the order and the coordinates of `basis`, the unit vector
            that measures it.
        coordinates: The position of each of those parameters in the model's vector.
        has_leverage: Which columns count towards a row's leverage on the location: all but the spacing of levels.
    """

    basis: np.ndarray
    is_location: np.ndarray
    contrasts: np.ndarray
    coordinates: np.ndarray
    has_leverage: np.ndarray

    @classmethod
    def at(cls, problem: Problem, mode: Mode) -> Self:
        """The axes at the loss's minimiser."""
        is_location = location_coordinates(problem, mode.theta)
        order = np.argsort(~is_location, kind="stable")
        is_location = is_location[order]
        basis = np.linalg.qr(np.linalg.inv(mode.root)[:, order])[0]
        contrasts = (jacobian_to_user(problem, mode.theta)[order] @ mode.root @ basis).T
        contrasts = contrasts * (is_location[:, None] == is_location)
        blocks = problem.model.split(mode.theta).items()
        is_spacing = np.concatenate(
            [np.full(own.size, name in problem.likelihood.spacing_blocks) for name, own in blocks]
        )
        return cls(
            basis,
            is_location,
            contrasts / np.linalg.norm(contrasts, axis=0),
            order,
            is_location & ~is_spacing[order],
        )

    @property
    def blocks(self) -> list[np.ndarray]:
        """Masks of the location's axes, and of the noise's if there are any."""
        return [block for block in (self.is_location, ~self.is_location) if block.any()]

    def variances(self, covariance: np.ndarray) -> np.ndarray:
        """The variance of each contrast, under a covariance on `basis`."""
        return np.sum(self.contrasts * (covariance @ self.contrasts), axis=0)


class Meat(NamedTuple):
    """Sums over independent rows, on `Axes.basis`. Those of separate blocks of rows add up.

    Attributes:
        unit_count: How many rows there are, copies included.
        products: J, by HC3 or uncorrected (HC0).
        unbiased: J by HC2.
        support: How many rows inform each parameter.
    """

    unit_count: AnyArray
    products: np.ndarray
    unbiased: np.ndarray
    support: Support

    @classmethod
    def of_rows(
        cls,
        scores: AnyArray,
        second: AnyArray,
        second_by_contrast: AnyArray,
        copies: AnyArray,
        axes: Axes,
        corrected: AnyArray,
    ) -> Self:
        """The meat of independent rows (MacKinnon and White 1985), from arrays shaped (parameters, rows).

        Args:
            scores: Each row's first derivative along each axis.
            second: Its second derivative along each axis. These add up to its leverage.
            second_by_contrast: Its second derivative along each contrast.
            copies: How many times each row counts.
            axes: The directions.
            corrected: 1 for HC3, and 0 for HC0.
        """
        is_location = axes.is_location[:, None]
        leverage = (second * axes.has_leverage[:, None]).sum(axis=0)
        noise_leverage = (second * ~is_location).sum(axis=0)
        factors = is_location * _inflation(leverage, -1) + ~is_location * _inflation(noise_leverage, -0.5)
        hc3 = scores * (1 + corrected * (factors - 1))
        hc2 = scores * _inflation(leverage, -0.5)
        support = Support.of_rows(
            axes.contrasts.T @ scores, second_by_contrast, is_location * leverage, copies
        )
        return cls(copies.sum(), hc3 * copies @ hc3.T, hc2 * copies @ hc2.T, support)


def _inflation(leverage: AnyArray, power: float) -> AnyArray:
    """The factor (1 − h)ᵖ. With p = −1 it turns a unit's score into the shift from deleting that unit.

    The noise takes p = −½ for that. A gross outlier's leverage h on log sigma is its share of the squares, and
    deleting it gives ½ log(1 − h), which the root follows closely and the plain factor overshoots.
    """
    return (1 - leverage.clip(0, MAX_LEVERAGE)) ** power


@dataclass(frozen=True)
class Curvature:
    """The loss around its minimiser: the Hessian, beside the minimiser's sampling covariance.

    Attributes:
        mode: The minimiser, with H.
        covariance: V, whitened by H. Corrected for dependent rows, it is as wide as Student's 95% intervals.
        axes: Those of the whitened space.
        meat: The sums over the rows, as if they were independent; None if kinks hide their leverages.
        spread: What V was made from, on the axes, if the rows are dependent.
        rate: The rate at which a kinked loss's H was measured.
        ties: What calibrates a quantile, if many rows are tied beside the fit.
        penalty: The terms of any smooths' penalty, which the sums and the spread include.
    """

    mode: Mode
    covariance: np.ndarray
    axes: Axes
    meat: Meat | None = None
    spread: Spread | None = None
    rate: float | None = None
    ties: Ties | None = None
    penalty: PenaltyTerms | None = None

    @classmethod
    def of(cls, mode: Mode, axes: Axes, meat: Meat, penalty: PenaltyTerms | None = None) -> Self:
        """The sandwich of independent rows."""
        if penalty is not None:
            meat = meat._replace(
                products=meat.products + penalty.products, unbiased=meat.unbiased + penalty.products
            )
        return cls(mode, axes.basis @ meat.products @ axes.basis.T, axes, meat, penalty=penalty)

    def with_dependence(self, units: Units, blocks: Sequence[RowTerms], *, corrected: bool) -> Self:
        """The sandwich of the same rows under their design, from their terms on each of the axes' `blocks`."""
        assert self.meat is not None
        spreads, covariances = [], []
        for block, terms in zip(self.axes.blocks, blocks, strict=True):
            spread, known = measure_spread(terms, units), 0.0
            if self.penalty is not None:
                penalty = self.penalty.on_block(block)
                spread, known = penalty.added_to(spread, terms.contrasts), penalty.products
            row_variance = float(np.diag(self.meat.unbiased)[block].mean())
            if corrected:
                covariances.append(spread.at_student_width(terms.contrasts, row_variance))
            else:
                covariances.append(
                    spread.completed(units.score_covariance(terms.scores) + known, row_variance)
                )
            spreads.append(spread._replace(covariance=spread.completed(spread.covariance, row_variance)))

        fields = zip(*spreads, strict=True)
        joined = Spread._make(
            block_diag(*parts) if parts[0].ndim == 2 else np.hstack(parts) for parts in fields
        )
        basis = self.axes.basis
        return replace(self, covariance=basis @ block_diag(*covariances) @ basis.T, spread=joined)

    @property
    def unbiased(self) -> np.ndarray | None:
        """V on the axes, by HC2 or CR2."""
        if self.spread is not None:
            return self.spread.covariance
        return None if self.meat is None else self.meat.unbiased

    @property
    def df(self) -> np.ndarray:
        """The degrees of freedom of each parameter's variance, in the order of the axes. Infinite if not known."""
        if self.spread is not None:
            return self.spread.df
        if self.meat is None:
            return np.full(len(self.covariance), np.inf)
        return np.where(self.axes.is_location, self.meat.support.design_df, np.inf)

    @property
    def is_lone(self) -> np.ndarray:
        """Whether each of those parameters rests on a unit that is fitted exactly, and so shows none of its noise."""
        if self.spread is not None:
            return self.spread.lone > MAX_LONE_SHARE
        if self.meat is None:
            return np.zeros(len(self.covariance), dtype=bool)
        return self.meat.support.lone > MAX_LONE_SHARE

    @property
    def directions(self) -> np.ndarray:
        """The axes, as moves of the model's vector."""
        return self.mode.root @ self.axes.basis


class QuantileScore(Loss):
    """A stand-in for the check loss in the meat. Its score √(τ(1 − τ)) x has that loss's expected square."""

    level: float
    predictive: ClassVar[bool] = False

    def __call__(self, distribution: Distribution, y: Array) -> Array:
        return (self.level * (1 - self.level)) ** 0.5 * fitted_value(distribution)


def influences(scores: np.ndarray, hessian: np.ndarray) -> np.ndarray:
    """How far leaving out each independent unit moves the minimiser, to first order: H⁻¹ s.

    `Units.score_covariance` of these is the minimiser's sampling covariance, V = H⁻¹ (Σ s sᵀ) H⁻¹.

    Args:
        scores: The gradient s of each unit's loss at the minimiser, shaped (..., units, parameters).
        hessian: The Hessian H of the total loss there, shaped (..., parameters, parameters).

    Returns:
        An array shaped as `scores`.
    """
    return scores @ np.linalg.inv(hessian)  # H is symmetric and small, and this is far quicker than a solve.

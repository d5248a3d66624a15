"""The sandwich V = H⁻¹ J H⁻¹: how the loss's minimiser varies over data sets (White 1982).

The *bread* H is the Hessian of the total loss, and the *meat* J = Σ s sᵀ sums the scores of the independent units.
Everything here is whitened by H, so H is the identity, V equals J, and a unit's own Hessian is its leverage.
`Objective.curvature` computes these for rows in memory or in partitions.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np
from jax import Array
from numpyro.distributions import Distribution

from postbayes._engines.modes import Mode
from postbayes._models.problem import Problem
from postbayes._objective.small_samples import AnyArray, Support, student_factor
from postbayes._objective.ties import Ties
from postbayes._objective.values import jacobian_to_user, location_coordinates
from postbayes.losses._base import Loss
from postbayes.losses._residual import fitted_value

_MAX_LEVERAGE = 0.75


class Axes(NamedTuple):
    """Directions in the whitened space, which separate the rows' location from their noise.

    Attributes:
        basis: Orthonormal columns, the first of which move only the location.
        is_location: Which columns those are.
        contrasts: For each of the user's parameters, in the order and the coordinates of `basis`, the unit vector
            that measures it.
        coordinates: The position of each of those parameters in the model's vector.
    """

    basis: np.ndarray
    is_location: np.ndarray
    contrasts: np.ndarray
    coordinates: np.ndarray

    @classmethod
    def at(cls, problem: Problem, mode: Mode) -> Self:
        """The axes at the loss's minimiser."""
        is_location = location_coordinates(problem, mode.theta)
        order = np.argsort(~is_location, kind="stable")
        is_location = is_location[order]
        basis = np.linalg.qr(np.linalg.inv(mode.root)[:, order])[0]
        contrasts = (jacobian_to_user(problem, mode.theta)[order] @ mode.root @ basis).T
        contrasts = contrasts * (is_location[:, None] == is_location)
        return cls(basis, is_location, contrasts / np.linalg.norm(contrasts, axis=0), order)

    def variances(self, covariance: np.ndarray) -> np.ndarray:
        """The variance of each contrast, under a covariance on `basis`."""
        return np.sum(self.contrasts * (covariance @ self.contrasts), axis=0)


class Meat(NamedTuple):
    """Sums over the independent units, on `Axes.basis`. Those of separate blocks of rows add up.

    Attributes:
        unit_count: How many units there are.
        products: J, by HC3 or uncorrected (HC0).
        unbiased: J by HC2.
        support: How many units inform each parameter.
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
        leverage, noise_leverage = (second * is_location).sum(axis=0), (second * ~is_location).sum(axis=0)
        factors = is_location * _inflation(leverage, -1) + ~is_location * _inflation(noise_leverage, -0.5)
        hc3 = scores * (1 + corrected * (factors - 1))
        hc2 = scores * _inflation(leverage, -0.5)
        support = Support.of_rows(
            axes.contrasts.T @ scores, second_by_contrast, is_location * leverage, copies
        )
        return cls(copies.sum(), hc3 * copies @ hc3.T, hc2 * copies @ hc2.T, support)

    @classmethod
    def of_clusters(
        cls, scores: np.ndarray, hessians: np.ndarray, rows: Support, axes: Axes, corrected: bool
    ) -> Self:
        """The meat of clusters. Corrected, it is CR3, the shift from deleting each, widened by Student's t.

        Args:
            scores: Shaped (clusters, parameters).
            hessians: Shaped (clusters, parameters, parameters).
            rows: The support of the single rows, in which rare events are still counted.
            axes: The directions.
            corrected: Whether to give CR3, and not CR0.
        """
        count, cr3, cr2, supports = len(scores), np.zeros_like(scores), np.zeros_like(scores), []
        for block, is_location in [(axes.is_location, True), (~axes.is_location, False)]:
            # (I − L)ᵖ s, on the eigenvectors of each cluster's Hessian L.
            leverages, vectors = np.linalg.eigh(hessians[:, block][:, :, block])
            rotated = np.einsum("cie,ci->ce", vectors, scores[:, block])
            for adjusted, power in [(cr3, -1 if is_location else -0.5), (cr2, -0.5)]:
                adjusted[:, block] = np.einsum("cie,ce->ci", vectors, rotated * _inflation(leverages, power))
            contrasts = vectors.mT @ axes.contrasts[block][:, block]
            supports.append(Support.of_clusters(rotated, leverages * is_location, contrasts))
        products = cr3.T @ cr3 * student_factor(count - 1) if corrected else scores.T @ scores
        support = Support(*np.hstack(supports))._replace(absolute=rows.absolute, roots=rows.roots)
        return cls(count, products, cr2.T @ cr2, support)


def _inflation(leverage: AnyArray, power: float) -> AnyArray:
    """The factor (1 − h)ᵖ. With p = −1 it turns a unit's score into the shift from deleting that unit.

    The noise takes p = −½ for that. A gross outlier's leverage h on log sigma is its share of the squares, and
    deleting it gives ½ log(1 − h), which the root follows closely and the plain factor overshoots.
    """
    return (1 - leverage.clip(0, _MAX_LEVERAGE)) ** power


@dataclass(frozen=True)
class Curvature:
    """The loss around its minimiser: the Hessian, beside the minimiser's sampling covariance.

    Attributes:
        mode: The minimiser, with H.
        covariance: V, whitened by H.
        axes: Those of the whitened space.
        meat: The sums that V was made from; None if kinks hide the units' leverages.
        rate: The rate at which a kinked loss's H was measured.
        ties: What calibrates a quantile, if many rows are tied beside the fit.
    """

    mode: Mode
    covariance: np.ndarray
    axes: Axes
    meat: Meat | None = None
    rate: float | None = None
    ties: Ties | None = None

    @classmethod
    def of(cls, mode: Mode, axes: Axes, meat: Meat) -> Self:
        """The sandwich of this bread and meat."""
        return cls(mode, axes.basis @ meat.products @ axes.basis.T, axes, meat)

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

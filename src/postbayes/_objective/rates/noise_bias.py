"""Undo the shrinking of the noise that comes from fitting the location to the same rows.

The loss's minimiser puts σ² at RSS / n, not at RSS / (n − p). For any smooth loss L, the remedy is to fit the
noise to the loss averaged over the sampling distribution N(β̂, V) of the location, which to second order is

    L(β̂, σ) + ½ tr(H(σ) V)

with H the curvature in β. For Normal rows and V from HC2 this gives σ² = mean(eᵢ² / (1 − hᵢ)), which is unbiased.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from postbayes._engines import modes
from postbayes._objective.objective import Objective

_NEGLIGIBLE = 0.03
"""A step of so many standard errors is not worth taking."""


@dataclass(frozen=True)
class NoiseBias:
    """The loss as a function of its noise, near its minimiser.

    Attributes:
        loss: The objective at rate 1 without its prior.
        theta: Its minimiser.
        location: Columns that move only the location, whitened by the curvature.
        covariance: V, along those.
        noise: The other whitened axes.
        error: The standard error along each of those.
    """

    loss: Objective
    theta: np.ndarray
    location: np.ndarray
    covariance: np.ndarray
    noise: np.ndarray
    error: np.ndarray

    def correction(self) -> np.ndarray:
        """The move from the minimiser to the unbiased noise, by Newton's method."""
        at, expansion = np.zeros(self.error.size), self._at_minimiser
        for _ in range(12):
            value, gradient, hessian = expansion.averaged(self.covariance)
            # Far from the minimiser the loss may be concave, so no step assumes less curvature than was there.
            values, vectors = np.linalg.eigh(hessian)
            step = -vectors @ (vectors.T @ gradient / np.maximum(values, 1))
            if np.abs(step / self.error).max() < _NEGLIGIBLE:
                return self.noise @ (at + step)
            for _ in range(6):
                expansion = self._expanded(at + step)
                if expansion.averaged(self.covariance)[0] < value:
                    break
                step /= 2
            else:
                break
            at = at + step
        return self.noise @ at

    def drift(self, rate: float) -> np.ndarray:
        """How far from the minimiser a posterior at this rate puts the noise, by the room that it gives β.

        Integrating β out adds ½ log |H(σ)| to rate × L.
        """
        return -self.noise @ self._log_determinant_slope / (2 * rate)

    def lean(self, rate: float) -> np.ndarray:
        """How far that posterior's interval falls short, where its skew points the same way as the noise's bias.

        A loss that levels off as the noise vanishes, as MMD's does, has such a skew. With T the third derivative
        along an axis, both ends of the 95% interval move by −T / rate (Cornish and Fisher).
        """
        moves = -self._at_minimiser.skew / rate
        return self.noise @ np.where(moves * self._log_determinant_slope > 0, moves, 0)

    def swelling(self, rate: float) -> float:
        """The factor by which that drift and the noise's own spread raise β's variance in that posterior.

        For Normal rows at rate 1 it is about n / (n − p − 2), as for Student's t.
        """
        size, slope = self.location.shape[1], self._log_determinant_slope
        return float(np.exp(min(slope @ slope * (size + 2) / (2 * rate * size**2), 1)))

    @property
    def _log_determinant_slope(self) -> np.ndarray:
        return np.trace(self._at_minimiser.changes, axis1=1, axis2=2)  # The whitened H is the identity.

    @cached_property
    def _at_minimiser(self) -> "_Expansion":
        return self._expanded(np.zeros(self.error.size))

    def _expanded(self, at: np.ndarray) -> "_Expansion":
        point = self.theta + self.noise @ at
        height, slope, hessian = modes.derivatives(self.loss, point)
        steps = 1e-3 * self.error
        nearby = [modes.derivatives(self.loss, point + move)[2] for move in (self.noise * steps).T]
        changes = (np.array(nearby) - hessian) / steps[:, None, None]
        return _Expansion(
            -height,
            -slope @ self.noise,
            self.noise.T @ hessian @ self.noise,
            self.location.T @ hessian @ self.location,
            np.nan_to_num(self.location.T @ changes @ self.location),
            np.nan_to_num(np.einsum("jab,aj,bj->j", changes, self.noise, self.noise)),
        )


@dataclass(frozen=True)
class _Expansion:
    """The loss at one value of the noise, with its gradient and Hessian there; then H, and its derivatives.

    `skew` is the loss's third derivative along each axis of the noise.
    """

    value: float
    gradient: np.ndarray
    hessian: np.ndarray
    curvature: np.ndarray
    changes: np.ndarray
    skew: np.ndarray

    def averaged(self, covariance: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """L + ½ tr(H V), its gradient, and its Hessian as it would be if the trace were exponential."""
        optimism = np.sum(self.curvature * covariance) / 2
        slope = np.sum(self.changes * covariance, axis=(1, 2)) / 2
        bend = np.outer(slope, slope) / optimism if optimism > 0 else 0
        return self.value + optimism, self.gradient + slope, self.hessian + bend

"""Undo the shrinking of the noise that comes from fitting the location to the same rows.

The loss's minimiser puts σ² at RSS / n, not at RSS / (n − p). For any smooth loss L, the remedy is to fit the
noise to the loss averaged over the sampling distribution N(β̂, V) of the location, which to second order is

    L(β̂, σ) + ½ tr(H(σ) V)

with H the Hessian in β. For Normal rows and V from HC2 this gives σ² = mean(eᵢ² / (1 − hᵢ)), which is unbiased.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from postbayes._engines import modes
from postbayes._objective.curvature import Curvature
from postbayes._objective.objective import Objective
from postbayes._objective.task import Task

_MAX_NOISE_PARAMETERS = 30
_NEGLIGIBLE = 0.03
"""A step of so many standard errors is not worth taking."""


class _Expansion(NamedTuple):
    """The loss at one value of the noise.

    Attributes:
        gradient: Along the noise's axes, as is `hessian`.
        location_hessian: H.
        location_hessian_derivatives: The derivative of H along each of the noise's axes.
        third_derivatives: That of the loss along each.
    """

    value: float
    gradient: np.ndarray
    hessian: np.ndarray
    location_hessian: np.ndarray
    location_hessian_derivatives: np.ndarray
    third_derivatives: np.ndarray

    def average(self, covariance: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """L + ½ tr(H V), its gradient, and its Hessian as it would be if the trace were exponential."""
        optimism = np.sum(self.location_hessian * covariance) / 2
        gradient = np.sum(self.location_hessian_derivatives * covariance, axis=(1, 2)) / 2
        hessian = np.outer(gradient, gradient) / optimism if optimism > 0 else 0
        return self.value + optimism, self.gradient + gradient, self.hessian + hessian


@dataclass(frozen=True)
class NoiseBias:
    """The loss as a function of its noise, near its minimiser.

    Attributes:
        loss: The objective at rate 1 without its prior.
        theta: Its minimiser.
        location: Columns that move only the location, whitened by the Hessian.
        covariance: V, along those.
        noise: The other whitened axes.
        errors: The standard error along each of those.
    """

    loss: Objective
    theta: np.ndarray
    location: np.ndarray
    covariance: np.ndarray
    noise: np.ndarray
    errors: np.ndarray

    def correction(self) -> np.ndarray:
        """The move from the minimiser to the unbiased noise, by Newton's method."""
        move, expansion = np.zeros(self.errors.size), self._at_minimiser
        for _ in range(12):
            value, gradient, hessian = expansion.average(self.covariance)
            # Far from the minimiser the loss may be concave, so no step assumes less curvature than was there.
            eigenvalues, vectors = np.linalg.eigh(hessian)
            step = -vectors @ (vectors.T @ gradient / np.maximum(eigenvalues, 1))
            if np.abs(step / self.errors).max() < _NEGLIGIBLE:
                return self.noise @ (move + step)
            for _ in range(6):
                expansion = self._expand(move + step)
                if expansion.average(self.covariance)[0] < value:
                    break
                step /= 2
            else:
                break
            move = move + step
        return self.noise @ move

    def marginal_shift(self, rate: float) -> np.ndarray:
        """How far from the minimiser a posterior at this rate puts the noise, by the room that it gives β.

        Integrating β out adds ½ log |H(σ)| to rate × L.
        """
        return -self.noise @ self._log_determinant_gradient / (2 * rate)

    def skew_shift(self, rate: float) -> np.ndarray:
        """How far that posterior's interval falls short, where its skew points the same way as the noise's bias.

        A loss that levels off as the noise vanishes, as MMD's does, has such a skew. With T the third derivative
        along an axis, both ends of the 95% interval move by −T / rate (Cornish and Fisher).
        """
        moves = -self._at_minimiser.third_derivatives / rate
        return self.noise @ np.where(moves * self._log_determinant_gradient > 0, moves, 0)

    def variance_inflation(self, rate: float) -> float:
        """The factor by which the marginal shift and the noise's own spread raise β's variance in that posterior.

        For Normal rows at rate 1 it is about n / (n − p − 2), as for Student's t.
        """
        size, gradient = self.location.shape[1], self._log_determinant_gradient
        return float(np.exp(min(gradient @ gradient * (size + 2) / (2 * rate * size**2), 1)))

    @property
    def _log_determinant_gradient(self) -> np.ndarray:
        # d log |H| = tr(H⁻¹ dH), and the whitened H is the identity.
        return np.trace(self._at_minimiser.location_hessian_derivatives, axis1=1, axis2=2)

    @cached_property
    def _at_minimiser(self) -> _Expansion:
        return self._expand(np.zeros(self.errors.size))

    def _expand(self, move: np.ndarray) -> _Expansion:
        """Expand the loss after a move of the noise. Third derivatives are finite differences of Hessians."""
        point, steps = self.theta + self.noise @ move, 1e-3 * self.errors
        log_density, gradient, hessian = modes.derivatives(self.loss, point)
        nearby = [modes.derivatives(self.loss, point + step)[2] for step in (self.noise * steps).T]
        third = (np.array(nearby) - hessian) / steps[:, None, None]
        return _Expansion(
            -log_density,
            -gradient @ self.noise,
            self.noise.T @ hessian @ self.noise,
            self.location.T @ hessian @ self.location,
            np.nan_to_num(self.location.T @ third @ self.location),
            np.nan_to_num(np.einsum("jab,aj,bj->j", third, self.noise, self.noise)),
        )


def find_noise_bias(task: Task, curvature: Curvature, covariance: np.ndarray) -> NoiseBias | None:
    """The means to correct the noise, if there is any and its bias is worth the work."""
    is_location, meat, unbiased = curvature.axes.is_location, curvature.meat, curvature.unbiased
    if (
        meat is None
        or task.gradient_noise is not None
        or not 0 < np.sum(~is_location) <= _MAX_NOISE_PARAMETERS
    ):
        return None
    assert unbiased is not None
    count = meat.unit_count if curvature.spread is None else curvature.df[~is_location].min()
    if is_location.sum() < 0.05 * np.sqrt(2 * count):  # The bias is about p / √(2n) standard errors.
        return None
    return NoiseBias(
        loss=task.objective.replace(with_prior=0.0, rate=1.0),
        theta=curvature.mode.theta,
        location=curvature.directions[:, is_location],
        covariance=unbiased[np.ix_(is_location, is_location)],
        noise=curvature.directions[:, ~is_location],
        errors=np.sqrt(np.diag(covariance)[~is_location]),
    )

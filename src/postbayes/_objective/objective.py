"""The log density of a Gibbs posterior, as the engines see it."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from postbayes._engines.modes import MOST_COORDINATES
from postbayes._engines.runtime.compiling import on_device
from postbayes._engines.target import Target
from postbayes._models.compiled import CompiledModel
from postbayes._models.problem import Problem
from postbayes.losses._base import Scorer

MOST_WALLS = 4
_FEW_COORDINATES = 32


class Warp(eqx.Module):
    """The curvature adjustment: the loss is read at `centre + matrix @ (theta - centre - shift)`.

    With a `gain`, the matrix has been divided by its root and the objective's rate multiplied by it.
    That keeps the total's curvature, but overstates each row's own pull by the root. The `shift` moves the
    posterior off the loss's minimiser, where that is biased.
    """

    centre: np.ndarray
    matrix: np.ndarray
    gain: float
    shift: np.ndarray

    def __init__(
        self, centre: np.ndarray, matrix: np.ndarray, gain: float = 1.0, shift: np.ndarray | None = None
    ) -> None:
        self.centre, self.matrix, self.gain = centre, matrix, gain
        self.shift = np.zeros(len(centre)) if shift is None else shift

    def __call__(self, theta: Any) -> Any:
        return self.centre + (theta - self.centre - self.shift) @ self.matrix.T

    def inverse(self, point: np.ndarray) -> np.ndarray:
        """The parameters at which the loss is read at this point."""
        return self.centre + self.shift + np.linalg.solve(self.matrix, point - self.centre)

    @property
    def is_idle(self) -> bool:
        """Whether it moves nothing."""
        return np.array_equal(self.matrix, np.eye(len(self.matrix))) and not self.shift.any()


class Fence(eqx.Module):
    """Keeps draws in one basin, by a penalty that is 0 inside it and rises steeply outside.

    Inside means within `radius` of `centre` after `whiten`, and below each wall: `normals @ z < reaches`.
    """

    centre: np.ndarray
    whiten: np.ndarray
    radius: float
    normals: np.ndarray
    reaches: np.ndarray

    def overshoot(self, theta: Any, xp: Any = jnp) -> Any:
        """How far beyond the outer fence and each wall, in standard deviations."""
        z = (theta - self.centre) @ self.whiten.T
        outer = xp.sqrt(xp.sum(z**2, axis=-1, keepdims=True) + 1e-12) - self.radius
        return xp.maximum(xp.concatenate([outer, z @ self.normals.T - self.reaches], axis=-1), 0)

    def __call__(self, theta: Array) -> Array:
        return 12 * jnp.sum(self.overshoot(theta) ** 2)

    @property
    def is_idle(self) -> bool:
        """Whether everything is inside it."""
        return not self.whiten.any()


class Objective(Target):
    """log prior − rate × Σ weights × losses.

    Everything that varies between the steps of a fit is data here, so they all share compiled code.

    Attributes:
        model: The prior, and the rows' distribution.
        scorer: The loss.
        weights: One for each row. Frequencies, masks, subsets and resamples all act through them.
        rate: The learning rate.
        with_prior: 1, or 0 to look at the loss alone.
        warp: None where no mode is sought.
        fence: Likewise.
    """

    model: CompiledModel
    scorer: Scorer
    weights: Any
    rate: float
    with_prior: float
    warp: Warp | None
    fence: Fence | None

    @classmethod
    def of(cls, problem: Problem, scorer: Scorer) -> "Objective":
        """The posterior at rate 1, with a warp and a fence that do nothing."""
        size, warp, fence = problem.model.size, None, None
        if has_useful_mode(problem):
            warp = Warp(np.zeros(size), np.eye(size))
            fence = Fence(
                np.zeros(size), np.zeros((size, size)), 1.0, np.zeros((MOST_WALLS, size)), np.ones(MOST_WALLS)
            )
        return cls(problem.model, scorer, on_device(problem.units.loss_weights), 1.0, 1.0, warp, fence)

    def __call__(self, theta: Array) -> Array:
        total = self.total(theta)
        value = jnp.where(self.with_prior > 0, self.model.log_prior(theta), 0) - self.rate * total
        return value if self.fence is None else value - self.fence(theta)

    def total(self, theta: Array) -> Array:
        """The weighted loss, without the prior or the rate."""
        return jnp.sum(self.weights * self.losses(theta))

    def losses(self, theta: Array) -> Array:
        """Each row's loss, as this posterior reads it: the slope of the total in that row's weight."""
        return self.scorer.under(self.model(self.warped(theta)), self.weights)

    def warped(self, theta: Any) -> Any:
        """Where the loss is read for these points."""
        return theta if self.warp is None else self.warp(theta)

    @property
    def is_warped(self) -> bool:
        """Whether that differs from the points themselves."""
        return self.warp is not None and not self.warp.is_idle

    @property
    def cost(self) -> int:
        return self.weights.size * self.scorer.effort + self.model.size

    def replace(self, **changes: Any) -> "Objective":
        """A copy with some parts changed."""
        return replace(self, **changes)

    def without_idle_parts(self) -> "Objective":
        """The same density without an idle warp or fence, where their matrices cost more than shared code saves."""
        if self.model.size <= _FEW_COORDINATES:
            return self
        parts = {"warp": self.warp, "fence": self.fence}
        return self.replace(
            **{name: None for name, part in parts.items() if part is not None and part.is_idle}
        )


def has_useful_mode(problem: Problem) -> bool:
    """Whether to look for a mode: that of a hierarchical model lies far from its mass."""
    return (
        not (problem.has_latent_values or problem.parameters.opaque)
        and problem.model.size <= MOST_COORDINATES
    )

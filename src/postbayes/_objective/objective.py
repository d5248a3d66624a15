"""The log density of a Gibbs posterior, as the engines see it, and the derivatives of its rows' losses."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from postbayes._data.units import Units
from postbayes._engines import modes
from postbayes._engines.modes import MAX_COORDINATES, Mode
from postbayes._engines.runtime.compiling import compiled, on_device
from postbayes._engines.target import Target
from postbayes._models.compiled import CompiledModel
from postbayes._models.problem import Problem
from postbayes._models.regression.linear import Linear
from postbayes._models.regression.smooths import Roughness
from postbayes._objective.cr2 import RowTerms
from postbayes._objective.curvature import Axes, Curvature, Meat
from postbayes._objective.penalty_terms import PenaltyTerms
from postbayes._objective.small_samples import AnyArray
from postbayes.losses._base import Scorer, SiteScorer
from postbayes.losses._density import Log

MAX_WALLS = 4
_FEW_COORDINATES = 32


class CurvatureAdjustment(eqx.Module):
    """The affine map through which a posterior reads its loss: `centre + matrix @ (theta - centre - shift)`.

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

    def __call__(self, theta: AnyArray) -> AnyArray:
        return self.centre + (theta - self.centre - self.shift) @ self.matrix.T

    def inverse(self, point: np.ndarray) -> np.ndarray:
        """The parameters at which the loss is read at this point."""
        return self.centre + self.shift + np.linalg.solve(self.matrix, point - self.centre)

    @property
    def is_idle(self) -> bool:
        """Whether the map is the identity."""
        return np.array_equal(self.matrix, np.eye(len(self.matrix))) and not self.shift.any()


class Fence(eqx.Module):
    """A penalty that keeps draws in one mode's basin. It is 0 inside, and rises steeply outside.

    With z = whiten @ (theta − centre), inside means |z| < radius, and below each wall: normals @ z < reaches.
    """

    centre: np.ndarray
    whiten: np.ndarray
    radius: float
    normals: np.ndarray
    reaches: np.ndarray

    def overshoot(self, theta: AnyArray, xp: Any = jnp) -> AnyArray:
        """How far points lie beyond the radius and each wall, in standard deviations. `xp` is the array module."""
        z = (theta - self.centre) @ self.whiten.T
        outer = xp.sqrt(xp.sum(z**2, axis=-1, keepdims=True) + 1e-12) - self.radius
        return xp.maximum(xp.concatenate([outer, z @ self.normals.T - self.reaches], axis=-1), 0)

    def __call__(self, theta: Array) -> Array:
        return 12 * jnp.sum(self.overshoot(theta) ** 2)

    @property
    def is_idle(self) -> bool:
        """Whether every point is inside."""
        return not self.whiten.any()


class Objective(Target):
    """The log density log prior − rate × Σ weights × losses.

    Everything that varies between the steps of a fit is data here, so they all share compiled code.

    Attributes:
        model: The prior, and the rows' distribution.
        scorer: The loss.
        weights: One for each row. Frequencies, masks, subsets and resamples all act through them.
        rate: The learning rate.
        with_prior: 1, or 0 to look at the loss alone.
        adjustment: The curvature adjustment; None where no mode is sought.
        fence: Likewise None there.
        penalty: That of a regression's smooths, which counts as part of the total loss.
    """

    model: CompiledModel
    scorer: Scorer
    weights: AnyArray
    rate: float
    with_prior: float
    adjustment: CurvatureAdjustment | None
    fence: Fence | None
    penalty: Roughness | None

    is_summed: ClassVar[bool] = False
    """Whether the loss is summed by passes over blocks of rows, so that compiled code cannot call the objective."""

    @classmethod
    def of(cls, problem: Problem, scorer: Scorer | None = None) -> Self:
        """The posterior at rate 1, by default of the log loss, with an adjustment and a fence that do nothing."""
        size, adjustment, fence = problem.model.size, None, None
        if has_useful_mode(problem):
            adjustment = CurvatureAdjustment(np.zeros(size), np.eye(size))
            normals, reaches = np.zeros((MAX_WALLS, size)), np.ones(MAX_WALLS)
            fence = Fence(np.zeros(size), np.zeros((size, size)), 1.0, normals, reaches)
        if scorer is None:
            scorer = SiteScorer((Log(),) * len(problem.y))
        linear, weights = Linear.of(problem.model), on_device(problem.units.loss_weights)
        penalty = None if linear is None else linear.roughness
        return cls(problem.model, scorer, weights, 1.0, 1.0, adjustment, fence, penalty)

    def __call__(self, theta: Array) -> Array:
        total = self.total(theta)
        value = jnp.where(self.with_prior > 0, self.model.log_prior(theta), 0) - self.rate * total
        return value if self.fence is None else value - self.fence(theta)

    def total(self, theta: Array) -> Array:
        """The weighted loss, without the prior or the rate."""
        return self.scorer.total(self.model(self.adjust(theta)), self.weights) + self.roughness(theta)

    def roughness(self, theta: Array) -> Array | float:
        """The part of the total that belongs to no row."""
        return 0.0 if self.penalty is None else self.penalty(self.adjust(theta))

    def mean_roughness(self, points: Array) -> Array:
        """Its mean over the rows of `points`, for a score of their mixture."""
        return jnp.mean(self.roughness(points))

    def losses(self, theta: Array) -> Array:
        """Each row's loss, as this posterior reads it: the derivative of the total in that row's weight."""
        return self.scorer.row_losses(self.model(self.adjust(theta)), self.weights)

    def adjust(self, theta: AnyArray) -> AnyArray:
        """The points at which the loss is read, after the curvature adjustment."""
        return theta if self.adjustment is None else self.adjustment(theta)

    @property
    def is_adjusted(self) -> bool:
        """Whether the curvature adjustment moves any point."""
        return self.adjustment is not None and not self.adjustment.is_idle

    @property
    def cost(self) -> int:
        return self.weights.size * self.scorer.effort + self.model.size

    def replace(self, **changes: object) -> Self:
        """A copy with some fields changed."""
        return replace(self, **changes)

    def in_memory(self) -> "Objective":
        """The objective on the model's own rows, which for a table in partitions are a sample."""
        return self

    def without_idle_parts(self) -> Self:
        """The same density without an idle adjustment or fence, where those cost more than shared code saves."""
        if self.model.size <= _FEW_COORDINATES:
            return self
        parts = {"adjustment": self.adjustment, "fence": self.fence}
        idle = [name for name, part in parts.items() if part is not None and part.is_idle]
        return self.replace(**dict.fromkeys(idle))

    def find_kinked_mode(self, start: np.ndarray) -> Mode:
        """The mode reached from a start, if the loss has kinks."""
        return modes.find_kinked_mode(self, start)

    def scores(self, units: Units, theta: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """The score of one copy of each row along the columns of `directions`, as `Units` sums them."""
        return row_derivatives(self, theta, directions)[0] * units.scale[:, None]

    def curvature(self, problem: Problem, minimiser: Mode, *, corrected: bool) -> Curvature:
        """The sandwich at the loss's minimiser: by HC3 or CR2 if `corrected`, and otherwise by HC0."""
        units, axes = problem.units, Axes.at(problem, minimiser)
        rows = RowDerivatives(self, units, minimiser.theta, minimiser.root @ axes.basis, axes)
        penalty = None if self.penalty is None else PenaltyTerms.of(self.penalty, rows.directions)
        if penalty is not None and corrected:
            penalty = penalty.allowing_for_few_units(rows.terms(axes.is_location), units)
        as_if_independent = Curvature.of(minimiser, axes, self._meat(rows, corrected), penalty)
        if units.are_independent:
            return as_if_independent
        blocks = [rows.terms(block) for block in axes.blocks]
        return as_if_independent.with_dependence(units, blocks, corrected=corrected)

    def _meat(self, rows: "RowDerivatives", corrected: bool) -> Meat:
        """Sum the scores of the rows, taken as independent."""
        return rows.meat(corrected)

    def _row_derivatives(self, theta: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return row_derivatives(self, theta, directions)


class RowDerivatives:
    """The derivatives of each row's loss along the axes, which are the columns of `directions`, found on first use."""

    def __init__(
        self, objective: Objective, units: Units, theta: np.ndarray, directions: np.ndarray, axes: Axes
    ) -> None:
        self.objective, self.units, self.theta = objective, units, theta
        self.directions, self.axes = directions, axes

    @cached_property
    def _on_axes(self) -> tuple[np.ndarray, np.ndarray]:
        return self._along(self.directions)

    @property
    def scores(self) -> np.ndarray:
        """The first derivatives."""
        return self._on_axes[0]

    @property
    def second(self) -> np.ndarray:
        """The second derivatives."""
        return self._on_axes[1]

    @cached_property
    def shares(self) -> np.ndarray:
        """The second derivatives along the contrasts."""
        return self._along(self.directions @ self.axes.contrasts)[1]

    def meat(self, corrected: bool) -> Meat:
        """The meat of the rows, taken as independent."""
        units, shares = self.units, self.shares
        if units.is_weighted:  # A weight enters a row's share of the variance twice.
            shares = shares * units.design_scale[:, None] / (units.frequency * units.design_scale @ shares)
        terms, copies = [self.scores.T, self.second.T, shares.T], units.frequency
        if units.effects is not None:  # A row counts as the share of its noise that the fixed effects leave.
            terms, copies = [term / units.effects.free for term in terms], copies * units.effects.free
        return Meat.of_rows(terms[0], terms[1], terms[2], copies, self.axes, float(corrected))

    def terms(self, block: np.ndarray) -> RowTerms:
        """The terms on the axes of the location, or on those of the noise."""
        first = int(block.argmax())
        columns = slice(first, first + int(block.sum()))  # A slice copies nothing.
        scores, leverage = self.scores[:, columns], self.second[:, columns].sum(axis=1)
        contrasts, is_location = (
            self.axes.contrasts[np.ix_(block, block)],
            bool(self.axes.is_location[block][0]),
        )
        linear = Linear.of(self.objective.model)
        moves = linear.predictor_moves(self.directions[:, block]) if linear and is_location else None
        if moves is not None:
            second = leverage / np.maximum(np.einsum("ra,ra->r", moves, moves), 1e-300)
            return RowTerms.of_index(scores, moves, second, contrasts)
        hessians = partial(self._hessians, block)
        shares = leverage[:, None] if block.sum() == 1 else self.shares[:, block]
        return RowTerms(scores, leverage, contrasts, shares, hessians, is_location)

    def _along(self, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        first, second = self.objective._row_derivatives(self.theta, directions)
        if not (first.flags.writeable and second.flags.writeable):
            first, second = first.copy(order="K"), second.copy(order="K")
        first *= self.units.scale[:, None]
        second *= self.units.scale[:, None]
        return first, second

    def _hessians(self, block: np.ndarray, weights: sparse.csr_array) -> np.ndarray:
        """Totals of the rows' Hessians. The second derivative along a + b is Lₐₐ + 2 Lₐᵦ + Lᵦᵦ."""
        diagonals = np.asarray(weights @ self.second[:, block])
        if block.sum() == 1:
            return diagonals[:, :, None]
        along_sums = [
            weights @ self._along(self.directions + axis[:, None])[1][:, block]
            for axis in self.directions.T[block]
        ]
        return (np.stack(along_sums, axis=1) - diagonals[:, None] - diagonals[:, :, None]) / 2


def has_useful_mode(problem: Problem) -> bool:
    """Whether to look for a mode. That of a hierarchical model lies far from its mass."""
    if problem.has_latent_values or problem.parameters.opaque:
        return False
    return problem.model.size <= MAX_COORDINATES


@compiled
def row_losses(objective: Objective, theta: Array) -> tuple[Array, Array]:
    """Each row's loss at one point, and the log density there."""
    return objective.losses(theta), objective(theta)


def row_weights(objective: Objective, theta: np.ndarray) -> np.ndarray:
    """How far the loss believes each row, averaged over the rows of `theta`."""
    return np.asarray(sum(_weights(objective, point) for point in theta)) / len(theta)


@compiled
def _weights(objective: Objective, theta: Array) -> Array:
    return objective.scorer.weights(objective.model(theta))


@compiled
def row_derivatives(objective: Objective, theta: Array, directions: Array) -> tuple[Array, Array]:
    """Each row's first and second derivatives along the columns of `directions`, shaped (rows, columns)."""

    def along(direction: Array) -> tuple[Array, Array]:
        def first_derivatives(point: Array) -> Array:
            return jax.jvp(objective.losses, (point,), (direction,))[1]

        return jax.jvp(first_derivatives, (theta,), (direction,))

    first, second = jax.vmap(along)(directions.T)
    present = objective.weights != 0
    return jnp.where(present, first, 0).T, jnp.where(present, second, 0).T

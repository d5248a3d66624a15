"""How the loss's minimiser varies over data sets, beside the curvature that the posterior has."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jax import Array
from numpyro.distributions import Distribution

from postbayes._engines import modes
from postbayes._engines.modes import Mode
from postbayes._gibbs import sampling
from postbayes._gibbs.landscape import Landscape
from postbayes._gibbs.pilots import row_losses
from postbayes._gibbs.task import Task
from postbayes._gibbs.values import locating
from postbayes.losses._base import Loss, SiteScorer
from postbayes.losses._residual import Quantile, fitted
from postbayes.rates._coordinates import to_users
from postbayes.rates._curvature import cluster_curvatures, minimiser, row_derivatives
from postbayes.rates._refusal import RefusedError
from postbayes.rates._rounded import matched, rounded
from postbayes.rates._small_samples import Support, student_factor

_MOST_LEVERAGE = 0.75
_PILOT_DRAWS = 8000


class Axes(NamedTuple):
    """Directions in the space that is whitened by the loss's curvature.

    Attributes:
        basis: Orthonormal columns, the first of which move only the rows' location.
        moves: Which columns those are.
        contrasts: For each of the user's parameters, in the order of `basis`, the unit vector that measures it.
        coordinates: The position of each of those parameters in the model's vector.
    """

    basis: np.ndarray
    moves: np.ndarray
    contrasts: np.ndarray
    coordinates: np.ndarray

    @classmethod
    def at(cls, task: Task, mode: Mode) -> "Axes":
        """The axes at the loss's minimiser. Contrasts are in the coordinates of `basis`."""
        moves = locating(task.problem, mode.theta)
        order = np.argsort(~moves, kind="stable")
        basis, moves = np.linalg.qr(np.linalg.inv(mode.root)[:, order])[0], moves[order]
        contrasts = (to_users(task.problem, mode.theta)[order] @ mode.root @ basis).T
        contrasts = contrasts * (moves[:, None] == moves)
        return cls(basis, moves, contrasts / np.linalg.norm(contrasts, axis=0), order)


class Filling(NamedTuple):
    """Sums over the independent units, on `Axes.basis`.

    Attributes:
        count: How many there are.
        products: The squares and products of their gradients, by HC3 or as they are.
        unbiased: The same by HC2.
        support: How many of them inform each parameter.
    """

    count: Any
    products: Any
    unbiased: Any
    support: Support

    @classmethod
    def of_rows(
        cls, gradients: Any, curvatures: Any, along: Any, copies: Any, axes: Axes, corrected: Any
    ) -> "Filling":
        """From arrays shaped (parameters, rows), in NumPy or JAX.

        Args:
            gradients: Each row's first derivative along each axis.
            curvatures: Its second.
            along: Its second derivative along each contrast.
            copies: How many times each row counts.
            axes: The directions.
            corrected: 1 for HC3, and 0 for HC0.
        """
        moves = axes.moves[:, None]
        location, noise = (curvatures * moves).sum(axis=0), (curvatures * ~moves).sum(axis=0)
        factors = moves * inflation(location, True) + ~moves * inflation(noise, False)
        deleted = gradients * (1 + corrected * (factors - 1))
        halfway = gradients * inflation(location, False)
        support = Support.of_rows(axes.contrasts.T @ gradients, along, moves * location, copies)
        return cls(copies.sum(), deleted * copies @ deleted.T, halfway * copies @ halfway.T, support)


@dataclass(frozen=True)
class Spread:
    """How the loss's minimiser varies over data sets.

    Attributes:
        mode: The minimiser, and the curvature there.
        covariance: Its sampling covariance, whitened by that curvature.
        axes: Those of the whitened space.
        filling: The sums that it was made from; None if the loss's kinks hide the units' curvatures.
        rate: The rate at which a kinked loss's curvature was read.
    """

    mode: Mode
    covariance: np.ndarray
    axes: Axes
    filling: Filling | None = None
    rate: float | None = None

    @classmethod
    def of(cls, mode: Mode, axes: Axes, filling: Filling) -> "Spread":
        """The spread that a smooth loss's sums show."""
        return cls(mode, axes.basis @ filling.products @ axes.basis.T, axes, filling)


def measure(task: Task, rule: object, *, corrected: bool) -> Spread:
    """Find the loss's minimiser, and how it varies."""
    if task.loss.smooth:
        spread = _smooth_spread(task, minimiser(task, rule), corrected)
        if task.noise is None:
            return spread
        root = spread.mode.root
        return replace(spread, covariance=spread.covariance + root.T @ task.noise @ root)
    if smooth := rounded(task):
        mode = minimiser(smooth, rule)
        mode, covariance, rate = matched(task, mode, _smooth_spread(smooth, mode, corrected).covariance)
    else:
        mode, rate = curvature_from_draws(task, rule)
        covariance = _kinked_spread(task, mode, corrected)
    return Spread(mode, covariance, Axes.at(task, mode), rate=rate)


def _smooth_spread(task: Task, mode: Mode, corrected: bool) -> Spread:
    problem, axes = task.problem, Axes.at(task, mode)
    directions = mode.root @ axes.basis
    gradients, curvatures = (
        each.T * problem.scale for each in row_derivatives(task.objective, mode.theta, directions)
    )
    if problem.cluster is not None:
        return Spread.of(
            mode, axes, _by_cluster(task, mode, axes, _cluster_totals(task, gradients.T), corrected)
        )
    along = row_derivatives(task.objective, mode.theta, directions @ axes.contrasts)[1].T * problem.scale
    filling = Filling.of_rows(gradients, curvatures, along, problem.frequency, axes, float(corrected))
    return Spread.of(mode, axes, filling)


def inflation(leverage: Any, is_location: bool) -> Any:
    """The shift from deleting a unit, over its first-order estimate.

    A gross outlier's leverage h on log sigma is its share of the squares. Deleting it gives ½ log(1 − h),
    which the root follows closely and the plain factor overshoots.
    """
    return (1 - leverage.clip(0, _MOST_LEVERAGE)) ** (-1 if is_location else -0.5)


def _by_cluster(task: Task, mode: Mode, axes: Axes, totals: np.ndarray, corrected: bool) -> Filling:
    """CR3: the shift from deleting each cluster, widened by Student's t."""
    count, size = totals.shape
    arguments = (task.objective, mode.theta, mode.root @ axes.basis)
    rows = [cluster_curvatures(*arguments, np.int64(row), task.problem.cluster, count) for row in range(size)]
    curvatures = np.stack(rows, axis=1)
    deleted, halfway, supports = np.zeros_like(totals), np.zeros_like(totals), []
    for part, is_location in [(axes.moves, True), (~axes.moves, False)]:
        leverages, vectors = np.linalg.eigh(curvatures[:, part][:, :, part])
        gradients = np.einsum("cie,ci->ce", vectors, totals[:, part])
        deleted[:, part] = np.einsum("cie,ce->ci", vectors, gradients * inflation(leverages, is_location))
        halfway[:, part] = np.einsum("cie,ce->ci", vectors, gradients * inflation(leverages, False))
        contrasts = vectors.swapaxes(1, 2) @ axes.contrasts[part][:, part]
        supports.append(Support.of_clusters(gradients, leverages * is_location, contrasts))
    products = deleted.T @ deleted * student_factor(count - 1) if corrected else totals.T @ totals
    return Filling(count, products, halfway.T @ halfway, Support(*np.hstack(supports)))


def curvature_from_draws(task: Task, rule: object) -> tuple[Mode, float]:
    """A kinked loss has no Hessian, so read its curvature off a pilot posterior, whose rate is kept."""
    weights = task.problem.scale * task.problem.frequency
    rate, mode = 1.0, None
    for _ in range(2):
        losses = row_losses(task.objective, task.pilot.start if mode is None else mode.theta)[0]
        if not (mean := np.average(np.where(weights > 0, losses, 0), weights=weights)) > 1e-9 / rate * (
            mode is not None
        ):
            raise RefusedError(rule, "the loss is 0 or less at its minimum, as on separable data")
        rate = float(1 / mean)
        mode = mode or minimiser(task, rule, rate)
    assert mode is not None
    pilot = task.objective.but(rate=rate, with_prior=0.0)
    quiet = replace(task, run=replace(task.run, engine="auto", rng=np.random.default_rng(0)))
    draws = sampling.draw(
        quiet, pilot, Landscape([modes.climb_kinked(pilot, mode.theta)]), mode.theta, _PILOT_DRAWS
    )
    if draws.least_ess < 400:
        raise RefusedError(rule, "the pilot run that measures the loss's curvature did not converge")
    curvature = np.linalg.inv(np.atleast_2d(np.cov(draws.theta.T))) / rate
    return Mode(mode.theta, mode.height, curvature), rate


class QuantileScore(Loss):
    """Has as its gradient the root of the check loss's expected squared gradient, which is known."""

    level: float
    predictive: ClassVar[bool] = False

    def __call__(self, distribution: Distribution, y: Array) -> Array:
        return (self.level * (1 - self.level)) ** 0.5 * fitted(distribution)


def _kinked_spread(task: Task, mode: Mode, corrected: bool) -> np.ndarray:
    problem, objective = task.problem, task.objective
    if (
        isinstance(task.loss, Quantile)
        and problem.cluster is None
        and sum(y.size for y in problem.y) == len(problem.index)
    ):
        objective = objective.but(scorer=SiteScorer((QuantileScore(task.loss.level),) * len(problem.y)))
    slopes = row_derivatives(objective, mode.theta, mode.root)[0] * problem.scale[:, None]
    if problem.cluster is None:
        return slopes.T * problem.frequency @ slopes
    totals = _cluster_totals(task, slopes)
    count = len(totals)
    return totals.T @ totals * (student_factor(count - 1) * count / (count - 1) if corrected else 1)


def _cluster_totals(task: Task, slopes: np.ndarray) -> np.ndarray:
    cluster, frequency = task.problem.cluster, task.problem.frequency
    assert cluster is not None
    return np.column_stack([np.bincount(cluster, frequency * column) for column in slopes.T])

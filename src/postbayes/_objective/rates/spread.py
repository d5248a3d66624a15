"""How the loss's minimiser varies over data sets, beside the curvature that the posterior has."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from postbayes._engines.modes import Mode
from postbayes._objective.rates.coordinates import jacobian_to_user
from postbayes._objective.rates.curvature import cluster_curvatures, row_derivatives
from postbayes._objective.rates.small_samples import Support, student_factor
from postbayes._objective.rates.ties import Ties
from postbayes._objective.task import Task
from postbayes._objective.values import locating

_MOST_LEVERAGE = 0.75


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
        contrasts = (jacobian_to_user(task.problem, mode.theta)[order] @ mode.root @ basis).T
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
        factors = moves * _inflation(location, True) + ~moves * _inflation(noise, False)
        deleted = gradients * (1 + corrected * (factors - 1))
        halfway = gradients * _inflation(location, False)
        support = Support.of_rows(axes.contrasts.T @ gradients, along, moves * location, copies)
        return cls(copies.sum(), deleted * copies @ deleted.T, halfway * copies @ halfway.T, support)


@dataclass(frozen=True)
class Spread:
    """How the loss's minimiser varies over data sets.

    Attributes:
        mode: The minimiser, and the curvature there.
        covariance: Its sampling covariance, whitened by that curvature.
        axes: Those of the whitened space.
        filling: The sums that it was made from; None if kinks hide the units' curvatures.
        rate: The rate at which a kinked loss's curvature was read.
        ties: What calibrates a quantile, if many rows are tied beside the fit.
    """

    mode: Mode
    covariance: np.ndarray
    axes: Axes
    filling: Filling | None = None
    rate: float | None = None
    ties: Ties | None = None

    @classmethod
    def of(cls, mode: Mode, axes: Axes, filling: Filling) -> "Spread":
        """The spread that a smooth loss's sums show."""
        return cls(mode, axes.basis @ filling.products @ axes.basis.T, axes, filling)


def smooth_spread(task: Task, mode: Mode, corrected: bool) -> Spread:
    """How the minimiser of a loss with no kinks varies, by HC3 if `corrected` and otherwise by HC0."""
    problem, axes = task.problem, Axes.at(task, mode)
    directions = mode.root @ axes.basis
    gradients, curvatures = (
        each.T * problem.scale for each in row_derivatives(task.objective, mode.theta, directions)
    )
    along = row_derivatives(task.objective, mode.theta, directions @ axes.contrasts)[1].T * problem.scale
    filling = Filling.of_rows(gradients, curvatures, along, problem.frequency, axes, float(corrected))
    if problem.units.is_clustered:
        filling = _by_cluster(
            task, mode, axes, task.problem.units.scores_by_unit(gradients.T), filling.support, corrected
        )
    return Spread.of(mode, axes, filling)


def _inflation(leverage: Any, is_location: bool) -> Any:
    """The shift from deleting a unit, over its first-order estimate.

    A gross outlier's leverage h on log sigma is its share of the squares. Deleting it gives ½ log(1 − h),
    which the root follows closely and the plain factor overshoots.
    """
    return (1 - leverage.clip(0, _MOST_LEVERAGE)) ** (-1 if is_location else -0.5)


def _by_cluster(
    task: Task, mode: Mode, axes: Axes, totals: np.ndarray, rows: Support, corrected: bool
) -> Filling:
    """CR3: the shift from deleting each cluster, widened by Student's t. Events are still counted in `rows`."""
    count, size = totals.shape
    arguments = (task.objective, mode.theta, mode.root @ axes.basis)
    lines = [
        cluster_curvatures(*arguments, np.int64(row), task.problem.units.cluster, count)
        for row in range(size)
    ]
    curvatures = np.stack(lines, axis=1)
    deleted, halfway, supports = np.zeros_like(totals), np.zeros_like(totals), []
    for part, is_location in [(axes.moves, True), (~axes.moves, False)]:
        leverages, vectors = np.linalg.eigh(curvatures[:, part][:, :, part])
        gradients = np.einsum("cie,ci->ce", vectors, totals[:, part])
        deleted[:, part] = np.einsum("cie,ce->ci", vectors, gradients * _inflation(leverages, is_location))
        halfway[:, part] = np.einsum("cie,ce->ci", vectors, gradients * _inflation(leverages, False))
        contrasts = vectors.swapaxes(1, 2) @ axes.contrasts[part][:, part]
        supports.append(Support.of_clusters(gradients, leverages * is_location, contrasts))
    products = deleted.T @ deleted * student_factor(count - 1) if corrected else totals.T @ totals
    support = Support(*np.hstack(supports))._replace(absolute=rows.absolute, roots=rows.roots)
    return Filling(count, products, halfway.T @ halfway, support)

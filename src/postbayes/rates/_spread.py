"""How the loss's minimiser varies over data sets, beside the curvature that the posterior has."""

from dataclasses import replace
from typing import ClassVar

import numpy as np
from jax import Array
from numpyro.distributions import Distribution
from scipy.special import ndtri, stdtrit

from postbayes._engines import modes
from postbayes._engines.modes import Mode
from postbayes._errors import listing, plural
from postbayes._gibbs import sampling
from postbayes._gibbs.landscape import Landscape
from postbayes._gibbs.pilots import row_losses
from postbayes._gibbs.task import Task
from postbayes._gibbs.values import locating
from postbayes.losses._base import Loss, SiteScorer
from postbayes.losses._residual import Quantile, fitted
from postbayes.rates._curvature import cluster_curvatures, minimiser, row_derivatives
from postbayes.rates._refusal import RefusedError
from postbayes.rates._rounded import matched, rounded

MOST_LEVERAGE = 0.75
_FEWEST_ROWS = 4
_PILOT_DRAWS = 8000


def measure(task: Task, rule: object, *, corrected: bool) -> tuple[Mode, np.ndarray, float | None]:
    """The minimiser, its sampling covariance whitened by the curvature, and a kinked loss's pilot rate."""
    warn_of_thin_levels(task)
    if task.loss.smooth:
        mode = minimiser(task, rule)
        noise = 0 if task.noise is None else mode.root.T @ task.noise @ mode.root
        return mode, _smooth_spread(task, mode, corrected) + noise, None
    if smooth := rounded(task):
        mode = minimiser(smooth, rule)
        return matched(task, mode, _smooth_spread(smooth, mode, corrected))
    mode, rate = curvature_from_draws(task, rule)
    return mode, _kinked_spread(task, mode, corrected), rate


def location_first(task: Task, mode: Mode) -> tuple[np.ndarray, np.ndarray]:
    """Axes of the whitened space, the first of which move only the rows' location; and which those are."""
    moves = locating(task.problem, mode.theta)
    order = np.argsort(~moves, kind="stable")
    return np.linalg.qr(np.linalg.inv(mode.root)[:, order])[0], moves[order]


def _smooth_spread(task: Task, mode: Mode, corrected: bool) -> np.ndarray:
    problem, (axes, moves) = task.problem, location_first(task, mode)
    slopes, bends = row_derivatives(task.objective, mode.theta, mode.root @ axes)
    slopes = slopes * problem.scale[:, None]
    if problem.cluster is not None:
        shifts = _cluster_totals(task, slopes)
        shifts = _deleted_clusters(task, mode, axes, moves, shifts) if corrected else shifts
        return axes @ (shifts.T @ shifts) @ axes.T
    if corrected:
        location, noise = bends @ moves * problem.scale, bends @ ~moves * problem.scale
        warn_of_leverage(task, problem.index[location > MOST_LEVERAGE].tolist(), "row")
        slopes[:, moves] *= inflation(location, True)[:, None]
        slopes[:, ~moves] *= inflation(noise, False)[:, None]
    return axes @ (slopes.T * problem.frequency @ slopes) @ axes.T


def inflation(leverage: np.ndarray, is_location: bool) -> np.ndarray:
    """The shift from deleting a unit, over its first-order estimate.

    A gross outlier's leverage h on log sigma is its share of the squares. Deleting it gives ½ log(1 − h),
    which the root follows closely and the plain factor overshoots.
    """
    return (1 - leverage.clip(0, MOST_LEVERAGE)) ** (-1 if is_location else -0.5)


def _deleted_clusters(
    task: Task, mode: Mode, axes: np.ndarray, moves: np.ndarray, totals: np.ndarray
) -> np.ndarray:
    """CR3: the shift from deleting each cluster, widened by Student's t."""
    count, size = totals.shape
    arguments = (task.objective, mode.theta, mode.root @ axes)
    rows = [cluster_curvatures(*arguments, np.int64(row), task.problem.cluster, count) for row in range(size)]
    curvatures, shifts = np.stack(rows, axis=1), np.zeros_like(totals)
    for part, is_location in [(moves, True), (~moves, False)]:
        leverages, own = np.linalg.eigh(curvatures[:, part][:, :, part])
        factors = inflation(leverages, is_location)
        shifts[:, part] = np.einsum("cij,cj,ckj,ck->ci", own, factors, own, totals[:, part])
        if is_location:
            warn_of_leverage(task, np.flatnonzero(leverages[:, -1] > MOST_LEVERAGE).tolist(), "cluster")
    return shifts * np.sqrt(_few_clusters(count))


def warn_of_leverage(task: Task, units: list, noun: str) -> None:
    """Warn of the rows or clusters whose leverage was capped."""
    if units:
        named = f" ({listing(units, 5)})" if noun == "row" else ""
        task.run.record.warn(
            f"The fit leans so heavily on {plural(len(units), noun)}{named} that the sandwich cannot see their "
            "noise in full. Intervals that depend on them may be too narrow."
        )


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
    return (
        totals.T @ totals * (_few_clusters(len(totals)) * len(totals) / (len(totals) - 1) if corrected else 1)
    )


def _cluster_totals(task: Task, slopes: np.ndarray) -> np.ndarray:
    cluster, frequency = task.problem.cluster, task.problem.frequency
    assert cluster is not None
    return np.column_stack([np.bincount(cluster, frequency * column) for column in slopes.T])


def _few_clusters(count: int) -> float:
    """The factor on the variance that turns a Normal 95% interval into Student's."""
    return float(stdtrit(count - 1, 0.975) / ndtri(0.975)) ** 2


def warn_of_thin_levels(task: Task) -> None:
    """Warn of factor levels with too few rows to show their own noise."""
    for name, grouping in task.problem.levels.items():
        rows = np.bincount(grouping.codes, task.problem.frequency, len(grouping.categories))
        if (
            len(thin := grouping.categories[(rows > 0) & (rows < _FEWEST_ROWS)])
            and not task.problem.has_group_effects
        ):
            task.run.record.warn(
                f'Where "{name}" is {listing(thin, 5)} there are fewer than {_FEWEST_ROWS} rows, too few to show '
                "their own noise. Calibrated intervals that depend on them may be far too narrow."
            )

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
from postbayes._gibbs.objective import Objective
from postbayes._gibbs.pilots import row_losses
from postbayes._gibbs.task import Task
from postbayes.losses._base import Loss, SiteScorer
from postbayes.losses._residual import Quantile, fitted
from postbayes.rates._curvature import cluster_curvatures, minimiser, row_derivatives
from postbayes.rates._refusal import RefusedError

_MOST_LEVERAGE = 0.75
_PILOT_DRAWS = 8000


def measure(task: Task, rule: object, *, corrected: bool) -> tuple[Mode, np.ndarray, float | None]:
    """The minimiser, its sampling covariance whitened by the curvature, and a kinked loss's pilot rate."""
    if task.loss.smooth:
        mode = minimiser(task, rule)
        return mode, _smooth_spread(task, mode, corrected), None
    mode, rate = curvature_from_draws(task, rule)
    return mode, _kinked_spread(task, mode, corrected), rate


def _smooth_spread(task: Task, mode: Mode, corrected: bool) -> np.ndarray:
    problem = task.problem
    slopes, leverage = row_derivatives(task.objective, mode.theta, mode.root)
    slopes, leverage = slopes * problem.scale[:, None], leverage * problem.scale
    if problem.cluster is not None:
        return _cluster_spread(task, mode, _cluster_totals(task, slopes), corrected)
    if corrected:
        if len(high := problem.index[leverage > _MOST_LEVERAGE]):
            task.run.record.warn(
                f"The fit leans so heavily on {plural(len(high), 'row')} ({listing(high, 5)}) that the "
                "sandwich cannot see their noise in full. Intervals that depend on them may be too narrow."
            )
        slopes = slopes / (1 - np.clip(leverage, 0, _MOST_LEVERAGE))[:, None]
    return slopes.T * problem.frequency @ slopes


def _cluster_spread(task: Task, mode: Mode, totals: np.ndarray, corrected: bool) -> np.ndarray:
    """CR0, or else CR3: the sum of squared shifts from deleting each cluster, widened by Student's t."""
    if not corrected:
        return totals.T @ totals
    count, size = totals.shape
    arguments = (task.objective, mode.theta, mode.root)
    curvatures = [
        cluster_curvatures(*arguments, np.int64(row), task.problem.cluster, count) for row in range(size)
    ]
    leverages, axes = np.linalg.eigh(np.stack(curvatures, axis=1))
    if high := int((leverages[:, -1] > _MOST_LEVERAGE).sum()):
        task.run.record.warn(
            f"The fit leans so heavily on {plural(high, 'cluster')} that the sandwich cannot see their noise "
            "in full. Intervals that depend on them may be too narrow."
        )
    shifts = np.einsum(
        "cij,cj,ckj,ck->ci", axes, 1 / (1 - np.clip(leverages, 0, _MOST_LEVERAGE)), axes, totals
    )
    return shifts.T @ shifts * _few_clusters(count)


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


class _QuantileScore(Loss):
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
        objective = objective.but(scorer=SiteScorer((_QuantileScore(task.loss.level),) * len(problem.y)))
    slopes = _slopes(objective, mode) * problem.scale[:, None]
    if problem.cluster is None:
        return slopes.T * problem.frequency @ slopes
    totals = _cluster_totals(task, slopes)
    return (
        totals.T @ totals * (_few_clusters(len(totals)) * len(totals) / (len(totals) - 1) if corrected else 1)
    )


def _slopes(objective: Objective, mode: Mode) -> np.ndarray:
    return row_derivatives(objective, mode.theta, mode.root)[0]


def _cluster_totals(task: Task, slopes: np.ndarray) -> np.ndarray:
    cluster, frequency = task.problem.cluster, task.problem.frequency
    assert cluster is not None
    return np.column_stack([np.bincount(cluster, frequency * column) for column in slopes.T])


def _few_clusters(count: int) -> float:
    """The factor on the variance that turns a Normal 95% interval into Student's."""
    return float(stdtrit(count - 1, 0.975) / ndtri(0.975)) ** 2

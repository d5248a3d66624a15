"""Find rows that are far out in the predictors and disagree with the rest: the bad leverage points.

A tight cluster of them can fit better than the truth does by any robust criterion, so no start or loss is safe.
Instead the inner rows are fitted alone, and the outer ones join if that fit predicts them (a forward search, after
Hadi and Simonoff 1993).
"""

import numpy as np

from postbayes._data import scales
from postbayes._data.scales import NORMAL_MAD
from postbayes._engines import modes
from postbayes._models.problem import Problem
from postbayes._objective.objective import Objective
from postbayes._objective.robust.residuals import Band, Residuals

OUTER = 2.0
"""A row is outer if its outlyingness is larger."""

_MOST_OUTER = 0.35
_CUT = 3.2
"""An outer row joins if it lies within so many predictive sds."""

_DIRECTIONS = 64
_ROUNDS = 30


def screened(problem: Problem, objective: Objective, rows: Residuals) -> tuple[Residuals, Band] | None:
    """A robust objective's fit without the bad leverage points, and a band that excludes them.

    It is None unless they have moved the fit at which the residuals `rows` were taken.
    """
    distance = outlyingness(rows.design, problem.frequency)
    sampled = np.sort(distance[scales.representatives(problem.frequency, 10_000)])
    fewest_inner = max(int((1 - _MOST_OUTER) * sampled.size), 2 * rows.theta.size)
    if fewest_inner >= sampled.size:
        return None
    reach = max(OUTER, sampled[fewest_inner])
    waiting = (distance > reach) & (problem.frequency > 0) & np.isfinite(rows.scores)
    if not waiting.any():
        return None

    def without(left_out: np.ndarray) -> Objective:
        return objective.replace(weights=problem.scale * problem.frequency * ~left_out)

    # If the outer rows held the fit away from the inner ones, Newton's first step without them would be long.
    theta = modes.find_mode(without(waiting), rows.theta, steps=1).theta
    believed = np.abs(rows.least_scores) < _CUT
    if not _is_apart(rows.theta, theta, rows.covariance(problem.frequency * believed)):
        return None

    for _ in range(_ROUNDS):
        mode = modes.find_mode(without(waiting), theta, steps=30)
        if not mode.is_maximum:
            return None
        theta, inner = mode.theta, Residuals.at(problem.model, mode.theta)
        believed = ~waiting & (np.abs(inner.least_scores) < _CUT)
        band = Band(theta, inner.covariance(problem.frequency * believed), -_CUT, _CUT)
        agreeing = waiting & ~band.excludes(inner)
        if not agreeing.any():
            return (inner, band) if _is_apart(rows.theta, theta, band.covariance) else None
        # Rows that the fit is sure of join first, so that the furthest are judged by the best fit.
        leverages = inner.leverages(band.covariance)
        waiting = waiting & ~(agreeing & (leverages <= max(0.3, 2 * leverages[agreeing].min())))
        if not waiting.any():
            return None
    return None


def _is_apart(first: np.ndarray, second: np.ndarray, covariance: np.ndarray) -> bool:
    """Whether some coefficient differs between two fits by more than a standard error."""
    return bool(np.max(np.abs(first - second) / np.sqrt(np.diag(covariance))) > 1)


def far_cluster(rows: Residuals, frequency: np.ndarray) -> np.ndarray:
    """Whether each row is in a group that lies apart in the predictors, and wholly on one side of a robust fit.

    Uneven or skewed noise does not explain such rows: it would leave some of their neighbours near the fit.
    """
    distance, none = outlyingness(rows.design, frequency), np.zeros(frequency.size, dtype=bool)
    is_far = np.abs(rows.least_scores) > _CUT
    agreeing = scales.representatives(frequency * ~is_far, 10_000) if (frequency * ~is_far).any() else []
    if not len(agreeing):
        return none
    edge = max(OUTER, np.quantile(distance[agreeing], 0.98))
    beyond = (distance > edge) & (frequency > 0)
    side = np.sign(frequency[beyond] @ (np.sign(rows.least_scores) * is_far)[beyond])
    group = beyond & (side * rows.least_scores > _CUT)
    if frequency @ group < max(4, 0.6 * frequency @ beyond):
        return none
    lower, middle, upper = np.quantile(distance[group], [0.25, 0.5, 0.75])
    return group & (distance > (edge + middle) / 2) if middle - edge > 2 * (upper - lower) else none


def outlyingness(design: np.ndarray, frequency: np.ndarray) -> np.ndarray:
    """The most robust sds by which each row stands out in any direction (Stahel 1981; Donoho 1982).

    Columns of two values do not count. The directions are the columns themselves, and those that lead to far rows. A
    direction counts for more if 8% of the rows are far out along it, so that a cluster outranks single rows.
    """
    sample = scales.representatives(frequency, 1000)
    centred = design - np.median(design[sample], axis=0)
    steps = np.diff(np.sort(design[sample], axis=0), axis=0)
    is_continuous = np.count_nonzero(steps > 1e-9 * np.abs(design[sample]).max(axis=0), axis=0) >= 2
    if not is_continuous.any():
        return np.zeros(len(design))
    x = centred[:, is_continuous] / _spreads(centred[sample][:, is_continuous])

    # The Mahalanobis direction of a row is the one along which it stands out most.
    precision = np.linalg.pinv(np.atleast_2d(np.cov(x[sample].T)), hermitian=True)
    far = sample[np.argsort(-np.linalg.norm(x[sample], axis=1), kind="stable")[: sample.size // 2 + 1]]
    leads = x[far[np.linspace(0, far.size - 1, _DIRECTIONS // 2).astype(int)]]
    projected = x @ np.vstack([np.eye(x.shape[1]), leads, leads @ precision]).T
    projected -= np.median(projected[sample], axis=0)
    mads = _spreads(projected[sample])
    standard = projected[:, mads > 0] / mads[mads > 0]
    standard = np.hstack([standard, -standard])
    crowding = np.maximum(np.quantile(standard[sample], 0.92, axis=0) / 1.6, 1)
    return np.max(standard * crowding, axis=1, initial=0)


def _spreads(centred: np.ndarray) -> np.ndarray:
    """`scales.spread` of each column, given that its median is 0."""
    spreads = NORMAL_MAD * np.median(np.abs(centred), axis=0)
    for column in np.flatnonzero(spreads <= 1e-12 * np.abs(centred).max(axis=0)):
        spreads[column] = scales.spread(centred[:, column])
    return spreads

"""Find rows that are far out in the predictors and disagree with the rest: the bad leverage points.

A tight cluster of them can fit better than the truth does by any robust criterion, so no start or loss is safe.
Instead the inner rows are fitted alone, and the outer ones join if that fit predicts them (a forward search, after
Hadi and Simonoff 1993).
"""

from collections.abc import Callable

import numpy as np

from postbayes._data import scales
from postbayes._data.scales import NORMAL_MAD
from postbayes._engines import modes
from postbayes._models.problem import Problem
from postbayes._models.regression.rough_fit import MAX_ROWS
from postbayes._objective.objective import Objective
from postbayes._objective.robust.residuals import Band, Residuals

OUTER = 2.0
"""A row is outer if its outlyingness is larger."""

CUT = 3.2
"""An outer row joins if it lies within so many predictive sds."""

RATING_CUT = 2.3
"""The same for a rating, whose tail area is then 1%. Under the logit link even an absurd one seldom passes `CUT`."""

_LARGEST_OUTER_SHARE = 0.35
_DIRECTIONS = 64
_ROUNDS = 30


def forward_search(
    problem: Problem, objective: Objective, rows: Residuals, distance: np.ndarray
) -> tuple[Residuals, Band | None]:
    """A robust objective's fit without the bad leverage points, and a band that excludes them.

    If no such points have moved the fit at which `rows` were taken, those come back with no band. The `distance`
    is each row's outlyingness.
    """
    left_out = _outer_rows(rows, problem.frequency, distance)
    if not left_out.any():
        return rows, None

    def objective_without(left_out: np.ndarray) -> Objective:
        return objective.replace(weights=problem.scale * problem.frequency * ~left_out)

    # If the outer rows held the fit away from the inner ones, Newton's first step without them would be long.
    theta = modes.find_mode(objective_without(left_out), rows.theta, steps=1).theta
    is_believed = np.abs(rows.least_scores) < CUT
    if not _fits_differ(rows.theta, theta, rows.covariance(problem.frequency * is_believed)):
        return rows, None

    cut = RATING_CUT if rows.are_ratings else CUT
    for _ in range(_ROUNDS):
        mode = modes.find_mode(objective_without(left_out), theta, steps=30)
        if not mode.is_maximum:
            break
        theta, inner = mode.theta, Residuals.at(problem.model, mode.theta)
        is_believed = ~left_out & (np.abs(inner.least_scores) < CUT)
        band = Band(theta, inner.covariance(problem.frequency * is_believed), -cut, cut)
        agrees = left_out & ~band.excludes(inner)
        if not agrees.any():
            return (inner, band) if _fits_differ(rows.theta, theta, band.covariance) else (rows, None)
        # Rows that the fit is sure of join first, so that the furthest are judged by the best fit.
        leverages = inner.leverages(band.covariance)
        joins = agrees & (leverages <= max(0.3, 2 * leverages[agrees].min()))
        left_out = left_out & ~joins
        if not left_out.any():
            break
    return rows, None


def _outer_rows(rows: Residuals, frequency: np.ndarray, distance: np.ndarray) -> np.ndarray:
    """Whether each row is left out at first. Most rows stay in, and at least two for each parameter."""
    ranked = np.sort(distance[scales.representatives(frequency, 10_000)])
    fewest_inner = max(int((1 - _LARGEST_OUTER_SHARE) * ranked.size), 2 * rows.theta.size)
    edge = max(OUTER, ranked[fewest_inner]) if fewest_inner < ranked.size else np.inf
    return (distance > edge) & (frequency > 0) & np.isfinite(rows.scores)


def _fits_differ(first: np.ndarray, second: np.ndarray, covariance: np.ndarray) -> bool:
    """Whether some coefficient differs between two fits by more than a standard error."""
    return bool(np.max(np.abs(first - second) / np.sqrt(np.diag(covariance))) > 1)


def far_cluster(rows: Residuals, frequency: np.ndarray, distance: np.ndarray) -> np.ndarray:
    """Whether each row is in a group that lies apart in the predictors, and wholly on one side of a robust fit.

    Uneven or skewed noise does not explain such rows: it would leave some of their neighbours near the fit. The
    `distance` is each row's `outlyingness`.
    """
    no_rows = np.zeros(frequency.size, dtype=bool)
    is_far = np.abs(rows.least_scores) > CUT
    if not (frequency * ~is_far).any():
        return no_rows
    agreeing = scales.representatives(frequency * ~is_far, 10_000)
    edge = max(OUTER, np.quantile(distance[agreeing], 0.98))
    is_beyond = (distance > edge) & (frequency > 0)
    side = np.sign(frequency[is_beyond] @ (np.sign(rows.least_scores) * is_far)[is_beyond])
    group = is_beyond & (side * rows.least_scores > CUT)
    if frequency @ group < max(4, 0.6 * frequency @ is_beyond):
        return no_rows
    lower, median, upper = np.quantile(distance[group], [0.25, 0.5, 0.75])
    is_separate = median - edge > 2 * (upper - lower)
    return group & (distance > (edge + median) / 2) if is_separate else no_rows


def trust_at(distances: np.ndarray, furthest: float = 2500.0) -> np.ndarray:
    """The weight of what lies so many scales out, which is a half at 2.5. It falls faster than Cauchy's."""
    return 1 / (1 + np.square(np.minimum(distances, furthest) / 2.5) ** 2)


def trust_within_levels(
    x: np.ndarray, frequency: np.ndarray, level_means: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> np.ndarray:
    """Weights that all but leave out the rows which lie far from the rest of their levels in a continuous predictor.

    `x` is shaped (columns, rows), and `level_means` gives its fitted values under weights for the rows.
    """
    sample = scales.representatives(frequency, MAX_ROWS)
    x = x[[np.unique(column[sample]).size > 2 for column in x]]
    weights = np.ones(frequency.size)
    for _ in range(3 if len(x) else 0):
        x = x - level_means(x, weights)
        sizes = np.abs(x)
        typical = np.quantile(sizes[:, sample], 0.8, axis=1, keepdims=True)
        varies = typical[:, 0] > 1e-8 * sizes.max(axis=1)
        weights = trust_at(np.max(sizes[varies] / typical[varies], axis=0, initial=0))
    return weights


def outlyingness(design: np.ndarray, frequency: np.ndarray) -> np.ndarray:
    """The most robust sds by which each row stands out in any direction (Stahel 1981; Donoho 1982).

    Columns of two values do not count. The directions are the columns themselves, and those that lead to far rows. A
    direction counts for more if 8% of the rows are far out along it, so that a cluster outranks single rows.
    """
    sample = scales.representatives(frequency, 1000)
    steps = np.diff(np.sort(design[sample], axis=0), axis=0)
    is_continuous = np.count_nonzero(steps > 1e-9 * np.abs(design[sample]).max(axis=0), axis=0) >= 2
    if not is_continuous.any():
        return np.zeros(len(design))
    x = _standardise_columns(design[:, is_continuous], sample)

    # The Mahalanobis direction of a row is the one along which it stands out most.
    precision = np.linalg.pinv(np.atleast_2d(np.cov(x[sample].T)), hermitian=True)
    outer_half = sample[np.argsort(-np.linalg.norm(x[sample], axis=1), kind="stable")[: sample.size // 2 + 1]]
    far_rows = x[outer_half[np.linspace(0, outer_half.size - 1, _DIRECTIONS // 2).astype(int)]]
    directions = np.vstack([np.eye(x.shape[1]), far_rows, far_rows @ precision])
    z = _standardise_columns(x @ directions.T, sample)
    low, high = np.quantile(np.sort(z[sample], axis=0), [0.08, 0.92], axis=0) / 1.6  # Faster once sorted.
    return np.max(np.maximum(z * np.maximum(high, 1), z * np.minimum(low, -1)), axis=1, initial=0)


def _standardise_columns(columns: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """The columns less their median and over their spread, both taken in the sample. Constant ones are dropped."""
    medians, spreads = medians_and_spreads(columns[sample])
    return (columns - medians)[:, spreads > 0] / spreads[spreads > 0]


def medians_and_spreads(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The median and the `scales.spread` of each column. One sort of them all is the fastest way to either."""
    middle = [(len(columns) - 1) // 2, len(columns) // 2]
    medians = np.sort(columns, axis=0)[middle].mean(axis=0)
    distances = np.sort(np.abs(columns - medians), axis=0)
    spreads = NORMAL_MAD * distances[middle].mean(axis=0)
    for position in np.flatnonzero((spreads <= 1e-12 * distances[-1]) & (distances[-1] > 0)):
        spreads[position] = scales.spread(columns[:, position])
    return medians, spreads

"""Decide what a robust fit should describe.

The beta loss describes the bulk of the rows. That is the model's mean only if the bulk has the family's shape. If
it has not, gross errors are judged against the data's own tails, and the log loss is fitted to the other rows.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from postbayes._data import scales
from postbayes._engines import modes
from postbayes._engines.modes import Mode
from postbayes._models.problem import Problem
from postbayes._models.regression.sketch import MOST_ROWS
from postbayes._objective import pilots, propriety
from postbayes._objective.objective import Objective, has_useful_mode
from postbayes._objective.robust import leverage, local_scales, misfit, tails
from postbayes._objective.robust.misfit import Cause
from postbayes._objective.robust.residuals import FAR, Band, Residuals
from postbayes._objective.task import Task
from postbayes.losses._base import SiteScorer
from postbayes.losses._density import Log

_ROWS_A_COEFFICIENT = 8
"""With fewer, the beta loss can shrink the noise around part of the rows."""

_WEAK_PRIOR = 100.0
"""The rate of the fits made here. The prior then only holds what no row does, and is not blamed on the data."""


@dataclass(frozen=True)
class Reading:
    """How to fit a table robustly.

    Attributes:
        start: A fit that the gross errors have not moved.
        cause: Why the log loss should be fitted. If it is None, the beta loss should.
        band: Rows outside it are set aside. None if the beta loss can be left to discount them.
        rival: The beta loss's mode on all the rows, if that follows rows which are set aside.
    """

    start: np.ndarray
    cause: Cause | None = None
    band: Band | None = None
    rival: Mode | None = None


def many_ties(problem: Problem, count: int) -> Reading | None:
    """The reading of a regression whose response often takes one value, onto which the beta loss would collapse."""
    if problem.pilot is None or problem.likelihood.may_separate:
        return None
    y, frequency = problem.y[0], problem.frequency
    if _common_value(y, frequency) is None:
        return None
    rows = Residuals.at(problem.model, problem.pilot.start, with_gradients=has_useful_mode(problem))
    value = _common_value_of_inner_rows(rows, frequency)
    if value is None:
        return None
    text = f"{np.average(y == value, weights=frequency):.0%} of the responses are exactly {value:g}"
    cause = Cause("shape", text, "model that value apart from the others")
    believed = frequency

    if has_useful_mode(problem):
        # The robust start may pass through the tied rows alone. The log loss, without wild responses, does not.
        others = y[scales.representatives(frequency * (y != value), MOST_ROWS)]
        others = others + tails.rounding(y[frequency > 0], others.size)
        is_tame = (y >= -tails.upper_cut(-others, count)) & (y <= tails.upper_cut(others, count))
        tame = problem.with_frequency(frequency * (is_tame | (y == value)))
        rows = _log_fit(tame, tame.frequency, rows.theta)
        rows, band = leverage.screened(tame, _log_objective(tame), rows) or (rows, None)
        believed = tame.frequency if band is None else tame.frequency * ~band.excludes(rows)
    return Reading(rows.theta, cause, _band_of_tails(problem, rows, believed, count))


def _common_value(y: np.ndarray, frequency: np.ndarray) -> float | None:
    """A value that a quarter of the rows take, or a 0 that a tenth do, unless it looks like a code for a gap."""
    sample = y[scales.representatives(frequency, MOST_ROWS)]
    values, counts = np.unique(sample, return_counts=True)
    value, share = values[np.argmax(counts)], counts.max() / sample.size
    if share < 0.25 or counts.max() < 4:
        value, share = 0.0, np.mean(sample == 0)
        if share < 0.1 or share * sample.size < 3 or np.mean(sample < 0) > 0.05:
            return None
    others = sample[sample != value]
    if not others.size:
        return None
    is_apart = np.quantile(np.abs(others - value), 0.1) > 1.5 * scales.spread(others) > 0
    return None if is_apart and share < 0.4 and np.unique(others).size > 10 else float(value)


def _common_value_of_inner_rows(rows: Residuals, frequency: np.ndarray) -> float | None:
    """The common value, unless it is common only far out in the predictors, as in a cluster of bad leverage points."""
    value = _common_value(rows.y, frequency)
    if value is None:
        return None
    inner = frequency * (leverage.outlyingness(rows.design, frequency) <= 2 * leverage.OUTER)
    return value if inner @ (rows.y == value) >= 0.05 * inner.sum() else None


def read(task: Task, count: int) -> Reading:
    """Read the rows of a task under the beta loss. They may be a sample of a table of `count` rows."""
    problem, objective = task.problem, task.objective.replace(rate=_WEAK_PRIOR)
    if not has_useful_mode(problem):
        return _without_mode(task, count)
    plain = modes.find_mode(objective, task.pilot.start, steps=40)
    plain_rows = Residuals.at(problem.model, plain.theta if plain.is_maximum else task.pilot.start)
    if not _has_scores(problem, plain_rows):
        return Reading(task.pilot.start)

    rows, band = leverage.screened(problem, objective, plain_rows) or (plain_rows, None)
    suspects = np.zeros(rows.y.size, dtype=bool) if band is None else band.excludes(rows)

    cause = None
    if not _is_binary(rows):
        cause, rows, band = _shape_of_the_rest(task, rows, band, count)
    if band is None:
        return Reading(rows.theta, cause)
    followed = (
        suspects & band.excludes(rows) & (np.abs(plain_rows.least_scores) < FAR) & (problem.frequency > 0)
    )
    return Reading(rows.theta, cause, band, plain if followed.any() and plain.is_maximum else None)


def _shape_of_the_rest(
    task: Task, rows: Residuals, band: Band | None, count: int
) -> tuple[Cause | None, Residuals, Band | None]:
    """The cause, if there is one, with the fit and the band that go with it."""
    problem, coefficients = task.problem, int(rows.design.any(axis=0).sum())
    suspects = leverage.far_cluster(rows, problem.frequency) if band is None else band.excludes(rows)
    believed = problem.frequency * ~suspects
    few_rows = None
    if count < _ROWS_A_COEFFICIENT * coefficients and not rows.discrete.all():
        few_rows = Cause("loss", f"there are fewer than {_ROWS_A_COEFFICIENT} rows for each coefficient")
        rows, band = _grown(problem, rows, coefficients)
        believed = problem.frequency * ~band.excludes(rows)

    if propriety.is_spiked(task, rows.theta):
        cause = Cause("loss", "the fitted density has a spike, whose few rows would rule the beta loss")
        return cause, rows, _band_of_tails(problem, rows, believed, count)

    cause = misfit.wrong_shape(rows, believed) or misfit.uneven_noise(problem, rows, believed)
    if few_rows is None:
        cause = cause or misfit.missed_mean(rows, believed)
    if cause is None:
        return few_rows, rows, band
    return cause, rows, _band_of_tails(problem, rows, believed, count)


def _without_mode(task: Task, count: int) -> Reading:
    """A model with effects is read at its robust start or, if it is a program, at a rough posterior mean."""
    problem, theta = task.problem, task.pilot.start
    if problem.pilot is None:
        theta = pilots.glimpse(task.objective.replace(rate=1.5), theta).mean(axis=0)
    rows = Residuals.at(problem.model, theta, with_gradients=False)
    has_shape = _has_scores(problem, rows) and not _is_binary(rows)
    cause = misfit.wrong_shape(rows, problem.frequency) if has_shape else None
    if cause is None:
        return Reading(theta)
    return Reading(theta, cause, _band_of_tails(problem, rows, problem.frequency, count))


def _grown(problem: Problem, rows: Residuals, coefficients: int) -> tuple[Residuals, Band]:
    """Fit the log loss to the half of the rows that fit best, and let in those that it predicts until no more agree.

    The cut is Student's, at 5% for all the rows together. With under five rows a coefficient it is at 1.5%, since to
    lose one clean row then shrinks the noise by much.
    """
    sizes, count = np.abs(rows.least_scores), problem.count
    ranked = np.sort(sizes[scales.representatives(problem.frequency, count)])
    kept = sizes <= ranked[min(count - 1, (count + coefficients) // 2)]
    level = 0.05 if count >= 5 * coefficients else 0.015
    while True:
        weights = problem.frequency * kept
        rows = _log_fit(problem, weights, rows.theta)
        freedom = max(1.0, weights.sum() - coefficients)
        cut = float(-stdtrit(freedom, level / 2 / count) * np.sqrt(weights.sum() / freedom))
        band = Band(rows.theta, rows.covariance(weights), -cut, cut)
        agreeing = np.flatnonzero(~kept & ~band.excludes(rows) & (problem.frequency > 0))
        if not agreeing.size:
            return rows, band
        sizes = np.abs(band.studentised(rows))[agreeing]
        kept[agreeing[np.argsort(sizes)[: max(2, count // 8)]]] = True


def _log_fit(problem: Problem, frequency: np.ndarray, start: np.ndarray) -> Residuals:
    """The residuals of all the rows, from the log loss's fit to these copies of them."""
    objective = _log_objective(problem).replace(weights=problem.scale * frequency)
    return Residuals.at(problem.model, modes.find_mode(objective, start, steps=30).theta)


def _log_objective(problem: Problem) -> Objective:
    return Objective.of(problem, SiteScorer((Log(),) * len(problem.y))).replace(rate=_WEAK_PRIOR)


def _band_of_tails(problem: Problem, rows: Residuals, believed: np.ndarray, count: int) -> Band | None:
    """The band of the data's own tails. A common value is no part of those, and no error."""
    common = _common_value_of_inner_rows(rows, problem.frequency)
    judged = rows.y != common
    cluster = leverage.far_cluster(rows, problem.frequency)
    believed, judged = believed * ~cluster, judged & ~cluster
    if np.unique(rows.y[judged & (problem.frequency > 0)]).size < 2:
        return None  # A response of two values has no tail.
    first_terms = local_scales.trend(rows, problem.frequency * judged)
    if first_terms or believed @ judged < 5:
        believed = problem.frequency * ~cluster
    if misfit.noisy_level(problem, rows):
        first_terms = sorted({*first_terms, *local_scales.levels(rows)})
    scale = local_scales.fit(rows, believed * judged, first_terms, is_eager=True)
    band = Band(rows.theta, local_scales.covariance(rows, believed, scale), -np.inf, np.inf, scale, common)
    band = tails.with_cuts(band, rows, problem.frequency * judged, count)
    return band.without(rows, cluster) if cluster.any() else band


def _has_scores(problem: Problem, rows: Residuals) -> bool:
    present = problem.frequency > 0
    return bool(np.isfinite(rows.scores[present] + rows.pearson[present]).all())


def _is_binary(rows: Residuals) -> bool:
    """Whether each row is at one end of its range, so that the noise has no shape to get wrong."""
    return bool(np.all(rows.discrete & (np.maximum(rows.below, rows.above) == 1) & (rows.y <= 1)))

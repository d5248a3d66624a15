"""Find the gross errors among censored rows, to which `Robust()` then fits the log loss.

The beta loss needs the chance of every outcome that a row could have had, and a row whose event was seen does not show
when it would have been censored. So the log loss is fitted to the rows that lie near the fit, from the robust start,
until those stay the same. That only names suspects, which are then tested against the family's tails or, if the bulk
has another shape, against the data's own. A censored row is judged by the value nearest to the fit that it allows. On
clean rows the tests set next to none aside, so the fit stays consistent.
"""

from dataclasses import replace

import numpy as np
from scipy.special import ndtr, stdtrit

from postbayes._data import scales
from postbayes._data.formulas.known import LEFT, RIGHT
from postbayes._engines import modes
from postbayes._models.problem import Problem
from postbayes._models.regression.rough_fit import MAX_ROWS
from postbayes._objective.objective import Objective, has_useful_mode
from postbayes._objective.robust import leverage, misfit, tails
from postbayes._objective.robust.misfit import Cause
from postbayes._objective.robust.residuals import Band, Residuals
from postbayes._objective.robust.stepwise import Estimates, outliers_among

_SUSPECT = 3.0
"""No row whose Normal score may be smaller than this is an error."""

_SUSPECT_TAIL = ndtr(-_SUSPECT)

_LEVEL = 0.02
"""About the chance that clean data lose a row."""

_ROUNDS = 12


ANOTHER_FAMILY = 'look at plot("survival"), and compare other families'

_CENSORED = Cause("loss", "the response is censored, which the beta loss cannot allow for")


def read_censored_rows(problem: Problem, objective: Objective, count: int) -> tuple[Cause, Band]:
    """Why the log loss is fitted, and the band outside which rows are errors in a table of `count` rows.

    The objective is that of the log loss.
    """
    assert problem.pilot is not None
    frequency, has_mode = problem.frequency, has_useful_mode(problem)
    rows = Residuals.at(problem.model, problem.pilot.start, with_gradients=has_mode)
    is_bad_leverage = np.zeros(frequency.size, dtype=bool)
    if has_mode:
        rows = _fit_near_rows(problem, objective, rows)
        rows, is_bad_leverage = _without_bad_leverage(problem, objective, rows)
    # A censored row informs the fit about as far as it rules values out.
    informative = frequency * _is_near(rows, frequency) * (2 - rows.below - rows.above).clip(0, 1)
    band = Band(rows.theta, rows.covariance(informative), -np.inf, np.inf)

    least, cause = band.studentise(rows), misfit.wrong_shape(rows, frequency)
    freedom = _degrees_of_freedom(rows, frequency)
    low, high = (_cut_of_family(side * least, frequency, freedom, count) for side in (-1, 1))
    if cause is not None:
        cause = replace(cause, remedy=ANOTHER_FAMILY)
        is_suspect = (least < -low) | (least > high)
        z = np.where(is_suspect, least, rows.scores / band.predictive_sds(rows))
        estimates = Estimates(z, np.full(z.size, 0.5))
        is_error = outliers_among(estimates, frequency, is_suspect, _LEVEL, lost=problem.model.size)
        low = max(low, _cut_of_data(-z, is_error, frequency, count))
        high = max(high, _cut_of_data(z, is_error, frequency, count))
    band = replace(band, low=-low, high=high)
    for is_on_side in (is_bad_leverage & (least < 0), is_bad_leverage & (least > 0)):
        if is_on_side.any():
            band = band.narrow_to_exclude(rows, is_on_side)
    return cause or _CENSORED, band


def _is_near(rows: Residuals, frequency: np.ndarray) -> np.ndarray:
    """Which rows are no suspects. If few rows have events, those all lie low, and so are judged among themselves."""
    low, high = (np.average(rows.censoring != side, weights=frequency) for side in (RIGHT, LEFT))
    return (rows.below >= low * _SUSPECT_TAIL) & (rows.above >= high * _SUSPECT_TAIL)


def _fit_near_rows(problem: Problem, objective: Objective, rows: Residuals) -> Residuals:
    """The residuals of a fit to just those rows that are near it."""
    for _ in range(_ROUNDS):
        is_near = _is_near(rows, problem.frequency)
        on_near_rows = objective.replace(weights=problem.scale * problem.frequency * is_near)
        rows = Residuals.at(problem.model, modes.find_mode(on_near_rows, rows.theta, steps=30).theta)
        if np.array_equal(_is_near(rows, problem.frequency), is_near):
            break
    return rows


def _without_bad_leverage(
    problem: Problem, objective: Objective, rows: Residuals
) -> tuple[Residuals, np.ndarray]:
    """The residuals of a fit without any bad leverage points, and which rows those are.

    The search may blame every rare event in the outer rows, so it is heeded only if most that it blames are suspects.
    """
    near = problem.with_frequency(problem.frequency * _is_near(rows, problem.frequency))
    distance = leverage.outlyingness(rows.design, near.frequency)
    inner, band = leverage.forward_search(near, objective, rows, distance)
    if band is not None:
        blamed = near.frequency * band.excludes(inner)
        is_bad = (blamed > 0) & ~_is_near(inner, problem.frequency)
        if blamed @ is_bad > blamed.sum() / 2:
            return inner, is_bad
    return rows, np.zeros(rows.y.size, dtype=bool)


def _degrees_of_freedom(rows: Residuals, frequency: np.ndarray) -> float:
    """About how many rows show the size of the noise: all but those censored on the commoner side."""
    one_sided = max(frequency @ (rows.censoring == side) for side in (LEFT, RIGHT))
    return max(frequency.sum() - one_sided - rows.theta.size / 2, 3.0)


def _cut_of_family(z: np.ndarray, frequency: np.ndarray, freedom: float, count: int) -> float:
    """Student's cut for high scores, at the level of Benjamini and Hochberg's (1995) step for as many as exceed it."""
    cut = _SUSPECT
    while True:
        share = max(np.average(z > cut, weights=frequency), 1 / count)
        stricter = float(-stdtrit(freedom, _LEVEL / 2 * share))
        if stricter <= cut:
            return cut
        cut = stricter


def _cut_of_data(z: np.ndarray, is_error: np.ndarray, frequency: np.ndarray, count: int) -> float:
    """A value above the clean rows and below the high errors. It also serves the rows outside a sample."""
    last_clean = max(z[(frequency > 0) & ~is_error].max(), _SUSPECT)
    if (is_error & (z > 0)).any():
        return float(last_clean + z[is_error & (z > 0)].min()) / 2
    return max(
        tails.upper_cut(z[scales.representatives(frequency, MAX_ROWS)], count), float(np.ceil(last_clean + 1))
    )

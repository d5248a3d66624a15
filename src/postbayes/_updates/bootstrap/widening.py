"""Widen a bootstrap's draws where few rows or clusters inform a quantity, or withhold its interval.

The draws have about the variance of the HC0 sandwich, and take it as known. With few units or high leverage it is
both too small and uncertain. There the draws are stretched until their 95% interval is as long as Student's, on the
jackknife's variance and the effective number of units. For a model, `model_errors` gets that variance from
derivatives. With no model there may be none, so each unit is left out in earnest here.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri, stdtr

from postbayes._engines.runtime.record import Record
from postbayes._errors import ModelError, listing
from postbayes._objective.small_samples import student_factor
from postbayes._updates.bootstrap.dirichlet import Estimator, Solver, Weighting
from postbayes.losses._base import Loss

FEWEST_DRAWS = 40
"""Fewer draws do not show where a 95% interval ends, and are left as they are."""

_Z = ndtri(0.975)
_GOOD_COVERAGE = 0.93
_MIN_COVERAGE = 0.9
_MIN_TAIL_DF = 12
_MAX_UNITS = 500
_FEWEST_UNITS = 6
"""With fewer units, the truth lies beyond all of them over 5% of the time, and so beyond any weighted statistic."""

_FEWEST_BEYOND = 3
"""Where fewer rows are expected beyond a quantile, there are none over 5% of the time."""

_LEFT_OUT = 1e-6
"""The weight of a unit that is left out. A statistic may not expect 0."""


@dataclass(frozen=True)
class Errors:
    """What the independent units show of each quantity's sampling error. Each array has an element a quantity.

    Attributes:
        unbiased: For a scale, its estimate without the bias of a small sample.
        variance: That of the Normal whose 95% interval is Student's.
        df: The degrees of freedom.
        shrinkage: The share of the true variance that the plain draws are expected to have.
        is_noise: Whether it is a scale, which the estimate understates and each draw understates again.
        is_lone: Whether it rests on a single unit, so that nothing shows its error.
    """

    unbiased: np.ndarray
    variance: np.ndarray
    df: np.ndarray
    shrinkage: np.ndarray
    is_noise: np.ndarray
    is_lone: np.ndarray

    def bias(self, draws: np.ndarray) -> np.ndarray:
        """How far the draws of a scale lie from its unbiased estimate; 0 for other quantities."""
        return np.where(self.is_noise, np.median(draws, axis=0) - self.unbiased, 0)

    def coverage(self, draws: np.ndarray) -> np.ndarray:
        """How often the plain 95% intervals are expected to hold the truth."""
        limit = _Z * np.sqrt(self.shrinkage)
        offset = self.bias(draws) / np.maximum(draws.std(axis=0), 1e-300)
        return stdtr(self.df, limit - offset) - stdtr(self.df, -limit - offset)


def choose_what_to_widen(
    errors: Errors, draws: np.ndarray, names: Sequence[str], record: Record, *, widen: bool
) -> np.ndarray:
    """Whether to widen each quantity. One that is too narrow and is not to be widened gets no interval."""
    labels, coverage = np.array(names), errors.coverage(draws)
    reason = "it rests on a single row or cluster, whose noise no weights can show"
    record.withhold(labels[errors.is_lone], reason)
    has_interval = ~errors.is_lone & (half_width(draws) > 0)
    if not widen:
        record.withhold(
            labels[has_interval & (coverage < _MIN_COVERAGE)],
            "so few rows or clusters inform it that the plain draws are too narrow; Bootstrap() widens them",
        )
        return np.zeros(labels.size, dtype=bool)
    is_narrow = has_interval & (coverage < _GOOD_COVERAGE)
    if is_narrow.any():
        record.note(
            f"Few rows or clusters inform {listing(labels[is_narrow], 4)}, so the draws are widened to Student's "
            "interval on the jackknife's variance."
        )
    return is_narrow


def half_width(draws: np.ndarray) -> np.ndarray:
    """Half the length of each column's 95% interval."""
    lower, upper = np.quantile(draws, [0.025, 0.975], axis=0)
    return (upper - lower) / 2


def stretch_factors(draws: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """By how much to stretch each column, for its interval to be at least that of a Normal with this variance."""
    return np.maximum(_Z * np.sqrt(variance) / np.maximum(half_width(draws), 1e-300), 1)


def stretch_together(points: np.ndarray, contrasts: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Stretch the points about their mean, until each row of `contrasts` has the interval of its variance.

    The least factor is applied to every direction. Then each contrast is stretched further along the points'
    regression on it, which leaves the other contrasts as they were, given this one. So a thin level does not widen
    the predictions for the rest.
    """
    mean = points.mean(axis=0)
    factors = stretch_factors(points @ contrasts.T, variance)
    offsets = factors.min() * (points - mean)
    for index in np.argsort(-factors, kind="stable"):
        contrast = offsets @ contrasts[index]
        regression = contrast @ offsets / (contrast @ contrast)
        offsets += (stretch_factors(contrast, variance[index]) - 1) * np.outer(contrast, regression)
    return mean + offsets


# The jackknife, for data with no model.


def widen_by_jackknife(
    loss: Loss | None,
    estimator: Estimator,
    weighting: Weighting,
    draws: np.ndarray,
    names: Sequence[str],
    record: Record,
    *,
    widen: bool,
) -> np.ndarray:
    """The draws of a loss's scalars or, with no loss, a statistic's, each widened if it needs it.

    A quantile's draws are left alone, since they are order statistics, whose intervals hold at any size.
    """
    is_large = np.count_nonzero(weighting.shapes) > _MAX_UNITS
    is_quantile = loss is not None and loss._quantile_level is not None
    if is_quantile or is_large or len(draws) < FEWEST_DRAWS:
        return draws
    is_custom = loss is None or loss._reads_parameters
    is_sd = np.array([not is_custom and name.partition("[")[0] == "sd" for name in names])
    has_too_few = (is_custom | is_sd) & (weighting.shapes.sum() < _FEWEST_UNITS)
    record.withhold(np.array(names)[has_too_few], f"there are fewer than {_FEWEST_UNITS} rows or clusters")
    if has_too_few.all():
        return draws

    is_sd &= (draws > 0).all(axis=0)
    values = _log_sds(draws, is_sd)
    errors = replace(_jackknife(estimator.solver, weighting, is_sd, is_custom=is_custom), is_lone=has_too_few)
    is_narrow = choose_what_to_widen(errors, values, names, record, widen=widen)
    if not is_narrow.any():
        return draws

    mean = values.mean(axis=0)
    values = mean + stretch_factors(values, errors.variance) * (values - mean) - errors.bias(values)
    values[:, is_sd] = np.exp(values[:, is_sd])
    if is_custom:
        # The range of the user's quantity is not known, so it is kept to the values that very uneven weights give.
        uneven = replace(weighting, shapes=weighting.shapes / weighting.shapes.sum())
        weights = uneven.draw(np.random.default_rng(0), 256) + _LEFT_OUT * weighting.mean
        attained = np.vstack([draws, _estimates(estimator.solver, weighting, weights, len(names))])
        values = values.clip(np.nanmin(attained, axis=0), np.nanmax(attained, axis=0))
    return np.where(is_narrow, values, draws)


def _jackknife(solver: Solver, weighting: Weighting, is_sd: np.ndarray, *, is_custom: bool) -> Errors:
    """The errors from the shifts dᵢ that leaving out each of n units causes. The variance is (n − 1)/n Σ dᵢ²."""
    present = np.flatnonzero(weighting.shapes)
    copies = weighting.shapes[present]
    count = copies.sum()
    unit_weights = np.tile(weighting.shapes, (1 + present.size, 1))
    unit_weights[1 + np.arange(present.size), present] -= 1 - _LEFT_OUT
    estimates = _log_sds(_estimates(solver, weighting, weighting.of_rows(unit_weights), is_sd.size), is_sd)
    shifts = np.nan_to_num(estimates[1:] - estimates[0])
    # Without a gross outlier an sd may be next to 0. As in the sandwich, no deletion counts for more than halving it.
    shifts = np.where(is_sd, np.maximum(shifts, -np.log(2)), shifts)

    squares = copies @ shifts**2
    # Each squared shift over their sum is a unit's share of the variance. The squared shares add up to kurtosis / n.
    squared_shares = copies @ (shifts**2 / (squares + 1e-300)) ** 2
    df = np.full(is_sd.size, count - 1)
    if is_custom:
        satterthwaite = 2 / np.maximum(squared_shares - 1 / count, 2 / count)
        df = np.minimum(df, satterthwaite)
    sd_df = np.minimum(np.maximum(3 / (squared_shares + 1e-300), _MIN_TAIL_DF), max(count / 3, 2))
    df = np.where(is_sd, sd_df, df)
    # A small sample hides the tail that sets its sd's error, so it is allowed at least a Normal's: 3 n / 15.
    cautious_df = np.where(is_sd, np.minimum(df, max(count / 5, 2)), df)
    return Errors(
        unbiased=estimates[0] - (count - 1) / count * copies @ shifts,
        variance=squares * (count - 1) / count * student_factor(cautious_df),
        df=df,
        shrinkage=np.full(is_sd.size, (count - 1) / (count + 1)),
        is_noise=is_sd,
        is_lone=np.zeros(is_sd.size, dtype=bool),
    )


def _estimates(solver: Solver, weighting: Weighting, weights: np.ndarray, size: int) -> np.ndarray:
    """The estimates under each row of weights; NaN if a statistic cannot take such uneven ones."""
    weights = weights * (weighting.mean.sum() / weights.sum(axis=1, keepdims=True))
    try:
        return solver(weights, np.random.default_rng(0))
    except ModelError:
        return np.full((len(weights), size), np.nan)


def _log_sds(values: np.ndarray, is_sd: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.where(is_sd, np.log(values), values)


# Extreme quantiles, which no widening can mend.


def beyond_the_rows(levels: np.ndarray, rows: float, parameters: int = 1) -> str | None:
    """A warning if the quantile at one of these levels may lie beyond all the rows, where no weights can put it."""
    tails = np.minimum(levels, 1 - levels)
    expected = rows * tails.min()
    if expected > _FEWEST_BEYOND * parameters - 1e-9:
        return None
    for_parameters = f", for {parameters} parameters" if parameters > 1 else ""
    return (
        f"Only about {expected:.2g} of {rows:,.0f} rows lie beyond the {levels[tails.argmin()]:g} quantile"
        f"{for_parameters}. Nothing here reaches past the rows, so the draws are too narrow and lie too far in. "
        "Use a level nearer to 0.5, or a model of the tail."
    )


def check_level(
    loss: Loss | None, rows: float, parameters: int, names: Sequence[str], record: Record
) -> None:
    """Warn, and give the named estimates no interval, if the loss's quantile may lie beyond all the rows."""
    if loss is None or loss._quantile_level is None:
        return
    warning = beyond_the_rows(np.array([loss._quantile_level]), rows, parameters)
    if warning:
        record.warn(warning)
        record.withhold(names, "the quantile may lie beyond all the rows")

"""The sampling errors of estimates that come with no model, and a bootstrap's draws widened to them.

There may be no derivatives, so each unit is left out in earnest. To first order an estimate is then a weighted mean of
the rows' parts in its error, and a design acts on it as on any mean.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from postbayes._data.units import Units
from postbayes._errors import ModelError
from postbayes._objective.small_samples import student_factor
from postbayes._updates.bootstrap.dirichlet import Solver, Weighting
from postbayes._updates.bootstrap.widening import (
    FEWEST_DRAWS,
    Errors,
    MeanSpread,
    Widening,
    half_width,
    scaled_to_draws,
)
from postbayes.losses._base import Loss

_MIN_TAIL_DF = 12
_MAX_UNITS = 500
_MAX_CELLS = 2048
"""No more units are left out in turn, or no more cells of a design."""

_FEWEST_UNITS = 6
"""With fewer units, the truth lies beyond all of them over 5% of the time, and so beyond any weighted statistic."""

_LEFT_OUT = 1e-6
"""The weight of a unit that is left out. A statistic may not expect 0."""


def widen_bare_draws(
    loss: Loss | None,
    solver: Solver,
    weighting: Weighting,
    draws: np.ndarray,
    widening: Widening,
    concentration: float = 0.0,
) -> np.ndarray:
    """The draws of a loss's scalars or, with no loss, a statistic's, each widened if it needs it.

    The `weighting` is that of the solver's rows, which include the pseudo-rows of any `concentration`. A quantile of
    independent rows is left alone. Its draws are order statistics, whose intervals hold at any size.
    """
    units, names = widening.units, np.array(widening.names)
    is_quantile = loss is not None and loss._quantile_level is not None
    is_large = np.count_nonzero(units.copies) > _MAX_UNITS
    if len(draws) < FEWEST_DRAWS or (not units.arguments and (is_quantile or is_large or concentration)):
        return draws
    is_custom = loss is None or loss._reads_parameters
    is_sd = np.array([not is_custom and name.partition("[")[0] == "sd" for name in names])
    has_too_few = (is_custom | is_sd) & (units.count < _FEWEST_UNITS and not concentration)
    widening.record.withhold(names[has_too_few], f"there are fewer than {_FEWEST_UNITS} rows or clusters")
    if has_too_few.all():
        return draws

    is_sd &= (draws > 0).all(axis=0)
    values, coarse = _log_sds(draws, is_sd), units.with_fewer_cells(_MAX_CELLS)
    if concentration or is_quantile or np.unique(coarse.cells).size > _MAX_CELLS:
        errors = Errors.of_draws(values, units, concentration)
    else:
        errors = _jackknife(solver, coarse, is_sd, values if is_custom else None)
    errors = replace(errors, is_lone=errors.is_lone | has_too_few)
    is_changed = widening.choose(errors, values)
    if not is_changed.any():
        return draws

    mean = values.mean(axis=0)
    values = mean + widening.factors(values, errors.variance) * (values - mean) - errors.bias(values)
    for index in np.flatnonzero(is_changed & ~errors.is_noise):  # The columns need not be jointly linear.
        values[:, [index]] = widening.with_tails(
            values[:, [index]], np.ones((1, 1)), errors, np.array([index])
        )
    values[:, is_sd] = np.exp(values[:, is_sd])
    if is_custom:
        # The range of the user's quantity is not known, so it is kept to the values that very uneven weights give.
        uneven = replace(weighting, shapes=weighting.shapes / weighting.shapes.sum(), resampler=None)
        weights = uneven.draw(np.random.default_rng(0), 256) + _LEFT_OUT * weighting.mean
        attained = np.vstack([draws, _estimates(solver, weighting, weights, len(names))])
        values = values.clip(np.nanmin(attained, axis=0), np.nanmax(attained, axis=0))
    return np.where(is_changed, values, draws)


def widen_quantiles(rows: np.ndarray, level: float, draws: np.ndarray, widening: Widening) -> np.ndarray:
    """The draws of each column's quantile under a design, moved to Woodruff's (1952) intervals.

    The share of the rows below the quantile is a mean, and so has Student's distribution about the level. Each draw
    keeps its rank, and becomes the quantile at the share of that rank.
    """
    units = widening.units
    if len(draws) < FEWEST_DRAWS:
        return draws
    weights = units.loss_weights / units.loss_weights.sum()

    def quantiles(column: np.ndarray, shares: np.ndarray | float) -> np.ndarray:
        return np.quantile(column, np.clip(shares, 0, 1), weights=weights, method="inverted_cdf")

    # Rows that are tied with the quantile count as below it, by as much as brings the share to the level.
    estimates = np.array([quantiles(column, level) for column in rows.T])
    is_below, is_tied = rows < estimates, rows == estimates
    below = is_below + is_tied * (level - weights @ is_below) / (weights @ is_tied)
    spread = MeanSpread.of(units, (below - level) * units.scale[:, None] / units.loss_weights.sum())
    widening.warn_of_persistence(spread.persistence)

    reach = stdtrit(spread.df, 0.975) * np.sqrt(spread.variances)
    beyond = np.array(widening.names)[reach > min(level, 1 - level)]
    widening.record.withhold(beyond, "under this design, the quantile may lie beyond all the rows")

    tie_breaks = np.random.default_rng(0).random(len(draws))
    moved, probabilities = np.empty_like(draws), (np.arange(len(draws)) + 0.5) / len(draws)
    for index, column in enumerate(rows.T):
        shares = level + np.sqrt(spread.variances[index]) * stdtrit(spread.df[index], probabilities)
        moved[np.lexsort([tie_breaks, draws[:, index]]), index] = quantiles(column, shares)
    widening.record_df(spread.df, half_width(moved) > 0)
    return moved


class _Deletions(NamedTuple):
    """What comes of leaving out one copy of each cell in turn.

    Attributes:
        estimate: That from all the rows.
        copies: How many there are of each cell.
        errors: Each cell's part in the error: −(1 − h) d, from the shift d and the cell's share h of the weight.
        row_errors: The same, divided among the cell's rows by their weights.
    """

    estimate: np.ndarray
    copies: np.ndarray
    errors: np.ndarray
    row_errors: np.ndarray

    @classmethod
    def of(cls, solver: Solver, units: Units, is_sd: np.ndarray) -> "_Deletions":
        cells = np.unique(units.cells, return_inverse=True)[1]
        if units.are_independent:
            weighting = Weighting.of(units)
        else:
            weighting = Weighting(np.ones(cells.max() + 1), cells, units.loss_weights)
        copies, size = weighting.shapes, solver.batch_size(cells.size)
        cell_weights = copies - (1 - _LEFT_OUT) * np.eye(copies.size + 1, copies.size, -1)
        batches = np.split(cell_weights, range(size, len(cell_weights), size))
        found = [_estimates(solver, weighting, weighting.of_rows(batch), is_sd.size) for batch in batches]
        estimates = _log_sds(np.vstack(found), is_sd)

        shifts = np.nan_to_num(estimates[1:] - estimates[0])
        # Without a gross outlier an sd may be next to 0. As in the sandwich, no deletion does more than halve it.
        shifts = np.where(is_sd, np.maximum(shifts, -np.log(2)), shifts)
        totals = np.bincount(cells, weighting.factors)
        errors = (totals / (copies @ totals) - 1)[:, None] * shifts
        return cls(estimates[0], copies, errors, errors[cells] * (units.scale / totals[cells])[:, None])


def _jackknife(solver: Solver, units: Units, is_sd: np.ndarray, custom_draws: np.ndarray | None) -> Errors:
    """The errors from leaving out each of n cells. For equal, independent ones the variance is (n − 1)/n Σ d².

    The user's own quantity comes with its draws. It may have kinks, or rest on a few of the cells.
    """
    estimate, copies, errors, row_errors = _Deletions.of(solver, units, is_sd)
    count, squares = copies.sum(), copies @ errors**2
    spread = (
        MeanSpread.of(units, row_errors) if units.arguments else MeanSpread.of_equal_units(squares, count)
    )
    variances, df = spread.variances, spread.df

    # Each squared error over their sum is a cell's share of the variance. The squared shares add up to kurtosis / n.
    squared_shares = copies @ (errors**2 / (squares + 1e-300)) ** 2
    if custom_draws is not None:
        df = np.minimum(df, 2 / np.maximum(squared_shares - 1 / count, 2 / count))
    if custom_draws is not None and units.arguments:
        shares = units.scale[:, None] / units.loss_weights.sum()
        variances = np.maximum(variances, scaled_to_draws(variances, units, row_errors, shares, custom_draws))
    sd_df = np.minimum(np.maximum(3 / (squared_shares + 1e-300), _MIN_TAIL_DF), max(count / 3, 2))
    if units.arguments:
        sd_df = np.minimum(sd_df, df)
    df = np.where(is_sd, sd_df, df)
    # A small sample hides the tail that sets its sd's error, so it is allowed at least a Normal's: 3 n / 15.
    cautious_df = np.where(is_sd, np.minimum(df, max(count / 5, 2)), df)
    return Errors(
        unbiased=estimate + copies @ errors,
        variance=variances * student_factor(cautious_df),
        df=df,
        shrinkage=spread.df / (spread.df + 2),
        is_noise=is_sd,
        is_lone=spread.is_lone,
        persistence=spread.persistence,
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

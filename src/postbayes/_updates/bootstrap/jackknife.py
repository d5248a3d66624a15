"""The sampling errors of estimates from bare data, by leaving out each unit, and the draws widened to them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from postbayes._engines.runtime.record import Record
from postbayes._errors import ModelError
from postbayes._objective.rates.small_samples import student_factor
from postbayes._updates.bootstrap import widening
from postbayes._updates.bootstrap.bare import Estimator
from postbayes._updates.bootstrap.weighting import Weighting
from postbayes._updates.bootstrap.widening import Errors
from postbayes.losses._base import Loss

_MOST_UNITS = 500
_FEWEST_UNITS = 6
"""With fewer, the truth lies beyond all of them over 5% of the time, and so beyond any weighted statistic."""

_LEFT_OUT = 1e-6
"""The weight of a unit that is left out. A statistic may not expect 0."""

_LEAST_TAIL_DF = 12
_PROBES = 256


def widened(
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

    A quantile's are not, since they are order statistics, whose intervals hold at any size.
    """
    is_large = np.count_nonzero(weighting.shapes) > _MOST_UNITS
    is_quantile = loss is not None and loss._quantile_level is not None
    if is_quantile or is_large or len(draws) < widening.FEWEST_DRAWS:
        return draws
    is_users = loss is None or loss._reads_parameters
    is_sd = np.array([not is_users and name.partition("[")[0] == "sd" for name in names])
    is_bounded_by_rows = (is_users | is_sd) & (weighting.shapes.sum() < _FEWEST_UNITS)
    record.withhold(
        np.array(names)[is_bounded_by_rows], f"there are fewer than {_FEWEST_UNITS} rows or clusters"
    )
    if is_bounded_by_rows.all():
        return draws

    is_sd &= (draws > 0).all(axis=0)
    values = _with_logs(draws, is_sd)
    errors = _errors(estimator, weighting, is_sd, is_users=is_users)
    errors = replace(errors, is_lone=is_bounded_by_rows)
    is_short = widening.short(errors, values, names, record, widen=widen)
    if not is_short.any():
        return draws

    centre = values.mean(axis=0)
    values = centre + widening.factors(values, errors.variance) * (values - centre) - errors.bias(values)
    values[:, is_sd] = np.exp(values[:, is_sd])
    if is_users:
        # Its range is not known, so it is kept to the values that very uneven weights give.
        uneven = replace(weighting, shapes=weighting.shapes / weighting.shapes.sum())
        weights = uneven.draw(np.random.default_rng(0), _PROBES) + _LEFT_OUT * weighting.mean
        reached = np.vstack([draws, _solved(estimator, weighting, weights, len(names))])
        values = values.clip(np.nanmin(reached, axis=0), np.nanmax(reached, axis=0))
    return np.where(is_short, values, draws)


def _errors(estimator: Estimator, weighting: Weighting, is_sd: np.ndarray, *, is_users: bool) -> Errors:
    present = np.flatnonzero(weighting.shapes)
    copies = weighting.shapes[present]
    count = copies.sum()
    kept = np.tile(weighting.shapes, (1 + present.size, 1))
    kept[1 + np.arange(present.size), present] -= 1 - _LEFT_OUT
    solved = _with_logs(_solved(estimator, weighting, weighting.of_rows(kept), is_sd.size), is_sd)
    shifts = np.nan_to_num(solved[1:] - solved[0])
    # Without a gross outlier an sd may be next to 0. As in the sandwich, no deletion counts for more than halving it.
    shifts = np.where(is_sd, np.maximum(shifts, -np.log(2)), shifts)

    squares = copies @ shifts**2
    # Each squared shift over their sum: the units' shares of the variance, whose squares add up to kurtosis / n.
    concentration = copies @ (shifts**2 / (squares + 1e-300)) ** 2
    df = np.full(is_sd.size, count - 1)
    if is_users:
        satterthwaite = 2 / np.maximum(concentration - 1 / count, 2 / count)
        df = np.minimum(df, satterthwaite)
    sd_df = np.minimum(np.maximum(3 / (concentration + 1e-300), _LEAST_TAIL_DF), max(count / 3, 2))
    df = np.where(is_sd, sd_df, df)
    # A small sample hides the tail that sets its sd's error, so it is allowed at least a Normal's: 3 n / 15.
    cautious_df = np.where(is_sd, np.minimum(df, max(count / 5, 2)), df)
    return Errors(
        unbiased=solved[0] - (count - 1) / count * copies @ shifts,
        variance=squares * (count - 1) / count * student_factor(cautious_df),
        df=df,
        shrinkage=np.full(is_sd.size, (count - 1) / (count + 1)),
        is_noise=is_sd,
        is_lone=np.zeros(is_sd.size, dtype=bool),
    )


def _solved(estimator: Estimator, weighting: Weighting, weights: np.ndarray, size: int) -> np.ndarray:
    """The estimates under each row of weights; NaN if a statistic cannot take such uneven ones."""
    weights = weights * (weighting.mean.sum() / weights.sum(axis=1, keepdims=True))
    try:
        return estimator.solver(weights, np.random.default_rng(0))
    except ModelError:
        return np.full((len(weights), size), np.nan)


def _with_logs(values: np.ndarray, is_sd: np.ndarray) -> np.ndarray:
    """The values, with the columns of sds replaced by their logs."""
    with np.errstate(all="ignore"):
        return np.where(is_sd, np.log(values), values)

"""Widen a bootstrap's draws where few rows or clusters inform a quantity, or withhold its interval.

The draws have about the variance of the HC0 sandwich, and take it as known. With few units or high leverage it is
both too small and uncertain. There the draws are stretched until their 95% interval is as long as Student's, on the
jackknife's variance or the design's, and are given Student's tails. `model_errors` gets that variance from
derivatives, and `bare_errors` by leaving out each unit.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtri, stdtr

from postbayes._data.units import Units
from postbayes._engines.runtime.parallel import block_size
from postbayes._engines.runtime.record import Record
from postbayes._errors import listing
from postbayes._objective.cr2 import RowTerms
from postbayes._objective.dependence import measure_spread
from postbayes._objective.rates.base import warn_of_persistence
from postbayes._objective.small_samples import MAX_LONE_SHARE, Support, student_factor
from postbayes._objective.student_tails import FEW_DF, StudentTails
from postbayes._updates.bootstrap.dirichlet import Weighting
from postbayes.losses._base import Loss

FEWEST_DRAWS = 40
"""Fewer draws do not show where a 95% interval ends, and are left as they are."""

_Z = ndtri(0.975)
MIN_COVERAGE = 0.9
GOOD_COVERAGE = 0.93
_GOOD_DESIGN_COVERAGE = 0.943
"""The sandwich itself covers a little under 95% in many designs, so there is less to spare."""

_LEAST_FACTOR = 0.5
"""Products of weights give at most about three times the right variance, so no interval is narrowed further."""

_FEWEST_DF_FOR_SHAPE = 2.5

_FEWEST_BEYOND = 3
"""Where fewer rows are expected beyond a quantile, there are none over 5% of the time."""


class MeanSpread(NamedTuple):
    """How some weighted means of the rows vary over data sets. Each array has an element a mean."""

    variances: np.ndarray
    df: np.ndarray
    is_lone: np.ndarray
    persistence: np.ndarray | None = None

    @classmethod
    def of(cls, units: Units, errors: np.ndarray) -> Self:
        """The spread under a design, from each row's part in the means' errors, shaped (rows, means)."""
        total, count = units.loss_weights.sum(), errors.shape[1]
        if units.are_independent:
            shares = units.scale**2 / (units.loss_weights @ units.scale)
            support = Support.of_rows(errors.T, shares[None], units.scale / total, units.frequency)
            return cls(
                support.variance, support.design_df.repeat(count), support.lone.repeat(count) > MAX_LONE_SHARE
            )
        # A mean's loss has the Hessian Σ w, by which the terms are whitened.
        moves, contrast = np.full((len(errors), 1), total**-0.5), np.ones((1, 1))
        spreads = [
            measure_spread(RowTerms.of_index(total**0.5 * column, moves, units.scale, contrast), units)
            for column in errors.T[:, :, None]
        ]
        variances, df, lone, persistence = np.hstack(
            [[spread.variances, spread.df, spread.lone, spread.persistence] for spread in spreads]
        )
        return cls(variances / total, df, lone > MAX_LONE_SHARE, persistence)

    @classmethod
    def of_equal_units(cls, squares: np.ndarray, count: float) -> Self:
        """The spread over so many independent rows of one weight, from the sums of their squared errors."""
        df = np.full(squares.size, count - 1)
        return cls(squares * count / df, df, np.zeros(squares.size, dtype=bool))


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
        persistence: For a series, the lag-one correlation of its errors.
    """

    unbiased: np.ndarray
    variance: np.ndarray
    df: np.ndarray
    shrinkage: np.ndarray
    is_noise: np.ndarray
    is_lone: np.ndarray
    persistence: np.ndarray | None = None

    @classmethod
    def of_draws(cls, draws: np.ndarray, units: Units, concentration: float = 0.0) -> Self:
        """The errors where the draws' own variance is all that is known. It has the df of a mean under the design.

        The rows' share of the weight is taken as their share of that variance. The pseudo-rows' share is exact.
        """
        share = units.observations / (units.observations + concentration)
        df = np.repeat(MeanSpread.of(units, np.zeros((len(units.index), 1))).df, draws.shape[1])
        shrinkage = 1 - share * 2 / (df + 2) * (units.stratum is None)  # The weights of strata are rescaled.
        variance = (half_width(draws) / _Z) ** 2 / shrinkage * student_factor(df / share**2)
        neither = np.zeros(df.size, dtype=bool)
        return cls(np.median(draws, axis=0), variance, df / share**2, shrinkage, neither, neither)

    def seen_in(self, draws: np.ndarray) -> Self:
        """The errors with the shrinkage that these draws have in fact."""
        true_variance = np.maximum(self.variance / student_factor(self.df), 1e-200)
        return replace(
            self, shrinkage=np.minimum((half_width(draws) / _Z) ** 2, 1e6 * true_variance) / true_variance
        )

    def bias(self, draws: np.ndarray) -> np.ndarray:
        """How far the draws of a scale lie from its unbiased estimate; 0 for other quantities."""
        return np.where(self.is_noise, np.median(draws, axis=0) - self.unbiased, 0)

    def coverage(self, draws: np.ndarray) -> np.ndarray:
        """How often the plain 95% intervals are expected to hold the truth."""
        limit = _Z * np.sqrt(self.shrinkage)
        offset = self.bias(draws) / np.maximum(draws.std(axis=0), 1e-300)
        return stdtr(self.df, limit - offset) - stdtr(self.df, -limit - offset)


@dataclass(frozen=True)
class Widening:
    """What may be done to the draws of some named quantities, and where to say what was.

    Attributes:
        widens: If not, an interval that is too narrow is withheld.
        is_regular: Whether the draws owe all their spread to the rows' weights, about one minimum.
    """

    units: Units
    names: Sequence[str]
    record: Record
    widens: bool = True
    is_regular: bool = False

    @property
    def narrows(self) -> bool:
        """Whether the draws are narrowed too. Only products of weights are known to vary too much."""
        return self.widens and self.is_regular and self.units.is_crossed

    def choose(self, errors: Errors, draws: np.ndarray) -> np.ndarray:
        """Whether to change each quantity's draws. One that is too narrow and is not to be widened gets no interval."""
        units, record, names = self.units, self.record, np.array(self.names)
        record.withhold(
            names[errors.is_lone], "it rests on a single row or cluster, whose noise no weights can show"
        )
        has_interval = ~errors.is_lone & (half_width(draws) > 0)
        if errors.persistence is not None:
            self.warn_of_persistence(errors.persistence * (has_interval & ~errors.is_noise))
        # No formula gives the shrinkage of every design. But an urn's draws of plain clusters are narrow on purpose.
        if units.effects or (units.arguments and (self.widens or units.resampler is not None)):
            errors = errors.seen_in(draws)
        coverage = errors.coverage(draws)
        if not self.widens:
            record.withhold(
                names[has_interval & (coverage < MIN_COVERAGE)],
                "so few rows or clusters inform it that the plain draws are too narrow; Bootstrap() widens them",
            )
            return np.zeros(names.size, dtype=bool)

        self.record_df(errors.df, has_interval & ~errors.is_noise)
        if self.narrows:
            record.note(
                "Products of weights vary too much, so the draws are scaled to the design's intervals."
            )
            return has_interval
        is_narrow = has_interval & (coverage < (_GOOD_DESIGN_COVERAGE if units.arguments else GOOD_COVERAGE))
        if is_narrow.any():
            few = "rows or clusters" if units.period is None else "independent stretches of the data"
            source = "design" if units.arguments else "jackknife"
            record.note(
                f"Few {few} inform {listing(names[is_narrow], 4)}, so the draws are widened to Student's interval "
                f"on the {source}'s variance."
            )
        return is_narrow

    def factors(self, draws: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """By how much to stretch each column, towards the interval of a Normal with this variance."""
        factors = _Z * np.sqrt(variance) / np.maximum(half_width(draws), 1e-150)
        return np.maximum(factors, _LEAST_FACTOR if self.narrows else 1)

    def with_tails(
        self,
        points: np.ndarray,
        contrasts: np.ndarray,
        errors: Errors,
        chosen: np.ndarray,
        growth: np.ndarray | None = None,
    ) -> np.ndarray:
        """The points with Student's tails along the rows of `contrasts`, which measure the `chosen` quantities."""
        has_few = errors.df[chosen] < FEW_DF
        if not has_few.any():
            return points
        tails = StudentTails(contrasts[has_few], errors.variance[chosen[has_few]], errors.df[chosen[has_few]])
        # Two or three clusters, or a few strata of two, give draws whose lumps and skew say nothing of the estimate.
        has_few_clusters = self.units.is_clustered and tails.df.max() < _FEWEST_DF_FOR_SHAPE
        keeps_shape = not self.is_regular or (self.units.stratum is None and not has_few_clusters)
        return tails.apply(points, None if growth is None else growth[has_few], keeps_shape=keeps_shape)

    def record_df(self, df: np.ndarray, is_shown: np.ndarray) -> None:
        """Record some quantities' degrees of freedom."""
        names = np.array(self.names)[is_shown].tolist()
        self.record.choose(df=dict(zip(names, df[is_shown].round(2).tolist(), strict=True)))

    def warn_of_persistence(self, persistence: np.ndarray | None) -> None:
        """Warn of the quantities whose errors may be a random walk."""
        if persistence is not None:
            warn_of_persistence(self.units, persistence, np.array(self.names), self.record)


def half_width(draws: np.ndarray) -> np.ndarray:
    """Half the length of each column's 95% interval."""
    lower, upper = np.quantile(draws, [0.025, 0.975], axis=0)
    return (upper - lower) / 2


def stretch_together(points: np.ndarray, contrasts: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Stretch the points about their mean, until each row of `contrasts` has at least its `wanted` half-width.

    The least factor is applied to every direction. Then each contrast is stretched further along the points'
    regression on it, which leaves the other contrasts as they were, given this one. So a thin level does not widen
    the predictions for the rest.
    """
    mean = points.mean(axis=0)
    factors = wanted / half_width(points @ contrasts.T)
    offsets = factors.min() * (points - mean)
    for index in np.argsort(-factors, kind="stable"):
        contrast = offsets @ contrasts[index]
        regression = contrast @ offsets / (contrast @ contrast)
        offsets += max(wanted[index] / half_width(contrast) - 1, 0) * np.outer(contrast, regression)
    return mean + offsets


def scaled_to_draws(
    variances: np.ndarray, units: Units, errors: np.ndarray, shares: np.ndarray, draws: np.ndarray
) -> np.ndarray:
    """The design's `variances` of some linear estimates, put on the scale of the estimates that they resemble.

    Each row has a part e in a linear estimate's error and a share q of its information, so that the weights w move it
    by Σ w e / Σ w q. The scale is the ratio of the draws' spread to the spread of those moves.
    """
    weighting, rng = Weighting.of(replace(units, scale=np.ones(len(errors)))), np.random.default_rng(0)
    size = block_size(len(errors), 2**21, 512)
    batches = (weighting.draw(rng, size) for _ in range(0, min(len(draws), 4096), size))
    moves = half_width(np.vstack([weights @ errors / (weights @ shares) for weights in batches]))
    is_moved = moves > 0
    return half_width(draws) ** 2 * np.where(is_moved, variances / np.where(is_moved, moves, 1) ** 2, _Z**-2)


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

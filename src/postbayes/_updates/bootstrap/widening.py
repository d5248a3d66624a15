"""Widen a bootstrap's draws where few rows or clusters inform a quantity.

The draws have about the variance of the HC0 sandwich, and take it as known. With few units or high leverage it is
both too small and uncertain. There the draws are stretched until their 95% interval is as long as Student's, on the
jackknife's variance and the effective number of units.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri, stdtr

from postbayes._engines.runtime.record import Record
from postbayes._errors import listing

FEWEST_DRAWS = 40
"""Fewer do not show where a 95% interval ends, and are left as they are."""

_Z = ndtri(0.975)
_GOOD_COVERAGE = 0.93
_LEAST_COVERAGE = 0.9


@dataclass(frozen=True)
class Errors:
    """What the independent units show of each quantity's sampling error. Arrays have an element for each.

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
        """How far the draws of a scale lie from that estimate. It is 0 for others."""
        return np.where(self.is_noise, np.median(draws, axis=0) - self.unbiased, 0)

    def coverage(self, draws: np.ndarray) -> np.ndarray:
        """How often the plain 95% intervals are expected to hold the truth."""
        reach = _Z * np.sqrt(self.shrinkage)
        offset = self.bias(draws) / np.maximum(draws.std(axis=0), 1e-300)
        return stdtr(self.df, reach - offset) - stdtr(self.df, -reach - offset)


def short(
    errors: Errors, draws: np.ndarray, names: Sequence[str], record: Record, *, widen: bool
) -> np.ndarray:
    """Which quantities to widen. Those that would be too narrow and are not to be widened get no interval."""
    labels, coverage = np.array(names), errors.coverage(draws)
    record.withhold(
        labels[errors.is_lone], "it rests on a single row or cluster, whose noise no weights can show"
    )
    is_seen = ~errors.is_lone & (half_width(draws) > 0)
    if not widen:
        record.withhold(
            labels[is_seen & (coverage < _LEAST_COVERAGE)],
            "so few rows or clusters inform it that the plain draws are too narrow; Bootstrap() widens them",
        )
        return np.zeros(labels.size, dtype=bool)
    is_short = is_seen & (coverage < _GOOD_COVERAGE)
    if is_short.any():
        record.note(
            f"Few rows or clusters inform {listing(labels[is_short], 4)}, so the draws are widened to Student's "
            "interval on the jackknife's variance."
        )
    return is_short


def half_width(draws: np.ndarray) -> np.ndarray:
    """Half the length of each column's 95% interval."""
    lower, upper = np.quantile(draws, [0.025, 0.975], axis=0)
    return (upper - lower) / 2


def factors(draws: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """By how much to stretch each column, for its interval to be at least that of a Normal with this variance."""
    return np.maximum(_Z * np.sqrt(variance) / np.maximum(half_width(draws), 1e-300), 1)


def stretched_together(points: np.ndarray, contrasts: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """The points, stretched about their mean until each row of `contrasts` has the interval of its variance.

    What all need is given to all. Then each is stretched further along its regression on the others, which
    leaves those as they were given this one. So a thin level does not widen the predictions for the rest.
    """
    mean = points.mean(axis=0)
    needed = factors(points @ contrasts.T, variance)
    offsets = needed.min() * (points - mean)
    for index in np.argsort(-needed, kind="stable"):
        along = offsets @ contrasts[index]
        regression = along @ offsets / (along @ along)
        offsets += (factors(along, variance[index]) - 1) * np.outer(along, regression)
    return mean + offsets

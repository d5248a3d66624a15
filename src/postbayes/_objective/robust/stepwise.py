"""Test which of some suspects are outliers, among estimates that scatter about 0 by more than their own errors.

The scatter is measured without the suspects, and those that it then explains join the rest, until no more do. The cut
is Student's, at the level of Benjamini and Hochberg's (1995) step for as many outliers as are left. That is right for a
Normal bulk. If the bulk is skewed or has long tails, an outlier must also lie beyond the cut of those tails.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from postbayes._data import scales
from postbayes._data.scales import NORMAL_QUARTILE
from postbayes._models.regression.rough_fit import MAX_ROWS
from postbayes._objective.robust import tails

_FEWEST_FOR_SHAPE = 14

_LEAST_VARIANCE = 0.05
"""The true values are taken to have at least this share of the variance of a typical error."""


class Estimates(NamedTuple):
    """Estimates of true values whose mean is 0, and the variances of their errors."""

    values: np.ndarray
    errors: np.ndarray

    def standardised(self, variance: float | np.ndarray) -> np.ndarray:
        """The estimates over their sds, if the true values have this variance."""
        return self.values / np.sqrt(variance + self.errors)

    def variance(self, copies: np.ndarray, *, is_robust: bool = False) -> float:
        """The variance of the true values, by the precision-weighted mean of the squares, or by their median."""
        is_used = copies > 0
        squares, errors, copies = self.values[is_used] ** 2, self.errors[is_used], copies[is_used]
        if is_robust:
            squares = squares / NORMAL_QUARTILE**2
        excess, least = squares - errors, _LEAST_VARIANCE * scales.median(errors)
        if is_robust:
            order = np.argsort(excess)
            excess, errors, copies = excess[order], errors[order], copies[order]
        variance = max(scales.median(excess), least)
        for _ in range(2):
            weights = copies * (variance / (variance + errors)) ** 2
            if is_robust:
                cumulative = np.cumsum(weights)
                middle = np.searchsorted(cumulative, cumulative[-1] * np.array([0.499, 0.501]))
                variance = max(float(excess[middle].mean()), least)
            else:
                variance = max(float(weights @ excess / weights.sum()), least)
        return variance


def outliers_among(
    estimates: Estimates,
    copies: np.ndarray,
    is_suspect: np.ndarray,
    level: float,
    *,
    lost: int = 1,
    jitter: np.ndarray | float = 0.0,
) -> np.ndarray:
    """Which of the suspects are outliers.

    Args:
        estimates: From a fit that the suspects have not moved.
        copies: How many times each counts. One with none is no outlier.
        is_suspect: Which are in question.
        level: About the chance that Normal estimates lose any.
        lost: The degrees of freedom that the fit took.
        jitter: Noise that undoes any rounding of the estimates, in their sds.
    """
    is_out, count = is_suspect & (copies > 0), copies.sum()
    while is_out.any():
        kept = copies * ~is_out
        if kept.sum() <= max(lost, count / 2):  # The nearer half is no outlier, whatever was suspected.
            distances = np.abs(estimates.standardised(estimates.variance(copies, is_robust=True)))
            is_out = is_out & (distances > scales.median(distances[is_out]))
            continue
        z = estimates.standardised(estimates.variance(kept))
        z /= max(np.sqrt(kept @ np.where(is_out, 0, z) ** 2 / kept.sum()), 1)
        cut = -stdtrit(kept.sum() - lost, level / 2 * (1 - kept.sum() / count))
        agrees = is_out & ~(np.abs(z) > cut)
        if not agrees.any():
            return is_out & _is_beyond_tails(z, z + jitter, copies, kept)
        is_out = is_out & ~agrees
    return is_out


def _is_beyond_tails(z: np.ndarray, smooth: np.ndarray, copies: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Whether each value lies beyond the data's own tail on its side, where the kept ones show that to be long."""
    count, is_beyond = int(copies.sum()), np.ones(z.size, dtype=bool)
    if count < _FEWEST_FOR_SHAPE:
        return is_beyond
    bulk = smooth[scales.representatives(kept, MAX_ROWS)]
    bulk, size = (bulk - bulk.mean()) / (bulk.std() + 1e-100), bulk.size
    # Each bound is a test at about 5%, and at least a departure that would matter.
    most_skew = max(0.25, 1.645 * np.sqrt(6 * (size - 2) / ((size + 1) * (size + 3))))
    is_heavy = np.mean(bulk**4) - 3 > max(0.5, 2 * np.sqrt(24 / size))
    for side in (-1, 1):
        is_far = (side * z > 0) & (copies > kept)
        if is_far.any() and (is_heavy or side * np.mean(bulk**3) > most_skew):
            cut = tails.upper_cut(side * smooth[scales.representatives(copies, MAX_ROWS)], count)
            is_beyond[is_far] = side * z[is_far] > cut
    return is_beyond

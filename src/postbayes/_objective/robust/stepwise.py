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

_NORMAL_REACH = 4.0
"""Beside a Normal bulk, a lump is told from a tail if it lies further than so many sds. The rest of `_beyond_tail`'s
constants were set on exponential, lognormal and Student's values."""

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
        # Outliers on one side are no reason to expect any on the other.
        above = copies @ (is_out & (z > 0))
        cuts = -stdtrit(kept.sum() - lost, level / 2 * np.array([above, count - kept.sum() - above]) / count)
        agrees = is_out & ~(np.abs(z) > np.where(z > 0, *cuts))
        if not agrees.any():
            smooth = z + jitter
            return _beyond_tail(z, smooth, copies, is_out) | _beyond_tail(-z, -smooth, copies, is_out)
        is_out = is_out & ~agrees
    return is_out


def _beyond_tail(z: np.ndarray, smooth: np.ndarray, copies: np.ndarray, is_out: np.ndarray) -> np.ndarray:
    """Which of the high values that a Normal bulk does not explain are no long tail either.

    A long tail goes on from where the bulk ends, and the bulk shows it by its skew or its kurtosis. So values that
    typically lie beyond the reach of such a tail are a lump. Any others must pass the test of `tails`.
    """
    is_high = is_out & (z > 0)
    if not is_high.any():
        return is_high
    bulk = smooth[scales.representatives(copies * ~is_out, MAX_ROWS)]
    bulk, size = (bulk - bulk.mean()) / (bulk.std() + 1e-100), bulk.size
    # Each is shrunk towards 0, as far as so few values leave it in doubt.
    skew = max(np.mean(bulk**3), 0) * size / (size + 40)
    kurtosis = max(np.mean(bulk**4) - 3, 0) * size / (size + 200)
    reach, typical = _NORMAL_REACH + 3.5 * skew + 1.5 * kurtosis, scales.median(z[is_high], copies[is_high])
    cut = min(reach, 0.55 * typical + 1.5 * skew) if typical > reach else np.inf
    if z[is_high].min() <= cut:
        cut = min(cut, tails.upper_cut(smooth[scales.representatives(copies, MAX_ROWS)], int(copies.sum())))
    return is_high & (z > cut)
